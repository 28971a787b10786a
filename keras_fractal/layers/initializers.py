"""A start that suits short runs."""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_fractal.layers.kernels import Tensor


@keras.saving.register_keras_serializable("keras_fractal")
class Dirac(keras.initializers.GlorotUniform):
    """Filters that each pass one input channel through. Filters beyond those start at random."""

    def __call__(self, shape: tuple[int, ...], dtype: Any = None) -> Tensor:
        height, width, inputs, outputs = shape
        identity = np.zeros(shape, "float32")
        identity[height // 2, width // 2] = np.eye(inputs, outputs)
        return ops.where(np.arange(outputs) < inputs, identity, super().__call__(shape, dtype))
