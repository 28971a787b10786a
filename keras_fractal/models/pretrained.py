"""ImageNet weights for ResNets, read from timm's safetensors files."""

import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path

import keras

from keras_fractal.errors import UsageError
from keras_fractal.layers import BatchNorm, ResidualUnit
from keras_fractal.layers.chain import Layers
from keras_fractal.models.fractal import Fractal
from keras_fractal.models.parts import Ends, classifier_of, stem_of
from keras_fractal.models.resnet import ResNet

Weights = str | os.PathLike[str]
# Depth and version. Versions 1 and 1.5 differ only in bottlenecks.
PUBLISHED = ((18, 1), (18, 1.5), (34, 1), (34, 1.5), (50, 1.5))
# timm's repositories on the Hugging Face hub, each with the revision that was tested.
REVISIONS = {
    "resnet18.a1_in1k": "491b427b45c94c7fb0e78b5474cc919aff584bbf",
    "resnet18.tv_in1k": "bbd144b3e5565108aad885f145491d11bc6ce807",
    "resnet34.a1_in1k": "0e8757122c4c09b15fb9300c0fd09b3fe89e28bf",
    "resnet50.a1_in1k": "767268603ca0cb0bfe326fa87277f19c419566ef",
}
CROP = 0.95
MEAN = tuple(255 * value for value in (0.485, 0.456, 0.406))
STD = tuple(255 * value for value in (0.229, 0.224, 0.225))


def is_timm(weights: Weights) -> bool:
    """Whether `weights` names timm's weights, on the hub or on disk."""
    return is_named(weights) or Path(weights).suffix == ".safetensors"


def is_named(weights: Weights) -> bool:
    """Whether `weights` names weights on the hub."""
    return weights == "imagenet" or weights in REVISIONS


def network_of(weights: Weights) -> str:
    """The preset that timm's `weights` are for. ResNet-18, if they do not say."""
    return str(weights).partition(".")[0] if weights in REVISIONS else "resnet18"


def existing(weights: Weights) -> Path:
    """The path of a weights file, which must exist."""
    if not Path(weights).is_file():
        names = ", ".join(["imagenet", *REVISIONS])
        raise UsageError(f"`weights` must be one of {names}, or the path of a file. Received: {os.fspath(weights)!r}.")
    return Path(weights)


def class_names() -> list[str]:
    """The names of ImageNet's 1000 classes, in the order of the classifier's outputs."""
    from tensorflow_datasets.datasets.siscore.labels import IMAGENET_LABELS_LIST

    return [synonyms.split(",")[0] for synonyms in IMAGENET_LABELS_LIST]


def locate(weights: Weights, network: Fractal | ResNet) -> Path:
    """The file of timm's `weights` for a network, which is downloaded if they are named."""
    published = [ResNet(depth, version, seed=network.seed).complete() for depth, version in PUBLISHED]
    if not isinstance(network, ResNet) or network.complete() not in published:
        raise UsageError("ImageNet weights exist for resnet18, resnet34 and resnet50 (version 1.5), unchanged.")
    weights = f"resnet{network.depth}.a1_in1k" if weights == "imagenet" else weights
    return download(str(weights)) if is_named(weights) else existing(weights)


def assemble(network: Fractal | ResNet, ends: Ends, weights: Weights) -> keras.Model:
    """Builds `network` with timm's weights and their normalisation."""
    from safetensors import SafetensorError
    from safetensors.numpy import load_file

    if ends.input_shape and ends.input_shape[-1] != 3:
        raise UsageError(f"ImageNet weights need 3 channels. Received: input_shape={ends.input_shape}.")
    path = locate(weights, network)
    model = network.assemble(dataclasses.replace(ends, mean=MEAN, std=STD))
    try:
        tensors = load_file(path)
        for name, layer in _counterparts(model):
            if isinstance(layer, BatchNorm):
                parts = ("weight", "bias", "running_mean", "running_var", "num_batches_tracked")
                layer.set_weights([tensors.pop(f"{name}.{part}").astype("float32") for part in parts])
            else:
                layer.set_weights([tensors.pop(f"{name}.weight").transpose(2, 3, 1, 0)])
        head = [tensors.pop("fc.weight").T, tensors.pop("fc.bias")]
        if tensors:
            raise ValueError(f"it also holds {min(tensors)}")
    except (SafetensorError, KeyError, ValueError) as error:
        raise UsageError(f"{weights} does not hold timm's weights for {model.name}: {error}") from error
    if (classifier := classifier_of(model)) and classifier.units == len(head[1]):
        classifier.set_weights(head)
    return model


def download(name: str) -> Path:
    """The file of one of `REVISIONS`. Once it is in the hub's cache, no network is needed."""
    from huggingface_hub import hf_hub_download

    repository = f"timm/{name}"
    try:
        return Path(hf_hub_download(repository, "model.safetensors", revision=REVISIONS[name]))
    except Exception as error:  # A cut connection raises the errors of whichever HTTP library the hub uses.
        raise UsageError(
            f"Could not download {repository} from huggingface.co ({type(error).__name__}). "
            "Check the network, or pass the path of its model.safetensors as the weights."
        ) from error


def _counterparts(model: keras.Model) -> Iterator[tuple[str, keras.layers.Layer]]:
    """timm's name for each convolution and batch norm."""

    def weighted(layers: Layers) -> list[keras.layers.Layer]:
        return [layer for layer in layers if layer.weights]

    stem, stage, index = stem_of(model), 1, 0
    assert stem
    yield from zip(("conv1", "bn1"), weighted(stem.steps), strict=True)
    for unit in (layer for layer in model.layers if isinstance(layer, ResidualUnit)):
        if unit.strides > 1:
            stage, index = stage + 1, 0
        for i, layer in enumerate(weighted(unit.residual)):
            yield f"layer{stage}.{index}.{'bn' if i % 2 else 'conv'}{i // 2 + 1}", layer
        for i, layer in enumerate(weighted(unit.skip)):
            yield f"layer{stage}.{index}.downsample.{i}", layer
        index += 1
