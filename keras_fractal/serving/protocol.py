"""What a request holds, what decoding it costs, and the JSON of its reply."""

import base64
import dataclasses
import json
import math
import os
from collections.abc import Mapping, Sequence
from typing import IO, Any

import numpy as np

from keras_fractal.data.decoding import open_image
from keras_fractal.data.view import View
from keras_fractal.errors import UsageError, check_choice

MAX_IMAGES = 1024
MAX_PIXELS = 2**27


class TooCostly(Exception):
    """Reading a request would take more memory than it was allowed."""


@dataclasses.dataclass(frozen=True)
class Request:
    """A checked request.

    Attributes:
        signature: The name of the signature to run.
        batch: uint8 images, as the model sees them.
        by_row: Whether it came as `instances`, and so wants `predictions`.
    """

    signature: str
    batch: np.ndarray
    by_row: bool

    @classmethod
    def parse(cls, file: IO[bytes], inputs: Mapping[str, str], view: View, allowance: int) -> "Request":
        """Reads a JSON body, given the name of each signature's input, the model's view, and the bytes it may take.

        Files are decoded here, to the pixels that `predict` would find. So a damaged one never
        reaches a batch, and the others can share theirs with any request.
        """
        body = _read(file, allowance)
        # Python's objects for an empty list or a number are far larger than their text.
        objects = 80 * sum(map(body.count, b"[{:")) + 24 * body.count(b",")
        _afford(6 * len(body) + objects, allowance)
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
        allowance -= 3 * len(body) + objects + 2 * len(rows) * math.prod(view.shape)
        _afford(0, allowance)
        if signature == "serve_bytes":
            return cls("serving_default", _decode(_files(rows), view, allowance), by_row)
        return cls(signature, np.stack(list(map(view.of_array, _pixels(rows, view.shape[2])))), by_row)

    @classmethod
    def of_image(cls, file: IO[bytes], signature: str, view: View, allowance: int) -> "Request":
        """The same for a body that is one image file."""
        body = _read(file, allowance)
        return cls(signature, _decode([body], view, allowance - len(body)), True)

    def reply(self, outputs: Mapping[str, np.ndarray], class_names: Sequence[str]) -> dict[str, Any]:
        """The signature's outputs, by row or by column as the request came."""
        columns = {name: values.tolist() for name, values in outputs.items()}
        columns["class_id"] = outputs["probabilities"].argmax(1).tolist()
        columns["label"] = [class_names[number] for number in columns["class_id"]]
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
        # Either alphabet, and with or without its padding.
        return [base64.urlsafe_b64decode(row["b64"] + "==") for row in rows]
    except (TypeError, KeyError, ValueError) as error:
        raise UsageError('Each file must be {"b64": "<its content in base64>"}.') from error


def _read(file: IO[bytes], allowance: int) -> bytes:
    _afford(2 * file.seek(0, os.SEEK_END), allowance)
    file.seek(0)
    return file.read()


def _decode(files: list[bytes], view: View, allowance: int) -> np.ndarray:
    """One file after the other, so the costliest decides the memory."""
    pixels = 0
    for file in files:
        with open_image(file) as image:
            # A long, thin image has large tables for its rows or its columns.
            area = (image.width + 8) * (image.height + 8)
            is_deep = "16" in image.mode + str([tile.args for tile in getattr(image, "tile", ())[:1]])
            is_plain = image.format in ("JPEG", "PNG") and not image.info.get("icc_profile")
            each = 48 if is_deep or image.has_transparency_data else 12 if is_plain else 24
        pixels += area
        _afford(area * each, allowance)
    if pixels > MAX_PIXELS:
        raise UsageError(f"The images have {pixels:,} pixels. The limit for one request is {MAX_PIXELS:,}.")
    _afford(pixels, allowance)  # Many files take long, even if each is small.
    return np.stack([view.read(file) for file in files])


def _afford(cost: int, allowance: int) -> None:
    if cost > allowance:
        raise TooCostly
