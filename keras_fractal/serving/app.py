"""The routes, the limits, and the watch for new versions."""

import asyncio
import functools
import logging
import re
import time
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import IO, Any

import prometheus_client as prometheus
from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler

from keras_fractal.errors import UsageError, check_choice
from keras_fractal.prediction.classifier import answer
from keras_fractal.runtime.export import Outputs
from keras_fractal.runtime.manifest import versions
from keras_fractal.serving.batching import Batcher
from keras_fractal.serving.lanes import Lanes
from keras_fractal.serving.protocol import Request
from keras_fractal.serving.servable import Servable
from keras_fractal.serving.uploads import Uploads

logger = logging.getLogger(__name__)

SHUTDOWN_SECONDS = 20.0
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
        self._queued, self._registry = 0, prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=self._registry)
        common: Any = {"namespace": "keras_fractal", "registry": self._registry}
        self._seconds = prometheus.Histogram("request_seconds", "Time to a reply.", ["route", "status"], **common)
        self._images = prometheus.Counter("images", "Images that were classified.", **common)
        prometheus.Gauge("queued_requests", "Requests waiting or running.", **common).set_function(lambda: self._queued)
        prometheus.Gauge("version", "The version that is served.", **common).set_function(lambda: self.servable.number)

    def application(self) -> web.Application:
        """The aiohttp application."""
        app = web.Application(middlewares=[self._replying])
        for model in ("/v1/models/{name:[^/:]+}", r"/v1/models/{name:[^/:]+}/versions/{version:\d{1,18}}"):
            app.router.add_get(model, self._status)
            app.router.add_get(f"{model}/metadata", self._metadata)
            app.router.add_post(f"{model}:predict", self._predict)
        app.router.add_post("/classify", self._classify)
        app.router.add_get("/healthz", self._health)
        app.router.add_get("/metrics", self._metrics)
        app.router.add_get("/", self._page)
        app.on_shutdown.append(self._stop_uploads)
        app.cleanup_ctx.append(self._background)
        return app

    async def _background(self, app: web.Application) -> AsyncIterator[None]:
        self._batcher, self._uploads = Batcher(), Uploads(self.max_queue)
        self._lanes = Lanes(max(self.max_queue // 2, 1))
        tasks = [asyncio.create_task(work) for work in (self._batcher.work(), self._watch())]
        yield
        for task in tasks:
            task.cancel()

    async def _stop_uploads(self, app: web.Application) -> None:
        self._uploads.close()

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

    async def _health(self, request: web.Request) -> web.Response:
        return web.json_response({"status": "ok", "model": self.name, "version": self.servable.number})

    async def _metrics(self, request: web.Request) -> web.Response:
        headers = {"Content-Type": prometheus.CONTENT_TYPE_LATEST}
        return web.Response(body=prometheus.generate_latest(self._registry), headers=headers)

    async def _page(self, request: web.Request) -> web.Response:
        return web.Response(text=Path(__file__).with_name("page.html").read_text("utf-8"), content_type="text/html")

    async def _predict(self, request: web.Request) -> web.Response:
        servable = self._find(request)
        manifest = servable.manifest

        def parse(body: IO[bytes], allowance: int) -> Request:
            return Request.parse(body, servable.inputs, manifest.view, allowance)

        parsed, outputs = await self._run(request, servable, parse)
        return web.json_response(parsed.reply(outputs, manifest.class_names))

    async def _classify(self, request: web.Request) -> web.Response:
        servable, top_k = self.servable, request.query.get("top_k", "3")
        manifest, signature = servable.manifest, request.query.get("signature", "serving_default")
        check_choice("signature", signature, servable.signatures)
        if not re.fullmatch(r"[1-9][0-9]{0,5}", top_k):
            raise UsageError(f"`top_k` must be an integer of at least 1. Received: {top_k!r}.")

        def parse(body: IO[bytes], allowance: int) -> Request:
            return Request.of_image(body, signature, manifest.view, allowance)

        (probabilities,) = (await self._run(request, servable, parse))[1]["probabilities"]
        return web.json_response(answer(probabilities, manifest.class_names, servable.threshold(signature), int(top_k)))

    async def _run(
        self, request: web.Request, servable: Servable, parse: Callable[[IO[bytes], int], Request]
    ) -> tuple[Request, Outputs]:
        self._check_room()
        async with self._uploads.receive(request) as body:
            self._check_room()
            self._queued += 1
            try:
                async with self._lanes.parsed(functools.partial(parse, body)) as parsed:
                    outputs = await self._batcher.submit(servable, parsed)
            finally:
                self._queued -= 1
        self._images.inc(len(parsed.batch))
        return parsed, outputs

    def _check_room(self) -> None:
        if self._queued >= self.max_queue:
            raise web.HTTPServiceUnavailable(text=f"The queue is full, at {self.max_queue} requests. Try again.")

    @web.middleware
    async def _replying(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Gives errors as JSON, and counts each reply."""
        start = time.monotonic()
        try:
            response = await handler(request)
        except (UsageError, web.RequestPayloadError, HttpProcessingError) as error:
            response = web.json_response({"error": str(error)}, status=400)
        except web.HTTPException as error:
            response = web.json_response({"error": error.text}, status=error.status)
        if not request.content.is_eof():
            response.force_close()
        resource = request.match_info.route.resource
        self._seconds.labels(resource.canonical if resource else "", response.status).observe(time.monotonic() - start)
        return response


def serve(base: Path, name: str, host: str, port: int, max_queue: int) -> None:
    """Serves until SIGINT or SIGTERM, and answers the requests under way before it returns."""
    server = Server(base, name, max_queue)

    def announce(_: str) -> None:
        url = f"http://{host}:{port}"
        logger.info("Serving version %d at %s/v1/models/%s. Try it at %s", server.servable.number, url, name, url)

    options: Any = {"access_log": None, "shutdown_timeout": SHUTDOWN_SECONDS}
    web.run_app(server.application(), host=host, port=port, print=announce, **options)
