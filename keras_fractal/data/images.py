"""Decodes the images of a source once, into a file on disk."""

import io
import logging
from collections.abc import Callable, Sequence

import numpy as np
from PIL import Image

from keras_fractal.data.decoding import Decoder, Raw, UnreadableImage, read_image, to_pillow
from keras_fractal.data.prefetch import THREADS, chunks, prefetch
from keras_fractal.data.sources import Source
from keras_fractal.data.store import Store
from keras_fractal.progress import progress

logger = logging.getLogger(__name__)

# A copy with more pixels than this is kept as a JPEG, if a set of such copies would take more bytes than this.
MAX_RAW_PIXELS, MAX_RAW_BYTES = 96 * 96, 2e9
BACKGROUNDS = (255, 0, 128)
# A shape is plain to see if it is this many grey levels from the background, on average.
CONTRAST = 32
NAMED_SKIPS = 20


class Images:
    """Decoded images, by their index in the source. Those that cannot be read are named and left out.

    Args:
        source: The images.
        indices: Those to read.
        decoder: How to read them.
        prepare: Maps each decoded image to what is kept of it.
        at_least: For copies to crop from: their short side, which allows decoding at a reduced size
            and keeping a large set as JPEGs.

    Attributes:
        skipped: The identity of each image that could not be read, by its index.
        shapes: The shape of what is kept of each image.
        sizes: The height and the width of each original.
    """

    def __init__(
        self,
        source: Source,
        indices: np.ndarray,
        decoder: Decoder,
        prepare: Callable[[np.ndarray], np.ndarray],
        at_least: int | None = None,
    ) -> None:
        self.source, self.decoder, self._prepare, self._at_least = source, decoder, prepare, at_least
        count = len(source.labels)
        self.skipped: dict[int, str] = {}
        self.shapes, self.sizes = np.zeros((count, 3), "int32"), np.zeros((count, 2), "int32")
        self._store, self._records, self._share = Store(), np.full(count, -1), MAX_RAW_BYTES / max(len(indices), 1)
        self._peaks: dict[int, int] = {}
        self._contrasts: dict[int, list[float]] = {}
        self._read(indices)

    def __getitem__(self, index: int) -> np.ndarray:
        record, shape = self._store[self._records[index]], self.shapes[index]
        return np.frombuffer(record, "uint8").reshape(shape) if not self._is_packed(shape) else read_image(record)

    def readable(self, indices: np.ndarray) -> np.ndarray:
        """Those of `indices` that were read."""
        return indices[self._records[indices] >= 0]

    def fitting(self, indices: np.ndarray) -> dict[str, int]:
        """The `bits` and the `background` of a decoder that shows these images well."""
        wanted, bits, background = set(indices.tolist()), 16, BACKGROUNDS[0]
        if peaks := [peak for index, peak in self._peaks.items() if index in wanted]:
            # A few files with a stuck pixel, or from another camera, should not darken all the others.
            bits = max(int(np.quantile(peaks, 0.95, method="higher")).bit_length(), 8)
        if contrasts := [contrast for index, contrast in self._contrasts.items() if index in wanted]:
            least = np.min(contrasts, 0)
            background = BACKGROUNDS[0 if least[0] >= CONTRAST else int(least.argmax())]
        return {"bits": bits, "background": background}

    def switch(self, decoder: Decoder) -> None:
        """Reads again the images that another range or background changes."""
        changed = set(self._peaks if decoder.bits != self.decoder.bits else ())
        changed |= set(self._contrasts if decoder.background != self.decoder.background else ())
        self.decoder = decoder
        self._read(np.array(sorted(changed), int))

    def thumbnails(self, indices: np.ndarray, side: int) -> np.ndarray:
        """The images in grey, each stretched to a square."""

        def shrink(chunk: np.ndarray) -> np.ndarray:
            shape, records = self.shapes[chunk[0]], self._records[chunk]
            if (self.shapes[chunk] == shape).all() and not self._is_packed(shape) and (np.diff(records) == 1).all():
                together = self._store.read(records[0], records[-1] + 1)
                return _shrink(np.frombuffer(together, "uint8").reshape(-1, *shape), side)
            pictures = (to_pillow(self[index]).convert("L") for index in chunk)
            return np.array([picture.resize((side, side), Image.Resampling.BILINEAR) for picture in pictures])

        size = int(np.clip(2**19 // self.shapes[indices, :2].prod(1).mean(), 1, 512))
        return np.concatenate(list(prefetch(shrink, chunks(indices, size))))

    def _is_packed(self, shape: Sequence[int] | np.ndarray) -> bool:
        if not self._at_least:
            return False
        pixels = int(shape[0]) * int(shape[1])
        return pixels > MAX_RAW_PIXELS and pixels * shape[2] > self._share

    def _read(self, indices: np.ndarray) -> None:
        # Tiny images decode in Python's own time, where threads only queue for the interpreter.
        threaded = THREADS > 1 and len(indices) and max(typical_size(self.source)[:2]) > 64
        numbers = indices.tolist()
        decoded = prefetch(self._decode, numbers) if threaded else map(self._decode, numbers)
        shown = progress(decoded, "Reading", len(numbers))
        for index, result in zip(numbers, shown, strict=True):
            if isinstance(result, UnreadableImage):
                self.skipped[index] = self.source.identities[index]
                if len(self.skipped) <= NAMED_SKIPS:
                    logger.warning("Skipping %s: %s", self.skipped[index], result)
            else:
                self._records[index] = len(self._store)
                self._store.append(result)
        if len(self.skipped) > NAMED_SKIPS and numbers:
            logger.warning("Skipping %d more, which are listed under `skipped`.", len(self.skipped) - NAMED_SKIPS)

    def _decode(self, index: int) -> bytes | UnreadableImage:
        try:
            raw = self.decoder.read_raw(self.source.item(index), self._at_least)
        except UnreadableImage as error:
            return error.with_traceback(None)
        if raw.pixels.itemsize > 1 or raw.pixels.shape[2] % 2 == 0:
            self._note_needs(index, raw)
        image = self._prepare(self.decoder.flatten(raw))
        self.shapes[index], self.sizes[index] = image.shape, raw.size
        if not self._is_packed(image.shape):
            return image.tobytes()
        to_pillow(image).save(jpeg := io.BytesIO(), "JPEG", quality=95, subsampling=0)
        return jpeg.getvalue()

    def _note_needs(self, index: int, raw: Raw) -> None:
        """Measures a 16-bit image's brightest value, and a transparent one's contrast with each background."""
        pixels, has_alpha = raw.pixels, raw.pixels.shape[2] % 2 == 0
        if pixels.itemsize > 1:
            self._peaks[index] = int((pixels[..., :-1] if has_alpha else pixels).max())
        step = max(pixels.shape[:2]) // 256 + 1
        sample = pixels[::step, ::step] / np.iinfo(pixels.dtype).max
        if has_alpha and sample[..., -1].min() < 1 and sample[..., -1].any():
            distances = (np.abs(255 * sample[..., :-1] - grey).max(2) for grey in BACKGROUNDS)
            self._contrasts[index] = [np.average(distance, weights=sample[..., -1]) for distance in distances]


def typical_size(source: Source) -> tuple[int, int, bool]:
    """The typical height and width in a sample of the training images, and whether all of it has that size."""
    indices = source.training if len(source.training) else np.arange(len(source.labels))
    sizes = []
    for index in spaced(indices, 25):
        try:
            sizes.append(Decoder().read_raw(source.item(index), 64).size)
        except UnreadableImage:
            continue  # `Images` names it.
    # Upright and level photographs in equal numbers come out as a square.
    height, width = np.exp(np.log(sizes or [(32, 32)]).mean(0)).round().astype(int).tolist()
    return height, width, len(set(sizes)) == 1


def spaced(indices: np.ndarray, most: int) -> np.ndarray:
    """At most so many of `indices`, evenly spread."""
    return indices[np.linspace(0, len(indices) - 1, min(len(indices), most)).astype(int)]


def _shrink(batch: np.ndarray, side: int) -> np.ndarray:
    """Pillow takes the batch as one tall picture, and resizes only its rows. Turned, it resizes the columns."""
    count, _, width, channels = batch.shape
    grey = np.asarray(to_pillow(batch.reshape(-1, width, channels)).convert("L")).reshape(count, -1, width)
    for _ in range(2 * (grey.shape[1:] != (side, side))):
        rows = Image.fromarray(np.ascontiguousarray(grey).reshape(-1, grey.shape[2]))
        resized = rows.resize((side, rows.height), Image.Resampling.BILINEAR)
        grey = np.asarray(resized).reshape(count, -1, side).swapaxes(1, 2)
    return grey
