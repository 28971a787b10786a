"""The update rules and the learning-rate schedules."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_fractal.config.plan import Plan
from keras_fractal.layers.kernels import Tensor, either
from keras_fractal.models.parts import layers_by_stage

# The shares of a run after which the rate falls tenfold.
DROPS = {"halving": [1 - 0.5**k for k in range(1, 11)], "quarters": [1 / 2, 3 / 4], "thirds": [1 / 3, 2 / 3]}
DROPS["late"] = [50 / 70, 65 / 70]


@dataclasses.dataclass(frozen=True)
class Schedule:
    """A linear rise and then a line or a cosine, or the papers' tenfold drops after a warm-up at a tenth."""

    kind: str
    peak: float
    steps: int
    warmup: int = 0

    def __call__(self, step: int) -> float:
        if self.kind not in DROPS:
            left = min((self.steps - step) / max(self.steps - self.warmup, 1), 1)
            fall = {"linear": left, "cosine": (1 - math.cos(math.pi * left)) / 2, "constant": 1}[self.kind]
            return self.peak * min((step + 1) / (self.warmup + 1), fall)
        drops = sum(step >= round(share * self.steps) for share in DROPS[self.kind])
        return self.peak * 0.1 ** (drops + (step < self.warmup))


class FusedSGD(keras.optimizers.SGD):
    """SGD with momentum, in one pass of TensorFlow's over each weight where Keras takes five."""

    def update_step(self, gradient: Tensor, variable: Tensor, learning_rate: Tensor) -> None:
        import tensorflow as tf

        momentum = self.momentums[self._get_variable_index(variable)].value
        tf.raw_ops.ResourceApplyKerasMomentum(
            var=variable.handle,
            accum=momentum.handle,
            lr=learning_rate,
            grad=gradient,
            momentum=self.momentum,
            use_nesterov=self.nesterov,
        )


class ScaledAdam(keras.optimizers.Adam):
    """Adam whose rate for a convolution kernel is in proportion to the kernel's size.

    Batch norm hides that size, and one set of published weights has kernels ten times those of another.

    Args:
        learning_rate: The rate of a kernel whose entries are `USUAL_SIZE`, and of the other weights.
        shares: A further factor for each weight, by its `id`.
    """

    USUAL_SIZE = 0.02

    def __init__(self, learning_rate: float, shares: dict[int, float], **kwargs: Any) -> None:
        super().__init__(learning_rate, **kwargs)
        self._share_of = shares.get

    def build(self, variables: Sequence[keras.Variable]) -> None:
        super().build(variables)
        self.shares = [self._share_of(id(variable), 1.0) for variable in variables]

    def update_step(self, gradient: Tensor, variable: Tensor, learning_rate: Tensor) -> None:
        index = self._get_variable_index(variable)
        rate = learning_rate * self.shares[index]
        if len(variable.shape) == 4:
            sample = variable[:, :, :32]
            rate *= ops.sqrt(ops.mean(sample * sample)) / self.USUAL_SIZE
        if keras.backend.backend() != "tensorflow":
            return super().update_step(gradient, variable, rate)
        import tensorflow as tf

        step = ops.cast(self.iterations + 1, "float32")
        slots = {"var": variable, "m": self._momentums[index].value, "v": self._velocities[index].value}
        tf.raw_ops.ResourceApplyAdam(  # One pass over the weight, where Keras takes a dozen.
            **{name: slot.handle for name, slot in slots.items()},
            beta1_power=self.beta_1**step,
            beta2_power=self.beta_2**step,
            lr=rate,
            beta1=self.beta_1,
            beta2=self.beta_2,
            epsilon=self.epsilon,
            grad=gradient,
        )


