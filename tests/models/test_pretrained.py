from pathlib import Path

import keras
import numpy as np
import pytest
from safetensors.numpy import save_file

import keras_fractal as kf
from keras_fractal.config import choice
from keras_fractal.models import pretrained
from keras_fractal.training.start import new_plan
from tests.helpers import numpy, photo, pixels, write_shapes

pytestmark = pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="slow to compile on JAX")


def conv(x, kernel, stride):
    """PyTorch's convolution, on channels-last NumPy arrays."""
    side = kernel.shape[-1]
    padded = np.pad(x, [(0, 0), (side // 2,) * 2, (side // 2,) * 2, (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (side, side), (1, 2))[:, ::stride, ::stride]
    return np.tensordot(windows, kernel, ((3, 4, 5), (1, 2, 3)))


def random_timm_resnet18(images):
    """Random tensors under timm's names, and the logits that its forward pass gives with them."""
    rng, tensors = np.random.default_rng(0), {}

    def layer(x, names, width, side, stride):
        shape = (width, x.shape[-1], side, side)
        tensors[f"{names[0]}.weight"] = rng.normal(0, np.prod(shape[1:]) ** -0.5, shape).astype("float32")
        gamma, beta, mean, variance = values = rng.uniform(0.5, 1, (4, width)).astype("float32")
        tensors.update(
            zip([f"{names[1]}.{k}" for k in ("weight", "bias", "running_mean", "running_var")], values, strict=True)
        )
        tensors[f"{names[1]}.num_batches_tracked"] = np.array(9)
        return (conv(x, tensors[f"{names[0]}.weight"], stride) - mean) / np.sqrt(variance + 1e-5) * gamma + beta

    x = layer((images / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225], ("conv1", "bn1"), 64, 7, 2).clip(0)
    x = np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)])
    x = np.lib.stride_tricks.sliding_window_view(x, (3, 3), (1, 2))[:, ::2, ::2].max((4, 5))
    for stage, unit in np.ndindex(4, 2):
        name, width, stride = f"layer{stage + 1}.{unit}", 64 << stage, 2 if stage and not unit else 1
        y = layer(x, (f"{name}.conv1", f"{name}.bn1"), width, 3, stride).clip(0)
        y = layer(y, (f"{name}.conv2", f"{name}.bn2"), width, 3, 1)
        x = (y + (layer(x, (f"{name}.downsample.0", f"{name}.downsample.1"), width, 1, 2) if stride > 1 else x)).clip(0)
    tensors |= {"fc.weight": rng.normal(0, 0.05, (1000, 512)).astype("float32"), "fc.bias": np.ones(1000, "float32")}
    return tensors, x.mean((1, 2)) @ tensors["fc.weight"].T + 1


def test_a_local_file_gives_timms_logits_and_fine_tunes(shapes):
    images = pixels(2, 40, 40, 3)
    tensors, logits = random_timm_resnet18(images)
    save_file(tensors, "timm.safetensors")
    model = kf.build("resnet18", weights="timm.safetensors", input_shape=(40, 40, 3), classifier_activation=None)
    np.testing.assert_allclose(numpy(model(images)), logits, atol=1e-3)
    with pytest.raises(ValueError, match="does not hold timm's weights for resnet34"):
        kf.build("resnet34", weights="timm.safetensors")
    settings = {"image_size": 16, "epochs": 1, "learning_rate": 0.0, "train_examples": 12}
    kf.train("run", data=shapes, weights="timm.safetensors", export=False, **settings)
    tuned = kf.Run("run").model
    assert tuned.output_shape == (None, 3)
    np.testing.assert_array_equal(tuned.get_weights()[0], model.get_weights()[0])


@pytest.mark.download
@pytest.mark.parametrize("name", ["resnet18", "resnet34", "resnet50"])
def test_imagenet_weights_recognise_a_sample_photograph(name):
    from sklearn.datasets import load_sample_image

    photo().resize((640, 427)).save("blur.png")
    keras.utils.save_img("scene.png", load_sample_image("china.jpg"))
    scene, blur = kf.Classifier.of_imagenet(name).classify(["scene.png", "blur.png"], top_k=5)
    assert "palace" in [entry["label"] for entry in scene["top_k"]]
    assert blur["label"] != "palace"


def test_the_default_is_pretrained_for_photographs_alone(cli, shapes, monkeypatch):
    write_shapes(Path("photos"), 6, ["cat", "dog"], size=100)
    quick = ["--epochs=1", "--noexport", "--precision=float32"]
    status, _, errors = cli("train", "--data=photos", "--run_dir=offline", "--image_size=16,96", *quick)
    assert (status, kf.Run("offline").plan.model) == (0, "fractal")
    assert "could not be downloaded" in errors

    save_file(random_timm_resnet18(pixels(1, 32, 32, 3))[0], "timm.safetensors")
    monkeypatch.setattr(pretrained, "download", lambda name: Path("timm.safetensors"))
    assert "--model=fractal" in cli("train", "--data=photos", *quick)[2]
    plan = kf.Run("runs/photos-resnet18").plan
    assert (plan.weights, plan.frozen, plan.image_size) == ("resnet18.tv_in1k", 2, (160, 160))
    assert "Run folder: runs/photos-resnet18" in cli("train", "--data=photos")[1]
    others = [{"model": "fractal"}, {"C": 2}, {"recipe": "paper"}, {"image_size": 32}, {"data": str(shapes)}]
    assert {new_plan({"data": "photos"} | given).plan.model for given in others} == {"fractal"}
    monkeypatch.setattr(choice, "MAX_PRETRAINED_IMAGES", 11)
    assert new_plan({"data": "photos"}).plan.model == "fractal"


@pytest.mark.download
@pytest.mark.parametrize("name", pretrained.REVISIONS)
def test_each_pinned_revision_loads_by_its_name(name):
    assert kf.build(pretrained.network_of(name), weights=name).get_layer("logits").bias.numpy().any()
