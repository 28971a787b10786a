"""A stored plan fills in what a command leaves open."""

import shutil
import types
from pathlib import Path

import keras
import numpy as np
import pytest

import keras_fractal as kf
from keras_fractal.config import recipes
from keras_fractal.training import callbacks, optimizers
from keras_fractal.training.state import State
from tests.helpers import assert_same_weights
from tests.trainers import stopped

SMALL = {"widths": (4,), "C": 1, "epochs": 2, "precision": "float32", "export": False}


def test_new_defaults_spelled_defaults_and_renamed_data_change_nothing(shapes, monkeypatch):
    kf.train("alone", data=shapes, seed=3, **SMALL)
    stopped("run", data=shutil.copytree(shapes, "photos"), seed=3, **SMALL)
    Path("photos").rename("mnist")
    monkeypatch.setitem(recipes.LEARNING_RATES, "muon", 0.5)
    with pytest.raises(ValueError, match=r"no longer in .*photos"):
        kf.train("run")
    kf.train(
        "run", data="mnist", export=False, pool="before_join", dropout=(0,), image_size=12, widths=4, recipe="fast"
    )
    run, alone = kf.Run("run"), kf.Run("alone")
    assert_same_weights(run.model, alone.model)
    assert run.plan.values() == alone.plan.values() | {"data": str(Path("mnist").resolve())}


@pytest.mark.parametrize("weights", ["parent", "moved"])
def test_a_fine_tuning_resumes_after_its_parent_has_moved(trained, shapes, weights):
    shutil.copytree(trained.folder.path, "parent")
    stopped("run", data=shapes, weights="parent", epochs=1, export=False)
    shutil.copytree("parent", "moved")
    with pytest.raises(ValueError, match="weights was parent, now moved"):
        kf.train("run", data=shapes, weights="moved")
    shutil.rmtree("parent")
    assert kf.train("run", data=shapes, weights=weights, epochs=1, export=False)["accuracy"] > 0.9


def test_more_epochs_in_a_new_folder_carry_on_with_the_optimizer(shapes):
    # At a constant rate, two epochs and then one more are three epochs.
    settings = SMALL | {"data": shapes, "schedule": "quarters", "warmup_steps": 0}
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(optimizers.DROPS, "quarters", [9])
        kf.train("short", **settings)
        kf.train("long", **settings | {"epochs": 3})
        with pytest.raises(ValueError, match="--weights=short --epochs=3"):
            kf.train("short", **settings | {"epochs": 3})
        kf.train("longer", weights="short", epochs=3, export=False)
    long, longer = kf.Run("long"), kf.Run("longer")
    assert_same_weights(long.model, longer.model)
    assert (longer.plan.optimizer, longer.folder.read_history()) == ("muon", long.folder.read_history())


@pytest.mark.usefixtures("png_only")
def test_an_earlier_run_lends_its_data_and_a_stopped_one_keeps_where_it_exports(trained):
    stopped(None, weights=trained.folder.path, epochs=1, export_dir="mine")
    (folder,) = Path("runs").iterdir()
    assert folder.name == f"{Path(trained.plan.data).name}-fractal"
    assert kf.train(folder, weights=f"{trained.folder.path}/")["saved_model"] == "mine/1"
    assert kf.Run(folder).class_names == trained.class_names


def test_a_checkpoint_names_each_weight_and_its_slots(trained):
    arrays = np.load(trained.folder.checkpoint)
    for name in ("block1_column2_row1/kernel", "block1_column1_row2/gamma", "logits/bias"):
        assert arrays[f"weight/{name}"].shape == arrays[f"optimizer/{name}/momentum"].shape
    np.testing.assert_array_equal(arrays["weight/logits/kernel"], trained.model.get_layer("logits").kernel)


@pytest.mark.parametrize(
    ("cost", "epoch", "saved"), [(0.2, 1, [1, 2, 3, 4, 5, 6]), (1, 40, [1, 4, 6]), (9, 170, [1, 3, 5, 6])]
)
def test_slow_checkpoints_skip_epochs_but_not_the_timer_or_the_end(shapes, monkeypatch, cost, epoch, saved):
    spent, epochs, save = [], [], State.save

    def slow_save(state):
        spent.append(cost)
        epochs.append(len(state.progress.history))
        return save(state)

    monkeypatch.setattr(State, "save", slow_save)
    monkeypatch.setattr(callbacks, "time", types.SimpleNamespace(monotonic=lambda: sum(spent)))
    clock = keras.callbacks.LambdaCallback(on_epoch_begin=lambda *_: spent.append(epoch))
    kf.train("run", data=shapes, callbacks=[clock], **SMALL | {"epochs": 6, "train_examples": 16, "batch_size": 16})
    assert epochs == saved
