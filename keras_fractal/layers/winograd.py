"""3x3 convolutions with a quarter of the multiplications (Lavin and Gray, arXiv 1509.09308), for TensorFlow's CPU.

Constant matrices take each tile of the map, and the kernel, to a few points. There the convolution is
one matrix product for each point, and another constant matrix takes the result back.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_fractal.layers.processor import has_bfloat16

# With infinity, these serve a tile of four. They round less than the usual 0, 1, -1, 2, -2.
POINTS = (0, 1, -1, 0.5, -2)
# Up to this many pixels, one matrix does the padding, the tiling and the transform.
SMALL_MAP = 64
# The elements of a map that are worked on at a time, so that the larger transforms stay in the cache.
PIECE = 2**18


class Axis(NamedTuple):
    """The transforms along one side: a tile's outputs are `output @ ((kernel @ taps) * (input @ window))`."""

    input: np.ndarray
    kernel: np.ndarray
    output: np.ndarray
    windows: np.ndarray
    """For each place in a window and each tile, the pixel that is read. The padding is -1."""

    @classmethod
    def of(cls, side: int, largest_tile: int) -> "Axis":
        """Divides a side into the fewest tiles, and makes them as small as they can be."""
        if side == 1:
            return cls(np.eye(1), np.eye(3)[1:2], np.eye(1), np.zeros((1, 1), int))
        if side == 2:  # Karatsuba's three products.
            return cls(
                np.array([[1, 1], [0, 1], [1, 0]]),
                np.array([[0, 1, 0], [0, -1, 1], [1, -1, 0]]),
                np.array([[1, 1, 0], [1, 0, 1]]),
                np.arange(2)[:, None],
            )
        tiles = math.ceil(side / largest_tile)
        tile = math.ceil(side / tiles)

        def powers(count: int) -> np.ndarray:
            return np.vstack([np.vander(POINTS[: tile + 1], count, increasing=True), np.eye(count)[-1]])

        windows = np.arange(tile + 2)[:, None] + tile * np.arange(tiles) - 1
        return cls(np.linalg.inv(powers(tile + 2)).T, powers(3), powers(tile).T, np.where(windows < side, windows, -1))


def gains(height: int, width: int, channels: int, dtype: str, training: bool, is_large: bool) -> bool:
    """Whether `convolve` beats oneDNN, for the fewer of the input's and the output's channels, and a batch's size.

    The rule is fixed and not timed, so that a run repeats exactly.
    """
    pixels = height * width
    if pixels > SMALL_MAP and min(height, width) <= 2:
        return False
    # With AVX2, oneDNN's gradient of a kernel that is larger than the map is a hundred times too slow.
    if training and dtype == "float32" and min(height, width) <= 2:
        return True
    if not is_large:
        return False
    # Outside training, oneDNN fuses the shift and the ReLU. A map larger than a piece leaves the cache.
    fewest = 64 if training and 64 * pixels <= PIECE else 128
    if dtype == "bfloat16":
        return pixels <= SMALL_MAP and channels >= max(fewest, 4 * pixels)
    return dtype == "float32" and channels >= fewest


