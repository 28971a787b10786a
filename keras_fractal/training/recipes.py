"""The recipes: they fill in the settings that the user left open, from the data."""

import dataclasses
import math
from typing import Any

from keras_fractal.data import splitting
from keras_fractal.data.dataset import typical_size
from keras_fractal.data.sources import Source, open_source
from keras_fractal.errors import UsageError
from keras_fractal.models.fractal import Fractal
from keras_fractal.models.parts import STEMS
from keras_fractal.training.network import Origin, describe
from keras_fractal.training.settings import Settings

# Images of one size up to this side are used as they are. Others count as photographs.
MAX_NATIVE_SIDE = 96
LEARNING_RATES = {"muon": 0.06, "sgd": 0.1, "adam": 1e-3}


def open_data(settings: Settings) -> tuple[Settings, Source]:
    """Lists and divides the data, and fills in how."""
    source = open_source(settings.data, settings.archives, settings.train_split)
    fraction = splitting.default_fraction(source)
    settings = dataclasses.replace(_fill(settings, val_fraction=fraction, test_fraction=fraction), data=source.name)
    assert settings.val_fraction is not None and settings.test_fraction is not None
    return settings, splitting.divide(source, settings.val_fraction, settings.test_fraction, settings.train_examples)


def resolve(settings: Settings, source: Source) -> Settings:
    """Fills in every open setting. The result does not depend on the hardware."""
    origin = Origin.find(settings.weights)
    settings = origin.adopt(settings)
    settings = _fill(settings, model=settings.name())
    settings = _images(settings, source, origin)
    if settings.model == "fractal" and not settings.weights:
        settings = _size_network(settings)
    count = len(source.splits["train"])
    settings = (_paper if settings.recipe == "paper" else _fast)(settings, count)
    if settings.keep == "best" and "validation" not in source.splits:
        raise UsageError("`keep` can be `best` only with validation images. Raise `val_fraction`.")
    return settings


def _fill(settings: Settings, **defaults: Any) -> Settings:
    return dataclasses.replace(settings, **{name: v for name, v in defaults.items() if getattr(settings, name) is None})


def _images(settings: Settings, source: Source, origin: Origin) -> Settings:
    height, width, uniform = typical_size(source)
    small = uniform and max(height, width) <= MAX_NATIVE_SIDE
    paper = settings.recipe == "paper"
    size: Any = (height, width)
    if describe(settings).imagenet and (settings.weights or paper or not small):
        # Pretrained filters expect objects of some size, so tiny images are enlarged.
        size = 128 if small and not paper else 224
    elif not small:
        size = min(max(min(height, width), 8), 32 if paper or settings.model != "fractal" else 64)
    settings = _fill(settings, image_size=origin.image_size or size)
    settings = dataclasses.replace(settings, image_size=settings.size)
    native = small and max(settings.size) <= max(height, width)
    settings = _fill(settings, augment=("shift" if paper else "reflect") if native else "crop")
    return _fill(
        settings,
        shift=4 if paper else max(1, round(min(settings.size) / 16)),
        min_area=0.08 if paper else 0.6 if small else 0.35,
        crop=0.875 if paper and not small else 1.0,
        mirror=settings.augment != "none" and source.survives_mirroring(),
    )


def _size_network(settings: Settings) -> Settings:
    side = min(settings.size)
    if isinstance(settings.widths, tuple):
        settings = _fill(settings, B=len(settings.widths))
    if settings.recipe == "paper":
        return _fill(settings, B=min(Fractal.B, (side - 1).bit_length()))
    # The stem brings the map to about 16x16, unless the user's blocks need it larger.
    stem = None if side <= 16 else "pool" if side <= 48 else "imagenet"
    while stem and (math.ceil(side / STEMS[stem]) - 1).bit_length() < (settings.B or 0):
        stem = "pool" if stem == "imagenet" else None
    settings = _fill(settings, stem=stem or "none")
    map_side = math.ceil(side / STEMS.get(settings.stem, 1))
    settings = _fill(settings, B=min(max((map_side - 1).bit_length() - 1, 1), 5), dropout=0.0, initializer="dirac")
    if shallow := (settings.C or Fractal.C) - 1:
        # A short run is over before the deepest column catches up, unless it takes part in most steps.
        settings = _fill(settings, local_drop=(0.5,) * shallow + (0.0,), global_drop=0.3)
    describe(settings).check(settings.size)
    first = 32 if side <= 16 else 64
    return _fill(settings, widths=[min(first << block, 512) for block in range(settings.B or 0)])


def _fast(settings: Settings, count: int) -> Settings:
    batch = 2 ** int(math.log2(2 * math.sqrt(count)))
    if settings.weights:
        settings = _fill(
            settings,
            optimizer="adam",
            epochs=min(max(round(10 * (500 / count) ** 0.4), 3), 20),
            batch_size=min(max(batch, 16), 64, count),
        )
    else:
        settings = _fill(
            settings,
            optimizer="muon",
            epochs=max(round(14 * (45_000 / count) ** 0.25), 8),
            batch_size=min(max(batch, 32), 256, count),
        )
    assert settings.epochs and settings.batch_size and settings.optimizer
    steps = settings.epochs * math.ceil(count / settings.batch_size)
    return _fill(
        settings,
        learning_rate=LEARNING_RATES[settings.optimizer],
        schedule="linear",
        warmup_steps=round(steps * (0.02 if settings.optimizer == "muon" else 0.15)),
        weight_decay=5e-4 if settings.optimizer == "sgd" else 0.0,
        label_smoothing=0.1,
    )


def _paper(settings: Settings, count: int) -> Settings:
    network = describe(settings)
    settings = _fill(settings, optimizer="sgd", label_smoothing=0.0)
    if settings.optimizer != "sgd":
        settings = _fill(settings, learning_rate=LEARNING_RATES[str(settings.optimizer)])
    if network.imagenet:
        return _fill(
            settings, epochs=90, batch_size=256, learning_rate=0.1, schedule="thirds", warmup_steps=0, weight_decay=1e-4
        )
    if isinstance(network, Fractal):
        epochs = 20 if "svhn" in settings.data.lower() else 400
        return _fill(
            settings,
            epochs=epochs,
            batch_size=100,
            learning_rate=0.02,
            schedule="halving",
            warmup_steps=0,
            weight_decay=0.0,
        )
    # The paper counts 64,000 steps of 128 images.
    epochs, warmup = round(64_000 / math.ceil(count / 128)), 400 if network.depth >= 110 else 0
    return _fill(
        settings,
        epochs=epochs,
        batch_size=128,
        learning_rate=0.1,
        schedule="quarters",
        warmup_steps=warmup,
        weight_decay=1e-4,
    )
