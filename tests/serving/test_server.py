import asyncio
import base64
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from aiohttp.test_utils import TestClient as Client
from aiohttp.test_utils import TestServer as Listener

from keras_fractal.cli.serve import Flags
from keras_fractal.serving import app, uploads
from tests.helpers import CLASSES, pixels, tempered
from tests.images import SAMPLES, png

IMAGES = pixels(16, 12, 12, 3)
PREDICT = "/v1/models/pets:predict"


def files(*contents):
    return {"signature_name": "serve_bytes", "instances": [{"b64": base64.b64encode(c).decode()} for c in contents]}


BAD = [
    [],
    {},
    {"instances": [], "inputs": []},
    {"instances": []},
    {"instances": [IMAGES[0].tolist()], "signature_name": "nothing"},
    {"instances": [IMAGES[0].tolist()], "signature_name": ["x"]},
    {"instances": [{"other": IMAGES[0].tolist()}]},
    {"instances": [IMAGES[0].tolist(), IMAGES[0, :5].tolist()]},
    {"instances": [[[[0, 0, 0]]]] * 1025},
    *({"instances": [[[[value, 0, 0]]]]} for value in (256, -1, 0.5, True, "1", None, 10**30, [1])),
    {"instances": [[[[0]]]]},
    {"instances": [[[]]]},
    {"instances": ["text"], "signature_name": "serve_bytes"},
    {"instances": [{"b64": "A"}], "signature_name": "serve_bytes"},
    files(b"not an image"),
    files(SAMPLES["PNG"][0][:-300]),
    files(png(12_000, 12_000, 8, 2)),
]


@pytest.fixture(scope="module")
def server(exported, tmp_path_factory):
    base = tmp_path_factory.mktemp("served")
    shutil.copytree(exported, base / "1")
    return app.Server(base, "pets", 64)


def talk(server, conversation):
    async def main():
        async with Client(Listener(server.application())) as client:

            async def ask(path, body=None, **options):
                response = await client.request(
                    "GET" if body is None and not options else "POST", path, json=body, **options
                )
                return response.status, await response.json()

            await conversation(ask)

    asyncio.run(main())


def test_it_listens_on_loopback_by_default():
    assert Flags.host == "127.0.0.1"


def test_the_rest_api(server, trained, exported):
    expected = tempered(trained, trained.model(IMAGES[:2]))

    async def conversation(ask):
        version = str(server.servable.number)
        status = {"version": version, "state": "AVAILABLE", "status": {"error_code": "OK", "error_message": ""}}
        assert await ask("/v1/models/pets") == (200, {"model_version_status": [status]})
        metadata = (await ask(f"/v1/models/pets/versions/{version}/metadata"))[1]["metadata"]["signature_def"]
        assert metadata["signature_def"]["serve_bytes"]["inputs"]["image_bytes"]["dtype"] == "DT_STRING"
        rows = IMAGES[:2].tolist()
        for instances in (rows, [{"images": row} for row in rows]):
            predictions = (await ask(PREDICT, {"instances": instances}))[1]["predictions"]
            np.testing.assert_allclose([row["probabilities"] for row in predictions], expected, atol=1e-5)
        for inputs in (rows, {"images": rows}):
            outputs = (await ask(f"/v1/models/pets/versions/{version}:predict", {"inputs": inputs}))[1]["outputs"]
            assert outputs["label"] == [CLASSES[i] for i in expected.argmax(1)]
        assert "stage" in (await ask(PREDICT, {"inputs": rows, "signature_name": "anytime"}))[1]["outputs"]
        contents = [
            content for name, (content, _) in SAMPLES.items() if not re.search("TIFF|HEIC|AVIF|profile", name)
        ] * 3
        graph = tf.saved_model.load(str(exported))
        np.testing.assert_allclose(
            [row["probabilities"] for row in (await ask(PREDICT, files(*contents)))[1]["predictions"]],
            graph.signatures["serve_bytes"](image_bytes=tf.constant(contents))["probabilities"],
            atol=1e-4,
        )
        for path in ("/v1/models/other", "/v1/models/pets/versions/99", "/nothing"):
            status, reply = await ask(path)
            assert (status, list(reply)) == (404, ["error"])
        for body in (b"{", b"\xff", b"[" * 100_000):
            assert (await ask(PREDICT, data=body))[0] == 400
        assert (await ask(PREDICT, data=b" " * (uploads.MAX_BODY_BYTES + 1)))[0] == 413

    talk(server, conversation)


def test_requests_are_batched_and_a_bad_one_harms_no_other(server, trained, monkeypatch):
    expected, sizes, run = tempered(trained, trained.model(IMAGES)), [], server.servable.run
    monkeypatch.setattr(server.servable, "run", lambda name, batch: sizes.append(len(batch)) or run(name, batch))

    async def conversation(ask):
        good = [{"instances": [image.tolist()]} for image in IMAGES] + [files(SAMPLES["PNG"][0])] * 3
        replies = await asyncio.gather(*(ask(PREDICT, body) for body in good + BAD))
        assert [status for status, _ in replies] == [200] * len(good) + [400] * len(BAD)
        np.testing.assert_allclose(
            [reply["predictions"][0]["probabilities"] for _, reply in replies[:16]], expected, atol=1e-5
        )
        assert max(sizes) > 1
        monkeypatch.setattr(server, "max_queue", 2)
        assert {status for status, _ in await asyncio.gather(*(ask(PREDICT, body) for body in good))} == {200, 503}

    talk(server, conversation)


def test_a_new_version_drops_no_request_and_a_broken_one_is_passed_over(server, monkeypatch, caplog):
    monkeypatch.setattr(app, "POLL_SECONDS", 0.01)
    monkeypatch.setattr(app, "RETRY_SECONDS", 0.01)

    async def conversation(ask):
        async def keep_asking(done):
            while not done():
                assert (await ask(PREDICT, {"instances": [IMAGES[0].tolist()]}))[0] == 200

        (server.base / "2").mkdir()
        await asyncio.wait_for(keep_asking(lambda: "does not load" in caplog.text), 200)
        Path(shutil.copytree(server.base / "1", server.base / "new")).rename(server.base / "3")
        await asyncio.wait_for(keep_asking(lambda: server.servable.number == 3), 200)
        assert (await ask("/v1/models/pets"))[1]["model_version_status"][0]["version"] == "3"

    talk(server, conversation)
