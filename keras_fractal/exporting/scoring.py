"""Scores the full network and each column on labelled images."""

from collections.abc import Iterable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_fractal.exporting.cascade import Outcomes
from keras_fractal.exporting.folding import infer
from keras_fractal.models.columns import column_numbers
from keras_fractal.models.cost import cost


def batch_for(shape: tuple[int, ...]) -> int:
    """How many images one device should take at a time in inference."""
    return int(np.clip(2**17 // (shape[0] * shape[1]), 8, 128))


def confidence(probabilities: tf.Tensor) -> tf.Tensor:
    """One minus the ratio of the two best classes. It tells hard images better than the best one alone."""
    best = tf.math.top_k(probabilities, min(probabilities.shape[-1], 2)).values
    return 1 - best[..., -1] / best[..., 0]


class Scorer:
    """Runs every network of a model with the weights that it has at the time.

    Args:
        model: A classifier from `build`.
        dtype: The precision of the convolutions.
        strategy: The devices that share each batch.
        xla: Whether each device's work is compiled.
    """

    def __init__(
        self,
        model: keras.Model,
        dtype: str = "float32",
        strategy: tf.distribute.Strategy | None = None,
        xla: bool = False,
    ) -> None:
        self.model, self.strategy = model, strategy or tf.distribute.get_strategy()
        self.networks: list[int | None] = [*column_numbers(model), None]
        self.share = batch_for(model.input_shape[1:])
        self.batch_size = self.share * self.strategy.num_replicas_in_sync

        def forward(images: tf.Tensor) -> tf.Tensor:
            return tf.stack([infer(model, images, column, dtype) for column in self.networks], 1)

        def local(images: tf.Tensor) -> tf.Tensor:
            # A function for each replica: a shared one would capture the first replica's variables.
            return tf.function(forward, jit_compile=True, autograph=False)(images) if xla else forward(images)

        def run(images: tf.Tensor) -> tf.Tensor:
            shares = tf.split(images, self.strategy.num_replicas_in_sync)
            spread = self.strategy.experimental_distribute_values_from_function(
                lambda context: shares[context.replica_id_in_sync_group]
            )
            return self.strategy.gather(self.strategy.run(local, (spread,)), 0)

        spec = tf.TensorSpec((None, *model.input_shape[1:]), "uint8")
        self._run = tf.function(run, input_signature=[spec], autograph=False)

    def probabilities(self, batches: Iterable[np.ndarray]) -> np.ndarray:
        """`[networks, images, classes]`. Each batch is padded to divide among the devices, and cut back."""
        results = []
        for images in batches:
            padded = np.pad(images, [(0, -len(images) % self.strategy.num_replicas_in_sync), *[(0, 0)] * 3])
            results.append(self._run(padded).numpy()[: len(images)])
        return np.concatenate(results).swapaxes(0, 1)

    def outcomes(self, batches: Iterable[np.ndarray], labels: np.ndarray) -> Outcomes:
        """How each network does on the images."""
        probabilities = self.probabilities(batches)
        costs = [cost(self.model, column).multiply_adds for column in self.networks]
        return Outcomes(confidence(probabilities).numpy(), probabilities.argmax(2) == labels, np.array(costs))


def accuracies(correct: np.ndarray) -> dict[str, Any]:
    """The count and the accuracies of `Outcomes.correct`, as `metrics.json` holds them."""
    *columns, full = correct.mean(1).tolist()
    return {"examples": correct.shape[1], "accuracy": full, "columns": {str(i): v for i, v in enumerate(columns, 1)}}
