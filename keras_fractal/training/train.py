"""`train`: from settings to a run folder and a SavedModel."""

import contextlib
import dataclasses
import functools
import importlib.metadata
import json
import logging
import os
import shlex
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

import keras_fractal
from keras_fractal.config import choice
from keras_fractal.config.data import Prepared
from keras_fractal.config.plan import Values
from keras_fractal.config.settings import Settings
from keras_fractal.errors import UsageError
from keras_fractal.files import StrPath, reading, write_json
from keras_fractal.models.parts import normalizer_of
from keras_fractal.runs.folder import RunFolder, check_ours, locked
from keras_fractal.runs.formats import Config, Identity, refuse
from keras_fractal.runs.run import Run, export_root
from keras_fractal.runtime.manifest import versions
from keras_fractal.training import start
from keras_fractal.training.budget import fit_to_minutes
from keras_fractal.training.callbacks import Display, Record, pausing_on_signals
from keras_fractal.training.devices import Devices
from keras_fractal.training.ending import close_run, score_held_out
from keras_fractal.training.origin import Origin, build_planned
from keras_fractal.training.supplied import Supplied, copy_weights
from keras_fractal.training.trainer import Trainer

logger = logging.getLogger(__name__)

# With one of these among the callbacks, the recipe brings no schedule of its own.
RATE_SETTERS = (keras.callbacks.LearningRateScheduler, keras.callbacks.ReduceLROnPlateau)


def train(
    run_dir: StrPath | None = None,
    *,
    export_dir: StrPath | None = None,
    export: bool | None = None,
    callbacks: Sequence[keras.callbacks.Callback] = (),
    metrics: Sequence[Any] = (),
    **settings: Any,
) -> dict[str, Any]:
    """Trains, scores and exports a model, or resumes doing so. Returns the content of `metrics.json`.

    Args:
        run_dir: The run folder; by default runs/<data>-<model>.
        export_dir: Where the SavedModel's versions go; by default saved_models/<run name>.
        export: Whether to export; by default yes. On JAX, that is left to the command `export`.
        callbacks: Keras callbacks. They run on every worker.
        metrics: Keras metrics of class numbers and probabilities, to add to the history.
        **settings: The fields of `Settings`, which are also the command's flags. `data` may also be
            `(images, labels)`, a `tf.data.Dataset`, or a dict from the names of splits to any data.
            `model` may be a Keras model, `optimizer` a Keras optimizer, and `augment` a layer or a function
            of a batch; `loss` takes a Keras loss. Pass the same again to resume.

    Raises:
        SystemExit: After SIGINT or SIGTERM, once the checkpoint is saved.
    """
    own, began = Supplied.take(settings), time.monotonic()
    given = Settings(**settings)
    values = own.settle(given.for_plan())
    if any(isinstance(callback, RATE_SETTERS) for callback in callbacks):
        values = {"schedule": "constant", "warmup_steps": 0} | values
    devices = start.open_devices(given)
    folder = RunFolder(Path(run_dir or start.default_folder(values)).expanduser())
    stored, prepared = _plan(folder, values, own, devices)
    if not run_dir and not stored and choice.is_open(values):
        folder = RunFolder(start.default_folder(prepared.plan.values()))
    if stored:
        export, export_dir = (
            bool(export_dir) or stored.export if export is None else export,
            export_dir or stored.export_dir,
        )
    wishes: dict[str, Any] = {"export": export is not False, "export_dir": os.fspath(export_dir or "")}
    export = wishes["export"]
    identity, target = Identity.of(prepared), export_root(folder.path, export_dir)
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
            earlier = run.metrics.get("saved_model")
            exported = earlier and (versions(target) or (not export_dir and Path(earlier).exists()))
            if export and not exported:
                write_json(folder.metrics, run.metrics | {"saved_model": str(run.export(target))})
            return json.dumps(run.metrics).encode()

        if finished := devices.from_chief(claim):
            logger.warning("The run in %s has already finished. Pass a new `run_dir` to train again.", folder.path)
            if own.model is not None and devices.is_chief:
                own.model.load_weights(folder.model)
            return json.loads(finished)
        chiefs = Identity.from_json(json.loads(devices.from_chief(json.dumps(identity.to_json()).encode)), "The plan")
        chiefs.check_data(prepared.source, what := "The chief has started another run than this worker")
        refuse(what, chiefs.plan.differences(prepared.plan.values()).values())
        if devices.is_chief:
            sys.stderr.writelines(f"{note}\n" for note in prepared.notes)
        else:
            prepared = dataclasses.replace(prepared, source=chiefs.divide(prepared.source))
        trainer = _prepare(folder, stored, prepared, devices, metrics, own)
        if prepared.plan.minutes and not prepared.plan.steps:
            trainer.plan = fit_to_minutes(trainer, began, stretch=given.epochs is None)
            prepared = dataclasses.replace(prepared, plan=trainer.plan)
        if devices.is_chief:
            config = dataclasses.replace(stored, plan=prepared.plan) if stored else _config(prepared, trainer)
            write_json(folder.config, dataclasses.replace(config, **wishes).to_json())
            if prepared.survey and (copies := prepared.survey.list_copies(prepared.source)):
                write_json(folder.copies, copies)
            if export:
                target.mkdir(parents=True, exist_ok=True)  # A bad path should fail now, not after the training.
        _fit(trainer, folder, callbacks)
        predictions = score_held_out(trainer)
        if own.model is not None and own.model is not trainer.model:
            copy_weights(trainer.model, own.model)
        close = functools.partial(close_run, trainer, folder, predictions, target if export else None)
        return json.loads(devices.from_chief(close))


