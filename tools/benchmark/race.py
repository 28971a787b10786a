"""Alternating rounds, their medians, and contestants in other processes."""

import dataclasses
import shlex
import statistics
import subprocess
import time
from collections.abc import Callable

import numpy as np

from keras_fractal.fields import Checked, setting

Contestant = Callable[[], float]
"""Does one round's work, and returns its amount, such as the number of images."""


@dataclasses.dataclass(frozen=True)
class Flags(Checked):
    work: str = setting("What to time, with commas between.", "fractal,resnet20,export")
    precision: str = setting("Of training and of `predict`, for both sides.", "auto")
    rounds: int = setting("Timed rounds, after one that warms up.", 3, range=(1,))
    stock: bool = setting("Whether a training race includes stock `fit`, on the twin and on our network.", True)
    run_dir: str | None = setting("For `anytime` and `formats`: a finished run.")
    peer: str | None = setting(
        "NAME=COMMAND of a program that joins the training races. For each line of its input, it takes that many "
        "steps and prints the number of images.",
        repeat=True,
    )


def noise(count: int, shape: tuple[int, ...] = (32, 32, 3)) -> np.ndarray:
    return np.random.default_rng(0).integers(0, 256, (count, *shape), "uint8")


def speeds(contestants: dict[str, Contestant], rounds: int) -> dict[str, list[float]]:
    """Each contestant's work a second in each round. The first round is the one that warms up."""
    found: dict[str, list[float]] = {name: [] for name in contestants}
    for _ in range(rounds + 1):
        for name, contestant in contestants.items():
            start = time.perf_counter()
            found[name].append(contestant() / (time.perf_counter() - start))
    return found


def report(title: str, found: dict[str, list[float]], unit: str = "images/s") -> dict[str, float]:
    """Prints and returns each median speed, with its range and its ratio to the first's. The unit "s" prints times."""
    medians = {name: statistics.median(values[1:]) for name, values in found.items()}
    for name, median in medians.items():
        shown = np.array([median, *found[name][1:]]) ** (-1 if unit == "s" else 1)
        spread, ratio = f"{shown.min():,.1f} to {shown.max():,.1f}", median / next(iter(medians.values()))
        print(f"{title:<28}{name:<30}{shown[0]:>9,.2f} {unit} ({spread}) {ratio:.2f}x", flush=True)
    return medians


def race(title: str, contestants: dict[str, Contestant], rounds: int, unit: str = "images/s") -> None:
    report(title, speeds(contestants, rounds), unit)


def peer(command: str, steps: int) -> Contestant:
    """Starts a program as `Flags.peer` describes it. It ends when its input does."""
    process = subprocess.Popen(shlex.split(command), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def take_steps() -> int:
        assert process.stdout
        print(steps, file=process.stdin, flush=True)
        return int(process.stdout.readline())

    return take_steps
