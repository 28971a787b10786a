"""Copies classified files into a folder for each class."""

import filecmp
import itertools
import re
import shutil
from collections.abc import Sequence
from pathlib import Path


class Sorter:
    """Fills `root`. It never overwrites or moves a file, and a second run adds no second copy."""

    def __init__(self, root: Path, class_names: Sequence[str]) -> None:
        root.mkdir(parents=True, exist_ok=True)
        self.folders = {name: root / _folder_name(name) for name in class_names}
        taken = {folder.name.casefold() for folder in self.folders.values()}
        self.unsure = root / next(name for n in itertools.count() if (name := "_" * n + "unsure") not in taken)

    def add(self, file: Path, label: str, unsure: bool) -> None:
        """Copies one file. If another has its name, the copy is numbered."""
        folder = self.unsure if unsure else self.folders[label]
        folder.mkdir(exist_ok=True)
        for number in itertools.count(1):
            target = folder / (file.name if number == 1 else f"{file.stem}-{number}{file.suffix}")
            try:
                target.touch(exist_ok=False)
            except FileExistsError:
                if target.is_file() and filecmp.cmp(file, target, shallow=False):
                    return
                continue
            try:
                shutil.copy2(file, target)
                return
            except BaseException:
                target.unlink()
                raise


def _folder_name(label: str) -> str:
    """A label from a table may hold anything. What a file system would misread is written as in a URL."""
    return re.sub(r'[\x00-\x1f/\\:*?"<>|]|^\.|%(?=[0-9A-F]{2})', lambda match: f"%{ord(match[0]):02X}", label)
