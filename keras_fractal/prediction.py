"""Classifies image files."""

import dataclasses
import math
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_fractal.data.decoding import UnreadableImage
from keras_fractal.data.prefetch import THREADS, prefetch
from keras_fractal.data.trees import find_images
from keras_fractal.data.view import View, batch_for
from keras_fractal.errors import UsageError, check_choice, check_range
from keras_fractal.exporting.manifest import Manifest, find_version, load_saved_model
from keras_fractal.files import StrPath
from keras_fractal.models import pretrained
from keras_fractal.models.columns import column_numbers
from keras_fractal.models.folding import fold
from keras_fractal.models.registry import build
from keras_fractal.runs.run import Run


@dataclasses.dataclass(frozen=True)
class Classifier:
    """A function from uint8 images of one shape to probabilities, and the names of its classes."""

    function: Callable[[np.ndarray], Any]
    view: View
    class_names: list[str]

    @classmethod
    def of_model(
        cls, model: keras.Model, view: View, class_names: list[str], signature: str = "serving_default"
    ) -> "Classifier":
        """Uses the full network, or with a `signature` such as "column_1" that column."""
        columns = {"serving_default": None} | {f"column_{column}": column for column in column_numbers(model)}
        check_choice("signature", signature, columns)
        return cls(fold(model, columns[signature]).predict_on_batch, view, class_names)

    @classmethod
    def of_run(cls, run_dir: StrPath, signature: str = "serving_default") -> "Classifier":
        """Uses the model of a finished run."""
        run = Run(run_dir)
        return cls.of_model(run.model, run.view, run.class_names, signature)

    @classmethod
    def of_imagenet(cls, model: str | None = None, weights: StrPath = "imagenet") -> "Classifier":
        """Uses timm's weights, with ImageNet's class names."""
        if not pretrained.is_timm(weights):
            raise UsageError(f"`weights` must be `imagenet` or a timm .safetensors file. Received: {weights}.")
        network = build(model or pretrained.network_of(weights), weights=weights)
        return cls.of_model(network, View((224, 224, 3), pretrained.CROP), pretrained.class_names())

    @classmethod
    def of_saved_model(cls, path: StrPath, signature: str = "serving_default") -> "Classifier":
        """Uses a version folder, or the newest version under `path`."""
        folder = find_version(Path(path).expanduser())
        manifest, loaded = Manifest.read(folder), load_saved_model(folder)
        check_choice("signature", signature, sorted(set(loaded.signatures) - {"serve_bytes"}))
        return cls(
            lambda images: loaded.signatures[signature](images=images)["probabilities"],
            manifest.view,
            manifest.class_names,
        )

    def classify(self, paths: Iterable[StrPath], top_k: int = 1) -> Iterator[dict[str, Any]]:
        """Yields for each file, or each image in a folder, its best classes or else an `error`."""
        check_range("top_k", top_k, 1)
        files = list(_files(paths))
        # A thread takes a whole batch: handing over a small image costs as much as decoding it.
        size = min(batch_for(self.view.shape), math.ceil(len(files) / THREADS) or 1)
        groups = (files[start : start + size] for start in range(0, len(files), size))
        for batch in prefetch(lambda group: [self._read(path) for path in group], groups):
            images = [image for _, image in batch if not isinstance(image, str)]
            rows = iter(np.asarray(self.function(np.stack(images))) if images else ())
            for path, image in batch:
                if isinstance(image, str):
                    yield {"path": path, "error": image}
                    continue
                row = next(rows)
                best = np.argsort(-row, kind="stable")[:top_k].tolist()
                top = [{"label": self.class_names[i], "class_id": i, "probability": float(row[i])} for i in best]
                yield {"path": path, **top[0], **({"top_k": top} if top_k > 1 else {})}

    def _read(self, path: str) -> tuple[str, np.ndarray | str]:
        try:
            if os.path.isdir(path):
                return path, "no images in this folder"
            return path, self.view.read(Path(path))
        except UnreadableImage as error:
            return path, str(error)


def _files(paths: Iterable[StrPath]) -> Iterator[str]:
    for path in (os.fspath(path) for path in paths):
        yield from (list(find_images(path)) if os.path.isdir(path) else []) or [path]
