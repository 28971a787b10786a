"""Reads an image file as a viewer shows it."""

import contextlib
import io
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np
from PIL import ExifTags, Image

from keras_fractal.errors import UsageError

FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF")
MAX_PIXELS = 500_000_000
# For each EXIF orientation: whether to swap the axes, then to reverse the rows, then the columns.
ORIENTATIONS = {
    1: (False, False, False),
    2: (False, False, True),
    3: (False, True, True),
    4: (False, True, False),
    5: (True, False, False),
    6: (True, False, True),
    7: (True, True, True),
    8: (True, True, False),
}


class UnreadableImage(UsageError):
    """A file that gives no pixels. The message says why."""


class TooLarge(UnreadableImage):
    """An image with more pixels than are read."""


@contextlib.contextmanager
def open_image(file: Path | bytes, formats: tuple[str, ...] = FORMATS) -> Iterator[Image.Image]:
    """Reads the header alone. Whatever goes wrong inside the block becomes `UnreadableImage`."""
    try:
        with io.BytesIO(file) if isinstance(file, bytes) else file.open("rb") as stream:
            image = _open(stream, formats)
            if image.width * image.height > MAX_PIXELS:
                raise TooLarge(f"larger than the limit of {MAX_PIXELS:,} pixels")
            yield image
    except UnreadableImage:
        raise
    except Image.DecompressionBombError as error:
        raise TooLarge(str(error)) from error
    except (OSError, ValueError, SyntaxError, EOFError, TypeError, IndexError, struct.error) as error:
        raise UnreadableImage(getattr(error, "strerror", None) or str(error)) from error


def _open(stream: IO[bytes], formats: tuple[str, ...]) -> Image.Image:
    """`Image.open` without Pillow's limit, which is below a phone's 200 megapixels and belongs to the process."""
    start = stream.read(16)
    stream.seek(0)
    Image.init()
    for name in formats:
        plugin, accepts = Image.OPEN[name]
        if accepts and accepts(start):
            return plugin(stream, "")
    raise UnreadableImage(f"not an image in a format that is read ({', '.join(formats)})")


def read_image(file: Path | bytes, at_least: int | None = None) -> np.ndarray:
    """Returns upright uint8 pixels, `[height, width, 1 or 3]`, with white behind any transparency.

    Args:
        file: A path, or the content of a file. Of an animation, the first frame is read.
        at_least: Lets a JPEG decode faster at a reduced size, with sides no shorter than this.
    """
    with open_image(file) as image:
        if at_least:
            image.draft(None, (at_least, at_least))
        image.load()
        pixels = _flatten(image)
        swap, rows, columns = ORIENTATIONS.get(_orientation(image), ORIENTATIONS[1])
    return (pixels.swapaxes(0, 1) if swap else pixels)[:: -1 if rows else 1, :: -1 if columns else 1]


def to_pillow(image: np.ndarray) -> Image.Image:
    """Wraps `[height, width, 1 or 3]` pixels."""
    return Image.fromarray(image[..., 0] if image.shape[2] == 1 else image)


def _flatten(image: Image.Image) -> np.ndarray:
    if image.mode.startswith("I;16"):
        return (np.asarray(image) >> 8).astype("uint8")[..., None]
    if image.mode in ("I", "F"):
        raise ValueError("32-bit pixels have no agreed range; save the image with 8 or 16 bits")
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if not image.has_transparency_data:
        return np.atleast_3d(np.asarray(image if image.mode == mode else image.convert(mode)))
    pixels = np.asarray(image.convert(mode + "A"), "uint16")
    return over_white(pixels[..., :-1], pixels[..., -1:]).astype("uint8")


def over_white(colour: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    """Blends 8-bit values, held in wider integers, with white. Takes arrays or tensors."""
    return 255 - ((255 - colour) * alpha + 127) // 255


def _orientation(image: Image.Image) -> int:
    """The EXIF orientation. Pillow has already applied a TIFF's, and viewers ignore a damaged one."""
    if not image.info.get("exif"):
        return 1
    exif = Image.Exif()
    with contextlib.suppress(SyntaxError, struct.error):
        exif.load(image.info["exif"])
    return exif.get(ExifTags.Base.Orientation, 1)
