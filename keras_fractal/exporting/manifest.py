"""What a SavedModel says of itself, and where its versions lie."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from keras_fractal.data.decoding import Decoder
from keras_fractal.data.view import View
from keras_fractal.errors import UsageError, check_format
from keras_fractal.evaluation.cascade import Cascade
from keras_fractal.evaluation.trust import Trust
from keras_fractal.files import reading

FORMAT_VERSION = 2
FORMAT_1_VIEW: dict[str, Any] = {"whole": False, "decoder": {"as_viewer": False}}
MANIFEST = Path("assets.extra/keras_fractal.json")


@dataclasses.dataclass(frozen=True)
class Manifest:
    """Everything but the weights that decides a SavedModel's answers.

    Attributes:
        class_names: The label of each output.
        view: How images are brought to the model's shape.
        precision: "float32" or "bfloat16".
        column: The one column that was exported, if not the whole network.
        cascade: What `anytime` runs, if the signature exists.
        trust: The temperatures that are folded into the weights, and the thresholds for unsure answers.
    """

    class_names: list[str]
    view: View
    precision: str = "float32"
    column: int | None = None
    cascade: Cascade | None = None
    trust: Trust = Trust()

    def write(self, folder: Path) -> None:
        """Saves the manifest in a version folder."""
        content = {"format_version": FORMAT_VERSION} | dataclasses.asdict(self)
        (folder / MANIFEST).write_text(json.dumps(content, indent=2))

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        """Reads the manifest of a version folder."""
        if not (folder / MANIFEST).is_file():
            raise UsageError(f"{folder} is not a SavedModel from `export`: it has no {MANIFEST}.")
        with reading(folder / MANIFEST, "Export the run again."):
            content = json.loads((folder / MANIFEST).read_bytes())
            check_format(folder, content["format_version"], FORMAT_VERSION)
            seen, chosen = FORMAT_1_VIEW | content["view"], content["cascade"]
            view = View(tuple(seen["shape"]), seen["crop"], seen["whole"], Decoder(**seen["decoder"]))
            cascade = chosen and Cascade(tuple(chosen["stages"]), tuple(chosen["thresholds"]))
            trust = Trust(**content.get("trust", {}))
            return cls(content["class_names"], view, content["precision"], content["column"], cascade, trust)


def load_saved_model(folder: Path) -> Any:
    """TensorFlow's object for a version folder."""
    import tensorflow as tf

    with reading(folder, "Export the run again."):
        return tf.saved_model.load(str(folder))


def versions(base: Path) -> dict[int, Path]:
    """The version folders under `base`, oldest first."""
    entries = base.iterdir() if base.is_dir() else ()
    return dict(sorted((int(entry.name), entry) for entry in entries if entry.name.isdecimal()))


def find_version(path: Path) -> Path:
    """`path` if it is a SavedModel, and otherwise the newest version under it."""
    for folder in (path, *reversed(versions(path).values())):
        if (folder / "saved_model.pb").is_file():
            return folder
    raise UsageError(f"There is no SavedModel in {path}, or in a numbered folder under it. `export` writes one.")
