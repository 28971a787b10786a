"""Training speed, its share of the machine's limit, and the input pipeline's share of a step."""

import dataclasses
import functools
import math
import os
import tempfile
import time
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import keras_fractal as kf
from keras_fractal.config import recipes
from keras_fractal.config.data import Prepared
from keras_fractal.data.opening import open_source
from keras_fractal.data.splitting import divide
from keras_fractal.layers import Branch
from keras_fractal.models.precision import policy_name
from keras_fractal.training.origin import Origin
from keras_fractal.training.start import open_devices
from keras_fractal.training.trainer import Trainer
from tools.benchmark import twins
from tools.benchmark.race import Contestant, Flags, noise, peer, report, speeds
from tools.benchmark.twins import LIKE_TWIN

NARROW = (16, 32, 64, 128, 128)


@dataclasses.dataclass(frozen=True)
class Work:
    """A network and its twin. `steps` are the twin's and ours: sampled sub-networks need more to be typical."""

    model: str
    twin: Callable[..., keras.Model] | None
    batch: int
    steps: tuple[int, int]
    arguments: dict[str, Any] = dataclasses.field(default_factory=dict)
    shape: tuple[int, ...] = (32, 32, 3)
    precision: str | None = None


def _narrow(batch: int = 64, steps: tuple[int, int] = (5, 20), C: int = 3, widths: Any = NARROW, **rest: Any) -> Work:
    arguments = {"C": C, "widths": widths}
    twin = functools.partial(twins.fractal, **arguments, input_shape=rest.get("shape", Work.shape))
    return Work("fractal", twin, batch, steps, arguments, **rest)


WORKS = {
    "fractal": Work("fractal", twins.fractal, 100, (3, 25)),
    "resnet20": Work("resnet20", lambda: twins.resnet(20), 128, (25, 25)),
    "resnet110": Work("resnet110", lambda: twins.resnet(110), 128, (5, 5)),
    "resnet164": Work("resnet164_v2", lambda: twins.preactivation_resnet(164), 128, (2, 2)),
    "resnet50": Work("resnet50_v1", lambda: keras.applications.ResNet50(weights=None), 16, (3, 3), shape=(224, 224, 3)),
    # As timm has them. Keras has no twin of these.
    "resnet18": Work("resnet18", None, 32, (4, 4), shape=(224, 224, 3)),
    "resnet50_v1.5": Work("resnet50", None, 16, (3, 3), shape=(224, 224, 3)),
}
WIDE = {
    **{f"columns{C}": _narrow(C=C, steps=(25, 25) if C == 2 else (1, 12)) for C in (2, 4, 5, 6)},
    "batch16": _narrow(16, (25, 50)),
    "batch512": _narrow(512, (1, 8)),
    "grey28": _narrow(shape=(28, 28, 1)),
    "colour96": _narrow(32, (2, 12), shape=(96, 96, 3)),
    "odd": _narrow(widths=(13, 27, 51, 99, 131)),
    "float32": _narrow(precision="float32"),
}


def through_fit(model: keras.Model, batch: int, steps: int) -> Contestant:
    """Trains with stock `fit`."""
    model.compile(keras.optimizers.SGD(0.02, 0.9), "sparse_categorical_crossentropy", jit_compile="auto")
    images, labels = noise(batch * steps, model.input_shape[1:]), np.arange(batch * steps) % 10
    batches = twins.untuned(tf.data.Dataset.from_tensor_slices((images, labels)).batch(batch))
    return lambda: len(model.fit(batches, shuffle=False, verbose=0).epoch) * len(images)


def make_trainer(images: np.ndarray, **settings: Any) -> Trainer:
    """The command's loop on `images`, augmentation included."""
    source = open_source((images, np.arange(len(images)) % 10))
    prepared = Prepared(recipes.resolve(settings, source), divide(source, 0, 0))
    plan, dataset = prepared.plan, prepared.load(None)
    return Trainer(Origin().build_model(plan, dataset), plan, dataset, open_devices(kf.Settings()))


