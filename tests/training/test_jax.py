"""The command line on JAX, in processes that cannot import TensorFlow."""

import json
import signal
from pathlib import Path

import keras
import pytest

import keras_fractal as kf
from tests.helpers import TINY, finish, start

BLOCKED = "import sys; sys.modules['tensorflow'] = None\n"
COMMAND = BLOCKED + "from keras_fractal.cli.main import main; main()"
FIRST_STEPS = """
import keras, keras_fractal as kf, signal
def show(step, logs):
    print(logs["loss"])
    if step == 2:
        signal.raise_signal(signal.SIGTERM)
kf.train("run", callbacks=[keras.callbacks.LambdaCallback(on_train_batch_end=show)], **{settings})
"""


def on_jax(code, *arguments, status=0):
    return finish(start("-c", code, *arguments, env={"KERAS_BACKEND": "jax"}), status)


def test_the_digits_reach_97_percent_and_tensorflow_exports_the_run(cli, shapes):
    output, errors = on_jax(COMMAND, "train", "--run_dir=run", "--epochs=5")
    assert "keras-fractal export --run_dir=run" in errors
    assert "SavedModel" not in output
    metrics = json.loads(Path("run/metrics.json").read_bytes())
    assert metrics["accuracy"] >= 0.97
    assert list(Path("run/tensorboard").iterdir())
    assert kf.Run("run").evaluate()["columns"] == metrics["columns"]
    assert cli("export", "--run_dir=run")[:2] == (0, "saved_models/run/1\n")
    picture = shapes / "猫/0.png"
    answer = json.loads(on_jax(COMMAND, "predict", "--run_dir=run", "--json", picture)[0])
    assert answer == pytest.approx(next(kf.Classifier.of_saved_model("saved_models/run").classify([picture])), abs=1e-4)
    assert "needs the package tensorflow" in on_jax(COMMAND, "export", "--run_dir=run", status=2)[1]


def test_both_backends_take_the_same_first_steps_and_resume_each_other(shapes):
    settings = TINY | {"data": str(shapes), "C": 3, "optimizer": "sgd", "export": False}
    output, _ = on_jax(BLOCKED + FIRST_STEPS.format(settings=settings), status=128 + signal.SIGTERM)
    losses = []
    record = keras.callbacks.LambdaCallback(on_train_batch_end=lambda step, logs: losses.append(logs["loss"]))
    kf.train("alone", callbacks=[record], **settings)
    assert [float(line) for line in output.split()] == pytest.approx(losses[:4], rel=1e-5)
    kf.train("run", export=False)
    resumed, alone = (kf.Run(name).folder.read_history() for name in ("run", "alone"))
    assert resumed == [pytest.approx(row, rel=1e-3) for row in alone]
