"""Turns settings into `build`'s arguments, and writes those out for a plan."""

import dataclasses
from typing import Any

from keras_fractal.config.plan import Plan, Values
from keras_fractal.config.settings import NETWORK, Settings
from keras_fractal.errors import UsageError
from keras_fractal.models import pretrained
from keras_fractal.models.fractal import Fractal
from keras_fractal.models.registry import configure, family_arguments
from keras_fractal.models.resnet import ResNet

CUSTOM = "custom"
"""What a plan calls a model or an optimizer that the caller supplied."""


def model_name(values: Values) -> str:
    """`build`'s first argument."""
    if "model" in values:
        return values["model"]
    if pretrained.is_timm(values.get("weights", "")) and "depth" not in values:
        return pretrained.network_of(values["weights"])
    return "resnet" if "depth" in values or "version" in values else "fractal"


def arguments(values: Values) -> dict[str, Any]:
    """`build`'s keyword arguments."""
    model = model_name(values)
    for name in NETWORK:
        if name in values and (model == CUSTOM or name not in family_arguments(model)):
            raise UsageError(f"The model {model} has no argument `{name}`. Leave it out, or pass another `model`.")
    return {name: None if values[name] == "none" else values[name] for name in NETWORK if name in values}


def describe(values: Values) -> Fractal | ResNet:
    """The family with its arguments, checked but not built."""
    return configure(model_name(values), **arguments(values))[0]


def make_plan(values: Values) -> Plan:
    """The plan of `values`, in which only arguments of the network may be left to their defaults."""
    settings = Settings(**values)
    values = settings.for_plan() | {"image_size": settings.size}
    network = arguments(values)
    if values["model"] != CUSTOM:
        family = describe(values).complete()
        family.check(settings.size)
        network = {name: "none" if value is None else value for name, value in vars(family).items() if name in NETWORK}
    names = [field.name for field in dataclasses.fields(Plan)]
    return Plan(network=network, **{name: value for name, value in values.items() if name in names})
