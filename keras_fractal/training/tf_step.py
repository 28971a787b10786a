"""The training step on TensorFlow, for one device, several devices and several machines."""

from typing import Any

import keras
import tensorflow as tf

from keras_fractal.training.objective import Batch, Objective


class TensorFlowStep:
    """Takes steps, as `Devices.make_step` describes.

    Each replica's forward and backward pass is a pure function, which `xla` compiles. The gradients are
    summed outside it, and `xla` compiles each replica's update as well.
    """

    def __init__(
        self, objective: Objective, optimizer: keras.optimizers.Optimizer, strategy: tf.distribute.Strategy, xla: bool
    ) -> None:
        self.objective, self.optimizer, self.strategy, self.xla = objective, optimizer, strategy, xla
        self.replica_pass = tf.function(self._pass, jit_compile=True, autograph=False) if xla else self._pass
        if xla:
            _compile_update(getattr(optimizer, "inner_optimizer", optimizer))
        self.traced = tf.function(self._steps, autograph=False)

    def __call__(self, shares: dict[int, Batch], rates: Any, stop: Any) -> tuple[Any, Any]:
        return self.traced(shares, rates, stop)

    def _steps(self, shares: dict[int, Batch], rates: tf.Tensor, stop: tf.Tensor) -> tuple[Any, tf.Tensor]:
        if self.objective.plan.steps_per_call == 1:
            results = [result[None] for result in self._step(tf.nest.map_structure(lambda x: x[0], (shares, rates)))]
        else:
            dtypes = tf.float32, tf.float32, tf.int64
            results = tf.map_fn(self._step, (shares, rates), parallel_iterations=1, fn_output_signature=dtypes)
        votes = self.strategy.experimental_distribute_values_from_function(lambda context: stop)
        return results, self.strategy.reduce("sum", votes, None)

    def _step(self, inputs: tuple[dict[int, Batch], tf.Tensor]) -> tuple[tf.Tensor, ...]:
        strategy, variables, (shares, rate) = self.strategy, self.objective.statistics, inputs
        self.optimizer.learning_rate.assign(rate)
        batch = strategy.experimental_distribute_values_from_function(lambda at: shares[at.replica_id_in_sync_group])
        loss, logits, labels, statistics = strategy.run(self._update, (batch,))
        if strategy.num_replicas_in_sync > 1:
            flat = strategy.run(lambda parts: tf.concat([tf.reshape(part, [-1]) for part in parts], 0), (statistics,))
            statistics = tf.split(strategy.reduce("mean", flat, None), [v.shape.num_elements() for v in variables])
        for variable, value in zip(variables, statistics, strict=True):
            variable.assign(tf.reshape(value, variable.shape))
        return strategy.reduce("sum", loss, None), strategy.gather(logits, 0), strategy.gather(labels, 0)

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
        # TensorFlow keeps 32-bit integers on the host, where NCCL cannot reach them.
        return loss, logits, tf.cast(batch.labels, tf.int64), statistics

    def _pass(self, weights: list[tf.Tensor], statistics: list[tf.Tensor], batch: Batch, scale: tf.Tensor) -> Any:
        """One replica's share of the loss and of the scaled gradients, its logits and its new statistics."""
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(weights)
            loss, (logits, statistics) = self.objective(weights, statistics, batch)
        gradients = tape.gradient(loss, weights, scale, "zero")
        gradients = self.objective.adjust(gradients, weights, scale / self.strategy.num_replicas_in_sync)
        return loss, logits, gradients, statistics


def _compile_update(optimizer: keras.optimizers.Optimizer) -> None:
    """Has each replica update all its weights in one compiled call, in place of some twenty operations for each."""

    def update(strategy: tf.distribute.Strategy, pairs: list[tuple[Any, Any]], rate: tf.Tensor) -> None:
        gradients, variables = zip(*pairs, strict=True)

        def on_replica(unused: tf.Variable, gradients: list[tf.Tensor], rate: tf.Tensor) -> None:
            # A function for each replica: a shared one would capture the first replica's variables.
            @tf.function(jit_compile=True, autograph=False)
            def steps(gradients: list[tf.Tensor], rate: tf.Tensor) -> None:
                for gradient, variable in zip(gradients, variables, strict=True):
                    optimizer.update_step(gradient, variable, rate)

            steps(gradients, tf.convert_to_tensor(rate))

        strategy.extended.update(variables[0], on_replica, args=(list(gradients), rate), group=False)

    optimizer._distributed_tf_update_step = update
