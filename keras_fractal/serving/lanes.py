"""Bounds the memory of decoding over all requests. A costly request waits only behind other costly ones."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor

from aiohttp import web

from keras_fractal.errors import UsageError
from keras_fractal.serving.protocol import Request, TooCostly

# Work of up to this many bytes is quicker than handing it to a thread.
AT_ONCE_BYTES = 2**19
# For each lane: the bytes that a request may need, and how many such requests are worked on together.
LANES = ((64 * 10**6, 2), (640 * 10**6, 1))
# Decoded images of up to this many bytes wait for their batch outside their lane.
SMALL_BYTES = 2**18


class Lanes:
    """Each lane has threads of its own, because a thread keeps much of the memory that it has once used.

    Args:
        most_costly: How many requests may be in the last lane, so that they cannot fill the server's queue.
    """

    def __init__(self, most_costly: int) -> None:
        self._costly = asyncio.Semaphore(most_costly)
        self._lanes = [(most, asyncio.Semaphore(width), ThreadPoolExecutor(width)) for most, width in LANES]

    @contextlib.asynccontextmanager
    async def parsed(self, parse: Callable[[int], Request]) -> AsyncIterator[Request]:
        """Yields `parse(allowance)` for the first allowance for which that does not raise `TooCostly`."""
        async with contextlib.AsyncExitStack() as held:
            request = None
            with contextlib.suppress(TooCostly):
                request = parse(AT_ONCE_BYTES)
            for most, places, threads in self._lanes:
                if request is None:
                    await held.aclose()
                    if most == LANES[-1][0]:
                        if self._costly.locked():
                            raise web.HTTPServiceUnavailable(text="Too many large requests are waiting. Try again.")
                        await held.enter_async_context(self._costly)
                    await held.enter_async_context(places)
                    with contextlib.suppress(TooCostly):
                        request = await asyncio.get_running_loop().run_in_executor(threads, parse, most)
            if request is None:
                raise UsageError(
                    f"Decoding this would take over {LANES[-1][0] // 10**6} MB. Send smaller images, or fewer."
                )
            if request.batch.nbytes <= SMALL_BYTES:
                await held.aclose()
            yield request
