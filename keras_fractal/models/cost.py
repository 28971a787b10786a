"""Depth, parameters and multiply-adds, counted without running the model."""

import dataclasses
import math
from collections.abc import Sequence

import keras

from keras_fractal.errors import UsageError
from keras_fractal.layers.chain import Layers
from keras_fractal.models.columns import replay
from keras_fractal.models.parts import classifier_of, stem_of


@dataclasses.dataclass(frozen=True)
class Cost:
    """The size of a network.

    Attributes:
        depth: Layers with a kernel on the longest path. As in the papers, the classifier counts in
            a network with a stem (ResNet-20, FractalNet-34) and not in others (FractalNet-20).
        parameters: Trainable parameters.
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
    parameters = multiply_adds = 0

    def count(layers: Layers, probe: _Probe) -> _Probe:
        nonlocal parameters, multiply_adds
        for layer in layers:
            spec = layer.compute_output_spec(probe.spec)
            kernels = [math.prod(weight.shape) for weight in layer.weights if len(weight.shape) > 1]
            parameters += sum(math.prod(weight.shape) for weight in layer.trainable_weights)
            multiply_adds += sum(kernels) * math.prod(spec.shape[1:-1])
            probe = _Probe(spec, probe.depth + len(kernels))
        return probe

    depth = replay(model, _Probe(keras.KerasTensor(shape), 0), count, column).depth
    if classifier_of(model) and not stem_of(model):
        depth -= 1
    return Cost(depth, parameters, multiply_adds)
