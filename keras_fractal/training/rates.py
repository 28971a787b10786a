"""The learning rate of each step: a schedule's, until a Keras callback sets the optimizer's."""

from collections.abc import Callable, Sequence

import keras
import numpy as np

from keras_fractal.training.state import State


class Rates:
    """The loop writes each step's rate into the optimizer. Any other value that it finds there is a callback's.

    Args:
        optimizer: The one that callbacks see.
        state: Its progress keeps a callback's rate.
        schedule: The rate of a step, until then.
    """

    def __init__(self, optimizer: keras.optimizers.Optimizer, state: State, schedule: Callable[[int], float]) -> None:
        self._variable, self._state, self._schedule = optimizer.learning_rate, state, schedule
        self._first = self._written = float(self._variable.numpy())

    def at(self, step: int) -> float:
        """The rate of a step."""
        chosen = self._state.progress.rate
        return self._schedule(step) if chosen is None else chosen

    def take(self, steps: Sequence[int]) -> np.ndarray:
        """The rates of the steps that are about to run."""
        self.notice()
        rates = np.array([self.at(step) for step in steps], "float32")
        self._written = float(rates[-1])
        return rates

    def notice(self) -> bool:
        """Takes over a callback's new rate, if there is one."""
        if (rate := float(self._variable.numpy())) == self._written:
            return False
        self._state.progress.rate = self._written = rate
        return True

    def reset(self) -> None:
        """Shows callbacks the rate that they last set, or else the plan's."""
        chosen = self._state.progress.rate
        self._variable.assign(self._first if chosen is None else chosen)
        self._written = float(self._variable.numpy())
