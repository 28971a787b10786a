"""Finds the images, classes and splits in a folder."""

import logging
import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from keras_fractal.data.decoding import TooLarge, UnreadableImage, open_image
from keras_fractal.errors import UsageError

logger = logging.getLogger(__name__)

SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLITS |= dict.fromkeys(("val", "valid", "validation"), "validation")
SPLIT_WORD = re.compile(r"(?<![a-z])(train|test|val)(?![a-z])")
# With formats that are not read: such a file is reported, where a text file is passed over.
SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff"),
    *(".heic", ".heif", ".avif", ".jxl", ".jp2", ".svg", ".psd", ".ico", ".tga", ".exr", ".hdr", ".dcm"),
    *(".pbm", ".pgm", ".ppm", ".pnm", ".dng", ".raw", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2"),
}
CLUTTER = {"__macosx", "thumbs.db", "@eadir", "$recycle.bin"}

Classes = dict[str, list[str]]
"""The paths of each class's images."""


def find_images(folder: str | Path, _above: frozenset[str] = frozenset()) -> Iterator[str]:
    """The paths of the images in `folder` and below it, sorted. Links are followed, but not in circles."""
    real = os.path.realpath(folder)
    if real not in _above:
        for entry in _entries(folder):
            if entry.is_dir():
                yield from find_images(entry.path, _above | {real})
            elif _is_image(entry):
                yield entry.path


def scan(root: Path) -> dict[str, Classes]:
    """Lists `root/<class>/...` as one split named "all", or `root/<split>/<class>/...` by split."""
    folders = _classes(root)
    named = [name for name in folders if name.lower() in SPLITS]

    def is_nested(name: str) -> bool:
        return all(Path(path).parent.parent != root for path in folders[name])

    # One such name among others is a class, such as "train" beside "bus", if images lie directly in it.
    beside_classes = len(named) == 1 < len(folders) and not is_nested(named[0])
    if not named or beside_classes:
        suspects = [name for name in folders if SPLIT_WORD.search(name.lower()) and is_nested(name)]
        if len(suspects) > 1:
            raise UsageError(f"{', '.join(suspects)} in {root} look like splits. Name them train, val and test.")
        return {"all": folders}
    if others := [name for name in folders if name not in named]:
        raise UsageError(
            f"{root} holds both splits ({', '.join(named)}) and other folders of images ({', '.join(others)}). "
            "Move those into a split, or out of the folder."
        )
    splits: dict[str, Classes] = {}
    for name in named:
        for label, paths in _classes(root / name).items():
            splits.setdefault(SPLITS[name.lower()], {}).setdefault(label, []).extend(paths)
    return splits


def _classes(folder: Path) -> Classes:
    classes: Classes = {}
    loose = []
    for entry in _entries(folder):
        if not entry.is_dir():
            loose += [entry.name] * _is_image(entry)
        elif paths := list(find_images(entry.path, frozenset({os.path.realpath(folder)}))):
            # macOS stores accents apart from their letters, and other systems do not.
            name = unicodedata.normalize("NFC", os.fsencode(entry.name).decode(errors="backslashreplace"))
            classes.setdefault(name, []).extend(paths)
    if loose and (classes or folder.name.lower() in SPLITS):
        logger.warning("Skipping %d images in %s that are in no class folder, such as %s", len(loose), folder, loose[0])
    return classes


def _entries(folder: str | Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        visible = [entry for entry in entries if entry.name[0] != "." and entry.name.lower() not in CLUTTER]
    # A run folder's plots are not data.
    visible = [entry for entry in visible if not (entry.is_dir() and os.path.exists(os.path.join(entry, ".lock")))]
    return sorted(visible, key=lambda entry: entry.name)


def _is_image(entry: os.DirEntry[str]) -> bool:
    if not entry.is_file() and os.path.exists(entry.path):
        return False  # A pipe or a device, on which a read would wait for ever.
    if os.path.splitext(entry.name)[1].lower() in SUFFIXES:
        return True
    try:
        with open_image(Path(entry.path)):
            return True
    except UnreadableImage as error:
        return isinstance(error, TooLarge)
