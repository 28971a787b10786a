"""Recomputes batch-norm statistics for the full network and for each column."""

from collections.abc import Callable, Iterable

import keras
import numpy as np
from keras import ops

from keras_fractal.errors import UsageError
from keras_fractal.layers import BatchNorm
from keras_fractal.layers.chain import Layers
from keras_fractal.layers.kernels import Tensor, normalize_batch
from keras_fractal.models.columns import column_numbers, replay, statistics_of


def calibrate(
    model: keras.Model, batches: Iterable[np.ndarray], compiler: Callable = lambda function: function
) -> None:
    """Sets the statistics to those of `batches`, with dropout and drop-path off.

    Moving statistics trail the weights, and mix the many sub-networks of the local steps.

    Args:
        model: A model from `build`.
        batches: Batches of training images, a few thousand images in all.
        compiler: `tf.function` or `jax.jit`, to be quicker.
    """
    columns = column_numbers(model)
    variables: dict[int, keras.Variable] = {}

    def measure(images: Tensor) -> dict[int, Tensor]:
        found: dict[int, Tensor] = {}
        for column in [None, *(columns if len(columns) > 1 else [])]:

            def run(layers: Layers, x: Tensor, source: Callable = statistics_of(model, column)) -> Tensor:  # noqa: B008
                for layer in layers:
                    if not isinstance(layer, BatchNorm):
                        x = layer(x)
                        continue
                    x, *moments = normalize_batch(x, layer.gamma.value, layer.beta.value, layer.epsilon)
                    for variable, moment in zip(
                        map(source, (layer.moving_mean, layer.moving_variance)), moments, strict=True
                    ):
                        variables[id(variable)] = variable
                        found.setdefault(id(variable), moment)
                return x

            replay(model, ops.cast(images, "float32"), run, column)
        return found

    measured = [keras.tree.map_structure(np.asarray, found) for found in map(compiler(measure), batches)]
    if not measured:
        raise UsageError("`calibrate` needs at least one batch of images.")
    for key, variable in variables.items():
        variable.assign(np.mean([found[key] for found in measured], 0))
