"""Whole commands beside stock Keras scripts that do the same, and the peak memory of training."""

import functools
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import keras
import keras_tuner
import numpy as np
import tensorflow as tf
from PIL import Image

import keras_fractal as kf
from keras_fractal.data.opening import open_source
from keras_fractal.models.precision import policy_name
from keras_fractal.training.start import open_devices
from tools.benchmark import twins
from tools.benchmark.inference import shifted
from tools.benchmark.race import Contestant, Flags, noise, race
from tools.benchmark.training import NARROW

MODEL = "fractalnet20_narrow"
OURS, STOCK, STEPS = (["-m", name] for name in ("keras_fractal", "tools.benchmark.stock", "tools.benchmark.steps"))


def peak_megabytes(*arguments: object) -> float:
    """Runs Python to its end."""
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        log.seek(0)
        if status:
            raise RuntimeError(log.read())
    return usage.ru_maxrss * 1024 / 1e6


def command(*arguments: object) -> Contestant:
    return lambda: bool(peak_megabytes(*arguments))


def write_images(root: Path, count: int) -> Path:
    """PNGs of 32x32 in ten classes."""
    for i, image in enumerate(noise(count)):
        (root / f"class{i % 10}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(root / f"class{i % 10}" / f"{i}.png")
    return root


def commands(given: Flags) -> None:
    """`evaluate` and `export` cover the full network and three columns, so the stock scripts take four models."""
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        many, few, run = write_images(root / "many", 10_000), write_images(root / "few", 200), root / "run"
        kf.train(run, export_dir=root / "export", data=few, model=MODEL, epochs=1)
        models = [root / f"{i}.keras" for i in range(4)]
        shifted(twins.fractal(widths=NARROW)).save(models[0])
        for column in (1, 2, 3):
            kf.extract_column(kf.Run(run).model, column).save(models[column])
        one, flag = few / "class0" / "0.png", f"--run_dir={run}"
        pairs: dict[str, tuple[list, list]] = {
            "predict, 1 file": (["predict", one, models[0]], ["predict", flag, one]),
            "predict, 10,000 files": (["predict", many, models[0]], ["predict", flag, many]),
            "evaluate, 10,000 files": (["evaluate", many, *models], ["evaluate", flag, f"--data={many}"]),
            "export": (["export", root / "stock", *models], ["export", flag, f"--export_dir={root}/export"]),
        }
        for title, (stock, ours) in pairs.items():
            race(title, {"stock": command(*STOCK, *stock), "ours": command(*OURS, *ours)}, given.rounds, "s")
        scans = {
            "stock": lambda: bool(keras.utils.image_dataset_from_directory(many, verbose=False)),
            "ours": lambda: bool(open_source(str(many)).fingerprint()),
        }
        race("scan, 10,000 files", dict(scans), given.rounds, "s")


def start(given: Flags) -> None:
    """From the start of Python to the end of the first step, on a folder of 10,000 files."""
    with tempfile.TemporaryDirectory() as name:
        folder, policy = write_images(Path(name), 10_000), _policy(given)
        for model in ("fractal", "resnet20"):
            sides = {side: command(*STEPS, side, model, folder, 1, policy) for side in ("stock", "train")}
            race(f"first step, {model}", sides, given.rounds, "s")


def memory(given: Flags) -> None:
    """The peak resident memory of a process that takes some steps."""
    with tempfile.TemporaryDirectory() as name:
        folder, policy = write_images(Path(name), 10_000), _policy(given)
        for model, steps in (("fractal", 15), ("resnet110", 5)):
            for side in ("stock", "fit", "train"):
                peak = peak_megabytes(*STEPS, side, model, folder, steps, policy)
                print(f"{model:<28}{side:<18}{peak:>9,.0f} MB", flush=True)


def trial(given: Flags) -> None:
    """What a tuner's trial costs besides its steps: a trial of one step."""
    policy, images, labels = _policy(given), noise(30), np.arange(30) % 10

    def build_twin(hp: keras_tuner.HyperParameters) -> keras.Model:
        keras.config.set_dtype_policy(policy)
        model = twins.fractal(widths=NARROW)
        model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
        return model

    def stock(folder: str) -> None:
        tuner = keras_tuner.RandomSearch(build_twin, "val_accuracy", 1, directory=folder)
        batch = twins.untuned(tf.data.Dataset.from_tensors((images, labels)))
        tuner.search(batch, validation_data=batch, verbose=0)

    def ours(folder: str) -> None:
        data = write_images(Path(folder, "data"), 50)
        kf.tune(Path(folder, "search"), "random", 1, data=data, model=MODEL, epochs=1, precision=policy)

    def afresh(search: Callable[[str], None]) -> int:
        with tempfile.TemporaryDirectory() as folder:
            search(folder)
        keras.backend.clear_session()
        return 1

    race("trial of one step", {f.__name__: functools.partial(afresh, f) for f in (stock, ours)}, given.rounds, "s")


def _policy(given: Flags) -> str:
    return policy_name(open_devices(kf.Settings()).dtype(given.precision))
