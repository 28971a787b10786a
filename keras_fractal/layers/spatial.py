"""Stock convolution and pooling, with gradients that are faster on TensorFlow's CPU kernels."""

from typing import Any

import keras

from keras_fractal.layers import kernels
from keras_fractal.layers.kernels import Tensor


@keras.saving.register_keras_serializable("keras_fractal")
class Conv(keras.layers.Conv2D):
    """`Conv2D` as `convolution` configures it: channels last, with no groups or dilation."""

    def convolution_op(self, inputs: Tensor, kernel: Tensor) -> Tensor:
        if (self.kernel_size, self.strides) == ((3, 3), (1, 1)) and kernels.is_small_cpu_map(inputs):
            return kernels.convolve_small_map(inputs, kernel)
        return super().convolution_op(inputs, kernel)


@keras.saving.register_keras_serializable("keras_fractal")
class Halve(keras.layers.MaxPooling2D):
    """2x2 max-pooling that rounds an odd size up, as Caffe does."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs | {"pool_size": 2, "strides": 2, "padding": "same"})

    def call(self, inputs: Tensor) -> Tensor:
        return kernels.halve(inputs) if kernels.on_tensorflow_cpu() else super().call(inputs)
