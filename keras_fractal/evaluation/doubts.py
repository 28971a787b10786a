"""Finds training labels that are probably wrong, from the logits that training computes anyway.

A network learns a wrong label late, if at all. So its mean margin over the run is low, even where the final
model has learnt it by heart (Pleiss et al., arXiv 2001.10528).
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_fractal.data.sources import Source

MOST_SUSPECTS = 1000
COLUMNS = ("path", "label", "suggestion", "margin")


@dataclasses.dataclass(frozen=True)
class Doubts:
    """For each image of a source: how often training saw it, the sum of its margins, and its last rival class."""

    seen: np.ndarray
    margins: np.ndarray
    rivals: np.ndarray

    @classmethod
    def empty(cls, count: int) -> "Doubts":
        """Those for `count` images, before the first step."""
        return cls(np.zeros(count, "int32"), np.zeros(count, "float32"), np.zeros(count, "int32"))

    def add(self, indices: np.ndarray, logits: np.ndarray, labels: np.ndarray) -> None:
        """Notes one step."""
        rows, others = np.arange(len(labels)), logits.copy()
        others[rows, labels] = -np.inf
        np.add.at(self.seen, indices, 1)
        np.add.at(self.margins, indices, logits[rows, labels] - others.max(1))
        self.rivals[indices] = others.argmax(1)

    def suspects(self, source: Source, class_names: Sequence[str]) -> list[dict[str, Any]]:
        """The `COLUMNS` of the images whose label mostly lost, worst first."""
        means = self.margins / np.maximum(self.seen, 1)
        worst = [i for i in np.argsort(means, kind="stable")[:MOST_SUSPECTS] if means[i] < 0]
        return [
            {"path": source.identities[i], "label": class_names[source.labels[i]]}
            | {"suggestion": class_names[self.rivals[i]], "margin": round(float(means[i]), 3)}
            for i in worst
        ]
