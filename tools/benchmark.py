"""Times keras_fractal beside the same networks from stock Keras layers, in alternating rounds.

Usage: python -m tools.benchmark [--work=fractal,resnet20,...] [--precision=float32]
"""

import dataclasses
import functools
import os
import platform
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import keras_fractal as kf
from keras_fractal.cli import flags
from keras_fractal.data.sources import Source
from keras_fractal.errors import check_choice
from keras_fractal.training import recipes
from keras_fractal.training.devices import Devices
from keras_fractal.training.network import build_model, load_dataset
from keras_fractal.training.settings import Checked, setting
from keras_fractal.training.trainer import Trainer
from tools import twins

Contestant = Callable[[], int]
"""Does one round's work, and returns the number of images."""


@dataclasses.dataclass(frozen=True)
class Flags(Checked):
    work: str = setting("What to time, with commas between.", "fractal,resnet20,export")
    precision: str = setting("Of training, for both sides.", "auto")
    rounds: int = setting("Timed rounds, after one that warms up.", 3, range=(1,))
    run_dir: str | None = setting("For `anytime`: a finished FractalNet run.")


def noise(count: int, side: int = 32) -> np.ndarray:
    return np.random.default_rng(0).integers(0, 256, (count, side, side, 3), "uint8")


def race(title: str, contestants: dict[str, Contestant], rounds: int) -> None:
    """Prints each contestant's median speed, and its ratio to the first's."""
    speeds: dict[str, list[float]] = {name: [] for name in contestants}
    for _ in range(rounds + 1):
        for name, contestant in contestants.items():
            start = time.perf_counter()
            speeds[name].append(contestant() / (time.perf_counter() - start))
    medians = {name: statistics.median(values[1:]) for name, values in speeds.items()}
    for name, median in medians.items():
        spread = f"{min(speeds[name][1:]):,.0f} to {max(speeds[name][1:]):,.0f}"
        ratio = median / next(iter(medians.values()))
        print(f"{title:<24}{name:<18}{median:>9,.1f} images/s ({spread}) {ratio:.2f}x", flush=True)


def through_fit(model: keras.Model, batch: int, steps: int) -> Contestant:
    """Trains with stock `fit`."""
    model.compile(keras.optimizers.SGD(0.02, 0.9), "sparse_categorical_crossentropy", jit_compile="auto")
    images, labels = noise(batch * steps, model.input_shape[1]), np.arange(batch * steps) % 10
    return lambda: len(model.fit(images, labels, batch, verbose=0).epoch) * len(images)


def through_train(name: str, batch: int, steps: int, side: int, precision: str) -> Contestant:
    """Trains with the command's loop, augmentation included. A round is an epoch."""
    images, indices = noise(batch * steps, side), np.arange(batch * steps)
    source = Source("noise", list("abcdefghij"), indices % 10, {"train": indices}, lambda i, _: images[i])
    settings = recipes.resolve(
        kf.Settings(name, recipe="paper", batch_size=batch, learning_rate=0.02, precision=precision), source
    )
    dataset = load_dataset(settings, source)
    trainer = Trainer(build_model(settings, dataset), settings, dataset, Devices.open(settings))
    stop = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_, **__: setattr(trainer.model, "stop_training", True))
    return lambda: trainer.fit([stop]) * len(images)


def training(name: str, twin: Callable[[], keras.Model], batch: int, steps: tuple[int, int], given: Flags) -> None:
    """`steps` are the twin's and ours. Sampled sub-networks need more steps to be typical."""
    keras.config.set_dtype_policy(Devices.open(kf.Settings(precision=given.precision)).policy)
    stock, ours = twin(), kf.build(name, seed=0)
    print(f"Precision: {keras.config.dtype_policy().name}")
    keras.config.set_dtype_policy("float32")
    contestants = {
        "stock fit": through_fit(stock, batch, steps[0]),
        "our fit": through_fit(ours, batch, steps[1]),
        "our train": through_train(name, batch, steps[1], ours.input_shape[1], given.precision),
    }
    race(f"{name}, batch {batch}", contestants, given.rounds)


def through_signature(loaded: Any, signature: str, batches: list[tf.Tensor]) -> Contestant:
    """Calls a signature on each batch."""
    (name,) = loaded.signatures[signature].structured_input_signature[1]
    return lambda: sum(len(next(iter(loaded.signatures[signature](**{name: x}).values()))) for x in batches)


