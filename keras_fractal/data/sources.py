"""`Source`, which every reader of labelled images returns."""

import dataclasses
import hashlib
import itertools
import os
import unicodedata
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from keras_fractal.data.decoding import Item


@dataclasses.dataclass(frozen=True)
class Source:
    """Labelled images, listed but not yet decoded.

    Attributes:
        name: What opens it again: an absolute path or the name of a set, or several.
        class_names: What the labels stand for.
        labels: The label of every image.
        splits: The indices of the images in "train", "validation" and "test", or in "all".
        item: The image with an index.
        identities: What tells a user which image is meant: its file, or its place in the set.
        keys: For each image, a name that stays when the data moves or grows. A published set needs none.
        stamp: Whatever else changes when the images do.
        groups: For each image, a name that it shares with those that must not be split from it, or "".
        left_out: A sentence for each part of the data that is not among the images.
        copied: The held-out images that have a copy among the training images, once that is known.
    """

    name: str | tuple[str, ...]
    class_names: list[str]
    labels: np.ndarray
    splits: dict[str, np.ndarray]
    item: Callable[[int], Item]
    identities: Sequence[str]
    keys: Sequence[str] = ()
    stamp: bytes = b""
    groups: Sequence[str] = ()
    left_out: Sequence[str] = ()
    copied: np.ndarray | None = None

    @property
    def training(self) -> np.ndarray:
        """The indices of the images that the source does not itself hold out."""
        return self.splits.get("train", self.splits.get("all", np.arange(0)))

    def fingerprint(self) -> str:
        """Changes when an image is added, removed, renamed or changes in length, but not when the data moves."""
        labels = self.labels.astype("<i8").tobytes()
        return hashlib.sha256(repr(self.class_names).encode() + labels + self.stamp).hexdigest()


class Entry(NamedTuple):
    """A file of a folder, an archive or a table. `key` is its path there, and `size` its length."""

    split: str
    label: str
    key: str
    identity: str
    size: int
    read: Callable[[], Item]
    group: str = ""


def from_entries(name: str, entries: Sequence[Entry], left_out: Sequence[str]) -> Source:
    """The source of some files. Their order does not matter."""
    entries = [entry._replace(label=_text(entry.label)) for entry in entries]
    entries.sort(key=lambda entry: (entry.split, entry.label, entry.key.split("/")))
    class_names = sorted({entry.label for entry in entries})
    numbers = {label: number for number, label in enumerate(class_names)}
    in_split = np.array([entry.split for entry in entries])
    return Source(
        name,
        class_names,
        np.array([numbers[entry.label] for entry in entries]),
        {split: np.flatnonzero(in_split == split) for split in sorted(set(in_split.tolist()))},
        lambda index: entries[index].read(),
        [entry.identity for entry in entries],
        [f"/{entry.key}" for entry in entries],
        os.fsencode("".join(f"/{entry.key}\0{entry.size}{entry.group}" for entry in entries)),
        [entry.group for entry in entries],
        left_out,
    )


def merge(name: str | tuple[str, ...], parts: Sequence[Source]) -> Source:
    """Puts sources together, by class name. Beside splits, the images of a source without any are for training."""
    class_names = sorted({label for part in parts for label in part.class_names})
    if all(label.isdecimal() for label in class_names):
        class_names.sort(key=int)
    numbers = {label: number for number, label in enumerate(class_names)}
    labels = [np.array([numbers[label] for label in part.class_names])[part.labels] for part in parts]
    starts = np.cumsum([0, *map(len, labels)])
    has_splits = any("all" not in part.splits for part in parts)
    splits: dict[str, list[np.ndarray]] = {}
    for part, start in zip(parts, starts, strict=False):
        for split, indices in part.splits.items():
            splits.setdefault("train" if split == "all" and has_splits else split, []).append(indices + start)

    def item(index: int) -> Item:
        part = int(np.searchsorted(starts, index, "right")) - 1
        return parts[part].item(index - starts[part])

    def joined(lists: list[Sequence[str]]) -> list[str]:
        return list(itertools.chain.from_iterable(lists))

    return Source(
        name,
        class_names,
        np.concatenate(labels),
        {split: np.concatenate(indices) for split, indices in splits.items()},
        item,
        joined([part.identities for part in parts]),
        joined([part.keys or part.identities for part in parts]),
        repr([(part.fingerprint(), list(part.splits)) for part in parts]).encode(),
        joined([part.groups or [""] * len(part.labels) for part in parts]),
        joined([part.left_out for part in parts]),
    )


def _text(label: str) -> str:
    # macOS stores accents apart from their letters, and other systems do not.
    return unicodedata.normalize("NFC", os.fsencode(label).decode(errors="backslashreplace"))
