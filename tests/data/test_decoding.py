import io
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from keras_fractal.data.decoding import UnreadableImage, open_image, read_image
from keras_fractal.data.view import View
from tests.helpers import encode, photo, pixels
from tests.images import SAMPLES, png


@pytest.mark.parametrize("name", SAMPLES)
def test_a_file_gives_what_a_viewer_shows_whatever_its_name(name):
    content, expected = SAMPLES[name]
    Path("image.JpG").write_bytes(content)
    image = read_image(Path("image.JpG"))
    assert image.shape[:2] == expected.shape[:2]
    error = np.abs(image.astype(int) - expected)
    assert error.mean() < 3 if "JPEG" in name or "lossy" in name else error.max() <= 1


@pytest.mark.parametrize(
    ("content", "why"),
    [
        (b"", "not an image"),
        (b"\0\0\0\x18ftypheic", "JPEG, PNG, BMP, GIF, WEBP, TIFF"),
        (SAMPLES["JPEG"][0][:-200], "truncated"),
        (encode(Image.fromarray(np.zeros((2, 2), "float32")), "TIFF"), "32-bit"),
        (png(25_000, 25_000, 8, 2), "limit of 500,000,000 pixels"),
        (png(90_000, 90_000, 8, 2), "limit of 500,000,000 pixels"),
    ],
    ids=["empty", "heic", "cut", "float", "huge", "vast"],
)
def test_a_bad_file_says_why(content, why):
    with pytest.raises(UnreadableImage, match=why):
        read_image(content)


def test_a_200_megapixel_photograph_is_opened_and_pillows_own_limit_is_left_alone():
    with open_image(png(16_320, 12_240, 8, 2)) as image:
        assert image.size == (16_320, 12_240)
    with pytest.raises(Image.DecompressionBombError):
        Image.open(io.BytesIO(png(16_320, 12_240, 8, 2)))


def test_a_view_is_the_resized_centre():
    scene = photo(60, 100)
    expected = scene.resize((20, 20), Image.Resampling.BILINEAR, (20, 0, 80, 60))
    assert np.abs(View((20, 20, 3)).of_array(np.asarray(scene)).astype(int) - expected).mean() < 1
    grey = View((20, 20, 1)).of_array(np.asarray(scene))[..., 0]
    assert np.abs(grey.astype(int) - expected.convert("L")).mean() < 1


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("shape", [(1, 1, 3), (1, 500, 1), (8, 6, 1), (8, 6, 3), (5, 3, 3), (301, 457, 3), (20, 12, 3)])
def test_the_view_of_an_array_equals_that_in_the_graph(shape, channels):
    import tensorflow as tf

    view, image = View((8, 6, channels), 0.875), pixels(*shape)
    error = np.abs(view.of_array(image).astype(int) - view.of_tensor(tf.constant(image[None]))[0].numpy())
    assert error.max() <= 1  # A value on the half may round either way.
    assert error.mean() < 0.05
