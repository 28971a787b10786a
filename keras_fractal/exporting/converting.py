"""Writes one folded network as an ONNX or a LiteRT file, through each library's own converter."""

import contextlib
import io
import json
import logging
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_fractal.data.prefetch import chunks
from keras_fractal.models.folding import frozen
from keras_fractal.runtime.engines import require
from keras_fractal.runtime.manifest import MANIFEST, Manifest

OPSET = 17


def write_onnx(folded: keras.Model, path: Path, manifest: Manifest, calibration: np.ndarray | None) -> None:
    """For any size of batch. With `calibration` images, in int8."""
    onnx, tf2onnx = require("onnx", "onnx"), require("tf2onnx", "onnx")
    with _quiet():
        function, spec = _traced(folded, None)
        model, _ = tf2onnx.convert.from_function(function, [spec], OPSET)
    if calibration is not None:
        model = _quantize(model, calibration)
    onnx.helper.set_model_props(model, {MANIFEST.name: json.dumps(manifest.to_json())})
    onnx.save(model, path)


def write_litert(folded: keras.Model, path: Path, manifest: Manifest, calibration: np.ndarray | None) -> None:
    """For one image at a time. With `calibration` images, in int8."""
    require("ai_edge_litert", "litert")
    function, _ = _traced(folded, 1)
    converter = tf.lite.TFLiteConverter.from_concrete_functions([function.get_concrete_function()], tf.Module())
    if calibration is not None:
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        converter.representative_dataset = lambda: ([image[None]] for image in calibration)
    with _quiet():
        path.write_bytes(converter.convert())
    with zipfile.ZipFile(path, "a") as files:  # LiteRT's way for a model to carry files.
        files.writestr(MANIFEST.name, json.dumps(manifest.to_json()))


WRITERS: dict[str, Callable[..., None]] = {"onnx": write_onnx, "litert": write_litert}


def _traced(folded: keras.Model, batch: int | None) -> tuple[Any, tf.TensorSpec]:
    run, spec = frozen(folded), tf.TensorSpec((batch, *folded.input_shape[1:]), "uint8", "images")
    return tf.function(lambda images: {"probabilities": run(images)}, [spec], autograph=False), spec


def _quantize(model: Any, images: np.ndarray) -> Any:
    quantization, onnx = require("onnxruntime.quantization", "onnx"), require("onnx", "onnx")
    batches = ({"images": batch} for batch in chunks(images, 8))

    class Reader(quantization.CalibrationDataReader):  # type: ignore[name-defined]
        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(batches, None)

    # The normalisation before the first convolution and the classifier behind the last cost little, and stay exact.
    nodes = list(model.graph.node)
    convolutions = [i for i, node in enumerate(nodes) if node.op_type == "Conv"] or [0]
    pools = [i for i, node in enumerate(nodes) if node.op_type in ("GlobalAveragePool", "ReduceMean", "MatMul", "Gemm")]
    head = next((i for i in pools if i > convolutions[-1]), len(nodes))
    exact = [node.name for node in (*nodes[: convolutions[0]], *nodes[head:])]
    with tempfile.TemporaryDirectory() as folder, _quiet():
        quantization.quantize_static(
            model,
            target := Path(folder, "int8.onnx"),
            Reader(),
            per_channel=True,
            reduce_range=True,  # Or sums overflow on CPUs without VNNI.
            activation_type=quantization.QuantType.QUInt8,
            nodes_to_exclude=exact,
            extra_options={"CalibMovingAverage": True},  # One extreme image should not widen every range.
        )
        return onnx.load(target)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The converters print and log advice that is meant for their own users."""
    logging.disable(logging.WARNING)
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        logging.disable(logging.NOTSET)
