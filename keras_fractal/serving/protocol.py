"""The JSON of a predict request and of its reply."""

import base64
import dataclasses
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from keras_fractal.data.decoding import open_image
from keras_fractal.data.view import View
from keras_fractal.errors import UsageError, check_choice

MAX_IMAGES = 1024
MAX_PIXELS = 2**27


@dataclasses.dataclass(frozen=True)
class Request:
    """A checked request.

    Attributes:
        signature: The name of the signature to run.
        batch: uint8 images.
        by_row: Whether it came as `instances`, and so wants `predictions`.
    """

    signature: str
    batch: np.ndarray
    by_row: bool

    @classmethod
    def parse(cls, body: bytes, inputs: Mapping[str, str], view: View) -> "Request":
        """Reads a body, given the name of each signature's input and the model's view.

        Files are decoded here, to the pixels that `predict` would find. So a damaged one never
        reaches a batch, and the others can share theirs with any request.
        """
        try:
            content = json.loads(body)
        except (ValueError, RecursionError) as error:
            raise UsageError(f"The body is not JSON: {error}") from error
        if not isinstance(content, dict) or ("instances" in content) == ("inputs" in content):
            raise UsageError('The body must be an object with either "instances" or "inputs".')
        signature = content.get("signature_name") or "serving_default"
        check_choice("signature_name", str(signature)[:100], inputs)
        name, by_row = inputs[signature], "instances" in content
        rows = content["instances"] if by_row else _unwrap(content["inputs"], name)
        if not isinstance(rows, list) or not 0 < len(rows) <= MAX_IMAGES:
            raise UsageError(f"A request holds a list of 1 to {MAX_IMAGES} images.")
        rows = [_unwrap(row, name) for row in rows] if by_row else rows
        if signature == "serve_bytes":
            return cls("serving_default", np.stack([view.read(file) for file in _files(rows)]), by_row)
        return cls(signature, _pixels(rows, view.shape[2]), by_row)

    def reply(self, outputs: Mapping[str, np.ndarray]) -> dict[str, Any]:
        """The signature's outputs, by row or by column as the request came."""
        columns = {name: values.tolist() for name, values in outputs.items()}
        columns["label"] = [label.decode() for label in columns["label"]]
        if not self.by_row:
            return {"outputs": columns}
        return {"predictions": [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]}


def _unwrap(value: Any, name: str) -> Any:
    if not isinstance(value, dict) or "b64" in value:
        return value
    if set(value) != {name}:
        raise UsageError(f'The signature has one input, "{name}".')
    return value[name]


def _pixels(rows: list[Any], channels: int) -> np.ndarray:
    rule = UsageError(
        f"Images must be nested lists of one shape, [height][width][{channels}], of integers from 0 to 255. "
        'For encoded files, set "signature_name" to "serve_bytes".'
    )
    try:
        values = np.array(rows, object)
        if values.ndim != 4 or values.shape[3] != channels or set(map(type, values.flat)) != {int}:
            raise rule
        return np.frombuffer(bytes(values.ravel().tolist()), "uint8").reshape(values.shape)
    except ValueError as error:
        raise rule from error


def _files(rows: list[Any]) -> list[bytes]:
    try:
        files = [base64.b64decode(row["b64"].replace("-", "+").replace("_", "/")) for row in rows]
    except (TypeError, KeyError, ValueError, AttributeError) as error:
        raise UsageError('Each file must be {"b64": "<its content in base64>"}.') from error
    pixels = 0
    for file in files:
        with open_image(file) as image:
            pixels += image.width * image.height
    if pixels > MAX_PIXELS:
        raise UsageError(f"The images have {pixels:,} pixels. The limit for one request is {MAX_PIXELS:,}.")
    return files
