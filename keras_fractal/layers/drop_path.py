"""Drop-path: which units of a FractalNet take part in a training step."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_fractal.errors import check_range
from keras_fractal.layers.kernels import Tensor

Rates = float | Sequence[float]
Path = tuple[Tensor, Tensor]
"""A sub-network, as `DropPath` describes it."""


def check_rates(local_drop: Rates, global_drop: float) -> None:
    """Refuses drop-path rates that are not probabilities."""
    for rate in local_drop if isinstance(local_drop, Sequence) else [local_drop]:
        check_range("local_drop", rate, 0.0, 1)
    check_range("global_drop", global_drop, 0.0, 1)


def span(column: int, C: int) -> int:
    """How many rows of a block one unit of `column` covers. The deepest column has one in each."""
    return 2 ** (C - column)


def draw(inputs: np.ndarray, seed: keras.random.SeedGenerator | np.random.Generator) -> list[Tensor]:
    """The uniform numbers that `sample_joins` needs: two for each input, and two for the step."""
    shapes = [(2, *inputs.shape), (2,)]
    if isinstance(seed, np.random.Generator):
        return [seed.random(shape, "float32") for shape in shapes]
    return [keras.random.uniform(shape, seed=seed, dtype="float32") for shape in shapes]


def sample_joins(
    inputs: np.ndarray, local_drop: Rates, global_drop: float, draws: list[Tensor]
) -> tuple[Tensor, Tensor]:
    """Samples the inputs that joins keep.

    Args:
        inputs: Booleans `[..., columns]`, true where a column enters a join.
        local_drop: Probability that a local step drops an input; one number, or one for each column.
        global_drop: Probability that the step keeps the same single column at every join.
        draws: From `draw`.

    Returns:
        Booleans shaped like `inputs`, and whether the step is global.
    """
    columns = inputs.shape[-1]
    luck, lots = ops.unstack(draws[0])
    kind, choice = ops.unstack(draws[1])
    index = ops.arange(columns, dtype="int32")
    kept = ops.logical_and(luck >= np.asarray(local_drop, "float32"), inputs)
    rescued = ops.equal(ops.argmax(ops.where(inputs, lots, -1.0), axis=-1)[..., None], index)
    local = ops.where(ops.any(kept, axis=-1, keepdims=True), kept, rescued)
    column = ops.logical_and(ops.equal(ops.cast(choice * columns, "int32"), index), inputs)
    is_global = kind < global_drop
    return ops.where(is_global, column, local), is_global


@keras.saving.register_keras_serializable("keras_fractal")
class DropPath(keras.layers.Layer):
    """Samples one sub-network of a FractalNet for each training batch.

    The layer's input only ties it to the graph. It returns two boolean tensors:

    - `live`, `[B, rows, C]`: whether the unit of that column which ends on that row is computed. It
      is not when it is dropped, or when everything that it feeds is dead.
    - `tracks`, `[2]`: whether the step updates the statistics of the full network, and those of a
      column alone. When only one kind of step is ever taken, it stands in for the other.
    """

    def __init__(
        self, B: int, C: int, local_drop: Rates = 0.15, global_drop: float = 0.5, seed: int | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs | {"autocast": False})
        check_rates(local_drop, global_drop)
        self.B, self.C, self.local_drop, self.global_drop, self.seed = B, C, local_drop, global_drop, seed
        self.seed_generator = keras.random.SeedGenerator(seed)
        self.chosen: Path | None = None
        rows = np.arange(1, span(1, C) + 1)[:, None]
        spans = np.array([span(column, C) for column in range(1, C + 1)])
        self.units = np.tile(rows % spans == 0, (B, 1, 1))
        # reads[r, c, q]: the unit of column c that ends on row r takes its input from row q.
        self.reads = ((rows - spans)[..., None] == rows.T).astype("float32")

    def call(self, images: Tensor, training: bool = False) -> Path:
        if not (training and self.trainable):
            return self.path()
        return self.chosen or self.sample(draw(self.units, self.seed_generator))

    @contextlib.contextmanager
    def choosing(self, path: Path) -> Iterator[None]:
        """Inside the block, the model trains this sub-network in place of a sampled one."""
        self.chosen = path
        try:
            yield
        finally:
            self.chosen = None

    def path(self, column: int | None = None) -> Path:
        """The full network, or one column alone."""
        live = self.units if column is None else self.units & (np.arange(self.C) == column - 1)
        return ops.convert_to_tensor(live), ops.convert_to_tensor([column is None, column is not None])

    def sample(self, draws: list[Tensor], tied: bool = False) -> Path:
        """The sub-network that the numbers from `draw(self.units, ...)` stand for.

        In a `tied` step it is always a local one, since the columns have passes of their own.
        """
        kept, is_global = sample_joins(self.units, self.local_drop, 0.0 if tied else self.global_drop, draws)
        # A row is needed when kept units lead from it to the last row. Each squaring doubles the
        # length of the paths that `reach` knows.
        reach = ops.einsum("brc,rcq->brq", ops.cast(kept, "float32"), self.reads) + ops.eye(
            len(self.reads), dtype="float32"
        )
        for _ in range(self.C - 1):
            reach = ops.minimum(ops.matmul(reach, reach), 1.0)
        live = ops.logical_and(kept, reach[:, -1, :, None] > 0)
        one_kind = not tied and self.global_drop in (0, 1)
        return live, ops.logical_or(ops.stack([ops.logical_not(is_global), is_global]), one_kind)

    def compute_output_spec(self, *args: Any, **kwargs: Any) -> tuple[keras.KerasTensor, keras.KerasTensor]:
        return keras.KerasTensor(self.units.shape, "bool"), keras.KerasTensor((2,), "bool")

    def get_config(self) -> dict[str, Any]:
        names = ("B", "C", "local_drop", "global_drop", "seed")
        return super().get_config() | {name: getattr(self, name) for name in names}
