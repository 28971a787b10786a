"""A unit of a FractalNet that runs only when drop-path keeps it."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_fractal.layers.chain import Chain, Layers, Run, running
from keras_fractal.layers.kernels import Tensor, either, hide_batch_size
from keras_fractal.layers.weights import seed_states, statistics


@keras.saving.register_keras_serializable("keras_fractal")
class Branch(Chain):
    """Runs its layers when the sampled sub-network needs them, and otherwise returns zeros.

    A unit sees other inputs in its column alone than in the full network, so the branch keeps a
    second copy of its layers' statistics (their non-trainable weights) for that case.

    Args:
        steps: The layers. They keep the size of the map, or halve it if `pools`.
        place: The block, the row on which the unit ends, and its column, counted from 0.
        pools: Whether the layers halve the map, rounding up.
    """

    def __init__(self, steps: Layers, place: Sequence[int], pools: bool = False, **kwargs: Any) -> None:
        # In float32 the branch casts nothing: its layers do, and only when they run.
        kwargs |= {"dtype": "float32", "autocast": False}
        super().__init__(steps, **kwargs)
        self.place, self.pools = tuple(place), pools

    @property
    def column(self) -> int:
        """The unit's column; 1 is the shallowest."""
        return self.place[2] + 1

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        super().build(input_shape)
        self.channels = self.compute_output_spec(keras.KerasTensor(input_shape)).shape[-1]
        weights = [weight for layer in self.steps for weight in layer.weights]
        fixed = {id(weight) for layer in self.steps for weight in statistics(layer)}
        self.tracked = tuple(i for i, weight in enumerate(weights) if id(weight) in fixed)
        self.alone = [
            self.add_weight(
                shape=weights[i].shape,
                dtype=weights[i].dtype,
                initializer=lambda shape, dtype, i=i: ops.copy(weights[i]),
                trainable=False,
                name=f"column_{weights[i].name}_{i}",
                aggregation="mean",
            )
            for i in self.tracked
        ]

    def load_own_variables(self, store: Any) -> None:
        # For a unit that was frozen before it was built, format 1 kept a twin of each frozen weight too.
        weights = [weight for layer in self.steps for weight in layer.weights]
        frozen = [i for i, weight in enumerate(weights) if not weight.trainable]
        if len(self.alone) < len(store.keys()) == len(frozen):
            store = {str(place): store[str(frozen.index(i))] for place, i in enumerate(self.tracked)}
        super().load_own_variables(store)

    def statistics(self) -> list[tuple[keras.Variable, keras.Variable]]:
        """Pairs of a statistic for the full network and its twin for the column alone."""
        weights = [weight for layer in self.steps for weight in layer.weights]
        return [(weights[i], twin) for i, twin in zip(self.tracked, self.alone, strict=True)]

    def call(self, x: Tensor, training: bool = False, live: Tensor = None, tracks: Tensor = None) -> Tensor:
        if not training:
            return super().call(x)
        with running(self, training) as run_steps:
            return self._train(x, run_steps, live, tracks)

    def _train(self, x: Tensor, run_steps: Run, live: Tensor, tracks: Tensor) -> Tensor:
        # State and losses pass through the condition as values: JAX and XLA replicas allow no update inside.
        variables = [variable for layer in self.steps for variable in layer.variables]
        values = {id(variable): variable.value for variable in variables}
        twins, has_losses = self.statistics(), []
        seeds = [seed for layer in self.steps for seed in seed_states(layer)]
        for_full, for_column = tracks[0], tracks[1]
        for full, alone in twins:
            values[id(full)] = ops.where(for_full, full.value, alone.value)
        state = [full for full, _ in twins] + seeds
        dtype, is_live = self.steps[-1].compute_dtype, live[self.place]
        x = hide_batch_size(x, is_live)

        def run() -> list[Tensor]:
            with keras.StatelessScope([(v, values[id(v)]) for v in variables], collect_losses=True) as scope:
                y = run_steps(self.steps, x)
            has_losses.append(bool(scope.losses))
            return [
                ops.cast(y, dtype),
                sum((ops.sum(ops.cast(loss, "float32")) for loss in scope.losses), ops.zeros((), "float32")),
                *(ops.stop_gradient(scope.get_current_value(v)) for v in state),
            ]

        def skip() -> list[Tensor]:
            batch, *size, _ = ops.shape(x)
            size = [(side + 1) // 2 if self.pools else side for side in size]
            return [
                ops.zeros((batch, *size, self.channels), dtype),
                ops.zeros((), "float32"),
                *(ops.stop_gradient(values[id(v)]) for v in state),
            ]

        y, loss, *updated = either(is_live, run, skip)
        if any(has_losses):
            self.add_loss(loss)
        for (full, alone), value in zip(twins, updated, strict=False):
            full.assign(ops.where(for_full, value, full.value))
            alone.assign(ops.where(for_column, value, alone.value))
        for seed, value in zip(seeds, updated[len(twins) :], strict=True):
            seed.assign(value)
        return y

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"place": self.place, "pools": self.pools}
