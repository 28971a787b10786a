"""Networks with some units left out, for lesion studies and Monte Carlo uncertainty."""

from collections.abc import Collection

import keras
import numpy as np

from keras_fractal.errors import UsageError, check_choice
from keras_fractal.layers import Branch, ResidualUnit
from keras_fractal.layers.chain import Layers
from keras_fractal.layers.drop_path import DropPath, draw
from keras_fractal.models.columns import copying, replay, sampler_of
from keras_fractal.models.graph import operations_of


def list_units(model: keras.Model) -> list[str]:
    """The names of the units that `subnetwork` can leave out."""
    return [unit.name for unit in _units(model)]


def subnetwork(model: keras.Model, without: str | Collection[str] = (), seed: int | None = None) -> keras.Model:
    """A copy of the model that lacks some units. It has the full network's statistics, and changes none.

    A FractalNet's join takes the mean of the inputs that are left. Of a residual unit, the shortcut stays.

    Args:
        model: A FractalNet or a ResNet, which may be part of a larger model.
        without: Names from `list_units`.
        seed: Also leaves out what a local drop-path step with this seed would.

    Example:
        >>> from keras_fractal import build
        >>> model = build("fractal", B=1, C=2, widths=8)
        >>> subnetwork(model, without="block1_column1_row2").count_params() < model.count_params()
        True
    """
    names, units = [without] if isinstance(without, str) else list(without), _units(model)
    for name in names:
        check_choice("without", name, [unit.name for unit in units])
    left_out = [unit for unit in units if unit.name in names]
    if seed is not None:
        if not (own := sampler_of(model)):
            raise UsageError("Only a FractalNet with several columns has paths to sample with a `seed`.")
        local = DropPath(own.B, own.C, own.local_drop, global_drop=0.0)
        live = np.asarray(local.sample(draw(local.units, np.random.default_rng(seed)))[0])
        left_out += [unit for unit in units if isinstance(unit, Branch) and not live[unit.place]]
    images = keras.Input(model.input_shape[1:], name="images")
    return keras.Model(images, replay(model, images, copying(model), without=left_out), name=f"{model.name}_part")


def _units(model: keras.Model) -> Layers:
    return [layer for layer in operations_of(model) if isinstance(layer, (Branch, ResidualUnit))]
