"""Loads `keras-fractal serve` from one client and from many, and checks every answer.

Each request is one held-out image as a PNG; every 20th is damaged. One round changes the version, and in the last
one other clients send huge images, huge JSON and uploads that stall.

Usage: python -m tools.load_test --run_dir=RUN [--format=onnx --precision=int8]
"""

import asyncio
import base64
import contextlib
import dataclasses
import io
import json
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Coroutine
from pathlib import Path

import aiohttp
import numpy as np
import psutil
from PIL import Image

import keras_fractal as kf
from keras_fractal.cli import flags
from keras_fractal.exporting.warmup import request_for
from keras_fractal.fields import Checked, setting


@dataclasses.dataclass(frozen=True)
class Flags(Checked):
    run_dir: str = setting("A finished run.", required=True)
    requests: int = setting("Requests in each round.", 5000)
    clients: int = setting("Concurrent clients.", 16)
    format: str = setting("Of the export.", "saved_model")
    precision: str = setting("Of the export.", "float32")
    port: int = setting("A free port on this machine.", 8599)


def body_for(file: bytes) -> bytes:
    instances = [{"b64": base64.b64encode(file).decode()}]
    return json.dumps({"signature_name": "serve_bytes", "instances": instances}).encode()


async def load(url: str, files: list[bytes], expected: np.ndarray, clients: int, requests: int) -> str:
    """Sends the requests, and describes the result."""
    numbers, latencies, wrong = iter(range(requests)), [], 0

    async def client(session: aiohttp.ClientSession) -> None:
        nonlocal wrong
        for number in numbers:
            index, damaged = number % len(files), number % 20 == 19
            body, start = body_for(files[index][: -30 if damaged else None]), time.perf_counter()
            async with session.post(f"{url}:predict", data=body) as response:
                reply = await response.json()
            latencies.append(1000 * (time.perf_counter() - start))
            if damaged or response.status != 200:
                wrong += (damaged, response.status) != (True, 400)
            else:
                wrong += np.abs(reply["predictions"][0]["probabilities"] - expected[index]).max() > 1e-3

    async with aiohttp.ClientSession() as session:
        start = time.perf_counter()
        await asyncio.gather(*(client(session) for _ in range(clients)))
        rate = requests / (time.perf_counter() - start)
        version = (await (await session.get(url)).json())["model_version_status"][0]["version"]
    p50, p99 = np.percentile(latencies, [50, 99])
    return (
        f"{clients:>2} clients: {len(latencies)} answered, {wrong} wrong, {rate:.0f} requests/s, "
        f"p50 {p50:.1f} ms, p99 {p99:.1f} ms, ending on version {version}"
    )


def costly_bodies() -> list[bytes]:
    """Images past the limit, the largest of each kind that are within it, and JSON that swells."""
    kinds = [("RGB", 11_500, "PNG"), ("RGB", 7_200, "PNG"), ("RGBA", 3_600, "PNG"), ("CMYK", 5_100, "TIFF")]
    bodies = []
    for mode, side, format in [*kinds, ("RGB", 7_200, "JPEG"), ("RGB", 5_100, "WEBP"), ("RGB", 2_200, "PNG")]:
        Image.new(mode, (side, side)).save(file := io.BytesIO(), format, compression="tiff_lzw", method=0)
        bodies.append(body_for(file.getvalue()))
    return [*bodies, *(b'{"instances": [' + b"[]," * count + b"[]]}" for count in (5 * 10**6, 10**7))]


async def under_abuse(url: str, server: psutil.Process, ordinary: Coroutine) -> str:
    """Runs `ordinary` beside the bad clients, until each costly body has had an answer."""
    bodies, before, peak = costly_bodies(), server.memory_info().rss, 0

    async def stalling() -> AsyncIterator[bytes]:
        for _ in range(30):
            yield bytes(2**20)
        await asyncio.sleep(3600)

    async def send(body: io.BytesIO | AsyncIterator[bytes]) -> int | None:
        with contextlib.suppress(aiohttp.ClientError):
            async with session.post(f"{url}:predict", data=body) as response:
                return response.status
        return None

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        costly = [io.BytesIO(body) for body in [*bodies * 2, *bodies[:1] * 4]]
        work = asyncio.gather(ordinary, *map(send, costly), *(send(stalling()) for _ in range(60)))
        while not work.done():
            peak = max(peak, server.memory_info().rss)
            await asyncio.sleep(0.02)
        result, *statuses = await work
    counts = {status: statuses.count(status) for status in statuses}
    return (
        f"{result}\n   beside bad clients, whose replies were {counts}; memory grew by {(peak - before) / 1e6:.0f} MB"
    )


def main() -> None:
    given = flags.parse(Flags, sys.argv[1:])
    run, url = kf.Run(given.run_dir), f"http://127.0.0.1:{given.port}/v1/models/model"
    images = next(run.images().batches(500))
    files = request_for("serve_bytes", images)["image_bytes"].numpy().tolist()
    with tempfile.TemporaryDirectory() as folder:
        base = Path(folder, "model")
        following = Path(shutil.copytree(run.export(base, given.precision, format=given.format), base / "following"))
        expected = kf.load(base).function(images)
        command = [sys.executable, "-m", "keras_fractal", "serve", f"--model_base_path={base}"]
        with subprocess.Popen([*command, f"--rest_api_port={given.port}"], stderr=subprocess.PIPE, text=True) as server:
            try:
                assert server.stderr
                notices: list[str] = []
                while not (line := server.stderr.readline()).startswith("Serving"):
                    if not line:
                        sys.exit("".join(notices))
                    notices.append(line)
                for clients in (1, given.clients):
                    print(asyncio.run(load(url, files, expected, clients, given.requests)), flush=True)
                following.rename(base / "2")
                print(asyncio.run(load(url, files, expected, given.clients, given.requests)), flush=True)
                ordinary = load(url, files, expected, given.clients, given.requests)
                print(asyncio.run(under_abuse(url, psutil.Process(server.pid), ordinary)))
            finally:
                server.terminate()


if __name__ == "__main__":
    main()
