"""FractalNet (Larsson, Maire and Shakhnarovich, arXiv 1605.07648)."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np

from keras_fractal.errors import UsageError, check_choice, check_range
from keras_fractal.layers import (
    BatchNorm,
    Branch,
    Caffe,
    Chain,
    Dirac,
    DropPath,
    FractalJoin,
    Glorot,
    Halve,
    ResidualUnit,
)
from keras_fractal.layers.chain import convolution
from keras_fractal.layers.drop_path import Rates, check_rates, span
from keras_fractal.models.parts import STEMS, Ends, add_stem, seeds, spread

MAX_COLUMNS = 7
MAX_BLOCKS = 10
MAX_DROPOUT = 0.99
INITIALIZERS = {"glorot": Glorot, "caffe": Caffe, "dirac": Dirac}


@dataclasses.dataclass(frozen=True)
class Fractal:
    """A FractalNet. The defaults are the paper's 20-layer network.

    Attributes:
        B: Number of blocks. Each halves the map, rounding up.
        C: Number of columns. A block has 2^C - 1 units and depth 2^(C-1).
        widths: Channels for each block; by default 64, 128, 256, 512, 512. An entry may list a
            width for each column, shallowest first: narrower inputs of a join are then projected.
        local_drop: Probability that a join drops an input in a local step, or one for each column.
        global_drop: Share of the steps that train a single column.
        dropout: One rate, or one for each block; by default 0, 0.1, 0.2, 0.3, 0.4.
        dropout_at: "unit" drops between each convolution and its batch norm; "block" drops once,
            after the block.
        pool: Max-pool each column "before_join", or pool once "after_join".
        last_pool: Whether the last block pools too.
        stem: Layers before the first block: none, "conv" (a unit), "pool" (a unit that halves the
            map) or "imagenet" (ResNet's first layer). It is as wide as the first block, or
            half as wide for "imagenet".
        initializer: "glorot" as in the paper; "caffe" as in its authors' files; or "dirac", with which each unit
            starts near the identity.
        affine: Whether a unit's batch norm scales and shifts. If not, as in the authors' files, its
            convolution has a bias.
        unit: "residual" for a `ResidualUnit`, or a function from a width to a new layer that keeps the
            map's size, to use in place of convolution, batch norm and ReLU. Dropout then follows that layer.
        seed: Seed of the initial weights, drop-path and dropout.
    """

    B: int = 5
    C: int = 3
    widths: Sequence[int | Sequence[int]] | None = None
    local_drop: Rates = 0.15
    global_drop: float = 0.5
    dropout: Rates | None = None
    dropout_at: str = "unit"
    pool: str = "before_join"
    last_pool: bool = True
    stem: str | None = None
    initializer: str = "glorot"
    affine: bool = True
    unit: Callable[[int], keras.layers.Layer] | str | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        check_range("B", self.B, 1)
        check_range("C", self.C, 1, MAX_COLUMNS, why=", since a block has 2^C - 1 units")
        check_rates(self.local_drop, self.global_drop)
        spread("local_drop", self.local_drop, self.C, "column")
        check_choice("dropout_at", self.dropout_at, ("unit", "block"))
        check_choice("pool", self.pool, ("before_join", "after_join"))
        check_choice("stem", self.stem, STEMS)
        check_choice("initializer", self.initializer, INITIALIZERS)
        if not callable(self.unit):
            check_choice("unit", self.unit, (None, "residual"))

    @property
    def imagenet(self) -> bool:
        """Whether the network is laid out for ImageNet's photographs."""
        return self.stem == "imagenet"

    def complete(self) -> "Fractal":
        """The same network, with its default widths and dropout written out."""
        widths = tuple(min(64 << block, 512) for block in range(self.B)) if self.widths is None else self.widths
        dropout = tuple(min(block, 4) / 10 for block in range(self.B)) if self.dropout is None else self.dropout
        return dataclasses.replace(self, widths=widths, dropout=dropout)

    def check(self, size: Sequence[int | None]) -> None:
        """Refuses blocks that do not fit images of `size`, and widths or rates that do not fit the blocks."""
        self._check_blocks(size)
        self.block_widths()
        self.block_dropout()

    def sample_paths(self, seed: int) -> dict[str, np.ndarray]:
        """The live units of the full network, of two local steps and of two global ones."""
        local, single = (DropPath(self.B, self.C, self.local_drop, share, seed) for share in (0.0, 1.0))
        steps = {"Local step": local, "Global step": single}
        paths = {
            f"{name} {i}": np.asarray(layer(np.zeros(1), training=True)[0])
            for name, layer in steps.items()
            for i in (1, 2)
        }
        return {"Full network": local.units} | paths

    def assemble(self, ends: Ends) -> keras.Model:
        """Builds the network."""
        images, x = ends.start(self.imagenet)
        self.check(images.shape[1:3])
        widths, dropout = self.block_widths(), self.block_dropout()
        seed = seeds(self.seed)
        stem_width = math.ceil(max(widths[0]) / (2 if self.imagenet else 1))
        x = add_stem(x, self.stem, stem_width, self._at_random(next(seed)))
        path = None
        if self.C > 1:
            path = DropPath(self.B, self.C, self.local_drop, self.global_drop, next(seed), name="drop_path")(images)
        for block in range(self.B):
            x = self._block(x, block, widths[block], dropout[block], path, seed)
        return ends.finish(images, x, self.imagenet, self._at_random(next(seed)))

    def _at_random(self, seed: int | None) -> Glorot:
        """The start of the layers outside the units, which pass no input through."""
        return (Caffe if self.initializer == "caffe" else Glorot)(seed)

    def _block(self, x: Any, block: int, widths: list[int], dropout: float, path: Any, seed: Iterator[Any]) -> Any:
        C, rows = self.C, span(1, self.C)
        pools = self.last_pool or block + 1 < self.B

        def fractal(x: Any, column: int, row: int) -> list[Any]:
            """The ends of the fractal of columns `column` to C that finishes on `row`, not yet joined."""
            ends = [branch(x, column, row)]
            if column < C:
                middle = row - span(column + 1, C)
                ends += fractal(join(fractal(x, column + 1, middle), middle), column + 1, row)
            return ends

        def join(ends: list[Any], row: int) -> Any:
            if len(ends) == 1:
                return ends[0]
            return FractalJoin(place=(block, row - 1), name=f"block{block + 1}_join{row}")(ends, live=path[0])

        def branch(x: Any, column: int, row: int) -> Any:
            width = widths[column - 1]
            joined = max(widths[c - 1] for c in range(1, C + 1) if row % span(c, C) == 0)
            halves = pools and row == rows and self.pool == "before_join"
            steps = self._unit(width, dropout if self.dropout_at == "unit" else 0, halves, seed)
            if width != joined:
                steps += convolution(joined, 1, self._at_random(next(seed)))
            name = f"block{block + 1}_column{column}_row{row}"
            if path is None:
                return Chain(steps, name=name)(x)
            return Branch(steps, (block, row - 1, column - 1), halves, name=name)(x, live=path[0], tracks=path[1])

        x = join(fractal(x, 1, rows), rows)
        if pools and self.pool == "after_join":
            x = keras.layers.MaxPooling2D(padding="same", name=f"block{block + 1}_pool")(x)
        if dropout and self.dropout_at == "block":
            # In a chain, it stops when it is frozen.
            x = Chain([keras.layers.Dropout(dropout, seed=next(seed))], name=f"block{block + 1}_dropout")(x)
        return keras.layers.Identity(name=f"stage{block + 1}")(x)

    def _unit(self, width: int, dropout: float, halves: bool, seed: Iterator[Any]) -> list[keras.layers.Layer]:
        pool = [Halve()] if halves else []
        if self.unit:
            own = self.unit(width) if callable(self.unit) else ResidualUnit(width, seed=next(seed))
            return [own, *([keras.layers.Dropout(dropout, seed=next(seed))] if dropout else []), *pool]
        conv = convolution(width, 3, INITIALIZERS[self.initializer](next(seed)), bias=not self.affine)
        # ReLU commutes with max-pooling, and has a quarter of the work after it.
        return [*conv, BatchNorm(dropout, seed=next(seed), learns=self.affine), *pool, keras.layers.ReLU()]

    def _check_blocks(self, size: Sequence[int | None]) -> None:
        most, why = MAX_BLOCKS, ""
        if size[0] and size[1]:
            side = math.ceil(min(size[0], size[1]) / STEMS[self.stem])
            most = (side - 1).bit_length() + (not self.last_pool)
            why = f" for {size[0]}x{size[1]} images, since each block halves the map"
        if not most:
            raise UsageError(f"`input_shape` leaves no map for a block to halve. Received: {size[0]}x{size[1]}.")
        check_range("B", self.B, 1, most, why)

    def block_widths(self) -> list[list[int]]:
        """The width of each column in each block."""
        by_block = spread("widths", self.complete().widths, self.B, "block")
        widths = [spread("widths", entry, self.C, "column") for entry in by_block]
        for width in keras.tree.flatten(widths):
            check_range("widths", width, 1)
        return widths

    def block_dropout(self) -> list[float]:
        """The dropout rate of each block."""
        rates = spread("dropout", self.complete().dropout, self.B, "block")
        for rate in rates:
            check_range("dropout", rate, 0.0, MAX_DROPOUT)
        return rates
