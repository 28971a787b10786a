"""The unit of every ResNet in the two papers."""

from typing import Any

import keras

from keras_fractal.errors import check_choice, check_range
from keras_fractal.layers.chain import Run, build_layers, convolution, running
from keras_fractal.layers.initializers import He
from keras_fractal.layers.kernels import Tensor
from keras_fractal.layers.norm import BatchNorm
from keras_fractal.layers.weights import frozen_parts, refreeze

# What comes before the first convolution, after the last one, and after the addition.
# "n" is batch norm and "r" is ReLU; between convolutions there is always "nr".
PLACEMENTS = {
    "original": ("", "n", "r"),
    "bn_after_add": ("", "", "nr"),
    "relu_before_add": ("", "nr", ""),
    "relu_preactivation": ("r", "n", ""),
    "full_preactivation": ("nr", "", ""),
}
VERSIONS = {1: "original", 1.5: "original", 2: "full_preactivation"}
SHORTCUTS = ("A", "B", "C", None)


def activation(code: str, **kwargs: Any) -> list[keras.layers.Layer]:
    """The layers that a code from `PLACEMENTS` stands for."""
    return [{"n": BatchNorm, "r": keras.layers.ReLU}[letter](**kwargs) for letter in code]


@keras.saving.register_keras_serializable("keras_fractal")
class ResidualUnit(keras.layers.Layer):
    """A residual function plus a shortcut.

    Args:
        filters: Width of the 3x3 convolutions. A bottleneck puts out four times as many channels.
        strides: 2 halves the map.
        version: 1 is the original unit; 1.5 strides a bottleneck on its 3x3 convolution rather than
            its first; 2 does so too, and puts batch norm and ReLU before each convolution.
        bottleneck: 1x1, 3x3 and 1x1 convolutions, instead of two 3x3.
        shortcut: Where the shape changes, "A" subsamples and pads with zeros and "B" projects. "C"
            always projects. `None` leaves the shortcut out, as in a plain network.
        placement: Where batch norm and ReLU go, if not as in `version`: "original", "bn_after_add",
            "relu_before_add", "relu_preactivation" or "full_preactivation".
        shortcut_scale: A constant factor on the shortcut.
        residual_scale: A constant factor on the residual function.
        preactivate: False when the input is already activated, as after a network's stem.
        seed: Seed of the initial weights.

    Example:
        >>> y = ResidualUnit(32, strides=2, version=2)(keras.Input((32, 32, 16)))
    """

    def __init__(
        self,
        filters: int,
        strides: int = 1,
        version: float = 1,
        bottleneck: bool = False,
        shortcut: str | None = "B",
        placement: str | None = None,
        shortcut_scale: float = 1.0,
        residual_scale: float = 1.0,
        preactivate: bool = True,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        frozen = kwargs.pop("frozen_parts", ())
        super().__init__(**kwargs)
        check_range("filters", filters, 1)
        check_range("strides", strides, 1)
        check_choice("version", version, VERSIONS)
        check_choice("shortcut", shortcut, SHORTCUTS)
        self.placement = placement or VERSIONS[version]
        check_choice("placement", self.placement, PLACEMENTS)
        self.filters, self.strides, self.version, self.bottleneck = filters, strides, version, bottleneck
        self.shortcut, self.shortcut_scale, self.residual_scale = shortcut, shortcut_scale, residual_scale
        self.preactivate, self.seed = preactivate, seed
        self._frozen_parts = tuple(frozen)

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        before, tail, after = PLACEMENTS[self.placement]
        dtype = self.dtype_policy
        plan = [(self.filters, 3), (self.filters, 3)]
        if self.bottleneck:
            plan = [(self.filters, 1), (self.filters, 3), (4 * self.filters, 1)]
        width, channels = plan[-1][0], input_shape[-1] or 0
        strided = int(self.bottleneck and self.version > 1)

        def conv(index: int, width: int, size: int, stride: int) -> list[keras.layers.Layer]:
            he = He(None if self.seed is None else self.seed + index)
            return convolution(width, size, he, stride, dtype=dtype)

        residual = []
        for i, (filters, size) in enumerate(plan):
            residual += conv(i, filters, size, self.strides if i == strided else 1)
            residual += activation("nr" if i + 1 < len(plan) else tail, dtype=dtype)

        reshapes = self.strides > 1 or channels != width
        projects = self.shortcut == "C" or (self.shortcut == "B" and reshapes)
        skip = []
        if projects:
            skip = conv(len(plan), width, 1, self.strides) + activation(tail[:1], dtype=dtype)
        elif self.shortcut and reshapes:
            check_range("filters", width, channels, why=", the input's width, for shortcut A")
            # Read as channels-first, the last two axes are the ones that this layer pads.
            pad = keras.layers.ZeroPadding2D(((0, 0), (0, width - channels)), "channels_first", dtype=dtype)
            skip = [keras.layers.MaxPooling2D(1, self.strides, dtype=dtype), pad]

        # A projection takes the pre-activated input; an identity takes it untouched.
        first = activation(before if self.preactivate else "", dtype=dtype)
        self.shared = first if projects else []
        self.residual = ([] if projects else first) + residual + self._scale(self.residual_scale)
        self.skip = skip + self._scale(self.shortcut_scale)
        self.merged = activation(after, dtype=dtype)
        self.compute_output_spec(keras.KerasTensor(input_shape))
        refreeze(self, self._frozen_parts)

    def _scale(self, factor: float) -> list[keras.layers.Layer]:
        return [] if factor == 1 else [keras.layers.Rescaling(factor, dtype=self.dtype_policy)]

    def connect(self, x: Any, run: Run, lesioned: bool = False) -> Any:
        """The layer's wiring, with `run` applying its parts. If it is `lesioned`, only the shortcut is left."""
        x = run(self.shared, x)
        if lesioned:
            return run(self.merged, run(self.skip, x)) if self.shortcut else None
        y = run(self.residual, x)
        return run(self.merged, y + run(self.skip, x) if self.shortcut else y)

    def call(self, x: Tensor, training: bool = False) -> Tensor:
        with running(self, training) as run:
            return self.connect(x, run)

    def compute_output_spec(self, x: keras.KerasTensor, *args: Any, **kwargs: Any) -> keras.KerasTensor:
        return keras.KerasTensor(self.connect(x, build_layers).shape, self.compute_dtype)

    def get_config(self) -> dict[str, Any]:
        names = ["filters", "strides", "version", "bottleneck", "shortcut", "placement"]
        names += ["shortcut_scale", "residual_scale", "preactivate", "seed"]
        return (
            super().get_config() | {name: getattr(self, name) for name in names} | {"frozen_parts": frozen_parts(self)}
        )
