"""Inference speed, in Python and as a SavedModel."""

import tempfile
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import keras_fractal as kf
from keras_fractal.models.precision import policy_name
from keras_fractal.training.start import open_devices
from tools.benchmark import twins
from tools.benchmark.race import Contestant, Flags, noise, race


def shifted(model: keras.Model) -> keras.Model:
    """Moves the batch norms off their start. TensorFlow would drop the shifts of zero that no trained network has."""
    for weight in model.weights:
        if weight.ndim == 1:
            weight.assign_add(np.random.default_rng(0).uniform(0.1, 0.2, weight.shape))
    return model


def through_predict(model: keras.Model, images: np.ndarray, batch: int) -> Contestant:
    batches = twins.untuned(tf.data.Dataset.from_tensor_slices(images).batch(batch))
    return lambda: len(model.predict(batches, verbose=0))


def through_signature(loaded: Any, signature: str, batches: list[tf.Tensor]) -> Contestant:
    """Calls a signature on each batch."""
    (name,) = loaded.signatures[signature].structured_input_signature[1]
    return lambda: sum(len(next(iter(loaded.signatures[signature](**{name: x}).values()))) for x in batches)


def predict(given: Flags) -> None:
    """ResNet-50 through `Model.predict`, and ours as a SavedModel too."""
    dtype = open_devices(kf.Settings()).dtype(given.precision)
    keras.config.set_dtype_policy(policy_name(dtype))
    models = {"stock": shifted(keras.applications.ResNet50(weights=None)), "ours": shifted(kf.build("resnet50_v1"))}
    with tempfile.TemporaryDirectory() as folder:
        loaded = tf.saved_model.load(str(kf.export(models["ours"], folder, precision=dtype)))
    for batch, count in ((1, 24), (32, 64)):
        images = noise(count, (224, 224, 3))
        contestants = {name: through_predict(model, images, batch) for name, model in models.items()}
        contestants["our export"] = through_signature(loaded, "serving_default", tf.split(images, count // batch))
        race(f"predict, batch {batch}", contestants, given.rounds)


def export(given: Flags) -> None:
    """The paper's FractalNet as a SavedModel."""
    with tempfile.TemporaryDirectory() as folder:
        model = shifted(kf.build("fractal", seed=0))
        shifted(twins.fractal()).export(f"{folder}/stock", verbose=False)
        paths = {"stock export": f"{folder}/stock"}
        paths |= {f"our {kind}": kf.export(model, f"{folder}/ours", precision=kind) for kind in ("float32", "bfloat16")}
        loaded = {name: tf.saved_model.load(str(path)) for name, path in paths.items()}
        for batch, calls in ((1, 100), (100, 4)):
            batches = {
                name: [tf.cast(noise(batch), "uint8" if "our" in name else "float32")] * calls for name in loaded
            }
            contestants = {name: through_signature(loaded[name], "serving_default", batches[name]) for name in loaded}
            race(f"export, batch {batch}", contestants, given.rounds)


def anytime(given: Flags) -> None:
    """A trained run's signatures, on its test images."""
    run = kf.Run(given.run_dir or "")
    split = run.images()
    batches = [tf.constant(batch) for batch in split.batches(100)]
    with tempfile.TemporaryDirectory() as folder:
        loaded = tf.saved_model.load(str(run.export(folder)))
    names = ("serving_default", "anytime")
    for name in names:
        answers = np.concatenate([loaded.signatures[name](images=batch)["class_id"] for batch in batches])
        print(f"{name}: {np.mean(answers == split.labels):.2%} of {len(split):,} {split.name} images")
    race("batch 100", {name: through_signature(loaded, name, batches[::4]) for name in names}, given.rounds)
