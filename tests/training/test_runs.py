"""Runs that survive."""

import errno
import shutil
import signal
from pathlib import Path

import keras
import numpy as np
import pytest

import keras_fractal as kf
from keras_fractal.data.decoding import read_image
from keras_fractal.runs.folder import locked
from keras_fractal.training.start import new_plan
from tests.helpers import CLASSES, TINY, assert_same_weights, finish, flags, start, tempered, wait_for, write_shapes

# Every source of randomness, and a checkpoint after each step.
RANDOM = TINY | {"C": 3, "dropout": 0.2, "epochs": 4, "keep": "best", "checkpoint_minutes": 0, "export": False}


def at_step(step, action):
    steps = iter(range(1, 10**6))
    return keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_, **__: next(steps) == step and action())


def test_a_run_leaves_its_folder_and_learns(trained):
    names = {path.name for path in trained.folder.path.iterdir()}
    assert names >= {
        "config.json",
        "history.csv",
        "metrics.json",
        "model.keras",
        "curves.png",
        "tensorboard",
        "checkpoints",
    }
    assert trained.class_names == CLASSES
    assert [row["epoch"] for row in trained.folder.read_history()] == [1, 2, 3, 4, 5, 6]
    metrics = trained.metrics
    assert (metrics["split"], metrics["examples"], list(metrics["columns"])) == ("test", 12, ["1", "2"])
    assert min(metrics["accuracy"], *metrics["columns"].values()) > 0.9
    assert {name: trained.evaluate()[name] for name in ("accuracy", "columns")}.items() <= metrics.items()


def test_kills_signals_and_a_full_disk_change_nothing(shapes, monkeypatch):
    kf.train("alone", data=shapes, **RANDOM)
    checkpoint = Path("hit/checkpoints/latest.npz")
    process = start("-m", "keras_fractal", "train", f"--data={shapes}", "--run_dir=hit", *flags(RANDOM))
    wait_for(checkpoint.exists, process)
    process.kill()
    finish(process, -signal.SIGKILL)

    def resume(callback):
        kf.train("hit", data=shapes, callbacks=[callback], **RANDOM | {"checkpoint_minutes": 99})

    for number in (signal.SIGTERM, signal.SIGINT):
        before = checkpoint.read_bytes()
        with pytest.raises(SystemExit, match=str(128 + number)):
            resume(at_step(3, lambda number=number: signal.raise_signal(number)))
        assert checkpoint.read_bytes() != before

    def fill_disk(path, content):
        path.write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")

    before = checkpoint.read_bytes()
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        resume(at_step(1, lambda: patch.setattr(Path, "write_bytes", fill_disk)))
    assert [path.read_bytes() for path in checkpoint.parent.iterdir()] == [before]

    kf.train("hit", data=shapes, **RANDOM | {"steps_per_call": 4})
    alone, hit = kf.Run("alone"), kf.Run("hit")
    assert_same_weights(alone.model, hit.model)
    assert alone.folder.read_history() == hit.folder.read_history()
    assert alone.metrics["best_epoch"] == hit.metrics["best_epoch"]


def test_a_run_folder_is_never_overwritten(trained, shapes, caplog):
    shutil.copytree(trained.folder.path, "run")
    before = {path: path.read_bytes() for path in Path("run").rglob("*.*")}
    same = TINY | {"epochs": 6, "val_fraction": 0.2, "data": shutil.copytree(shapes, "moved")}
    assert kf.train("run", **same) == trained.metrics
    assert "already finished" in caplog.text
    with pytest.raises(ValueError, match="C was 2, now 3; seed was 0, now 1"):
        kf.train("run", **same | {"C": 3, "seed": 1})
    with locked(Path("run"), "config.json"), pytest.raises(ValueError, match="Another process"):
        kf.train("run", **same)
    Path("moved/猫/0.png").unlink()
    with pytest.raises(ValueError, match="data was"):
        kf.train("run", **same)
    with pytest.raises(ValueError, match="holds other files"):
        kf.train("moved", **same)
    assert before == {path: path.read_bytes() for path in Path("run").rglob("*.*")}


@pytest.mark.usefixtures("png_only")
def test_a_finished_run_exports_where_asked_and_a_column_goes_apart(trained):
    shutil.copytree(trained.folder.path, "run")
    assert kf.train("run", export_dir="new", **trained.settings.given())["saved_model"] == "new/1"
    assert kf.Run("run").export(column=1) == Path("saved_models/run_column1/1")


def test_nan_stops_the_run_with_advice(shapes):
    with pytest.raises(ValueError, match=r"NaN.*`learning_rate`"):
        kf.train("run", export_dir="out", data=shapes, **TINY | {"optimizer": "sgd", "learning_rate": 1e30})
    assert not [*Path("out").iterdir(), *Path("run").glob("model.keras")]


def test_fine_tuning_an_earlier_run_keeps_its_body(trained, tmp_path):
    data = write_shapes(tmp_path / "other", 8, ["x", "y"], size=20)
    kf.train("run", data=data, weights=trained.folder.model, epochs=1, learning_rate=0.0, export=False)
    model = kf.Run("run").model
    assert (model.input_shape, model.output_shape) == ((None, 12, 12, 3), (None, 2))
    for new, old in zip(model.trainable_weights[:-2], trained.model.trainable_weights, strict=False):
        np.testing.assert_array_equal(new, old)
    with pytest.raises(ValueError, match="model settings differ"):
        kf.train("other-run", data=data, weights=trained.folder.path, C=3)


def test_callbacks_and_metrics_work_without_held_out_images(shapes):
    history = keras.callbacks.History()
    stop = keras.callbacks.EarlyStopping("loss", min_delta=9, mode="min")
    settings = {
        "model": "resnet",
        "depth": 8,
        "recipe": "paper",
        "val_fraction": 0,
        "test_fraction": 0,
        "batch_size": 60,
    }
    top2 = keras.metrics.SparseTopKCategoricalAccuracy(2, "top2")
    metrics = kf.train(
        "run", data=shapes, callbacks=[history, stop], metrics=["accuracy", top2], export=False, **settings
    )
    assert history.epoch == [0, 1]
    assert history.history["top2"][1] >= history.history["accuracy"][1]
    assert metrics["examples"] == 0


def test_a_run_keeps_each_held_out_image_with_its_label_and_probabilities(trained):
    stored, again = np.load(trained.folder.test), trained.predict()
    assert stored["identities"].tolist() == again.identities
    assert [Path(path).parent.name for path in again.identities] == [CLASSES[label] for label in stored["labels"]]
    images = np.stack([read_image(Path(path)) for path in again.identities])
    for stage, model in ((1, kf.fold(trained.model, 1)), (3, trained.model)):
        np.testing.assert_allclose(
            stored["probabilities"][stage - 1], tempered(trained, model(images), stage), atol=1e-5
        )


def test_the_papers_recipe_fine_tunes_a_tied_run_with_tied_steps(shapes):
    kf.train("tied", data=shapes, recipe="paper", B=1, C=2, widths=(4,), epochs=1, export=False)
    given = {"weights": "tied", "recipe": "paper"}
    assert [new_plan(given | more).plan.paths for more in ({}, {"global_drop": 0.5})] == ["tied", "sampled"]
