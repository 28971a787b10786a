"""Export a run as the next version of a SavedModel, or of an ONNX or a LiteRT model.

Usage: keras-fractal export --run_dir=RUN [--export_dir=DIR] [--format=onnx] [--precision=int8]
"""

import dataclasses

from keras_fractal.fields import Checked, setting


@dataclasses.dataclass(frozen=True)
class Flags(Checked):
    run_dir: str = setting("The run folder.", required=True)
    export_dir: str | None = setting("Where the versions go. Default: saved_models/<run name>, or <run name>_<format>.")
    format: str = setting("The kind of model.", "saved_model", choices=("saved_model", "onnx", "litert"))
    precision: str = setting(
        "A SavedModel may be bfloat16, and the others int8.", "float32", choices=("float32", "bfloat16", "int8")
    )
    data: str | None = setting("For int8: the run's images, if they have moved.", repeat=True)
    column: int | None = setting(
        "Export this column alone, as a small model, by default to saved_models/<run name>_column<N>."
    )
    tolerance: float = setting("The accuracy that int8 and the anytime signature may lose, as a fraction.", 0.005)
    target_accuracy: float | None = setting("The accuracy of the answers that are not unsure. Default: the run's.")


def run(flags: Flags) -> None:
    from keras_fractal.runs.run import Run

    options = flags.given()
    print(Run(options.pop("run_dir")).export(**options))
