"""Runs the file of one network, as a function from uint8 images of its shape to probabilities."""

import importlib
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from keras_fractal.errors import UsageError

Network = Callable[[np.ndarray], np.ndarray]


def require(module: str, extra: str) -> Any:
    """Imports a module that comes with one of the package's extras."""
    # ONNX Runtime reads this as it is imported, which other modules of its extra may do too.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UsageError(f'This needs {error.name}. In the clone, run: pip install -e ".[{extra}]"') from error


def open_session(path: Path) -> Any:
    """ONNX Runtime's session for a file."""
    onnxruntime = require("onnxruntime", "onnx")
    options = onnxruntime.SessionOptions()
    # A cascade has several sessions, and a server has other work. Waiting threads would take the cores from them.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])


def open_onnx(path: Path) -> Network:
    """The network of an .onnx file."""
    session = open_session(path)
    return lambda images: session.run(None, {"images": images})[0]


def open_litert(path: Path) -> Network:
    """The network of a .tflite file, which takes one image at a time."""
    interpreter = require("ai_edge_litert.interpreter", "litert").Interpreter(
        str(path), num_threads=os.process_cpu_count()
    )
    runner, lock = interpreter.get_signature_runner(), threading.Lock()

    def run(images: np.ndarray) -> np.ndarray:
        with lock:
            return np.concatenate([runner(images=image[None])["probabilities"] for image in images])

    return run


# For each format whose networks are files: their ending, and what opens one.
ENGINES = {"onnx": (".onnx", open_onnx), "litert": (".tflite", open_litert)}
