"""JAX operations that XLA turns into fewer passes over a GPU's memory than it does the stock ones."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from keras_fractal.layers.kernels import Tensor


def _means(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Those of each channel, from one pass."""
    zero = jnp.float32(0)
    sums = jax.lax.reduce((a, b), (zero, zero), lambda p, q: (p[0] + q[0], p[1] + q[1]), (0, 1, 2))
    count = math.prod(a.shape[:3])
    return sums[0] / count, sums[1] / count


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def normalize_batch(x: Tensor, gamma: Tensor, beta: Tensor, epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """Batch norm of 16-bit images, with their mean and biased variance, through which no gradient flows.

    The variance is a difference of two means. That needs sums with far more digits than `x` has.
    """
    exact = x.astype("float32")
    mean, square = _means(exact, exact * exact)
    variance = jnp.maximum(square - mean * mean, 0)
    return ((exact - mean) * (gamma * jax.lax.rsqrt(variance + epsilon)) + beta).astype(x.dtype), mean, variance


def _normalize_forward(x: Tensor, gamma: Tensor, beta: Tensor, epsilon: float) -> tuple[Any, Any]:
    y, mean, variance = normalize_batch(x, gamma, beta, epsilon)
    return (y, mean, variance), (x, gamma, mean, jax.lax.rsqrt(variance + epsilon))


def _normalize_backward(epsilon: float, kept: Any, upstream: Any) -> tuple[Tensor, Tensor, Tensor]:
    x, gamma, mean, inverse = kept
    normal, dy = (x.astype("float32") - mean) * inverse, upstream[0].astype("float32")
    along, shift = _means(dy * normal, dy)
    count = math.prod(x.shape[:3])
    return ((dy - shift - normal * along) * (gamma * inverse)).astype(x.dtype), along * count, shift * count


normalize_batch.defvjp(_normalize_forward, _normalize_backward)


def keep_mask(x: Tensor, rate: float, seed: Tensor) -> Tensor:
    """`kernels.keep_mask`, with two elements from each random word."""
    # Without the barrier, XLA would run the generator for each element, and again in each pass that needs the mask.
    words = jax.lax.optimization_barrier(jax.random.bits(seed, ((x.size + 1) // 2,), "uint32"))
    draws = jax.lax.bitcast_convert_type(words, "uint16").ravel()[: x.size]
    return (draws.reshape(x.shape) >= round(rate * 2**16)).astype(x.dtype)


@jax.custom_vjp
def halve(x: Tensor) -> Tensor:
    """2x2 max-pooling of even sides. Its gradient is a selection, where the stock one is a slow scatter."""
    return _halve_forward(x)[0]


def _halve_forward(x: Tensor) -> tuple[Tensor, Tensor]:
    count, height, width, channels = x.shape
    windows = x.reshape(count, height // 2, 2, width // 2, 2, channels)
    corners = [windows[:, :, row, :, column] for row in (0, 1) for column in (0, 1)]
    y = functools.reduce(jnp.maximum, corners)
    winner = jnp.int8(3)
    for place in (2, 1, 0):  # Of equals, the first wins.
        winner = jnp.where(corners[place] == y, jnp.int8(place), winner)
    return y, winner


def _halve_backward(winner: Tensor, upstream: Tensor) -> tuple[Tensor]:
    count, height, width, channels = winner.shape
    places = jnp.arange(4, dtype="int8").reshape(2, 1, 2, 1)
    spread = jnp.where(winner[:, :, None, :, None] == places, upstream[:, :, None, :, None], 0)
    return (spread.reshape(count, 2 * height, 2 * width, channels),)


halve.defvjp(_halve_forward, _halve_backward)
