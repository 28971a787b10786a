"""ResNets and their plain twins (He et al., arXiv 1512.03385 and 1603.05027)."""

import dataclasses
from collections.abc import Sequence

import keras

from keras_fractal.errors import UsageError, check_choice, check_range
from keras_fractal.layers import Chain, Glorot, He, ResidualUnit
from keras_fractal.layers.residual import PLACEMENTS, VERSIONS, activation
from keras_fractal.models.parts import Ends, add_stem, seeds, spread

# Depth: units in each stage, and whether they are bottlenecks.
IMAGENET = {
    18: ((2, 2, 2, 2), False),
    34: ((3, 4, 6, 3), False),
    50: ((3, 4, 6, 3), True),
    101: ((3, 4, 23, 3), True),
    152: ((3, 8, 36, 3), True),
    200: ((3, 24, 36, 3), True),
}
MAX_DEPTH = 1202
CIFAR_BOTTLENECKS = (164, 1001)


@dataclasses.dataclass(frozen=True)
class ResNet:
    """A ResNet. With only `depth` and `version` given, it is the papers' network of that depth.

    Attributes:
        depth: For CIFAR, 6n+2 with basic units or 9n+2 with bottlenecks, up to 1202. For ImageNet,
            18, 34, 50, 101, 152 or 200.
        version: 1, 1.5 or 2; see `ResidualUnit`.
        layout: "cifar" or "imagenet", for a depth that fits both.
        bottleneck: Selects the unit, for a CIFAR depth that fits both.
        widths: Width of the 3x3 convolutions in each stage. The stem has the first.
        shortcut: "A", "B" or "C". By default A for basic CIFAR networks and B for the others.
        placement: One of the five orders of batch norm and ReLU; see `ResidualUnit`.
        shortcut_scale: A constant factor on every shortcut.
        residual_scale: A constant factor on every residual function.
        seed: Seed of the initial weights.
    """

    depth: int = 20
    version: float = 1
    layout: str | None = None
    bottleneck: bool | None = None
    widths: Sequence[int] | None = None
    shortcut: str | None = None
    placement: str | None = None
    shortcut_scale: float = 1.0
    residual_scale: float = 1.0
    seed: int | None = None

    def __post_init__(self) -> None:
        check_range("depth", self.depth, 8, MAX_DEPTH)
        check_choice("version", self.version, VERSIONS)
        check_choice("layout", self.layout, (None, "cifar", "imagenet"))
        check_choice("placement", self.placement, (None, *PLACEMENTS))
        if self.plan(self.depth) is None:
            valid = [depth for depth in range(8, MAX_DEPTH + 1) if self.plan(depth)]
            raise UsageError(
                "`depth` must be 6n+2 (basic) or 9n+2 (bottleneck) for the CIFAR layout, or one of "
                f"{', '.join(map(str, IMAGENET))} for ImageNet's. Received: {self.depth}. "
                f"The nearest valid value is {min(valid, key=lambda depth: abs(depth - self.depth))}."
            )

    def plan(self, depth: int) -> tuple[Sequence[int], bool] | None:
        """The units in each stage and whether they are bottlenecks, if `depth` is possible."""
        if self.layout != "cifar" and depth in IMAGENET and self.bottleneck in (None, IMAGENET[depth][1]):
            return IMAGENET[depth]
        if self.layout != "imagenet":
            for bottleneck in (True, False) if depth in CIFAR_BOTTLENECKS else (False, True):
                units, rest = divmod(depth - 2, 9 if bottleneck else 6)
                if not rest and self.bottleneck in (None, bottleneck):
                    return (units,) * 3, bottleneck
        return None

    def choose_shortcut(self, default: str) -> str | None:
        """The shortcut of every unit."""
        return self.shortcut or default

    @property
    def imagenet(self) -> bool:
        """Whether the network is laid out for ImageNet's photographs."""
        return self.plan(self.depth) in IMAGENET.values()

    def complete(self) -> "ResNet":
        """The same network, with all that follows from its depth and version written out."""
        _, bottleneck = self.plan(self.depth) or ((), False)
        published = (64, 128, 256, 512) if self.imagenet else (16, 32, 64)
        return dataclasses.replace(
            self,
            layout="imagenet" if self.imagenet else "cifar",
            bottleneck=bottleneck,
            widths=published if self.widths is None else self.widths,
            shortcut=self.choose_shortcut("B" if self.imagenet or bottleneck else "A"),
            placement=self.placement or VERSIONS[self.version],
        )

    def check(self, size: Sequence[int | None]) -> None:
        """Refuses widths that do not fit the stages. Any `size` of image will do."""
        for width in self.block_widths():
            check_range("widths", width, 1)

    def block_widths(self) -> list[int]:
        """The width of each stage."""
        return spread("widths", self.complete().widths, 4 if self.imagenet else 3, "stage")

    def assemble(self, ends: Ends) -> keras.Model:
        """Builds the network."""
        stages, bottleneck = self.plan(self.depth) or ((), False)
        imagenet, widths, seed = self.imagenet, self.block_widths(), seeds(self.seed)
        images, x = ends.start(imagenet)
        self.check(images.shape[1:3])
        x = add_stem(x, "imagenet" if imagenet else "conv", widths[0], He(next(seed)))
        for stage, (units, width) in enumerate(zip(stages, widths, strict=True), 1):
            for unit in range(1, units + 1):
                x = ResidualUnit(
                    width,
                    strides=2 if unit == 1 and stage > 1 else 1,
                    version=self.version,
                    bottleneck=bottleneck,
                    shortcut=self.complete().shortcut,
                    placement=self.placement,
                    shortcut_scale=self.shortcut_scale,
                    residual_scale=self.residual_scale,
                    preactivate=(stage, unit) != (1, 1),
                    seed=next(seed),
                    name=f"stage{stage}_unit{unit}",
                )(x)
            x = keras.layers.Identity(name=f"stage{stage}")(x)
        if last := PLACEMENTS[self.placement or VERSIONS[self.version]][0]:
            x = Chain(activation(last), name="last_activation")(x)
        return ends.finish(images, x, imagenet, Glorot(next(seed)))


class Plain(ResNet):
    """The same network as `ResNet`, without shortcuts."""

    def choose_shortcut(self, default: str) -> None:
        check_choice("shortcut", self.shortcut, [None])
