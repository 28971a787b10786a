"""Writes an export, checks it, and publishes it as the next version."""

import dataclasses
import shutil
import uuid
from collections.abc import Sequence
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from keras_fractal.config.recipes import DEFAULTS
from keras_fractal.data.prefetch import chunks
from keras_fractal.data.view import View
from keras_fractal.errors import UsageError, check_choice, check_range
from keras_fractal.evaluation import cascade
from keras_fractal.evaluation.predictions import Predictions, Scorer
from keras_fractal.evaluation.trust import Trust, fit_trust
from keras_fractal.exporting.checking import TOLERANCES, Evidence, check, score_int8
from keras_fractal.exporting.converting import WRITERS
from keras_fractal.exporting.signatures import make_signatures
from keras_fractal.exporting.warmup import write_warmup
from keras_fractal.files import StrPath
from keras_fractal.models.columns import check_column, column_numbers
from keras_fractal.models.folding import fold
from keras_fractal.models.outputs import Outputs, image_shape
from keras_fractal.runtime.manifest import MANIFEST, Manifest, file_name, versions

PRECISIONS = {"saved_model": ("float32", "bfloat16"), "onnx": ("float32", "int8"), "litert": ("float32", "int8")}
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
    format: str = "saved_model",
    calibration: np.ndarray | None = None,
) -> Path:
    """Exports a classifier as the next version under `export_dir`, and returns that folder.

    Args:
        model: A classifier with a fixed input shape, which takes pixels from 0 to 255.
        export_dir: The folder that holds the numbered versions.
        class_names: The label of each class; by default its number.
        precision: "float32"; for a SavedModel "bfloat16", and for the other formats "int8".
        column: Exports this column alone, as a small model.
        validation: Images of the model's shape, 0 to 255, and their class numbers. They give the
            temperatures, the thresholds for unsure answers, and a FractalNet's `anytime` signature.
        tolerance: The accuracy that `anytime` may lose, and that int8 may, as a fraction.
        crop: Resizes this share of each side of an image's centre, and not the whole image.
        target_accuracy: The accuracy of the answers that are not called unsure.
        format: "saved_model", "onnx" or "litert".
        calibration: For int8, which also needs `validation`: a few hundred training images, in the same form.
    """
    shape, classes = image_shape(model), Outputs.of(model).classes
    names = [str(name) for name in (range(classes) if class_names is None else class_names)]
    if len(names) != classes:
        raise UsageError(f"`class_names` must name each of the {classes} classes. Received: {len(names)} names.")
    check_range("crop", 1.0 if crop is None else crop, 0.1, 1)
    check_range("target_accuracy", target_accuracy, 0.0, 1)
    outcomes, samples, evidence, trust = None, None, None, Trust()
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
        batches = chunks(images, scorer.batch_size)
        found = scorer.probabilities(batches)
        if calibration is not None:
            pixels = np.asarray(calibration)
            if pixels.shape[1:] != shape or not pixels.size or not np.array_equal(pixels, pixels.astype("uint8")):
                raise UsageError(f"`calibration` must be images of shape {shape}, in integers from 0 to 255.")
            evidence = Evidence(pixels.astype("uint8"), lambda: batches, labels)
        if np.allclose(found.sum(2), 1, atol=0.01):
            trust = fit_trust(found, labels.astype(int), target_accuracy)
        outcomes = Predictions((), labels, found, scorer.multiply_adds).tempered(trust).outcomes
        samples = images[:CHECK_IMAGES]
    manifest = Manifest(
        names, View(shape, crop or 1.0, whole=crop is None), precision, column, trust=trust, format=format
    )
    return publish(model, Path(export_dir).expanduser(), manifest, outcomes, tolerance, samples, evidence)


def publish(
    model: keras.Model,
    base: Path,
    manifest: Manifest,
    outcomes: cascade.Outcomes | None,
    tolerance: float,
    samples: np.ndarray | None,
    evidence: Evidence | None = None,
) -> Path:
    """The work of `export`, given the validation `outcomes` and a few `samples` for the check."""
    if keras.backend.backend() != "tensorflow":
        raise UsageError("An export needs TensorFlow. Export with KERAS_BACKEND=tensorflow.")
    check_choice("format", manifest.format, PRECISIONS)
    check_choice("precision", manifest.precision, TOLERANCES)
    if manifest.precision not in PRECISIONS[manifest.format]:
        formats = " or ".join(name for name, precisions in PRECISIONS.items() if manifest.precision in precisions)
        raise UsageError(f"The `precision` {manifest.precision} needs the `format` {formats}.")
    if manifest.precision == "int8" and not (evidence and outcomes):
        raise UsageError("int8 needs training images for its `calibration`, and `validation` images to be scored on.")
    check_range("tolerance", tolerance, 0.0, 1)
    if manifest.column is not None:
        check_column(model, manifest.column)
    elif outcomes and column_numbers(model) and manifest.format != "litert":
        manifest = dataclasses.replace(manifest, cascade=cascade.fit(outcomes, tolerance))
    if (base / "saved_model.pb").exists() or (base / MANIFEST).exists():
        raise UsageError(f"{base} is itself an export. Pass the folder that holds the numbered versions.")
    # The export is handed to others, so none of the user's images go into it.
    pattern = _pattern(manifest.view.shape)
    staging = base / f".partial-{uuid.uuid4().hex}"
    staging.mkdir(parents=True)
    try:
        if manifest.format == "saved_model":
            tf.saved_model.save(tf.Module(), str(staging), signatures := make_signatures(model, manifest))
            manifest.write(staging)
            write_warmup(staging, signatures, pattern[:1])
        else:
            manifest = _write_files(model, staging, manifest, evidence)
        if manifest.precision == "int8" and evidence and outcomes:
            score_int8(staging, evidence, outcomes, tolerance)
        with tf.device("CPU"):  # A GPU rounds float32 to TF32, by more than the check allows.
            check(model, staging, manifest, pattern if samples is None else samples)
        while True:
            target = base / str(max(versions(base), default=0) + 1)
            try:
                return staging.rename(target)
            except OSError:
                if not target.exists():  # Otherwise another export has just taken the number.
                    raise
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _write_files(model: keras.Model, folder: Path, manifest: Manifest, evidence: Evidence | None) -> Manifest:
    """A file for the main network, and in ONNX one for each column. Each says what it is, and so works alone."""
    columns = column_numbers(model) if manifest.format == "onnx" and not manifest.column else []
    calibration = evidence.calibration if evidence and manifest.precision == "int8" else None
    for further in (None, *columns):
        alone = dataclasses.replace(manifest, column=further or manifest.column, cascade=None)
        folded = fold(model, alone.column, temperature=manifest.trust.temperature(alone.column))
        WRITERS[manifest.format](folded, folder / file_name(manifest.format, further), alone, calibration)
    (manifest := dataclasses.replace(manifest, columns=tuple(columns))).write(folder)
    return manifest


def _pattern(shape: tuple[int, ...]) -> np.ndarray:
    blobs = np.random.default_rng(0).uniform(0, 255, (CHECK_IMAGES, 4, 4, shape[2]))
    return tf.image.resize(blobs, shape[:2]).numpy().astype("uint8")
