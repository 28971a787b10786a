"""`load`, and the classifier that it returns. Keras is imported only for a model that is not an export."""

import dataclasses
import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from keras_fractal.data.decoding import UnreadableImage
from keras_fractal.data.prefetch import THREADS, prefetch
from keras_fractal.data.view import View, batch_for
from keras_fractal.errors import UsageError, check_choice, check_range
from keras_fractal.evaluation.trust import PLAIN_THRESHOLD, Trust
from keras_fractal.files import StrPath
from keras_fractal.prediction.inputs import Input, list_inputs
from keras_fractal.runtime.export import Export
from keras_fractal.runtime.manifest import find_version


@dataclasses.dataclass(frozen=True)
class Classifier:
    """A function from uint8 images of one shape to probabilities, the names of its classes, and its threshold."""

    function: Callable[[np.ndarray], Any]
    view: View
    class_names: list[str]
    threshold: float = PLAIN_THRESHOLD

    @classmethod
    def of_model(
        cls,
        model: Any,
        view: View,
        class_names: list[str],
        signature: str = "serving_default",
        trust: Trust | None = None,
    ) -> "Classifier":
        """Uses the full network, or with a `signature` such as "column_1" that column."""
        from keras_fractal.models.columns import column_numbers
        from keras_fractal.models.folding import fold

        columns = {"serving_default": None} | {f"column_{column}": column for column in column_numbers(model)}
        check_choice("signature", signature, columns)
        column, trust = columns[signature], trust or Trust()
        folded = fold(model, column, temperature=trust.temperature(column))
        return cls(folded.predict_on_batch, view, class_names, trust.threshold(column))

    @classmethod
    def of_run(cls, run_dir: StrPath, signature: str = "serving_default") -> "Classifier":
        """Uses the model of a finished run."""
        from keras_fractal.runs.run import Run

        run = Run(run_dir)
        return cls.of_model(run.model, run.view, run.class_names, signature, run.trust())

    @classmethod
    def of_imagenet(cls, model: str | None = None, weights: StrPath = "imagenet") -> "Classifier":
        """Uses timm's weights, with ImageNet's class names."""
        from keras_fractal.models import pretrained
        from keras_fractal.models.registry import build

        if not pretrained.is_timm(weights):
            raise UsageError(f"`weights` must be `imagenet` or a timm .safetensors file. Received: {weights}.")
        network = build(model or pretrained.network_of(weights), weights=weights)
        return cls.of_model(network, View((224, 224, 3), pretrained.CROP), pretrained.class_names())

    @classmethod
    def of_saved_model(cls, path: StrPath, signature: str = "serving_default") -> "Classifier":
        """Uses an export of any format: a version folder, one of its files, or the newest version under `path`."""
        export = Export(find_version(Path(path).expanduser()))
        check_choice("signature", signature, export.signatures)
        return cls(
            lambda images: export.run(signature, images)["probabilities"],
            export.manifest.view,
            export.manifest.class_names,
            export.threshold(signature),
        )

    def predict(self, images: Any, top_k: int = 1) -> Any:
        """A dict with `label`, `class_id`, `probability` and `unsure`; for a list, a folder or a batch, a list of them.

        Args:
            images: A path, a file's bytes, a PIL image or an array, or many of these. An array has its
                channels last, and holds integers of 8 or 16 bits, or floats from 0 to 1 or to 255.
            top_k: If over 1, each dict lists that many best classes under `top_k`.

        Raises:
            ValueError: If a single image cannot be read. Among many, its dict has an `error` instead.
        """
        inputs, is_one = list_inputs(images, self.view.shape[2])
        results = list(self.classify(inputs, top_k))
        if is_one and "error" in results[0]:
            raise UnreadableImage(f"Cannot read {results[0].get('path', 'the image')}: {results[0]['error']}")
        return results[0] if is_one else results

    def classify(self, images: Any, top_k: int = 1) -> Iterator[dict[str, Any]]:
        """Yields `predict`'s dicts one by one, as they become ready. That of a file has its `path`."""
        check_range("top_k", top_k, 1)
        inputs, _ = list_inputs(images, self.view.shape[2])
        # A thread takes a whole batch: handing over a small image costs as much as decoding it.
        size = min(batch_for(self.view.shape), math.ceil(len(inputs) / THREADS) or 1)
        groups = (inputs[start : start + size] for start in range(0, len(inputs), size))
        for batch in prefetch(lambda group: [(given, self._read(given)) for given in group], groups):
            readable = [image for _, image in batch if not isinstance(image, str)]
            rows = iter(np.asarray(self.function(np.stack(readable))) if readable else ())
            for given, image in batch:
                if isinstance(image, str):
                    result = {"error": image}
                else:
                    result = answer(next(rows), self.class_names, self.threshold, top_k)
                yield {"path": given} | result if isinstance(given, str) else result

    def _read(self, given: Input) -> np.ndarray | str:
        """What the model sees of an image, or else why it cannot be read."""
        if isinstance(given, str) and os.path.isdir(given):
            return "no images in this folder"
        try:
            return self.view.read(Path(given) if isinstance(given, str) else given)
        except UnreadableImage as error:
            return str(error)


def answer(probabilities: np.ndarray, class_names: list[str], threshold: float, top_k: int) -> dict[str, Any]:
    """`predict`'s dict for one image."""
    best = np.argsort(-probabilities, kind="stable")[:top_k].tolist()
    top: list[dict[str, Any]] = [
        {"label": class_names[i], "class_id": i, "probability": float(probabilities[i])} for i in best
    ]
    return top[0] | {"unsure": top[0]["probability"] < threshold} | ({"top_k": top} if top_k > 1 else {})


def load(path: StrPath, signature: str = "serving_default") -> Classifier:
    """Opens a run folder or an export, for its `predict`.

    Args:
        path: A run folder, an export of any format, or the folder of its versions, of which the newest is taken.
        signature: Which network answers, such as "column_1"; of an export also "anytime".
    """
    if Path(path, "config.json").expanduser().is_file():
        return Classifier.of_run(path, signature)
    return Classifier.of_saved_model(path, signature)
