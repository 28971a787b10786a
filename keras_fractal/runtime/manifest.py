"""What an export says of itself, and where its versions lie."""

import dataclasses
import json
import zipfile
from pathlib import Path
from typing import Any

from keras_fractal.data.decoding import Decoder
from keras_fractal.data.view import View
from keras_fractal.errors import UsageError, check_format
from keras_fractal.evaluation.cascade import Cascade
from keras_fractal.evaluation.trust import Trust
from keras_fractal.files import reading
from keras_fractal.runtime.engines import ENGINES, open_session

FORMAT_VERSION = 2
FORMAT_1_VIEW: dict[str, Any] = {"whole": False, "decoder": {"as_viewer": False}}
MANIFEST = Path("assets.extra/keras_fractal.json")


@dataclasses.dataclass(frozen=True)
class Manifest:
    """Everything but the weights that decides an export's answers.

    Attributes:
        class_names: The label of each output.
        view: How images are brought to the model's shape.
        precision: "float32", "bfloat16" or "int8".
        column: The one column that was exported, if not the whole network.
        cascade: What `anytime` runs, if the signature exists.
        trust: The temperatures that are folded into the weights, and the thresholds for unsure answers.
        format: "saved_model", "onnx" or "litert".
        columns: Those that have a file beside the full network's, in the last two formats.
    """

    class_names: list[str]
    view: View
    precision: str = "float32"
    column: int | None = None
    cascade: Cascade | None = None
    trust: Trust = Trust()
    format: str = "saved_model"
    columns: tuple[int, ...] = ()

    def to_json(self) -> dict[str, Any]:
        """The fields, as they are stored."""
        return {"format_version": FORMAT_VERSION} | dataclasses.asdict(self)

    def write(self, folder: Path) -> None:
        """Saves the manifest in a version folder."""
        (folder / MANIFEST).parent.mkdir(exist_ok=True)
        (folder / MANIFEST).write_text(json.dumps(self.to_json(), indent=2))

    @classmethod
    def read(cls, path: Path) -> "Manifest":
        """Reads the manifest of a version folder, or the one inside an .onnx or a .tflite file."""
        if path.is_dir() and not (path / MANIFEST).is_file():
            raise UsageError(f"{path} is not a model from `export`: it has no {MANIFEST}.")
        with reading(path / MANIFEST if path.is_dir() else path, "Export the run again."):
            content = json.loads(_read_text(path))
            check_format(path, content.pop("format_version"), FORMAT_VERSION)
            seen, chosen = FORMAT_1_VIEW | content["view"], content["cascade"]
            view = View(tuple(seen["shape"]), seen["crop"], seen["whole"], Decoder(**seen["decoder"]))
            cascade = chosen and Cascade(tuple(chosen["stages"]), tuple(chosen["thresholds"]))
            return cls(**content | {"view": view, "cascade": cascade, "trust": Trust(**content.get("trust", {}))})


def _read_text(path: Path) -> str | bytes:
    if path.is_dir():
        return (path / MANIFEST).read_bytes()
    if path.suffix == ENGINES["onnx"][0]:
        return open_session(path).get_modelmeta().custom_metadata_map[MANIFEST.name]
    with zipfile.ZipFile(path) as files:
        return files.read(MANIFEST.name)


def file_name(format: str, column: int | None) -> str:
    """That of the export's main network, or of a further column."""
    return (f"column_{column}" if column else "model") + ENGINES[format][0]


def versions(base: Path) -> dict[int, Path]:
    """The version folders under `base`, oldest first."""
    entries = base.iterdir() if base.is_dir() else ()
    return dict(sorted((int(entry.name), entry) for entry in entries if entry.name.isdecimal()))


def find_version(path: Path) -> Path:
    """`path` if it is an export or one of its files, and otherwise the newest version under it."""
    if path.is_file() and path.suffix in [ending for ending, _ in ENGINES.values()]:
        return path
    for folder in (path, *reversed(versions(path).values())):
        if (folder / "saved_model.pb").is_file() or (folder / MANIFEST).is_file():
            return folder
    raise UsageError(f"There is no export in {path}, or in a numbered folder under it. `export` writes one.")


def needs_tensorflow(path: str) -> bool:
    """Whether the export that `path` stands for is a SavedModel."""
    found = find_version(Path(path).expanduser())
    return found.is_dir() and Manifest.read(found).format == "saved_model"
