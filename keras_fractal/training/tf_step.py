"""The training step on TensorFlow, for one device, several devices and several machines."""

from typing import Any

import keras
import tensorflow as tf

from keras_fractal.training.objective import Batch, Objective


class TensorFlowStep:
    """Takes steps, as `Devices.make_step` describes.

    Each replica's forward and backward pass is a pure function, which `xla` compiles. The sum of the
    gradients, the update and the statistics stay outside it.
    """

    def __init__(
        self, objective: Objective, optimizer: keras.optimizers.Optimizer, strategy: tf.distribute.Strategy, xla: bool
    ) -> None:
        self.objective, self.optimizer, self.strategy, self.xla = objective, optimizer, strategy, xla
        self.replica_pass = tf.function(self._pass, jit_compile=True, autograph=False) if xla else self._pass
        self.traced = tf.function(self._steps, autograph=False)

    def __call__(self, shares: dict[int, Batch], rates: Any, stop: Any) -> tuple[Any, Any]:
        return self.traced(shares, rates, stop)

    def _steps(self, shares: dict[int, Batch], rates: tf.Tensor, stop: tf.Tensor) -> tuple[Any, tf.Tensor]:
        if self.objective.plan.steps_per_call == 1:
            results = [result[None] for result in self._step(tf.nest.map_structure(lambda x: x[0], (shares, rates)))]
        else:
            dtypes = tf.float32, tf.float32, tf.int32
            results = tf.map_fn(self._step, (shares, rates), parallel_iterations=1, fn_output_signature=dtypes)
        votes = self.strategy.experimental_distribute_values_from_function(lambda context: stop)
        return results, self.strategy.reduce("sum", votes, None)

    def _step(self, inputs: tuple[dict[int, Batch], tf.Tensor]) -> tuple[tf.Tensor, ...]:
        strategy, variables, (shares, rate) = self.strategy, self.objective.statistics, inputs
        self.optimizer.learning_rate.assign(rate)
        batch = strategy.experimental_distribute_values_from_function(lambda at: shares[at.replica_id_in_sync_group])
        loss, logits, statistics = strategy.run(self._update, (batch,))
        if strategy.num_replicas_in_sync > 1:
            flat = strategy.run(lambda parts: tf.concat([tf.reshape(part, [-1]) for part in parts], 0), (statistics,))
            statistics = tf.split(strategy.reduce("mean", flat, None), [v.shape.num_elements() for v in variables])
        for variable, value in zip(variables, statistics, strict=True):
            variable.assign(tf.reshape(value, variable.shape))
        return strategy.reduce("sum", loss, None), strategy.gather(logits, 0), strategy.gather(batch.labels, 0)

    def _update(self, batch: Batch) -> tuple[Any, ...]:
        weights = [tf.convert_to_tensor(variable.value) for variable in self.objective.weights]
        statistics = [tf.convert_to_tensor(variable.value) for variable in self.objective.statistics]
        scale = tf.convert_to_tensor(self.optimizer.scale_loss(1.0), "float32")
        loss, logits, gradients, statistics = self.replica_pass(weights, statistics, batch, scale)
        if isinstance(self.optimizer, keras.optimizers.LossScaleOptimizer):
            # Keras decides on one replica's gradients whether to skip a step. This tells it of any overflow.
            zero_or_nan = tf.add_n([0 * tf.reduce_sum(gradient) for gradient in gradients])
            gradients[-1] += tf.distribute.get_replica_context().all_reduce("sum", zero_or_nan)
        self.optimizer.apply(gradients, self.objective.weights)
        return loss, logits, statistics

    def _pass(self, weights: list[tf.Tensor], statistics: list[tf.Tensor], batch: Batch, scale: tf.Tensor) -> Any:
        """One replica's share of the loss and of the scaled gradients, its logits and its new statistics."""
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(weights)
            loss, (logits, statistics) = self.objective(weights, statistics, batch)
        gradients = tape.gradient(loss, weights, scale, "zero")
        gradients = self.objective.decay(gradients, weights, scale / self.strategy.num_replicas_in_sync)
        return loss, logits, gradients, statistics
