"""`build`, and the names that it takes."""

import dataclasses
import os
from typing import Any

import keras

from keras_fractal.errors import check_choice, hint
from keras_fractal.models import pretrained
from keras_fractal.models.fractal import Fractal
from keras_fractal.models.parts import Ends
from keras_fractal.models.resnet import Plain, ResNet

FAMILIES: dict[str, type[Fractal] | type[ResNet]] = {"fractal": Fractal, "resnet": ResNet, "plain": Plain}

_NARROW = (16, 32, 64, 128, 128)
PRESETS: dict[str, tuple[str, dict[str, Any]]] = {
    **{family: (family, {}) for family in FAMILIES},
    "fractalnet20": ("fractal", {"B": 5, "C": 3}),
    "fractalnet34": (
        "fractal",
        {"B": 4, "C": 4, "widths": (128, 256, 512, 1024), "stem": "imagenet", "last_pool": False},
    ),
    **{f"fractalnet{5 << C - 1}_narrow": ("fractal", {"B": 5, "C": C, "widths": _NARROW}) for C in range(1, 7)},
    **{f"resnet{depth}": ("resnet", {"depth": depth}) for depth in (18, 34, 101, 152, 20, 32, 44, 56, 110, 164, 1202)},
    # ResNet-50 is v1.5, as its published weights are.
    "resnet50": ("resnet", {"depth": 50, "version": 1.5}),
    "resnet50_v1": ("resnet", {"depth": 50}),
    **{f"resnet{depth}_v2": ("resnet", {"depth": depth, "version": 2}) for depth in (110, 164, 1001, 152, 200)},
    **{f"plain{depth}": ("plain", {"depth": depth}) for depth in (18, 34, 20, 32, 44, 56, 110)},
}


def list_models() -> list[str]:
    """Every name that `build` takes: the three families, then the presets."""
    return list(PRESETS)


def family_arguments(model: str) -> list[str]:
    """The names of the arguments that belong to the family of `model`."""
    check_choice("model", model, PRESETS)
    return [field.name for field in dataclasses.fields(FAMILIES[PRESETS[model][0]])]


def configure(model: str, /, **arguments: Any) -> tuple[Fractal | ResNet, Ends]:
    """Checks `build`'s arguments, and divides them between the family and the network's ends."""
    own, shared = family_arguments(model), [field.name for field in dataclasses.fields(Ends)]
    family, preset = PRESETS[model]
    for name in arguments:
        if name not in own + shared:
            raise TypeError(
                f"build({model!r}) has no argument `{name}`.{hint(name, own + shared)} "
                f"Valid arguments: {', '.join([*own, *shared, 'weights'])}."
            )
    arguments.setdefault("name", model)
    ends = Ends(**{name: arguments.pop(name) for name in shared if name in arguments})
    return FAMILIES[family](**preset | arguments), ends


def build(model: str = "fractal", /, *, weights: str | os.PathLike[str] | None = None, **arguments: Any) -> keras.Model:
    """Builds an uncompiled functional model that takes pixels from 0 to 255.

    Args:
        model: A family ("fractal", "resnet", "plain") or a preset; see `list_models`.
        weights: `None` for random weights, "imagenet", timm's by name or as a `.safetensors` file, or a file
            that Keras saved. With timm's weights and other than 1000 `classes`, the classifier is new.
        **arguments: The family's own (see `Fractal` and `ResNet`), and these: `input_shape`,
            `classes`, `include_top`, `pooling`, `classifier_activation` and `name`, as in
            `keras.applications`; `mean` and `std`, by which the model normalises its pixels.

    Example:
        >>> build("fractal", B=3, C=2, widths=(8, 16, 32)).output_shape
        (None, 10)
    """
    network, ends = configure(model, **arguments)
    if weights is not None and pretrained.is_timm(weights):
        return pretrained.assemble(network, ends, weights)
    built = network.assemble(ends)
    if weights is not None:
        built.load_weights(pretrained.existing(weights))
    return built
