"""`train`: from settings to a run folder and a SavedModel."""

import contextlib
import dataclasses
import functools
import importlib.metadata
import json
import logging
import shlex
import signal
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

import keras_fractal
from keras_fractal.config.plan import Plan, Values
from keras_fractal.config.settings import Settings
from keras_fractal.data.sources import Source
from keras_fractal.errors import UsageError
from keras_fractal.exporting.manifest import versions
from keras_fractal.files import StrPath, reading, write_json
from keras_fractal.models.parts import normalizer_of
from keras_fractal.runs.folder import RunFolder, locked
from keras_fractal.runs.formats import Config, Identity, refuse
from keras_fractal.runs.run import Run, export_root
from keras_fractal.training import start
from keras_fractal.training.callbacks import Display, Record, pausing_on_signals
from keras_fractal.training.devices import Devices
from keras_fractal.training.ending import close_run, score_held_out
from keras_fractal.training.origin import Origin, build_planned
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
        export: Whether to export. On JAX, that is left to the command `export`.
        callbacks: Keras callbacks. They run on every worker.
        metrics: Keras metrics of class numbers and probabilities, to add to the history.
        **settings: The fields of `Settings`, which are also the command's flags.

    Raises:
        SystemExit: After SIGINT or SIGTERM, once the checkpoint is saved.
    """
    given = Settings(**settings)
    devices = start.open_devices(given)
    folder = RunFolder(Path(run_dir or start.default_folder(given.for_plan())).expanduser())
    stored, plan, source = _plan(folder, given.for_plan(), devices)
    identity, target = Identity(plan, source.fingerprint()), export_root(folder.path, export_dir)
    if export and keras.backend.backend() != "tensorflow":
        command = shlex.join(["keras-fractal", "export", f"--run_dir={folder.path}", f"--export_dir={target}"])
        logger.warning("A SavedModel needs TensorFlow. When the run has finished, make it with: %s", command)
        export = False
    with contextlib.ExitStack() as stack:

        def claim() -> bytes:
            stack.enter_context(locked(folder.path, folder.config.name))
            if folder.config.exists() and not stored:
                raise UsageError(f"Another process has just started a run in {folder.path}. Pass another `run_dir`.")
            if not folder.metrics.exists():
                return b""
            run = Run(folder.path)
            exported = versions(target) or (not export_dir and Path(run.metrics.get("saved_model", target)).exists())
            if export and not exported:
                write_json(folder.metrics, run.metrics | {"saved_model": str(run.export(target))})
            return json.dumps(run.metrics).encode()

        if finished := devices.from_chief(claim):
            logger.warning("The run in %s has already finished. Pass a new `run_dir` to train again.", folder.path)
            return json.loads(finished)
        chiefs = Identity.from_json(json.loads(devices.from_chief(json.dumps(identity.to_json()).encode)), "The plan")
        chiefs.check_data(identity, what := "The chief has started another run than this worker")
        refuse(what, chiefs.plan.differences(plan.values()).values())
        trainer = _prepare(folder, stored, identity, source, devices, metrics)
        if devices.is_chief:
            config = dataclasses.replace(stored, plan=plan) if stored else _config(identity, trainer)
            write_json(folder.config, config.to_json())
            if export:
                target.mkdir(parents=True, exist_ok=True)  # A bad path should fail now, not after the training.
        _fit(trainer, folder, callbacks)
        predictions = score_held_out(trainer)
        close = functools.partial(close_run, trainer, folder, predictions, target if export else None)
        return json.loads(devices.from_chief(close))


def _plan(folder: RunFolder, given: Values, devices: Devices) -> tuple[Config | None, Plan, Source]:
    """What the chief's folder holds, if anything; the plan; and the divided data."""
    content = devices.from_chief(lambda: json.dumps(folder.config.exists() and folder.read_config().to_json()).encode())
    if not json.loads(content):
        return None, *start.new_plan(given)
    stored = Config.from_json(json.loads(content), folder.path)
    mend = ""
    if folder.metrics.exists() and given.get("epochs", 0) > stored.plan.epochs:
        mend = f"To carry on, pass a new `run_dir` with --weights={folder.path} --epochs={given['epochs']}."
    return stored, *start.stored_plan(stored, given, f"{folder.path} holds another run", mend)


def _prepare(
    folder: RunFolder, stored: Config | None, identity: Identity, source: Source, devices: Devices, metrics: Any
) -> Trainer:
    """The trainer at this run's checkpoint, at that of the run which it lengthens, or else at its first weights."""
    plan, checkpoint = identity.plan, folder.checkpoint
    saved = devices.from_chief(lambda: b"+" + checkpoint.read_bytes() if checkpoint.exists() else b"")
    origin = Origin() if saved else Origin.find(plan.weights)
    earlier = origin.run
    if (
        earlier
        and origin.is_lengthened_by(plan.values())
        and earlier.config.data_fingerprint == identity.data_fingerprint
    ):
        logger.info("Carrying on from epoch %d of %s, with its optimizer.", earlier.plan.epochs, earlier.folder.path)
        stored, checkpoint = earlier.config, earlier.folder.checkpoint
        with reading(checkpoint):
            saved = b"+" + checkpoint.read_bytes()
    dataset = start.load_dataset(plan, source, stored.input_shape[2] if stored else origin.channels)
    with devices.scope():
        if saved and stored:
            model = build_planned(plan, dataset, stored.mean, stored.std)
        else:
            model = origin.build_model(plan, dataset)
    trainer = Trainer(model, plan, dataset, devices, metrics)
    if saved:
        with reading(checkpoint, "Put back a copy, or delete it to start again."):
            trainer.state.restore(saved[1:])
    return trainer


def _config(identity: Identity, trainer: Trainer) -> Config:
    normalizer, dataset = normalizer_of(trainer.model), trainer.dataset
    assert normalizer
    splits = [dataset.train, *dataset.held_out.values()]
    libraries = {name: importlib.metadata.version(name) for name in ("keras", "numpy", "pillow")}
    libraries[keras.backend.backend()] = importlib.import_module(keras.backend.backend()).__version__
    return Config(
        identity.plan,
        identity.data_fingerprint,
        dataset.class_names,
        list(dataset.view.shape),
        mean=(-np.array(normalizer.offset) / normalizer.scale).tolist(),
        std=(1 / np.array(normalizer.scale)).tolist(),
        examples={split.name: len(split) for split in splits},
        skipped=[path for split in splits for path in split.skipped],
        versions={"keras_fractal": keras_fractal.__version__, **libraries},
    )


def _fit(trainer: Trainer, folder: RunFolder, callbacks: Sequence[keras.callbacks.Callback]) -> None:
    record = Record(trainer, folder) if trainer.devices.is_chief else None
    if record and trainer.plan.weights and not folder.checkpoint.exists():
        record.save()  # From here on, the run no longer needs the weights that it started from.
    with pausing_on_signals(trainer) as received:
        finished = trainer.fit([*([record] if record else []), Display(trainer), *callbacks])
        if not finished and record:
            record.save()
    if received or not finished:
        logger.warning("Saved at step %d of %d. Run the same command to resume.", trainer.progress.step, trainer.steps)
        raise SystemExit(128 + (received or [signal.SIGTERM])[0])
