"""The figures of `metrics.json` and of `evaluate`."""

from typing import Any

import numpy as np

from keras_fractal.evaluation import cascade
from keras_fractal.evaluation.predictions import Predictions


def accuracies(correct: np.ndarray) -> dict[str, Any]:
    """The number of images, and the accuracy of the full network and of each column, from `Predictions.correct`."""
    if not correct.size:
        return {"examples": 0, "accuracy": None, "columns": {}}
    *columns, full = correct.mean(1).tolist()
    return {"examples": correct.shape[1], "accuracy": full, "columns": {str(i): v for i, v in enumerate(columns, 1)}}


def score(predictions: Predictions, validation: cascade.Outcomes | None, tolerance: float = 0.005) -> dict[str, Any]:
    """Accuracies and costs. Cascades are chosen on `validation`, and only scored on `predictions`."""

    def scored(choice: cascade.Cascade) -> dict[str, Any]:
        correct, multiply_adds = choice.simulate(predictions.outcomes)
        return {"accuracy": float(correct.mean()), "multiply_adds": round(multiply_adds), **vars(choice)}

    *columns, full = predictions.multiply_adds.tolist()
    report = accuracies(predictions.correct)
    if predictions.copied.size:
        report["copies"] = int(predictions.copied.sum())
    if predictions.copied.any():
        report["without_copies"] = accuracies(predictions.correct[:, ~predictions.copied])
    report |= {"multiply_adds": full, "column_multiply_adds": dict(zip(report["columns"], columns, strict=True))}
    if columns and validation:
        curve = [scored(choice) for choice, _ in validation.frontier]
        report["anytime"] = scored(cascade.fit(validation, tolerance)) | {"tolerance": tolerance, "curve": curve}
    return report
