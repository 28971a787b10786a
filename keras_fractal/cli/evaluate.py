"""Score a run's full network, each column and the anytime cascade.

Usage: keras-fractal evaluate --run_dir=RUN [--data=FOLDER_OR_NAME]
"""

import dataclasses
import json
import logging
import os
from pathlib import Path

from keras_fractal.cli.report import print_scores
from keras_fractal.errors import UsageError
from keras_fractal.fields import Checked, setting


@dataclasses.dataclass(frozen=True)
class Flags(Checked):
    run_dir: str = setting("The run folder.", required=True)
    data: str | None = setting("Other images than the run's own. Classes are matched by name.", repeat=True)
    split: str | None = setting("Default: the first that exists.", choices=("test", "validation", "all", "train"))
    tolerance: float = setting("The accuracy that the anytime cascade may lose, as a fraction.", 0.005)
    plot: str | None = setting("Where to draw accuracy against cost. Default: anytime.png in the run folder.")
    report: str | None = setting("Where to write the page with the mistakes. Default: in the run folder.")
    json: bool = setting("Print JSON.", False)


def run(flags: Flags) -> None:
    from keras_fractal.data.opening import data_name
    from keras_fractal.plots.tradeoff import plot_anytime
    from keras_fractal.runs.run import Run

    finished = Run(flags.run_dir)
    if flags.plot and not ("C" in finished.plan.network and finished.validation[0]):
        raise UsageError("--plot draws the cascade, which needs a FractalNet that had validation images. Leave it out.")
    # A report on other images does not replace the run's own.
    about = [name for name in (flags.data and data_name(flags.data), flags.split) if name]
    writable = os.access(finished.folder.path, os.W_OK)
    page = finished.folder.report.with_stem("-".join(["report", *about])) if writable else None
    if page and not finished.folder.report.exists():
        page = finished.folder.report
    report = finished.evaluate(flags.data, flags.split, flags.tolerance, flags.report or page)
    if flags.json:
        print(json.dumps(report))
    else:
        print_scores(report)
    if "anytime" in report and (flags.plot or writable):
        path = Path(flags.plot).expanduser() if flags.plot else finished.folder.path / "anytime.png"
        plot_anytime(report, path)
        logging.getLogger(__name__).info("Accuracy against cost: %s", path)
