"""Stock convolution and pooling, with faster ways on TensorFlow's CPU."""

from typing import Any

import keras

from keras_fractal.layers import kernels
from keras_fractal.layers.kernels import Tensor


@keras.saving.register_keras_serializable("keras_fractal")
class Conv(keras.layers.Conv2D):
    """`Conv2D` as `convolution` configures it: channels last, with no groups or dilation.

    Attributes:
        large_batches: Whether to take Winograd's method outside training too, as our own graphs for many
            images do. As a rule the layer does not, since stock exports could not convert it.
    """

    large_batches = False

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        if not training:
            return super().call(inputs)
        y = self.convolution_op(inputs, self.kernel, training)
        return self.activation(y + self.bias if self.use_bias else y)

    def convolution_op(self, inputs: Tensor, kernel: Tensor, training: bool = False) -> Tensor:
        may = (training or self.large_batches) and self.strides == (1, 1) and self.padding == "same"
        y = kernels.convolve_by_products(inputs, kernel, training) if may else None
        return super().convolution_op(inputs, kernel) if y is None else y


@keras.saving.register_keras_serializable("keras_fractal")
class Halve(keras.layers.MaxPooling2D):
    """2x2 max-pooling that rounds an odd size up, as Caffe does."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs | {"pool_size": 2, "strides": 2, "padding": "same"})

    def call(self, inputs: Tensor) -> Tensor:
        if keras.backend.backend() == "jax" and all(side % 2 == 0 for side in inputs.shape[1:3]):
            from keras_fractal.layers import jax_kernels

            return jax_kernels.halve(inputs)
        return kernels.halve(inputs) if kernels.on_tensorflow_cpu() else super().call(inputs)
