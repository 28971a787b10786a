"""Chooses the reader for whatever was given as `data`."""

import dataclasses
import importlib.util
import os
import posixpath
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from keras_fractal.data import memory, tfds_sets, trees
from keras_fractal.data.layout import Layout, split_named
from keras_fractal.data.sources import Source, from_entries, merge
from keras_fractal.data.table import read_table
from keras_fractal.errors import UsageError


def data_name(data: Any) -> str:
    """A short name, for a run folder."""
    if not _are_names(data):
        return memory.NAME
    name = Path(data if isinstance(data, str) else data[0]).expanduser().resolve().name
    return next((name[: -len(end)] for end in (*trees.ARCHIVES, *trees.TABLES) if name.lower().endswith(end)), name)


def open_source(
    data: Any, archives: str = "", train_split: str = "train", literal: bool = False, known: Collection[str] = ()
) -> Source:
    """Lists labelled images. A path wins over a name.

    Args:
        data: A folder, a CSV, an archive, `digits` or a tensorflow-datasets name, or a list of these; images
            and labels; a `tf.data.Dataset`; or a dict from the names of splits to any of them.
        archives: A folder that holds the files which tensorflow-datasets would download.
        train_split: What tensorflow-datasets is asked for as the training split.
        literal: See `Layout`.
        known: See `Layout`.
    """

    def open_part(part: Any, name: str = memory.NAME) -> Source:
        if isinstance(part, str | os.PathLike):
            return _open_named(os.fspath(part), archives, train_split, literal, known)
        if _are_names(part):
            sources = {source.name: source for source in map(open_part, part)}
            names = sorted(map(str, sources))
            return merge(tuple(names), [sources[name] for name in names]) if names[1:] else sources[names[0]]
        if hasattr(part, "as_numpy_iterator"):
            return memory.read_dataset(part, name)
        if isinstance(part, tuple | list) and len(part) == 2 and all(hasattr(half, "__len__") for half in part):
            return memory.read_pair(part[0], part[1], name)
        raise UsageError(
            "`data` must be a path or a name, a list of them, (images, labels), a tf.data.Dataset or a dict of splits. "
            f"Received: a {type(part).__name__}."
        )

    if not isinstance(data, Mapping):
        return open_part(data)
    if not data or not all(split_named(str(name)) for name in data):
        raise UsageError(f"The keys of `data` must be train, validation or test. Received: {list(data)}.")
    parts = []
    for name in sorted(data):
        source = open_part(data[name], name)
        parts.append(dataclasses.replace(source, splits={str(split_named(name)): np.arange(len(source.labels))}))
    return merge(memory.NAME, parts)


def _are_names(data: Any) -> bool:
    parts = data if isinstance(data, tuple | list) and data else [data]
    return all(isinstance(part, str | os.PathLike) for part in parts)


def _open_named(data: str, archives: str, train_split: str, literal: bool, known: Collection[str]) -> Source:
    path = Path(data).expanduser().resolve()
    if data and path.is_dir():
        return _open_tree(str(path), trees.list_folder(path), literal, known)
    if data == "digits":
        return _digits()
    if data == memory.NAME:
        raise UsageError("The images of this run came from Python, and are not stored. Pass them as `data` again.")
    if path.is_file() and path.name.lower().endswith(trees.ARCHIVES):
        return _open_tree(str(path), trees.list_archive(path), literal, known)
    if path.is_file() and path.suffix.lower() in trees.TABLES:
        found = read_table(trees.on_disk(str(path)), path.name, lambda: trees.list_folder(path.parent))
        return from_entries(str(path), *found)
    if path.is_file():
        raise UsageError(f"{data} is a file, but no CSV, zip or tar. `data` also takes a folder of class folders.")
    if not re.fullmatch(r"[a-z]\w*(/[\w.-]+)?(:[\d.*]+)?", data) or data.endswith((*trees.ARCHIVES, *trees.TABLES)):
        raise UsageError(f"The folder or file {data!r} does not exist.")
    if not importlib.util.find_spec("tensorflow"):
        raise UsageError(f"The folder {data!r} does not exist, and a tensorflow-datasets set needs TensorFlow.")
    return tfds_sets.read(data, archives, train_split)


def _open_tree(name: str, tree: trees.Tree, literal: bool, known: Collection[str]) -> Source:
    """By its class folders, or else by the one table beside its images."""
    tables = [key for key in tree if key.lower().endswith(trees.TABLES)]
    layout = Layout(name, {key: file for key, file in tree.items() if key not in tables}, literal, known)
    labels = {entry.label for entry in layout.entries}
    if len(labels) > 1 or (labels and (not tables or labels <= set(known))):
        return from_entries(name, layout.entries, layout.left_out)
    tables = [key for key in tables if split_named(posixpath.basename(key)) == "train" or len(tables) == 1] or tables
    if len(tables) > 1:
        raise UsageError(f"{name} has no class folders, and several tables. Pass the one with the labels as `data`.")
    if not tables:
        raise UsageError(f"{name} has no images in class folders. The layout is <folder>/<class>/<image>.")
    above, table = tables[0].removesuffix(posixpath.basename(tables[0])), posixpath.basename(tables[0])
    around = {key.removeprefix(above): file for key, file in tree.items()}
    return from_entries(name, *read_table(tree[tables[0]], table, lambda: around))


def _digits() -> Source:
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = np.round(digits.images[..., None] * 255 / 16).astype("uint8")
    identities, splits = [f"digits[{i}]" for i in range(len(images))], {"all": np.arange(len(images))}
    return Source("digits", list("0123456789"), digits.target, splits, images.__getitem__, identities)
