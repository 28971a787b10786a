"""A FractalNet's blocks, whole and under drop-path."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Patch, Rectangle

from keras_fractal.plots.canvas import canvas

COLOURS = {"convolution": "#e8837d", "pooling": "#f2cf5b", "join": "#62b876", "not computed": "#e3e3e3"}


def plot_fractal(
    samples: Mapping[str, np.ndarray], path: Path, pool_first: bool = True, last_pool: bool = True
) -> None:
    """Draws a panel for each named `live` tensor of `DropPath`. The first must be the full network.

    Args:
        samples: Titles, and booleans `[blocks, rows, columns]`.
        path: The file to write.
        pool_first: Whether columns pool before the last join.
        last_pool: Whether the last block pools.
    """
    units = next(iter(samples.values()))
    blocks, rows, columns = units.shape
    with canvas(path, len(samples) * (0.9 + 0.5 * columns) + 0.6, min(1.2 + 0.42 * blocks * (rows + 1), 60)) as figure:
        panels = figure.subplots(1, len(samples), squeeze=False)[0]
        for axes, (title, live) in zip(panels, samples.items(), strict=True):
            for block in range(blocks):
                _block(axes, block * (rows + 1), units[block], live[block], pool_first, last_pool or block + 1 < blocks)
            axes.set(title=title, xlim=(-0.7, columns - 0.3), ylim=(blocks * (rows + 1) + 0.1, -0.3))
            axes.axis("off")
        for block in range(blocks):
            panels[0].text(
                -0.7, block * (rows + 1) + rows / 2, f"Block {block + 1}", rotation=90, ha="right", va="center"
            )
        handles = [Patch(color=colour, label=name) for name, colour in COLOURS.items()]
        figure.legend(handles=handles, loc="outside lower center", ncols=4)


def _block(axes: Axes, top: float, units: np.ndarray, live: np.ndarray, pool_first: bool, pools: bool) -> None:
    rows, columns = units.shape
    middle = (columns - 1) / 2

    def line(xs: list[float], ys: list[float], on: bool) -> None:
        axes.plot(xs, ys, color="#333" if on else COLOURS["not computed"], linewidth=1.1, zorder=1 + on)

    def box(left: float, right: float, y: float, height: float, kind: str, on: bool) -> None:
        colour = COLOURS[kind if on else "not computed"]
        axes.add_patch(Rectangle((left - 0.33, y - height / 2), right - left + 0.66, height, color=colour, zorder=3))

    for row in range(rows):
        ending = np.flatnonzero(units[row]).tolist()
        last = row + 1 == rows
        y = top + row + (1.4 if last and pools and pool_first else 1)
        for column in ending:
            on, start = live[row, column], top + row + 1 - rows // 2**column
            line([column, column], [start, y], on)
            box(column, column, (start + top + row + 1) / 2, 0.4, "convolution", on)
            if start == top:
                line([middle, column], [top, top], on)
            if last and pools and pool_first:
                box(column, column, y - 0.38, 0.2, "pooling", on)
        if len(ending) > 1:
            box(ending[0], ending[-1], y, 0.16, "join", live[row].any())
    line([middle, middle], [y, top + rows + 1], True)
    if pools and not pool_first:
        box(middle, middle, y + 0.45, 0.2, "pooling", True)
