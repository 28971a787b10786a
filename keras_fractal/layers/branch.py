"""A unit of a FractalNet that runs only when drop-path keeps it."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_fractal.layers.chain import Chain, Layers, run_layers, seed_states
from keras_fractal.layers.kernels import Tensor, either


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
        weights = [weight for layer in self.steps for weight in layer.weights]
        self.tracked = tuple(i for i, weight in enumerate(weights) if not weight.trainable)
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

    def statistics(self) -> list[tuple[keras.Variable, keras.Variable]]:
        """Pairs of a statistic for the full network and its twin for the column alone."""
        weights = [weight for layer in self.steps for weight in layer.weights]
        return [(weights[i], twin) for i, twin in zip(self.tracked, self.alone, strict=True)]

    def call(self, x: Tensor, training: bool = False, live: Tensor = None, tracks: Tensor = None) -> Tensor:
        if not training:
            return super().call(x)
        # State passes through the condition as values: JAX and XLA replicas allow no update inside.
        variables = [variable for layer in self.steps for variable in layer.variables]
        values = {id(variable): variable.value for variable in variables}
        statistics = self.statistics()
        seeds = [seed for layer in self.steps for seed in seed_states(layer)]
        for_full, for_column = tracks[0], tracks[1]
        for full, alone in statistics:
            values[id(full)] = ops.where(for_full, full.value, alone.value)
        state = [full for full, _ in statistics] + seeds
        output = self.compute_output_spec(keras.KerasTensor(x.shape, x.dtype))

        def run() -> list[Tensor]:
            with keras.StatelessScope([(v, values[id(v)]) for v in variables]) as scope:
                y = run_layers(self.steps, x)
            return [ops.cast(y, output.dtype), *(ops.stop_gradient(scope.get_current_value(v)) for v in state)]

        def skip() -> list[Tensor]:
            batch, *size, _ = ops.shape(x)
            size = [(side + 1) // 2 if self.pools else side for side in size]
            return [
                ops.zeros((batch, *size, output.shape[-1]), output.dtype),
                *(ops.stop_gradient(values[id(v)]) for v in state),
            ]

        y, *updated = either(live[self.place], run, skip)
        for (full, alone), value in zip(statistics, updated, strict=False):
            full.assign(ops.where(for_full, value, full.value))
            alone.assign(ops.where(for_column, value, alone.value))
        for seed, value in zip(seeds, updated[len(statistics) :], strict=True):
            seed.assign(value)
        return y

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"place": self.place, "pools": self.pools}
