"""What a training step minimises, on any backend."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_fractal.config.network import CUSTOM
from keras_fractal.config.plan import Plan
from keras_fractal.layers.drop_path import Path, draw
from keras_fractal.layers.kernels import Tensor
from keras_fractal.layers.weights import seed_states
from keras_fractal.models.columns import sampler_of
from keras_fractal.models.outputs import Outputs

# No layer draws more often than this in one step.
DRAWS_PER_STEP = 64


class Batch(NamedTuple):
    """One replica's part of a step: its examples, what `Objective.chances` gives, and the share from `mix`."""

    images: Tensor
    labels: Tensor
    seeds: Tensor
    draws: list[Tensor]
    share: Tensor = np.float32(1)


class Objective:
    """The loss as a pure function of the weights, which each backend differentiates in its own way.

    Args:
        model: A classifier.
        plan: What to minimise.
        counts: The number of training images in each class.
        start: The tensor of the model that a batch's images stand for, if not its input.
        loss: The mean loss of labels and the model's outputs, in place of the cross-entropy.

    Attributes:
        handicaps: What training adds to each class's logit. A rare class must then win by a wider margin
            (Menon et al., arXiv 2007.07314).
        weights: The variables that the optimizer moves.
        statistics: The other weights, which the forward pass updates.
    """

    def __init__(
        self, model: keras.Model, plan: Plan, counts: np.ndarray, start: Tensor = None, loss: Callable | None = None
    ) -> None:
        self.plan, self.sampler = plan, sampler_of(model)
        self.network, self.outputs, self.own_loss = model, Outputs.of(model), loss
        if plan.model != CUSTOM:
            self.network = keras.Model(model.inputs[0] if start is None else start, model.layers[-1].input)
            self.network.input_spec = None  # It takes images of any size.
            self.outputs = Outputs("logits", self.outputs.units)
        self.handicaps = plan.balance * np.log(np.where(counts, counts / counts.max(), 1), dtype="float32")
        self.weights, self.statistics = model.trainable_weights, model.non_trainable_weights
        self._generators = seed_states(model)
        places = {id(variable): i for i, variable in enumerate(model.non_trainable_variables)}
        self._streams = np.array([2 * plan.seed + (places[id(state)] << 12) for state in self._generators], "int64")
        # Replicas take one sub-network together, and each has dropout masks of its own.
        shared = self.sampler.seed_generator.state if self.sampler else None
        self._own = np.array([state is not shared for state in self._generators], "int64")

    def chances(self, step: int, replica: int) -> tuple[np.ndarray, list[np.ndarray]]:
        """The state of each random generator, and drop-path's numbers. A resumed run thus draws as it would have."""
        streams = self._streams + self._own * (replica << 25)
        # XLA and JAX keep only 32 bits of each half of a seed.
        seeds = np.stack([streams, np.full_like(streams, step * DRAWS_PER_STEP)], 1) % (2**31 - 1)
        rng = np.random.default_rng([self.plan.seed, 2, step])
        return seeds.astype("int32"), draw(self.sampler.units, rng) if self.sampler else []

    def __call__(self, weights: Sequence[Tensor], statistics: Sequence[Tensor], batch: Batch) -> tuple[Tensor, Any]:
        """This replica's share of the mean loss; and its logits and the new statistics."""
        variables = [*self.weights, *self.statistics, *self._generators]
        values = [*weights, *statistics, *(batch.seeds[i] for i in range(len(self._generators)))]
        path = self.sampler.sample(batch.draws) if self.sampler and self.plan.draws == "numpy" else None
        with keras.StatelessScope(list(zip(variables, values, strict=True)), collect_losses=True) as scope:
            outputs = self.forward(batch.images, path)
            penalties = [ops.sum(ops.cast(penalty, "float32")) for penalty in self.network.losses]
        loss = self._mean_loss(batch.labels, outputs)
        if self.plan.mixup or self.plan.cutmix:
            loss = batch.share * loss + (1 - batch.share) * self._mean_loss(ops.flip(batch.labels, 0), outputs)
        loss = sum(penalties, loss) * (batch.labels.shape[0] / self.plan.batch_size)
        return loss, (self.outputs.logits(outputs), [scope.get_current_value(v) for v in self.statistics])

    def forward(self, images: Tensor, path: Path | None) -> Tensor:
        """The training pass through a sub-network from the sampler, or else through one that the model draws."""
        with self.sampler.choosing(path) if self.sampler and path else contextlib.nullcontext():
            return self.network(ops.cast(images, "float32"), training=True)

    def _mean_loss(self, labels: Tensor, outputs: Tensor) -> Tensor:
        logits = self.outputs.logits(outputs)
        if self.own_loss:
            return self.own_loss(labels, outputs if self.plan.model == CUSTOM else ops.softmax(logits))
        targets = ops.one_hot(labels, logits.shape[-1], dtype="float32")
        # Smoothed evenly, the many labels of a common class would all speak for the rare ones.
        targets = targets * (1 - self.plan.label_smoothing) + self.plan.label_smoothing * ops.softmax(self.handicaps)
        return -ops.mean(ops.sum(targets * ops.log_softmax(logits + self.handicaps), 1))

    def decay(self, gradients: Sequence[Tensor], weights: Sequence[Tensor], scale: Tensor) -> list[Tensor]:
        """Adds `scale` times the gradient of the L2 term, which the reported loss leaves out."""
        if not self.plan.weight_decay:
            return list(gradients)
        decayed = []
        for gradient, weight in zip(gradients, weights, strict=True):
            rate = scale * self.plan.weight_decay
            if self.plan.optimizer != "sgd":
                # Muon and Adam normalise, and would blow a dead branch's decay up to a full step.
                rate *= ops.cast(ops.any(gradient != 0), "float32")
            decayed.append(gradient + rate * weight)
        return decayed
