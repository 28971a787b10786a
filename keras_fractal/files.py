"""Writes files so that a crash or a full disk leaves the old ones whole, and names those that are not."""

import contextlib
import csv
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from keras_fractal.errors import UsageError

StrPath = str | os.PathLike[str]


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a hidden path to write. If the block succeeds, that file becomes `path`."""
    partial = path.with_name(f".partial-{path.name}")
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def reading(path: Path, mend: str = "Put back a copy.") -> Iterator[None]:
    """Blames `path` for what goes wrong in the block. Each library has errors of its own for half a file."""
    try:
        yield
    except (UsageError, PermissionError, MemoryError):
        raise
    except Exception as error:
        raise UsageError(f"{path} is damaged or incomplete ({type(error).__name__}). {mend}") from error


def write_json(path: Path, content: Any) -> None:
    """Replaces `path` with indented JSON."""
    with replacing(path) as partial:
        partial.write_text(json.dumps(content, indent=2) + "\n")


def write_csv(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    """Replaces `path` with a table that has a column for every name in `rows`."""
    with replacing(path) as partial, partial.open("w", newline="") as file:
        table = csv.DictWriter(file, dict.fromkeys(name for row in rows for name in row))
        table.writeheader()
        table.writerows(rows)
