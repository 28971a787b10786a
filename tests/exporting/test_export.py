import json
import re
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

import keras_fractal as kf
from keras_fractal.data.decoding import Decoder, read_image
from keras_fractal.evaluation import cascade
from keras_fractal.exporting import codecs, signatures
from keras_fractal.exporting.warmup import WARMUP, request_for
from keras_fractal.models.columns import with_column
from keras_fractal.runtime.manifest import Manifest
from tests.helpers import CLASSES, ROOT, Unit, finish, perturb, photo, pixels, start, tempered
from tests.images import SAMPLES

UNSERVED = ("TIFF", "HEIC", "AVIF")
SERVED = {name: content for name, (content, _) in SAMPLES.items() if not name.startswith(UNSERVED)}
ALONE = """
import json, sys, numpy as np, tensorflow as tf
images = np.load("images.npy")
inputs = {"images": images, "image_bytes": np.array([tf.io.encode_png(x).numpy() for x in images], object)}
loaded, results = tf.saved_model.load(sys.argv[1]), {}
with tf.compat.v1.Session(graph=tf.Graph()) as session:
    definitions = tf.compat.v1.saved_model.loader.load(session, ["serve"], sys.argv[1]).signature_def
    for name in loaded.signatures:
        (key, info), = definitions[name].inputs.items()
        for n in (0, 1, 3, 17):
            fetches = {output: tensor.name for output, tensor in definitions[name].outputs.items()}
            results[name, n] = key, session.run(fetches, {info.name: inputs[key][:n]})
for (name, n), (key, outputs) in results.items():
    direct = loaded.signatures[name](**{key: tf.constant(inputs[key][:n], "uint8" if key == "images" else "string")})
    np.testing.assert_allclose(direct["probabilities"], outputs["probabilities"], atol=1e-6)
    outputs["label"] = np.array([label.decode() for label in outputs["label"]])
    print(json.dumps([name, n, {output: value.tolist() for output, value in outputs.items()}]))
assert "keras_fractal" not in sys.modules
"""


def test_every_signature_runs_with_tensorflow_alone_at_any_batch(trained, exported, shapes):
    images = np.stack([read_image(path) for path in sorted(shapes.glob("*/*"))[::7]])
    np.save("images.npy", images)
    lines = [json.loads(line) for line in finish(start("-c", ALONE, exported))[0].splitlines()]
    assert {line[0] for line in lines} == {"serving_default", "serve_bytes", "column_1", "column_2", "anytime"}
    expected = {1: kf.extract_column(trained.model, 1), 2: kf.extract_column(trained.model, 2), 3: trained.model}
    expected = {stage: tempered(trained, model(images), stage) for stage, model in expected.items()}
    for name, count, outputs in lines:
        stages = outputs.get("stage", [int(name[-1]) if "column" in name else 3] * count)
        wanted = np.reshape([expected[stage][i] for i, stage in enumerate(stages)], (count, 3))
        np.testing.assert_allclose(np.reshape(outputs["probabilities"], (count, 3)), wanted, atol=1e-5)
        assert outputs["class_id"] == wanted.argmax(1).tolist()
        assert outputs["label"] == [CLASSES[i] for i in outputs["class_id"]]


def test_saved_model_cli_runs_it(exported):
    command = [
        "run",
        "--dir",
        exported,
        "--tag_set=serve",
        "--signature_def=anytime",
        "--inputs=images=x.npy",
        "--outdir=.",
    ]
    np.save("x.npy", pixels(3, 20, 9, 3))
    finish(start("-m", "tensorflow.python.tools.saved_model_cli", *command))
    assert np.load("probabilities.npy").sum(1) == pytest.approx([1, 1, 1])


@pytest.mark.parametrize("decoder", [Decoder(), Decoder(bits=12, background=128)])
def test_the_graph_decodes_as_pillow_does(decoder):
    decode = tf.function(lambda file: codecs.decode(file, decoder), [tf.TensorSpec((), "string")], autograph=False)
    errors = {
        name: np.abs(decode(file).numpy().astype(int) - decoder.read(file)).max() for name, file in SERVED.items()
    }
    assert {name: error for name, error in errors.items() if error > ("CMYK" in name) + 2 * ("profile" in name)} == {}
    with pytest.raises(tf.errors.InvalidArgumentError):
        decode(SAMPLES["JPEG"][0][:-200])
    for content in (b"", b"BM", b"GIF89a", b"RIFF", b"\xff\xd8\xff", b"\x89PNG", SAMPLES["TIFF"][0]):
        with pytest.raises(tf.errors.InvalidArgumentError):
            decode(content)


def test_a_file_gets_one_answer_from_predict_and_serve_bytes(trained, exported):
    for name, content in SERVED.items():
        Path(name).write_bytes(content)
    served = tf.saved_model.load(str(exported)).signatures["serve_bytes"](
        image_bytes=tf.constant(list(SERVED.values()))
    )
    for classifier in (kf.Classifier.of_run(trained.folder.path), kf.Classifier.of_saved_model(exported.parent)):
        results = list(classifier.classify(SERVED))
        assert [result["class_id"] for result in results] == served["class_id"].numpy().tolist()
        np.testing.assert_allclose([r["probability"] for r in results], np.max(served["probabilities"], 1), atol=1e-3)


