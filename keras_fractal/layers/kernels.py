"""Operations for which a backend has a faster kernel than `keras.ops` reaches."""

from collections.abc import Callable
from typing import Any

import keras
from keras import ops

Tensor = Any
# Fewer images than these do not repay Winograd's transform of the kernel.
LARGE_BATCH = 8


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
    if keras.backend.backend() == "jax" and x.dtype in ("bfloat16", "float16"):
        from keras_fractal.layers import jax_kernels

        y, mean, variance = jax_kernels.normalize_batch(x, gamma, beta, epsilon)
    else:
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
    if keras.backend.backend() == "jax":
        from keras_fractal.layers import jax_kernels

        return jax_kernels.keep_mask(x, rate, seed.next())
    return ops.cast(keras.random.uniform(ops.shape(x), seed=seed, dtype="float32") >= rate, x.dtype)


def either(condition: Tensor, run: Callable[[], list[Tensor]], skip: Callable[[], list[Tensor]]) -> list[Tensor]:
    """`ops.cond`, or where that is slower, both sides and a selection.

    A GPU under XLA waits for the host at each condition, and JAX's convolutions are slow inside one.
    """
    if keras.backend.backend() == "jax" or (_under_xla() and not on_tensorflow_cpu()):
        return [ops.where(condition, a, b) for a, b in zip(run(), skip(), strict=True)]
    return ops.cond(condition, run, skip)


def on_tensorflow_cpu() -> bool:
    """Whether layers run on TensorFlow's CPU kernels."""
    if keras.backend.backend() != "tensorflow":
        return False
    import tensorflow as tf

    return not tf.config.get_visible_devices("GPU")


def _under_xla() -> bool:
    if keras.backend.backend() != "tensorflow":
        return False
    import tensorflow as tf

    return tf.__internal__.get_enclosing_xla_context() is not None


def _takes_tensorflow_kernels() -> bool:
    """Whether each operation runs on the CPU by itself. XLA has kernels of its own, and needs every shape."""
    return on_tensorflow_cpu() and not _under_xla()


def _is_large(x: Tensor) -> bool:
    return x.shape[0] is None or x.shape[0] >= LARGE_BATCH


def suits_winograd(x: Tensor, kernel: Tensor, training: bool = False) -> bool:
    """Whether Winograd's method beats the backend's own padded convolution of `x`."""
    if kernel.shape[:2] != (3, 3) or None in x.shape[1:] or not _takes_tensorflow_kernels():
        return False
    from keras_fractal.layers import winograd

    dtype = keras.backend.standardize_dtype(x.dtype)
    return winograd.gains(x.shape[1], x.shape[2], min(kernel.shape[2:]), dtype, training, _is_large(x))


def convolve_by_products(x: Tensor, kernel: Tensor, training: bool) -> Tensor | None:
    """A padded convolution as matrix products, or `None` where the backend's own is quicker."""
    if suits_winograd(x, kernel, training):
        from keras_fractal.layers import winograd

        return winograd.convolve(x, kernel)
    # Outside training, oneDNN's 1x1 convolution wins by fusing the shift and the ReLU.
    is_wide_1x1 = kernel.shape[:2] == (1, 1) and min(kernel.shape[2:]) >= 64 and x.dtype == "float32"
    if training and is_wide_1x1 and _is_large(x) and None not in x.shape[1:] and _takes_tensorflow_kernels():
        products = ops.matmul(ops.reshape(x, (-1, x.shape[-1])), ops.reshape(kernel, kernel.shape[2:]))
        return ops.reshape(products, (-1, *x.shape[1:3], kernel.shape[-1]))
    return None


def hide_batch_size(x: Tensor, condition: Tensor) -> Tensor:
    """`x`, in a shape that seems to depend on `condition`.

    Were a large batch's size known, TensorFlow's constant folding would store the zeros of every dead branch.
    """
    if (x.shape[0] or 0) < LARGE_BATCH or None in x.shape or not _takes_tensorflow_kernels():
        return x
    import tensorflow as tf

    return tf.ensure_shape(tf.reshape(x, tf.where(condition, x.shape, [-1, *x.shape[1:]])), (None, *x.shape[1:]))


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
