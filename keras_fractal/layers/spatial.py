"""Stock convolution and pooling, with faster ways on TensorFlow's CPU."""

from typing import Any

import keras

from keras_fractal.layers import kernels
from keras_fractal.layers.kernels import Tensor


@keras.saving.register_keras_serializable("keras_fractal")
class Conv(keras.layers.Conv2D):
    """`Conv2D` as `convolution` configures it: channels last, with no groups or dilation.

    Attributes:
        large_batches: Whether a batch of open size counts as large outside training. As a rule it does
            not, so that stock exports hold plain convolutions and are quick on one image.
    """

    large_batches = False

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        if not training:
            return super().call(inputs)
        y = self.convolution_op(inputs, self.kernel, training)
        return self.activation(y + self.bias if self.use_bias else y)

    def convolution_op(self, inputs: Tensor, kernel: Tensor, training: bool = False) -> Tensor:
        batch, least = inputs.shape[0], kernels.LARGE_BATCH if training else kernels.LARGE_INFERENCE_BATCH
        is_large = (training or self.large_batches) if batch is None else batch >= least
        keeps_size = self.strides == (1, 1) and self.padding == "same"
        y = kernels.convolve_by_products(inputs, kernel, training) if is_large and keeps_size else None
        return super().convolution_op(inputs, kernel) if y is None else y


@keras.saving.register_keras_serializable("keras_fractal")
class Halve(keras.layers.MaxPooling2D):
    """2x2 max-pooling that rounds an odd size up, as Caffe does."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs | {"pool_size": 2, "strides": 2, "padding": "same"})

    def call(self, inputs: Tensor) -> Tensor:
        return kernels.halve(inputs) if kernels.on_tensorflow_cpu() else super().call(inputs)
