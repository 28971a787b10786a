"""What a training step minimises, on any backend."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_fractal.config.network import CUSTOM
from keras_fractal.config.plan import Plan
from keras_fractal.errors import UsageError
from keras_fractal.layers.chain import Layers
from keras_fractal.layers.drop_path import Path, draw
from keras_fractal.layers.kernels import Tensor
from keras_fractal.layers.weights import seed_states
from keras_fractal.models.columns import column_numbers, replay, sampler_of, statistics_of
from keras_fractal.models.graph import holds_inference
from keras_fractal.models.outputs import Outputs

# No layer draws more often than this in one step.
DRAWS_PER_STEP = 64
Values = dict[int, Tensor]
"""Each variable's value, by its `id`."""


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
        tied: The columns that each step trains beside its sampled sub-network.
        weights: The variables that the optimizer moves.
        statistics: The other weights, which the forward pass updates.
    """

    def __init__(
        self, model: keras.Model, plan: Plan, counts: np.ndarray, start: Tensor = None, loss: Callable | None = None
    ) -> None:
        self.plan, self.sampler = plan, sampler_of(model)
        self.tied = column_numbers(model) if plan.paths == "tied" else []
        if plan.paths == "tied" and (not self.sampler or not self.sampler.trainable or holds_inference(model)):
            raise UsageError("`paths` can be `tied` only for a FractalNet of several columns that is not frozen.")
        self.network, self.outputs, self.own_loss = model, Outputs.of(model), loss
        if plan.model != CUSTOM:
            self.network = keras.Model(model.inputs[0] if start is None else start, model.layers[-1].input)
            self.network.input_spec = None  # It takes images of any size.
            self.outputs = Outputs("logits", self.outputs.units)
        self.handicaps = plan.balance * np.log(np.where(counts, counts / counts.max(), 1), dtype="float32")
        self.weights, self.statistics = model.trainable_weights, model.non_trainable_weights
        self._generators = seed_states(model)
        self._variables = [*self.weights, *self.statistics, *self._generators]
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
        values = [*weights, *statistics, *(batch.seeds[i] for i in range(len(self._generators)))]
        state = dict(zip(map(id, self._variables), values, strict=True))
        outputs, columns, penalties = self.passes(state, batch)
        loss, logits = sum(penalties, self._batch_loss(batch, outputs)), self.outputs.logits(outputs)
        for alone in columns:
            loss += self._column_loss(batch, alone, logits) / len(columns)
        return loss * (batch.labels.shape[0] / self.plan.batch_size), (logits, [state[id(v)] for v in self.statistics])

    def passes(self, state: Values, batch: Batch) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        """The outputs of the sampled network and of the `tied` columns, and the layers' losses. Updates `state`."""
        with keras.StatelessScope([(v, state[id(v)]) for v in self._variables], collect_losses=True) as scope:
            outputs = self.forward(batch.images, self.path(batch))
            penalties = [ops.sum(ops.cast(penalty, "float32")) for penalty in self.network.losses]
        state |= {id(variable): scope.get_current_value(variable) for variable in self._variables}
        return outputs, [self._column_alone(column, batch.images, state) for column in self.tied], penalties

    def forward(self, images: Tensor, path: Path | None) -> Tensor:
        """The training pass. A FractalNet takes the sub-network `path`."""
        with self.sampler.choosing(path) if self.sampler and path else contextlib.nullcontext():
            return self.network(ops.cast(images, "float32"), training=True)

    def path(self, batch: Batch) -> Path | None:
        """The sub-network that a step samples."""
        if not self.sampler:
            return None
        draws = batch.draws if self.plan.draws == "numpy" else draw(self.sampler.units, self.sampler.seed_generator)
        return self.sampler.sample(draws, bool(self.tied))

    def _column_alone(self, column: int, images: Tensor, state: Values) -> Tensor:
        """A column's training pass. In `state`, it moves on the column's own statistics and the random generators."""
        source = statistics_of(self.network, column)

        def run(layers: Layers, x: Tensor) -> Tensor:
            for layer in layers:
                x = layer(x, training=layer.trainable)
            return x

        with keras.StatelessScope([(variable, state[id(source(variable))]) for variable in self._variables]) as scope:
            outputs = replay(self.network, ops.cast(images, "float32"), run, column)
        for variable in [*self._generators, *(v for v in self.statistics if source(v) is not v)]:
            state[id(source(variable))] = scope.get_current_value(variable)
        return outputs

    def _column_loss(self, batch: Batch, outputs: Tensor, teacher: Tensor) -> Tensor:
        loss, share = self._batch_loss(batch, outputs), self.plan.distill
        if not share:
            return loss
        targets = ops.softmax(ops.stop_gradient(teacher) + self.handicaps)
        return (1 - share) * loss + share * self._cross_entropy(targets, self.outputs.logits(outputs))

    def _batch_loss(self, batch: Batch, outputs: Tensor) -> Tensor:
        loss = self._mean_loss(batch.labels, outputs)
        if self.plan.mixup or self.plan.cutmix:
            return batch.share * loss + (1 - batch.share) * self._mean_loss(ops.flip(batch.labels, 0), outputs)
        return loss

    def _mean_loss(self, labels: Tensor, outputs: Tensor) -> Tensor:
        logits = self.outputs.logits(outputs)
        if self.own_loss:
            return self.own_loss(labels, outputs if self.plan.model == CUSTOM else ops.softmax(logits))
        targets = ops.one_hot(labels, logits.shape[-1], dtype="float32")
        # Smoothed evenly, the many labels of a common class would all speak for the rare ones.
        targets = targets * (1 - self.plan.label_smoothing) + self.plan.label_smoothing * ops.softmax(self.handicaps)
        return self._cross_entropy(targets, logits)

    def _cross_entropy(self, targets: Tensor, logits: Tensor) -> Tensor:
        return -ops.mean(ops.sum(targets * ops.log_softmax(logits + self.handicaps), 1))

    def adjust(self, gradients: Sequence[Tensor], weights: Sequence[Tensor], scale: Tensor) -> list[Tensor]:
        """Adds `scale` times the gradient of the L2 term, which the reported loss leaves out, and the biases' rate."""
        plan, adjusted = self.plan, []
        for gradient, weight, variable in zip(gradients, weights, self.weights, strict=True):
            if plan.weight_decay and (plan.decayed == "all" or variable.ndim > 1):
                rate = scale * plan.weight_decay
                if plan.optimizer != "sgd":
                    # Muon and Adam normalise, and would blow a dead branch's decay up to a full step.
                    rate *= ops.cast(ops.any(gradient != 0), "float32")
                gradient = gradient + rate * weight
            adjusted.append(gradient * plan.bias_rate if plan.bias_rate != 1 and variable.name == "bias" else gradient)
        return adjusted
