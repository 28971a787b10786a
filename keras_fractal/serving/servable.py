"""One loaded version of a model."""

from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from google.protobuf.json_format import MessageToDict
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from keras_fractal.data.view import batch_for
from keras_fractal.exporting.manifest import Manifest, load_saved_model


class Servable:
    """Loads a version folder and warms it up.

    Attributes:
        number: The version.
        view: How images are brought to the model's shape.
        max_batch: The most images that run at once.
        inputs: The name of each signature's input.
        signature_defs: The signatures, as TensorFlow Serving's metadata shows them.
    """

    def __init__(self, folder: Path) -> None:
        self.number, self.view = int(folder.name), Manifest.read(folder).view
        self.max_batch = batch_for(self.view.shape)
        self._loaded = load_saved_model(folder)
        definitions = SavedModel.FromString((folder / "saved_model.pb").read_bytes()).meta_graphs[0].signature_def
        self.signature_defs: dict[str, Any] = {
            name: MessageToDict(definition, always_print_fields_with_no_presence=True, preserving_proto_field_name=True)
            for name, definition in definitions.items()
        }
        self.inputs = {name: next(iter(definitions[name].inputs)) for name in sorted(self._loaded.signatures)}
        for name in set(self.inputs) - {"serve_bytes"}:
            self.run(name, np.zeros((1, *self.view.shape), "uint8"))

    def run(self, signature: str, batch: np.ndarray) -> dict[str, np.ndarray]:
        """The outputs of a signature, for a batch of any length."""
        function = self._loaded.signatures[signature]
        parts = [
            function(images=tf.constant(batch[i : i + self.max_batch])) for i in range(0, len(batch), self.max_batch)
        ]
        return {output: np.concatenate([part[output].numpy() for part in parts]) for output in sorted(parts[0])}
