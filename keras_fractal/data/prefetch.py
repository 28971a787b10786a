"""Runs work in threads, a bounded distance ahead of its consumer."""

import collections
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

THREADS = min(os.cpu_count() or 1, 16)


def chunks(array: np.ndarray, size: int) -> list[np.ndarray]:
    """Consecutive parts of `size` rows, and what is left."""
    return np.split(array, range(size, len(array), size))


def prefetch[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], threads: int = THREADS
) -> Iterator[Result]:
    """Like `map`, with at most `threads` results waiting."""
    pending: collections.deque[Future[Result]] = collections.deque()
    with ThreadPoolExecutor(threads) as pool:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
