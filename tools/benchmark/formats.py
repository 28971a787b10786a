"""One run in each format and precision: its accuracy, its speed, and the time of the command `predict`."""

import functools
import tempfile
from pathlib import Path

import numpy as np

import keras_fractal as kf
from keras_fractal.data.decoding import to_pillow
from keras_fractal.runtime.export import Export
from tools.benchmark.commands import OURS, command
from tools.benchmark.race import Flags, race

KINDS = [("saved_model", "float32"), ("onnx", "float32"), ("onnx", "int8"), ("litert", "float32"), ("litert", "int8")]
# About this many multiply-adds make a round.
ROUND = 2e11


def classify(export: Export, signature: str, images: np.ndarray, batch: int) -> int:
    return sum(len(export.run(signature, images[i : i + batch])["probabilities"]) for i in range(0, len(images), batch))


def formats(given: Flags) -> None:
    """For `--run_dir`, on its test images."""
    run = kf.Run(given.run_dir or "")
    split = run.images()
    images = next(split.batches(len(split)))
    with tempfile.TemporaryDirectory() as folder:
        exports = {}
        for format, precision in KINDS:
            try:
                exports[f"{format} {precision}"] = Export(run.export(folder, precision, format=format))
            except ValueError as refusal:
                print(f"{format} {precision}: {refusal}")
        networks = {name: (export, "serving_default") for name, export in exports.items()}
        networks |= {f"{name} anytime": (e, "anytime") for name, e in exports.items() if "anytime" in e.signatures}
        for name, (export, signature) in networks.items():
            right = export.run(signature, images)["probabilities"].argmax(1) == split.labels
            print(f"{name}: {right.mean():.2%} of {len(split):,} {split.name} images", flush=True)
        some = np.random.default_rng(0).permutation(images)[: int(ROUND / kf.cost(run.model).multiply_adds)]
        for batch, part in ((1, some[: len(some) // 4]), (64, some)):
            sides = {name: functools.partial(classify, *network, part, batch) for name, network in networks.items()}
            race(f"batch {batch}", dict(sides), given.rounds)
        to_pillow(images[0]).save(file := Path(folder, "image.png"))
        commands = {name: command(*OURS, "predict", f"--saved_model={e.path}", file) for name, e in exports.items()}
        race("predict, 1 file", commands, given.rounds, "s")
