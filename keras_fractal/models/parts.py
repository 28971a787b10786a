"""What every network has around its body: the input, the stem and the classifier."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np

from keras_fractal.errors import UsageError, check_choice, check_range
from keras_fractal.layers import BatchNorm, Chain
from keras_fractal.layers.chain import check_channels_last, convolution
from keras_fractal.models.graph import operations_of

# The factor by which each stem shrinks the image.
STEMS = {None: 1, "conv": 1, "pool": 2, "imagenet": 4}


def seeds(seed: int | None) -> Iterator[Any]:
    """A seed for each layer. Without `seed`, layers follow `keras.utils.set_random_seed`."""
    rng = np.random.default_rng(seed)
    while True:
        yield None if seed is None else int(rng.integers(2**30))


def spread(name: str, value: Any, count: int, part: str) -> list[Any]:
    """One value repeated for each of `count` parts, or a sequence checked to be that long."""
    if not isinstance(value, Sequence):
        return [value] * count
    if len(value) != count:
        nearest = tuple(value[min(i, len(value) - 1)] for i in range(count)) if value else None
        raise UsageError(
            f"`{name}` must have {count} entries, one for each {part}. Received: {tuple(value)}."
            + (f" The nearest valid value is {nearest}." if nearest else "")
        )
    return list(value)


def add_stem(x: keras.KerasTensor, kind: str | None, width: int, initializer: Any) -> keras.KerasTensor:
    """Adds the layers that come before the first block."""
    if kind is None:
        return x
    size, stride = (7, 2) if kind == "imagenet" else (3, 1)
    steps = [*convolution(width, size, initializer, stride), BatchNorm(), keras.layers.ReLU()]
    if kind == "pool":
        steps.insert(1, keras.layers.MaxPooling2D(padding="same"))
    if kind == "imagenet":
        steps += [keras.layers.ZeroPadding2D(1), keras.layers.MaxPooling2D(3, 2)]
    return Chain(steps, stem=True, name="stem")(x)


def normalizer_of(model: keras.Model) -> keras.layers.Rescaling | None:
    """The layer that normalises a model's pixels."""
    return next((layer for layer in model.layers if isinstance(layer, keras.layers.Rescaling)), None)


def stem_of(model: keras.Model) -> Chain | None:
    """The layers before a model's first block."""
    return next((layer for layer in operations_of(model) if isinstance(layer, Chain) and layer.stem), None)


def stages_of(model: keras.Model) -> list[keras.layers.Identity]:
    """The layers that mark the end of each block or stage."""
    return [layer for layer in model.layers if isinstance(layer, keras.layers.Identity)]


def layers_by_stage(model: keras.Model) -> list[list[keras.layers.Layer]]:
    """The layers of each stage, of which the first has the stem. A last entry has the classifier."""
    ends = [model.layers.index(stage) + 1 for stage in stages_of(model)]
    return [model.layers[start:end] for start, end in zip([0, *ends], [*ends, None], strict=True)]


def classifier_of(model: keras.Model) -> keras.layers.Dense | None:
    """The layer that gives a model's logits, if only their activation follows it, as in `build`'s models."""
    last = operations_of(model)[-2:]
    return last[0] if list(map(type, last)) == [keras.layers.Dense, keras.layers.Activation] else None


@dataclasses.dataclass(frozen=True)
class Ends:
    """The arguments that all families share. `build` describes them."""

    input_shape: Sequence[int | None] | None = None
    classes: int | None = None
    include_top: bool = True
    pooling: str | None = None
    classifier_activation: str | None = "softmax"
    mean: float | Sequence[float] = 127.5
    std: float | Sequence[float] = 64.0
    name: str | None = None

    def start(self, imagenet: bool) -> tuple[keras.KerasTensor, keras.KerasTensor]:
        """Returns the input and its normalised pixels."""
        side = (224 if imagenet else 32) if self.include_top else None
        shape = tuple(self.input_shape or (side, side, 3))
        if len(shape) != 3 or not shape[2] or any(size is not None and size < 1 for size in shape):
            raise UsageError(f"`input_shape` must be (height, width, channels). Received: {shape}.")
        check_channels_last()
        if shape[0] in (1, 3) and shape[1] in (None, shape[2]) and shape[2] > 4:
            raise UsageError(
                f"`input_shape` must have its channels last, as (height, width, {shape[0]}). Received: {shape}."
            )
        check_choice("pooling", self.pooling, (None, "avg", "max"))
        if self.classes is not None:
            check_range("classes", self.classes, 1)
        mean, std = (np.broadcast_to(value, shape[2]).astype(float) for value in (self.mean, self.std))
        images = keras.Input(shape, name="images")
        normalize = keras.layers.Rescaling(
            (1 / std).tolist(), (-mean / std).tolist(), dtype="float32", name="normalize"
        )
        return images, normalize(images)

    def finish(self, images: keras.KerasTensor, x: keras.KerasTensor, imagenet: bool, initializer: Any) -> keras.Model:
        """Adds the pooling and the classifier to the features `x`."""
        if self.include_top or self.pooling == "avg":
            x = keras.layers.GlobalAveragePooling2D(name="pool")(x)
        elif self.pooling == "max":
            x = keras.layers.GlobalMaxPooling2D(name="pool")(x)
        if self.include_top:
            classes = self.classes or (1000 if imagenet else 10)
            x = keras.layers.Dense(classes, kernel_initializer=initializer, name="logits")(x)
            x = keras.layers.Activation(self.classifier_activation, dtype="float32", name="predictions")(x)
        return keras.Model(images, x, name=self.name)
