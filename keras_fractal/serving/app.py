"""The routes, the limits, and the watch for new versions."""

import asyncio
import logging
from collections.abc import AsyncIterator
from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Handler

from keras_fractal.errors import UsageError
from keras_fractal.exporting.manifest import versions
from keras_fractal.serving.batching import Batcher
from keras_fractal.serving.protocol import Request
from keras_fractal.serving.servable import Servable

logger = logging.getLogger(__name__)

MAX_BODY_BYTES = 32 * 2**20
POLL_SECONDS = 1.0
RETRY_SECONDS = 5.0


class Server:
    """Serves the highest version under `base` as the model `name`."""

    def __init__(self, base: Path, name: str, max_queue: int) -> None:
        if not versions(base):
            raise UsageError(
                f"{base} has no numbered version folder. Pass the folder above one, as `export` writes it."
            )
        self.base, self.name, self.max_queue = base, name, max_queue
        self.servable = Servable(versions(base).popitem()[1])
        self._queued = 0

    def application(self) -> web.Application:
        """The aiohttp application."""
        app = web.Application(middlewares=[_errors_as_json], client_max_size=MAX_BODY_BYTES)
        for model in ("/v1/models/{name:[^/:]+}", r"/v1/models/{name:[^/:]+}/versions/{version:\d{1,18}}"):
            app.router.add_get(model, self._status)
            app.router.add_get(f"{model}/metadata", self._metadata)
            app.router.add_post(f"{model}:predict", self._predict)
        app.cleanup_ctx.append(self._background)
        return app

    async def _background(self, app: web.Application) -> AsyncIterator[None]:
        self._batcher = Batcher()
        tasks = [asyncio.create_task(work) for work in (self._batcher.work(), self._watch())]
        yield
        for task in tasks:
            task.cancel()

    async def _watch(self) -> None:
        """Swaps in a new version once it is warm. Requests under way keep the old one."""
        while True:
            await asyncio.sleep(POLL_SECONDS)
            try:
                found = versions(self.base)
                if found and max(found) != self.servable.number:
                    self.servable = await asyncio.to_thread(Servable, found[max(found)])
                    logger.info("Serving version %d.", self.servable.number)
            except Exception as error:
                logger.warning("Still serving version %d. The newest does not load: %s", self.servable.number, error)
                await asyncio.sleep(RETRY_SECONDS)

    def _find(self, request: web.Request) -> Servable:
        name, number = request.match_info["name"], int(request.match_info.get("version", self.servable.number))
        if (name, number) != (self.name, self.servable.number):
            raise web.HTTPNotFound(text=f"Servable not found. Served: {self.name}, version {self.servable.number}.")
        return self.servable

    async def _status(self, request: web.Request) -> web.Response:
        status = {"version": str(self._find(request).number), "state": "AVAILABLE"}
        return web.json_response(
            {"model_version_status": [status | {"status": {"error_code": "OK", "error_message": ""}}]}
        )

    async def _metadata(self, request: web.Request) -> web.Response:
        servable = self._find(request)
        spec = {"name": self.name, "signature_name": "", "version": str(servable.number)}
        return web.json_response(
            {"model_spec": spec, "metadata": {"signature_def": {"signature_def": servable.signature_defs}}}
        )

    async def _predict(self, request: web.Request) -> web.Response:
        servable, body = self._find(request), await request.read()
        if self._queued >= self.max_queue:
            raise web.HTTPServiceUnavailable(text=f"The queue is full, at {self.max_queue} requests. Try again.")
        self._queued += 1
        try:
            parsed = await asyncio.to_thread(Request.parse, body, servable.inputs, servable.view)
            return web.json_response(parsed.reply(await self._batcher.submit(servable, parsed)))
        finally:
            self._queued -= 1


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except (UsageError, web.RequestPayloadError) as error:
        return web.json_response({"error": str(error)}, status=400)
    except web.HTTPException as error:
        return web.json_response({"error": error.text}, status=error.status)


def serve(base: Path, name: str, host: str, port: int, max_queue: int) -> None:
    """Serves until SIGINT or SIGTERM, and answers the requests under way before it returns."""
    server = Server(base, name, max_queue)

    def announce(_: str) -> None:
        logger.info("Serving version %d at http://%s:%d/v1/models/%s", server.servable.number, host, port, name)

    web.run_app(server.application(), host=host, port=port, print=announce, access_log=None)
