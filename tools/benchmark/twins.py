"""The papers' networks from stock Keras layers, as a reader of the papers would write them."""

import keras
import tensorflow as tf
from keras import KerasTensor as Tensor
from keras import layers

# With these, the `paper` recipe trains a FractalNet as `fit` and the peers do.
LIKE_TWIN = {"paths": "sampled", "affine": True, "initializer": "glorot", "weight_decay": 0.0, "bias_rate": 1.0}


def untuned(batches: tf.data.Dataset) -> tf.data.Dataset:
    """Turns tf.data's autotuning off. With it, Keras can wait for seconds at the end of a pass, and seem slower."""
    options = tf.data.Options()
    options.autotune.enabled = False
    return batches.with_options(options)


def _conv(x: Tensor, width: int, size: int = 3, stride: int = 1) -> Tensor:
    return layers.Conv2D(width, size, stride, "same", use_bias=False)(x)


def _norm(x: Tensor) -> Tensor:
    return layers.BatchNormalization(momentum=0.9, epsilon=1e-5)(x)


def _classify(images: Tensor, x: Tensor) -> keras.Model:
    logits = layers.Dense(10)(layers.GlobalAveragePooling2D()(x))
    return keras.Model(images, layers.Softmax(dtype="float32")(logits))


def fractal(
    C: int = 3, widths: tuple[int, ...] = (64, 128, 256, 512, 512), input_shape: tuple[int, ...] = (32, 32, 3)
) -> keras.Model:
    """A FractalNet with the paper's dropout. Every branch is computed, and no time goes on masks."""

    def join(ends: list[Tensor]) -> Tensor:
        return layers.Average()(ends) if len(ends) > 1 else ends[0]

    def expand(x: Tensor, columns: int, width: int, dropout: float) -> list[Tensor]:
        y = _conv(x, width)
        ends = [layers.ReLU()(_norm(layers.Dropout(dropout)(y) if dropout else y))]
        if columns > 1:
            ends += expand(join(expand(x, columns - 1, width, dropout)), columns - 1, width, dropout)
        return ends

    images = keras.Input(input_shape)
    x = layers.Rescaling(1 / 64, -127.5 / 64)(images)
    for block, width in enumerate(widths):
        x = join([layers.MaxPooling2D(padding="same")(end) for end in expand(x, C, width, block / 10)])
    return _classify(images, x)


def resnet(depth: int) -> keras.Model:
    """A CIFAR ResNet v1 with basic units and shortcut A."""
    images = keras.Input((32, 32, 3))
    x = layers.ReLU()(_norm(_conv(layers.Rescaling(1 / 64, -127.5 / 64)(images), 16)))
    for width in (16, 32, 64):
        for _ in range((depth - 2) // 6):
            extra = width - x.shape[-1]
            y = _norm(_conv(layers.ReLU()(_norm(_conv(x, width, 3, 2 if extra else 1))), width))
            if extra:
                x = keras.ops.pad(x[:, ::2, ::2], [(0, 0), (0, 0), (0, 0), (0, extra)])
            x = layers.ReLU()(x + y)
    return _classify(images, x)


def preactivation_resnet(depth: int) -> keras.Model:
    """A CIFAR ResNet v2 with bottleneck units."""
    images = keras.Input((32, 32, 3))
    x = _conv(layers.Rescaling(1 / 64, -127.5 / 64)(images), 16)
    for width in (16, 32, 64):
        for unit in range((depth - 2) // 9):
            stride = 2 if unit == 0 and width > 16 else 1
            active = layers.ReLU()(_norm(x))
            y = _conv(layers.ReLU()(_norm(_conv(active, width, 1))), width, 3, stride)
            y = _conv(layers.ReLU()(_norm(y)), 4 * width, 1)
            x = y + (x if unit else _conv(active, 4 * width, 1, stride))
    return _classify(images, layers.ReLU()(_norm(x)))
