"""TensorFlow Serving's warm-up requests."""

import io
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import tensorflow as tf

from keras_fractal.data.decoding import to_pillow

WARMUP = Path("assets.extra/tf_serving_warmup_requests")


def request_for(signature: str, images: np.ndarray) -> dict[str, tf.Tensor]:
    """The input of a signature for uint8 images."""
    if signature != "serve_bytes":
        return {"images": tf.constant(images)}
    files = [io.BytesIO() for _ in images]
    for image, file in zip(images, files, strict=True):
        to_pillow(image).save(file, "PNG")
    return {"image_bytes": tf.constant([file.getvalue() for file in files], "string")}


def write_warmup(folder: Path, signatures: Iterable[str], images: np.ndarray) -> None:
    """Writes one `PredictionLog` for each signature.

    The four nested messages are encoded here: their package, tensorflow-serving-api, pins another
    version of TensorFlow.
    """
    with tf.io.TFRecordWriter(str(folder / WARMUP)) as writer:
        for signature in signatures:
            ((name, tensor),) = request_for(signature, images).items()
            model_spec = _field(3, signature.encode())
            entry = _field(1, name.encode()) + _field(2, tf.make_tensor_proto(tensor).SerializeToString())
            request = _field(1, model_spec) + _field(2, entry)
            writer.write(_field(6, _field(1, request)))


def _field(number: int, content: bytes) -> bytes:
    """A length-delimited field of a protocol buffer."""
    length, digits = len(content), []
    while length >= 128:
        length, digit = divmod(length, 128)
        digits.append(digit + 128)
    return bytes([number << 3 | 2, *digits, length]) + content
