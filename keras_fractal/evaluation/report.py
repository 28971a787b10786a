"""report.html: one page, with its pictures inside, on what a model gets wrong."""

import contextlib
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
import keras
import numpy as np
from PIL import Image
from sklearn.metrics import confusion_matrix

from keras_fractal.data.dataset import Split
from keras_fractal.data.prefetch import prefetch
from keras_fractal.data.view import View
from keras_fractal.errors import UsageError
from keras_fractal.evaluation import pictures
from keras_fractal.evaluation.heat import heat_maps
from keras_fractal.evaluation.predictions import Predictions
from keras_fractal.evaluation.trust import coverage
from keras_fractal.files import replacing
from keras_fractal.plots.coverage import plot_coverage
from keras_fractal.plots.tradeoff import plot_anytime

MISTAKES, SUSPECTS, COPIES, PAIRS = 18, 50, 12, 20
# With more classes than this, a matrix is no longer readable.
MAX_MATRIX = 20


@dataclasses.dataclass(frozen=True)
class Report:
    """What the page is made from.

    Attributes:
        title: The run's name.
        model: The trained model.
        class_names: The label of each of its outputs.
        view: What it sees of an image.
        split: The images that were scored.
        predictions: Its answers for them.
        scores: What `score` made of those.
        curves: The picture of the learning curves, which may be missing.
        suspects: The rows of suspects.csv, or `None` if there is none for these images.
        families: The content of copies.json, if it is about these images.
    """

    title: str
    model: keras.Model
    class_names: list[str]
    view: View
    split: Split
    predictions: Predictions
    scores: Mapping[str, Any]
    curves: Path
    suspects: Sequence[Mapping[str, Any]] | None
    families: Sequence[Sequence[Mapping[str, Any]]]

    def write(self, path: Path) -> None:
        """Replaces `path` with the page."""
        _, answered, wrong = coverage(self.predictions.probabilities[-1].max(1), self.predictions.correct[-1])
        plots = {
            "coverage": pictures.plot_url(functools.partial(plot_coverage, answered, wrong, self.scores["unsure"]))
        }
        if "anytime" in self.scores:
            plots["anytime"] = pictures.plot_url(functools.partial(plot_anytime, self.scores))
        if self.curves.is_file():
            plots["curves"] = pictures.png_url(self.curves)
        suspects = list(self.suspects or ())[:SUSPECTS]
        urls = prefetch(lambda row: pictures.jpeg_url(self._picture(row["path"])), suspects)
        loader = jinja2.FileSystemLoader(Path(__file__).parent)
        pages = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
        pages.filters |= {"percent": "{:.1%}".format, "number": "{:,}".format}
        page = pages.get_template("report.html").render(
            report=self,
            scores=self.scores,
            plots=plots,
            mistakes=self._mistakes(),
            suspects=list(zip(suspects, urls, strict=True)),
            copies=self._copies(),
            **self._confusion(),
        )
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as partial:
            partial.write_text(page, "utf-8", "backslashreplace")

    @functools.cached_property
    def _numbers(self) -> dict[str, int]:
        return {identity: index for index, identity in enumerate(self.split.images.source.identities)}

    def _picture(self, identity: str) -> Image.Image:
        return pictures.thumbnail(self.split.images.source.item(self._numbers[identity]), self.view)

    def _confusion(self) -> dict[str, Any]:
        names, answers = self.class_names, self.predictions.probabilities[-1].argmax(1)
        counts = confusion_matrix(self.predictions.labels, answers, labels=range(len(names)))
        shares = counts / np.maximum(counts.sum(1, keepdims=True), 1)
        wrong = np.argwhere(counts * ~np.eye(len(names), dtype=bool)).tolist()
        wrong.sort(key=lambda pair: (-counts[*pair], -shares[*pair]))
        pairs = [(names[true], names[said], counts[true, said], shares[true, said]) for true, said in wrong[:PAIRS]]
        matrix = np.dstack([counts, shares]).tolist() if len(names) <= MAX_MATRIX else None
        return {"pairs": pairs, "matrix": matrix}

    def _mistakes(self) -> list[dict[str, Any]]:
        full, wrong = self.predictions.probabilities[-1], np.flatnonzero(~self.predictions.correct[-1])
        chosen = wrong[np.argsort(-full[wrong].max(1), kind="stable")[:MISTAKES]]
        if not len(chosen):
            return []
        heats: Any = [None] * len(chosen)
        with contextlib.suppress(UsageError):  # In a caller's model, paths may go around the map that is looked at.
            heats = heat_maps(self.model, np.stack([self.split[i] for i in chosen]), full[chosen].argmax(1))
        mistakes = []
        for i, heat in zip(chosen, heats, strict=True):
            picture = self._picture(self.predictions.identities[i])
            shown = [picture] if heat is None else [picture, pictures.with_heat(picture, heat)]
            mistakes.append(
                {
                    "path": self.predictions.identities[i],
                    "label": self.class_names[self.predictions.labels[i]],
                    "answer": self.class_names[full[i].argmax()],
                    "probability": full[i].max(),
                    "urls": list(map(pictures.jpeg_url, shown)),
                }
            )
        return mistakes

    def _copies(self) -> list[list[tuple[str, str]]]:
        """The path and the picture of some scored images that repeat a training image, and of that if it is known."""
        twins: dict[str, list[str]] = {}
        for family in self.families:
            trained = [member["image"] for member in family if member["split"] == "train"]
            trained = [path for path in trained if path in self._numbers]  # The data may have moved.
            twins |= {member["image"]: trained[:1] for member in family}
        copied = [self.predictions.identities[i] for i in np.flatnonzero(self.predictions.copied)[:COPIES]]
        groups = [[path, *twins.get(path, [])] for path in copied]
        return [[(path, pictures.jpeg_url(self._picture(path))) for path in group] for group in groups]
