"""The training loop, and its state."""

import io
import json
import math
import time
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_fractal.data.dataset import Dataset
from keras_fractal.data.prefetch import THREADS, prefetch
from keras_fractal.errors import UsageError
from keras_fractal.exporting.scoring import Scorer
from keras_fractal.models.calibration import calibrate, measure
from keras_fractal.models.precision import set_precision
from keras_fractal.training.devices import Devices
from keras_fractal.training.network import make_batches
from keras_fractal.training.optimizers import make_optimizer
from keras_fractal.training.settings import Settings
from keras_fractal.training.step import Step


class Diverged(UsageError):
    """The loss or the weights are no longer finite."""


class Trainer:
    """Trains a model with resolved settings. Its whole state is `snapshot()`.

    Args:
        model: A classifier from `build`, made under the devices' strategy.
        settings: Resolved settings.
        dataset: The images.
        devices: Where to train.
        metrics: Keras metrics of labels and probabilities, to log beside the loss and the accuracy.

    Attributes:
        step: The number of steps taken.
        seconds: The time spent in `fit`, with validation.
        history: A row for each finished epoch.
        pause: Set it to make `fit` return, on every worker, after the current call.
    """

    def __init__(
        self, model: keras.Model, settings: Settings, dataset: Dataset, devices: Devices, metrics: Sequence[Any] = ()
    ) -> None:
        assert settings.epochs and settings.batch_size
        if settings.batch_size < 2 * devices.replicas:
            raise UsageError(
                f"`batch_size` must be at least {2 * devices.replicas}, two images for each device. "
                f"Received: {settings.batch_size}."
            )
        self.model, self.settings, self.dataset, self.devices = model, settings, dataset, devices
        self.batches = make_batches(settings, dataset)
        self.steps = settings.epochs * self.batches.per_epoch
        self.step, self.seconds, self.pause = 0, 0.0, False
        self.history: list[dict[str, float]] = []
        self.best_weights: list[np.ndarray] = []
        set_precision(model, devices.policy)
        with devices.strategy.scope():
            self.optimizer = make_optimizer(settings, self.steps, devices.dtype)
            scaled = (
                keras.optimizers.LossScaleOptimizer(self.optimizer) if devices.dtype == "float16" else self.optimizer
            )
            scaled.build(model.trainable_variables)
        accuracy = keras.metrics.SparseCategoricalAccuracy("accuracy")
        self.metrics = [
            keras.metrics.Mean("loss"),
            accuracy,
            *(keras.metrics.get(m) for m in metrics if m not in ("accuracy", "acc")),
        ]
        self.take = Step(model, scaled, devices, settings, self.metrics)
        self.scorer = Scorer(model, devices.dtype, devices.strategy, devices.xla)
        self._measure = tf.function(lambda images: measure(model, images), autograph=False)
        self._variables = {
            "weight": model.weights,
            "optimizer": self.optimizer.variables,
            "loss_scale": [] if scaled is self.optimizer else [scaled.step_counter, scaled.dynamic_scale],
            **{f"metric_{metric.name}": metric.variables for metric in self.metrics},
        }

    @property
    def best(self) -> dict[str, float] | None:
        """The row of the epoch with the best validation accuracy; of equals, the last."""
        rows = [row for row in reversed(self.history) if "val_accuracy" in row]
        return max(rows, key=lambda row: row["val_accuracy"], default=None)

    def fit(self, callbacks: Sequence[keras.callbacks.Callback] = ()) -> bool:
        """Trains on from `step`. Returns False if it paused before the end."""
        per_epoch, model = self.batches.per_epoch, self.model
        model.optimizer, model.stop_training = self.optimizer, False
        listeners = keras.callbacks.CallbackList(
            list(callbacks), model=model, epochs=self.settings.epochs, steps=per_epoch
        )
        listeners.on_train_begin()
        mark, begun = time.monotonic(), False
        for count, shares in prefetch(self._load, self._calls(), max(THREADS // 2, 1)):
            epoch, position = divmod(self.step, per_epoch)
            if not position or not begun:
                listeners.on_epoch_begin(epoch)
                begun = True
            listeners.on_train_batch_begin(position)
            results, paused = self.take.run(np.int64(self.step), shares, np.float32(self.pause))
            logs = {metric.name: float(result) for metric, result in zip(self.metrics, results, strict=True)}
            if not math.isfinite(logs["loss"]):
                raise self._diverged()
            self.step += count
            ends_epoch = self.step % per_epoch == 0
            if ends_epoch:
                self._close_epoch(logs)
            self.seconds, mark = self.seconds + time.monotonic() - mark, time.monotonic()
            listeners.on_train_batch_end(position + count - 1, logs)
            if ends_epoch:
                listeners.on_epoch_end(epoch, {k: v for k, v in self.history[-1].items() if k != "epoch"})
            if paused:
                return False
            if model.stop_training:
                break
        listeners.on_train_end(self.history[-1] if self.history else None)
        return True

    def finish(self) -> None:
        """Takes the chosen epoch's weights, and recomputes the statistics with dropout off."""
        del self.model.optimizer
        if self.best_weights:
            self.model.set_weights(self.best_weights)
        calibrate(self.model, self.batches.for_calibration(), self._measure)
        self._check_weights()

    def snapshot(self) -> bytes:
        """Everything that a later `restore` needs, as an .npz archive."""
        self._check_weights()
        groups = self._variables | {"best": self.best_weights}
        arrays = {
            f"{group}/{i}": np.asarray(value) for group, values in groups.items() for i, value in enumerate(values)
        }
        progress = json.dumps({"step": self.step, "seconds": self.seconds, "history": self.history})
        np.savez(archive := io.BytesIO(), progress=progress, **arrays)  # type: ignore[arg-type]
        return archive.getvalue()

    def restore(self, snapshot: bytes) -> None:
        """Goes back to a snapshot, which may come from other devices or another precision."""
        with np.load(io.BytesIO(snapshot)) as archive:
            for group, variables in self._variables.items():
                if f"{group}/0" in archive or group in ("weight", "optimizer"):
                    for i, variable in enumerate(variables):
                        variable.assign(archive[f"{group}/{i}"])
            self.best_weights = [archive[name] for name in archive if name.startswith("best/")]
            progress = json.loads(str(archive["progress"]))
        self.step, self.seconds, self.history = progress["step"], progress["seconds"], progress["history"]

    def _calls(self) -> Iterator[range]:
        """The steps of each call that is left. No call crosses the end of an epoch."""
        step = self.step
        while step < self.steps:
            count = min(self.settings.steps_per_call, self.batches.per_epoch - step % self.batches.per_epoch)
            yield range(step, step := step + count)

    def _load(self, steps: range) -> tuple[int, dict[int, Any]]:
        edges = np.arange(self.devices.replicas + 1) * self.batches.size // self.devices.replicas
        shares = {}
        for replica in self.devices.local_replicas:
            images, labels = zip(
                *(self.batches.at(step, slice(*edges[replica : replica + 2])) for step in steps), strict=True
            )
            shares[replica] = np.stack(images), np.stack(labels)
        return len(steps), shares

    def _close_epoch(self, logs: dict[str, float]) -> None:
        self._check_weights()
        row = {"epoch": self.step // self.batches.per_epoch, **logs}
        row["learning_rate"] = float(self.optimizer._learning_rate(self.step - 1))
        if split := self.dataset.held_out.get("validation"):
            # A column's moving statistics are too stale, at a high rate, to show how good it is.
            calibrate(self.model, self.batches.for_calibration(256), self._measure)
            *columns, full = self.scorer.probabilities(split.batches(self.scorer.batch_size))
            row["val_loss"] = float(-np.log(np.maximum(full[np.arange(len(full)), split.labels], 1e-12)).mean())
            row["val_accuracy"] = float(np.mean(full.argmax(1) == split.labels))
            for metric in self.metrics[2:]:
                metric.reset_state()
                row[f"val_{metric.name}"] = float(metric(split.labels, full))
            for number, column in enumerate(columns, 1):
                row[f"val_accuracy_column_{number}"] = float(np.mean(column.argmax(1) == split.labels))
        for metric in self.metrics:
            metric.reset_state()
        self.history.append(row)
        if self.settings.keep == "best" and self.best is row:
            self.best_weights = self.model.get_weights()

    def _check_weights(self) -> None:
        if not all(np.isfinite(weight.numpy()).all() for weight in self.model.weights):
            raise self._diverged()

    def _diverged(self) -> Diverged:
        return Diverged(
            f"The loss or the weights turned NaN by step {self.step + 1}, so nothing was exported. Train again in a "
            f"new `run_dir` with a `learning_rate` below {self.settings.learning_rate:g}, or with `precision` float32."
        )
