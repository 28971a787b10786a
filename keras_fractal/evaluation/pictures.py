"""The report's pictures, as data URLs."""

import base64
import io
import tempfile
from collections.abc import Callable
from pathlib import Path

import matplotlib
import numpy as np
from PIL import Image

from keras_fractal.data.decoding import Item, UnreadableImage, to_pillow
from keras_fractal.data.view import View

SIDE = 160


def thumbnail(item: Item, view: View) -> Image.Image:
    """The part of an image that the model sees. It is grey if the file can no longer be read."""
    try:
        pixels = view.decoder.read(item, SIDE)
    except UnreadableImage:
        pixels = np.full(view.shape, 128, "uint8")
    picture = to_pillow(pixels if view.whole else view.of_array(pixels)).convert("RGB")
    size = tuple(max(round(length * SIDE / max(picture.size)), 1) for length in picture.size)
    return picture.resize((size[0], size[1]), Image.Resampling.BICUBIC)


def with_heat(picture: Image.Image, heat: np.ndarray) -> Image.Image:
    """The picture in grey, which glows where `heat` is high."""
    smooth = np.asarray(Image.fromarray(heat).resize(picture.size, Image.Resampling.BICUBIC)).clip(0, 1)
    colours = Image.fromarray(matplotlib.colormaps["inferno"](smooth, bytes=True)[..., :3])
    return Image.blend(picture.convert("L").convert("RGB"), colours, 0.6)


def jpeg_url(picture: Image.Image) -> str:
    """A thumbnail, ready for an `img`."""
    picture.save(file := io.BytesIO(), "JPEG", quality=80)
    return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()


def plot_url(draw: Callable[[Path], None]) -> str:
    """What `draw` saves at the path that it is given."""
    with tempfile.TemporaryDirectory() as folder:
        draw(path := Path(folder, "plot.png"))
        return png_url(path)


def png_url(path: Path) -> str:
    """A plot that is already on disk."""
    return "data:image/png;base64," + base64.b64encode(path.read_bytes()).decode()
