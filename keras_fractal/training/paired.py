"""The tied step for a GPU under JAX, where each unit takes its two batches at once.

A unit works on one batch for the local sample and on one for its column. Together they need half the kernels.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import keras

from keras_fractal.layers import Branch, DropPath, FractalJoin
from keras_fractal.layers.chain import Layers, run_layers
from keras_fractal.layers.kernels import Tensor
from keras_fractal.layers.weights import seed_states, statistics
from keras_fractal.models.graph import calls_of
from keras_fractal.training.objective import Batch, Objective, Values

LOCAL = 0
Lanes = dict[int, Tensor]
"""What a tensor of the network holds in the `LOCAL` sample, and in each column that passes through it."""


class PairedObjective(Objective):
    """`Objective` for a FractalNet from `build` whose paths are tied."""

    def passes(self, state: Values, batch: Batch) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        path = self.path(batch)
        assert path
        found = {id(self.network.inputs[0]): dict.fromkeys([LOCAL, *self.tied], batch.images.astype("float32"))}
        for call in calls_of(self.network):
            layer, inputs = call.operation, [found[id(tensor)] for tensor in call.inputs if id(tensor) in found]
            if isinstance(layer, Branch):
                found[id(call.outputs[0])] = _branch(layer, inputs[0], path[0][layer.place], state)
            elif isinstance(layer, FractalJoin):
                local = layer([lanes[LOCAL] for lanes in inputs], live=path[0], training=True)
                found[id(call.outputs[0])] = {n: x for lanes in inputs for n, x in lanes.items()} | {LOCAL: local}
            elif not isinstance(layer, DropPath):
                found[id(call.outputs[0])] = _shared(layer, inputs[0], state)
        outputs = found[id(self.network.outputs[0])]
        return outputs[LOCAL], [outputs[column] for column in self.tied], []


def _run(layers: Layers, state: Values, x: Tensor, changes: Values) -> tuple[Tensor, Values]:
    """The layers' output, and what becomes of their statistics and random generators."""
    values = state | changes
    with keras.StatelessScope([(v, values[id(v)]) for layer in layers for v in layer.variables]) as scope:
        y = run_layers(layers, x, training=True)
    return y, {id(v): scope.get_current_value(v) for layer in layers for v in statistics(layer) + seed_states(layer)}


def _shared(layer: Any, lanes: Lanes, state: Values) -> Lanes:
    """A layer outside the units. Only the local sample moves its statistics."""
    outputs = {}
    for lane in sorted(lanes):
        outputs[lane], new = _run([layer], state, lanes[lane], {})
        state |= new if lane == LOCAL else {id(seed): new[id(seed)] for seed in seed_states(layer)}
    return outputs


def _branch(branch: Branch, lanes: Lanes, is_live: Tensor, state: Values) -> Lanes:
    twins = {id(full): id(alone) for full, alone in branch.statistics()}
    own = {full: jnp.stack([state[full], state[alone]]) for full, alone in twins.items()}
    for seed in (id(seed) for layer in branch.steps for seed in seed_states(layer)):
        own[seed] = jnp.stack([state[seed], state[seed].at[1].add(is_live)])  # The column draws after the sample.
    both = jnp.stack([lanes[LOCAL], lanes[branch.column]])
    y, new = jax.vmap(functools.partial(_run, branch.steps, state))(both, own)
    for full, alone in twins.items():
        state[full], state[alone] = jnp.where(is_live, new[full][0], state[full]), new[full][1]
    return {LOCAL: jnp.where(is_live, y[0], 0), branch.column: y[1]}
