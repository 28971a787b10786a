"""The training step on JAX, for one device."""

import operator
from typing import Any

import jax
import keras

from keras_fractal.training.objective import Batch, Objective


class JaxStep:
    """Takes steps, as `Devices.make_step` describes."""

    def __init__(self, objective: Objective, optimizer: keras.optimizers.Optimizer) -> None:
        self.objective, self.optimizer = objective, optimizer
        self.variables = objective.weights, objective.statistics, optimizer.variables
        self._compiled = jax.jit(self._step, donate_argnums=0)

    def __call__(self, shares: dict[int, Batch], rates: Any, stop: Any) -> tuple[Any, Any]:
        state, results = [[variable.value for variable in group] for group in self.variables], []
        # JAX queues these without waiting. Inside a compiled loop, its convolutions are far slower on a CPU.
        for step, rate in enumerate(rates):
            state, result = self._compiled(state, jax.tree.map(operator.itemgetter(step), shares[0]), rate)
            results.append(result)
        for variable, value in zip(keras.tree.flatten(self.variables), keras.tree.flatten(state), strict=True):
            variable.assign(value)
        return list(zip(*results, strict=True)), stop

    def _step(self, state: list[Any], batch: Batch, rate: Any) -> tuple[list[Any], Any]:
        weights, statistics, slots = state
        pairs = list(zip(self.optimizer.variables, slots, strict=True))
        slots = [rate if variable is self.optimizer.learning_rate else slot for variable, slot in pairs]
        with keras.StatelessScope(pairs):
            scale = jax.numpy.float32(self.optimizer.scale_loss(1.0))
        loss, backward, (logits, statistics) = jax.vjp(
            lambda weights: self.objective(weights, statistics, batch), weights, has_aux=True
        )
        gradients = self.objective.adjust(backward(scale)[0], weights, scale)
        weights, slots = self.optimizer.stateless_apply(slots, gradients, weights)
        return [weights, statistics, slots], (loss, logits, batch.labels)
