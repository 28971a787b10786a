"""The one training step, for one device, several devices and several machines."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_fractal.layers import DropPath
from keras_fractal.training.devices import Devices
from keras_fractal.training.settings import Settings

# No layer draws more often than this in one step.
DRAWS_PER_STEP = 64


class Step:
    """Trains a model on batches.

    Each replica's forward and backward pass is a pure function, which XLA can compile. The sum of
    the gradients, the update and the statistics stay outside it.

    Args:
        model: A classifier from `build`, made under the devices' strategy.
        optimizer: A built optimizer, made under the same.
        devices: The replicas.
        settings: Resolved settings.
        metrics: Metrics made outside the strategy, which see the global batch. The first takes the loss.
    """

    def __init__(
        self,
        model: keras.Model,
        optimizer: keras.optimizers.Optimizer,
        devices: Devices,
        settings: Settings,
        metrics: Sequence[keras.metrics.Metric],
    ) -> None:
        self.optimizer, self.devices, self.settings, self.metrics = optimizer, devices, settings, metrics
        self.network = keras.Model(model.inputs[0], model.get_layer("logits").output)
        state = self.network.non_trainable_variables
        self.statistics = [variable for variable in state if variable.name != "seed_generator_state"]
        # Every replica draws the same from these, so all take the same sub-network.
        self.samplers = {id(layer.seed_generator.state) for layer in model.layers if isinstance(layer, DropPath)}
        self.replica_pass = tf.function(self._pass, jit_compile=True, autograph=False) if devices.xla else self._pass
        self.traced = tf.function(self._run, autograph=False)

    def run(self, *arguments: Any) -> tuple[list[tf.Tensor], tf.Tensor]:
        """`_run` as a graph. Under drop-path, constant folding would store the zeros of every dead branch."""
        if not self.samplers:
            return self.traced(*arguments)
        before = tf.config.optimizer.get_experimental_options().get("constant_folding", True)
        tf.config.optimizer.set_experimental_options({"constant_folding": False})
        try:
            return self.traced(*arguments)
        finally:
            tf.config.optimizer.set_experimental_options({"constant_folding": before})

    def _run(self, first: tf.Tensor, shares: dict[int, Any], stop: tf.Tensor) -> tuple[list[tf.Tensor], tf.Tensor]:
        """Takes some steps. Returns the metrics, and whether any worker wants to stop.

        Args:
            first: The number of the first step.
            shares: For each local replica, its images and labels for each step.
            stop: 1.0 if this worker wants to stop.
        """
        strategy = self.devices.strategy

        def step(i: tf.Tensor) -> list[tf.Tensor]:
            def inputs(context: Any) -> tuple[tf.Tensor, ...]:
                replica = context.replica_id_in_sync_group
                return shares[replica][0][i], shares[replica][1][i], first + i, tf.constant(replica, "int64")

            batch = strategy.experimental_distribute_values_from_function(inputs)
            loss, logits, statistics = strategy.run(self._update, batch)
            if self.devices.replicas > 1:
                sizes = [variable.shape.num_elements() for variable in self.statistics]
                flat = strategy.run(
                    lambda parts: tf.concat([tf.reshape(part, [-1]) for part in parts], 0), (statistics,)
                )
                statistics = tf.split(strategy.reduce("mean", flat, None), sizes)
            for variable, value in zip(self.statistics, statistics, strict=True):
                variable.assign(tf.reshape(value, variable.shape))
            self.metrics[0].update_state(strategy.reduce("sum", loss, None))
            labels, probabilities = strategy.gather(batch[1], 0), tf.nn.softmax(strategy.gather(logits, 0))
            for metric in self.metrics[1:]:
                metric.update_state(labels, probabilities)
            return [i + 1]

        if self.settings.steps_per_call == 1:
            step(tf.constant(0, "int64"))
        else:
            count = tf.shape(next(iter(shares.values()))[1], "int64")[0]
            tf.while_loop(lambda i: i < count, step, [tf.constant(0, "int64")], parallel_iterations=1)
        votes = strategy.experimental_distribute_values_from_function(lambda context: stop)
        return [metric.result() for metric in self.metrics], strategy.reduce("sum", votes, None) > 0

    def _update(self, images: tf.Tensor, labels: tf.Tensor, step: tf.Tensor, replica: tf.Tensor) -> tuple[Any, ...]:
        variables = self.network.trainable_variables
        weights, statistics = ([tf.convert_to_tensor(v.value) for v in group] for group in (variables, self.statistics))
        scale = tf.convert_to_tensor(self.optimizer.scale_loss(1.0), "float32")
        loss, logits, gradients, statistics = self.replica_pass(
            weights, statistics, images, labels, step, replica, scale
        )
        if self.devices.dtype == "float16":
            # Keras decides on one replica's gradients whether to skip a step. This tells it of any overflow.
            zero_or_nan = tf.add_n([0 * tf.reduce_sum(gradient) for gradient in gradients])
            gradients[-1] += tf.distribute.get_replica_context().all_reduce("sum", zero_or_nan)
        self.optimizer.apply(gradients, variables)
        return loss, logits, statistics

    def _pass(
        self,
        weights: list[tf.Tensor],
        statistics: list[tf.Tensor],
        images: tf.Tensor,
        labels: tf.Tensor,
        step: tf.Tensor,
        replica: tf.Tensor,
        scale: tf.Tensor,
    ) -> tuple[tf.Tensor, tf.Tensor, list[tf.Tensor], list[tf.Tensor]]:
        """One replica's share of the loss and of the scaled gradients, its logits and its new statistics."""
        settings, variables = self.settings, self.network.non_trainable_variables
        values = dict(zip(map(id, self.statistics), statistics, strict=True))
        # Random states follow from the step, so that a resumed run draws what it would have drawn.
        for i, variable in enumerate(variables):
            if id(variable) not in values:
                stream = (settings.seed << 32) + (i << 12) + replica * int(id(variable) not in self.samplers)
                values[id(variable)] = tf.stack([stream, step * DRAWS_PER_STEP])
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(weights)
            state = [values[id(variable)] for variable in variables]
            logits, state = self.network.stateless_call(weights, state, tf.cast(images, "float32"), training=True)
            logits = tf.cast(logits, "float32")
            smoothing = settings.label_smoothing or 0.0
            targets = tf.one_hot(labels, logits.shape[-1]) * (1 - smoothing) + smoothing / logits.shape[-1]
            loss = tf.reduce_sum(tf.nn.softmax_cross_entropy_with_logits(targets, logits)) / settings.batch_size
        gradients = tape.gradient(loss, weights, scale, "zero")
        if settings.weight_decay:
            decay = scale * settings.weight_decay / self.devices.replicas
            gradients = [gradient + decay * weight for gradient, weight in zip(gradients, weights, strict=True)]
        values = dict(zip(map(id, variables), state, strict=True))
        return loss, logits, gradients, [values[id(variable)] for variable in self.statistics]