class Muon(keras.optimizers.Optimizer):
    """Orthogonalised momentum for convolution kernels, and Adam for the other weights.

    Each kernel is held at unit norm for each filter on average, so the rate is a relative step. A
    kernel without gradient, in a dead branch, is left alone. Keras' own `Muon` gives convolution
    kernels to AdamW.

    Args:
        learning_rate: The rate of the kernels. Adam's rates are fixed shares of it.
    """

    MOMENTUM = 0.7
    NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
    ADAM_SHARE, GAMMA_SHARE = 1 / 6, 1 / 20

    def build(self, variables: Sequence[keras.Variable]) -> None:
        if self.built:
            return
        super().build(variables)
        self.momenta = [self.add_variable_from_reference(variable, "momentum") for variable in variables]
        self.squares = [self.add_variable_from_reference(v, "square") if v.ndim < 4 else None for v in variables]
        self.shares = [self.GAMMA_SHARE if variable.name == "gamma" else self.ADAM_SHARE for variable in variables]

    def update_step(self, gradient: Tensor, variable: keras.Variable, learning_rate: Tensor) -> None:
        index = self._get_variable_index(variable)
        momentum, square = self.momenta[index], self.squares[index]
        if square is None:
            old = [ops.convert_to_tensor(variable), ops.convert_to_tensor(momentum.value)]
            # A live kernel has some gradient on its centre tap.
            live = ops.any(gradient[variable.shape[0] // 2, variable.shape[1] // 2] != 0)
            new = either(live, lambda: self._move_kernel(old[0], old[1], gradient, learning_rate), lambda: old)
            self.assign(variable, new[0])
            self.assign(momentum, new[1])
            return
        step = ops.cast(self.iterations + 1, "float32")
        mean, power = 0.9 * momentum + 0.1 * gradient, 0.99 * square + 0.01 * gradient**2
        self.assign(momentum, mean)
        self.assign(square, power)
        rate = learning_rate * self.shares[index] * ops.sqrt(1 - 0.99**step) / (1 - 0.9**step)
        self.assign_sub(variable, rate * mean / (ops.sqrt(power) + 1e-8))

    def _move_kernel(self, kernel: Tensor, momentum: Tensor, gradient: Tensor, rate: Tensor) -> list[Tensor]:
        filters = kernel.shape[-1]
        momentum = self.MOMENTUM * momentum + gradient
        x = ops.reshape(gradient + self.MOMENTUM * momentum, (-1, filters))
        scale = filters**0.5 / (ops.sqrt(ops.sum(kernel * kernel)) + 1e-12)
        return [kernel * scale - ops.reshape(ops.matmul(x, rate * self._orthogonaliser(x)), kernel.shape), momentum]

    def _orthogonaliser(self, x: Tensor) -> Tensor:
        """What three Newton-Schulz steps multiply `x` by. They work on its Gram matrix, which is far smaller."""
        (a, b, c), identity = self.NEWTON_SCHULZ, ops.eye(x.shape[1], dtype="float32")
        gram = ops.einsum("ki,kj->ij", x, x)
        inverse_norm = 1 / (ops.sqrt(ops.sum(gram * identity)) + 1e-12)
        gram, product = gram * inverse_norm * inverse_norm, identity * inverse_norm
        for _ in range(3):
            factor = a * identity + b * gram + c * ops.matmul(gram, gram)
            gram, product = ops.matmul(ops.matmul(factor, gram), factor), ops.matmul(product, factor)
        return product


def make_optimizer(plan: Plan, model: keras.Model) -> keras.optimizers.Optimizer:
    """The optimizer of a plan. The loop sets its rate in each step."""
    rate = float(plan.learning_rate)
    if plan.optimizer == "scaled_adam":
        shares: dict[int, float] = {}
        for distance, layers in enumerate(reversed(layers_by_stage(model)[:-1])):
            shares |= {id(weight): plan.stage_decay**distance for layer in layers for weight in layer.weights}
        return ScaledAdam(rate, shares)
    if plan.optimizer == "muon":
        return Muon(rate)
    if plan.optimizer == "adam":
        return keras.optimizers.Adam(rate)
    sgd = FusedSGD if keras.backend.backend() == "tensorflow" else keras.optimizers.SGD
    return sgd(rate, momentum=0.9, nesterov=plan.recipe == "fast")
