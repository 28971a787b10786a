"""Classify image files, or every image in a folder.

Usage: keras-fractal predict (--run_dir=RUN | --saved_model=DIR | --weights=imagenet) FILE_OR_FOLDER ...
"""

import dataclasses
import json
import sys
from pathlib import Path
from typing import Any

from keras_fractal.errors import UsageError
from keras_fractal.fields import Checked, setting
from keras_fractal.files import write_csv

COLUMNS = ("path", "label", "probability", "unsure", "class_id")


@dataclasses.dataclass(frozen=True)
class Flags(Checked):
    run_dir: str | None = setting("Use a run's model.")
    saved_model: str | None = setting("Use an export of any format: a version folder, or the newest under a folder.")
    weights: str | None = setting("Use ImageNet's classifier: `imagenet`, or a timm .safetensors file.")
    model: str | None = setting("The network of --weights. Default: resnet18.")
    signature: str = setting(
        "Which network answers, such as column_1; with --saved_model also anytime.", "serving_default"
    )
    top_k: int = setting("Classes to show for each image.", 1, range=(1,))
    json: bool = setting("Print JSON Lines.", False)
    output: str | None = setting("Also write the answers to this CSV.")
    sort_into: str | None = setting("Also copy each file into this folder, under its class or under `unsure`.")
    inputs: tuple[str, ...] = ()


def is_light(flags: Flags) -> bool:
    """Whether the command needs no TensorFlow."""
    from keras_fractal.runtime.manifest import needs_tensorflow

    return bool(flags.saved_model) and not needs_tensorflow(str(flags.saved_model))


def run(flags: Flags) -> int:
    if sum(map(bool, (flags.run_dir, flags.saved_model, flags.weights))) != 1 or not flags.inputs:
        raise UsageError("Pass one of --run_dir, --saved_model and --weights, and then image files or folders.")
    if flags.model and not flags.weights:
        raise UsageError("--model goes with --weights. A run or a SavedModel has its own network.")
    if flags.weights and flags.signature != Flags.signature:
        raise UsageError("--signature goes with --run_dir or --saved_model. ImageNet's classifier has one network.")
    output = Path(flags.output).expanduser() if flags.output else None
    if output and (output.is_dir() or output.suffix.lower() != ".csv"):
        raise UsageError(f"--output must name a file that ends in .csv. Received: {flags.output!r}.")
    if output:
        output.parent.mkdir(parents=True, exist_ok=True)
    from keras_fractal.prediction.classifier import Classifier
    from keras_fractal.prediction.inputs import list_inputs
    from keras_fractal.prediction.sorting import Sorter
    from keras_fractal.progress import progress

    if flags.saved_model:
        classifier = Classifier.of_saved_model(flags.saved_model, flags.signature)
    elif flags.weights:
        classifier = Classifier.of_imagenet(flags.model, flags.weights)
    else:
        classifier = Classifier.of_run(str(flags.run_dir), flags.signature)
    sorter = Sorter(Path(flags.sort_into).expanduser(), classifier.class_names) if flags.sort_into else None
    files, _ = list_inputs(flags.inputs, classifier.view.shape[2])
    rows = []
    # On a terminal, the answers themselves show the progress.
    for result in progress(classifier.classify(files, flags.top_k), "Classifying", len(files), sys.stdout.isatty()):
        _print(result, flags.json)
        rows.append(_row(result))
        if sorter and "error" not in result:
            sorter.add(Path(result["path"]), result["label"], result["unsure"])
    if output:
        write_csv(output, rows, list(dict.fromkeys([*COLUMNS, *(name for row in rows for name in row)])))
    return int(any("error" in row for row in rows))


def _print(result: dict[str, Any], as_json: bool) -> None:
    if "error" in result:
        print(f"Cannot read {result['path']}: {result['error']}", file=sys.stderr)
    elif as_json:
        print(json.dumps(result))
    else:
        classes = [f"{entry['label']}\t{entry['probability']:.3f}" for entry in result.get("top_k", [result])]
        print(result["path"], *classes, *["unsure"] * result["unsure"], sep="\t")


def _row(result: dict[str, Any]) -> dict[str, Any]:
    row = {name: value for name, value in result.items() if name != "top_k"}
    for rank, entry in enumerate(result.get("top_k", [])[1:], 2):
        row |= {f"label_{rank}": entry["label"], f"probability_{rank}": entry["probability"]}
    return row
