"""Decodes image files inside a graph, to the pixels that a `Decoder` gives.

TensorFlow's decoders ignore orientation, colour profiles, a BMP's palette and a GIF's transparency.
The few header fields that these need are read here with ordinary operations.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_fractal.data.decoding import JPEG_END, ORIENTATIONS, Decoder, blend
from keras_fractal.exporting.colour import to_srgb

FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP")
ORIENTATION_TAG = 0x0112


class _Parts(NamedTuple):
    """A file taken apart: uint8 pixels, with opacity as any fourth channel, and its metadata."""

    image: tf.Tensor
    exif: tf.Tensor | bytes = b""
    profile: tf.Tensor | bytes = b""


def decode(file: tf.Tensor, decoder: Decoder) -> tf.Tensor:
    """Maps the content of one file to upright uint8 `[height, width, 3]`."""
    readers = {b"\xff\xd8": _jpeg, b"\x89P": _png, b"BM": _bmp, b"GI": _gif, b"RI": _webp}
    matches = tf.strings.substr(file, 0, 2) == list(readers)
    with tf.control_dependencies([tf.Assert(tf.reduce_any(matches), [f"Not one of {', '.join(FORMATS)}"])]):
        index = tf.argmax(tf.cast(matches, "int32"), output_type="int32")
    branches = [lambda read=read: list(map(tf.convert_to_tensor, read(file, decoder))) for read in readers.values()]
    image, exif, profile = tf.switch_case(index, branches)
    image = tf.ensure_shape(image, (None, None, None))
    colour, alpha = tf.ensure_shape(image[..., :3], (None, None, 3)), image[..., 3:]
    fallback = tf.constant(1, "int64")
    if decoder.as_viewer:
        colour, fallback = tf.cond(_size(profile) > 0, lambda: to_srgb(colour, profile), lambda: colour), _xmp(file)

    def flatten() -> tf.Tensor:
        return tf.cast(blend(tf.cast(colour, "int32"), tf.cast(alpha, "int32"), decoder.background), "uint8")

    flat = tf.cond(tf.reduce_any(alpha < 255), flatten, lambda: colour)
    code = tf.cond(_size(exif) > 0, lambda: _orientation(exif, fallback), lambda: fallback)
    return tf.ensure_shape(tf.cond((code > 1) & (code <= 8), lambda: _turn(flat, code), lambda: flat), (None, None, 3))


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


def _orientation(exif: tf.Tensor, fallback: tf.Tensor) -> tf.Tensor:
    tiff = _text(exif, tf.where(_text(exif, 0, 4) == b"Exif", 6, 0), _size(exif))
    little = _text(tiff, 0, 2) == b"II"
    first = _number(tiff, 4, 4, little) + 2
    end = first + 12 * _number(tiff, first - 2, 2, little)
    entry = _walk(tiff, first, lambda at: _number(tiff, at, 2, little) != ORIENTATION_TAG, lambda at: 12)
    length_four = _number(tiff, entry + 2, 2, little) == 4
    code = tf.where(length_four, _number(tiff, entry + 8, 4, little), _number(tiff, entry + 8, 2, little))
    return tf.where(entry < tf.minimum(end, _size(tiff)), code, fallback)


def _xmp(file: tf.Tensor) -> tf.Tensor:
    """The digit after `tiff:Orientation="` or `<tiff:Orientation>`. Without one, a number that is no orientation."""
    parts = tf.raw_ops.StringSplitV2(input=file[None], sep="tiff:Orientation", maxsplit=1).values
    digit = _number(parts[-1], tf.where(_text(parts[-1], 0, 1) == b">", 1, 2), 1) - ord("0")
    return digit * tf.size(parts[1:], "int64")


def _turn(image: tf.Tensor, code: tf.Tensor) -> tf.Tensor:
    swap, rows, columns = tf.unstack(tf.gather(list(ORIENTATIONS.values()), code - 1))
    return tf.reverse(tf.transpose(image, tf.where(swap, [1, 0, 2], [0, 1, 2])), tf.where([rows, columns])[:, 0])


def _jpeg(file: tf.Tensor, decoder: Decoder) -> _Parts:
    def length(at: tf.Tensor) -> tf.Tensor:
        return 2 + _number(file, at + 2, 2, False)

    def segment(start: bytes, skip: int) -> tf.Tensor:
        def found(at: tf.Tensor) -> tf.Tensor:
            return _text(file, at + 4, len(start)) == start

        at = _walk(file, 2, lambda at: ~found(at) & (_text(file, at, 2) != b"\xff\xda"), length)
        return tf.where(found(at), _text(file, at + 4 + skip, tf.maximum(length(at) - 4 - skip, 0)), b"")

    def pixels(content: tf.Tensor) -> tf.Tensor:
        return tf.io.decode_jpeg(content, 3, dct_method="INTEGER_ACCURATE")

    def without_end() -> tf.Tensor:
        # With an end marker, any cut JPEG decodes. A whole one does not care what comes before the marker.
        one, other = pixels(file + JPEG_END), pixels(file + b"U" * 16 + JPEG_END)
        with tf.control_dependencies([tf.Assert(tf.reduce_all(one == other), ["The JPEG is truncated"])]):
            return tf.identity(one)

    image = tf.cond(tf.strings.substr(file, -2, 2) == JPEG_END, lambda: pixels(file), without_end)
    return _Parts(image, segment(b"Exif\0\0", 0), segment(b"ICC_PROFILE\0", 14))


def _png(file: tf.Tensor, decoder: Decoder) -> _Parts:
    def chunk(name: bytes) -> tf.Tensor:
        at = _walk(file, 8, lambda at: _text(file, at + 4, 4) != name, lambda at: 12 + _number(file, at, 4, False))
        return _text(file, at + 8, _number(file, at, 4, False))

    def deep() -> tf.Tensor:
        image = tf.cond(has_alpha, *(lambda n=n: tf.io.decode_png(file, n, "uint16") for n in (4, 3)))
        divisors = tf.constant([2 ** (decoder.bits - 8)] * 3 + [256])[: tf.shape(image)[2]]
        return tf.saturate_cast(tf.cast(image, "int32") // divisors, "uint8")

    def profile() -> tf.Tensor:
        name_end = _walk(packed, 0, lambda at: _number(packed, at, 1) > 0, lambda at: 1)
        return tf.io.decode_compressed(_text(packed, name_end + 2, _size(packed)), "ZLIB")

    def plain() -> tf.Tensor:
        return tf.cond(has_alpha, lambda: tf.io.decode_png(file, 4), lambda: tf.io.decode_png(file, 3))

    # Asked for an alpha channel that a PNG of under 8 bits lacks, TensorFlow makes it nearly transparent.
    has_alpha = (_number(file, 25, 1) >= 4) | (_size(chunk(b"tRNS")) > 0)
    is_deep, packed = _number(file, 24, 1) == 16, chunk(b"iCCP")
    found = tf.cond((_size(packed) > 0) & ~is_deep, profile, lambda: b"")
    return _Parts(tf.cond(is_deep, deep, plain), chunk(b"eXIf"), found)


def _webp(file: tf.Tensor, decoder: Decoder) -> _Parts:
    def chunk(name: bytes) -> tf.Tensor:
        at = _walk(file, 12, lambda at: _text(file, at, 4) != name, lambda at: (9 + _number(file, at + 4, 4)) // 2 * 2)
        return _text(file, at + 8, _number(file, at + 4, 4))

    return _Parts(tf.io.decode_webp(file, 0)[0], chunk(b"EXIF"), chunk(b"ICCP"))


def _gif(file: tf.Tensor, decoder: Decoder) -> _Parts:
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
    return _Parts(tf.concat([tf.io.decode_gif(first)[0], tf.io.decode_gif(white)[0, ..., :1]], 2))


def _bmp(file: tf.Tensor, decoder: Decoder) -> _Parts:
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
        return tf.gather(pixels, tf.constant([2, 1, 0, 3])[: 3 + tf.cast(has_alpha, "int32")], axis=2)

    return _Parts(tf.cond(bits <= 8, indexed, direct))
