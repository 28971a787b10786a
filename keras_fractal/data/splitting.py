"""Divides a source into training, validation and test images."""

import dataclasses
import hashlib
import logging
import os

import numpy as np

from keras_fractal.data.sources import Source
from keras_fractal.errors import UsageError

logger = logging.getLogger(__name__)

MAX_HELD_OUT = 5000


def divide(source: Source, val_fraction: float, test_fraction: float, limit: int | None = None) -> Source:
    """Holds out the splits that a source lacks, in equal shares of each class.

    The choice does not follow a run's seed: no run trains on the test images of another. A source
    that comes with a validation split and no test split is left so.

    Args:
        source: The images.
        val_fraction: The share of the training images that is held out for validation.
        test_fraction: The share that is held out for the test.
        limit: Keeps only about this many of the remaining training images.
    """
    splits = {"train" if name == "all" else name: indices for name, indices in source.splits.items()}
    if "train" not in splits:
        raise UsageError(f"{source.name} has no `train` folder with a subfolder of images for each class.")
    _check_classes(source, splits["train"])
    total = len(splits["train"])
    wanted = {"test": test_fraction if len(splits) == 1 else 0, "validation": val_fraction}
    # With the test images chosen by name, they stay out of training when the folder grows.
    names = [path.removeprefix(source.name) for path in source.paths] if len(splits) == 1 else []
    for name, fraction in wanted.items():
        if name not in splits and fraction:
            splits["train"], splits[name] = _draw(_shuffle(splits["train"], names), source.labels, fraction * total, 1)
    if limit and limit < len(splits["train"]):
        splits["train"] = _draw(_shuffle(splits["train"], names), source.labels, limit, 0)[1]
    return dataclasses.replace(source, splits={name: indices for name, indices in splits.items() if len(indices)})


def default_fraction(source: Source) -> float:
    """A tenth of the training images, or less where that would be over `MAX_HELD_OUT`."""
    return min(0.1, round(MAX_HELD_OUT / len(source.splits.get("train", source.labels)), 6))


def _shuffle(indices: np.ndarray, names: list[str]) -> np.ndarray:
    if names:
        return np.array(sorted(indices, key=lambda i: hashlib.sha256(os.fsencode(names[i])).digest()))
    # NumPy never changes the stream of RandomState, as it may that of Generator.
    return np.random.RandomState(0).permutation(indices)


def _draw(shuffled: np.ndarray, labels: np.ndarray, count: float, spare: int) -> tuple[np.ndarray, np.ndarray]:
    """Draws about `count` images, at least one of each class, but leaves each class `spare`."""
    of_class = labels[shuffled]
    drawn = []
    for label in np.unique(of_class):
        members = shuffled[of_class == label]
        drawn.append(members[: min(max(round(count * len(members) / len(shuffled)), 1), len(members) - spare)])
    chosen = np.sort(np.concatenate(drawn))
    return np.setdiff1d(shuffled, chosen), chosen


def _check_classes(source: Source, train: np.ndarray) -> None:
    trained = {source.class_names[label] for label in np.unique(source.labels[train])}
    if len(trained) < 2:
        raise UsageError(
            f"{source.name} has training images of one class only, {min(trained)!r}. "
            "Pass the folder that directly holds a subfolder for each of two or more classes."
        )
    spellings = {name.casefold().strip(): name for name in trained}
    for name in sorted(set(source.class_names) - trained):
        if twin := spellings.get(name.casefold().strip()):
            raise UsageError(f"The class {twin!r} is spelt {name!r} in another split. Give both folders one name.")
        logger.warning("The class %r has no training images, so the model cannot learn it.", name)