def through_train(trainer: Trainer) -> Contestant:
    """A round is an epoch."""
    stop = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_, **__: setattr(trainer.model, "stop_training", True))
    return lambda: trainer.fit([stop]) * len(trainer.dataset.train)


def matrix_products(dtype: str, side: int = 2048, count: int = 10) -> Contestant:
    """Its amount is floating-point operations."""
    matrix, square = tf.cast(tf.random.normal((side, side)), dtype), tf.function(lambda x: x @ x)
    return lambda: sum(2 * side**3 for _ in range(count) if square(matrix).numpy().size)


def live_multiply_adds(model: keras.Model) -> float:
    """The mean, over many sampled sub-networks, for one image."""
    total = float(kf.cost(model).multiply_adds)
    if branches := [layer for layer in model.layers if isinstance(layer, Branch)]:
        sample = tf.function(lambda: model.get_layer("drop_path")(tf.zeros(1), training=True)[0])
        live = np.mean([sample() for _ in range(2000)], 0)
        for branch in branches:
            pixels = math.prod(keras.tree.flatten(branch.input)[0].shape[1:3])
            total -= (1 - live[branch.place]) * pixels * math.prod(branch.steps[0].kernel.shape)
    return total


def training(title: str, work: Work, given: Flags) -> None:
    """The twin and our network through `fit`, the peers, and `train`'s loop."""
    precision = work.precision or given.precision
    dtype = open_devices(kf.Settings()).dtype(precision)
    contestants = {}
    if given.stock and work.twin:
        keras.config.set_dtype_policy(policy_name(dtype))
        stock, ours = work.twin(), kf.build(work.model, input_shape=work.shape, seed=0, **work.arguments)
        keras.config.set_dtype_policy("float32")
        contestants["stock fit"] = through_fit(stock, work.batch, work.steps[0])
        contestants["our fit"] = through_fit(ours, work.batch, work.steps[1])
    for name, command in (entry.split("=", 1) for entry in given.peer or ()):
        contestants[name] = peer(command, work.steps[1])
    settings = {"recipe": "paper", "batch_size": work.batch, "learning_rate": 0.02, "precision": precision}
    settings |= LIKE_TWIN if work.model == "fractal" else {}
    trainer = make_trainer(
        noise(work.batch * work.steps[1], work.shape), model=work.model, **settings, **work.arguments
    )
    found = speeds(contestants | {"our train": through_train(trainer), "limit": matrix_products(dtype)}, given.rounds)
    limit = np.median(found.pop("limit")[1:])
    speed = report(f"{title}, batch {work.batch}", found)["our train"]
    # A multiply-add is two operations, and a step has three products for each: forward and two gradients.
    # They are counted as direct convolution takes them, so Winograd's method can pass the limit.
    rate = 6 * live_multiply_adds(trainer.model) * speed
    print(f"  {dtype}: {rate / 1e9:.0f} GFLOP/s, {rate / limit:.0%} of the matrix products' {limit / 1e9:.0f}")


def pipeline(given: Flags) -> None:
    """The processor time that goes into making a batch, against that of all cores during a step."""
    smooth = tf.image.resize(noise(500, (24, 32, 3)), (240, 320)).numpy().astype("uint8")
    cases: dict[str, tuple[np.ndarray, dict[str, Any]]] = {
        "32x32, defaults": (noise(2560), {"batch_size": 256}),
        "32x32, ResNet-20": (noise(2560), {"model": "resnet20", "recipe": "paper"}),
        "photographs, defaults": (smooth, {}),
        "photographs, ResNet-18": (smooth[:64], {"model": "resnet18"}),
    }
    for title, (images, settings) in cases.items():
        trainer = make_trainer(images, precision=given.precision, **settings)
        step = trainer.batches.size / np.median(speeds({"": through_train(trainer)}, given.rounds)[""][1:])
        start = time.thread_time()
        for number in range(50):
            trainer.batches.at(number)
        batch = (time.thread_time() - start) / 50
        share = batch / step / (os.process_cpu_count() or 1)
        print(f"{title:<28}batch {batch * 1e3:.1f} ms, step {step * 1e3:.0f} ms: {share:.1%}", flush=True)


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
