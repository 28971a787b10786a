"""What happens beside the steps: progress, checkpoints, logs and signals."""

import contextlib
import signal
import sys
import time
from collections.abc import Iterator
from typing import Any

import keras
from tensorboard.summary import Writer
from tqdm import tqdm

from keras_fractal.errors import counted
from keras_fractal.files import replacing, write_csv
from keras_fractal.models.precision import policy_name
from keras_fractal.runs.folder import RunFolder
from keras_fractal.training.signals import handling_signals
from keras_fractal.training.trainer import Trainer

Logs = dict[str, float]
# Where a checkpoint takes longer than `SLOW_SAVE` seconds, those of the epochs get at most `SAVING_SHARE` of the time.
SLOW_SAVE, SAVING_SHARE = 0.25, 0.01


class Display(keras.callbacks.Callback):
    """Shows the speed and the time left on standard error, and a line for each epoch."""

    def __init__(self, trainer: Trainer) -> None:
        super().__init__()
        self.trainer, self.live, self.shown = trainer, sys.stderr.isatty(), 0.0
        self.first: tuple[int, float] | None = None

    def on_train_begin(self, logs: Logs | None = None) -> None:
        trainer, devices = self.trainer, self.trainer.devices
        shape = "x".join(map(str, trainer.dataset.view.shape))
        self._say(
            f"Training {self.model.name} on {len(trainer.dataset.train):,} images of {shape} in "
            f"{len(trainer.dataset.class_names)} classes, for {counted(trainer.plan.epochs, 'epoch')}.\n"
            f"Devices: {counted(devices.replicas, devices.kind)}. XLA: {'on' if devices.xla else 'off'}. "
            f"Precision: {policy_name(trainer.dtype)}. Global batch: {trainer.batches.size}."
            + (f"\nResuming at step {trainer.progress.step} of {trainer.steps}." if trainer.progress.step else "")
        )
        if trainer.progress.start and not trainer.progress.step:
            self._say(f"Before fine-tuning: validation {trainer.progress.start['val_accuracy']:.1%}")

    def on_train_end(self, logs: Logs | None = None) -> None:
        progress, plan = self.trainer.progress, self.trainer.plan
        if progress.step < self.trainer.steps and progress.has_stalled(plan.patience, plan.epochs):
            self._say(f"Stopping, since {counted(plan.patience, 'epoch')} brought no better validation accuracy.")
        if plan.keep != "last" and (kept := progress.choose(plan.keep)) and kept["epoch"] < len(progress.history):
            self._say(f"Keeping epoch {kept['epoch']}." if kept["epoch"] else "No epoch beat the start, which is kept.")

    def on_train_batch_end(self, batch: int, logs: Logs) -> None:
        # The clock starts after the first step, whose tracing would distort the speed.
        step = self.trainer.progress.step
        self.first = self.first or (step, time.monotonic())
        if time.monotonic() - self.shown > (0.2 if self.live else 30) and step > self.first[0]:
            share = step / self.trainer.steps
            self._say(f"{share:4.0%} done: loss {logs['loss']:.3f}{self._pace()}", "\r" if self.live else "\n")

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        line = f"Epoch {epoch + 1}/{self.params['epochs']}: loss {logs['loss']:.3f}, accuracy {logs['accuracy']:.1%}"
        if "val_accuracy" in logs:
            columns = [f"{value:.1%}" for name, value in logs.items() if "_column_" in name]
            line += f", validation {logs['val_accuracy']:.1%}" + (f" (columns {' '.join(columns)})" if columns else "")
        self._say(line + self._pace())

    def _pace(self) -> str:
        if not self.first or self.trainer.progress.step == self.first[0]:
            return ""
        rate = (self.trainer.progress.step - self.first[0]) / (time.monotonic() - self.first[1])
        left = tqdm.format_interval((self.trainer.steps - self.trainer.progress.step) / rate)
        return f"; {rate * self.trainer.batches.size:,.0f} images/s, {left} left"

    def _say(self, text: str, end: str = "\n") -> None:
        print(text + "\x1b[K" * self.live, end=end, file=sys.stderr, flush=True)
        self.shown = time.monotonic()


class Record(keras.callbacks.Callback):
    """Keeps the run folder current: a checkpoint by time and by epoch, the history and TensorBoard's logs."""

    def __init__(self, trainer: Trainer, folder: RunFolder) -> None:
        super().__init__()
        self.trainer, self.folder, self.saved = trainer, folder, time.monotonic()
        self.writer, self.cost, self.is_behind = Writer(str(folder.logs)), 0.0, False

    def on_train_batch_end(self, batch: int, logs: Logs) -> None:
        if self._is_due() and self.trainer.progress.step % self.trainer.batches.per_epoch:
            self.save()

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        for name, value in logs.items():
            self.writer.add_scalar(name, value, epoch + 1)
        self.writer.flush()
        write_csv(self.folder.history, self.trainer.progress.history)
        self.is_behind = True
        if self._is_due() or self.cost <= max(SLOW_SAVE, SAVING_SHARE * (time.monotonic() - self.saved)):
            self.save()

    def on_train_end(self, logs: Logs | None = None) -> None:
        if self.is_behind:
            self.save()

    def save_new_rate(self, epoch: int, logs: Logs) -> None:
        """Runs after the caller's callbacks, one of which may have changed the rate since the checkpoint."""
        if self.trainer.rates.notice():
            self.save()

    def save(self) -> None:
        """Replaces the checkpoint."""
        began = time.monotonic()
        self.trainer.check_weights()
        self.folder.checkpoint.parent.mkdir(exist_ok=True)
        with replacing(self.folder.checkpoint) as partial:
            partial.write_bytes(self.trainer.state.save())
        self.saved, self.is_behind = time.monotonic(), False
        self.cost = self.saved - began

    def _is_due(self) -> bool:
        return time.monotonic() - self.saved >= 60 * self.trainer.plan.checkpoint_minutes


@contextlib.contextmanager
def pausing_on_signals(trainer: Trainer) -> Iterator[list[int]]:
    """Turns the first SIGINT or SIGTERM into a pause, and yields the list that receives its number."""
    received: list[int] = []

    def pause(number: int, frame: Any) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)
        trainer.pause = True

    with handling_signals(pause):
        yield received
