"""Images that the tests generate, and ways to run other processes."""

import io
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import keras
import numpy as np
from PIL import Image, ImageDraw

ROOT = Path(__file__).parent.parent
CLASSES = ["$a$, b", "café", "猫"]
TINY = {"B": 1, "C": 2, "widths": (8,), "epochs": 2, "batch_size": 16, "precision": "float32"}


class Unit(keras.layers.Layer):
    """A unit as users write one: it has statistics, and cannot be made again from a config."""

    def __init__(self, width):
        super().__init__()
        self.conv, self.norm = keras.layers.Conv2D(width, 1), keras.layers.BatchNormalization()

    def build(self, shape):
        self.conv.build(shape)
        self.norm.build(self.conv.compute_output_shape(shape))

    def call(self, x):
        return self.norm(self.conv(x))


def flags(settings):
    return [f"--{name}={value}" for name, value in settings.items()]


def numpy(x):
    return np.asarray(keras.ops.convert_to_numpy(x), "float32")


def pixels(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, "uint8")


def photo(height=30, width=40, seed=0):
    """A smooth picture that no turn or flip maps onto itself."""
    return Image.fromarray(pixels(3, 4, 3, seed=seed)).resize((width, height), Image.Resampling.BICUBIC)


def scene(seed):
    """A picture with detail at several scales, as a photograph has."""
    layers = [
        Image.fromarray(pixels(n, n, 3, seed=[seed, n])).resize((64, 64), Image.Resampling.BICUBIC) for n in (3, 6, 16)
    ]
    return Image.fromarray(np.average(layers, 0, (3, 2, 1)).astype("uint8"))


def arrow(angle, rng):
    """An arrow of any size, colour and place, on noise. At the angle 0 it points to the right."""
    image = Image.fromarray(rng.integers(0, 90, (48, 48, 3), "uint8"))
    outline = np.array([-1 - 0.2j, 0.2 - 0.2j, 0.2 - 0.6j, 1, 0.2 + 0.6j, 0.2 + 0.2j, -1 + 0.2j])
    turn = np.exp(-1j * np.radians(angle + rng.uniform(-12, 12)))
    points = outline * turn * rng.uniform(9, 15) + complex(*rng.uniform(15, 33, 2))
    ImageDraw.Draw(image).polygon([(point.real, point.imag) for point in points], tuple(rng.integers(130, 256, 3)))
    return image


def save(image, path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    image.save(path)
    return path


def encode(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def write_shapes(root, count=40, classes=CLASSES, size=12, seed=0):
    """Noisy images whose class is the colour of their stripes."""
    for label, name in enumerate(classes):
        (root / name).mkdir(parents=True, exist_ok=True)
        for i in range(count):
            image = pixels(size, size, 3, seed=[seed, label, i]) // 2
            image[::2, :, label % 3] += 120
            Image.fromarray(image).save(root / name / f"{i}.png")
    return root


def tempered(run, probabilities, column=None):
    """What a run's exports make of its model's probabilities."""
    powers = numpy(probabilities) ** (1 / run.trust().temperature(column))
    return powers / powers.sum(1, keepdims=True)


def perturb(model):
    """Gives every weight and statistic its own value, so that a mix-up shows."""
    rng = np.random.default_rng(0)
    for weight in model.weights:
        if weight.ndim == 1:
            weight.assign(numpy(weight) + rng.uniform(-0.3, 0.3, weight.shape))
    return model


def start(*arguments, env=(), **options):
    """Starts Python on this checkout, with its output in pipes."""
    path = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
    env = os.environ | {"PYTHONPATH": path} | dict(env)
    return subprocess.Popen([sys.executable, *map(str, arguments)], env=env, **options)


def finish(process, status=0):
    """Waits for a process, checks its status, and returns its output and errors."""
    try:
        output, errors = process.communicate(timeout=400)
    finally:
        process.kill()
    assert process.returncode == status, errors
    return output, errors


def wait_for(condition, *processes):
    deadline = time.monotonic() + 300
    while not condition():
        for process in processes:
            assert process.poll() is None, process.communicate()[1]
        assert time.monotonic() < deadline
        time.sleep(0.01)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def assert_same_weights(one, other):
    assert len(one.weights) == len(other.weights)
    for a, b in zip(one.get_weights(), other.get_weights(), strict=True):
        np.testing.assert_array_equal(a, b)
