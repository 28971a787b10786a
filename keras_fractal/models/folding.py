"""The network for inference: stock Keras layers, with batch norm folded in and nothing left of training."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import layers as stock

from keras_fractal.layers import BatchNorm, Chain, Conv, Halve, ResidualUnit
from keras_fractal.layers.chain import Layers, with_norms
from keras_fractal.layers.kernels import suits_winograd
from keras_fractal.models.columns import check_column, replay, statistics_of, stock_twin
from keras_fractal.models.graph import operations_of
from keras_fractal.models.outputs import Outputs, is_classifier
from keras_fractal.models.parts import classifier_of, normalizer_of

COPIED: Any = (stock.Conv2D, stock.ReLU, stock.Rescaling, stock.ZeroPadding2D, stock.MaxPooling2D)
COPIED += (stock.GlobalAveragePooling2D, stock.Dense, stock.Activation, Conv, Halve)


def fold(
    model: keras.Model,
    column: int | None = None,
    dtype: str = "float32",
    temperature: float = 1.0,
    large_batches: bool = False,
) -> keras.Model:
    """Copies the full network or one column into a plain model from pixels to float32 probabilities.

    Args:
        model: A functional model. Layers that are not ours or Keras' plainest are called as they are.
        column: The column, or `None` for the full network.
        dtype: The precision of the convolutions and of their weights.
        temperature: What the logits are divided by.
        large_batches: Keeps our own convolutions where they beat Keras' on many images at once.

    Example:
        >>> from keras_fractal import build
        >>> fold(build("fractal", B=2, C=3, widths=(8, 8)), column=1).count_params()
        898
    """
    if column is not None:
        check_column(model, column)
    source, classifier = statistics_of(model, column), classifier_of(model)
    exact = [normalizer_of(model), classifier, operations_of(model)[-1]]

    # Where it can, the temperature goes into the classifier's weights, and costs nothing.
    inside = temperature if classifier and Outputs.of(model).kind != "sigmoid" else 1.0

    def read(variable: keras.Variable) -> np.ndarray:
        return source(variable).numpy()

    def run(layers: Layers, x: keras.KerasTensor) -> keras.KerasTensor:
        for layer, norm in with_norms(_pool_last(layers)):
            if norm:
                factor, shift = map(np.asarray, norm.affine(layer.bias, read))
                twin = stock_twin(layer, use_bias=True, dtype=dtype)
                if (
                    large_batches
                    and layer.strides == (1, 1)
                    and suits_winograd(keras.KerasTensor(x.shape, dtype), layer.kernel)
                ):
                    twin = Conv.from_config(twin.get_config())
                    twin.large_batches = True
                x = twin(x)
                twin.set_weights([read(layer.kernel) * factor, shift])
            elif isinstance(layer, BatchNorm):
                factor, shift = map(np.asarray, layer.affine(read=read))
                x = stock.Rescaling(factor.tolist(), shift.tolist(), dtype=dtype)(x)
            elif isinstance(layer, (Chain, ResidualUnit)):
                x = layer.connect(x, run)
            elif type(layer) in COPIED:
                x = (twin := stock_twin(layer, dtype="float32" if layer in exact else dtype))(x)
                twin.set_weights([read(weight) / (inside if layer is classifier else 1) for weight in layer.weights])
            elif type(layer) not in (stock.Dropout, stock.Identity):
                x = _borrow(layer, read, dtype)(x)
        return x

    images = keras.Input(model.input_shape[1:], name="images")
    outputs = replay(model, images, run, column)
    if is_classifier(model):
        outputs = Outputs.of(model).probabilities(outputs, temperature / inside)
    return keras.Model(images, outputs, name=f"{model.name}_folded")


def frozen(folded: keras.Model, weights: Callable[[], list[Any]] | None = None) -> Callable[[Any], Any]:
    """`folded` as a function of pixels of any type. In a graph its `weights` are constants, which oneDNN fuses."""
    own = [] if weights else folded.get_weights()

    def run(images: Any) -> Any:
        with keras.StatelessScope(list(zip(folded.weights, weights() if weights else own, strict=True))):
            return folded(keras.ops.cast(images, "float32"))

    return run


def _pool_last(layers: Layers) -> list[keras.layers.Layer]:
    """Moves max-pooling behind the rising functions that follow it, which then fuse with the convolution."""
    order = list(layers)
    for i, following in enumerate(order[1:]):
        rises = isinstance(following, stock.ReLU) or (isinstance(following, BatchNorm) and following.rises())
        if rises and isinstance(order[i], stock.MaxPooling2D):
            order[i : i + 2] = following, order[i]
    return order


def _borrow(layer: keras.layers.Layer, read: Any, dtype: str) -> keras.layers.Layer:
    """A caller's own layer need have no config to copy it by, so it is called as it is, with today's weights."""
    weights = [read(variable) for variable in layer.trainable_variables]
    state = [read(variable) for variable in layer.non_trainable_variables]

    def call(x: Any) -> Any:
        y = layer.stateless_call(weights, state, x, training=False)[0]
        return keras.tree.map_structure(lambda part: keras.ops.cast(part, dtype) if _is_float(part) else part, y)

    return stock.Lambda(call, dtype=dtype)


def _is_float(tensor: Any) -> bool:
    return "float" in keras.backend.standardize_dtype(tensor.dtype)
