"""Learning curves."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.ticker import MaxNLocator, PercentFormatter

from keras_fractal.plots.canvas import canvas


def plot_curves(histories: Mapping[str, Sequence[Mapping[str, float]]], path: Path) -> None:
    """Draws the loss and the error of named runs, and a panel for each FractalNet's columns."""
    fractals = [name for name, rows in histories.items() if "val_accuracy_column_2" in rows[0]]
    with canvas(path, 4.6 * (2 + len(fractals)), 4) as figure:
        loss, error, *panels = figure.subplots(1, 2 + len(fractals))
        for i, (name, rows) in enumerate(histories.items()):
            epochs = [row["epoch"] for row in rows]
            marker = "o" if len(rows) < 3 else None
            for prefix, split, line in (("", "training", "--"), ("val_", "validation", "-")):
                if f"{prefix}loss" in rows[0]:
                    label = f" {name}, {split}" if len(histories) > 1 else split
                    style = {"color": f"C{i}", "linestyle": line, "label": label, "marker": marker}
                    loss.plot(epochs, [row[f"{prefix}loss"] for row in rows], **style)
                    error.plot(epochs, [1 - row[f"{prefix}accuracy"] for row in rows], **style)
            if name in fractals:
                panel = panels[fractals.index(name)]
                for key in [key for key in rows[0] if "_column_" in key]:
                    panel.plot(
                        epochs, [1 - row[key] for row in rows], marker=marker, label=f"column {key.split('_')[-1]}"
                    )
                panel.plot(epochs, [1 - row["val_accuracy"] for row in rows], "k", marker=marker, label="full network")
                panel.set_title(f"Validation error by column\n{name}")
        loss.set_title("Loss")
        error.set_title("Error")
        for axes in (error, *panels):
            axes.yaxis.set_major_formatter(PercentFormatter(1))
            axes.set_ylim(bottom=0)
        for axes in figure.axes:
            axes.set_xlabel("Epoch")
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
            axes.legend()
