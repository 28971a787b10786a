"""Receives bodies, so that neither large nor slow ones hold memory or keep other clients out."""

import asyncio
import contextlib
import functools
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import IO, Any

from aiohttp import BodyPartReader, web

MAX_BODY_BYTES, CHUNK_BYTES = 32 * 2**20, 2**17
# A client has this long between two pieces of its body, and this long for all of it.
PAUSE_SECONDS, BODY_SECONDS = 10.0, 120.0


class Uploads:
    """At most `most` bodies that are still arriving. One more ends the one that has been silent for longest."""

    def __init__(self, most: int) -> None:
        self.most, self.closing = most, False
        self._waiting: dict[asyncio.Timeout, None] = {}

    @contextlib.asynccontextmanager
    async def receive(self, request: web.Request) -> AsyncIterator[IO[bytes]]:
        """Yields a file with the body, or with the first file of a multipart body. A large one is on disk."""
        if (request.content_length or 0) > MAX_BODY_BYTES:
            raise _too_large()
        with tempfile.SpooledTemporaryFile(CHUNK_BYTES) as body:
            try:
                async with asyncio.timeout(BODY_SECONDS):
                    read = await self._patiently(lambda: _reader(request))
                    while chunk := await self._patiently(read):
                        if body.tell() + len(chunk) > MAX_BODY_BYTES:
                            raise _too_large()
                        body.write(chunk)
            except TimeoutError as error:
                if self.closing:
                    raise web.HTTPServiceUnavailable(text="The server is shutting down. Try again.") from error
                raise web.HTTPRequestTimeout(text="The body came too slowly.") from error
            except (ConnectionError, ValueError, AssertionError) as error:
                raise web.HTTPBadRequest(text=f"The body is incomplete or malformed: {error}") from error
            yield body

    def close(self) -> None:
        """Ends every upload that is waiting for its client, now and from now on."""
        self.closing = True
        while self._waiting:
            self._end_oldest()

    async def _patiently(self, read: Callable[[], Awaitable]) -> Any:
        async with asyncio.timeout(0 if self.closing else PAUSE_SECONDS) as timeout:
            if len(self._waiting) >= self.most:
                self._end_oldest()
            self._waiting[timeout] = None
            try:
                return await read()
            finally:
                self._waiting.pop(timeout, None)

    def _end_oldest(self) -> None:
        del self._waiting[oldest := next(iter(self._waiting))]
        if not oldest.expired():
            oldest.reschedule(0)


async def _reader(request: web.Request) -> Callable[[], Awaitable[bytes]]:
    if request.content_type != "multipart/form-data":
        return lambda: request.content.read(CHUNK_BYTES)
    async for part in await request.multipart():
        if isinstance(part, BodyPartReader) and part.filename is not None:
            return functools.partial(part.read_chunk, CHUNK_BYTES)
    raise web.HTTPBadRequest(text="The form holds no file.")


def _too_large() -> web.HTTPException:
    return web.HTTPRequestEntityTooLarge(MAX_BODY_BYTES, 0, text=f"The limit for a body is {MAX_BODY_BYTES:,} bytes.")
