"""What the full network and each column say of each labelled image."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_fractal.data.dataset import Split
from keras_fractal.data.view import batch_for
from keras_fractal.evaluation.cascade import Outcomes, confidence
from keras_fractal.evaluation.trust import Trust, temper
from keras_fractal.files import replacing
from keras_fractal.layers.chain import infer_layers
from keras_fractal.layers.kernels import Tensor
from keras_fractal.models.columns import column_numbers, with_column
from keras_fractal.models.compiling import compiled, in_batches
from keras_fractal.models.cost import cost
from keras_fractal.models.folding import fold, frozen
from keras_fractal.models.outputs import Outputs


@dataclasses.dataclass(frozen=True)
class Predictions:
    """Every network's answer for every image. The networks are the columns from 1, and then the full one.

    Attributes:
        identities: Each image's file, or its place in a set without files.
        labels: The number of each image's true class.
        probabilities: `[networks, images, classes]`.
        multiply_adds: What one image costs in each network.
        copied: Whether each image has a copy among the training images. Empty if that is not known.
    """

    identities: Sequence[str]
    labels: np.ndarray
    probabilities: np.ndarray
    multiply_adds: np.ndarray
    copied: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, bool))

    @property
    def correct(self) -> np.ndarray:
        """`[networks, images]`, whether the best class is the true one."""
        return self.probabilities.argmax(2) == self.labels

    @functools.cached_property
    def outcomes(self) -> Outcomes:
        """The part that a cascade depends on."""
        return Outcomes(confidence(self.probabilities), self.correct, self.multiply_adds)

    def tempered(self, trust: Trust) -> "Predictions":
        """The same answers, with each network's temperature."""
        probabilities = list(map(temper, self.probabilities, trust.temperatures)) or self.probabilities
        return dataclasses.replace(self, probabilities=np.asarray(probabilities))

    def rows(self, class_names: Sequence[str], threshold: float) -> list[dict[str, Any]]:
        """The full network's answer for each image, as predictions.csv has it."""
        answers, best = self.probabilities[-1].argmax(1), self.probabilities[-1].max(1).tolist()
        return [
            {"path": path, "true_label": class_names[label], "label": class_names[answer]}
            | {"probability": round(probability, 5), "unsure": probability < threshold, "correct": answer == label}
            for path, label, answer, probability in zip(self.identities, self.labels, answers, best, strict=True)
        ]

    def save(self, path: Path, **others: Any) -> None:
        """Writes an .npz archive with the fields and those of `outcomes`."""
        with replacing(path) as partial:
            np.savez_compressed(partial, **dataclasses.asdict(self) | dataclasses.asdict(self.outcomes) | others)


class Scorer:
    """Runs every network of a model, folded and in float32, as an export does.

    Args:
        model: A classifier from `build`.
        compiler: Makes a function of the model fast, and may spread it over devices.
        replicas: The number of those devices.
        live: For a model in training: runs its own layers, in their precision and with their weights of the moment.
        start: With `live`: the tensor of the model that the batches stand for, if not its input.
    """

    def __init__(
        self,
        model: keras.Model,
        compiler: Callable = compiled,
        replicas: int = 1,
        live: bool = False,
        start: Tensor = None,
    ) -> None:
        columns: list[int | None] = [*column_numbers(model), None]
        self.multiply_adds = np.array([cost(model, column).multiply_adds for column in columns])
        self.batch_size = batch_for((model.inputs[0] if start is None else start).shape[1:]) * replicas
        networks: list[Callable]
        if live:
            infer = functools.partial(with_column, model, run=infer_layers, start=start)
            outputs = Outputs.of(model)
            networks = [lambda x, column=column: outputs.probabilities(infer(x, column)) for column in columns]
        else:
            networks = [frozen(fold(model, column, large_batches=True)) for column in columns]

        def forward(images: Tensor) -> Tensor:
            return ops.stack([ops.cast(network(ops.cast(images, "float32")), "float32") for network in networks], 1)

        self._forward = compiler(model, forward)

    def probabilities(self, batches: Iterable[np.ndarray]) -> np.ndarray:
        """`[networks, images, classes]`, for batches of up to `batch_size`."""
        return np.concatenate(list(in_batches(self._forward, batches, self.batch_size))).swapaxes(0, 1)

    def predict(self, split: Split, batches: Iterable[np.ndarray] | None = None) -> Predictions:
        """The answers for the images of a split, for which `batches` may stand."""
        probabilities = self.probabilities(split.batches(self.batch_size) if batches is None else batches)
        return Predictions(split.identities, split.labels, probabilities, self.multiply_adds, split.copied)
