"""Runs concurrent requests as one batch."""

import asyncio
import dataclasses
import functools
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from keras_fractal.runtime.export import Outputs
from keras_fractal.serving.protocol import Request
from keras_fractal.serving.servable import Servable


@dataclasses.dataclass(eq=False)
class _Job:
    servable: Servable
    request: Request
    result: asyncio.Future[Outputs]

    @property
    def kind(self) -> tuple[object, ...]:
        return self.servable, self.request.signature


class Batcher:
    """Whatever arrives while one batch runs forms the next, so no request waits for company."""

    def __init__(self) -> None:
        self._waiting: list[_Job] = []
        self._arrival = asyncio.Event()
        self._thread = ThreadPoolExecutor(1)

    async def submit(self, servable: Servable, request: Request) -> Outputs:
        """The outputs for one request."""
        job = _Job(servable, request, asyncio.get_running_loop().create_future())
        self._waiting.append(job)
        self._arrival.set()
        return await job.result

    async def work(self) -> None:
        """Runs batches until it is cancelled."""
        while await self._arrival.wait():
            self._arrival.clear()
            while self._waiting:
                await self._run(self._take())

    def _take(self) -> list[_Job]:
        """The oldest job, and those of its kind that fit beside it."""
        jobs = [self._waiting.pop(0)]
        room = jobs[0].servable.max_batch - len(jobs[0].request.batch)
        for job in list(self._waiting):
            if job.kind == jobs[0].kind and len(job.request.batch) <= room:
                room -= len(job.request.batch)
                self._waiting.remove(job)
                jobs.append(job)
        return jobs

    async def _run(self, jobs: list[_Job]) -> None:
        batches = [job.request.batch for job in jobs]
        try:
            work = functools.partial(jobs[0].servable.run, jobs[0].request.signature, np.concatenate(batches))
            outputs = await asyncio.get_running_loop().run_in_executor(self._thread, work)
        except Exception as error:
            for job in jobs:
                if not job.result.done():
                    job.result.set_exception(error)
            return
        edges = np.cumsum([0, *map(len, batches)])
        for job, start, end in zip(jobs, edges, edges[1:], strict=False):
            if not job.result.done():
                job.result.set_result({name: values[start:end] for name, values in outputs.items()})
