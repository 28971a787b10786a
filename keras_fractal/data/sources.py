"""The three sources of labelled images: a folder, tensorflow-datasets and the bundled digits."""

import dataclasses
import hashlib
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from keras_fractal.data import folder, tfds_sets
from keras_fractal.data.decoding import read_image
from keras_fractal.errors import UsageError


@dataclasses.dataclass(frozen=True)
class Source:
    """Labelled images, listed but not yet decoded.

    Attributes:
        name: The absolute path of a folder, or the name of a dataset.
        class_names: What the labels stand for.
        labels: The label of every image.
        splits: The indices of the images in "train", "validation" and "test", or in "all".
        read: Decodes the image with an index; see `read_image`.
        paths: The file of every image, if it has one.
    """

    name: str
    class_names: list[str]
    labels: np.ndarray
    splits: dict[str, np.ndarray]
    read: Callable[[int, int | None], np.ndarray]
    paths: Sequence[str] = ()

    def identity(self, index: int) -> str:
        """What tells a user which image is meant: its file, or else its place in the set."""
        return self.paths[index] if self.paths else f"{self.name}[{index}]"

    def fingerprint(self) -> str:
        """Changes when an image is added, removed, renamed or changes in length, but not when the folder moves."""
        digest = hashlib.sha256(repr(self.class_names).encode() + self.labels.astype("<i8").tobytes())
        for path in self.paths:
            size = os.path.getsize(path) if os.path.exists(path) else 0
            digest.update(os.fsencode(f"{path.removeprefix(self.name)}\0{size}"))
        return digest.hexdigest()

    def survives_mirroring(self) -> bool:
        """False for digits, letters and directions, as far as the names tell."""
        glyphs = all((len(name) == 1 and name.isascii()) or name.isdigit() for name in self.class_names)
        sided = any(re.search(r"(?<![a-z])(left|right)(?![a-z])", name.lower()) for name in self.class_names)
        known = re.search(r"(?<!fashion[-_])mnist|svhn|digits|omniglot", Path(self.name).name.lower())
        return not (glyphs or sided or known)


def open_source(data: str, archives: str | None = None, train_split: str = "train") -> Source:
    """Lists a folder, `digits` or a tensorflow-datasets set. A folder wins over a name.

    Args:
        data: The path or the name.
        archives: A folder that holds the files which tensorflow-datasets would download.
        train_split: What tensorflow-datasets is asked for as the training split.
    """
    path = Path(data).expanduser()
    if data and path.is_dir():
        return _folder(path.resolve())
    if data == "digits":
        return _digits()
    if path.is_file():
        raise UsageError(f"{data} is a file. `data` takes a folder with a subfolder for each class; unpack an archive.")
    if not re.fullmatch(r"[a-z]\w*(/[\w.-]+)?(:[\d.*]+)?", data):
        raise UsageError(f"The folder {data!r} does not exist.")
    class_names, store, labels, splits = tfds_sets.read(data, archives, train_split)
    return Source(data, class_names, labels, splits, lambda i, n: read_image(store[i], n))


def _folder(root: Path) -> Source:
    found = folder.scan(root)
    class_names = sorted({name for classes in found.values() for name in classes})
    if not class_names:
        raise UsageError(f"{root} has no images in class folders. The layout is <folder>/<class>/<image>.")
    number = {name: label for label, name in enumerate(class_names)}
    paths: list[str] = []
    labels, splits = [], {}
    for split, classes in sorted(found.items()):
        start = len(paths)
        for name, files in sorted(classes.items()):
            paths += files
            labels += [number[name]] * len(files)
        splits[split] = np.arange(start, len(paths))
    return Source(str(root), class_names, np.array(labels), splits, lambda i, n: read_image(Path(paths[i]), n), paths)


def _digits() -> Source:
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = np.round(digits.images[..., None] * 255 / 16).astype("uint8")
    return Source("digits", list("0123456789"), digits.target, {"all": np.arange(len(images))}, lambda i, n: images[i])
