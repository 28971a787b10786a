"""Where in an image a network found its answer."""

import keras
import numpy as np
from keras import ops

from keras_fractal.layers.chain import run_layers
from keras_fractal.layers.kernels import Tensor
from keras_fractal.models.columns import replay
from keras_fractal.models.compiling import gradient
from keras_fractal.models.graph import calls_of
from keras_fractal.models.outputs import Outputs

MIN_CELLS = 16


def heat_maps(model: keras.Model, images: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """For each image, a coarse map from 0 to 1 of what raises the logit of its class over the others.

    It is the product of the activations and their gradient (HiResCAM), at the last stage whose map is fine enough.
    """
    calls, outputs = list(calls_of(model)), Outputs.of(model)
    ends = [call.outputs[0] for call in calls if isinstance(call.operation, keras.layers.Identity)]
    ends = [end for end in ends if len(end.shape) == 4 and all(end.shape[1:])]
    ends = [end for end in ends if end.shape[1] * end.shape[2] >= MIN_CELLS] or ends[:1]
    # A model without stages is cut where its last map is pooled.
    pooled = [call.inputs[0] for call in calls if (len(call.inputs[0].shape), len(call.outputs[0].shape)) == (4, 2)]
    cut = (ends or pooled)[-1]
    weights = np.eye(outputs.classes, dtype="float32")[classes]
    weights -= weights.mean(1, keepdims=True)

    def lead(activations: Tensor) -> Tensor:
        return ops.sum(outputs.logits(replay(model, activations, run_layers, start=cut)) * weights)

    activations = replay(model, ops.cast(images, "float32"), run_layers, end=cut)
    maps = np.maximum(np.asarray(ops.sum(activations * gradient(lead, activations), -1), "float32"), 0)
    return maps / np.maximum(maps.max((1, 2), keepdims=True), 1e-12)
