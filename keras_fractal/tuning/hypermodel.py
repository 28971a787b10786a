"""The `HyperModel` that any KerasTuner tuner can search."""

import contextlib
import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import keras
import keras_tuner
import tensorflow as tf
from keras_tuner.src.engine.tuner_utils import SaveBestEpoch
from tensorflow.python.framework import ops as tf_ops

from keras_fractal.config import choice
from keras_fractal.config.settings import Settings
from keras_fractal.data.dataset import Dataset
from keras_fractal.errors import UsageError, check_range
from keras_fractal.models.columns import column_numbers
from keras_fractal.models.cost import cost
from keras_fractal.models.precision import set_precision
from keras_fractal.runs.formats import Identity
from keras_fractal.training import start
from keras_fractal.training.kept import Features
from keras_fractal.training.origin import Origin
from keras_fractal.training.trainer import Diverged, Trainer
from keras_fractal.tuning.space import FINE_TUNING, Space

FAILURES = ("over the limit", "diverged", "out of memory", "impossible")


class Failure(keras_tuner.errors.FailedTrialError):
    """A trial without a score, for a `reason` among `FAILURES`."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason


@contextlib.contextmanager
def _failing(kind: type[Exception], reason: str) -> Iterator[None]:
    try:
        yield
    except kind as error:
        raise Failure(reason) from error
    except (tf.errors.ResourceExhaustedError, MemoryError) as error:
        raise Failure("out of memory") from error


@contextlib.contextmanager
def _forgetting_gradients() -> Iterator[None]:
    """TensorFlow registers each traced `custom_gradient` for good, and with it a trial's graph and weights."""
    registry = tf_ops._gradient_registry._registry
    before = set(registry)
    try:
        yield
    finally:
        for name in set(registry) - before:
            if name.startswith("CustomGradient-"):
                del registry[name]


class HyperModel(keras_tuner.HyperModel):
    """Trains candidates as `train` does, and scores them on the validation images as `val_accuracy`.

    Args:
        column: Scores this column of a FractalNet, and holds it to the limits, in place of the full network.
        max_parameters: Rules out larger candidates before they train.
        max_multiply_adds: Rules out dearer ones.
        search: "B", "C" or both, to vary them too.
        ranges: The lowest and the highest value by name, such as `{"local_drop": (0.1, 0.3)}`.
        stored: The plan and the data of a search that is resumed, in place of the recipe's.
        **settings: The fields of `Settings`. Each one given is fixed.
    """

    def __init__(
        self,
        column: int | None = None,
        max_parameters: float | None = None,
        max_multiply_adds: float | None = None,
        search: Collection[str] = (),
        ranges: Mapping[str, Sequence[float]] | None = None,
        stored: Identity | None = None,
        **settings: Any,
    ) -> None:
        super().__init__()
        self.column, self.limits = column, {"parameters": max_parameters, "multiply_adds": max_multiply_adds}
        given = Settings(**settings)
        self.devices = start.open_devices(given)
        if not self.devices.on_one_machine:
            raise UsageError("A trial runs on one machine. Share a search through KerasTuner's chief and workers.")
        fixed = given.for_plan()
        if fixed.get("minutes"):
            raise UsageError("`minutes` is for one run. Limit a search with `epochs` and `max_trials`.")
        if not stored and choice.is_open(fixed) and (column or search or set(ranges or ()) - set(FINE_TUNING)):
            fixed["model"] = "fractal"
        self.kept: dict[int, Features] = {}
        what = "The folder holds another search"
        self.prepared = start.stored_plan(stored, fixed, what) if stored else start.new_plan(fixed)
        if "validation" not in self.prepared.source.splits:
            raise UsageError("A search needs validation images. Raise `val_fraction`.")
        self.origin = Origin.find(self.prepared.plan.weights)
        self.space = Space(fixed, self.prepared.plan, search, ranges or {})
        if column is not None:
            most = self.space.axes["C"][2] if "C" in self.space.axes else getattr(self.space.network, "C", 0)
            check_range("column", column, 1, most, ", a column of the FractalNet")

    @functools.cached_property
    def dataset(self) -> Dataset:
        """The images, decoded once for all trials. The test split is not among them."""
        return self.prepared.load(self.origin.channels, ("train", "validation"))

    def declare_hyperparameters(self, hp: keras_tuner.HyperParameters) -> None:
        """Registers the search space."""
        self.space.declare(hp)

    def build(self, hp: keras_tuner.HyperParameters) -> keras.Model:
        """The candidate, untrained."""
        dataset = self.dataset
        with _failing(UsageError, "impossible"), self.devices.scope():
            return self.origin.build_model(self.space.plan(hp), dataset)

    def fit(
        self,
        hp: keras_tuner.HyperParameters,
        model: keras.Model,
        callbacks: Sequence[keras.callbacks.Callback] = (),
        initial_epoch: int = 0,
        **unused: Any,
    ) -> dict[str, float]:
        """Trains the candidate, and returns its validation accuracy and its cost."""
        if set(unused) - {"epochs", "verbose"} or ("epochs" in unused and "tuner/epochs" not in hp.values):
            raise keras_tuner.errors.FatalValueError("Give the data and the epochs to `HyperModel`, not to `search`.")
        if self.column and self.column not in column_numbers(model):
            raise Failure("impossible")
        size = vars(cost(model, self.column))
        if any(limit is not None and size[name] > limit for name, limit in self.limits.items()):
            raise Failure("over the limit")
        if initial_epoch:
            # Hyperband has loaded weights whose learning rate already fell to zero. Start afresh.
            model.set_weights(self.build(hp).get_weights())
        # KerasTuner's checkpoint should hold the weights that earn the score, so it hears only of the end.
        savers = [callback for callback in callbacks if isinstance(callback, SaveBestEpoch)]
        with _failing(Diverged, "diverged"), _forgetting_gradients():
            trainer = Trainer(model, self.space.plan(hp), self.dataset, self.devices, shared=self.kept)
            trainer.begin(self.origin.new_classes(self.dataset))
            trainer.fit([callback for callback in callbacks if callback not in savers])
            trainer.finish()
            correct = trainer.predict_validation().correct
        set_precision(model, "float32")
        results = {"val_accuracy": float(correct[(self.column or 0) - 1].mean()), **size}
        keras.callbacks.CallbackList(savers, model=model).on_epoch_end(len(trainer.progress.history) - 1, results)
        return results
