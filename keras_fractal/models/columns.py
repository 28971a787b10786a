"""The networks inside a FractalNet: the full one, and each column alone."""

from collections.abc import Callable
from typing import Any

import keras

from keras_fractal.errors import UsageError, check_range
from keras_fractal.layers import BatchNorm, Branch, Chain, Conv, DropPath, FractalJoin, Glorot, Halve, He, ResidualUnit
from keras_fractal.layers.chain import Layers, Run, run_layers

STOCK: dict[type, Any] = {Conv: keras.layers.Conv2D, Halve: keras.layers.MaxPooling2D}


def sampler_of(model: keras.Model) -> DropPath | None:
    """The layer that picks the sub-networks of a FractalNet with several columns."""
    return next((layer for layer in model.layers if isinstance(layer, DropPath)), None)


def column_numbers(model: keras.Model) -> list[int]:
    """1 to C for a FractalNet, and nothing for another model."""
    if sampler := sampler_of(model):
        return list(range(1, sampler.C + 1))
    kinds = {type(layer) for layer in model.layers}
    return [1] if Chain in kinds and ResidualUnit not in kinds else []


def check_column(model: keras.Model, column: int) -> None:
    """Refuses a column that `model` does not have."""
    if not column_numbers(model):
        raise UsageError(f"Only a FractalNet has columns. Received: the model {model.name!r}.")
    check_range("column", column, 1, len(column_numbers(model)))


def replay(model: keras.Model, x: Any, run: Run, column: int | None = None, start: Any = None, end: Any = None) -> Any:
    """Passes `x` through the full network, or through one column, without drop-path.

    `run` applies each list of layers, so `x` may be anything that can be added and scaled: a
    tensor, a symbolic tensor or a tally. `start` and `end` are tensors of the model, by default its
    input and its output.
    """
    values = {id(model.inputs[0] if start is None else start): x}
    end = model.outputs[0] if end is None else end
    for layer in model.operations:
        if id(end) in values:
            break
        if isinstance(layer, (keras.layers.InputLayer, DropPath)):
            continue
        if isinstance(layer, Branch) and column not in (None, layer.column):
            continue
        inputs = [values[id(tensor)] for tensor in keras.tree.flatten(layer.input) if id(tensor) in values]
        if not inputs:
            continue
        if isinstance(layer, FractalJoin):
            y = inputs[0] if len(inputs) == 1 else sum(inputs[1:], inputs[0]) * (1 / len(inputs))
        elif isinstance(layer, (Chain, ResidualUnit)):
            y = layer.connect(inputs[0], run)
        else:
            y = run([layer], inputs[0] if len(inputs) == 1 else inputs)
        values[id(layer.output)] = y
    if id(end) not in values:
        raise UsageError(f"The layers of {model.name!r} are shared or nested. Pass a model from `build`.")
    return values[id(end)]


def statistics_of(model: keras.Model, column: int | None) -> Callable[[keras.Variable], keras.Variable]:
    """Maps each of the model's variables to the one that holds its value for `column`."""
    branches = [layer for layer in model.layers if isinstance(layer, Branch) and layer.column == column]
    twins = {id(full): alone for branch in branches for full, alone in branch.statistics()}
    return lambda variable: twins.get(id(variable), variable)


def with_column(model: keras.Model, images: Any, column: int | None, run: Run = run_layers, start: Any = None) -> Any:
    """The output of the full network or of one column, from the model's own layers and outside training."""
    source = statistics_of(model, column)
    with keras.StatelessScope([(weight, source(weight).value) for weight in model.weights]):
        return replay(model, images, run, column, start)


def stock_twin(layer: keras.layers.Layer, **changes: Any) -> keras.layers.Layer:
    """A new, unnamed layer that does what `layer` does, and is Keras' own in place of a faster one of ours."""
    config = layer.get_config() | {"name": None} | changes
    if isinstance(getattr(layer, "kernel_initializer", None), (Glorot, He)):
        del config["kernel_initializer"]
    return STOCK.get(type(layer), type(layer)).from_config(config)


def extract_column(model: keras.Model, column: int) -> keras.Model:
    """Copies one column of a FractalNet into a plain model of stock Keras layers.

    The copy has the batch-norm statistics that the column gathered alone, so it needs no data.

    Args:
        model: A FractalNet from `build`.
        column: From 1, the shallowest, to C, the deepest.

    Example:
        >>> from keras_fractal import build
        >>> extract_column(build("fractal", B=2, C=3, widths=(8, 8)), 1).count_params()
        946
    """
    check_column(model, column)
    source = statistics_of(model, column)

    def copy(layers: Layers, x: keras.KerasTensor) -> keras.KerasTensor:
        for layer in layers:
            if isinstance(layer, BatchNorm):
                twin = keras.layers.BatchNormalization(
                    momentum=layer.momentum, epsilon=layer.epsilon, dtype=layer.dtype_policy
                )
            else:
                # Inner layers get new names: after a reload their own need not be unique.
                twin = stock_twin(layer, name=layer.name if layer in model.layers else None)
            x = twin(x)
            for target, weight in zip(twin.weights, layer.weights, strict=False):
                target.assign(source(weight))
        return x

    images = keras.Input(model.input_shape[1:], name="images")
    return keras.Model(images, replay(model, images, copy, column), name=f"{model.name}_column{column}")
