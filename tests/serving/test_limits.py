"""The server as a process, on an ONNX export: uploads, its other routes, bad clients and SIGTERM."""

import asyncio
import base64
import http.client
import json
import socket
import threading

import numpy as np
import pytest
import requests
from PIL import Image

import keras_fractal as kf
from keras_fractal.serving.lanes import Lanes
from keras_fractal.serving.protocol import Request, TooCostly
from tests.helpers import CLASSES, encode, finish, free_port, photo, start
from tests.images import png

QUEUE = 4


@pytest.fixture(scope="module")
def base(trained, tmp_path_factory):
    return trained.export(tmp_path_factory.mktemp("served") / "pets", format="onnx").parent


@pytest.fixture
def served(base):
    port, session = free_port(), requests.Session()
    session.trust_env = False
    flags = f"--model_base_path={base}", f"--rest_api_port={port}", f"--max_queue={QUEUE}"
    process = start("-m", "keras_fractal", "serve", *flags)
    assert process.stderr.readline().startswith("Serving")

    def ask(path, **options):
        return session.request("POST" if options else "GET", f"http://127.0.0.1:{port}{path}", timeout=60, **options)

    yield process, port, ask
    process.kill()


def stall(port, ask):
    """A connection that has sent half of its body, which the server has begun to read."""
    connection = socket.create_connection(("127.0.0.1", port), 60)
    connection.sendall(b"POST /classify HTTP/1.1\r\nHost: x\r\nContent-Length: 8\r\n\r\nhalf")
    for _ in range(2):
        ask("/healthz")
    return connection


def status_of(connection):
    (response := http.client.HTTPResponse(connection)).begin()
    assert list(json.loads(response.read())) == ["error"]
    return response.status


def test_uploads_get_predicts_answer(served, base):
    ask, file = served[2], encode(photo(300, 400), "JPEG")
    expected = kf.load(base).predict(file, top_k=3)
    for reply in (ask("/classify", data=file), ask("/classify", data={"a": "b"}, files={"image": ("x.jpg", file)})):
        assert reply.json() == expected
    assert ask("/classify?top_k=1&signature=column_1", data=file).json() == kf.load(base, "column_1").predict(file)
    for path, body in (("/classify", b"text"), ("/classify?top_k=0", file), ("/classify?signature=x", file)):
        assert ask(path, data=body).status_code == 400
    for padding in range(3):
        text = base64.urlsafe_b64encode(file + bytes(padding)).decode().rstrip("=")
        reply = ask("/v1/models/pets:predict", json={"signature_name": "serve_bytes", "instances": [{"b64": text}]})
        assert reply.json()["predictions"][0]["label"] == expected["label"] in CLASSES
    assert ask("/healthz").json() == {"status": "ok", "model": "pets", "version": 1}
    assert "keras_fractal_images_total 6.0" in ask("/metrics").text
    assert "<input" in ask("/").text
    assert "anytime" in ask("/v1/models/pets/metadata").json()["metadata"]["signature_def"]["signature_def"]


def test_what_would_take_too_much_memory_is_refused_unread(served):
    ask = served[2]
    for body in (png(11_500, 11_500, 8, 2), png(5_000, 5_000, 8, 6), png(1, 20_000_000, 8, 2)):
        assert "would take over 640 MB" in ask("/classify", data=body).json()["error"]
    assert "would take over" in ask("/v1/models/pets:predict", data=b"[" + b"[]," * 10**7).json()["error"]
    assert ask("/classify", data=encode(Image.new("RGB", (4000, 3000)), "JPEG")).status_code == 200


def test_stalled_uploads_keep_no_one_out_and_hear_of_a_shutdown(served):
    process, port, ask = served
    stall(port, ask).close()
    oldest, *others = (stall(port, ask) for _ in range(QUEUE))
    assert ask("/classify", data=encode(photo(), "PNG")).status_code == 200
    assert status_of(oldest) == 408
    process.terminate()
    assert [status_of(connection) for connection in others] == [503] * (QUEUE - 1)
    for connection in (oldest, *others):
        connection.close()
    assert finish(process)[1] == ""


def test_costly_requests_wait_behind_each_other_alone():
    release, small = threading.Event(), Request("serving_default", np.zeros((1, 1, 1, 1)), True)

    async def ask(lanes, cost):
        def parse(allowance):
            if cost > allowance:
                raise TooCostly
            assert cost < 10**8 or release.wait(60)
            return small

        async with lanes.parsed(parse) as request:
            return request

    async def main():
        lanes = Lanes(2)
        done, waiting = await asyncio.wait(
            [asyncio.create_task(ask(lanes, 10**8)) for _ in range(3)], return_when=asyncio.FIRST_COMPLETED
        )
        assert [task.exception().status for task in done] == [503]
        assert await ask(lanes, 10**7) is small
        release.set()
        assert [request is small for request in await asyncio.gather(*waiting)] == [True, True]

    asyncio.run(main())
