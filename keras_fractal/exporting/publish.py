"""Writes a SavedModel, checks it, and publishes it as the next version."""

import dataclasses
import shutil
import uuid
from collections.abc import Sequence
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from keras_fractal.config.recipes import DEFAULTS
from keras_fractal.data.view import View
from keras_fractal.errors import UsageError, check_choice, check_range
from keras_fractal.evaluation import cascade
from keras_fractal.evaluation.predictions import Predictions, Scorer
from keras_fractal.evaluation.trust import Trust, fit_trust
from keras_fractal.exporting.manifest import MANIFEST, Manifest, versions
from keras_fractal.exporting.signatures import make_signatures
from keras_fractal.exporting.warmup import request_for, write_warmup
from keras_fractal.files import StrPath
from keras_fractal.models.columns import check_column, column_numbers, with_column
from keras_fractal.models.outputs import Outputs, image_shape
from keras_fractal.models.precision import precision_of

# By precision: the largest mean share of probability that may move between the model and its export.
TOLERANCES = {"float32": 1e-3, "bfloat16": 0.1}
CHECK_IMAGES = 8


def export(
    model: keras.Model,
    export_dir: StrPath,
    *,
    class_names: Sequence[str] | None = None,
    precision: str = "float32",
    column: int | None = None,
    validation: tuple[np.ndarray, np.ndarray] | None = None,
    tolerance: float = 0.005,
    crop: float | None = None,
    target_accuracy: float = DEFAULTS["target_accuracy"],
) -> Path:
    """Exports a classifier as the next version under `export_dir`, and returns that folder.

    Args:
        model: A classifier with a fixed input shape, which takes pixels from 0 to 255.
        export_dir: The folder that holds the numbered versions.
        class_names: The label of each class; by default its number.
        precision: "float32", or "bfloat16" for CPUs that have it.
        column: Exports this column alone, as a small model.
        validation: Images of the model's shape, 0 to 255, and their class numbers. They give the
            temperatures, the thresholds for unsure answers, and a FractalNet's `anytime` signature.
        tolerance: The accuracy that `anytime` may lose, as a fraction.
        crop: Resizes this share of each side of an image's centre, and not the whole image.
        target_accuracy: The accuracy of the answers that are not called unsure.
    """
    shape, classes = image_shape(model), Outputs.of(model).classes
    names = [str(name) for name in (range(classes) if class_names is None else class_names)]
    if len(names) != classes:
        raise UsageError(f"`class_names` must name each of the {classes} classes. Received: {len(names)} names.")
    check_range("crop", 1.0 if crop is None else crop, 0.1, 1)
    check_range("target_accuracy", target_accuracy, 0.0, 1)
    outcomes, samples, trust = None, None, Trust()
    if validation is not None:
        images, labels = np.asarray(validation[0]), np.ravel(validation[1])
        if (
            images.shape != (len(labels), *shape)
            or not np.array_equal(images, images.astype("uint8"))
            or not (len(labels) and np.isin(labels, range(classes)).all())
        ):
            raise UsageError(
                f"`validation` must be images of shape {shape}, in integers from 0 to 255, and their class numbers."
            )
        scorer, images = Scorer(model), images.astype("uint8")
        found = scorer.probabilities(np.split(images, range(scorer.batch_size, len(images), scorer.batch_size)))
        if np.allclose(found.sum(2), 1, atol=0.01):
            trust = fit_trust(found, labels.astype(int), target_accuracy)
        outcomes = Predictions((), labels, found, scorer.multiply_adds).tempered(trust).outcomes
        samples = images[:CHECK_IMAGES]
    manifest = Manifest(names, View(shape, crop or 1.0, whole=crop is None), precision, column, trust=trust)
    return publish(model, Path(export_dir).expanduser(), manifest, outcomes, tolerance, samples)


def publish(
    model: keras.Model,
    base: Path,
    manifest: Manifest,
    outcomes: cascade.Outcomes | None,
    tolerance: float,
    samples: np.ndarray | None,
) -> Path:
    """The work of `export`, given the validation `outcomes` and a few `samples` for the check."""
    if keras.backend.backend() != "tensorflow":
        raise UsageError("A SavedModel needs TensorFlow. Export with KERAS_BACKEND=tensorflow.")
    check_choice("precision", manifest.precision, TOLERANCES)
    check_range("tolerance", tolerance, 0.0, 1)
    if manifest.column is not None:
        check_column(model, manifest.column)
    elif outcomes and column_numbers(model):
        manifest = dataclasses.replace(manifest, cascade=cascade.fit(outcomes, tolerance))
    if (base / "saved_model.pb").exists():
        raise UsageError(f"{base} is itself a SavedModel. Pass the folder that holds the numbered versions.")
    signatures = make_signatures(model, manifest)
    # The export is handed to others, so none of the user's images go into it.
    pattern = _pattern(manifest.view.shape)
    staging = base / f".partial-{uuid.uuid4().hex}"
    staging.mkdir(parents=True)
    try:
        tf.saved_model.save(tf.Module(), str(staging), signatures)
        (staging / MANIFEST).parent.mkdir()
        manifest.write(staging)
        write_warmup(staging, signatures, pattern[:1])
        _check(model, staging, manifest, pattern if samples is None else samples)
        while True:
            target = base / str(max(versions(base), default=0) + 1)
            try:
                return staging.rename(target)
            except OSError:
                if not target.exists():  # Otherwise another export has just taken the number.
                    raise
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _pattern(shape: tuple[int, ...]) -> np.ndarray:
    blobs = np.random.default_rng(0).uniform(0, 255, (CHECK_IMAGES, 4, 4, shape[2]))
    return tf.image.resize(blobs, shape[:2]).numpy().astype("uint8")


def _check(model: keras.Model, folder: Path, manifest: Manifest, images: np.ndarray) -> None:
    """Reloads the export, and compares every signature with the Keras model."""
    default = manifest.column
    expected = {}
    for column in [default] if default else [*column_numbers(model), None]:
        pixels = images.astype("float32")
        own = with_column(model, pixels, column) if column else model(pixels, training=False)
        expected[column] = np.asarray(
            Outputs.of(model).probabilities(own, manifest.trust.temperature(column)), "float32"
        )
    exact = manifest.precision == precision_of(model) == "float32"
    loaded = tf.saved_model.load(str(folder))
    for name, signature in loaded.signatures.items():
        outputs = signature(**request_for(name, images))
        stages = [int(name.removeprefix("column_")) if name.startswith("column_") else default] * len(images)
        stages = outputs["stage"].numpy().tolist() if name == "anytime" else stages
        wanted = np.stack([expected.get(stage, expected[default])[i] for i, stage in enumerate(stages)])
        moved = np.abs(outputs["probabilities"].numpy() - wanted).sum(1).mean() / 2
        if not moved <= TOLERANCES["float32" if exact else "bfloat16"]:
            raise UsageError(
                f"Nothing was exported: the signature {name} differs from the model by {moved:.3g} in probability. "
                "Check that the weights are finite, and export in float32."
            )
