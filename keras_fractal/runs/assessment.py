"""The scores of a run on some images, and the report on them."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from keras_fractal.data.dataset import Split
from keras_fractal.evaluation.doubts import Doubts
from keras_fractal.evaluation.predictions import Predictions
from keras_fractal.evaluation.report import Report
from keras_fractal.evaluation.scores import score
from keras_fractal.evaluation.verdict import warn
from keras_fractal.files import StrPath, reading

if TYPE_CHECKING:
    from keras_fractal.runs.run import Run


def assess(
    run: "Run", split: Split, predictions: Predictions, tolerance: float, page: StrPath | None
) -> dict[str, Any]:
    """Scores the tempered `predictions` for a split, and writes the report if there is a `page` for it."""
    folder, source = run.folder, split.images.source
    scores = {"split": split.name, **score(predictions, run.class_names, run.trust(), run.validation[0], tolerance)}
    scores["warnings"] = warn(scores, folder.read_history() if folder.history.is_file() else [])
    if not page:
        return scores
    suspects, families = None, []
    is_own = source.fingerprint() == run.config.data_fingerprint
    if is_own and folder.doubts.is_file():
        with reading(folder.doubts, "Delete it."), np.load(folder.doubts) as stored:
            suspects = Doubts(**stored).suspects(source, run.class_names)
    if is_own and folder.copies.is_file():
        with reading(folder.copies, "Delete it."):
            families = json.loads(folder.copies.read_bytes())
    parts = run.model, run.class_names, run.view, split, predictions, scores, folder.curves, suspects, families
    Report(folder.path.resolve().name, *parts).write(path := Path(page).expanduser())
    return scores | {"report": str(path)}
