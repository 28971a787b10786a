"""Decodes image files inside a graph, to the pixels that `read_image` gives.

TensorFlow's decoders ignore EXIF orientation, a BMP's palette and a GIF's transparency. The few
header fields that these need are read here with ordinary operations.
"""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from keras_fractal.data.decoding import ORIENTATIONS, over_white

FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP")
ORIENTATION_TAG = 0x0112


def decode(file: tf.Tensor) -> tf.Tensor:
    """Maps the content of one file to upright uint8 `[height, width, 3]`, with white behind transparency."""
    decoders = {b"\xff\xd8": _jpeg, b"\x89P": _png, b"BM": _bmp, b"GI": _gif, b"RI": _webp}
    matches = tf.strings.substr(file, 0, 2) == list(decoders)
    with tf.control_dependencies([tf.Assert(tf.reduce_any(matches), [f"Not one of {', '.join(FORMATS)}"])]):
        index = tf.argmax(tf.cast(matches, "int32"), output_type="int32")
    image = tf.switch_case(index, [lambda decoder=decoder: decoder(file) for decoder in decoders.values()])
    return tf.ensure_shape(image, (None, None, 3))


def _text(file: tf.Tensor, start: tf.Tensor | int, length: tf.Tensor | int) -> tf.Tensor:
    """Bytes of the file; fewer, or none, past its end."""
    start = tf.minimum(tf.cast(start, "int64"), _size(file))
    return tf.strings.substr(file, start, tf.cast(length, "int64"))


def _size(file: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.strings.length(file), "int64")


def _number(file: tf.Tensor, start: tf.Tensor | int, length: int, little: tf.Tensor | bool = True) -> tf.Tensor:
    digits = tf.io.decode_raw(_text(file, start, length)[None], "uint8", fixed_length=length)[0]
    powers = 256 ** np.arange(length)
    return tf.reduce_sum(tf.cast(digits, "int64") * tf.where(little, powers, powers[::-1]))


def _walk(file: tf.Tensor, start: tf.Tensor | int, goes_on: Callable, length: Callable) -> tf.Tensor:
    """Skips records, each of `length(position)` bytes, while `goes_on(position)`."""
    position = [tf.cast(start, "int64")]
    return tf.while_loop(lambda at: (at < _size(file)) & goes_on(at), lambda at: [at + length(at)], position)[0]


def _upright(image: tf.Tensor, exif: tf.Tensor) -> tf.Tensor:
    def turn() -> tf.Tensor:
        tiff = _text(exif, tf.where(_text(exif, 0, 4) == b"Exif", 6, 0), _size(exif))
        little = _text(tiff, 0, 2) == b"II"
        first = _number(tiff, 4, 4, little) + 2
        end = first + 12 * _number(tiff, first - 2, 2, little)
        entry = _walk(tiff, first, lambda at: _number(tiff, at, 2, little) != ORIENTATION_TAG, lambda at: 12)
        length_four = _number(tiff, entry + 2, 2, little) == 4
        code = tf.where(length_four, _number(tiff, entry + 8, 4, little), _number(tiff, entry + 8, 2, little))
        code = tf.where((entry < end) & (code >= 1) & (code <= 8), code, 1)
        swap, rows, columns = tf.unstack(tf.gather(list(ORIENTATIONS.values()), code - 1))
        swapped = tf.transpose(image, tf.where(swap, [1, 0, 2], [0, 1, 2]))
        return tf.reverse(swapped, tf.where([rows, columns])[:, 0])

    return tf.cond(_size(exif) > 0, turn, lambda: image)


def _flatten(image: tf.Tensor) -> tf.Tensor:
    def blend() -> tf.Tensor:
        wide = tf.cast(image, "int32")
        return tf.cast(over_white(wide[..., :3], wide[..., 3:]), "uint8")

    has_alpha = tf.reduce_any(image[..., 3:] < 255)
    return tf.cond(has_alpha, blend, lambda: image[..., :3])


def _jpeg(file: tf.Tensor) -> tf.Tensor:
    def is_exif(at: tf.Tensor) -> tf.Tensor:
        return (_text(file, at, 2) == b"\xff\xe1") & (_text(file, at + 4, 6) == b"Exif\0\0")

    def length(at: tf.Tensor) -> tf.Tensor:
        return 2 + _number(file, at + 2, 2, False)

    at = _walk(file, 2, lambda at: ~is_exif(at) & (_text(file, at, 2) != b"\xff\xda"), length)
    image = tf.io.decode_jpeg(file, 3, dct_method="INTEGER_ACCURATE")
    return _upright(image, tf.where(is_exif(at), _text(file, at + 4, length(at) - 4), b""))


