"""Train a model, score it and export it. Run the same command again to resume.

Usage: keras-fractal train --data=FOLDER_OR_NAME [--flag=value ...]
"""

import dataclasses

from keras_fractal.cli.report import print_scores
from keras_fractal.config.settings import Settings
from keras_fractal.fields import setting


@dataclasses.dataclass(frozen=True)
class Flags(Settings):
    run_dir: str | None = setting("The run folder. Default: runs/<data>-<model>.")
    export_dir: str | None = setting("Where the SavedModel's versions go. Default: saved_models/<run name>.")
    export: bool | None = setting("Export a SavedModel at the end, as by default; --noexport does not.")


def run(flags: Flags) -> None:
    from keras_fractal.training.train import train

    metrics = train(**flags.given())
    print_scores(metrics)
    print(f"Run folder: {metrics['run_dir']}")
    if "saved_model" in metrics:
        print(f"SavedModel: {metrics['saved_model']}")
