"""What the experiments' figures share."""

from typing import Any

from matplotlib.axes import Axes

Data = dict[str, Any]
"""What an experiment measures, as its JSON file holds it."""


def label(axes: Axes, title: str, x: str, y: str) -> None:
    axes.set(title=title, xlabel=x, ylabel=y)
    axes.legend(fontsize="small")


def draw_curves(axes: Axes, runs: Data, title: str) -> None:
    """The training and validation error of runs from `summarise`."""
    for i, (name, run) in enumerate(runs.items()):
        epochs = range(1, len(run["train_curve"]) + 1)
        axes.plot(epochs, run["validation_curve"], color=f"C{i}", label=name)
        axes.plot(epochs, run["train_curve"], "--", color=f"C{i}", linewidth=1)
    label(axes, title, "Epoch", "Validation error (%); dashed: training")
