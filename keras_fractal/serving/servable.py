"""One loaded version of a model."""

from pathlib import Path
from typing import Any

import numpy as np

from keras_fractal.runtime.export import Export


class Servable(Export):
    """Loads a version folder and warms it up.

    Attributes:
        number: The version.
        inputs: The name of each signature's input. The server decodes for `serve_bytes` itself.
        signature_defs: The signatures, as TensorFlow Serving's metadata shows them.
    """

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.number, view = int(folder.name), self.manifest.view
        self.inputs = dict.fromkeys(self.signatures, "images") | {"serve_bytes": "image_bytes"}
        is_saved_model = self.manifest.format == "saved_model"
        self.signature_defs = self._stored_defs() if is_saved_model else {name: self._def(name) for name in self.inputs}
        for name in self.signatures:
            self.run(name, np.zeros((1, *view.shape), "uint8"))

    def _stored_defs(self) -> dict[str, Any]:
        from google.protobuf.json_format import MessageToDict
        from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

        definitions = SavedModel.FromString((self.path / "saved_model.pb").read_bytes()).meta_graphs[0].signature_def
        return {
            name: MessageToDict(definition, always_print_fields_with_no_presence=True, preserving_proto_field_name=True)
            for name, definition in definitions.items()
        }

    def _def(self, signature: str) -> dict[str, Any]:
        def tensor(dtype: str, *shape: int) -> dict[str, Any]:
            return {"dtype": f"DT_{dtype}", "tensor_shape": {"dim": [{"size": str(size)} for size in (-1, *shape)]}}

        given = tensor("STRING") if signature == "serve_bytes" else tensor("UINT8", -1, -1, self.manifest.view.shape[2])
        outputs = {"probabilities": tensor("FLOAT", len(self.manifest.class_names)), "label": tensor("STRING")}
        outputs |= dict.fromkeys(["class_id", *["stage"] * (signature == "anytime")], tensor("INT64"))
        return {"inputs": {self.inputs[signature]: given}, "outputs": outputs}
