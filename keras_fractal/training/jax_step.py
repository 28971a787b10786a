"""The training step on JAX, for one device."""

import functools
import operator
from typing import Any

import jax
import keras
from jax.flatten_util import ravel_pytree

from keras_fractal.training.objective import Batch, Objective


class JaxStep:
    """Takes steps, as `Devices.make_step` describes."""

    def __init__(self, objective: Objective, optimizer: keras.optimizers.Optimizer) -> None:
        self.objective, self.optimizer = objective, optimizer
        self.variables = objective.weights, objective.statistics, optimizer.variables
        # Inside a compiled loop, a CPU's convolutions are far slower.
        self.loops = jax.default_backend() == "gpu"
        self._one = jax.jit(self._step, donate_argnums=0)
        self._all = jax.jit(functools.partial(jax.lax.scan, self._step), donate_argnums=0)

    def __call__(self, shares: dict[int, Batch], rates: Any, stop: Any) -> tuple[Any, Any]:
        state = [[variable.value for variable in group] for group in self.variables]
        state, results = (self._all if self.loops else self._each)(state, (shares[0], rates))
        for variable, value in zip(keras.tree.flatten(self.variables), keras.tree.flatten(state), strict=True):
            variable.assign(value)
        return results, stop

    def _each(self, state: list[Any], steps: tuple[Batch, Any]) -> tuple[list[Any], Any]:
        results = []
        for step in range(len(steps[1])):  # JAX queues these without waiting.
            state, result = self._one(state, jax.tree.map(operator.itemgetter(step), steps))
            results.append(result)
        return state, list(zip(*results, strict=True))

    def _step(self, state: list[Any], step: tuple[Batch, Any]) -> tuple[list[Any], Any]:
        (weights, statistics, slots), (batch, rate) = state, step
        # Read from one copy, the statistics can be replaced in place. XLA would otherwise copy them one by one.
        flat, unravel = ravel_pytree(statistics)
        statistics = unravel(jax.lax.optimization_barrier(flat))
        pairs = list(zip(self.optimizer.variables, slots, strict=True))
        slots = [rate if variable is self.optimizer.learning_rate else slot for variable, slot in pairs]
        with keras.StatelessScope(pairs):
            scale = jax.numpy.float32(self.optimizer.scale_loss(1.0))
        loss, backward, (logits, statistics) = jax.vjp(
            lambda weights: self.objective(weights, statistics, batch), weights, has_aux=True
        )
        # Unless they are flattened, cuDNN's order of axes spreads to the optimizer, and each kernel is copied back.
        gradients = [jax.lax.optimization_barrier(g.ravel()).reshape(g.shape) for g in backward(scale)[0]]
        gradients = self.objective.adjust(gradients, weights, scale)
        weights, slots = self.optimizer.stateless_apply(slots, gradients, weights)
        return [list(weights), statistics, list(slots)], (loss, logits, batch.labels)