def test_an_export_is_lean_and_a_column_is_small():
    model = kf.build("fractal", B=1, C=3, widths=(192,), stem="conv", input_shape=(4, 4, 1), classifier_activation=None)
    whole = kf.export(model, "whole", validation=(pixels(9, 4, 4, 1), np.arange(9)))
    graph = SavedModel.FromString((whole / "saved_model.pb").read_bytes()).meta_graphs[0].graph_def
    operations = {node.op for function in graph.library.function for node in function.node_def}
    assert "Conv2D" in operations
    assert not [op for op in operations if any(word in op for word in ("BatchNorm", "Random", "Variable", "Xla"))]
    sizes = [
        (path / "saved_model.pb").stat().st_size
        for path in (whole, kf.export(model, "one", column=1, precision="bfloat16"))
    ]
    assert sizes[0] < 2.2 * 4 * kf.cost(model).parameters
    assert sizes[1] < sizes[0] / 10


@pytest.mark.usefixtures("png_only")
def test_a_unit_without_a_config_is_exported():
    model = perturb(kf.build("fractal", B=1, C=2, widths=(4,), unit=Unit, input_shape=(4, 4, 1)))
    signature, images = tf.saved_model.load(str(kf.export(model, "own"))).signatures, pixels(3, 4, 4, 1)
    np.testing.assert_allclose(signature["serving_default"](images=images)["probabilities"], model(images), atol=1e-5)


def test_anytime_passes_on_only_unsure_images(trained):
    images = pixels(40, 12, 12, 3)
    first, full = (with_column(trained.model, images.astype("float32"), column).numpy() for column in (1, None))
    lead = 1 - np.sort(first)[:, -2] / first.max(1)
    threshold = float(np.median(lead))
    manifest = Manifest(CLASSES, trained.view, cascade=cascade.Cascade((1, 3), (threshold,)))
    outputs = signatures.make_signatures(trained.model, manifest)["anytime"](images)
    sure = lead >= threshold
    np.testing.assert_array_equal(outputs["stage"], np.where(sure, 1, 3))
    np.testing.assert_allclose(outputs["probabilities"], np.where(sure[:, None], first, full), atol=1e-5)


def test_the_cascade_is_the_cheapest_within_tolerance_and_pays_for_every_stage():
    confidence = np.tile(np.linspace(0, 1, 4000), (2, 1))
    outcomes = cascade.Outcomes(confidence, np.stack([confidence[0] > 0.3, confidence[1] >= 0]), np.array([10, 100]))
    chosen = cascade.fit(outcomes, 0.005)
    correct, cost = chosen.simulate(outcomes)
    assert (chosen.stages, correct.mean(), cost) == ((1, 2), 1, pytest.approx(10 + 0.3 * 100))
    assert cascade.fit(outcomes, 0.5).stages == (1,)
    few = cascade.Outcomes(confidence[:, :20], np.arange(20) > [[-1], [1]], outcomes.multiply_adds)
    assert cascade.fit(few, 0.005).stages == (2,)


@pytest.mark.usefixtures("png_only")
def test_versions_are_added_and_a_wrong_export_is_not_published(trained, monkeypatch):
    Path("models/7").mkdir(parents=True)
    assert trained.export("models", column=1) == Path("models/8")
    monkeypatch.setattr(signatures, "fold", lambda *arguments, **options: perturb(kf.fold(*arguments, **options)))
    with pytest.raises(ValueError, match="Nothing was exported"):
        trained.export("models", column=1)
    assert sorted(path.name for path in Path("models").iterdir()) == ["7", "8"]


def test_warm_up_records_are_prediction_logs(exported):
    from google.protobuf import empty_pb2, unknown_fields
    from tensorflow.core.framework.tensor_pb2 import TensorProto

    def field(message, *path):
        for number in path:
            fields = unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(message))
            (message,) = [entry.data for entry in fields if entry.field_number == number]
        return message

    loaded, names = tf.saved_model.load(str(exported)), []
    for record in tf.data.TFRecordDataset(str(exported / WARMUP)).as_numpy_iterator():
        request = field(record, 6, 1)  # PredictionLog.predict_log.request
        names.append(field(request, 1, 3).decode())  # .model_spec.signature_name
        tensor = tf.make_ndarray(TensorProto.FromString(field(request, 2, 2)))  # .inputs
        assert loaded.signatures[names[-1]](**{field(request, 2, 1).decode(): tensor})["label"].shape == (1,)
    assert sorted(names) == sorted(loaded.signatures)


def test_the_example_is_small_and_has_the_signatures_that_its_page_lists():
    example = ROOT / "saved_models/cifar10_example/1"
    assert sum(path.stat().st_size for path in example.rglob("*") if path.is_file()) < 10e6
    page, loaded = (ROOT / "saved_models/README.md").read_text(), tf.saved_model.load(str(example)).signatures
    assert set(loaded) == set(re.findall(r"`(\w+)`", "".join(re.findall(r"^\|.*", page, re.MULTILINE))))
    assert all(name in page for name in Manifest.read(example).class_names)
    images = np.stack([np.asarray(photo(32, 32, seed)) for seed in range(8)])
    answers = [
        loaded[name](**request_for(name, images))["label"].numpy() for name in ("serving_default", "serve_bytes")
    ]
    assert answers[0].tolist() == answers[1].tolist()
    assert len(set(answers[0])) > 1


@pytest.mark.usefixtures("png_only")
def test_export_expands_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert kf.export(kf.build("fractal", B=1, C=1, widths=(4,)), "~/model") == tmp_path / "home/model/1"
