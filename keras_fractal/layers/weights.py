"""Tells a layer's weights apart by what they are, whether or not it is frozen."""

from collections.abc import Sequence

import keras


def sublayers(layer: keras.layers.Layer) -> list[keras.layers.Layer]:
    """The layer and all that it holds, at any depth."""
    return layer._flatten_layers()


def statistics(layer: keras.layers.Layer) -> list[keras.Variable]:
    """The weights that no optimizer ever moves, in the order of `layer.weights`."""
    fixed = {id(variable) for part in sublayers(layer) for variable in part._non_trainable_variables}
    return [weight for weight in layer.weights if id(weight) in fixed]


def seed_states(layer: keras.layers.Layer) -> list[keras.Variable]:
    """The states of a layer's random generators: its variables that are not weights."""
    weights = set(map(id, layer.weights))
    return [variable for variable in layer.non_trainable_variables if id(variable) not in weights]


def frozen_parts(layer: keras.layers.Layer) -> list[int]:
    """The places of the frozen ones among `sublayers`. Keras stores nothing of a part that is made in `build`."""
    return [i for i, part in enumerate(sublayers(layer)) if not part.trainable]


def refreeze(layer: keras.layers.Layer, places: Sequence[int]) -> None:
    """For a layer that has just been built: freezes its `frozen_parts`, and the parts that a frozen part has made."""
    for i, part in enumerate(sublayers(layer)):
        for inner in sublayers(part) if i in places or not part.trainable else ():
            inner.trainable = False
