"""The networks inside a FractalNet: the full one, and each column alone."""

import itertools
from collections.abc import Callable
from typing import Any

import keras

from keras_fractal.errors import UsageError, check_range
from keras_fractal.layers import BatchNorm, Branch, Chain, Conv, DropPath, FractalJoin, Glorot, Halve, He, ResidualUnit
from keras_fractal.layers.chain import Layers, Run, run_layers
from keras_fractal.models.graph import Bound, calls_of, check_graph, operations_of

STOCK: dict[type, Any] = {Conv: keras.layers.Conv2D, Halve: keras.layers.MaxPooling2D}


def sampler_of(model: keras.Model) -> DropPath | None:
    """The layer that picks the sub-networks of a FractalNet with several columns."""
    return next((layer for layer in operations_of(model) if isinstance(layer, DropPath)), None)


def column_numbers(model: keras.Model) -> list[int]:
    """1 to C for a FractalNet or a model that holds one, and nothing for another model."""
    if sampler := sampler_of(model):
        return list(range(1, sampler.C + 1))
    kinds = set(map(type, operations_of(model)))
    return [1] if Chain in kinds and ResidualUnit not in kinds else []


def check_column(model: keras.Model, column: int) -> None:
    """Refuses a column that `model` does not have."""
    if not column_numbers(model):
        raise UsageError(f"Only a FractalNet has columns. Received: the model {model.name!r}.")
    check_range("column", column, 1, len(column_numbers(model)))


def replay(
    model: keras.Model,
    x: Any,
    run: Run,
    column: int | None = None,
    start: Any = None,
    end: Any = None,
    without: Layers = (),
) -> Any:
    """Passes `x` through the full network, or through one column, without drop-path.

    Args:
        model: A functional or sequential model, in which others may be nested.
        x: Anything that can be added and scaled: a tensor, a symbolic tensor or a tally.
        run: Applies each list of layers to such a value.
        column: The one column to take.
        start: The tensor of the model that `x` stands for; by default its input.
        end: The one whose value is returned; by default its output.
        without: Units to leave out.
    """
    check_graph(model)
    values = {id(model.inputs[0] if start is None else start): x}
    wanted = model.outputs[0] if end is None else end
    for call in calls_of(model):
        layer, inputs = call.operation, [values[id(tensor)] for tensor in call.inputs if id(tensor) in values]
        if isinstance(layer, Branch) and (column not in (None, layer.column) or layer in without):
            continue
        if not inputs or isinstance(layer, DropPath):
            continue
        if isinstance(layer, FractalJoin):
            y = inputs[0] if len(inputs) == 1 else sum(inputs[1:], inputs[0]) * (1 / len(inputs))
        elif isinstance(layer, ResidualUnit):
            y = layer.connect(inputs[0], run, layer in without)
        elif isinstance(layer, Chain):
            y = layer.connect(inputs[0], run)
        elif len(inputs) < len(call.inputs):
            continue
        elif layer is None:
            y = inputs
        else:
            y = run([layer], inputs[0]) if call.is_plain else run([Bound(call)], inputs)
        values |= {
            id(t): value for t, value in zip(call.outputs, keras.tree.flatten(y), strict=True) if value is not None
        }
        if end is not None and id(end) in values:
            break
    if id(wanted) not in values:
        raise UsageError(f"No path is left from the input of {model.name!r} to its output.")
    return values[id(wanted)]


def statistics_of(model: keras.Model, column: int | None) -> Callable[[keras.Variable], keras.Variable]:
    """Maps each of the model's variables to the one that holds its value for `column`."""
    branches = [layer for layer in operations_of(model) if isinstance(layer, Branch) and layer.column == column]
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
        model: A FractalNet from `build`, or a model that holds one.
        column: From 1, the shallowest, to C, the deepest.

    Example:
        >>> from keras_fractal import build
        >>> extract_column(build("fractal", B=2, C=3, widths=(8, 8)), 1).count_params()
        946
    """
    check_column(model, column)
    images = keras.Input(model.input_shape[1:], name="images")
    outputs = replay(model, images, copying(model, column), column)
    return keras.Model(images, outputs, name=f"{model.name}_column{column}")


def copying(model: keras.Model, column: int | None = None) -> Run:
    """For `replay` on symbolic tensors: applies a copy of each layer, with the statistics of `column`."""
    source, outer, names = statistics_of(model, column), operations_of(model), {"images"}

    def name_for(layer: keras.Operation) -> str:
        # After a reload, the names of inner layers need not be unique. Nor need a head's differ from its backbone's.
        base = layer.name if layer in outer else type(layer).__name__.lower()
        names.add(name := next(n for i in itertools.count() if (n := f"{base}_{i}" if i else base) not in names))
        return name

    def copy(layers: Layers, x: Any) -> Any:
        for layer in layers:
            if isinstance(layer, (Chain, ResidualUnit)):
                x = layer.connect(x, copy)
                continue
            original = layer.operation if isinstance(layer, Bound) else layer
            if isinstance(layer, BatchNorm):
                options = {"momentum": layer.momentum, "epsilon": layer.epsilon, "dtype": layer.dtype_policy}
                options |= {"center": layer.learns, "scale": layer.learns}
                twin = keras.layers.BatchNormalization(name=name_for(layer), trainable=layer.trainable, **options)
            else:
                twin = stock_twin(original, name=name_for(original))
            x = layer.apply(twin, x) if isinstance(layer, Bound) else twin(x)
            for target, weight in zip(getattr(twin, "weights", ()), layer.weights, strict=False):
                target.assign(source(weight))
            if hasattr(twin, "finalize_state"):
                twin.finalize_state()
        return x

    return copy
