"""The training loop, for every backend."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from keras_fractal.config.network import CUSTOM
from keras_fractal.config.plan import Plan
from keras_fractal.data.batches import Batches
from keras_fractal.data.dataset import Dataset
from keras_fractal.errors import UsageError
from keras_fractal.evaluation.predictions import Predictions, Scorer
from keras_fractal.layers.kernels import on_tensorflow_cpu
from keras_fractal.models.calibration import calibrate, measure, norms_of
from keras_fractal.models.columns import sampler_of
from keras_fractal.models.compiling import compiled, unoptimised
from keras_fractal.models.graph import holds_inference
from keras_fractal.models.outputs import Outputs
from keras_fractal.models.parts import layers_by_stage, stages_of
from keras_fractal.models.precision import precision_of, set_precision
from keras_fractal.training.devices import Devices
from keras_fractal.training.feed import Feed
from keras_fractal.training.head import fit_classifier
from keras_fractal.training.kept import Features, KeptBatches, keep
from keras_fractal.training.optimizers import Schedule, make_optimizer
from keras_fractal.training.rates import Rates
from keras_fractal.training.state import Progress, State
from keras_fractal.training.supplied import Supplied

SHORT_RUN = 150  # Steps.


class Diverged(UsageError):
    """The loss or the weights are no longer finite."""


class Trainer:
    """Trains a model by a plan.

    Args:
        model: A classifier, made in the devices' scope.
        plan: What to do.
        dataset: The images.
        devices: Where to train.
        metrics: Keras metrics of labels and probabilities, to log beside the loss and the accuracy.
        shared: The kept features of other trainers that began with the same weights and images.
        own: What the caller supplied.

    Attributes:
        state: All that a checkpoint holds.
        pause: Set it to make `fit` return, on every worker, after the current call.
    """

    def __init__(
        self,
        model: keras.Model,
        plan: Plan,
        dataset: Dataset,
        devices: Devices,
        metrics: Sequence[Any] = (),
        shared: dict[int, Features] | None = None,
        own: Supplied | None = None,
    ) -> None:
        if plan.batch_size < 2 * devices.replicas:
            raise UsageError(
                f"`batch_size` must be at least {2 * devices.replicas}, two images for each device. "
                f"Received: {plan.batch_size}."
            )
        self.model, self.plan, self.dataset, self.devices, self.pause = model, plan, dataset, devices, False
        self.own, self.dtype = own or Supplied(), devices.dtype(plan.precision)
        self.changes_precision = self.dtype != precision_of(model)
        if self.changes_precision:
            set_precision(model, self.dtype)
        self.own.build_augment(dataset.view.shape)
        images = Batches(dataset, plan.batch_size, plan.seed, plan.augment, plan.shift, plan.min_area, plan.mirror)
        self.batches = images if self.own.augment else keep(model, plan, images, {} if shared is None else shared)
        self.entry = stages_of(model)[plan.frozen - 1].output if isinstance(self.batches, KeptBatches) else None
        self.scorer = Scorer(model, self.compile, devices.replicas, live=True, start=self.entry)
        self._frozen = [layer for layers in layers_by_stage(model)[: plan.frozen] for layer in layers]
        for layer in self._frozen:
            layer.trainable = False
        with devices.scope():
            if self.own.optimizer:
                self.optimizer = scaled = self.own.make_optimizer(plan.learning_rate)
            else:
                self.optimizer = scaled = make_optimizer(plan, model)
            if self.dtype == "float16":
                scaled = keras.optimizers.LossScaleOptimizer(self.optimizer)
            scaled.build(model.trainable_variables)
        self.metrics = [keras.metrics.get(metric) for metric in metrics if metric not in ("accuracy", "acc")]
        counts = np.bincount(dataset.train.labels, minlength=len(dataset.class_names))
        numbered = CUSTOM in (plan.model, plan.optimizer)
        self.state = State(model, scaled, self.metrics, len(dataset.train.images.source.labels), numbered)
        loss = self.own.make_loss(Outputs.of(model)) if self.own.loss else None
        self.objective = devices.objective_for(plan)(model, plan, counts, self.entry, loss)
        self.feed = Feed(self.batches, self.objective, devices, self.own)
        self.rates = Rates(self.optimizer, self.state, self.own.schedule or self._planned_rate)
        self.step = devices.make_step(self.objective, scaled)
        self.take_steps = self._hurried(self.step)
        self._measure = self._hurried(compiled(model, lambda batch: measure(model, batch, self.entry)))

    @property
    def steps(self) -> int:
        """The length of the schedule."""
        return self.plan.length(self.batches.per_epoch)

    @property
    def progress(self) -> Progress:
        """How far the training has come."""
        return self.state.progress

    def compile(self, model: keras.Model, function: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """`Devices.compile`, for this run."""
        return self._hurried(self.devices.compile(model, function))

    def begin(self, new: np.ndarray) -> None:
        """Readies the first weights of a run: fits the outputs that are `new`, and notes the score to beat."""
        if self.plan.head == "linear" and new.any():
            fit_classifier(self.model, new, self.batches, self.entry, self.objective.handicaps, self.devices)
        if self.plan.keep == "guarded":
            self.progress.start = {"epoch": 0, **self._score()}
            self.state.best_weights = self.model.get_weights()

    def fit(self, callbacks: Sequence[keras.callbacks.Callback] = ()) -> bool:
        """Trains on from the step that it has reached. Returns False if it paused before the end."""
        per_epoch, model, progress = self.batches.per_epoch, self.model, self.progress
        listeners = self._listen(callbacks)
        mark, first = time.monotonic(), progress.step
        for steps, shares in self.feed.calls(first, self.steps):
            if model.stop_training or progress.has_stalled(self.plan.patience, self.plan.epochs):
                break
            epoch, position = divmod(progress.step, per_epoch)
            if not position or progress.step == first:
                listeners.on_epoch_begin(epoch)
                if position:  # A scheduler has had its say on this epoch, before the run was stopped.
                    self.rates.reset()
            listeners.on_train_batch_begin(position)
            results, paused = self.take_steps(shares, self.rates.take(steps), np.float32(self.pause))
            logs = self._count(*map(np.asarray, results))
            ends_epoch = progress.step % per_epoch == 0 or progress.step == self.steps
            if ends_epoch:
                self._close_epoch(logs)
            progress.seconds += time.monotonic() - mark
            mark = time.monotonic()
            listeners.on_train_batch_end((progress.step - 1) % per_epoch, logs)
            if ends_epoch:
                listeners.on_epoch_end(epoch, {k: v for k, v in progress.history[-1].items() if k != "epoch"})
            if paused:
                return False
        listeners.on_train_end(progress.history[-1] if progress.history else None)
        return True

    def rehearse(self, step: int) -> None:
        """Takes one call's steps at a rate of zero, so that they can be timed. The state must then be restored."""
        steps = range(step, step + self.plan.steps_per_call)
        np.asarray(self.take_steps(self.feed.load(steps), np.zeros(len(steps), "float32"), np.float32(0))[0][0])

    def validate(self) -> dict[str, float]:
        """Recomputes the statistics, and scores the validation images if there are any."""
        if "validation" not in self.dataset.held_out:
            return {}
        self.check_weights()
        # A column's moving statistics are too stale, at a high rate, to show how good it is.
        self._calibrate(256)
        return self._score()

    def predict_validation(self) -> Predictions:
        """What the model says of the validation images at this moment."""
        batches = self.batches.in_order("validation", self.scorer.batch_size)
        return self.scorer.predict(self.dataset.held_out["validation"], batches)

    def finish(self) -> None:
        """Takes the chosen epoch's weights, and recomputes the statistics with dropout off."""
        self.optimizer.finalize_variable_values(self.objective.weights)  # The averages of an optimizer's `use_ema`.
        del self.model.optimizer
        if self._own_optimizer is not None:
            self.model.optimizer = self._own_optimizer
        if self.state.best_weights:
            self.model.set_weights(self.state.best_weights)
        if self.plan.keep != "guarded":  # That model must stay the one that earned its score.
            self._calibrate(2500)
        for layer in self._frozen:
            layer.trainable = True
        self.check_weights()

    def check_weights(self) -> None:
        """Refuses to go on with weights that are not finite."""
        if not all(np.isfinite(weight.numpy()).all() for weight in self.model.weights):
            raise self._diverged()

    def _hurried(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """In a short run, TensorFlow would take longer to optimise a FractalNet's graphs than that saves."""
        is_short = self.steps <= SHORT_RUN and not self.plan.minutes and sampler_of(self.model)
        return unoptimised(function) if is_short and on_tensorflow_cpu() and not self.devices.xla else function

    def _planned_rate(self, step: int) -> float:
        return Schedule(self.plan.schedule, self.plan.learning_rate, self.steps, self.plan.warmup_steps)(step)

    def _listen(self, callbacks: Sequence[keras.callbacks.Callback]) -> keras.callbacks.CallbackList:
        """Readies callbacks and the model for each other, as `fit` would."""
        self._own_optimizer = getattr(self.model, "optimizer", None)
        self.model.optimizer, self.model.stop_training = self.optimizer, False
        for callback in callbacks:
            # Keras looks for a monitor's direction among the compiled metrics.
            if "accuracy" in getattr(callback, "monitor", "") and getattr(callback, "mode", None) == "auto":
                callback.mode = "max"
        sizes = {"epochs": self.plan.epochs, "steps": self.batches.per_epoch}
        listeners = keras.callbacks.CallbackList(list(callbacks), model=self.model, **sizes)
        listeners.on_train_begin()
        for callback in callbacks:
            if isinstance(callback, keras.callbacks.ReduceLROnPlateau):
                for row in self.progress.history:  # On resuming, it must know how long it has waited.
                    callback.on_epoch_end(row["epoch"] - 1, dict(row))
        self.rates.reset()
        return listeners

    def _calibrate(self, images: int) -> None:
        if any(norm.trainable for norm in norms_of(self.model)) and not holds_inference(self.model):
            calibrate(self.model, self.batches.for_calibration(images), self._measure)

    def _count(self, losses: np.ndarray, logits: np.ndarray, labels: np.ndarray) -> dict[str, float]:
        """Adds some steps to the progress, and returns the epoch's means so far."""
        if not np.isfinite(losses).all():
            raise self._diverged()
        progress = self.progress
        for step, loss in enumerate(losses):
            indices = self.dataset.train.indices[self.batches.choose(progress.step, slice(None))[0]]
            self.state.doubts.add(indices, logits[step] + self.objective.handicaps, labels[step])
            progress.step += 1
            progress.loss_sum += float(loss)
            progress.correct += int(np.sum(logits[step].argmax(1) == labels[step]))
            for metric in self.metrics:
                metric.update_state(labels[step], self._for_metrics(keras.ops.softmax(logits[step])))
        steps = (progress.step - 1) % self.batches.per_epoch + 1
        logs = {"loss": progress.loss_sum / steps, "accuracy": progress.correct / (steps * self.batches.size)}
        return logs | {metric.name: float(metric.result()) for metric in self.metrics}

    def _for_metrics(self, probabilities: Any) -> Any:
        """A model with one output unit has metrics for one probability."""
        return probabilities[:, -self.objective.outputs.units :]

    def _score(self) -> dict[str, float]:
        predictions = self.predict_validation()
        full, labels = predictions.probabilities[-1], predictions.labels
        row = {"val_loss": float(-np.log(np.maximum(full[np.arange(len(full)), labels], 1e-12)).mean())}
        *columns, row["val_accuracy"] = predictions.correct.mean(1).tolist()
        for metric in self.metrics:
            metric.reset_state()
            row[f"val_{metric.name}"] = float(metric(labels, self._for_metrics(full)))
            metric.reset_state()
        return row | {f"val_accuracy_column_{column}": accuracy for column, accuracy in enumerate(columns, 1)}

    def _close_epoch(self, logs: dict[str, float]) -> None:
        progress = self.progress
        row = {"epoch": math.ceil(progress.step / self.batches.per_epoch), **logs}
        row |= {"learning_rate": self.rates.at(progress.step - 1), **self.validate()}
        for metric in self.metrics:
            metric.reset_state()
        progress.loss_sum, progress.correct = 0.0, 0
        progress.history.append(row)
        if self.plan.keep != "last" and progress.choose(self.plan.keep) is row:
            self.state.best_weights = self.model.get_weights()

    def _diverged(self) -> Diverged:
        return Diverged(
            f"The loss or the weights turned NaN by step {self.progress.step + 1}, so nothing was exported. Train in a "
            f"new `run_dir` with a `learning_rate` below {self.plan.learning_rate:g}, or with `precision` float32."
        )
