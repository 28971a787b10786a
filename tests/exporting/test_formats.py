"""ONNX and LiteRT, int8, and the runtime that needs no TensorFlow."""

import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import keras_fractal as kf
from keras_fractal.evaluation.cascade import Cascade
from keras_fractal.exporting import converting
from keras_fractal.runtime.export import Export
from tests.helpers import CLASSES, finish, perturb, pixels, start


@pytest.fixture(scope="module")
def onnx(trained, tmp_path_factory):
    return trained.export(tmp_path_factory.mktemp("onnx"), format="onnx")


@pytest.fixture(scope="module")
def images(trained):
    return next(trained.images(split="train").batches(40))


def test_onnx_has_every_signature_of_the_saved_model(onnx, exported, images):
    ours, theirs = Export(onnx), Export(exported)
    assert sorted(ours.signatures) == theirs.signatures
    for name in ours.signatures:
        for output, values in theirs.run(name, images).items():
            np.testing.assert_allclose(ours.run(name, images)[output], values, atol=1e-5)
        assert ours.threshold(name) == theirs.threshold(name)


def test_the_cascade_passes_on_the_images_below_its_threshold(onnx, images):
    export = Export(onnx)
    first, full = (export.run(name, images)["probabilities"] for name in ("column_1", "serving_default"))
    lead = 1 - np.sort(first)[:, -2] / first.max(1)
    export.manifest = dataclasses.replace(export.manifest, cascade=Cascade((1, 3), (float(np.median(lead)),)))
    outputs, sure = export.run("anytime", images), lead >= np.median(lead)
    assert outputs["stage"].tolist() == np.where(sure, 1, 3).tolist()
    np.testing.assert_allclose(outputs["probabilities"], np.where(sure[:, None], first, full), atol=1e-6)


def test_one_file_alone_knows_its_classes_its_view_and_its_threshold(onnx, trained, shapes):
    litert = trained.export("litert", column=1, format="litert")
    picture, expected = shapes / CLASSES[1] / "0.png", kf.load(trained.folder.path, "column_1")
    for file in (onnx / "column_1.onnx", litert / "model.tflite"):
        alone = kf.load(shutil.copy(file, "."))
        assert (alone.view, alone.threshold) == (expected.view, expected.threshold)
        assert alone.predict(picture) == pytest.approx(expected.predict(picture), abs=1e-4)


@pytest.mark.parametrize("format", ["onnx", "litert"])
def test_int8_is_smaller_and_close(format):
    model = perturb(kf.build("resnet", depth=8, widths=48, input_shape=(8, 8, 3), classes=3))
    images = pixels(32, 8, 8, 3)
    options = {"format": format, "validation": (images, np.argmax(model(images), 1)), "tolerance": 0.2}
    exact, rounded = (kf.export(model, "out", precision=p, calibration=images, **options) for p in ("float32", "int8"))
    sizes = [next(folder.glob("model.*")).stat().st_size for folder in (exact, rounded)]
    assert sizes[1] < sizes[0] / 2
    np.testing.assert_allclose(*(kf.load(folder).function(images) for folder in (rounded, exact)), atol=0.1)


def test_int8_past_its_tolerance_is_refused_with_the_figure(cli, trained, monkeypatch):
    arguments = "export", f"--run_dir={trained.folder.path}", "--format=onnx", "--precision=int8"
    assert cli(*arguments, "--column=1")[:2] == (0, "saved_models/run_column1_onnx/1\n")
    quantize = converting._quantize
    monkeypatch.setattr(converting, "_quantize", lambda model, images: quantize(model, 0 * images + 100))
    status, _, errors = cli(*arguments)
    assert (status, list(Path("saved_models/run_onnx").iterdir())) == (2, [])
    assert "validation images, int8 gets" in errors
    assert "needs the `format` onnx or litert" in cli(*arguments[:2], arguments[3])[2]


LIGHT = """
import os, sys
sys.modules.update(dict.fromkeys(["tensorflow", "keras", "jax", "scipy", "sklearn", "matplotlib", "onnx"]))
class Watch:
    def find_spec(self, name, *_):
        assert name != "onnxruntime" or os.environ["ORT_DISABLE_TELEMETRY"] == "1"
sys.meta_path.insert(0, Watch())
import keras_fractal.serving.app
from keras_fractal.cli.main import main
main()
"""


def test_onnx_needs_neither_tensorflow_nor_keras_and_has_its_telemetry_off(onnx, shapes):
    arguments = "predict", f"--saved_model={onnx.parent}", "--json", shapes / CLASSES[2] / "0.png"
    output, errors = finish(start("-c", LIGHT, *arguments, env={"ORT_DISABLE_TELEMETRY": "0"}))
    assert (json.loads(output)["label"], errors) == (CLASSES[2], "")
