"""Initial weights. NumPy draws them, so a seed gives the same network on every backend."""

import math
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_fractal.layers.kernels import Tensor


@keras.saving.register_keras_serializable("keras_fractal")
class Glorot(keras.initializers.GlorotUniform):
    """The FractalNet paper's start."""

    def variance(self, fan_in: int, fan_out: int) -> float:
        """That of each weight."""
        return 2 / (fan_in + fan_out)

    def __call__(self, shape: tuple[int, ...], dtype: Any = None) -> Tensor:
        limit = math.sqrt(3 * self.variance(*(math.prod(shape[:-2]) * channels for channels in shape[-2:])))
        draws = np.random.default_rng(self.seed).random(shape, "float32")
        return ops.convert_to_tensor((2 * draws - 1) * limit, dtype)


@keras.saving.register_keras_serializable("keras_fractal")
class Caffe(Glorot):
    """What Caffe calls "xavier", and the FractalNet's authors used: a variance of 1 / fan-in."""

    def variance(self, fan_in: int, fan_out: int) -> float:
        return 1 / fan_in


@keras.saving.register_keras_serializable("keras_fractal")
class He(keras.initializers.HeNormal):
    """The ResNet papers' start: a Gaussian, which is not truncated as Keras' is."""

    def __call__(self, shape: tuple[int, ...], dtype: Any = None) -> Tensor:
        draws = np.random.default_rng(self.seed).standard_normal(shape, "float32")
        return ops.convert_to_tensor(draws * math.sqrt(2 / math.prod(shape[:-1])), dtype)


@keras.saving.register_keras_serializable("keras_fractal")
class Dirac(Glorot):
    """For short runs: filters that each pass one input channel through. Filters beyond those start at random."""

    def __call__(self, shape: tuple[int, ...], dtype: Any = None) -> Tensor:
        height, width, inputs, outputs = shape
        identity = np.zeros(shape, "float32")
        identity[height // 2, width // 2] = np.eye(inputs, outputs)
        return ops.where(np.arange(outputs) < inputs, identity, super().__call__(shape, dtype))
