"""Turns a time budget into a number of steps."""

import dataclasses
import logging
import math
import time
from collections.abc import Callable

from keras_fractal.config.plan import Plan
from keras_fractal.training.trainer import Trainer

logger = logging.getLogger(__name__)

# A budget buys at most this many times the recipe's epochs. More would only learn the training images by heart.
MAX_STRETCH = 5
# For starting Python and the libraries, which comes before any clock of ours.
START_SECONDS = 5


def fit_to_minutes(trainer: Trainer, began: float, stretch: bool) -> Plan:
    """The trainer's plan with the steps that fit into its minutes, counted from `began`. No weight changes.

    Args:
        trainer: One that has not begun.
        began: The `time.monotonic` of the run's start.
        stretch: Whether the plan's epochs were the recipe's. The user's own are not exceeded.
    """
    plan, per_epoch, saved = trainer.plan, trainer.batches.per_epoch, trainer.state.save()
    tracing = _timed(trainer.rehearse, 0)
    times = [_timed(trainer.rehearse, 1)]
    while len(times) < 3 or sum(times) < min(1.2 * plan.minutes, 10):
        times.append(_timed(trainer.rehearse, len(times) + 1))
    step = sum(times[1:]) / len(times[1:]) / plan.steps_per_call
    trainer.validate()
    epoch = per_epoch * step + _timed(trainer.validate) + 4 * _timed(trainer.state.save)
    trainer.state.restore(saved)
    # Scoring an image with every network costs about as much as training on it. The export traces the model again.
    scored = sum(map(len, trainer.dataset.held_out.values())) + min(len(trainer.dataset.train), 2500) / 2
    ending = scored * step / plan.batch_size + 2 * tracing
    left = 60 * plan.minutes - START_SECONDS - (time.monotonic() - began) - ending
    steps = int(trainer.devices.from_chief(str(int(per_epoch * left / epoch)).encode))
    if steps < min(per_epoch, 10):
        logger.warning("Reading, scoring and exporting leave almost none of the %g minutes for training.", plan.minutes)
        steps = min(per_epoch, 10)
    # A run that carries another on has steps behind it.
    steps = min(trainer.progress.step + steps, trainer.steps * (MAX_STRETCH if stretch else 1))
    warmup = round(plan.warmup_steps * steps / trainer.steps)
    return dataclasses.replace(plan, steps=steps, epochs=math.ceil(steps / per_epoch), warmup_steps=warmup)


def _timed(function: Callable[..., object], *arguments: int) -> float:
    start = time.monotonic()
    function(*arguments)
    return time.monotonic() - start
