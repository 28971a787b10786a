"""Trains a recipe on Keras' JAX backend, for a GPU that TensorFlow cannot use.

It takes `train`'s flags and shares its data, model, optimizer and schedule. It keeps no run folder,
does not resume, and prints the scores as JSON.

Usage: KERAS_BACKEND=jax python -m tools.train_jax --data=FOLDER --recipe=paper [--flag=value ...]
"""

import dataclasses
import json
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import keras
import numpy as np

from keras_fractal.cli import flags
from keras_fractal.data.dataset import Dataset, Split
from keras_fractal.data.prefetch import prefetch
from keras_fractal.fields import setting
from keras_fractal.models.calibration import calibrate
from keras_fractal.models.columns import column_numbers, with_column
from keras_fractal.models.precision import set_precision
from keras_fractal.training import recipes
from keras_fractal.training.network import build_model, load_dataset, make_batches
from keras_fractal.training.optimizers import make_optimizer
from keras_fractal.training.settings import Settings


@dataclasses.dataclass(frozen=True)
class Flags(Settings):
    skip_dead: bool = setting("With --noskip_dead, dead branches are computed and discarded: the same updates.", True)


def compile_steps(
    model: keras.Model, optimizer: keras.optimizers.Optimizer, smoothing: float = 0.0, decay: float = 0.0
) -> tuple[Callable, tuple]:
    """Returns a function from a state and stacked batches to the next state and the mean loss, and the first state."""
    optimizer.build(model.trainable_variables)

    def loss_of(weights: list, statistics: list, images: Any, labels: Any) -> tuple[Any, list]:
        outputs, statistics = model.stateless_call(weights, statistics, images.astype("float32"), training=True)
        targets = jax.nn.one_hot(labels, outputs.shape[-1])
        return keras.losses.categorical_crossentropy(targets, outputs, label_smoothing=smoothing).mean(), statistics

    def step(state: tuple, batch: tuple) -> tuple[tuple, Any]:
        weights, statistics, slots = state
        (loss, statistics), gradients = jax.value_and_grad(loss_of, has_aux=True)(weights, statistics, *batch)
        if decay:
            gradients = [gradient + decay * weight for gradient, weight in zip(gradients, weights, strict=True)]
        weights, slots = optimizer.stateless_apply(slots, gradients, weights)
        return (weights, statistics, slots), loss

    groups = model.trainable_variables, model.non_trainable_variables, optimizer.variables
    state = tuple([variable.value.copy() for variable in group] for group in groups)
    return jax.jit(lambda state, batches: jax.lax.scan(step, state, batches), donate_argnums=0), state


def compute_dead_branches() -> None:
    """Turns every condition into a selection. A GPU then never waits to learn which branch to take."""

    def select(condition: Any, if_true: Callable, if_false: Callable) -> Any:
        return jax.tree.map(lambda a, b: jax.numpy.where(condition, a, b), if_true(), if_false())

    keras.ops.cond = select


def score(model: keras.Model, split: Split) -> dict[str, float]:
    """The accuracy of the full network and of each column."""
    scores = {}
    for column in [None, *column_numbers(model)]:
        outputs = [with_column(model, images.astype("float32"), column) for images in split.batches(500)]
        answers = np.concatenate(outputs).argmax(1)
        scores[f"column_{column}" if column else "full"] = float(np.mean(answers == split.labels))
    return scores


def train(settings: Settings, dataset: Dataset) -> dict[str, Any]:
    """Trains with resolved settings, and scores each held-out split."""
    model, batches, epochs = build_model(settings, dataset), make_batches(settings, dataset), settings.epochs or 0
    dtype = "float32" if settings.precision == "float32" else "bfloat16"
    set_precision(model, "float32" if dtype == "float32" else "mixed_bfloat16")
    optimizer = make_optimizer(settings, epochs * batches.per_epoch, dtype)
    run, state = compile_steps(model, optimizer, settings.label_smoothing or 0.0, settings.weight_decay or 0.0)

    def load(epoch: int) -> tuple[np.ndarray, ...]:
        steps = range(epoch * batches.per_epoch, (epoch + 1) * batches.per_epoch)
        return jax.device_put(tuple(map(np.stack, zip(*map(batches.at, steps), strict=True))))

    start = time.monotonic()
    for epoch, stacked in enumerate(prefetch(load, range(epochs), 1), 1):
        state, losses = run(state, stacked)
        print(f"Epoch {epoch}: loss {losses.mean():.4f}, {time.monotonic() - start:.0f} s", file=sys.stderr)
    seconds = time.monotonic() - start
    for variable, value in zip(
        model.trainable_variables + model.non_trainable_variables, state[0] + state[1], strict=True
    ):
        variable.assign(value)
    calibrate(model, batches.for_calibration())
    return {"train_seconds": round(seconds), **{name: score(model, split) for name, split in dataset.held_out.items()}}


def main() -> None:
    given = flags.parse(Flags, sys.argv[1:])
    if not given.skip_dead:
        compute_dead_branches()
    settings, source = recipes.open_data(given)
    settings = recipes.resolve(settings, source)
    print(json.dumps(train(settings, load_dataset(settings, source))))


if __name__ == "__main__":
    main()
