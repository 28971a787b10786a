"""Reads images that the caller holds: a pair of images and labels, or a `tf.data.Dataset`."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from PIL import Image

from keras_fractal.data.decoding import Decoder
from keras_fractal.data.sources import Source
from keras_fractal.data.store import Store
from keras_fractal.errors import UsageError

NAME = "arrays"


def read_pair(images: Any, labels: Any, name: str) -> Source:
    """The source of a sequence of images and one of labels."""
    if len(images) != len(labels):
        raise UsageError(f"`data` needs a label for each image. Received: {len(images)} images, {len(labels)} labels.")
    images = images.numpy() if hasattr(images, "numpy") else images
    return _source(lambda index: as_array(images[index]), np.asarray(labels), name)


def read_dataset(dataset: Any, name: str) -> Source:
    """The source of a dataset of images and labels, in batches or not. It is read once, into a file on disk."""
    if int(dataset.cardinality()) == -1:
        raise UsageError("The tf.data.Dataset never ends. Leave out its `repeat`.")
    store, layouts, labels = Store(), [], []
    for element in dataset.as_numpy_iterator():
        pair = (element.get("image"), element.get("label")) if isinstance(element, dict) else element
        if not isinstance(pair, tuple) or len(pair) != 2 or any(part is None for part in pair):
            raise UsageError("The tf.data.Dataset must give (image, label), or a dict with `image` and `label`.")
        batched = pair[0].ndim == 4 or (pair[0].ndim == 3 and pair[0].shape[2] > 4 and np.ndim(pair[1]))
        for image, label in zip(*pair, strict=True) if batched else [pair]:
            store.append(image.tobytes())
            layouts.append((image.dtype, image.shape))
            labels.append(label)

    def array(index: int) -> np.ndarray:
        return as_array(np.frombuffer(store[index], layouts[index][0]).reshape(layouts[index][1]))

    # A dataset may shuffle anew each time, and is still the same data.
    return _source(array, np.array(labels), name, getattr(dataset, "class_names", ()), ordered=False)


def as_array(image: Any) -> np.ndarray:
    """One image as `[height, width, 1 to 4]` numbers."""
    if isinstance(image, Image.Image) and image.mode not in ("I", "F"):
        image = Decoder().read_raw(image).pixels
    array = np.asarray(image)
    if (
        array.ndim not in (2, 3)
        or np.atleast_3d(array).shape[2] > 4
        or not array.size
        or array.dtype.kind not in "buif"
    ):
        raise UsageError(
            "Each image must be numbers of the shape (height, width) or (height, width, 1 to 4 channels). "
            f"Received: {array.dtype} of the shape {array.shape}."
        )
    return np.atleast_3d(array)


def scaler(low: float, high: float, is_float: bool) -> Callable[[np.ndarray], np.ndarray]:
    """What makes uint8 or uint16 pixels of images whose values together run from `low` to `high`."""
    if not 0 <= low <= high <= (255.5 if is_float else 65535):
        raise UsageError(
            f"Pixels must be from 0 to 255, floats from 0 to 1, or 16-bit integers. Received: {low:g} to {high:g}. "
            "The model normalises them itself."
        )
    # Resizing can push floats from 0 to 1 a little over.
    factor, dtype = 255.0 if high < 1.5 else 1.0, "uint8" if high <= 255.5 else "uint16"

    def to_pixels(image: np.ndarray) -> np.ndarray:
        if image.dtype in ("uint8", "uint16"):
            return image
        return np.minimum(np.round(image * factor), np.iinfo(dtype).max).astype(dtype)

    return to_pixels


def _source(
    array: Callable[[int], np.ndarray], labels: np.ndarray, name: str, names: Sequence[str] = (), ordered: bool = True
) -> Source:
    if not len(labels):
        raise UsageError("`data` holds no images.")
    class_names, numbers = _classes(labels, names)
    keys, extremes = [], []
    for image in map(array, range(len(labels))):
        keys.append(hashlib.sha256(repr(image.shape).encode() + image.tobytes()).hexdigest()[:16])
        extremes.append((0, 255) if image.dtype == "uint8" else (image.min(), image.max()))
    to_pixels = scaler(np.min(extremes), np.max(extremes), array(0).dtype.kind == "f")
    order = np.arange(len(keys)) if ordered else np.lexsort([numbers, np.array(keys)])

    def item(index: int) -> np.ndarray:
        return to_pixels(array(order[index]))

    keys, identities = [keys[i] for i in order], [f"{name}[{i}]" for i in order]
    everything = {"all": np.arange(len(keys))}
    return Source(NAME, class_names, numbers[order], everything, item, identities, keys, "".join(keys).encode())


def _classes(labels: np.ndarray, names: Sequence[str]) -> tuple[list[str], np.ndarray]:
    """The class names and each image's number, from class numbers, texts or one-hot rows."""
    if labels.ndim == 2 and labels.shape[1] > 1 and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all():
        labels = labels.argmax(1)
    if labels.size != len(labels) or (labels.dtype.kind == "f" and not np.array_equal(labels, np.round(labels))):
        raise UsageError("Each image needs one label: a class number, a name or a one-hot row.")
    if labels.dtype.kind == "O":
        labels = np.array([label.decode() if isinstance(label, bytes) else str(label) for label in labels.ravel()])
    values, numbers = np.unique(labels.astype(int) if labels.dtype.kind == "f" else labels, return_inverse=True)
    texts = [value.decode() if isinstance(value, bytes) else str(value) for value in values.tolist()]
    return [names[value] for value in values] if names else texts, numbers.ravel()
