"""Makes the model, the images and the batches that settings describe."""

import dataclasses
from pathlib import Path
from typing import Any

import keras

from keras_fractal.data.batches import Batches
from keras_fractal.data.dataset import Dataset, load
from keras_fractal.data.sources import Source
from keras_fractal.errors import UsageError
from keras_fractal.models import pretrained
from keras_fractal.models.fractal import Fractal
from keras_fractal.models.registry import build, configure
from keras_fractal.models.resnet import ResNet
from keras_fractal.training.folder import RunFolder
from keras_fractal.training.settings import Network, Settings

# Settings that change no weight's shape or meaning, and so may differ from an earlier run's.
REGULARISERS = ("local_drop", "global_drop", "dropout")


def describe(network: Network) -> Fractal | ResNet:
    """The family with its arguments, checked but not built."""
    try:
        return configure(network.name(), **network.arguments())[0]
    except TypeError as error:
        raise UsageError(str(error).split(" Valid arguments")[0]) from error


@dataclasses.dataclass(frozen=True)
class Origin:
    """Where a run's first weights come from: nowhere, timm, or an earlier run."""

    timm: str | None = None
    run: RunFolder | None = None

    @classmethod
    def find(cls, weights: str | None) -> "Origin":
        """Reads the setting `weights`."""
        if not weights or pretrained.is_timm(weights):
            return cls(timm=weights)
        path = Path(weights).expanduser()
        run = RunFolder(path.parent if path.name == "model.keras" else path)
        if not (run.model.is_file() and run.config.is_file()):
            raise UsageError(
                "`weights` must be `imagenet`, a timm .safetensors file, a finished run folder, or the model.keras "
                f"inside one. Received: {weights!r}."
            )
        return cls(run=run)

    @property
    def image_size(self) -> list[int] | None:
        """The height and width that an earlier run saw."""
        return self.run.read_config()["input_shape"][:2] if self.run else None

    @property
    def channels(self) -> int | None:
        """The channels that the weights expect."""
        return self.run.read_config()["input_shape"][2] if self.run else 3 if self.timm else None

    def adopt(self, settings: Settings) -> Settings:
        """Takes over the network of the weights."""
        if not self.run:
            unnamed = self.timm and not (settings.model or settings.depth)
            return dataclasses.replace(settings, model="resnet18") if unnamed else settings
        stored = Settings(**self.run.read_config()["settings"])
        network = {field.name: getattr(stored, field.name) for field in dataclasses.fields(Network)}
        adopted = dataclasses.replace(settings, **network | {k: v for k, v in settings.given().items() if k in network})
        no_rates: dict[str, Any] = dict.fromkeys(REGULARISERS)
        if describe(dataclasses.replace(adopted, **no_rates)) != describe(dataclasses.replace(stored, **no_rates)):
            raise UsageError(
                f"The model settings differ from those of {self.run.path}. Leave them out to use that run's."
            )
        return adopted


def build_model(settings: Settings, dataset: Dataset) -> keras.Model:
    """The float32 model with which a run starts. Its classifier is new unless the classes are the same."""
    origin = Origin.find(settings.weights)
    arguments: dict[str, Any] = settings.arguments() | {"seed": settings.seed, "mean": dataset.mean, "std": dataset.std}
    earlier = origin.run.read_config() if origin.run else {}
    arguments |= {name: earlier[name] for name in ("mean", "std") if earlier}
    shape, classes = dataset.view.shape, len(dataset.class_names)
    model = build(settings.name(), weights=origin.timm, input_shape=shape, classes=classes, **arguments)
    head = model.get_layer("logits")
    if origin.run:
        for layer in origin.run.load_model().layers:
            if layer.weights and (layer.name != head.name or earlier["class_names"] == dataset.class_names):
                model.get_layer(layer.name).set_weights(layer.get_weights())
    if settings.weights and earlier.get("class_names") != dataset.class_names:
        # A classifier of zeros sends no noise into the trained layers.
        head.set_weights([0 * weight for weight in head.get_weights()])
    return model


def check_network(settings: Settings) -> None:
    """Refuses resolved settings whose network cannot be built, before any image is decoded."""
    describe(settings).check(settings.size)


def load_dataset(settings: Settings, source: Source) -> Dataset:
    """Decodes the images as resolved settings and their first weights need them."""
    channels = Origin.find(settings.weights).channels
    return load(source, settings.size, settings.crop or 1.0, settings.augment == "crop", channels)


def make_batches(settings: Settings, dataset: Dataset) -> Batches:
    """The training batches of resolved settings."""
    names = ("seed", "augment", "shift", "min_area", "mirror")
    return Batches(dataset, settings.batch_size or 0, **{name: getattr(settings, name) for name in names})
