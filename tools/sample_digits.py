"""Writes one held-out test image of each digit as a PNG, for the quick start to classify.

Usage: python -m tools.sample_digits FOLDER
"""

import sys
from pathlib import Path

from keras_fractal.data.decoding import read_image, to_pillow
from keras_fractal.data.opening import open_source
from keras_fractal.data.splitting import default_fraction, divide


def main(folder: Path) -> None:
    source = open_source("digits")
    folder.mkdir(parents=True, exist_ok=True)
    for label, index in {
        source.labels[i]: i for i in divide(source, 0, default_fraction(source)).splits["test"]
    }.items():
        to_pillow(read_image(source.item(index))).save(folder / f"digit_{label}.png")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
