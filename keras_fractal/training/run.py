"""A finished run, and what can be done with it."""

import functools
import json
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_fractal.data.dataset import Split
from keras_fractal.data.sources import Source, open_source
from keras_fractal.data.splitting import divide
from keras_fractal.data.view import View
from keras_fractal.errors import UsageError, check_choice, check_range
from keras_fractal.exporting import cascade
from keras_fractal.exporting.manifest import Manifest
from keras_fractal.exporting.publish import publish
from keras_fractal.exporting.scoring import Scorer, accuracies
from keras_fractal.files import StrPath
from keras_fractal.training.folder import RunFolder
from keras_fractal.training.settings import Settings


class Run:
    """Opens the run folder `run_dir`.

    Attributes:
        settings: Every setting, resolved.
        class_names: The label of each class.
        view: How images are brought to the model's shape.
    """

    def __init__(self, run_dir: StrPath) -> None:
        self.folder = RunFolder(Path(run_dir).expanduser())
        self.config = self.folder.read_config()
        self.settings = Settings(**self.config["settings"])
        self.class_names: list[str] = self.config["class_names"]
        self.view = View(tuple(self.config["input_shape"]), self.settings.crop or 1.0)

    @functools.cached_property
    def model(self) -> keras.Model:
        """The trained model, in float32."""
        return self.folder.load_model()

    @property
    def metrics(self) -> dict[str, Any]:
        """The content of `metrics.json`."""
        return json.loads(self.folder.metrics.read_bytes())

    def export(
        self,
        export_dir: StrPath | None = None,
        precision: str = "float32",
        column: int | None = None,
        tolerance: float = 0.005,
    ) -> Path:
        """Exports the model as `keras_fractal.export` does, with the run's classes and validation results."""
        outcomes, samples = self._validation
        manifest = Manifest(self.class_names, self.view, precision, column)
        return publish(
            self.model, export_root(self.folder.path, export_dir, column), manifest, outcomes, tolerance, samples
        )

    def evaluate(
        self, data: StrPath | None = None, split: str | None = None, tolerance: float = 0.005
    ) -> dict[str, Any]:
        """Scores the full network, each column and the anytime cascade.

        Args:
            data: Other images than the run's own. Their classes are matched by name.
            split: By default the first that exists of "test", "validation", "all" and "train".
            tolerance: The accuracy that the cascade may lose.
        """
        check_range("tolerance", tolerance, 0.0, 1)
        scorer, (images, labels) = Scorer(self.model), self.images(data, split)
        outcomes = scorer.outcomes(images.batches(scorer.batch_size), labels)
        return {"split": images.name, **self.report(outcomes, tolerance), "skipped": images.skipped}

    def images(self, data: StrPath | None = None, split: str | None = None) -> tuple[Split, np.ndarray]:
        """What `evaluate` scores: the images as the model sees them, and the model's number for each one's class."""
        source = self._open(data)
        split = split or next(name for name in ("test", "validation", "all", "train") if name in source.splits)
        check_choice("split", split, source.splits)
        numbers = {name: number for number, name in enumerate(self.class_names)}
        present = [source.class_names[label] for label in np.unique(source.labels[source.splits[split]])]
        if unknown := [name for name in present if name not in numbers]:
            raise UsageError(
                f"{source.name} has classes that the model does not know: {_some(unknown)}. "
                f"Name the folders after its classes: {_some(self.class_names)}."
            )
        images = Split(source, split, self.view.of_array)
        return images, np.array([numbers.get(name, -1) for name in source.class_names])[images.labels]

    def report(self, outcomes: cascade.Outcomes, tolerance: float = 0.005) -> dict[str, Any]:
        """Accuracies and costs. Cascades are chosen on the validation images, and only scored on `outcomes`."""

        def scored(choice: cascade.Cascade) -> dict[str, Any]:
            correct, multiply_adds = choice.simulate(outcomes)
            return {"accuracy": float(correct.mean()), "multiply_adds": round(multiply_adds), **vars(choice)}

        *columns, full = outcomes.multiply_adds.tolist()
        report = accuracies(outcomes.correct)
        report |= {"multiply_adds": full, "column_multiply_adds": dict(zip(report["columns"], columns, strict=True))}
        if columns and (validation := self._validation[0]):
            curve = [scored(choice) for choice, _ in validation.frontier]
            report["anytime"] = scored(cascade.fit(validation, tolerance)) | {"tolerance": tolerance, "curve": curve}
        return report

    @functools.cached_property
    def _validation(self) -> tuple[cascade.Outcomes | None, np.ndarray | None]:
        if not self.folder.validation.is_file():
            return None, None
        with np.load(self.folder.validation) as stored:
            return cascade.Outcomes(stored["confidence"], stored["correct"], stored["multiply_adds"]), stored["samples"]

    def _open(self, data: StrPath | None) -> Source:
        settings = self.settings
        source = open_source(
            str(data or settings.data),
            settings.archives,
            "train" if data and str(data) != settings.data else settings.train_split,
        )
        if source.fingerprint() == self.config["data_fingerprint"]:
            return divide(source, settings.val_fraction or 0, settings.test_fraction or 0, settings.train_examples)
        if source.name == settings.data and not {"test", "validation"} & set(source.splits):
            raise UsageError(
                f"{source.name} has changed since training, so its held-out images can no longer be told from the "
                "others. Pass a folder of images that the model has not seen as `data`."
            )
        return source


def export_root(run_dir: Path, export_dir: StrPath | None, column: int | None = None) -> Path:
    """Where a run's versions go: `export_dir`, or else saved_models/<run name>. A column is another model."""
    name = run_dir.resolve().name + (f"_column{column}" if column else "")
    return Path(export_dir).expanduser() if export_dir else Path("saved_models", name)


def _some(names: list[str]) -> str:
    return ", ".join(map(repr, names[:10])) + (", ..." if len(names) > 10 else "")