def export(given: Flags) -> None:
    """The paper's FractalNet as a SavedModel."""
    with tempfile.TemporaryDirectory() as folder:
        stock, model = twins.fractal(), kf.build("fractal", seed=0)
        # TensorFlow would drop the shifts of zero that only an untrained network has.
        for weight in (*stock.weights, *model.weights):
            if weight.ndim == 1:
                weight.assign_add(np.random.default_rng(0).uniform(0.1, 0.2, weight.shape))
        stock.export(f"{folder}/stock", verbose=False)
        paths = {"stock export": f"{folder}/stock"}
        paths |= {f"our {kind}": kf.export(model, f"{folder}/ours", precision=kind) for kind in ("float32", "bfloat16")}
        loaded = {name: tf.saved_model.load(str(path)) for name, path in paths.items()}
        for batch, calls in ((1, 100), (100, 4)):
            batches = {
                name: [tf.cast(noise(batch), "uint8" if "our" in name else "float32")] * calls for name in loaded
            }
            contestants = {name: through_signature(loaded[name], "serving_default", batches[name]) for name in loaded}
            race(f"export, batch {batch}", contestants, given.rounds)


def anytime(given: Flags) -> None:
    """A trained run's signatures, on its test images."""
    run = kf.Run(given.run_dir or "")
    split, labels = run.images()
    batches = [tf.constant(batch) for batch in split.batches(100)]
    with tempfile.TemporaryDirectory() as folder:
        loaded = tf.saved_model.load(str(run.export(folder)))
    names = ("serving_default", "anytime")
    for name in names:
        answers = np.concatenate([loaded.signatures[name](images=batch)["class_id"] for batch in batches])
        print(f"{name}: {np.mean(answers == labels):.2%} of {len(labels):,} {split.name} images")
    race("batch 100", {name: through_signature(loaded, name, batches[::4]) for name in names}, given.rounds)


def deep(given: Flags) -> None:
    """How building and the first step grow with the number of units."""
    names = ("fractalnet20_narrow", "fractalnet40_narrow", "fractalnet160_narrow", "resnet164_v2", "resnet1001_v2")
    for name in names:
        marks = [time.perf_counter()]
        model = kf.build(name)
        marks.append(time.perf_counter())
        step = through_fit(model, 4, 1)
        for _ in range(2):
            step()
            marks.append(time.perf_counter())
        with tempfile.TemporaryDirectory() as folder:
            model.save(f"{folder}/model.keras")
            reloaded = keras.saving.load_model(f"{folder}/model.keras", compile=False)
        same = all(map(np.array_equal, model.get_weights(), reloaded.get_weights()))
        units = sum("_unit" in layer.name or "_column" in layer.name for layer in model.layers)
        print(
            name,
            f"{units} units: build {{:.1f}} s, first step {{:.1f}} s, next {{:.1f}} s;".format(*np.diff(marks)),
            f"reloads equal: {same}",
            flush=True,
        )


WORKS: dict[str, Callable[[Flags], None]] = {
    "fractal": functools.partial(training, "fractal", twins.fractal, 100, (5, 25)),
    "resnet20": functools.partial(training, "resnet20", lambda: twins.resnet(20), 128, (25, 25)),
    "resnet110": functools.partial(training, "resnet110", lambda: twins.resnet(110), 128, (5, 5)),
    "resnet164": functools.partial(training, "resnet164_v2", lambda: twins.preactivation_resnet(164), 128, (2, 2)),
    "resnet50": functools.partial(training, "resnet50", lambda: keras.applications.ResNet50(weights=None), 16, (3, 3)),
    "export": export,
    "anytime": anytime,
    "deep": deep,
}


def main() -> None:
    given = flags.parse(Flags, sys.argv[1:])
    for work in given.work.split(","):
        check_choice("work", work, WORKS)
    cpuinfo = Path("/proc/cpuinfo")
    (cpu, *_) = [
        *re.findall(r"model name\s*: (.*)", cpuinfo.read_text() if cpuinfo.exists() else ""),
        platform.machine(),
    ]
    gpus = len(tf.config.get_visible_devices("GPU"))
    print(f"{cpu}, {os.cpu_count()} cores, {gpus} GPUs; TensorFlow {tf.__version__}, Keras {keras.__version__}")
    for work in given.work.split(","):
        WORKS[work](given)
        keras.backend.clear_session()


if __name__ == "__main__":
    main()
