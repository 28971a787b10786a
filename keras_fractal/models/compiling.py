"""Compiles a function of a model on either backend."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import numpy as np


def compiled(model: keras.Model, function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """`function` of a batch as a graph, which reads the weights that `model` has at each call."""
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        return tf.function(function, autograph=False)
    import jax

    @jax.jit
    def pure(values: list[Any], batch: Any) -> Any:
        with keras.StatelessScope(list(zip(model.weights, values, strict=True))):
            return function(batch)

    return lambda batch: pure([weight.value for weight in model.weights], batch)


def unoptimised(function: Callable[..., Any]) -> Callable[..., Any]:
    """A TensorFlow `function` without the passes over its graph: it starts sooner, and each call is a little slower."""
    import tensorflow as tf
    from tensorflow.python.eager import context

    def call(*arguments: Any) -> Any:
        usual = context.context().function_call_options  # This thread's; the public switch is the whole process's.
        config = tf.compat.v1.ConfigProto.FromString(usual.config_proto_serialized)
        config.graph_options.rewrite_options.disable_meta_optimizer = True
        context.context().function_call_options = context.FunctionCallOptions(usual.executor_type, config)
        try:
            return function(*arguments)
        finally:
            context.context().function_call_options = usual

    return call


def in_batches(function: Callable[[Any], Any], batches: Iterable[np.ndarray], size: int) -> Iterator[np.ndarray]:
    """`function` of each batch. A short one is padded to `size`, so that one shape is compiled."""
    for batch in batches:
        padded = np.pad(batch, [(0, size - len(batch)), *[(0, 0)] * (batch.ndim - 1)])
        yield np.asarray(function(padded))[: len(batch)]


def gradient(function: Callable[[Any], Any], x: Any) -> Any:
    """That of a scalar `function` at `x`."""
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(x)
            value = function(x)
        return tape.gradient(value, x)
    import jax

    return jax.jit(jax.grad(function))(x)