def _png(file: tf.Tensor) -> tf.Tensor:
    def chunk(name: bytes) -> tf.Tensor:
        at = _walk(file, 8, lambda at: _text(file, at + 4, 4) != name, lambda at: 12 + _number(file, at, 4, False))
        return _text(file, at + 8, _number(file, at, 4, False))

    # Asked for an alpha channel that a PNG of under 8 bits lacks, TensorFlow makes it nearly transparent.
    has_alpha = (_number(file, 25, 1) >= 4) | (_size(chunk(b"tRNS")) > 0)
    image = tf.cond(has_alpha, lambda: _flatten(tf.io.decode_png(file, 4)), lambda: tf.io.decode_png(file, 3))
    return _upright(image, chunk(b"eXIf"))


def _webp(file: tf.Tensor) -> tf.Tensor:
    at = _walk(file, 12, lambda at: _text(file, at, 4) != b"EXIF", lambda at: (9 + _number(file, at + 4, 4)) // 2 * 2)
    return _upright(_flatten(tf.io.decode_webp(file, 0)[0]), _text(file, at + 8, _number(file, at + 4, 4)))


def _gif(file: tf.Tensor) -> tf.Tensor:
    def palette_bytes(flags: tf.Tensor) -> tf.Tensor:
        return flags // 128 * 6 * 2 ** (flags % 8)

    def after_blocks(start: tf.Tensor) -> tf.Tensor:
        return 1 + _walk(file, start, lambda at: _number(file, at, 1) > 0, lambda at: 1 + _number(file, at, 1))

    shared = palette_bytes(_number(file, 10, 1))
    frame = _walk(file, 13 + shared, lambda at: _text(file, at, 1) == b"!", lambda at: after_blocks(at + 2) - at)
    own = palette_bytes(_number(file, frame + 9, 1))
    first = _text(file, 0, after_blocks(frame + 11 + own)) + b";"
    # Transparent pixels decode to black. With an all-white palette, nothing else does.
    start, length = tf.where(own > 0, frame + 10, 13), tf.where(own > 0, own, shared)
    white = _text(first, 0, start) + _text(b"\xff" * 768, 0, length) + _text(first, start + length, _size(first))
    return tf.where(tf.io.decode_gif(white)[0] > 0, tf.io.decode_gif(first)[0], 255)


def _bmp(file: tf.Tensor) -> tf.Tensor:
    fields = {10: 4, 14: 4, 18: 4, 22: 4, 28: 2, 30: 4}
    start, header, width, height, bits, packing = (tf.cast(_number(file, *field), "int32") for field in fields.items())
    plain = (packing == 0) & (bits != 16) | (packing == 3) & (bits == 32) & (_number(file, 54, 4) == 0xFF0000)
    with tf.control_dependencies([tf.Assert(plain & (header >= 40), ["A compressed or 16-bit BMP is not read"])]):
        stride = (width * bits + 31) // 32 * 4
    rows = tf.reshape(tf.io.decode_raw(_text(file, start, stride * abs(height)), "uint8"), [abs(height), stride])
    rows = tf.cond(height > 0, lambda: tf.reverse(rows, [0]), lambda: rows)

    def indexed() -> tf.Tensor:
        palette = tf.io.decode_raw(_text(file, 14 + header, start - 14 - header)[None], "uint8", fixed_length=1024)
        indices = tf.cast(rows, "int32")[..., None] // 2 ** tf.range(8 - bits, -1, -bits) % 2**bits
        return tf.gather(
            tf.reverse(tf.reshape(palette, [256, 4])[:, :3], [1]), tf.reshape(indices, [abs(height), -1])[:, :width]
        )

    def direct() -> tf.Tensor:
        pixels = tf.reshape(rows[:, : width * bits // 8], [abs(height), width, bits // 8])
        has_alpha = (packing == 3) & (header >= 56) & (_number(file, 66, 4) > 0)
        return _flatten(tf.gather(pixels, tf.constant([2, 1, 0, 3])[: 3 + tf.cast(has_alpha, "int32")], axis=2))

    return tf.cond(bits <= 8, indexed, direct)
