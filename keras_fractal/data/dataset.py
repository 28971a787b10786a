"""The splits of a source, decoded and quick to read."""

import dataclasses
from collections.abc import Iterator

import numpy as np
from PIL import Image

from keras_fractal.data.decoding import to_pillow
from keras_fractal.data.images import Images, spaced
from keras_fractal.data.sources import Source
from keras_fractal.data.view import View
from keras_fractal.errors import UsageError
from keras_fractal.progress import progress

# Random crops come from a copy whose short side is at most this many times the model's.
CROP_HEADROOM = 2


class Split:
    """The readable images of one split of `source`. With a `view`, each comes in that shape.

    Attributes:
        indices: Their numbers in the source.
        labels: Their classes.
        identities: Their files, or their places in a set without files.
        copied: Whether each has a copy among the training images. Empty if that is not known.
        skipped: The identities of the split's other images.
    """

    def __init__(self, source: Source, name: str, images: Images, view: View | None = None) -> None:
        self.name, self.images, self.view = name, images, view
        self.indices = images.readable(source.splits[name])
        self.labels, self.identities = source.labels[self.indices], [source.identities[i] for i in self.indices]
        self.copied = np.zeros(0, bool) if source.copied is None else np.isin(self.indices, source.copied)
        self.skipped = [images.skipped[i] for i in np.setdiff1d(source.splits[name], self.indices)]
        if not len(self):
            raise UsageError(f"None of the {len(self.skipped)} {name} images can be read, such as {self.skipped[0]}.")

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> np.ndarray:
        image = self.images[self.indices[index]]
        return self.view.of_array(image) if self.view and image.shape != self.view.shape else image

    def batches(self, size: int) -> Iterator[np.ndarray]:
        """Every image once, in order. They must have one shape."""
        with progress(None, "Scoring", len(self)) as shown:
            for start in range(0, len(self), size):
                yield (batch := np.stack([self[i] for i in range(start, min(start + size, len(self)))]))
                shown.update(len(batch))


@dataclasses.dataclass(frozen=True)
class Dataset:
    """A source, ready for training.

    Attributes:
        class_names: What the labels stand for.
        view: What the model sees of an image outside training.
        train: Images of the model's size, or larger copies to crop from.
        held_out: The "validation" and "test" splits that exist, as `view` shows them.
        mean: The mean of each channel over the training images.
        std: Their standard deviation.
    """

    class_names: list[str]
    view: View
    train: Split
    held_out: dict[str, Split]
    mean: list[float]
    std: list[float]


def read_viewed(source: Source, name: str, view: View) -> Split:
    """One split, exactly as a model sees it outside training."""
    return Split(source, name, Images(source, source.splits[name], view.decoder, view.of_array))


def read_for_training(source: Source, indices: np.ndarray, view: View, for_crops: bool, channels: int | None) -> Images:
    """Images of the view's size, or larger copies `for_crops`. Without `channels`, each keeps its own."""
    if for_crops:
        side = CROP_HEADROOM * (min if view.whole else max)(view.shape[:2])
        return Images(source, indices, view.decoder, lambda image: _reduce(image, side, channels), side)
    views = {own: dataclasses.replace(view, shape=(*view.shape[:2], channels or own)) for own in (1, 3)}
    return Images(source, indices, view.decoder, lambda image: views[image.shape[2]].of_array(image))


def load(source: Source, view: View, for_crops: bool, channels: int | None, images: Images | None = None) -> Dataset:
    """Decodes every split of a divided source.

    Args:
        source: The images.
        view: What the model sees, but for its channels.
        for_crops: Whether training takes random crops, and so needs larger copies.
        channels: The model's channels, if they do not follow from the images.
        images: What `read_for_training` has already given for all of them.
    """
    wanted = source.splits["train"] if for_crops else np.concatenate(list(source.splits.values()))
    images = images or read_for_training(source, np.sort(wanted), view, for_crops, channels)
    train = Split(source, "train", images)
    view = dataclasses.replace(view, shape=(*view.shape[:2], channels or int(images.shapes[train.indices, 2].max())))
    held_out = {
        name: read_viewed(source, name, view) if for_crops else Split(source, name, images, view)
        for name in source.splits
        if name != "train"
    }
    sample = (train[i] / 1.0 for i in spaced(np.arange(len(train)), 1000))
    moments = [[np.broadcast_to((image**k).mean((0, 1)), view.shape[2]) for k in (1, 2)] for image in sample]
    mean, square = np.mean(moments, 0)
    std = np.sqrt(np.maximum(square - mean**2, 1))
    return Dataset(source.class_names, view, train, held_out, mean.round(2).tolist(), std.round(2).tolist())


def _reduce(image: np.ndarray, side: int, channels: int | None) -> np.ndarray:
    picture = to_pillow(image).convert("L") if channels == 1 else to_pillow(image)
    if (scale := side / min(picture.size)) < 1:
        size = round(picture.width * scale), round(picture.height * scale)
        picture = picture.resize(size, Image.Resampling.BILINEAR)
    return np.atleast_3d(np.asarray(picture))
