"""Decodes a source once, before training, into splits that are quick to read."""

import dataclasses
import io
import logging
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from PIL import Image
from tqdm import tqdm

from keras_fractal.data.decoding import UnreadableImage, read_image, to_pillow
from keras_fractal.data.prefetch import THREADS, prefetch
from keras_fractal.data.sources import Source
from keras_fractal.data.store import Store
from keras_fractal.data.view import View
from keras_fractal.errors import UsageError

logger = logging.getLogger(__name__)

# Random crops come from a copy whose short side is at most this many times the model's.
CROP_HEADROOM = 2
# A copy with more pixels than this is kept as a JPEG, if a split of such copies would take more bytes than this.
MAX_RAW_PIXELS, MAX_RAW_BYTES = 96 * 96, 2e9


class Split:
    """Decoded images on disk, with their `labels` and `identities`. Images that cannot be read are named and left out.

    Args:
        source: The images.
        name: One of the source's splits.
        prepare: Maps each decoded image to what is kept of it.
        at_least: For copies to crop from: their short side, which allows decoding at a reduced size
            and keeping a large set as JPEGs.
    """

    def __init__(
        self, source: Source, name: str, prepare: Callable[[np.ndarray], np.ndarray], at_least: int | None = None
    ) -> None:
        def decode(index: int) -> tuple[bytes, tuple[int, ...]] | UnreadableImage:
            try:
                image = prepare(source.read(index, at_least))
            except UnreadableImage as error:
                return error.with_traceback(None)
            if not at_least or image[..., 0].size <= MAX_RAW_PIXELS or image.nbytes * len(indices) <= MAX_RAW_BYTES:
                return image.tobytes(), image.shape
            jpeg = io.BytesIO()
            to_pillow(image).save(jpeg, "JPEG", quality=95, subsampling=0)
            return jpeg.getvalue(), (0, 0, image.shape[2])

        indices = source.splits[name]
        self._store, self._shapes = Store(), np.zeros((len(indices), 3), "int32")
        self.skipped: list[str] = []
        readable = np.ones(len(indices), bool)
        # Tiny images decode in Python's own time, where threads only queue for the interpreter.
        decoded = prefetch(decode, indices) if THREADS > 1 and typical_size(source)[0] > 64 else map(decode, indices)
        for i, result in enumerate(tqdm(decoded, f"Reading {name}", len(indices), False, unit=" images", disable=None)):
            if isinstance(result, UnreadableImage):
                self.skipped.append(source.identity(indices[i]))
                logger.warning("Skipping %s: %s", self.skipped[-1], result)
                readable[i] = False
            else:
                self._shapes[len(self._store)] = result[1]
                self._store.append(result[0])
        self.name, self.labels = name, source.labels[indices[readable]]
        self.identities = [source.identity(index) for index in indices[readable]]
        if not len(self):
            raise UsageError(f"None of the {len(indices)} {name} images in {source.name} can be read.")

    def __len__(self) -> int:
        return len(self._store)

    def __getitem__(self, index: int) -> np.ndarray:
        record, shape = self._store[index], self._shapes[index]
        return np.frombuffer(record, "uint8").reshape(shape) if shape[0] else read_image(record)

    @property
    def channels(self) -> int:
        """1 if every image is stored grey, and otherwise 3."""
        return int(self._shapes[:, 2].max())

    def batches(self, size: int) -> Iterator[np.ndarray]:
        """Every image once, in order. They must have one shape."""
        for start in range(0, len(self), size):
            yield np.stack([self[i] for i in range(start, min(start + size, len(self)))])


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


def load(source: Source, size: Sequence[int], crop: float, for_crops: bool, channels: int | None = None) -> Dataset:
    """Decodes every split.

    Args:
        source: The images, divided.
        size: The model's height and width.
        crop: See `View`.
        for_crops: Whether training takes random crops, and so needs larger copies.
        channels: The model's channels, if they do not follow from the images.
    """
    side = CROP_HEADROOM * max(size)
    if for_crops:
        train = Split(source, "train", lambda image: _reduce(image, side, channels), side)
    else:
        train = Split(source, "train", lambda image: View((*size, channels or image.shape[2]), crop).of_array(image))
    if lost := set(source.labels[source.splits["train"]]) - set(train.labels):
        raise UsageError(f"No training image of the class {source.class_names[min(lost)]!r} can be read.")
    view = View((*size, channels or train.channels), crop)
    held_out = {name: Split(source, name, view.of_array) for name in source.splits if name != "train"}
    sample = (train[i] / 1.0 for i in _spaced(len(train), 1000))
    moments = [[np.broadcast_to((image**k).mean((0, 1)), view.shape[2]) for k in (1, 2)] for image in sample]
    mean, square = np.mean(moments, 0)
    std = np.sqrt(np.maximum(square - mean**2, 1))
    return Dataset(source.class_names, view, train, held_out, mean.round(2).tolist(), std.round(2).tolist())


def typical_size(source: Source) -> tuple[int, int, bool]:
    """The median height and width of a sample of the training images, and whether all of it has that size."""
    indices = source.splits.get("train", np.arange(len(source.labels)))
    sizes = []
    for i in _spaced(len(indices), 25):
        try:
            sizes.append(source.read(indices[i], 256).shape[:2])
        except UnreadableImage:
            continue  # `Split` names it.
    height, width = np.median(sizes or [(32, 32)], 0).astype(int).tolist()
    return height, width, len(set(sizes)) == 1


def _spaced(count: int, most: int) -> np.ndarray:
    return np.linspace(0, count - 1, min(count, most)).astype(int)


def _reduce(image: np.ndarray, side: int, channels: int | None) -> np.ndarray:
    picture = to_pillow(image).convert("L") if channels == 1 else to_pillow(image)
    if (scale := side / min(picture.size)) < 1:
        picture = picture.resize(
            (round(picture.width * scale), round(picture.height * scale)), Image.Resampling.BILINEAR
        )
    return np.atleast_3d(np.asarray(picture))
