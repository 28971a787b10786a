"""The output of a network's frozen stages, computed once for each image in place of once in each epoch."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Iterator

import keras
import numpy as np
from keras import ops

from keras_fractal.config.plan import Plan
from keras_fractal.data.batches import Batches
from keras_fractal.data.dataset import Dataset
from keras_fractal.data.prefetch import chunks, prefetch
from keras_fractal.data.store import Store
from keras_fractal.layers.chain import infer_layers
from keras_fractal.models.columns import replay
from keras_fractal.models.compiling import compiled, in_batches
from keras_fractal.models.parts import stages_of
from keras_fractal.progress import progress

# Past this much room in the temporary folder, the frozen stages run in every step.
MAX_BYTES = 5e9
BATCH = 16


class Features:
    """What the first `frozen` stages of `model` make of the images. It is computed at first use, and kept on disk."""

    def __init__(self, model: keras.Model, frozen: int, batches: Batches) -> None:
        self.model, self.end, self.batches = model, stages_of(model)[frozen - 1].output, batches

    @functools.cached_property
    def stores(self) -> dict[str, Store]:
        """Those of "train", and if they exist of "mirrored" and "validation"."""

        def run(images: np.ndarray) -> np.ndarray:
            return ops.cast(replay(self.model, ops.cast(images, "float32"), infer_layers, end=self.end), "float16")

        function, dataset = compiled(self.model, run), self.batches.dataset
        wanted = {"train": self.batches.in_order("train", BATCH)}
        if self.batches.mirror:
            wanted["mirrored"] = (images[:, :, ::-1] for images in self.batches.in_order("train", BATCH))
        if "validation" in dataset.held_out:
            wanted["validation"] = self.batches.in_order("validation", BATCH)
        stores = {name: Store() for name in wanted}
        with progress(None, "Frozen stages", _count(dataset, self.batches.mirror)) as shown:
            for name, images in wanted.items():
                for outputs in in_batches(function, images, BATCH):
                    for output in outputs:
                        stores[name].append(output.tobytes())
                    shown.update(len(outputs))
        return stores

    def read(self, places: Iterable[tuple[str, int]]) -> np.ndarray:
        """The features at some pairs of a store's name and an image's number."""
        content = b"".join(self.stores[name][index] for name, index in places)
        return np.frombuffer(content, "float16").reshape(-1, *self.end.shape[1:])


@dataclasses.dataclass(frozen=True, kw_only=True)
class KeptBatches(Batches):
    """The same batches, with each image's `features` in its place."""

    features: Features

    def at(self, step: int, share: slice = slice(None)) -> tuple[np.ndarray, np.ndarray]:
        indices, flips = self.choose(step, share)
        places = zip(np.where(flips, "mirrored", "train").tolist(), indices.tolist(), strict=True)
        return self.features.read(places), self.dataset.train.labels[indices].astype("int32")

    def in_order(self, name: str, size: int, indices: np.ndarray | None = None) -> Iterator[np.ndarray]:
        indices = np.arange(len(self.features.stores[name])) if indices is None else indices
        parts = chunks(indices, size)
        return prefetch(lambda part: self.features.read((name, index) for index in part), parts, 1)


def keep(model: keras.Model, plan: Plan, batches: Batches, shared: dict[int, Features]) -> Batches:
    """`batches`, or kept features in their place where those would repeat and fit. Trials of a search have `shared`."""
    repeats = plan.augment == "none" or (plan.augment == "crop" and plan.min_area == 1)
    if not plan.frozen or not repeats or plan.mixup or plan.cutmix:
        return batches
    each = 2 * math.prod(stages_of(model)[plan.frozen - 1].output.shape[1:])
    if each * _count(batches.dataset, plan.mirror) > MAX_BYTES:
        return batches
    return KeptBatches(**vars(batches), features=shared.setdefault(plan.frozen, Features(model, plan.frozen, batches)))


def _count(dataset: Dataset, mirror: bool) -> int:
    return len(dataset.train) * (1 + mirror) + len(dataset.held_out.get("validation", ()))
