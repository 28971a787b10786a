"""The join of a FractalNet."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_fractal.errors import UsageError
from keras_fractal.layers.drop_path import Rates, check_rates, draw, sample_joins
from keras_fractal.layers.kernels import Tensor


@keras.saving.register_keras_serializable("keras_fractal")
class FractalJoin(keras.layers.Layer):
    """The mean of its live inputs. Outside training every input is live.

    Alone, the join samples its live inputs once for each batch. In a network from `build`, one
    `DropPath` layer samples for all joins, so that dead branches need not be computed.

    Args:
        local_drop: Probability of dropping an input; one number, or one for each input. If all
            drop, one comes back.
        global_drop: Share of the steps that keep exactly one input, chosen uniformly. Joins with the
            same `seed` and number of inputs choose alike.
        seed: Seed of the sampling.
        place: In a network from `build`, the join's block and row, counted from 0.

    Example:
        >>> x = keras.Input((8, 8, 4))
        >>> y = FractalJoin(local_drop=0.15)([keras.layers.Conv2D(4, 1)(x), x])
    """

    def __init__(
        self,
        local_drop: Rates = 0.15,
        global_drop: float = 0.0,
        seed: int | None = None,
        place: Sequence[int] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_rates(local_drop, global_drop)
        self.local_drop, self.global_drop, self.seed = local_drop, global_drop, seed
        self.place = None if place is None else tuple(place)
        if place is None:
            self.seed_generator = keras.random.SeedGenerator(seed)

    def build(self, input_shape: Sequence[Sequence[int | None]]) -> None:
        if not all(isinstance(s, Sequence) for s in input_shape) or len({tuple(s[1:]) for s in input_shape}) != 1:
            raise UsageError(f"A join takes a list of tensors of one shape. Received shapes: {input_shape}.")
        if isinstance(self.local_drop, Sequence) and len(self.local_drop) != len(input_shape):
            raise UsageError(
                f"`local_drop` must have a rate for each of the {len(input_shape)} inputs. Received: {self.local_drop}."
            )

    def call(self, inputs: Sequence[Tensor], live: Tensor | None = None, training: bool = False) -> Tensor:
        count = len(inputs)
        if training and (self.trainable or self.place is not None):
            if self.place is None:
                every = np.ones(len(inputs), bool)
                kept, _ = sample_joins(every, self.local_drop, self.global_drop, draw(every, self.seed_generator))
                inputs = [ops.where(kept[i], x, ops.zeros_like(x)) for i, x in enumerate(inputs)]
            else:
                assert live is not None
                kept = live[self.place]  # A dead `Branch` has already returned zeros.
            count = ops.maximum(ops.sum(ops.cast(kept, "float32")), 1.0)
        return sum(inputs[1:], inputs[0]) * ops.cast(1 / count, inputs[0].dtype)

    def compute_output_shape(self, input_shape: Sequence[Any]) -> Any:
        return input_shape[0]

    def get_config(self) -> dict[str, Any]:
        names = ("local_drop", "global_drop", "seed", "place")
        return super().get_config() | {name: getattr(self, name) for name in names}
