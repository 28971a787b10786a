"""Inference with batch norm folded into the kernels, and nothing left of training."""

import keras
import tensorflow as tf

from keras_fractal.layers import BatchNorm, Conv, Halve
from keras_fractal.layers.chain import Layers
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
    source = statistics_of(model, column)

    def read(variable: keras.Variable) -> tf.Tensor:
        return tf.convert_to_tensor(source(variable).value)

    def weights(conv: Conv | None, norm: BatchNorm) -> list[tf.Tensor]:
        """The factor, or the kernel times the factor, and the shift that stand for a batch norm."""
        with tf.init_scope() if frozen else tf.name_scope("fold"):
            factor = read(norm.gamma) * tf.math.rsqrt(read(norm.moving_variance) + norm.epsilon)
            shift = read(norm.beta) - read(norm.moving_mean) * factor
            folded = [tf.cast(value, dtype) for value in (read(conv.kernel) * factor if conv else factor, shift)]
        return [tf.constant(value.numpy()) if frozen else value for value in folded]

    def value(variable: keras.Variable, dtype: str) -> tf.Tensor:
        if not frozen:
            return tf.cast(read(variable), dtype)
        with tf.init_scope():
            array = tf.cast(read(variable), dtype).numpy()
        return tf.constant(array)

    def run(layers: Layers, x: tf.Tensor) -> tf.Tensor:
        queue = list(layers)
        while queue:
            layer = queue.pop(0)
            if isinstance(layer, Conv):
                folds = queue and isinstance(queue[0], BatchNorm)
                kernel, shift = weights(layer, queue.pop(0)) if folds else (value(layer.kernel, dtype), None)
                x = tf.nn.conv2d(tf.cast(x, dtype), kernel, layer.strides, layer.padding.upper())
                x = tf.nn.bias_add(x, shift) if folds else x
                if queue[1:] and isinstance(queue[0], Halve) and isinstance(queue[1], keras.layers.ReLU):
                    queue[:2] = queue[1], queue[0]  # Next to the convolution, ReLU is fused into it.
            elif isinstance(layer, BatchNorm):
                factor, shift = weights(None, layer)
                x = tf.cast(x, dtype) * factor + shift
            elif isinstance(layer, Halve):
                x = tf.nn.max_pool2d(x, 2, 2, "SAME")
            elif layer.name == "logits":
                x = tf.cast(x, "float32") @ value(layer.kernel, "float32") + value(layer.bias, "float32")
            elif layer.name == "predictions":
                x = tf.nn.softmax(x) if layer.activation is keras.activations.linear else layer.activation(x)
            elif isinstance(layer, keras.layers.Dropout):
                continue
            elif layer.variables:
                groups = layer.trainable_variables, layer.non_trainable_variables
                values = [[value(variable, variable.dtype) for variable in group] for group in groups]
                x = tf.cast(layer.stateless_call(*values, tf.cast(x, layer.compute_dtype))[0], dtype)
            else:
                x = tf.cast(layer.call(x), dtype)
        return x

    return tf.cast(replay(model, tf.cast(images, "float32"), run, column), "float32")
