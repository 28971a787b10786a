"""Writes files so that a crash or a full disk leaves the old ones whole, and names those that are not."""

import contextlib
import csv
import json
import os
import re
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


def write_csv(path: Path, rows: Sequence[Mapping[str, Any]], names: Sequence[str] = ()) -> None:
    """Replaces `path` with a UTF-8 table of the columns `names`, or else of every name in `rows`.

    Text that a spreadsheet would run as a formula gets an apostrophe before it.
    """
    with replacing(path) as partial, partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        table = csv.DictWriter(file, names or dict.fromkeys(name for row in rows for name in row))
        table.writeheader()
        table.writerows({name: _harmless(cell) for name, cell in row.items()} for row in rows)


def _harmless(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and re.match(r"[\t\r]|\s*[-=+@]", cell) else cell
