"""FractalNet and ResNet for Keras 3.

The public names load on first use, so that the command line's help needs no TensorFlow.
"""

import importlib
from typing import Any

import wrapt

__version__ = "0.1.0"

_HOMES = {
    "FractalJoin": "layers",
    "ResidualUnit": "layers",
    "build": "models.registry",
    "list_models": "models.registry",
    "extract_column": "models.columns",
    "cost": "models.cost",
    "calibrate": "models.calibration",
    "export": "exporting.publish",
    "Settings": "training.settings",
    "train": "training.train",
    "Run": "training.run",
    "Classifier": "prediction",
    "HyperModel": "tuning.hypermodel",
    "tune": "tuning.search",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__


# `keras.saving.load_model` finds the layers whichever of the two packages is imported first.
wrapt.register_post_import_hook(lambda keras: importlib.import_module(f"{__name__}.layers"), "keras")
