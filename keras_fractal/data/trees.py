"""Lists the images and the tables in a folder or an archive."""

import functools
import os
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from keras_fractal.data.decoding import TooLarge, UnreadableImage, open_image
from keras_fractal.data.store import Store
from keras_fractal.errors import UsageError
from keras_fractal.files import reading

# With formats that are not read: such a file is reported, where a text file is passed over.
SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff"),
    *(".heic", ".heif", ".avif", ".jxl", ".jp2", ".svg", ".psd", ".ico", ".tga", ".exr", ".hdr", ".dcm"),
    *(".pbm", ".pgm", ".ppm", ".pnm", ".dng", ".raw", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2"),
}
TABLES = (".csv", ".tsv")
ARCHIVES = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")
CLUTTER = {"__macosx", "thumbs.db", "@eadir", "$recycle.bin"}
MAX_ARCHIVE_BYTES, MAX_MEMBERS = 20 * 10**9, 2_000_000


class File(NamedTuple):
    """What names a file to the user, its length, and what gives its path or its content."""

    identity: str
    size: int
    read: Callable[[], Path | bytes]


Tree = dict[str, File]
"""Files by their paths below the top, with `/` between the parts."""


def on_disk(path: str) -> File:
    """A file of the file system, which may be missing."""
    return File(path, os.path.getsize(path) if os.path.exists(path) else 0, functools.partial(Path, path))


def find_images(folder: str | Path, also: tuple[str, ...] = (), _above: frozenset[str] = frozenset()) -> Iterator[str]:
    """The sorted paths of the images in `folder` and below it, and of the files that end in `also`.

    Links are followed, but not in circles.
    """
    real = os.path.realpath(folder)
    if real in _above:
        return
    with os.scandir(folder) as entries:
        visible = sorted((entry for entry in entries if not _is_clutter(entry.name)), key=lambda entry: entry.name)
    for entry in visible:
        if entry.is_dir():
            if not os.path.exists(os.path.join(entry, ".lock")):  # A run folder's plots are not data.
                yield from find_images(entry.path, also, _above | {real})
        # A broken link is reported later. On a pipe or a device, a read would wait for ever.
        elif (entry.is_file() or not os.path.exists(entry.path)) and _is_wanted(entry.name, also, entry.path):
            yield entry.path


def list_folder(root: Path) -> Tree:
    """The images and the tables below a folder."""
    start = len(os.path.join(root, ""))
    return {path[start:].replace(os.sep, "/"): on_disk(path) for path in find_images(root, TABLES)}


def list_archive(path: Path) -> Tree:
    """The images and the tables of a zip or a tar. They go into one unnamed file, so no name is ever opened."""
    store, tree = Store(), {}
    with reading(path, "Download it or pack it again."):
        for name, read in _zip_members(path) if path.suffix.lower() == ".zip" else _tar_members(path):
            parts = [part for part in name.replace("\\", "/").split("/") if part not in ("", ".")]
            if ".." in parts:
                raise UsageError(f"{path} has a member that points outside it: {name!r}. Pack it again.")
            if parts and not any(map(_is_clutter, parts)) and _is_wanted(parts[-1], TABLES, content := read()):
                key, stored = "/".join(parts), functools.partial(store.__getitem__, len(store))
                tree[key] = File(f"{path}/{key}", len(content), stored)
                store.append(content)
    return tree


def _zip_members(path: Path) -> Iterator[tuple[str, Callable[[], bytes]]]:
    try:
        # macOS and Linux write UTF-8 names without saying so.
        archive = zipfile.ZipFile(path, metadata_encoding="utf-8")
    except UnicodeDecodeError as error:
        raise UsageError(f"The names in {path} are not UTF-8. Unpack it, and pass the folder.") from error
    with archive:
        members = [member for member in archive.infolist() if not member.filename.endswith(("/", "\\"))]
        _check_size(path, sum(member.file_size for member in members), len(members))
        if any(member.flag_bits & 1 for member in members):
            raise UsageError(f"{path} has a password. Unpack it, and pass the folder.")
        yield from ((member.filename, functools.partial(archive.read, member)) for member in members)


def _tar_members(path: Path) -> Iterator[tuple[str, Callable[[], bytes]]]:
    """A tar has no index, so its size is known only as far as it has been read."""
    total = path.stat().st_size
    _check_size(path, total, 0)
    with tarfile.open(path) as archive:
        total = 0
        for count, member in enumerate(archive):
            if member.islnk():  # A further name of an earlier member.
                member.size = archive.getmember(member.linkname).size
            _check_size(path, total := total + member.size, count)
            if (member.isfile() or member.islnk()) and (file := archive.extractfile(member)):
                yield member.name, file.read


def _check_size(path: Path, size: int, members: int) -> None:
    if size > MAX_ARCHIVE_BYTES or members > MAX_MEMBERS:
        limit = f"{MAX_ARCHIVE_BYTES / 1e9:g} GB or {MAX_MEMBERS:,} files"
        raise UsageError(f"{path} holds more than the limit of {limit}. Unpack it, and pass the folder.")


def _is_clutter(name: str) -> bool:
    return name.startswith(".") or name.lower() in CLUTTER


def _is_wanted(name: str, also: tuple[str, ...], file: str | bytes) -> bool:
    suffix = os.path.splitext(name)[1].lower()
    if suffix in SUFFIXES or suffix in also:
        return True
    try:
        with open_image(Path(file) if isinstance(file, str) else file):
            return True
    except UnreadableImage as error:
        return isinstance(error, TooLarge)
