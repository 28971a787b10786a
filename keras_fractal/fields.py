"""Dataclass fields that carry their help and their rules. Settings and flags are declared with them."""

import dataclasses
import os
from typing import Any

from keras_fractal.errors import UsageError, check_choice, check_range


def setting(about: str, default: Any = None, **rules: Any) -> Any:
    """A field with its help.

    `rules` may hold `choices`, a `range`, `required`, and `free` if a run may resume with another
    value. A flag may have a value for when it is `bare`, and may `repeat`: "anew" if the command
    line then replaces a flag file's values.
    """
    return dataclasses.field(default=default, metadata={"help": about, **rules})


@dataclasses.dataclass(frozen=True)
class Checked:
    """A dataclass that holds each field to its rules. `None` leaves the choice to the program."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = _plain(getattr(self, field.name))
            object.__setattr__(self, field.name, value)
            if field.metadata.get("required") and not value:
                raise UsageError(f"--{field.name} is required. {field.metadata['help']}")
            if value is not None and "choices" in field.metadata:
                check_choice(field.name, value, field.metadata["choices"])
            if value is not None and "range" in field.metadata:
                check_range(field.name, value, *field.metadata["range"])

    def given(self) -> dict[str, Any]:
        """The fields that have a value."""
        return {name: value for name, value in vars(self).items() if value is not None}


def left_open(kind: type) -> type:
    """A dataclass with the settings of `kind`, their help and their rules, in which each may be `None`."""
    declared = [field for field in dataclasses.fields(kind) if "help" in field.metadata]
    fields = [(field.name, field.type, dataclasses.field(default=None, metadata=field.metadata)) for field in declared]
    return dataclasses.make_dataclass(f"Open{kind.__name__}", fields, bases=(Checked,), frozen=True)


def _plain(value: Any) -> Any:
    """Lists as tuples, and paths as text."""
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    return os.fspath(value) if isinstance(value, os.PathLike) else value
