"""What a model sees of an image. Evaluation, prediction and the SavedModel share this code."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

LUMA = (0.299, 0.587, 0.114)


@dataclasses.dataclass(frozen=True)
class View:
    """The centre of an image, resized. An image that has the model's size passes unchanged.

    Attributes:
        shape: The model's height, width and channels.
        crop: The share of the largest central box of that aspect, along each side, that is kept.
    """

    shape: tuple[int, ...]
    crop: float = 1.0

    def of_tensor(self, images: Any) -> Any:
        """Maps uint8 `[N, height, width, 1 or 3]` to uint8 `[N, *shape]`, inside a graph."""
        import tensorflow as tf

        size, target = tf.shape(images)[1:3], self.shape[:2]

        def resize() -> tf.Tensor:
            ratio = tf.reduce_min(tf.cast(size, "float32") / target) * self.crop
            box = tf.clip_by_value(tf.cast(tf.round(ratio * target), "int32"), 1, size)
            top, left = tf.unstack((size - box) // 2)
            centre = images[:, top : top + box[0], left : left + box[1]]
            return tf.saturate_cast(tf.round(tf.image.resize(centre, target, antialias=True)), "uint8")

        sized = tf.cond(tf.reduce_all(size == target), lambda: images, resize)
        if images.shape[-1] == 3 and self.shape[2] == 1:
            sized = tf.cast(tf.round(tf.reduce_sum(tf.cast(sized, "float32") * LUMA, -1, keepdims=True)), "uint8")
        elif images.shape[-1] != self.shape[2]:
            sized = tf.repeat(sized, self.shape[2], -1)
        return tf.ensure_shape(sized, (None, *self.shape))

    def of_array(self, image: np.ndarray) -> np.ndarray:
        """The same for one image. One that needs no resizing needs no TensorFlow."""
        if image.shape in (self.shape, (*self.shape[:2], 1)):
            return np.broadcast_to(image, self.shape)
        return _traced(self, image.shape[2])(image[None]).numpy()[0]


@functools.cache
def _traced(view: View, channels: int) -> Callable[[np.ndarray], Any]:
    import tensorflow as tf

    spec = tf.TensorSpec((1, None, None, channels), "uint8")
    return tf.function(view.of_tensor, input_signature=[spec], autograph=False)
