"""Classify image files, or every image in a folder.

Usage: keras-fractal predict (--run_dir=RUN | --saved_model=DIR | --weights=imagenet) FILE_OR_FOLDER ...
"""

import dataclasses
import json
import sys

from keras_fractal.errors import UsageError
from keras_fractal.fields import Checked, setting


@dataclasses.dataclass(frozen=True)
class Flags(Checked):
    run_dir: str | None = setting("Use a run's model.")
    saved_model: str | None = setting("Use a SavedModel: a version folder, or the newest under a folder.")
    weights: str | None = setting("Use ImageNet's classifier: `imagenet`, or a timm .safetensors file.")
    model: str | None = setting("The network of --weights. Default: resnet18.")
    signature: str = setting(
        "Which network answers, such as column_1; with --saved_model also anytime.", "serving_default"
    )
    top_k: int = setting("Classes to show for each image.", 1, range=(1,))
    json: bool = setting("Print JSON Lines.", False)
    paths: tuple[str, ...] = ()


def run(flags: Flags) -> int:
    if sum(map(bool, (flags.run_dir, flags.saved_model, flags.weights))) != 1 or not flags.paths:
        raise UsageError("Pass one of --run_dir, --saved_model and --weights, and then image files or folders.")
    if flags.model and not flags.weights:
        raise UsageError("--model goes with --weights. A run or a SavedModel has its own network.")
    if flags.weights and flags.signature != Flags.signature:
        raise UsageError("--signature goes with --run_dir or --saved_model. ImageNet's classifier has one network.")
    from keras_fractal.prediction import Classifier

    if flags.saved_model:
        classifier = Classifier.of_saved_model(flags.saved_model, flags.signature)
    elif flags.weights:
        classifier = Classifier.of_imagenet(flags.model, flags.weights)
    else:
        classifier = Classifier.of_run(str(flags.run_dir), flags.signature)
    failed = False
    for result in classifier.classify(flags.paths, flags.top_k):
        if "error" in result:
            print(f"Cannot read {result['path']}: {result['error']}", file=sys.stderr)
            failed = True
        elif flags.json:
            print(json.dumps(result))
        else:
            classes = [f"{entry['label']}\t{entry['probability']:.3f}" for entry in result.get("top_k", [result])]
            print(result["path"], *classes, sep="\t")
    return int(failed)
