"""Where a run's first weights come from, and the model that starts with them."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import keras

from keras_fractal.config.network import arguments
from keras_fractal.config.plan import Plan, Values
from keras_fractal.config.settings import NETWORK
from keras_fractal.data.dataset import Dataset
from keras_fractal.errors import UsageError
from keras_fractal.models import pretrained
from keras_fractal.models.parts import classifier_of
from keras_fractal.models.registry import build
from keras_fractal.runs.folder import RunFolder
from keras_fractal.runs.run import Run

# Settings that change no weight's shape or meaning, and so may differ from an earlier run's.
REGULARISERS = {"local_drop", "global_drop", "dropout"}


@dataclasses.dataclass(frozen=True)
class Origin:
    """Nowhere, timm's weights, or an earlier run."""

    timm: str | None = None
    run: Run | None = None

    @classmethod
    def find(cls, weights: str) -> "Origin":
        """Reads the setting `weights`."""
        if not weights or pretrained.is_timm(weights):
            return cls(timm=weights or None)
        path = Path(weights).expanduser()
        folder = RunFolder(path.parent if path.name == "model.keras" else path)
        if not (folder.model.is_file() and folder.config.is_file()):
            raise UsageError(
                "`weights` must be `imagenet`, a timm .safetensors file, a finished run folder, or the model.keras "
                f"inside one. Received: {weights!r}."
            )
        return cls(run=Run(folder.path))

    @property
    def channels(self) -> int | None:
        """The channels that the weights expect."""
        return self.run.view.shape[2] if self.run else 3 if self.timm else None

    def inherit(self, given: Values) -> Values:
        """Adds the network and the image size of an earlier run to what was given, and its data if none was."""
        if not self.run:
            return given
        earlier = self.run.plan
        if earlier.differences(given).keys() & {"model", *NETWORK} - REGULARISERS:
            raise UsageError(f"The model settings differ from those of {self.run.folder.path}. Leave them out.")
        names = () if "data" in given else ("data", "archives", "train_split", "folders")
        data = {name: getattr(earlier, name) for name in names}
        return {"model": earlier.model, **earlier.network, "image_size": earlier.image_size} | data | given

    def is_lengthened_by(self, values: Values) -> bool:
        """Whether `values` ask for the earlier run itself, with more epochs and perhaps another rate."""
        if not self.run or values.get("epochs", 0) <= self.run.plan.epochs:
            return False
        return self.run.plan.differences(values).keys() <= {"weights", "epochs", "learning_rate"}

    def build_model(self, plan: Plan, dataset: Dataset) -> keras.Model:
        """The float32 model with which a run starts. Its classifier is new unless the classes are the same."""
        scaling = self.run.config if self.run else dataset
        model = build_planned(plan, dataset, scaling.mean, scaling.std, self.timm)
        classifier = classifier_of(model)
        same_classes = self.run and self.run.class_names == dataset.class_names
        if self.run:
            for new, old in zip(_weighted(model), _weighted(self.run.model), strict=True):
                if new is not classifier or same_classes:
                    new.set_weights(old.get_weights())
        if classifier and plan.weights and not same_classes:
            # A classifier of zeros sends no noise into the trained layers.
            classifier.set_weights([0 * weight for weight in classifier.get_weights()])
        return model


def build_planned(
    plan: Plan, dataset: Dataset, mean: Sequence[float], std: Sequence[float], weights: str | None = None
) -> keras.Model:
    """The network of a plan, for these images."""
    ends = {"input_shape": dataset.view.shape, "classes": len(dataset.class_names), "mean": mean, "std": std}
    return build(plan.model, weights=weights, seed=plan.seed, **ends, **arguments(plan.values()))


def _weighted(model: keras.Model) -> list[keras.layers.Layer]:
    return [layer for layer in model.layers if layer.weights]
