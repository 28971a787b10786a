"""The files of a run folder."""

import contextlib
import csv
import dataclasses
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import filelock
import keras

from keras_fractal.errors import UsageError, check_format
from keras_fractal.training.settings import Settings

FORMAT_VERSION = 1


@contextlib.contextmanager
def locked(folder: Path, marker: str) -> Iterator[None]:
    """Takes a folder that is new, empty, or ours by its `marker` file, for this process alone."""
    if (
        folder.exists()
        and not (folder / marker).is_file()
        and any(not entry.name.startswith(".") for entry in folder.iterdir())
    ):
        raise UsageError(f"{folder} holds other files, which are left alone. Pass a new or empty `run_dir`.")
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / ".lock", blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout as error:
        raise UsageError(f"Another process is working in {folder}. Wait for it, or pass another `run_dir`.") from error
    try:
        yield
    finally:
        lock.release()


def identify(settings: Settings, fingerprint: str) -> dict[str, Any]:
    """What a run or a search stores of its settings and its data, for `check_same`."""
    return {"settings": dataclasses.asdict(settings), "data_fingerprint": fingerprint}


def check_same(
    stored: dict[str, Any], settings: Settings, fingerprint: str, what: str, also: Sequence[str] = ()
) -> None:
    """Refuses settings or data other than the `stored` ones, naming what differs."""
    differences = [*settings.differences(stored["settings"]), *also]
    if stored["data_fingerprint"] != fingerprint:
        then = stored["settings"]["data"]
        moved = f"data was {then}, now {settings.data}"
        differences = [f"the data in {then} has changed" if then == settings.data else moved]
    if differences:
        raise UsageError(
            f"{what}: {'; '.join(differences)}.\nRepeat its settings to resume it, or pass a new `run_dir`."
        )


@dataclasses.dataclass(frozen=True)
class RunFolder:
    """Where each file of a run lies. `metrics.json` is written last, and marks the run as finished."""

    path: Path

    config = property(lambda self: self.path / "config.json")
    history = property(lambda self: self.path / "history.csv")
    metrics = property(lambda self: self.path / "metrics.json")
    model = property(lambda self: self.path / "model.keras")
    validation = property(lambda self: self.path / "validation.npz")
    curves = property(lambda self: self.path / "curves.png")
    logs = property(lambda self: self.path / "tensorboard")
    checkpoint = property(lambda self: self.path / "checkpoints" / "latest.npz")

    def read_config(self) -> dict[str, Any]:
        """The content of `config.json`."""
        try:
            config = json.loads(self.config.read_bytes())
            version = int(config["format_version"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UsageError(f"{self.path} is not a run folder: it has no config.json from `train`.") from error
        check_format(self.path, version, FORMAT_VERSION)
        return config

    def read_history(self) -> list[dict[str, float]]:
        """The rows of `history.csv`."""
        self.read_config()
        if not self.history.is_file():
            raise UsageError(f"The run in {self.path} has not finished an epoch yet.")
        with self.history.open(newline="") as file:
            return [{name: float(value or "nan") for name, value in row.items()} for row in csv.DictReader(file)]

    def load_model(self) -> keras.Model:
        """The trained model."""
        if not self.model.is_file():
            raise UsageError(f"The run in {self.path} has not finished. Run its `train` command again to resume it.")
        return keras.saving.load_model(self.model, compile=False)
