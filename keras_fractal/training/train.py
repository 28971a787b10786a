"""`train`: from settings to a run folder and a SavedModel."""

import contextlib
import dataclasses
import importlib.metadata
import json
import logging
import signal
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import keras_fractal
from keras_fractal.data.dataset import Dataset
from keras_fractal.errors import UsageError
from keras_fractal.exporting.cascade import Outcomes
from keras_fractal.exporting.manifest import versions
from keras_fractal.exporting.publish import CHECK_IMAGES
from keras_fractal.exporting.scoring import Scorer, accuracies
from keras_fractal.files import StrPath, replacing, write_json
from keras_fractal.models.precision import set_precision
from keras_fractal.plots.curves import plot_curves
from keras_fractal.training import recipes
from keras_fractal.training.callbacks import Progress, Record, pausing_on_signals
from keras_fractal.training.devices import Devices
from keras_fractal.training.folder import FORMAT_VERSION, RunFolder, check_same, identify, locked
from keras_fractal.training.network import build_model, check_network, load_dataset
from keras_fractal.training.run import Run, export_root
from keras_fractal.training.settings import Settings
from keras_fractal.training.trainer import Trainer

logger = logging.getLogger(__name__)


def train(
    run_dir: StrPath | None = None,
    *,
    export_dir: StrPath | None = None,
    export: bool = True,
    callbacks: Sequence[keras.callbacks.Callback] = (),
    metrics: Sequence[Any] = (),
    **settings: Any,
) -> dict[str, Any]:
    """Trains, scores and exports a model, or resumes doing so. Returns the content of `metrics.json`.

    Args:
        run_dir: The run folder; by default runs/<data>-<model>.
        export_dir: Where the SavedModel's versions go; by default saved_models/<run name>.
        export: Whether to export.
        callbacks: Keras callbacks. They run on every worker.
        metrics: Keras metrics of class numbers and probabilities, to add to the history.
        **settings: The fields of `Settings`, which are also the command's flags.

    Raises:
        SystemExit: After SIGINT or SIGTERM, once the checkpoint is saved.
    """
    given = Settings(**settings)
    devices = Devices.open(given)
    given, source = recipes.open_data(given)
    resolved, fingerprint = recipes.resolve(given, source), source.fingerprint()
    check_network(resolved)
    folder = RunFolder(Path(run_dir or f"runs/{Path(source.name).name}-{resolved.model}").expanduser())
    target = export_root(folder.path, export_dir)
    with contextlib.ExitStack() as stack:

        def claim() -> bytes:
            stack.enter_context(locked(folder.path, folder.config.name))
            if folder.config.exists():
                check_same(folder.read_config(), resolved, fingerprint, f"{folder.path} holds another run")
            if not folder.metrics.exists():
                return b""
            run = Run(folder.path)
            exported = versions(target) or (not export_dir and Path(run.metrics.get("saved_model", target)).exists())
            if export and not exported:
                write_json(folder.metrics, run.metrics | {"saved_model": str(run.export(target))})
            return folder.metrics.read_bytes()

        if finished := devices.from_chief(claim):
            logger.warning("The run in %s has already finished. Pass a new `run_dir` to train again.", folder.path)
            return json.loads(finished)
        identity = identify(resolved, fingerprint)
        chiefs = json.loads(devices.from_chief(json.dumps(identity).encode))
        check_same(chiefs, resolved, fingerprint, "The chief has started another run than this worker")

        dataset = load_dataset(resolved, source)
        with devices.strategy.scope():
            model = build_model(resolved, dataset)
        trainer = Trainer(model, resolved, dataset, devices, metrics)
        if devices.is_chief and not folder.config.exists():
            write_json(folder.config, _config(identity, dataset, model))
        if devices.is_chief and export:
            target.mkdir(parents=True, exist_ok=True)  # A bad path should fail now, not after the training.
        _fit(trainer, folder, callbacks)
        outcomes = _score(trainer)

        def close() -> bytes:
            _save(trainer, folder, outcomes)
            run = Run(folder.path)
            run.model = model
            write_json(
                folder.metrics,
                _metrics(trainer, run, outcomes) | ({"saved_model": str(run.export(export_dir))} if export else {}),
            )
            return folder.metrics.read_bytes()

        return json.loads(devices.from_chief(close))


