"""Depth, parameters and multiply-adds, counted without running the model."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import keras

from keras_fractal.errors import UsageError
from keras_fractal.layers import Chain, ResidualUnit
from keras_fractal.layers.chain import Layers
from keras_fractal.layers.weights import statistics
from keras_fractal.models.columns import check_column, replay
from keras_fractal.models.parts import classifier_of, stem_of


@dataclasses.dataclass(frozen=True)
class Cost:
    """The size of a network.

    Attributes:
        depth: Layers with a kernel on the longest path. As in the papers, the classifier counts in
            a network with a stem (ResNet-20, FractalNet-34) and not in others (FractalNet-20).
        parameters: Those that training can move, frozen or not.
        multiply_adds: Those of the convolutions and the classifier, for one image.
    """

    depth: int
    parameters: int
    multiply_adds: int


@dataclasses.dataclass(frozen=True)
class _Probe:
    """Stands in for a tensor, and remembers the longest path to it."""

    spec: keras.KerasTensor
    depth: int

    def __add__(self, other: "_Probe") -> "_Probe":
        return self if self.depth >= other.depth else other

    def __mul__(self, factor: float) -> "_Probe":
        return self


def cost(model: keras.Model, column: int | None = None) -> Cost:
    """Counts the full network, or one column of it."""
    shape: Sequence[int | None] = model.input_shape
    if None in shape[1:]:
        raise UsageError(f"Multiply-adds need a fixed `input_shape`. Received: {shape[1:]}.")
    if column is not None:
        check_column(model, column)
    parameters: dict[int, int] = {}
    multiply_adds = 0

    def count(layers: Layers, probes: Any) -> Any:
        nonlocal multiply_adds
        for layer in layers:
            if isinstance(layer, (Chain, ResidualUnit)):
                probes = layer.connect(probes, count)
                continue
            specs = layer.compute_output_spec(keras.tree.map_structure(lambda probe: probe.spec, probes))
            fixed = set(map(id, statistics(layer)))
            learnt = [weight for weight in layer.weights if id(weight) not in fixed]
            kernels = [math.prod(weight.shape) for weight in learnt if len(weight.shape) > 1]
            parameters.update({id(weight): math.prod(weight.shape) for weight in learnt})
            multiply_adds += sum(kernels) * math.prod(keras.tree.flatten(specs)[0].shape[1:-1])
            depth = max(probe.depth for probe in keras.tree.flatten(probes)) + len(kernels)
            probes = keras.tree.map_structure(functools.partial(_Probe, depth=depth), specs)
        return probes

    depth = replay(model, _Probe(keras.KerasTensor(shape), 0), count, column).depth
    if classifier_of(model) and not stem_of(model):
        depth -= 1
    return Cost(depth, sum(parameters.values()), multiply_adds)
