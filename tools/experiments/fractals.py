"""The experiments of the FractalNet paper."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

import keras_fractal as kf
from tools.experiments.drawing import Data, draw_curves, label
from tools.experiments.lab import Lab, curve, error, summarise

# Test errors of the depth study, on CIFAR-100 with reflection, from 5 layers up.
PAPER = {
    "FractalNet": (37.32, 30.71, 27.69, 27.38, 26.46, 27.38),
    "plain network": (36.62, 32.47, 31.31, 38.84),
    "extracted column": (37.23, 32.85, 31.31, 31.75),
}
NO_DROP_PATH = {"local_drop": 0.0, "global_drop": 0.0}
REGULARISERS: dict[str, dict[str, Any]] = {
    "none": NO_DROP_PATH | {"dropout": 0.0},
    "dropout": NO_DROP_PATH,
    "drop-path": {"dropout": 0.0},
    "both": {},
}


def _fractal(lab: Lab, C: int, plain: bool = False) -> kf.Run:
    # A network that always drops all but its deepest column trains that column as a plain network.
    alone = {"local_drop": (1.0,) * (C - 1) + (0.0,), "global_drop": 0.0} if plain and C > 1 else {}
    settings = {"model": f"fractalnet{5 << C - 1}_narrow", "batch_size": 50, "augment": "reflect", "dropout": 0.0}
    return lab.train("fractal", f"plain{C}" if alone else f"C{C}", **settings, **alone)


def depth(lab: Lab) -> Data:
    """FractalNets as C grows, and one network's columns against plain networks."""
    studied = range(1, lab.scale.studied + 1)
    return {
        "FractalNet": [error(_fractal(lab, C).metrics["accuracy"]) for C in range(1, lab.scale.columns + 1)],
        "plain network": [error(_fractal(lab, C, plain=True).metrics["columns"][str(C)]) for C in studied],
        "extracted column": [error(value) for value in _fractal(lab, studied[-1]).metrics["columns"].values()],
    }


def draw_depth(figure: Figure, data: Data) -> None:
    for axes, title, errors in zip(figure.subplots(1, 2), ("Here", "The paper, CIFAR-100"), (data, PAPER), strict=True):
        depths = [5 << column for column in range(len(errors["FractalNet"]))]
        for name, values in errors.items():
            axes.semilogx(depths[: len(values)], values, "o-", label=name)
        axes.set_xticks(depths, depths)
        axes.minorticks_off()
        label(axes, title, "Layers", "Test error (%)")


def columns(lab: Lab) -> Data:
    """Each column's validation error while a FractalNet trains, and that of the plain network of its depth."""
    studied = range(1, lab.scale.studied + 1)
    run = _fractal(lab, studied[-1])
    return {
        "full": curve(run, "val_accuracy"),
        "columns": [curve(run, f"val_accuracy_column_{C}") for C in studied],
        "plain": [curve(_fractal(lab, C, plain=True), f"val_accuracy_column_{C}") for C in studied],
    }


def draw_columns(figure: Figure, data: Data) -> None:
    inside, alone = figure.subplots(1, 2, sharey=True)
    epochs = np.arange(len(data["full"])) + 1
    for axes, curves in ((inside, data["columns"]), (alone, data["plain"])):
        for column, errors in enumerate(curves):
            axes.plot(epochs, errors, label=f"{5 << column} layers")
    inside.plot(epochs, data["full"], "k", label="full network")
    label(inside, "Columns of one FractalNet", "Epoch", "Validation error (%)")
    label(alone, "Plain networks, each trained alone", "Epoch", "")


def regularisation(lab: Lab) -> Data:
    """Dropout and drop-path, without augmentation."""
    runs = {name: lab.train("regularisation", name, augment="none", **rates) for name, rates in REGULARISERS.items()}
    return {name: summarise(run) for name, run in runs.items()}


def draw_regularisation(figure: Figure, data: Data) -> None:
    curves, final = figure.subplots(1, 2)
    draw_curves(curves, data, "Without augmentation")
    errors = {
        "full network": [run["test"] for run in data.values()],
        "deepest column": [list(run["columns"].values())[-1] for run in data.values()],
    }
    for i, (name, values) in enumerate(errors.items()):
        bars = final.bar(np.arange(len(data)) + 0.4 * i - 0.2, values, 0.4, color=("0.3", "0.7")[i], label=name)
        final.bar_label(bars, fmt="%.1f")
    final.set_xticks(range(len(data)), list(data))
    label(final, "At the end", "", "Test error (%)", headroom=0.2)