def _config(identity: dict[str, Any], dataset: Dataset, model: keras.Model) -> dict[str, Any]:
    normalize = model.get_layer("normalize")
    splits = [dataset.train, *dataset.held_out.values()]
    libraries = {name: importlib.metadata.version(name) for name in ("keras", "numpy", "pillow")}
    return {
        "format_version": FORMAT_VERSION,
        **identity,
        "class_names": dataset.class_names,
        "input_shape": dataset.view.shape,
        "mean": (-np.array(normalize.offset) / normalize.scale).tolist(),
        "std": (1 / np.array(normalize.scale)).tolist(),
        "examples": {split.name: len(split) for split in splits},
        "skipped": [path for split in splits for path in split.skipped],
        "versions": {"keras_fractal": keras_fractal.__version__, "tensorflow": tf.__version__, **libraries},
    }


def _fit(trainer: Trainer, folder: RunFolder, callbacks: Sequence[keras.callbacks.Callback]) -> None:
    devices = trainer.devices
    if snapshot := devices.from_chief(lambda: folder.checkpoint.read_bytes() if folder.checkpoint.exists() else b""):
        try:
            trainer.restore(snapshot)
        except (zipfile.BadZipFile, ValueError, KeyError, EOFError) as error:
            raise UsageError(
                f"{folder.checkpoint} is damaged. Put back a copy, or delete it to start again."
            ) from error
    del snapshot
    record = Record(trainer, folder) if devices.is_chief else None
    with pausing_on_signals(trainer) as received:
        finished = trainer.fit([*([record] if record else []), Progress(trainer), *callbacks])
        if not finished and record:
            record.save()
    if received or not finished:
        logger.warning("Saved at step %d of %d. Run the same command to resume.", trainer.step, trainer.steps)
        raise SystemExit(128 + (received or [signal.SIGTERM])[0])


def _score(trainer: Trainer) -> dict[str, Outcomes]:
    """Finishes the model and scores each held-out split. The last is scored in float32, as an export computes."""
    logger.info("Recomputing the batch-norm statistics, and scoring.")
    trainer.finish()
    splits, devices = trainer.dataset.held_out, trainer.devices
    outcomes: dict[str, Outcomes] = {}
    for name in [name for name in ("validation", "test") if name in splits]:
        scorer = trainer.scorer
        if name == "test" or "test" not in splits:
            set_precision(trainer.model, "float32")
            scorer = Scorer(trainer.model, "float32", devices.strategy, devices.xla)
        outcomes[name] = scorer.outcomes(splits[name].batches(scorer.batch_size), splits[name].labels)
    set_precision(trainer.model, "float32")
    return outcomes


def _save(trainer: Trainer, folder: RunFolder, outcomes: dict[str, Outcomes]) -> None:
    if split := trainer.dataset.held_out.get("validation"):
        samples = np.stack([split[i] for i in np.linspace(0, len(split) - 1, CHECK_IMAGES).astype(int)])
        with replacing(folder.validation) as partial:
            np.savez(partial, samples=samples, **dataclasses.asdict(outcomes["validation"]))
    with replacing(folder.model) as partial:
        trainer.model.save(partial)
    if trainer.history:
        plot_curves({folder.path.resolve().name: trainer.history}, folder.curves)


def _metrics(trainer: Trainer, run: Run, outcomes: dict[str, Outcomes]) -> dict[str, Any]:
    metrics: dict[str, Any] = {"split": None, "examples": 0, "accuracy": None, "columns": {}}
    if outcomes:
        split = list(outcomes)[-1]
        metrics = {"split": split, **run.report(outcomes[split])}
        metrics.get("anytime", {}).pop("curve", None)
    if best := trainer.best:
        metrics |= {"validation": accuracies(outcomes["validation"].correct)}
        metrics |= {"best_epoch": best["epoch"], "best_val_accuracy": best["val_accuracy"]}
    devices = trainer.devices
    return metrics | {
        "run_dir": str(run.folder.path),
        "train_seconds": round(trainer.seconds, 2),
        "images_per_second": round(trainer.step * trainer.batches.size / trainer.seconds, 1),
        "devices": {"count": devices.replicas, "kind": devices.kind, "xla": devices.xla, "precision": devices.policy},
    }
