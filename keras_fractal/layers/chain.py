"""Layers in a row, and the convolutions that the networks put in them."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import keras
from keras import ops

from keras_fractal.errors import UsageError
from keras_fractal.layers.kernels import Tensor
from keras_fractal.layers.norm import BatchNorm
from keras_fractal.layers.spatial import Conv
from keras_fractal.layers.weights import frozen_parts, refreeze

Layers = Sequence[keras.layers.Layer]
Run = Callable[[Layers, Any], Any]
"""Applies layers in order to a value. Export, extraction and costing each bring their own."""


def run_layers(layers: Layers, x: Tensor, training: bool = False) -> Tensor:
    """Calls the layers in order."""
    for layer in layers:
        x = layer(x, training=training)
    return x


@contextlib.contextmanager
def running(layer: keras.layers.Layer, training: bool) -> Iterator[Run]:
    """Yields how a layer applies its parts during its call. When it is frozen, they act as at inference."""
    yield functools.partial(run_layers, training=True) if training and layer.trainable else infer_layers
    if training:
        # Keras hands the last `training` that any part was given on to all the layers that follow.
        layer._get_call_context().set_value("training", True)


def with_norms(layers: Layers) -> Iterator[tuple[keras.layers.Layer, BatchNorm | None]]:
    """The layers in order. A convolution takes with it the batch norm that follows it."""
    queue = list(layers)
    while queue:
        layer = queue.pop(0)
        yield layer, queue.pop(0) if isinstance(layer, Conv) and queue and isinstance(queue[0], BatchNorm) else None


def infer_layers(layers: Layers, x: Tensor) -> Tensor:
    """`run_layers` outside training. Batch norm scales the kernel, where that is smaller than the output.

    TensorFlow then fuses the shift, a shortcut's addition and the ReLU into the convolution. A batch
    norm whose `call` was replaced, as `calibrate` does, is always called.
    """
    for layer, norm in with_norms(layers):
        if norm and "call" not in vars(norm) and _pixels(x) >= math.prod(layer.kernel.shape[:3]):
            values = x, layer.kernel, *norm.affine(layer.bias)
            x, kernel, factor, shift = (ops.cast(value, layer.compute_dtype) for value in values)
            x = layer.convolution_op(x, kernel * factor) + shift
        else:
            x = run_layers([layer, norm] if norm else [layer], x)
    return x


def _pixels(x: Tensor) -> int:
    # Guessing an open batch too small costs a large one little, but the reverse slows a single image.
    return math.prod(size or guess for size, guess in zip(x.shape, (2, 32, 32), strict=False))


def build_layers(layers: Layers, x: keras.KerasTensor) -> keras.KerasTensor:
    """Builds the layers in order and returns the symbolic result."""
    for layer in layers:
        if not layer.built:
            # A layer without a `build` of its own builds its parts by being called.
            if type(layer).build is keras.layers.Layer.build:
                layer(x)
            else:
                layer.build(x.shape)
        x = layer.compute_output_spec(x)
    return x


def check_channels_last() -> None:
    """Refuses Keras' other data format."""
    if keras.config.image_data_format() != "channels_last":
        raise UsageError('These networks take channels last. Call keras.config.set_image_data_format("channels_last").')


def convolution(
    width: int, size: int, initializer: Any, stride: int = 1, bias: bool = False, **kwargs: Any
) -> list[keras.layers.Layer]:
    """A convolution that is padded equally on both sides as in Caffe and PyTorch."""
    check_channels_last()
    # With a stride, "same" pads one side only, which shifts the map by a pixel.
    pad = [keras.layers.ZeroPadding2D(size // 2, **kwargs)] if stride > 1 and size > 1 else []
    padding = "same" if stride == 1 else "valid"
    return [
        *pad,
        Conv(width, size, stride, padding, use_bias=bias, kernel_initializer=initializer, **kwargs),
    ]


@keras.saving.register_keras_serializable("keras_fractal")
class Chain(keras.layers.Layer):
    """Applies `steps`, a list of layers, one after the other. A `stem` comes before a network's first block."""

    def __init__(self, steps: Layers, stem: bool = False, **kwargs: Any) -> None:
        frozen = kwargs.pop("frozen_parts", ())
        super().__init__(**kwargs)
        self.steps, self.stem = list(steps), stem
        self._frozen_parts = tuple(frozen)

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        build_layers(self.steps, keras.KerasTensor(input_shape))
        refreeze(self, self._frozen_parts)

    def connect(self, x: Any, run: Run) -> Any:
        """The layer's wiring, with `run` applying its parts."""
        return run(self.steps, x)

    def call(self, x: Tensor, training: bool = False) -> Tensor:
        with running(self, training) as run:
            return self.connect(x, run)

    def compute_output_spec(self, x: keras.KerasTensor, *args: Any, **kwargs: Any) -> keras.KerasTensor:
        return self.connect(x, build_layers)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {
            "steps": keras.saving.serialize_keras_object(list(self.steps)),
            "stem": self.stem,
            "frozen_parts": frozen_parts(self),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        config = {"stem": config["name"] == "stem"} | config  # Format 1 marked a stem only by its name.
        return cls(**config | {"steps": keras.saving.deserialize_keras_object(config["steps"])})
