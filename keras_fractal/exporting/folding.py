"""Inference with batch norm folded into the kernels, and nothing left of training."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from keras_fractal.layers import BatchNorm, Conv, Halve
from keras_fractal.layers.chain import Layers, with_norms
from keras_fractal.layers.kernels import patches
from keras_fractal.models.columns import replay, statistics_of


def infer(
    model: keras.Model, images: tf.Tensor, column: int | None = None, dtype: str = "float32", frozen: bool = False
) -> tf.Tensor:
    """Returns the float32 class probabilities of the full network or of one column.

    Args:
        model: A classifier from `build`.
        images: Pixels of the model's shape.
        column: The column, or `None` for the full network.
        dtype: The precision of the convolutions.
        frozen: Puts today's weights into the graph as constants, which oneDNN lays out only once.
    """
    folder = _Folder(statistics_of(model, column), dtype, frozen)
    return tf.cast(replay(model, tf.cast(images, "float32"), folder.run, column), "float32")


@dataclasses.dataclass(frozen=True)
class _Folder:
    source: Callable[[keras.Variable], keras.Variable]
    dtype: str
    frozen: bool

    def run(self, layers: Layers, x: tf.Tensor) -> tf.Tensor:
        for layer, norm in with_norms(self._pool_last(layers)):
            if isinstance(layer, Conv):
                x = self._convolve(x, layer, norm)
            elif isinstance(layer, BatchNorm):
                factor, shift = self._fold(None, layer)
                x = tf.cast(x, self.dtype) * factor + shift
            elif isinstance(layer, Halve):
                x = tf.nn.max_pool2d(x, 2, 2, "SAME")
            elif layer.name == "logits":
                x = tf.cast(x, "float32") @ self._value(layer.kernel) + self._value(layer.bias)
            elif layer.name == "predictions":
                x = tf.nn.softmax(x) if layer.activation is keras.activations.linear else layer.activation(x)
            elif isinstance(layer, keras.layers.Dropout):
                continue
            elif layer.variables:
                groups = layer.trainable_variables, layer.non_trainable_variables
                values = [[self._value(variable) for variable in group] for group in groups]
                x = tf.cast(layer.stateless_call(*values, tf.cast(x, layer.compute_dtype))[0], self.dtype)
            else:
                x = tf.cast(layer.call(x), self.dtype)
        return x

    def _pool_last(self, layers: Layers) -> list[keras.layers.Layer]:
        """Moves max-pooling behind the rising functions that follow it, which then fuse with the convolution."""
        order = list(layers)
        for i, following in enumerate(order[1:]):
            rises = isinstance(following, keras.layers.ReLU)
            if self.frozen and isinstance(following, BatchNorm):
                with tf.init_scope():
                    rises = following.gamma.numpy().min() > 0
            if rises and isinstance(order[i], keras.layers.MaxPooling2D):
                order[i : i + 2] = following, order[i]
        return order

    def _convolve(self, x: tf.Tensor, conv: Conv, norm: BatchNorm | None) -> tf.Tensor:
        x, (height, width) = tf.cast(x, self.dtype), x.shape[1:3]
        if norm is None:
            return tf.nn.conv2d(x, self._value(conv.kernel, self.dtype), conv.strides, conv.padding.upper())
        kernel, shift = self._fold(conv, norm)
        if self.dtype == "bfloat16" and height * width <= 4 and (conv.kernel_size, conv.strides) == ((3, 3), (1, 1)):
            # On so small a map, oneDNN's matrix product beats its convolution. The shift fuses with it.
            y = tf.nn.bias_add(patches(x) @ tf.reshape(kernel, (-1, conv.filters)), shift)
            return tf.reshape(y, (-1, height, width, conv.filters))
        return tf.nn.bias_add(tf.nn.conv2d(x, kernel, conv.strides, conv.padding.upper()), shift)

    def _fold(self, conv: Conv | None, norm: BatchNorm) -> list[tf.Tensor]:
        """The factor, or the kernel times the factor, and the shift that stand for a batch norm."""

        def compute() -> list[tf.Tensor]:
            factor, shift = norm.affine(self._read)
            folded = self._read(conv.kernel) * factor if conv else factor, shift
            return [tf.cast(value, self.dtype) for value in folded]

        return self._freeze(compute)

    def _value(self, variable: keras.Variable, dtype: str | None = None) -> tf.Tensor:
        return self._freeze(lambda: tf.cast(self._read(variable), dtype or variable.dtype))

    def _read(self, variable: keras.Variable) -> tf.Tensor:
        return tf.convert_to_tensor(self.source(variable).value)

    def _freeze(self, compute: Callable[[], Any]) -> Any:
        with tf.init_scope() if self.frozen else contextlib.nullcontext():
            values = compute()
        return tf.nest.map_structure(lambda value: tf.constant(value.numpy()), values) if self.frozen else values
