"""Augmented training batches. Each depends only on the seed and the step, so a run can resume anywhere."""

import dataclasses
import functools
import math
from collections.abc import Iterator

import numpy as np
from PIL import Image

from keras_fractal.data.dataset import Dataset
from keras_fractal.data.decoding import to_pillow
from keras_fractal.data.prefetch import chunks, prefetch


@dataclasses.dataclass(frozen=True)
class Batches:
    """The training batches of a run.

    Attributes:
        dataset: The images.
        size: The global batch. An epoch's last batch is filled from its first.
        seed: Seed of the order and the augmentation.
        augment: "none"; "shift", which pads with the mean colour; "reflect", which pads by
            reflection; or "crop", a random box of the image, resized.
        shift: The largest shift in pixels.
        min_area: The smallest share of an image that a crop covers.
        mirror: Whether each image is mirrored in every second epoch.
    """

    dataset: Dataset
    size: int
    seed: int = 0
    augment: str = "none"
    shift: int = 0
    min_area: float = 1.0
    mirror: bool = False

    @property
    def per_epoch(self) -> int:
        """The number of steps in an epoch."""
        return math.ceil(len(self.dataset.train) / self.size)

    def choose(self, step: int, share: slice) -> tuple[np.ndarray, np.ndarray]:
        """The numbers of a step's images, and whether each is mirrored."""
        epoch, position, count = *divmod(step, self.per_epoch), len(self.dataset.train)
        indices = _permutation(self.seed, epoch, count).take(position * self.size + np.arange(self.size), mode="wrap")
        flips = (_permutation(self.seed, -1, count)[indices] + epoch) % 2 == 1
        return indices[share], flips[share] & self.mirror

    def at(self, step: int, share: slice = slice(None)) -> tuple[np.ndarray, np.ndarray]:
        """The uint8 images and the labels of a step, or a replica's share of them."""
        train, shape = self.dataset.train, self.dataset.view.shape
        indices, flips = self.choose(step, share)
        draws = np.random.default_rng([self.seed, 1, step]).random((self.size, 4))[share]
        images = np.empty((len(indices), *shape), "uint8")
        for i, index in enumerate(indices):
            image = train[index]
            images[i] = self._crop(image, *draws[i]) if self.augment == "crop" else image
        if self.augment in ("shift", "reflect") and self.shift:
            images = self._shift(images, (draws[:, :2] * (2 * self.shift + 1)).astype(int))
        images[flips] = images[flips, :, ::-1]
        return images, train.labels[indices].astype("int32")

    def in_order(self, name: str, size: int, indices: np.ndarray | None = None) -> Iterator[np.ndarray]:
        """The images of a split, or those with some `indices`, as inference would see them."""
        split = self.dataset.train if name == "train" else self.dataset.held_out[name]
        plain, shape = dataclasses.replace(self, min_area=1.0), self.dataset.view.shape

        def read(part: np.ndarray) -> np.ndarray:
            crops = name == "train" and self.augment == "crop"
            images = (plain._crop(split[i], 0, 0, 0, 0) if crops else split[i] for i in part)
            return np.stack([np.broadcast_to(image, shape) for image in images])

        indices = np.arange(len(split)) if indices is None else indices
        return prefetch(read, chunks(indices, size), 1)

    def for_calibration(self, images: int = 1) -> Iterator[np.ndarray]:
        """At least so many training images, or all, as inference would see them, but for mirroring."""
        plain = dataclasses.replace(self, shift=0, min_area=1.0)
        for step in range(min(math.ceil(images / self.size), self.per_epoch)):
            yield plain.at(step)[0]

    def _shift(self, images: np.ndarray, corners: np.ndarray) -> np.ndarray:
        count, height, width, channels = images.shape
        n = self.shift
        if self.augment == "reflect":
            padded = np.pad(images, [(0, 0), (n, n), (n, n), (0, 0)], "reflect")
        else:
            padded = np.full((count, height + 2 * n, width + 2 * n, channels), np.round(self.dataset.mean), "uint8")
            padded[:, n:-n, n:-n] = images
        return np.stack([image[y : y + height, x : x + width] for image, (y, x) in zip(padded, corners, strict=True)])

    def _crop(self, image: np.ndarray, area: float, aspect: float, y: float, x: float) -> np.ndarray:
        view, (height, width, _) = self.dataset.view, image.shape
        ratio = width / height if view.whole else view.shape[1] / view.shape[0]
        if self.min_area < 1:
            ratio *= (4 / 3) ** (2 * aspect - 1)
            tall = math.sqrt(height * width * (self.min_area + area * (1 - self.min_area)) / ratio)
            tall = min(tall, height, width / ratio)
        else:
            tall, y, x = min(height, width / ratio) * view.crop, 0.5, 0.5
        if view.whole:
            # Half of the boxes touch a side, or a subject at the edge would hardly ever be seen.
            y, x = (min(max(2 * place - 0.5, 0), 1) for place in (y, x))
        wide = min(tall * ratio, width)
        top, left = max(y * (height - tall), 0), x * (width - wide)
        box = (left, top, min(left + wide, width), min(top + tall, height))
        resized = to_pillow(image).resize((view.shape[1], view.shape[0]), Image.Resampling.BILINEAR, box)
        return np.atleast_3d(np.asarray(resized))


@functools.lru_cache(4)
def _permutation(seed: int, epoch: int, count: int) -> np.ndarray:
    return np.random.default_rng([seed, 0, epoch + 1]).permutation(count)
