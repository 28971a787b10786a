"""Batch normalisation, with the dropout that precedes it in a FractalNet unit."""

from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_fractal.layers import kernels
from keras_fractal.layers.kernels import Tensor

Read = Callable[[keras.Variable], Tensor]


@keras.saving.register_keras_serializable("keras_fractal")
class BatchNorm(keras.layers.Layer):
    """Fused batch normalisation of channels-last images.

    The moving statistics start as a plain average, so that they are right after a few updates: a
    column alone is sampled in only a small share of the steps.

    Args:
        dropout: Rate of element-wise dropout before the normalisation. The moving statistics
            describe the input without it, which is what inference sees.
        momentum: Weight of the past in the moving statistics.
        epsilon: Added to the variance.
        seed: Seed of the dropout.
        learns: Whether there is a scale and a shift to learn. Caffe's layer has neither.
    """

    def __init__(
        self,
        dropout: float = 0.0,
        momentum: float = 0.9,
        epsilon: float = 1e-5,
        seed: int | None = None,
        learns: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.dropout, self.momentum, self.epsilon, self.seed = dropout, momentum, epsilon, seed
        self.learns = learns
        if dropout:
            self.seed_generator = keras.random.SeedGenerator(seed)

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        def add(name: str, initializer: str, trainable: bool, shape: tuple = input_shape[-1:]) -> keras.Variable:
            return self.add_weight(
                shape=shape, initializer=initializer, trainable=trainable, name=name, autocast=False, aggregation="mean"
            )

        if self.learns:
            self.gamma = add("gamma", "ones", True)
            self.beta = add("beta", "zeros", True)
        self.moving_mean = add("moving_mean", "zeros", False)
        self.moving_variance = add("moving_variance", "ones", False)
        self.updates = add("updates", "zeros", False, ())

    def call(self, x: Tensor, training: bool = False) -> Tensor:
        if not (training and self.trainable):
            return kernels.normalize(x, *self.learnt(), self.moving_mean, self.moving_variance, self.epsilon)
        kept = 1 - self.dropout
        if self.dropout:
            x = x * kernels.keep_mask(x, self.dropout, self.seed_generator)
        # Normalising cancels dropout's factor of 1 / kept everywhere but in epsilon.
        y, mean, variance = kernels.normalize_batch(x, *self.learnt(), self.epsilon * kept**2)
        if self.dropout:
            # The mask scales both the mean and the mean square by `kept`.
            variance = ops.relu((variance + mean**2) / kept - (mean / kept) ** 2)
            mean = mean / kept
        rate = ops.maximum(1 / self.updates.assign_add(1.0), 1 - self.momentum)
        for moving, value in ((self.moving_mean, mean), (self.moving_variance, variance)):
            moving.assign(moving + rate * (value - moving))
        return y

    def learnt(self, read: Read = ops.convert_to_tensor) -> tuple[Tensor, Tensor]:
        """The scale and the shift of the normalised input. `read` gives each weight's value."""
        if self.learns:
            return read(self.gamma), read(self.beta)
        return ops.ones(self.moving_mean.shape, "float32"), ops.zeros(self.moving_mean.shape, "float32")

    def affine(self, bias: keras.Variable | None = None, read: Read = ops.convert_to_tensor) -> tuple[Tensor, Tensor]:
        """The factor and the shift that the layer applies outside training, with a `bias` that is added before it."""
        gamma, beta = self.learnt(read)
        factor, mean = gamma * ops.rsqrt(read(self.moving_variance) + self.epsilon), read(self.moving_mean)
        return factor, beta - (mean if bias is None else mean - ops.cast(read(bias), "float32")) * factor

    def rises(self) -> bool:
        """Whether a larger input gives a larger output in every channel."""
        return not self.learns or bool(self.gamma.numpy().min() > 0)

    def compute_output_shape(self, input_shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        names = ("dropout", "momentum", "epsilon", "seed", "learns")
        return super().get_config() | {name: getattr(self, name) for name in names}
