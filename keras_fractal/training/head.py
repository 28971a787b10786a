"""Fits the classifier alone, as a logistic regression on what the other layers make of the images."""

from typing import NamedTuple

import keras
import numpy as np
from keras import ops
from scipy.optimize import minimize
from scipy.special import log_softmax
from threadpoolctl import threadpool_limits

from keras_fractal.data.batches import Batches
from keras_fractal.data.images import spaced
from keras_fractal.layers.chain import infer_layers
from keras_fractal.layers.kernels import Tensor
from keras_fractal.models.columns import replay
from keras_fractal.models.compiling import compiled, in_batches
from keras_fractal.training.devices import Devices

# Weights of the L2 penalty, from strong to weak, for features whose distance from their mean is about one.
PENALTIES, USUAL_PENALTY = (1.0, 0.3, 0.1, 0.03, 0.01), 0.1
MAX_ITERATIONS, MAX_IMAGES, BATCH = 100, 20_000, 32


class Examples(NamedTuple):
    """The classifier's input for some images, and their classes."""

    features: np.ndarray
    labels: np.ndarray


def fit_classifier(
    model: keras.Model, new: np.ndarray, batches: Batches, start: Tensor, handicaps: np.ndarray, devices: Devices
) -> None:
    """Gives the model's classifier the weights from `fit_head`. The `batches` stand for its tensor `start`."""
    classifier, dataset = model.layers[-2], batches.dataset

    def run(inputs: Tensor) -> Tensor:
        features = replay(model, ops.cast(inputs, "float32"), infer_layers, None, start, classifier.input)
        return ops.cast(features, "float32")

    function = compiled(model, run)

    def examples(name: str, labels: np.ndarray) -> Examples:
        chosen = spaced(np.arange(len(labels)), MAX_IMAGES)
        features = in_batches(function, batches.in_order(name, BATCH, chosen), BATCH)
        return Examples(np.concatenate(list(features)), labels[chosen])

    def fit() -> bytes:
        split = dataset.held_out.get("validation")
        train, validation = examples("train", dataset.train.labels), split and examples(split.name, split.labels)
        return np.vstack(fit_head(classifier.get_weights(), new, train, validation or None, handicaps)).tobytes()

    fitted = np.frombuffer(devices.from_chief(fit), "float32").reshape(-1, len(new))
    classifier.set_weights([fitted[:-1], fitted[-1]])


def fit_head(
    weights: list[np.ndarray], new: np.ndarray, train: Examples, validation: Examples | None, handicaps: np.ndarray
) -> list[np.ndarray]:
    """The kernel and the bias whose penalty gives the lowest validation loss.

    Args:
        weights: The classifier's kernel and bias so far.
        new: Whether each class is fitted. The others keep their weights.
        train: What is fitted.
        validation: What chooses the penalty. Without it, the usual one is taken.
        handicaps: What the objective adds to each class's logit in training.
    """
    mean = train.features.mean(0)
    scale = np.sqrt(train.features.var(0).sum()) + 1e-6
    known = weights[0] * ~new, weights[1] * ~new
    # The bias is the weight of a last, constant feature. It is large, so that the penalty spares it.
    inputs = np.column_stack([(train.features - mean) / scale, np.full(len(train.labels), 3)]).astype("float32")
    offsets = (train.features @ known[0] + known[1] + handicaps).astype("float32")
    rows = np.arange(len(inputs))

    def loss_and_gradient(flat: np.ndarray, penalty: float) -> tuple[float, np.ndarray]:
        logits = offsets.copy()
        logits[:, new] += inputs @ flat.reshape(-1, new.sum()).astype("float32")
        logs = log_softmax(logits, 1)
        errors = np.exp(logs)
        errors[rows, train.labels] -= 1
        loss = -logs[rows, train.labels].sum(dtype=float) + penalty * (flat @ flat) / 2
        return loss, (inputs.T @ errors[:, new]).ravel() + penalty * flat

    candidates, flat = [], np.zeros(inputs.shape[1] * new.sum())
    for penalty in PENALTIES if validation else [USUAL_PENALTY]:
        with threadpool_limits(1, "blas"):  # Its waiting threads would take the cores from each other.
            flat = minimize(loss_and_gradient, flat, penalty, "L-BFGS-B", True, options={"maxiter": MAX_ITERATIONS}).x
        fitted, kernel, bias = flat.reshape(-1, new.sum()), known[0].copy(), known[1].copy()
        kernel[:, new] = fitted[:-1] / scale
        bias[new] = 3 * fitted[-1] - mean @ kernel[:, new]
        candidates.append([kernel, bias])
    if not validation:
        return candidates[0]

    def validation_loss(candidate: list[np.ndarray]) -> float:
        logs = log_softmax(validation.features @ candidate[0] + candidate[1] + handicaps, 1)
        return -logs[np.arange(len(logs)), validation.labels].mean()

    return min(candidates, key=validation_loss)
