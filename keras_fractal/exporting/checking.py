"""What an export must pass before it is published."""

import dataclasses
import logging
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_fractal.errors import UsageError
from keras_fractal.evaluation import cascade
from keras_fractal.evaluation.predictions import Predictions
from keras_fractal.exporting.warmup import request_for
from keras_fractal.models.columns import column_numbers, with_column
from keras_fractal.models.outputs import Outputs
from keras_fractal.models.precision import precision_of
from keras_fractal.runtime.export import Export, column_of
from keras_fractal.runtime.manifest import Manifest

# By precision: the largest mean share of probability that may move between the model and its export.
TOLERANCES = {"float32": 1e-3, "bfloat16": 0.1, "int8": 0.25}

logger = logging.getLogger(__name__)


class Evidence(NamedTuple):
    """What int8 needs: training images to calibrate on, and validation images, in batches, with their classes."""

    calibration: np.ndarray
    batches: Callable[[], Iterable[np.ndarray]]
    labels: np.ndarray


def score_int8(folder: Path, evidence: Evidence, exact: cascade.Outcomes, tolerance: float) -> None:
    """Refuses a main network that has lost more than `tolerance`, and fits the cascade to the rounded networks."""
    export = Export(folder)
    manifest = export.manifest
    names = [*(f"column_{column}" for column in manifest.columns), "serving_default"]
    found = [
        np.concatenate([export.run(name, batch)["probabilities"] for batch in evidence.batches()]) for name in names
    ]
    rounded = Predictions((), evidence.labels, np.stack(found), exact.multiply_adds).outcomes
    before, after = exact.correct[(manifest.column or 0) - 1].mean(), rounded.correct[-1].mean()
    figures = f"On {len(evidence.labels):,} validation images, int8 gets {after:.2%} and float32 {before:.2%}."
    if before - after > tolerance + 1e-9:
        raise UsageError(
            f"Nothing was exported. {figures}\nThe loss of {100 * (before - after):.2f} points is over the "
            f"`tolerance` of {tolerance:g}. Raise that, or export in float32."
        )
    logger.info(figures)
    if manifest.cascade:
        left = tolerance - max(before - after, 0)
        dataclasses.replace(manifest, cascade=cascade.fit(rounded, max(left, 0))).write(folder)


def check(model: keras.Model, folder: Path, manifest: Manifest, images: np.ndarray) -> None:
    """Reloads the export, and compares every signature with the Keras model."""
    default, kind, pixels = manifest.column, Outputs.of(model), images.astype("float32")
    expected = {}
    for column in [default] if default else [*column_numbers(model), None]:
        own = with_column(model, pixels, column) if column else model(pixels, training=False)
        expected[column] = np.asarray(kind.probabilities(own, manifest.trust.temperature(column)), "float32")
    exact = precision_of(model) == "float32"
    for name, outputs in _answers(folder, manifest, images).items():
        stages = [column_of(name) or default] * len(images)
        stages = np.asarray(outputs["stage"]).tolist() if name == "anytime" else stages
        wanted = np.stack([expected.get(stage, expected[default])[i] for i, stage in enumerate(stages)])
        moved = np.abs(np.asarray(outputs["probabilities"]) - wanted).sum(1).mean() / 2
        if not moved <= max(TOLERANCES[manifest.precision], TOLERANCES["float32" if exact else "bfloat16"]):
            raise UsageError(
                f"Nothing was exported: the signature {name} differs from the model by {moved:.3g} in probability. "
                "Check that the weights are finite, and export in float32."
            )


def _answers(folder: Path, manifest: Manifest, images: np.ndarray) -> dict[str, Any]:
    """The outputs of every signature. Those of a SavedModel include `serve_bytes`."""
    if manifest.format == "saved_model":
        loaded = tf.saved_model.load(str(folder))
        return {name: signature(**request_for(name, images)) for name, signature in loaded.signatures.items()}
    export = Export(folder)
    return {name: export.run(name, images) for name in export.signatures}
