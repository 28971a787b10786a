"""How runs and searches store their plan and their data, and how format 1 did."""

import dataclasses
from collections.abc import Iterable
from typing import Any, Self

from keras_fractal.config.data import Prepared
from keras_fractal.config.network import make_plan
from keras_fractal.config.plan import Plan, Values
from keras_fractal.data import splitting
from keras_fractal.data.sources import Source
from keras_fractal.errors import UsageError, check_format

FORMAT_VERSION = 2
# What format 1 did where it stored null or nothing. It left a network's arguments to `build`.
FORMAT_1: Values = {"target_accuracy": 0.95, "weights": "", "archives": "", "train_examples": 0, "draws": "backend"}
FORMAT_1 |= {
    "mixup": 0.0,
    "cutmix": 0.0,
    "folders": "literal",
    "fit": "centre",
    "decoding": "plain",
    "bits": 16,
    "background": 255,
}
FORMAT_1 |= {
    "head": "zeros",
    "frozen": 0,
    "stage_decay": 1.0,
    "balance": 0.0,
    "minutes": 0.0,
    "steps": 0,
    "patience": 0,
}
FORMAT_1 |= {"scales": 1.0, "decayed": "all", "bias_rate": 1.0, "paths": "sampled", "distill": 0.0}


@dataclasses.dataclass(frozen=True)
class Identity:
    """What makes a run or a search the one that it is. `splits` is from `splitting.encode`."""

    plan: Plan
    data_fingerprint: str
    splits: str

    @classmethod
    def of(cls, prepared: Prepared) -> "Identity":
        """That of a run which is about to start."""
        return Identity(prepared.plan, prepared.source.fingerprint(), splitting.encode(prepared.source))

    def divide(self, source: Source) -> Source:
        """The run's own data, divided as it was. Format 1 stored no splits, and knew nothing of copies."""
        if self.splits:
            return splitting.decode(source, self.splits)
        return splitting.divide(source, self.plan.val_fraction, self.plan.test_fraction, self.plan.train_examples)

    def to_json(self) -> dict[str, Any]:
        """The fields, as config.json and search.json hold them."""
        others = {name: value for name, value in vars(self).items() if name != "plan"}
        return {"format_version": FORMAT_VERSION, "settings": self.plan.values(), **others}

    @classmethod
    def from_json(cls, content: dict[str, Any], folder: object) -> Self:
        """Reads what any release wrote in `folder`."""
        check_format(folder, content["format_version"], FORMAT_VERSION)
        values = content["settings"]
        if content["format_version"] == 1:
            content = content | {"splits": "", "export": True, "export_dir": "", "supplied": {}}
            values = FORMAT_1 | {name: value for name, value in values.items() if value is not None}
        return cls(make_plan(values), *(content[field.name] for field in dataclasses.fields(cls)[1:]))

    def check_data(self, source: Source, what: str) -> None:
        """Refuses other data, in a message that starts with `what`."""
        if self.data_fingerprint != source.fingerprint():
            then, now = self.plan.data, source.name
            refuse(what, [f"the data in {then} has changed" if then == now else f"data was {then}, now {now}"])


@dataclasses.dataclass(frozen=True)
class Config(Identity):
    """The content of config.json. It is enough to build the run's model again."""

    class_names: list[str]
    input_shape: list[int]
    mean: list[float]
    std: list[float]
    examples: dict[str, int]
    skipped: list[str]
    versions: dict[str, str]
    export: bool = True
    export_dir: str = ""
    supplied: dict[str, str] = dataclasses.field(default_factory=dict)


def refuse(what: str, differences: Iterable[str], mend: str = "") -> None:
    """Raises if there are `differences` from something stored."""
    if listed := "; ".join(differences):
        raise UsageError(f"{what}: {listed}.\n{mend or 'Repeat its command to resume it, or pass a new `run_dir`.'}")
