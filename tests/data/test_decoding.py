import io
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from keras_fractal.data.decoding import Decoder, UnreadableImage, open_image, read_image
from keras_fractal.data.view import View
from tests.helpers import encode, photo, pixels
from tests.images import SAMPLES, png, tiff


@pytest.mark.parametrize("name", SAMPLES)
def test_a_file_gives_what_a_viewer_shows_whatever_its_name(name):
    content, expected = SAMPLES[name]
    Path("image.JpG").write_bytes(content)
    image = read_image(Path("image.JpG"))
    assert image.shape[:2] == expected.shape[:2]
    error = np.abs(image.astype(int) - expected)
    assert error.mean() < 3 if any(word in name for word in ("JPEG", "lossy", "profile")) else error.max() <= 1


@pytest.mark.parametrize(
    ("content", "why"),
    [
        (b"", "not an image"),
        (b"8BPS" + bytes(30), "JPEG, PNG, BMP, GIF, WEBP, TIFF, AVIF, HEIC"),
        (SAMPLES["HEIC lossy"][0][:-200], "."),
        (SAMPLES["AVIF lossy"][0][:-200], "."),
        (SAMPLES["JPEG progressive"][0][:-100], "truncated"),
        (SAMPLES["JPEG"][0][:-200], "truncated"),
        (encode(Image.fromarray(np.zeros((2, 2), "float32")), "TIFF"), "32-bit"),
        (png(25_000, 25_000, 8, 2), "limit of 500,000,000 pixels"),
        (png(90_000, 90_000, 8, 2), "limit of 500,000,000 pixels"),
    ],
    ids=["empty", "psd", "heic", "avif", "progressive", "cut", "float", "huge", "vast"],
)
def test_a_bad_file_says_why(content, why):
    with pytest.raises(UnreadableImage, match=why):
        read_image(content)


def test_a_200_megapixel_photograph_is_opened_and_pillows_own_limit_is_left_alone():
    with open_image(png(16_320, 12_240, 8, 2)) as image:
        assert image.size == (16_320, 12_240)
    with pytest.raises(Image.DecompressionBombError):
        Image.open(io.BytesIO(png(16_320, 12_240, 8, 2)))


@pytest.mark.parametrize("bits", [8, 10, 12])
def test_colours_of_few_bits_in_16_keep_their_detail(bits):
    scene = np.asarray(photo())
    deep = scene.astype("uint16") << bits - 8
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in deep)
    for content in (png(40, 30, 16, 2, rows), tiff(deep, 2)):
        np.testing.assert_array_equal(Decoder(bits).read(content), scene)


def test_the_decoder_of_format_1_sees_what_it_saw():
    old, scene = Decoder(as_viewer=False), np.asarray(photo(30, 41))
    np.testing.assert_array_equal(old.read(SAMPLES["PNG profile"][0]), scene)
    assert old.read(SAMPLES["PNG XMP"][0]).shape == (41, 30, 3)
    with pytest.raises(UnreadableImage):
        old.read(SAMPLES["HEIC lossy"][0])


def test_a_view_is_the_resized_centre():
    scene = photo(60, 100)
    expected = scene.resize((20, 20), Image.Resampling.BILINEAR, (20, 0, 80, 60))
    assert np.abs(View((20, 20, 3)).of_array(np.asarray(scene)).astype(int) - expected).mean() < 1
    grey = View((20, 20, 1)).of_array(np.asarray(scene))[..., 0]
    assert np.abs(grey.astype(int) - expected.convert("L")).mean() < 1


@pytest.mark.parametrize(("channels", "whole"), [(1, False), (3, False), (3, True)])
@pytest.mark.parametrize("shape", [(1, 1, 3), (1, 500, 1), (8, 6, 1), (8, 6, 3), (5, 3, 3), (301, 457, 3), (20, 12, 3)])
def test_the_view_of_an_array_equals_that_in_the_graph(shape, channels, whole):
    import tensorflow as tf

    view, image = View((8, 6, channels), 0.875, whole), pixels(*shape)
    error = np.abs(view.of_array(image).astype(int) - view.of_tensor(tf.constant(image[None]))[0].numpy())
    assert error.max() <= 1  # A value on the half may round either way.
    assert error.mean() < 0.05
