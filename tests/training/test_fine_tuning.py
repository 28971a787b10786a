"""The linear head, the kept features, the choice of an epoch, rare classes and time budgets."""

import itertools
import shutil
from pathlib import Path

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

import keras_fractal as kf
from keras_fractal.training import budget, head, kept
from keras_fractal.training.state import Progress
from tests.helpers import CLASSES, assert_same_weights, pixels, write_shapes
from tests.trainers import stopped

QUIET = {"precision": "float32", "export": False}


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    """A small ResNet that knows two of the three classes."""
    root = tmp_path_factory.mktemp("parent")
    kf.train(root / "run", data=write_shapes(root / "two", classes=CLASSES[:2]), depth=8, widths=8, epochs=3, **QUIET)
    return root / "run"


def test_the_head_is_scikit_learns_logistic_regression():
    rng = np.random.default_rng(0)
    labels = np.arange(300) % 3
    features = (rng.normal(size=(300, 6)) + np.eye(3, 6)[labels] + 5).astype("float32")
    zeros = [np.zeros((6, 3), "float32"), np.zeros(3, "float32")]
    kernel, bias = head.fit_head(zeros, np.ones(3, bool), head.Examples(features, labels), None, zeros[1])
    stock = LogisticRegression(alpha=head.USUAL_PENALTY * features.var(0).sum() / len(labels)).fit(features, labels)
    ours = np.exp(features @ kernel + bias)
    np.testing.assert_allclose(ours / ours.sum(1, keepdims=True), stock.predict_proba(features), atol=0.01)


def test_kept_features_train_as_the_frozen_stages_do_and_resume_exactly(parent, shapes, monkeypatch):
    settings = {"data": shapes, "weights": parent, "frozen": 2, "epochs": 2, "keep": "last", **QUIET}
    kf.train("kept", **settings)
    stopped("resumed", **settings)
    kf.train("resumed")
    monkeypatch.setattr(kept, "MAX_BYTES", 0)
    monkeypatch.setattr(kept, "Features", None)
    kf.train("plain", **settings)
    fast, plain, before = (kf.Run(name) for name in ("kept", "plain", parent))
    assert_same_weights(fast.model, kf.Run("resumed").model)
    assert fast.folder.read_history() == [pytest.approx(row, abs=2e-3) for row in plain.folder.read_history()]
    for run in (fast, plain):
        assert_same_weights(*(model.get_layer("stage2_unit1") for model in (run.model, before.model)))
        assert not np.array_equal(*(model.get_layer("stage3_unit1").weights[0] for model in (run.model, before.model)))
        assert len(run.model.trainable_weights) == len(before.model.trainable_weights)


def test_a_new_class_is_fitted_and_known_ones_keep_their_outputs_by_name(parent, shapes):
    shutil.copytree(shapes, "three")
    Path("three", CLASSES[2]).rename("three/!first")
    # This rate ruins every epoch, so the model must be the linear head.
    metrics = kf.train("run", data="three", weights=parent, epochs=1, learning_rate=30.0, **QUIET)
    assert (metrics["kept_epoch"], metrics["validation"]["accuracy"]) == (0, metrics["start_val_accuracy"])
    assert metrics["accuracy"] > 0.8
    for new, old in zip(kf.Run("run").model.get_weights(), kf.Run(parent).model.get_weights(), strict=True):
        np.testing.assert_array_equal(new[..., 1:] if new.shape != old.shape else new, old)


def test_the_guarded_epoch_is_no_less_accurate_than_the_start():
    start, *rows = ({"epoch": i, "val_accuracy": value} for i, value in enumerate([0.8, 0.7, 0.9, 0.8, 0.75]))
    progress = Progress(history=rows, start=start)
    assert [progress.choose(keep)["epoch"] for keep in ("last", "best", "guarded")] == [4, 2, 3]
    assert [progress.has_stalled(patience, 6) for patience in range(5)] == [False, True, True, False, False]
    assert not progress.has_stalled(2, 7)
    assert Progress(history=rows[:1], start=start).choose("guarded") is start


def test_a_stalled_run_stops(parent, shapes):
    kf.train("run", data=shapes, weights=parent, frozen=3, epochs=9, patience=2, learning_rate=0.0, **QUIET)
    assert len(kf.Run("run").folder.read_history()) == 6
    kf.train("longer", weights="run", epochs=7, export=False)
    assert kf.Run("longer").folder.read_history()[:-1] == kf.Run("run").folder.read_history()


def test_trials_share_their_features(parent, shapes, monkeypatch):
    passes, plain = [], kept.in_batches
    monkeypatch.setattr(kept, "in_batches", lambda *arguments: passes.append(1) or plain(*arguments))
    settings = {"weights": parent, "frozen": 2, "epochs": 1, "optimizer": "scaled_adam", "precision": "float32"}
    rows = kf.tune("search", "random", 2, data=shapes, **settings)
    assert len({row["stage_decay"] for row in rows if row["status"] == "done"}) == 2
    assert len(passes) == len(["train", "mirrored", "validation"])


def test_a_rare_class_is_learnt():
    def images(common, rare, seed):
        labels = np.repeat([0, 1], [common, rare])
        made = pixels(len(labels), 8, 8, 1, seed=seed) // 2
        made[common:, 2:6, 2:6] += 55
        return made, labels

    recalls = {}
    for balance in (0.0, None):
        data = {"train": images(990, 10, 0), "test": images(200, 200, 1)}
        kf.train(f"run{balance}", data=data, C=1, widths=8, epochs=3, balance=balance, **QUIET)
        recalls[balance] = kf.Run(f"run{balance}").predict(data).correct[-1].reshape(2, -1).mean(1)
    assert recalls[None][0] > 0.95
    assert recalls[None][1] > max(recalls[0.0][1] + 0.2, 0.6)


def test_minutes_become_a_stored_whole_schedule(shapes, monkeypatch):
    # On this clock, each thing that is timed takes a second.
    monkeypatch.setattr(budget, "time", type("Clock", (), {"monotonic": itertools.count().__next__}))
    monkeypatch.setattr("keras_fractal.training.train.time", budget.time)
    settings = {"data": shapes, "C": 1, "widths": 4, "batch_size": 8, **QUIET}
    kf.train("run", minutes=1, **settings)
    run = kf.Run("run")
    plan, rows = run.plan, run.folder.read_history()
    assert 12 < plan.steps < 24
    assert (plan.minutes, plan.epochs, len(rows)) == (1, 2, 2)
    assert rows[-1]["learning_rate"] == pytest.approx(plan.learning_rate / (plan.steps - plan.warmup_steps))
    kf.train("same", steps=plan.steps, epochs=2, warmup_steps=plan.warmup_steps, **settings)
    assert_same_weights(run.model, kf.Run("same").model)


def test_timing_a_fine_tuning_leaves_its_rate_alone(parent, shapes):
    kf.train("run", data=shapes, weights=parent, minutes=60, epochs=1, **QUIET)
    assert kf.Run("run").folder.read_history()[0]["learning_rate"] > 0


@pytest.mark.parametrize("settings", [{"frozen": 1}, {"head": "linear"}, {"stage_decay": 0.5}, {"steps": 5}])
def test_a_setting_without_effect_is_refused(settings):
    with pytest.raises(ValueError, match=f"`{min(settings)}`"):
        kf.train("run", **settings)
