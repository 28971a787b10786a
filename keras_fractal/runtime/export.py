"""One version of an export, whatever its format."""

import functools
from pathlib import Path
from typing import Any

import numpy as np

from keras_fractal.data.view import batch_for
from keras_fractal.evaluation.cascade import Cascade, confidence
from keras_fractal.files import reading
from keras_fractal.runtime.engines import ENGINES, Network
from keras_fractal.runtime.manifest import Manifest, file_name

Outputs = dict[str, np.ndarray]


class Export:
    """Opens a version folder, or one .onnx or .tflite file. A network is loaded when it is first used.

    Attributes:
        manifest: What the export says of itself.
        signatures: The names that `run` takes.
        max_batch: The most images that run at once.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.manifest = path, Manifest.read(path)
        self.max_batch = batch_for(self.manifest.view.shape)
        self._networks: dict[int | None, Network] = {}
        if self.manifest.format == "saved_model":
            self.signatures = sorted(set(self._saved_model.signatures) - {"serve_bytes"})
        else:
            self.signatures = ["serving_default", *(f"column_{column}" for column in self.manifest.columns)]
            self.signatures += ["anytime"] if self.manifest.cascade else []

    def threshold(self, signature: str) -> float:
        """The probability below which an answer of a signature is unsure."""
        return self.manifest.trust.threshold(column_of(signature) or self.manifest.column)

    def run(self, signature: str, images: np.ndarray) -> Outputs:
        """The `probabilities` of uint8 images that have been through the view, and for `anytime` their `stage`."""
        parts = [self._run(signature, images[i : i + self.max_batch]) for i in range(0, len(images), self.max_batch)]
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def _run(self, signature: str, images: np.ndarray) -> Outputs:
        if self.manifest.format == "saved_model":
            outputs = self._saved_model.signatures[signature](images=images)
            return {name: outputs[name].numpy() for name in ("probabilities", "stage") if name in outputs}
        if signature == "anytime" and self.manifest.cascade:
            return self._run_cascade(self.manifest.cascade, images)
        return {"probabilities": self._network(column_of(signature))(images)}

    def _run_cascade(self, cascade: Cascade, images: np.ndarray) -> Outputs:
        probabilities = np.zeros((len(images), len(self.manifest.class_names)), "float32")
        stages, waiting = np.zeros(len(images), "int64"), np.arange(len(images))
        for stage, threshold in zip(cascade.stages, (*cascade.thresholds, 0.0), strict=True):
            if len(waiting):
                network = self._network(stage if stage in self.manifest.columns else None)
                probabilities[waiting], stages[waiting] = network(images[waiting]), stage
                waiting = waiting[confidence(probabilities[waiting]) < threshold]
        return {"probabilities": probabilities, "stage": stages}

    def _network(self, column: int | None) -> Network:
        if column not in self._networks:
            path = self.path if self.path.is_file() else self.path / file_name(self.manifest.format, column)
            with reading(path, "Export the run again."):
                self._networks[column] = ENGINES[self.manifest.format][1](path)
        return self._networks[column]

    @functools.cached_property
    def _saved_model(self) -> Any:
        import tensorflow as tf

        with reading(self.path, "Export the run again."):
            return tf.saved_model.load(str(self.path))


def column_of(signature: str) -> int | None:
    """The column that a signature names, if it names one."""
    return int(signature.removeprefix("column_")) if signature.startswith("column_") else None
