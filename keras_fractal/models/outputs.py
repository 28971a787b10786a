"""What a classifier's outputs are. Keras models end in a softmax, in logits, or in one unit for two classes."""

import dataclasses

import keras
import numpy as np
from keras import activations, ops

from keras_fractal.errors import UsageError
from keras_fractal.layers.kernels import Tensor
from keras_fractal.models.graph import check_graph, operations_of

POOLS = (keras.layers.GlobalAveragePooling2D, keras.layers.GlobalMaxPooling2D)


def is_classifier(model: keras.Model) -> bool:
    """Whether a model maps images to a row of numbers that are not just pooled features."""
    ranks = [len(tensor.shape) for tensor in (*model.inputs, *model.outputs)]
    return ranks == [4, 2] and not isinstance(operations_of(model)[-1], POOLS)


def image_shape(model: keras.Model) -> tuple[int, ...]:
    """The shape of a classifier's images. Refuses one that image files cannot be brought to."""
    Outputs.of(model)
    shape = tuple(model.inputs[0].shape[1:])
    if None in shape or shape[2] not in (1, 3):
        raise UsageError(f"The model needs a fixed `input_shape` with 1 or 3 channels, last. Received: {shape}.")
    return shape


@dataclasses.dataclass(frozen=True)
class Outputs:
    """Their `kind` ("softmax", "sigmoid" or "logits") and their number."""

    kind: str
    units: int

    @classmethod
    def of(cls, model: keras.Model) -> "Outputs":
        """Refuses a model that is no classifier."""
        check_graph(model)
        last, shapes = operations_of(model)[-1], [tensor.shape[1:] for tensor in (*model.inputs, *model.outputs)]
        if not is_classifier(model):
            raise UsageError(f"The model needs one input and a classifier (`include_top`). Received shapes: {shapes}.")
        known = {activations.softmax: "softmax", activations.sigmoid: "sigmoid", activations.linear: "logits"}
        if kind := known.get(getattr(last, "activation", None)):
            return cls(kind, shapes[1][0])
        trial = np.random.default_rng(0).uniform(0, 255, (2, *(side or 64 for side in shapes[0]))).astype("float32")
        values = np.asarray(model(trial, training=False), "float32")
        is_softmax = values.min() >= 0 and np.allclose(values.sum(1), 1, atol=0.02)
        return cls(
            "softmax" if is_softmax else "sigmoid" if type(last).__name__ == "Sigmoid" else "logits", shapes[1][0]
        )

    @property
    def classes(self) -> int:
        """One unit speaks for the second of two classes."""
        return 2 if self.units == 1 and self.kind != "softmax" else self.units

    def logits(self, outputs: Tensor) -> Tensor:
        """One for each class, in float32."""
        outputs = ops.cast(outputs, "float32")
        if self.classes > self.units:
            outputs = ops.concatenate([1 - outputs if self.kind == "sigmoid" else 0 * outputs, outputs], -1)
        return outputs if self.kind == "logits" else ops.log(ops.maximum(outputs, 1e-30))

    def probabilities(self, outputs: Tensor, temperature: float = 1.0) -> Tensor:
        """One for each class. A sigmoid for each of several classes stays as it is, unless it is tempered."""
        if temperature == 1 and self.kind != "logits" and self.classes == self.units:
            return outputs
        return ops.softmax(self.logits(outputs) / temperature)
