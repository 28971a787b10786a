"""The two scales, and the runs that the experiments share."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras

import keras_fractal as kf


@dataclasses.dataclass(frozen=True)
class Scale:
    """How large the experiments are.

    Attributes:
        depths: Of the plain networks and ResNets.
        deep: Depths at which ResNet v1 meets v2.
        columns: The largest C.
        studied: The C whose columns are compared with plain networks.
        settings: For each group of runs, what departs from the `paper` recipe.
    """

    depths: tuple[int, ...]
    deep: tuple[int, ...]
    columns: int
    studied: int
    settings: Mapping[str, Mapping[str, Any]]


# Fewer pixels and channels leave time for enough steps of the papers' own optimizer.
_SMALL = {"shift": 2, "val_fraction": 0.04, "precision": "float32", "warmup_steps": 400}
_RESNET = _SMALL | {"image_size": 16, "widths": (8, 16, 32)}
_FRACTAL = _SMALL | {"image_size": 18, "batch_size": 50}  # The least even side that five blocks can halve.
SCALES = {
    "small": Scale(
        depths=(20, 56),
        deep=(110,),
        columns=4,
        studied=4,
        settings={
            "depth": _RESNET | {"epochs": 24},
            "identity": _RESNET | {"image_size": 12, "epochs": 24},
            # The first steps swell a deep column's early kernels, which hardly turn until decay has shrunk them again.
            "fractal": _FRACTAL | {"widths": (8, 16, 32, 32, 32), "epochs": 20, "weight_decay": 4e-3},
            "regularisation": _FRACTAL | {"widths": (8, 16, 32, 64, 64), "train_examples": 5_000, "epochs": 160},
        },
    ),
    "paper": Scale(
        depths=(20, 32, 44, 56, 110),
        deep=(110, 164, 1001),
        columns=6,
        studied=4,
        settings={"fractal": {"data": "cifar100"}},
    ),
}


@dataclasses.dataclass(frozen=True)
class Lab:
    """Trains under `folder`. A run that is finished is reused, and one that was stopped resumes.

    Attributes:
        given: Settings for every run, which override the scale's.
    """

    folder: Path
    scale: Scale
    given: Mapping[str, Any]

    def train(self, group: str, name: str, **settings: Any) -> kf.Run:
        """The finished run of a group of `Scale.settings`."""
        settings = {
            "data": "cifar10",
            "recipe": "paper",
            **settings,
            **self.scale.settings.get(group, {}),
            **self.given,
        }
        kf.train(path := self.folder / "runs" / f"{group}-{name}", export=False, **settings)
        keras.backend.clear_session()
        return kf.Run(path)


def error(accuracy: float) -> float:
    """In percent, as the papers give it."""
    return round(100 * (1 - accuracy), 2)


def curve(run: kf.Run, name: str) -> list[float]:
    """The error after each epoch, from one of the history's accuracies."""
    return [error(row[name]) for row in run.folder.read_history()]


def summarise(run: kf.Run) -> dict[str, Any]:
    """A run's curves, and its final errors without augmentation or drop-path."""
    return {
        "test": error(run.metrics["accuracy"]),
        "train": error(run.evaluate(split="train")["accuracy"]),
        "columns": {column: error(accuracy) for column, accuracy in run.metrics["columns"].items()},
        "train_curve": curve(run, "accuracy"),
        "validation_curve": curve(run, "val_accuracy"),
    }
