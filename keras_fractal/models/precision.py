"""Changes the precision in which a built model computes."""

import keras

from keras_fractal.layers import Branch


def set_precision(model: keras.Model, policy: str) -> None:
    """Gives `policy` to every layer but the first and the last, which stay exact."""
    for layer in model._flatten_layers(include_self=False):
        if not isinstance(layer, Branch) and layer.name not in ("normalize", "predictions"):
            layer.dtype_policy = policy