def _plan(folder: RunFolder, given: Values, own: Supplied, devices: Devices) -> tuple[Config | None, Prepared]:
    """What the chief's folder holds, if anything, and the plan with its data."""

    def read() -> bytes:
        check_ours(folder.path, folder.config.name)
        return json.dumps(folder.read_config().to_json()).encode() if folder.config.exists() else b""

    if not (content := devices.from_chief(read)):
        return None, start.new_plan(given, may_carry_on=True, channels=own.channels)
    stored = Config.from_json(json.loads(content), folder.path)
    if (now := own.describe()) or not folder.metrics.exists():
        names = sorted(name for name in {*now, *stored.supplied} if now.get(name) != stored.supplied.get(name))
        changes = [
            f"your own {name} was {stored.supplied.get(name, 'none')}, now {now.get(name, 'none')}" for name in names
        ]
        refuse(f"{folder.path} holds another run", changes, "To resume it, pass the same objects from Python.")
    mend = ""
    if folder.metrics.exists() and given.get("epochs", 0) > stored.plan.epochs:
        mend = f"To carry on, pass a new `run_dir` with --weights={folder.path} --epochs={given['epochs']}."
    return stored, start.stored_plan(stored, given, f"{folder.path} holds another run", mend)


def _prepare(
    folder: RunFolder, stored: Config | None, prepared: Prepared, devices: Devices, metrics: Any, own: Supplied
) -> Trainer:
    """The trainer at this run's checkpoint, at that of the run which it lengthens, or else at its first weights."""
    plan, checkpoint = prepared.plan, folder.checkpoint
    saved = devices.from_chief(lambda: b"+" + checkpoint.read_bytes() if checkpoint.exists() else b"")
    origin = Origin() if saved else Origin.find(plan.weights)
    earlier = origin.run
    same_data = earlier and earlier.config.data_fingerprint == prepared.source.fingerprint()
    if earlier and same_data and origin.is_lengthened_by(plan.values()):
        stored, checkpoint = earlier.config, earlier.folder.checkpoint
        if not checkpoint.exists():
            raise UsageError(f"To carry on, {checkpoint} is needed. To fine-tune the model, add --optimizer=adam.")
        logger.info("Carrying on from %s, with its optimizer.", earlier.folder.path)
        saved = b"+" + checkpoint.read_bytes()
    if not saved and folder.model.exists():
        raise UsageError(f"{folder.path} has a model but no checkpoint, so nothing resumes. Pass a new `run_dir`.")
    dataset = prepared.load(stored.input_shape[2] if stored else own.channels or origin.channels)
    with devices.scope():
        if own.model is not None:
            model = own.place_model(devices, len(dataset.class_names))
        elif saved and stored:
            model = build_planned(plan, dataset, stored.mean, stored.std)
        else:
            model = origin.build_model(plan, dataset)
    trainer = Trainer(model, plan, dataset, devices, metrics, own=own)
    if saved:
        with reading(checkpoint, "Put back a copy, or delete it to start again."):
            trainer.state.restore(saved[1:])
        if checkpoint != folder.checkpoint:
            trainer.progress.rate = None  # A run that carries on has its own schedule, whatever a callback once set.
    else:
        if earlier:
            logger.info(origin.describe(dataset))
        trainer.begin(origin.new_classes(dataset))
    return trainer


def _config(prepared: Prepared, trainer: Trainer) -> Config:
    dataset, mean, std = trainer.dataset, trainer.dataset.mean, trainer.dataset.std
    if trainer.own.model is None and (normalizer := normalizer_of(trainer.model)):
        mean, std = (
            (-np.array(normalizer.offset) / normalizer.scale).tolist(),
            (1 / np.array(normalizer.scale)).tolist(),
        )
    splits = [dataset.train, *dataset.held_out.values()]
    libraries = {name: importlib.metadata.version(name) for name in ("keras", "numpy", "pillow")}
    libraries[keras.backend.backend()] = importlib.import_module(keras.backend.backend()).__version__
    return Config(
        **vars(Identity.of(prepared)),
        class_names=dataset.class_names,
        input_shape=list(dataset.view.shape),
        mean=mean,
        std=std,
        supplied=trainer.own.describe(),
        examples={split.name: len(split) for split in splits},
        skipped=list(dataset.train.images.skipped.values()),
        versions={"keras_fractal": keras_fractal.__version__, **libraries},
    )


def _fit(trainer: Trainer, folder: RunFolder, callbacks: Sequence[keras.callbacks.Callback]) -> None:
    record = Record(trainer, folder) if trainer.devices.is_chief else None
    if record and trainer.plan.weights and not folder.checkpoint.exists():
        record.save()  # From here on, the run no longer needs the weights that it started from.
    with pausing_on_signals(trainer) as received:
        listeners = [Display(trainer), *callbacks]
        if record:
            listeners = [record, *listeners, keras.callbacks.LambdaCallback(on_epoch_end=record.save_new_rate)]
        finished = trainer.fit(listeners)
        if not finished and record:
            record.save()
    if received or not finished:
        logger.warning("Saved at step %d of %d. Run the same command to resume.", trainer.progress.step, trainer.steps)
        raise SystemExit(128 + (received or [signal.SIGTERM])[0])
