"""What a model sees of an image. Evaluation, prediction and the SavedModel share this code."""

import dataclasses
from typing import Any

import numpy as np
from PIL import Image

from keras_fractal.data.decoding import Decoder, Item

LUMA = (0.299, 0.587, 0.114)


def batch_for(shape: tuple[int, ...]) -> int:
    """How many images of a shape one device should take at a time in inference."""
    return int(np.clip(2**17 // (shape[0] * shape[1]), 8, 128))


@dataclasses.dataclass(frozen=True)
class View:
    """An image or its centre, resized. An image that has the model's size passes unchanged.

    Attributes:
        shape: The model's height, width and channels.
        crop: The share of the largest central box of that aspect, along each side, that is kept.
        whole: Stretches the whole image to the shape, in place of that box.
        decoder: How files become pixels.
    """

    shape: tuple[int, ...]
    crop: float = 1.0
    whole: bool = False
    decoder: Decoder = Decoder()

    def read(self, item: Item) -> np.ndarray:
        """What the model sees of a file."""
        return self.of_array(self.decoder.read(item))

    def of_tensor(self, images: Any) -> Any:
        """Maps uint8 `[N, height, width, 1 or 3]` to uint8 `[N, *shape]`, inside a graph."""
        import tensorflow as tf

        size, target = tf.shape(images)[1:3], self.shape[:2]

        def resize() -> tf.Tensor:
            ratio = tf.reduce_min(tf.cast(size, "float32") / target) * self.crop
            box = tf.clip_by_value(tf.cast(tf.round(ratio * target), "int32"), 1, size)
            top, left = tf.unstack((size - box) // 2)
            centre = images if self.whole else images[:, top : top + box[0], left : left + box[1]]
            return tf.saturate_cast(tf.round(tf.image.resize(centre, target, antialias=True)), "uint8")

        sized = tf.cond(tf.reduce_all(size == target), lambda: images, resize)
        if images.shape[-1] == 3 and self.shape[2] == 1:
            sized = tf.cast(tf.round(tf.reduce_sum(tf.cast(sized, "float32") * LUMA, -1, keepdims=True)), "uint8")
        elif images.shape[-1] != self.shape[2]:
            sized = tf.repeat(sized, self.shape[2], -1)
        return tf.ensure_shape(sized, (None, *self.shape))

    def of_array(self, image: np.ndarray) -> np.ndarray:
        """The same for one image, without TensorFlow."""
        if image.shape == self.shape:
            return image
        if image.shape[:2] != self.shape[:2]:
            size, target = np.array(image.shape[:2], "float32"), np.array(self.shape[:2], "float32")
            box = np.clip(np.round((size / target).min() * np.float32(self.crop) * target), 1, size).astype(int)
            top, left = (image.shape[:2] - box) // 2
            planes = np.moveaxis(image if self.whole else image[top : top + box[0], left : left + box[1]], 2, 0)
            image = np.round(np.stack([self._resize(plane) for plane in planes], 2))
        if (image.shape[2], self.shape[2]) == (3, 1):
            image = np.round((image * np.array(LUMA, "float32")).sum(2, keepdims=True))
        return np.broadcast_to(image.astype("uint8", copy=False), self.shape)

    def _resize(self, plane: np.ndarray) -> np.ndarray:
        # In floats, Pillow's filter is TensorFlow's. With 8 bits it would round between its two passes.
        floats = Image.fromarray(plane.astype("float32"))
        return np.asarray(floats.resize((self.shape[1], self.shape[0]), Image.Resampling.BILINEAR))
