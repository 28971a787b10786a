"""Divides a source into training, validation and test images, and stores the division."""

import base64
import dataclasses
import hashlib
import logging
import os
import zlib
from collections.abc import Sequence

import numpy as np

from keras_fractal.data.sources import Source
from keras_fractal.errors import UsageError, some

logger = logging.getLogger(__name__)

MAX_HELD_OUT = 5000
CODES, COPIED = {"train": 1, "validation": 2, "test": 3}, 4


def divide(
    source: Source, val_fraction: float, test_fraction: float, limit: int = 0, groups: np.ndarray | None = None
) -> Source:
    """Holds out the splits that a source lacks, in equal shares of each class.

    The choice does not follow a run's seed: no run trains on the test images of another. A source
    that comes with a validation split and no test split is left so.

    Args:
        source: The images.
        val_fraction: The share of the training images that is held out for validation.
        test_fraction: The share that is held out for the test.
        limit: Keeps only about this many of the remaining training images.
        groups: A number for each image. Those that share one stay on one side.
    """
    splits = {"train" if name == "all" else name: indices for name, indices in source.splits.items()}
    total, alone = len(splits["train"]), np.arange(len(source.labels))
    wanted = {"test": test_fraction if len(splits) == 1 else 0, "validation": val_fraction}
    # With the test images chosen by name, they stay out of training when the folder grows.
    keys = source.keys if len(splits) == 1 else ()
    for name, fraction in wanted.items():
        if name not in splits and fraction:
            together = alone if groups is None else groups
            splits[name] = _draw(_shuffle(splits["train"], keys), source.labels, together, fraction * total, 1)
            splits["train"] = np.setdiff1d(splits["train"], splits[name])
    if limit and limit < len(splits["train"]):
        splits["train"] = _draw(_shuffle(splits["train"], keys), source.labels, alone, limit, 0)
    splits = {name: indices for name, indices in splits.items() if len(indices)}
    if groups is None:
        return dataclasses.replace(source, splits=splits)
    held_out = np.concatenate([alone[:0], *(indices for name, indices in splits.items() if name != "train")])
    copied = held_out[np.isin(groups[held_out], groups[splits["train"]])]
    return dataclasses.replace(source, splits=splits, copied=copied)


def default_fraction(source: Source) -> float:
    """A tenth of the training images, or less where that would be over `MAX_HELD_OUT`."""
    return min(0.1, round(MAX_HELD_OUT / max(len(source.training), 1), 6))


def encode(divided: Source) -> str:
    """The division as text. A run keeps it, so that no later rule or rounding can move an image."""
    codes = np.zeros(len(divided.labels), "uint8")
    for name, indices in divided.splits.items():
        codes[indices] = CODES[name]
    codes[divided.copied if divided.copied is not None else []] += COPIED
    return base64.b64encode(zlib.compress(codes.tobytes())).decode()


def decode(source: Source, text: str) -> Source:
    """The same images, divided as `encode` found them."""
    codes = np.frombuffer(zlib.decompress(base64.b64decode(text)), "uint8")
    splits = {name: indices for name, code in CODES.items() if len(indices := np.flatnonzero(codes % COPIED == code))}
    return dataclasses.replace(source, splits=splits, copied=np.flatnonzero(codes >= COPIED))


def check_classes(source: Source) -> None:
    """Refuses a source on which no classifier can be trained, or whose splits name their classes differently."""
    if not len(source.training):
        raise UsageError(f"{source.name} has no training images. It needs a `train` split with two or more classes.")
    trained = {source.class_names[label] for label in np.unique(source.labels[source.training])}
    if len(trained) < 2:
        raise UsageError(
            f"{source.name} has training images of one class only, {min(trained)!r}. "
            "Pass the folder that directly holds a subfolder for each of two or more classes."
        )
    spellings = {name.casefold().strip(): name for name in trained}
    untrained = sorted(set(source.class_names) - trained)
    for name in untrained:
        if twin := spellings.get(name.casefold().strip()):
            raise UsageError(f"The class {twin!r} is spelt {name!r} in another split. Give both one name.")
    for split, indices in source.splits.items():
        if not trained & (present := {source.class_names[label] for label in np.unique(source.labels[indices])}):
            raise UsageError(
                f"The {split} classes ({some(sorted(present))}) are not the training classes "
                f"({some(sorted(trained))}). Give them the same names."
            )
    for name in untrained:
        logger.warning("The class %r has no training images, so the model cannot learn it.", name)


def _shuffle(indices: np.ndarray, keys: Sequence[str]) -> np.ndarray:
    if keys:
        return np.array(sorted(indices, key=lambda i: hashlib.sha256(os.fsencode(keys[i])).digest()))
    # NumPy never changes the stream of RandomState, as it may that of Generator.
    return np.random.RandomState(0).permutation(indices)


def _draw(shuffled: np.ndarray, labels: np.ndarray, groups: np.ndarray, count: float, spare: int) -> np.ndarray:
    """Draws whole groups: about `count` images, some of each class if it can, but leaves each class `spare`."""
    left = np.bincount(labels[shuffled])
    wanted = np.maximum(np.round(count * left / len(shuffled)), 1)
    taken = np.zeros_like(left)
    members: dict[int, list[int]] = {}
    for group, index in zip(groups[shuffled].tolist(), shuffled.tolist(), strict=True):
        members.setdefault(group, []).append(index)
    drawn: list[int] = []
    # A group too large for the share is a last resort, for a class that got nothing.
    for last_resort in (False, True):
        for group, indices in sorted(members.items(), key=lambda item: len(item[1]) * last_resort):
            label = labels[indices[0]]
            if taken[label] >= (1 if last_resort else wanted[label]):
                continue
            sizes = np.bincount(labels[indices], minlength=len(left))
            fits = last_resort or taken[label] + sizes[label] / 2 <= wanted[label]
            if fits and (left - sizes >= np.minimum(left, spare)).all():
                left, taken = left - sizes, taken + sizes
                drawn += members.pop(group)
    return np.sort(np.array(drawn, int))
