"""Every setting of a run, declared once. Flags, `config.json` and tuning follow from these fields."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from keras_fractal.errors import UsageError, check_range
from keras_fractal.fields import Checked, setting

Numbers = float | tuple[Any, ...]
"""One number, or several in a row."""


@dataclasses.dataclass(frozen=True)
class Network(Checked):
    """The settings that go to `build`, which checks them."""

    model: str | None = setting("A family (fractal, resnet, plain) or a preset such as resnet18. Default: fractal.")
    B: int | None = setting("FractalNet: blocks.")
    C: int | None = setting("FractalNet: columns.")
    widths: Numbers | None = setting("Channels of each block or stage, such as 64,128,256.")
    local_drop: Numbers | None = setting("FractalNet: probability that a join drops an input.")
    global_drop: float | None = setting("FractalNet: share of the steps that train a single column.")
    dropout: Numbers | None = setting("FractalNet: one rate, or one for each block.")
    dropout_at: str | None = setting("FractalNet: in each `unit`, or once for each `block`.")
    pool: str | None = setting("FractalNet: `before_join` or `after_join`.")
    last_pool: bool | None = setting("FractalNet: whether the last block pools too.")
    stem: str | None = setting("FractalNet: layers before the first block; `none`, `conv`, `pool` or `imagenet`.")
    initializer: str | None = setting("FractalNet: `glorot` or `dirac`.")
    depth: int | None = setting("ResNet: layers.")
    version: float | None = setting("ResNet: 1, 1.5 or 2.")
    layout: str | None = setting("ResNet: `cifar` or `imagenet`, for a depth that fits both.")
    bottleneck: bool | None = setting("ResNet: selects the unit, for a depth that fits both.")
    shortcut: str | None = setting("ResNet: A, B or C.")
    placement: str | None = setting("ResNet: the order of batch norm and ReLU, such as `relu_before_add`.")
    shortcut_scale: float | None = setting("ResNet: a constant factor on every shortcut.")
    residual_scale: float | None = setting("ResNet: a constant factor on every residual function.")

    def name(self) -> str:
        """`build`'s first argument."""
        return self.model or ("resnet" if self.depth or self.version else "fractal")

    def arguments(self) -> dict[str, Any]:
        """`build`'s keyword arguments."""
        names = [field.name for field in dataclasses.fields(Network) if field.name != "model"]
        return {name: None if value == "none" else value for name, value in self.given().items() if name in names}


@dataclasses.dataclass(frozen=True)
class Settings(Network):
    """The settings of a run. The recipe fills in those left at `None`."""

    weights: str | None = setting(
        "Start from `imagenet`, a timm .safetensors file, or an earlier run or its model.keras."
    )

    data: str = setting("A folder of images, a tensorflow-datasets name, or `digits`.", "digits", free=True)
    archives: str | None = setting("A folder with the archives that tensorflow-datasets would download.", free=True)
    train_split: str = setting("The tensorflow-datasets split to train on, such as train+extra.", "train")
    val_fraction: float | None = setting(
        "Share held out if there is no validation split. Default: 0.1, at most 5,000 images.", range=(0.0, 0.5)
    )
    test_fraction: float | None = setting(
        "Share held out for the test if there are no splits. The same default.", range=(0.0, 0.4)
    )
    train_examples: int | None = setting(
        "Train on only about this many images, in equal shares of each class.", range=(2,)
    )
    image_size: Numbers | None = setting("The model's input: a side, or height,width.")
    crop: float | None = setting(
        "Share of each side that is kept when an image is resized outside training.", range=(0.1, 1)
    )
    augment: str | None = setting(
        "Shifts padded with the mean or by reflection, or random resized crops.",
        choices=("none", "shift", "reflect", "crop"),
    )
    shift: int | None = setting("The largest shift, in pixels.", range=(0, 256))
    min_area: float | None = setting("The smallest share of an image that a random crop covers.", range=(0.01, 1))
    mirror: bool | None = setting("Mirror images. By default off for digits, letters and left/right classes.")

    recipe: str = setting(
        "Short and strong, or as published. Any setting given overrides it.", "fast", choices=("fast", "paper")
    )
    epochs: int | None = setting("Passes over the training images.", range=(1,))
    batch_size: int | None = setting("Images in a step, over all devices.", range=(2, 2**16))
    optimizer: str | None = setting("The update rule.", choices=("muon", "sgd", "adam"))
    learning_rate: float | None = setting("The peak learning rate.", range=(0.0,))
    schedule: str | None = setting("How the rate falls.", choices=("linear", "halving", "quarters", "thirds"))
    warmup_steps: int | None = setting("Steps before the peak rate.", range=(0,))
    weight_decay: float | None = setting("L2 decay, added to the gradient.", range=(0.0, 1))
    label_smoothing: float | None = setting("Share of each label that is spread over all classes.", range=(0.0, 0.9))
    keep: str = setting(
        "The epoch that becomes the model: the last, or the best on validation.", "last", choices=("last", "best")
    )
    seed: int = setting("Seed of the weights, the data order and every random mask.", 0, range=(0, 2**31 - 1))

    precision: str = setting(
        "`auto` takes 16 bits where the hardware gains from them.",
        "auto",
        choices=("auto", "float32", "bfloat16", "float16", "mixed_bfloat16", "mixed_float16"),
        free=True,
    )
    xla: bool | None = setting("Compile with XLA. By default on for GPUs and off for CPUs.", free=True)
    strategy: str = setting(
        "`auto` uses every GPU, and TF_CONFIG if it is set.",
        "auto",
        choices=("auto", "single", "mirrored", "multi_worker"),
        free=True,
    )
    virtual_devices: int | None = setting("Split the CPU into this many devices.", range=(1, 64), free=True)
    steps_per_call: int = setting("Steps between returns to Python.", 1, range=(1, 1000), free=True)
    checkpoint_minutes: float = setting("Time between checkpoints, besides each epoch's.", 5.0, range=(0.0,), free=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.image_size is not None:
            if len(self.size) != 2:
                raise UsageError(f"`image_size` must be a side, or height,width. Received: {self.image_size}.")
            for side in self.size:
                check_range("image_size", side, 4, 4096)

    @property
    def size(self) -> tuple[Any, ...]:
        """The height and the width of `image_size`."""
        return self.image_size if isinstance(self.image_size, tuple) else (self.image_size,) * 2

    def differences(self, stored: Mapping[str, Any]) -> list[str]:
        """Names each setting that would make this another run than the `stored` one."""
        then = vars(Settings(**stored))
        fixed = [field.name for field in dataclasses.fields(self) if not field.metadata.get("free")]
        return [
            f"{name} was {then[name]}, now {getattr(self, name)}" for name in fixed if then[name] != getattr(self, name)
        ]
