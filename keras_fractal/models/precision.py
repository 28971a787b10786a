"""Changes the precision in which a built model computes."""

import keras

from keras_fractal.layers import Branch
from keras_fractal.layers.weights import sublayers
from keras_fractal.models.parts import normalizer_of


def set_precision(model: keras.Model, dtype: str) -> None:
    """Computes in `dtype`, but for the first layer and the last, which stay exact. The weights stay float32."""
    exact = [normalizer_of(model), model.layers[-1]]
    for layer in sublayers(model)[1:]:
        if not isinstance(layer, Branch) and layer not in exact:
            layer.dtype_policy = policy_name(dtype)


def precision_of(model: keras.Model) -> str:
    """The 16-bit type in which some of the model computes, or else float32."""
    return next((layer.compute_dtype for layer in sublayers(model) if "16" in layer.compute_dtype), "float32")


def policy_name(dtype: str) -> str:
    """Keras' name for computing in `dtype` with float32 weights."""
    return dtype if dtype == "float32" else f"mixed_{dtype}"