def convolve(x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    """`tf.nn.conv2d(x, kernel, 1, "SAME")` for a 3x3 kernel, and a map of a size that `gains` allows."""
    if x.dtype == tf.bfloat16 and not has_bfloat16():
        # TensorFlow would truncate after each matrix product, and the result would be 1% too small.
        return tf.cast(convolve(tf.cast(x, tf.float32), tf.cast(kernel, tf.float32)), x.dtype)
    height, width = x.shape[1:3]
    # Tiles of four are too inexact for bfloat16.
    down, across = (Axis.of(side, 4 if x.dtype == tf.float32 else 2) for side in (height, width))
    if height * width <= SMALL_MAP:
        return _whole_map(x, kernel, down, across)
    return _in_pieces(x, tf.convert_to_tensor(kernel), down, across)


def _apply(matrix: np.ndarray, x: tf.Tensor, shape: Any) -> tf.Tensor:
    """The product of a constant matrix and the leading axes of `x`, in a new shape."""
    return tf.reshape(tf.constant(matrix, x.dtype) @ tf.reshape(x, (matrix.shape[1], -1)), shape)


def _spread(axis: Axis, side: int) -> np.ndarray:
    """`[point, tile, pixel]`: the padding, the tiling and the transform of one side."""
    return np.einsum("pw,wts->pts", axis.input, axis.windows[..., None] == np.arange(side))


def _collect(axis: Axis, side: int) -> np.ndarray:
    """`[pixel, point, tile]`: the way back."""
    return np.kron(np.eye(axis.windows.shape[1]), axis.output)[:side].reshape(side, -1, len(axis.input)).swapaxes(1, 2)


def _whole_map(x: tf.Tensor, kernel: tf.Tensor, down: Axis, across: Axis) -> tf.Tensor:
    (height, width, channels), filters = x.shape[1:], kernel.shape[-1]
    kernels = _apply(np.kron(down.kernel, across.kernel), kernel, (-1, channels, filters))
    # With few channels the transforms are most of the work, and one side at a time needs a third of it.
    multiply = _side_by_side if down.windows.shape[1] > 1 and max(channels, filters) < 128 else _at_once
    sides = _spread(down, height), _spread(across, width), _collect(down, height), _collect(across, width)
    y = multiply(tf.transpose(x, (1, 2, 0, 3)), kernels, *sides)
    return tf.transpose(tf.reshape(y, (height, width, -1, filters)), (2, 0, 1, 3))


def _at_once(pixels: tf.Tensor, kernels: tf.Tensor, *sides: np.ndarray) -> tf.Tensor:
    area, (points, channels, _) = pixels.shape[0] * pixels.shape[1], kernels.shape
    into = np.einsum("pth,quw->pqtuhw", *sides[:2]).reshape(-1, area)
    back = np.einsum("hpt,wqu->hwpqtu", *sides[2:]).reshape(area, -1)
    return _apply(back, _apply(into, pixels, (points, -1, channels)) @ kernels, (area, -1))


def _side_by_side(pixels: tf.Tensor, kernels: tf.Tensor, *sides: np.ndarray) -> tf.Tensor:
    (count, tiles, height), (points, channels, _) = sides[0].shape, kernels.shape
    into = np.einsum("tr,quw->qturw", np.eye(tiles), sides[1]).reshape(-1, tiles * pixels.shape[1])
    back = np.einsum("rt,wqu->rwqtu", np.eye(tiles), sides[3]).reshape(into.shape[::-1])
    rows = _apply(sides[0].reshape(-1, height), pixels, (count, into.shape[1], -1))
    products = tf.reshape(tf.constant(into, pixels.dtype) @ rows, (points, -1, channels)) @ kernels
    rows = tf.constant(back, pixels.dtype) @ tf.reshape(products, (count, len(into), -1))
    return _apply(sides[2].reshape(height, -1), rows, (height, -1))


def _in_pieces(x: tf.Tensor, kernel: tf.Tensor, down: Axis, across: Axis) -> tf.Tensor:
    height, width = x.shape[1:3]
    into, of_kernel, back = (np.kron(one, other) for one, other in zip(down[:3], across[:3], strict=True))
    each_piece = functools.partial(_each_piece, max(PIECE // (height * width * max(kernel.shape[2:])), 1))

    tile_row, row = np.divmod(np.arange(height, dtype="int32")[:, None], len(down.output))
    tile_column, column = np.divmod(np.arange(width, dtype="int32"), len(across.output))
    tile_of_pixel = tile_row * across.windows.shape[1] + tile_column
    place_of_pixel = tf.constant(row * len(across.output) + column)
    tiles = down.windows.shape[1] * across.windows.shape[1]

    def spread(images: tf.Tensor, matrix: np.ndarray = into, places: slice = slice(None)) -> tf.Tensor:
        windows = _gather(images, down.windows[places], across.windows[places])
        return _apply(matrix, windows, (len(into), -1, images.shape[-1]))

    def collect(products: tf.Tensor) -> tf.Tensor:
        rows = _apply(back, products, (-1, products.shape[-1]))
        count = tf.shape(products)[1]
        return tf.gather(rows, tf.range(0, count, tiles)[:, None, None] + tile_of_pixel + count * place_of_pixel)

    @tf.custom_gradient
    def convolve(x: tf.Tensor, kernel: tf.Tensor) -> tuple[tf.Tensor, Any]:
        def gradients(upstream: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            # The input's gradient is a convolution with the flipped kernel. Both share the upstream's transform.
            flipped = _apply(of_kernel[:, ::-1], tf.transpose(kernel, (0, 1, 3, 2)), (-1, *kernel.shape[:1:-1]))

            def piece(part: slice, total: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
                points, lifted = spread(upstream[part]), spread(x[part], back.T, slice(1, -1))
                return collect(points @ flipped), total + tf.matmul(lifted, points, transpose_a=True)

            of_input, total = each_piece(piece, x, tf.zeros((len(into), *kernel.shape[2:]), x.dtype))
            return tf.ensure_shape(of_input, x.shape), _apply(of_kernel[:, ::-1].T, total, kernel.shape)

        kernels = _apply(of_kernel, kernel, (-1, *kernel.shape[2:]))
        y, _ = each_piece(lambda part, total: (collect(spread(x[part]) @ kernels), total), x, 0.0)
        return tf.ensure_shape(y, (*x.shape[:3], kernel.shape[-1])), gradients

    return convolve(x, kernel)


def _gather(images: tf.Tensor, rows: np.ndarray, columns: np.ndarray) -> tf.Tensor:
    """The pixels of every window, as `[place in the window, image, tile, channel]`."""
    height, width, channels = images.shape[1:]
    pixels = tf.reshape(images, (-1, channels))
    count = tf.shape(pixels)[0]
    rows, columns = rows[:, None, :, None], columns[None, :, None, :]
    is_padding = (rows < 0) | (columns < 0)
    if is_padding.any():
        pixels = tf.concat([pixels, tf.zeros((1, channels), pixels.dtype)], 0)
    places = np.where(is_padding, 2**30, rows * width + columns).reshape(rows.shape[0] * columns.shape[1], 1, -1)
    return tf.gather(pixels, tf.minimum(tf.range(0, count, height * width)[:, None] + places, count))


def _each_piece(size: int, function: Callable, images: tf.Tensor, total: Any) -> tuple[tf.Tensor, Any]:
    """Joins the images that `function(part, total)` gives for each slice of the batch, and carries `total` along."""
    count = tf.maximum((tf.shape(images)[0] + size - 1) // size, 1)

    def body(i: tf.Tensor, pieces: tf.TensorArray, total: Any) -> tuple[Any, ...]:
        piece, total = function(slice(i * size, (i + 1) * size), total)
        return i + 1, pieces.write(i, piece), total

    start = 0, tf.TensorArray(images.dtype, count, infer_shape=False), total
    _, pieces, total = tf.while_loop(lambda i, *_: i < count, body, start, parallel_iterations=2)
    return pieces.concat(), total
