"""Shows how far a long job has come, on standard error."""

import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


def progress(items: Iterable[Any] | None, what: str, total: int, hidden: bool = False) -> tqdm:
    """A bar that a quick job never shows. In a log, it is written seldom."""
    wait, interval = (1, 0.2) if sys.stderr.isatty() else (10, 10)
    return tqdm(items, what, total, False, unit=" images", delay=wait, mininterval=interval, disable=hidden)
