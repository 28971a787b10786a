"""Loads `keras-fractal serve` from one client and from many, and checks every answer.

Each request is one held-out image as a PNG; every 20th is damaged. A last round changes the version.

Usage: python -m tools.load_test --run_dir=RUN
"""

import asyncio
import base64
import dataclasses
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import aiohttp
import numpy as np

import keras_fractal as kf
from keras_fractal.cli import flags
from keras_fractal.exporting.warmup import request_for
from keras_fractal.fields import Checked, setting


@dataclasses.dataclass(frozen=True)
class Flags(Checked):
    run_dir: str = setting("A finished run.", required=True)
    requests: int = setting("Requests in each round.", 5000)
    clients: int = setting("Concurrent clients.", 16)
    precision: str = setting("Of the export.", "float32")
    port: int = setting("A free port on this machine.", 8599)


async def load(url: str, files: list[bytes], expected: np.ndarray, clients: int, requests: int) -> str:
    """Sends the requests, and describes the result."""
    numbers, latencies, wrong = iter(range(requests)), [], 0

    async def client(session: aiohttp.ClientSession) -> None:
        nonlocal wrong
        for number in numbers:
            index, damaged = number % len(files), number % 20 == 19
            file = files[index][: -30 if damaged else None]
            body = json.dumps(
                {"signature_name": "serve_bytes", "instances": [{"b64": base64.b64encode(file).decode()}]}
            )
            start = time.perf_counter()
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


def main() -> None:
    given = flags.parse(Flags, sys.argv[1:])
    run, url = kf.Run(given.run_dir), f"http://127.0.0.1:{given.port}/v1/models/model"
    images = next(run.images().batches(500))
    files = request_for("serve_bytes", images)["image_bytes"].numpy().tolist()
    with tempfile.TemporaryDirectory() as folder:
        base = Path(folder, "model")
        following = Path(shutil.copytree(run.export(base, given.precision), base / "following"))
        expected = kf.Classifier.of_saved_model(base).function(images).numpy()
        command = [
            sys.executable,
            "-m",
            "keras_fractal",
            "serve",
            f"--model_base_path={base}",
            f"--rest_api_port={given.port}",
        ]
        quiet = os.environ | {"TF_CPP_MIN_LOG_LEVEL": "3"}
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=quiet) as server:
            try:
                assert server.stderr
                if not (line := server.stderr.readline()).startswith("Serving"):
                    sys.exit(line)
                for clients in (1, given.clients):
                    print(asyncio.run(load(url, files, expected, clients, given.requests)), flush=True)
                following.rename(base / "2")
                print(asyncio.run(load(url, files, expected, given.clients, given.requests)))
            finally:
                server.terminate()


if __name__ == "__main__":
    main()
