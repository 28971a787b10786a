"""Accuracy against cost, for the networks of one model and for the trials of a search."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, PercentFormatter

from keras_fractal.plots.canvas import canvas


def plot_anytime(report: Mapping[str, Any], path: Path) -> None:
    """Draws what `Run.evaluate` returns."""
    with canvas(path, 7, 4.4) as figure:
        axes = figure.subplots()
        anytime = report["anytime"]
        axes.plot(*_points(anytime["curve"]), ".-", label="cascades, fitted on validation images")
        axes.plot(
            *_points([anytime]), "*", markersize=15, label=f"anytime, within {100 * anytime['tolerance']:g} points"
        )
        alone = {f"column {k}": (report["column_multiply_adds"][k], value) for k, value in report["columns"].items()}
        alone["full"] = report["multiply_adds"], report["accuracy"]
        axes.plot(*zip(*alone.values(), strict=True), "ks", label="one network")
        for name, point in alone.items():
            axes.annotate(name, point, (5, -13), textcoords="offset points")
        _label(axes, "Mean multiply-adds for an image", f"Accuracy on {report['examples']:,} {report['split']} images")


def plot_trials(trials: Sequence[Mapping[str, Any]], path: Path) -> None:
    """Draws the scored rows of a search's table."""
    with canvas(path, 7, 4.4) as figure:
        axes = figure.subplots()
        longest = max(trial["epochs"] for trial in trials)
        if short := [trial for trial in trials if trial["epochs"] < longest]:
            axes.plot(*_points(short), "o", color="C0", fillstyle="none", label="shorter trials")
        axes.plot(
            *_points([t for t in trials if t["epochs"] == longest]),
            "o",
            color="C0",
            label=f"trials of {longest} epochs",
        )
        frontier = sorted((trial for trial in trials if trial["frontier"]), key=lambda trial: trial["multiply_adds"])
        axes.step(*_points(frontier), "o-", color="C1", where="post", label="frontier")
        for trial in trials:
            if trial["frontier"] or trial["defaults"]:
                name = "defaults" if trial["defaults"] else trial["trial"]
                axes.annotate(
                    name,
                    (trial["multiply_adds"], trial["accuracy"]),
                    (5, -14) if trial["defaults"] else (5, 5),
                    textcoords="offset points",
                )
        _label(axes, "Multiply-adds for an image", "Validation accuracy")


def _points(rows: Sequence[Mapping[str, Any]]) -> tuple[list[float], list[float]]:
    return [row["multiply_adds"] for row in rows], [row["accuracy"] for row in rows]


def _label(axes: Axes, x: str, y: str) -> None:
    axes.margins(0.12)
    axes.set(xlabel=x, ylabel=y, xlim=(0, None))
    axes.xaxis.set_major_formatter(EngFormatter())
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(loc="lower right")
