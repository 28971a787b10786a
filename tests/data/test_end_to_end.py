"""What was decided of the data holds in `train`, `evaluate`, `predict` and the export."""

import json
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import keras_fractal as kf
from tests.helpers import pixels, save, scene

QUICK = {"C": 1, "widths": 8, "epochs": 8, "batch_size": 16, "precision": "float32"}


def bars(label, seed, size):
    """A mask with level or upright bars in its first 28 rows and columns, and specks."""
    rng = np.random.default_rng(seed)
    mask = rng.random(size) < 0.02
    corner = mask[:28, :28].T if label else mask[:28, :28]
    corner[(np.arange(28) + rng.integers(8)) % 8 < 4] = True
    return mask.astype("uint8")


KINDS = {
    "a subject at the far end": lambda label, seed: bars(label, seed, (32, 160)) * 255,
    "8 bits in 16": lambda label, seed: bars(label, seed, (28, 28)).astype("uint16") * 200,
    "white on transparency": lambda label, seed: np.dstack(
        [np.full((28, 28, 3), 255, "uint8"), bars(label, seed, (28, 28)) * 255]
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_interface_sees_the_images_right(kind):
    for i in range(140):
        save(
            Image.fromarray(KINDS[kind](i % 2, i)),
            f"{'data' if i < 120 else 'new'}/{('level', 'upright')[i % 2]}/{i}.png",
        )
    metrics = kf.train("run", data="data", **QUICK)
    assert metrics["accuracy"] == kf.Run("run").evaluate("new")["accuracy"] == 1
    files = sorted(Path("new").glob("*/*"))
    labels = [file.parent.name for file in files]
    for classifier in (kf.Classifier.of_run("run"), kf.Classifier.of_saved_model("saved_models/run")):
        assert [answer["label"] for answer in classifier.classify(files)] == labels
    loaded = tf.saved_model.load("saved_models/run/1")
    answers = loaded.signatures["serve_bytes"](image_bytes=tf.constant([file.read_bytes() for file in files]))
    assert answers["label"].numpy().astype(str).tolist() == labels


def test_copies_across_the_users_splits_are_counted_and_scored_apart(cli):
    for i in range(40):
        save(scene(i), f"data/{'train' if i < 30 else 'test'}/{'xy'[i % 2] * 2}/{i}.png")
    for i in range(4):
        save(scene(i).rotate(4), f"data/test/{'xy'[i % 2] * 2}/copy{i}.jpg")
    status, output, errors = cli(
        "train", "--data=data", "--run_dir=run", "--C=1", "--widths=8", "--val_fraction=0", "--epochs=1", "--noexport"
    )
    assert (status, "4 of these images repeat a training image" in output) == (0, True)
    assert "Found 44 images in 2 classes: xx (22), yy (22)." in errors
    run = kf.Run("run")
    answers = run.predict()
    new = ["copy" not in Path(path).name for path in answers.identities]
    for report in (run.metrics, run.evaluate(), run.evaluate("data/test")):
        assert (report["examples"], report["copies"], report["without_copies"]["examples"]) == (14, 4, 10)
        assert report["without_copies"]["accuracy"] == answers.correct[-1, new].mean()
    families = json.loads(run.folder.copies.read_bytes())
    assert [[member["split"] for member in family] for family in families] == [["test", "train"]] * 4


def test_arrays_train_and_other_pixels_do_not_resume_their_run():
    images, labels = pixels(60, 8, 8, 3), np.arange(60) % 2
    metrics = kf.train(data=(images, labels), export=False, **QUICK | {"epochs": 1})
    run = kf.Run("runs/arrays-fractal")
    assert kf.train(data=(images.copy(), labels)) == metrics
    assert run.evaluate((images, labels))["accuracy"] == metrics["accuracy"]
    with pytest.raises(ValueError, match="Pass them as `data` again"):
        run.evaluate()
    images[0, 0, 0, 0] ^= 1
    with pytest.raises(ValueError, match="has changed"):
        kf.train(data=(images, labels))
