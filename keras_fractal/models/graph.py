"""The calls of a functional model in their order, through any models that are nested in it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import keras

from keras_fractal.errors import UsageError


class Call(NamedTuple):
    """An operation from some symbolic tensors to others. Without one, each input stands for its output."""

    operation: keras.Operation | None
    inputs: list[keras.KerasTensor]
    outputs: list[keras.KerasTensor]
    arguments: Any = None

    @property
    def is_plain(self) -> bool:
        """Whether a layer was called on one tensor, with nothing else that matters outside training."""
        others = {name for name, value in self.arguments.kwargs.items() if value is not None} - {"training"}
        one_tensor = len(self.arguments.args) == 1 and isinstance(self.arguments.args[0], keras.KerasTensor)
        return isinstance(self.operation, keras.layers.Layer) and one_tensor and not others


class Bound(keras.layers.Layer):
    """Any other call, as a layer that takes a list of its tensors."""

    def __init__(self, call: Call) -> None:
        super().__init__(autocast=False)
        self.operation: Any = call.operation
        self._call_of = lambda: call  # Keras would track and copy the call itself.
        self.built = True

    def apply(self, operation: Any, tensors: list[Any]) -> Any:
        """Calls `operation` as the model calls its own, with these tensors."""
        call = self._call_of()
        args, kwargs = call.arguments.fill_in(dict(zip(map(id, call.inputs), tensors, strict=True)))
        return operation(*args, **{name: value for name, value in kwargs.items() if name != "training"})

    def call(self, tensors: list[Any], training: bool = False) -> Any:
        return self.apply(self.operation, tensors)

    def compute_output_spec(self, tensors: list[Any], **kwargs: Any) -> Any:
        return self.apply(self.operation.compute_output_spec, tensors)


def graph_of(operation: Any) -> keras.Function | None:
    """The graph of a functional or a built sequential model."""
    graph = operation._functional if isinstance(operation, keras.Sequential) else operation
    return graph if isinstance(graph, keras.Function) else None


def check_graph(model: keras.Model) -> None:
    """Refuses a model without a graph."""
    if graph_of(model) is None:
        raise UsageError("The model needs a `keras.Input`. Pass keras.Model(images, model(images)).")


def calls_of(model: keras.Model) -> Iterator[Call]:
    """Each call after those that it depends on. A subclassed model is one operation."""
    graph = graph_of(model)
    depths = graph._nodes_by_depth if graph is not None else {}
    for node in (node for depth in sorted(depths, reverse=True) for node in depths[depth] if not node.is_input):
        if (inner := graph_of(node.operation)) is None:
            yield Call(node.operation, node.input_tensors, node.outputs, node.arguments)
        else:
            yield Call(None, node.input_tensors, inner.inputs, node.arguments)
            yield from calls_of(node.operation)
            yield Call(None, inner.outputs, node.outputs)


def operations_of(model: keras.Model) -> list[keras.Operation]:
    """The operations of `calls_of`."""
    return [call.operation for call in calls_of(model) if call.operation is not None]


def holds_inference(model: keras.Model) -> bool:
    """Whether a nested model is called with `training=False`, the usual way to fine-tune and keep its statistics."""
    nested = [call for call in calls_of(model) if call.operation is None and call.arguments]
    return any(call.arguments.kwargs.get("training") is False for call in nested)
