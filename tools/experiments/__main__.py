"""Runs the papers' experiments, and writes NAME.json and NAME.png for each. Run it again to resume.

Usage: python -m tools.experiments [--only=degradation,...] [--scale=paper] [--data=FOLDER_OR_NAME]
"""

import dataclasses
import json
import sys
from collections.abc import Callable
from pathlib import Path

from matplotlib.figure import Figure

from keras_fractal.cli import flags
from keras_fractal.errors import UsageError, check_choice
from keras_fractal.fields import Checked, setting
from keras_fractal.files import write_json
from keras_fractal.plots.canvas import canvas
from tools.experiments import fractals, resnets
from tools.experiments.drawing import Data
from tools.experiments.lab import SCALES, Lab

EXPERIMENTS: dict[str, tuple[Callable[[Lab], Data], Callable[[Figure, Data], None]]] = {
    "degradation": (resnets.degradation, resnets.draw_degradation),
    "depth": (fractals.depth, fractals.draw_depth),
    "columns": (fractals.columns, fractals.draw_columns),
    "regularisation": (fractals.regularisation, fractals.draw_regularisation),
    "identity": (resnets.identity, resnets.draw_identity),
    "responses": (resnets.responses, resnets.draw_responses),
}


@dataclasses.dataclass(frozen=True)
class Flags(Checked):
    only: str = setting("Experiments, with commas between.", ",".join(EXPERIMENTS))
    scale: str = setting("Sized for two cores, or as published.", "small", choices=tuple(SCALES))
    data: str | None = setting("Default: cifar10, and cifar100 for the depth study at the paper's scale.")
    output: str | None = setting("Where the runs, the data and the figures go. Default: runs/experiments-<scale>.")
    redraw: bool = setting("Only draw the figures again, from the JSON files in --output.", False)


def perform(name: str, lab: Lab, redraw: bool = False) -> Path:
    """Returns the path of the figure."""
    (measure, draw), path = EXPERIMENTS[name], lab.folder / f"{name}.json"
    if not redraw:
        write_json(path, measure(lab))
    with canvas(path.with_suffix(".png"), 11, 4) as figure:
        draw(figure, json.loads(path.read_bytes()))
    return path.with_suffix(".png")


def main() -> None:
    if "--help" in sys.argv:
        return print(__doc__, flags.describe(Flags), sep="\n")
    given = flags.parse(Flags, sys.argv[1:])
    for name in given.only.split(","):
        check_choice("only", name, EXPERIMENTS)
    folder = Path(given.output or f"runs/experiments-{given.scale}").expanduser()
    lab = Lab(folder, SCALES[given.scale], {"data": given.data} if given.data else {})
    for name in given.only.split(","):
        print(perform(name, lab, given.redraw), flush=True)


if __name__ == "__main__":
    try:
        main()
    except (UsageError, OSError) as error:
        print(error, file=sys.stderr)
        sys.exit(2)
