"""The runs that need a GPU, one after the other. Run it again, on any day, to carry on.

Usage: python -m tools.gpu_queue [--minutes=60] [--data=FOLDER_OR_NAME] [--only=screens,...] [--rehearse]
"""

import dataclasses
import json
import math
import signal
import sys
import time
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np

import keras_fractal as kf
from keras_fractal.cli import flags
from keras_fractal.data.opening import open_source
from keras_fractal.errors import UsageError, check_choice
from keras_fractal.fields import Checked, setting
from keras_fractal.files import write_json

Record = dict[str, Any]

PARTS = ("screens", "fractalnet", "resnets", "fast")
DECAYS = (5e-4, 1e-4, 0.0)  # The recipe's own comes first.
SCREEN_EPOCHS = 24
# A screen must beat the recipe's own by this much, which is about the standard error of their difference.
MARGIN = 0.01
# The epochs of ever longer `fast` runs. The first whose validation accuracy reaches the goal is the last.
LADDER, GOAL = (10, 20, 40, 80), 0.94
FAST = {"recipe": "fast", "widths": (128, 256, 512), "batch_size": 512}
REHEARSAL = {"epochs": 1, "train_examples": 100, "batch_size": 20}


@dataclasses.dataclass(frozen=True)
class Flags(Checked):
    minutes: float | None = setting("Save and stop after this time. Default: at the queue's end.", range=(0.0,))
    data: str = setting("CIFAR-10, by its name or as a folder.", "cifar10")
    only: str = setting("Parts of the queue, with commas between.", ",".join(PARTS))
    work: str = setting("Where the run folders and their checkpoints go.", "runs/queue")
    records: str = setting("Where each finished run's settings, history and scores go.", "docs/queue")
    rehearse: bool = setting("Tries the queue with tiny networks and runs, and keeps its records under --work.", False)


class OutOfTime(Exception):
    """The deadline has passed, and the current run is saved."""


class _Deadline(keras.callbacks.Callback):
    def __init__(self, moment: float) -> None:
        super().__init__()
        self.moment, self.passed = moment, False

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if time.monotonic() >= self.moment and not self.passed:
            self.passed = True
            signal.raise_signal(signal.SIGTERM)  # `train` takes this step, saves, and exits.


@dataclasses.dataclass(frozen=True)
class Queue:
    """Trains under `work`, and writes a record of each finished run to `records`.

    Attributes:
        deadline: The `time.monotonic` at which to stop.
        small: Whether this is a rehearsal.
    """

    data: str
    work: Path
    records: Path
    deadline: float = math.inf
    small: bool = False

    def perform(self, parts: Collection[str] = PARTS) -> None:
        """Each choice rests on validation images, and so on the records alone."""
        if "screens" in parts or "fractalnet" in parts:
            paper = {"recipe": "paper", "model": "fractalnet20"}
            screens = [self._screen(paper | {"paths": "tied", "weight_decay": decay}) for decay in DECAYS]
            screens.append(self._screen(_winner(screens)["given"] | {"paths": "sampled"}))
        if "fractalnet" in parts:
            self.run("fractalnet20", _winner(screens)["given"] | {"epochs": 400, "val_fraction": 0.0})
        if "resnets" in parts:
            for model in ("resnet20", "resnet56"):
                self.run(model, {"recipe": "paper", "model": model, "val_fraction": 0.0})
        if "fast" in parts:
            for epochs in LADDER:
                if self.run(f"fast-{epochs}", FAST | {"epochs": epochs})["scores"]["validation"]["accuracy"] >= GOAL:
                    break

    def run(self, name: str, given: Mapping[str, Any], is_screen: bool = False) -> Record:
        """The record of a run, which is trained or resumed if it has none."""
        path = self.records / f"{name}.json"
        if not path.exists():
            record = self._train(self.work / name, given)
            if is_screen:
                kept = ("validation", "train_seconds", "images_per_second", "devices")
                record["scores"] = {key: record["scores"][key] for key in kept}
            self.records.mkdir(parents=True, exist_ok=True)
            write_json(path, record)
        record = json.loads(path.read_bytes())
        if record["given"] != json.loads(json.dumps(given)):
            raise UsageError(f"{path} is of other settings than the queue now has. Delete it and its run folder.")
        print(_summary(name, record["scores"]), flush=True)
        return record

    def _screen(self, given: Mapping[str, Any]) -> Record:
        name = f"screen-{given['paths']}-{given['weight_decay']:g}"
        return self.run(name, {**given, "epochs": SCREEN_EPOCHS}, is_screen=True)

    def _train(self, folder: Path, given: Mapping[str, Any]) -> Record:
        if time.monotonic() >= self.deadline:
            raise OutOfTime(folder.name)
        settings, stop = {"steps_per_call": 500, **given}, _Deadline(self.deadline)
        if self.small:
            is_resnet = settings.get("model", "").startswith("resnet")
            settings |= REHEARSAL | ({"depth": 8} if is_resnet else {"B": 1, "C": 2, "widths": (4,)})
        try:
            scores = kf.train(folder, data=self.data, export=False, callbacks=[stop], **settings)
        except SystemExit:
            if stop.passed:
                raise OutOfTime(folder.name) from None
            raise
        keras.backend.clear_session()
        run = kf.Run(folder)
        return {
            "given": given,
            "settings": run.config.plan.values() | {"data": Path(self.data).name},
            "versions": run.config.versions,
            "scores": {name: value for name, value in scores.items() if name not in ("run_dir", "report")},
            "history": run.folder.read_history(),
        }


def _winner(screens: list[Record]) -> Record:
    best = max(screens, key=_merit)
    return best if _merit(best) > _merit(screens[0]) + MARGIN else screens[0]


def _merit(screen: Record) -> float:
    """The paper's claim is about both the full network and its deepest column."""
    scores = screen["scores"]["validation"]
    return scores["accuracy"] + [*scores["columns"].values()][-1]


def _summary(name: str, scores: Record) -> str:
    split, found = (scores["split"], scores) if "split" in scores else ("validation", scores["validation"])
    columns = "".join(f", column {column} {1 - accuracy:.2%}" for column, accuracy in found["columns"].items())
    return f"{name}: {split} error {1 - found['accuracy']:.2%}{columns}; {scores['train_seconds']:.0f} s"


def main(arguments: list[str]) -> None:
    if "--help" in arguments:
        return print(__doc__, flags.describe(Flags), sep="\n")
    given = flags.parse(Flags, arguments)
    work, records = Path(given.work).expanduser(), Path(given.records).expanduser()
    if given.rehearse:
        work, records = work / "rehearsal", work / "rehearsal" / "records"
    deadline = math.inf if given.minutes is None else time.monotonic() + 60 * given.minutes
    for part in (parts := given.only.split(",")):
        check_choice("only", part, PARTS)
    if not given.rehearse and np.bincount(open_source(given.data).labels).tolist() != [6_000] * 10:
        raise UsageError("The records are of CIFAR-10, so `data` must be all of it. For a trial, add --rehearse.")
    try:
        Queue(given.data, work, records, deadline, given.rehearse).perform(parts)
        print(f"Finished: {', '.join(parts)}. The records are in {records}.")
    except OutOfTime as stop:
        print(f"The time is up, at {stop}. Run the same command to carry on.")


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except (UsageError, OSError) as error:
        print(error, file=sys.stderr)
        sys.exit(2)
