"""Recomputes batch-norm statistics for the full network and for each column."""

import functools
from collections.abc import Callable, Iterable

import keras
import numpy as np
from keras import ops

from keras_fractal.errors import UsageError
from keras_fractal.layers import BatchNorm
from keras_fractal.layers.chain import Layers
from keras_fractal.layers.kernels import Tensor, normalize_batch
from keras_fractal.models.columns import column_numbers, replay, statistics_of


def calibrate(model: keras.Model, batches: Iterable[np.ndarray], measurer: Callable | None = None) -> None:
    """Sets the statistics to those of `batches`, with dropout and drop-path off.

    Moving statistics trail the weights, and mix the many sub-networks of the local steps.

    Args:
        model: A model from `build`.
        batches: Batches of training images, a few thousand images in all.
        measurer: A compiled `functools.partial(measure, model)`, for repeated calls.
    """
    measurer = measurer or functools.partial(measure, model)
    measured = [{key: np.asarray(value) for key, value in measurer(images).items()} for images in batches]
    if not measured:
        raise UsageError("`calibrate` needs at least one batch of images.")
    for variable in model.non_trainable_variables:
        if id(variable) in measured[0]:
            variable.assign(np.mean([found[id(variable)] for found in measured], 0))


def measure(model: keras.Model, images: Tensor, start: Tensor = None) -> dict[int, Tensor]:
    """One batch's value for each statistic that is not frozen, by its variable's `id`. See `replay` for `start`."""
    found: dict[int, Tensor] = {}

    def run(source: Callable, layers: Layers, x: Tensor) -> Tensor:
        for layer in layers:
            if isinstance(layer, BatchNorm) and layer.trainable:
                x, mean, variance = normalize_batch(x, layer.gamma.value, layer.beta.value, layer.epsilon)
                found.setdefault(id(source(layer.moving_mean)), mean)
                found.setdefault(id(source(layer.moving_variance)), variance)
            else:
                x = layer(x)
        return x

    columns = column_numbers(model)
    for column in [None, *(columns if len(columns) > 1 else [])]:
        own = functools.partial(run, statistics_of(model, column))
        replay(model, ops.cast(images, "float32"), own, column, start)
    return found
