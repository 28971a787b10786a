"""A training's state as an .npz archive of named arrays."""

import collections
import dataclasses
import io
import json
from collections.abc import Sequence

import keras
import numpy as np

from keras_fractal.errors import check_format
from keras_fractal.evaluation.doubts import Doubts
from keras_fractal.runs.formats import FORMAT_VERSION


@dataclasses.dataclass
class Progress:
    """The state that is in no variable.

    Attributes:
        step: The number of steps taken.
        seconds: The time spent on them, with validation.
        history: A row for each finished epoch.
        loss_sum: The sum of the losses of this epoch's steps.
        correct: The number of this epoch's images that were classified right.
        start: How the first weights did on the validation images, if the run has to beat them.
        rate: The learning rate that a callback has set, which then stands in for the schedule.
    """

    step: int = 0
    seconds: float = 0.0
    history: list[dict[str, float]] = dataclasses.field(default_factory=list)
    loss_sum: float = 0.0
    correct: int = 0
    start: dict[str, float] = dataclasses.field(default_factory=dict)
    rate: float | None = None

    def choose(self, keep: str) -> dict[str, float]:
        """The row of the epoch that the setting `keep` stands for; of equals, the last. Empty if there is none."""
        rows = [row for row in reversed(self.history) if "val_accuracy" in row]
        if keep == "best":
            return max(rows, key=lambda row: row["val_accuracy"], default={})
        if keep == "guarded":
            return next((row for row in rows if row["val_accuracy"] >= self.start["val_accuracy"]), self.start)
        return self.history[-1] if self.history else {}

    def has_stalled(self, patience: int, epochs: int) -> bool:
        """Whether the last `patience` epochs brought no better validation accuracy, in the last third of the run.

        Before that, the rate is high, and a pause says little of what its fall will bring.
        """
        scores = [row.get("val_accuracy", 0.0) for row in self.history]
        is_late = len(scores) >= 2 / 3 * epochs
        return is_late and 0 < patience < len(scores) and max(scores[-patience:]) <= max(scores[:-patience])


class State:
    """Names the variables of a training, and saves and restores them with its `progress`, `best_weights` and `doubts`.

    A weight is `weight/<layer>/<name>`, and each of its optimizer's slots `optimizer/<layer>/<name>/<slot>`.
    With `numbered`, for a caller's objects whose names may differ in the next process, they have numbers.
    """

    def __init__(
        self,
        model: keras.Model,
        optimizer: keras.optimizers.Optimizer,
        metrics: Sequence[keras.metrics.Metric],
        images: int,
        numbered: bool = False,
    ) -> None:
        self.progress, self.doubts = Progress(), Doubts.empty(images)
        self.best_weights: list[np.ndarray] = []
        weights = _numbered([(f"{layer.name}/{w.name}", w) for layer in model.layers for w in layer.weights])
        # Keras names a slot after the path of its weight, which differs from one process to the next.
        owners = {weight.path.replace("/", "_"): name for name, weight in weights.items()}
        inner = getattr(optimizer, "inner_optimizer", optimizer)
        slots = []
        for variable in (variable for variable in inner.variables if variable is not inner.learning_rate):
            path, _, kind = variable.name.rpartition("_")
            slots.append((f"{owners[path]}/{kind}" if path in owners else variable.name, variable))
        self.groups = {"weight": weights, "optimizer": _numbered(slots)}
        if numbered:
            lists = {"weight": model.weights, "optimizer": [variable for _, variable in slots]}
            self.groups = {group: {str(i): v for i, v in enumerate(variables)} for group, variables in lists.items()}
        if inner is not optimizer:
            self.groups["loss_scale"] = {"steps": optimizer.step_counter, "scale": optimizer.dynamic_scale}
        for metric in metrics:
            self.groups[f"metric_{metric.name}"] = _numbered([(v.name, v) for v in metric.variables])

    def save(self) -> bytes:
        """The archive."""
        arrays = {f"{group}/{name}": v.numpy() for group, named in self.groups.items() for name, v in named.items()}
        arrays |= {f"best/{name}": best for name, best in zip(self.groups["weight"], self.best_weights, strict=False)}
        arrays |= {f"doubts/{name}": array for name, array in vars(self.doubts).items()}
        progress = json.dumps({"format_version": FORMAT_VERSION, **vars(self.progress)})
        np.savez(archive := io.BytesIO(), progress=progress, **arrays)
        return archive.getvalue()

    def restore(self, saved: bytes) -> None:
        """Goes back to an archive, which may come from other devices, another precision or another backend."""
        with np.load(io.BytesIO(saved)) as archive:
            progress = json.loads(str(archive["progress"]))
            version = progress.pop("format_version", 1)
            check_format("The checkpoint", version, FORMAT_VERSION)
            if version == 1:
                progress |= {"loss_sum": float(archive["metric_loss/0"]), "correct": int(archive["metric_accuracy/0"])}

            def keys(group: str, names: Sequence[str]) -> list[str]:
                # Format 1 numbered the same variables in the same order.
                return [f"{group}/{i if version == 1 else name}" for i, name in enumerate(names)]

            for group, named in self.groups.items():
                for key, variable in zip(keys(group, list(named)), named.values(), strict=True):
                    if key in archive or group in ("weight", "optimizer"):
                        variable.assign(archive[key])
            self.best_weights = [archive[key] for key in keys("best", list(self.groups["weight"])) if key in archive]
            if version > 1:
                self.doubts = Doubts(**{name: archive[f"doubts/{name}"] for name in vars(self.doubts)})
        self.progress = Progress(**progress)


def _numbered(pairs: list[tuple[str, keras.Variable]]) -> dict[str, keras.Variable]:
    """Makes the names unique: a layer's second `kernel` is `kernel_2`."""
    seen: collections.Counter[str] = collections.Counter()
    named = {}
    for name, variable in pairs:
        seen[name] += 1
        named[name if seen[name] == 1 else f"{name}_{seen[name]}"] = variable
    return named
