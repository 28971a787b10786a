"""Chooses the network when no setting names one."""

import numpy as np

from keras_fractal.config.plan import Values
from keras_fractal.config.recipes import MAX_NATIVE_SIDE
from keras_fractal.config.settings import NETWORK
from keras_fractal.data.images import typical_size
from keras_fractal.data.sources import Source
from keras_fractal.errors import UsageError
from keras_fractal.models import pretrained

# In order of preference. The second is `imagenet`, which a machine without a network may already have.
PRETRAINED = ("resnet18.tv_in1k", "resnet18.a1_in1k")
MAX_PRETRAINED_IMAGES = 20_000


def is_open(given: Values) -> bool:
    """Whether the settings leave the network to be chosen."""
    return not given.keys() & {"model", "weights", *NETWORK} and given.get("recipe") != "paper"


def choose_network(source: Source, given: Values) -> tuple[Values, str]:
    """The settings of the network that is the better bet, and a line that says so."""
    count, other = len(source.training), f"For a pretrained ResNet-18, pass --weights={PRETRAINED[0]}."
    if max(typical_size(source)[:2]) <= MAX_NATIVE_SIDE:
        return {}, f"Network: a FractalNet, since the images are small. {other}"
    if "image_size" in given and np.max(given["image_size"]) < MAX_NATIVE_SIDE:
        return {}, f"Network: a FractalNet, since the input is to be small. {other}"
    if count > MAX_PRETRAINED_IMAGES:
        return {}, f"Network: a FractalNet, since {count:,} images are enough to learn from scratch. {other}"
    for weights in PRETRAINED:
        try:
            pretrained.download(weights)
        except UsageError:
            continue
        why = f"the better bet for {count:,} photographs"
        return {
            "weights": weights
        }, f"Network: the pretrained {weights}, {why}. For a FractalNet, pass --model=fractal."
    return {}, f"Network: a FractalNet, since pretrained weights could not be downloaded from huggingface.co. {other}"
