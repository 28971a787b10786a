"""Applies an embedded ICC profile inside a graph.

It handles RGB profiles made of three curves and a matrix, as those of cameras, phones and screens are.
"""

import numpy as np
import tensorflow as tf

# From the profiles' common space, XYZ under D50, to linear sRGB.
TO_SRGB = np.array([[3.1339, -1.6169, -0.4906], [-0.9788, 1.9161, 0.0335], [0.0719, -0.2290, 1.4052]], "float32")
LEVELS = np.linspace(0, 1, 256, dtype="float32")


def to_srgb(image: tf.Tensor, profile: tf.Tensor) -> tf.Tensor:
    """uint8 `[height, width, 3]` as a viewer shows it. Any other kind of `profile`, or none, changes nothing."""
    # Every field that is needed starts on a word of four bytes. The zeros behind stand in for a profile's lost end.
    length = (tf.strings.length(profile) // 4 + 512) * 4
    words = tf.io.decode_raw(profile[None], "int32", little_endian=False, fixed_length=length)[0]
    tags = tf.reshape(words[33 : 33 + 3 * tf.clip_by_value(words[32], 0, 100)], (-1, 3))
    names = np.frombuffer(b"rXYZgXYZbXYZrTRCgTRCbTRC", ">i4").astype("int32")
    matches = tags[:, :1] == names

    def convert() -> tf.Tensor:
        starts = tf.clip_by_value(tf.gather(tags[:, 1], tf.argmax(matches)) // 4, 0, length // 4 - 16)
        primaries = tf.cast(tf.gather(words, starts[:3] + np.array([[2], [3], [4]], "int32")), "float32") / 2**16
        matrix, curves = TO_SRGB @ primaries, tf.stack([_curve(words[starts[i] :]) for i in (3, 4, 5)])

        def apply(pixels: tf.Tensor) -> tf.Tensor:
            linear = tf.gather(tf.reshape(curves, [-1]), tf.cast(pixels, "int32") + tf.constant([0, 256, 512]))
            linear = tf.clip_by_value(tf.tensordot(linear, matrix, [[2], [1]]), 0, 1)
            encoded = tf.where(linear > 0.0031308, 1.055 * linear ** (1 / 2.4) - 0.055, 12.92 * linear)
            return tf.round(255 * encoded)

        # Most profiles say sRGB, and a photograph's worth of arithmetic would change nothing.
        probe = np.random.default_rng(0).integers(40, 216, (8, 8, 3))
        matters = tf.reduce_max(tf.abs(apply(probe) - probe)) > 1
        return tf.cond(matters, lambda: tf.cast(apply(image), "uint8"), lambda: image)

    return tf.cond(tf.reduce_all(tf.reduce_any(matches, 0)), convert, lambda: image)


def _curve(words: tf.Tensor) -> tf.Tensor:
    """The linear light of each 8-bit level, by the tag that `words` start with."""

    def table() -> tf.Tensor:
        halves = tf.reshape(tf.stack([words[3:] // 2**16 % 2**16, words[3:] % 2**16], 1), [-1])
        points = tf.cast(halves[: tf.maximum(words[2], 1)], "float32")
        place = LEVELS * tf.cast(tf.size(points) - 1, "float32")
        low, high = (tf.gather(points, tf.cast(f(place), "int32")) / 65535 for f in (tf.floor, tf.math.ceil))
        gamma = tf.where(words[2] == 1, points[0] / 256, 1.0)
        return tf.where(words[2] > 1, low + (high - low) * (place - tf.floor(place)), LEVELS**gamma)

    def formula() -> tf.Tensor:
        # The ICC's five kinds of formula have 1, 3, 4, 5 and 7 parameters.
        kind, (g, a, b, c, d, e, f) = words[2] // 2**16, tf.unstack(tf.cast(words[3:10], "float32") / 2**16, 7)
        power = tf.maximum(a * LEVELS + b, 0) ** g
        kinds = [LEVELS**g, power, power + c, tf.where(d <= LEVELS, power, c * LEVELS)]
        return tf.stack([*kinds, tf.where(d <= LEVELS, power + e, c * LEVELS + f)])[tf.clip_by_value(kind, 0, 4)]

    return tf.cond(words[0] == int.from_bytes(b"para"), formula, table)
