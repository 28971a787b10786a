"""Turns whatever a caller passes as images into a list of them."""

import os
from collections.abc import Iterable
from typing import Any

import numpy as np
from PIL import Image

from keras_fractal.data import memory
from keras_fractal.data.trees import find_images
from keras_fractal.errors import UsageError

Input = str | bytes | Image.Image | np.ndarray
"""A file's path, its content, a picture, or pixels that a `Decoder` takes."""


def list_inputs(given: Any, channels: int) -> tuple[list[Input], bool]:
    """The images, and whether `given` is one image and not a collection. The model has that many `channels`."""
    if isinstance(given, str | os.PathLike):
        path = os.path.expanduser(given)
        return (list(find_images(path)) or [path], False) if os.path.isdir(path) else ([path], True)
    if isinstance(given, Image.Image):
        return [given], True
    if isinstance(given, bytes | bytearray | memoryview):
        return [bytes(given)], True
    if hasattr(given, "read"):
        return list_inputs(given.read(), channels)
    if isinstance(given, list) and given and isinstance(given[0], list):
        given = np.asarray(given)
    if hasattr(given, "__array__") and np.asarray(given).dtype.kind in "buif":
        return _list_arrays(np.asarray(given), channels)
    if isinstance(given, Iterable):
        return [image for part in given for image in list_inputs(part, channels)[0]], False
    raise UsageError(
        "An image must be a path, a file's bytes, a PIL image or an array, or there may be a list of them. "
        f"Received: a {type(given).__name__}."
    )


def _list_arrays(array: np.ndarray, channels: int) -> tuple[list[Input], bool]:
    # For a colour model, three planes are far more likely one image with its channels first than three grey ones.
    is_batch = array.ndim == 4 or (array.ndim == 3 and array.shape[2] > 4 and channels == 1)
    images = [memory.as_array(image) for image in (array if is_batch else [array])]
    if not images:
        return [], False
    to_pixels = memory.scaler(array.min(), array.max(), array.dtype.kind == "f")
    return list(map(to_pixels, images)), not is_batch
