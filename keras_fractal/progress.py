"""Shows how far a long job has come, on standard error."""

import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


def progress(items: Iterable[Any] | None, what: str, total: int, hidden: bool = False) -> tqdm:
    """A bar that a quick job never shows. In a log, it is written seldom."""
    in_log = not sys.stderr.isatty()
    wait, interval = (10, 10) if in_log else (1, 0.2)
    return tqdm(items, what, total, in_log, unit=" images", delay=wait, mininterval=interval, disable=hidden)
