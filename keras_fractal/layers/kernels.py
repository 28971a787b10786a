"""Operations for which a backend has a faster kernel than `keras.ops` reaches."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

Tensor = Any


def normalize_batch(x: Tensor, gamma: Tensor, beta: Tensor, epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """Normalises images by their own statistics. Returns them, the mean and the unbiased variance."""
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        channels = x.shape[-1]
        # oneDNN's quick kernels take channels in whole vectors, and its other one costs more than padding.
        if (missing := -channels % (8 if x.dtype == "float32" else 16)) and on_tensorflow_cpu():
            padded = [tf.pad(v, [(0, 0)] * (len(v.shape) - 1) + [(0, missing)]) for v in (x, gamma, beta)]
            y, mean, variance = normalize_batch(padded[0], padded[1], padded[2], epsilon)
            return tf.slice(y, [0] * 4, [-1, -1, -1, channels]), mean[:channels], variance[:channels]
        return tf.compat.v1.nn.fused_batch_norm(x, gamma, beta, epsilon=epsilon)
    exact = ops.cast(x, "float32")
    mean, variance = ops.moments(exact, axes=[0, 1, 2])
    y = ops.batch_normalization(exact, mean, variance, -1, beta, gamma, epsilon)
    count = ops.cast(ops.size(x) // x.shape[-1], "float32")
    return ops.cast(y, x.dtype), mean, variance * count / ops.maximum(count - 1, 1)


def normalize(x: Tensor, gamma: Tensor, beta: Tensor, mean: Tensor, variance: Tensor, epsilon: float) -> Tensor:
    """Normalises images by the given statistics."""
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        return tf.compat.v1.nn.fused_batch_norm(x, gamma, beta, mean, variance, epsilon, is_training=False)[0]
    return ops.cast(ops.batch_normalization(ops.cast(x, "float32"), mean, variance, -1, beta, gamma, epsilon), x.dtype)


def keep_mask(x: Tensor, rate: float, seed: keras.random.SeedGenerator) -> Tensor:
    """Ones and zeros shaped like `x`, each zero with probability `rate`."""
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        # The generator is the cost of dropout on a CPU. Each 64-bit word serves four elements.
        words = tf.random.stateless_uniform([(tf.size(x) + 3) // 4], seed.next(), None, None, tf.int64)
        draws = tf.reshape(tf.bitcast(words, tf.int16), [-1])[: tf.size(x)]
        return tf.cast(tf.reshape(draws, tf.shape(x)) >= round(rate * 2**16) - 2**15, x.dtype)
    return ops.cast(keras.random.uniform(ops.shape(x), seed=seed, dtype="float32") >= rate, x.dtype)


def either(condition: Tensor, run: Callable[[], list[Tensor]], skip: Callable[[], list[Tensor]]) -> list[Tensor]:
    """`ops.cond`. JAX computes both sides and selects, since its convolutions are slower inside a condition."""
    if keras.backend.backend() == "jax":
        return [ops.where(condition, a, b) for a, b in zip(run(), skip(), strict=True)]
    return ops.cond(condition, run, skip)


def on_tensorflow_cpu() -> bool:
    """Whether layers run on TensorFlow's CPU kernels."""
    if keras.backend.backend() != "tensorflow":
        return False
    import tensorflow as tf

    return not tf.config.get_visible_devices("GPU")


def is_small_cpu_map(x: Tensor) -> bool:
    """Whether `convolve_small_map` gains on `x`."""
    height, width, channels = x.shape[1:]
    if None in (height, width) or not on_tensorflow_cpu():
        return False
    return height * width <= 64 and channels >= max(64, 4 * height * width)


def patches(x: Tensor) -> Tensor:
    """A row for each pixel of TensorFlow images, with its zero-padded 3x3 neighbourhood."""
    import tensorflow as tf

    height, width, channels = x.shape[1:]
    taps = [(row + i) * (width + 2) + column + j for row, column, i, j in np.ndindex(height, width, 3, 3)]
    padded = tf.reshape(tf.pad(x, [[0, 0], [1, 1], [1, 1], [0, 0]]), [-1, (height + 2) * (width + 2), channels])
    return tf.reshape(tf.gather(padded, taps, axis=1), [-1, 9 * channels])


def convolve_small_map(x: Tensor, kernel: Tensor) -> Tensor:
    """A padded 3x3 convolution whose kernel gradient is one matrix product.

    oneDNN's own kernel gradient is up to five times slower on small maps with many channels. On
    2x2 maps its convolution loses to matrix products in the other two directions as well.
    """
    import tensorflow as tf

    height, width, channels = x.shape[1:]
    if height * width <= 4:
        # Gathering by a product with ones and zeros has a fast gradient, which `tf.gather` has not.
        pixels = tf.eye(height * width, dtype=x.dtype)
        picks = patches(tf.reshape(pixels, (1, height, width, -1)))
        rows = tf.reshape(picks, (-1, height * width)) @ tf.reshape(x, (-1, height * width, channels))
        y = tf.reshape(rows, (-1, 9 * channels)) @ tf.reshape(kernel, (9 * channels, -1))
        return tf.reshape(y, (-1, height, width, kernel.shape[-1]))

    @tf.custom_gradient
    def convolve(x: Tensor, kernel: Tensor) -> tuple[Tensor, Any]:
        def gradients(upstream: Tensor) -> tuple[Tensor, Tensor]:
            of_kernel = tf.matmul(patches(x), tf.reshape(upstream, [-1, kernel.shape[-1]]), transpose_a=True)
            of_input = tf.nn.conv2d_transpose(upstream, kernel, tf.shape(x), 1, "SAME")
            return of_input, tf.reshape(of_kernel, kernel.shape)

        return tf.nn.conv2d(x, kernel, 1, "SAME"), gradients

    return convolve(x, tf.convert_to_tensor(kernel))


def halve(x: Tensor) -> Tensor:
    """2x2 max-pooling whose gradient pools again.

    oneDNN's gradient needs the pooling operation beside it, and `tf.cond` parts the two. Repeating
    it costs far less than the reference gradient that TensorFlow would fall back on.
    """
    import tensorflow as tf

    window = {"ksize": [1, 2, 2, 1], "strides": [1, 2, 2, 1], "padding": "SAME"}

    @tf.custom_gradient
    def pool(x: Tensor) -> tuple[Tensor, Any]:
        def gradient(upstream: Tensor) -> Tensor:
            again = tf.raw_ops.MaxPool(input=x, **window)
            return tf.raw_ops.MaxPoolGrad(orig_input=x, orig_output=again, grad=upstream, **window)

        return tf.raw_ops.MaxPool(input=x, **window), gradient

    return pool(x)
