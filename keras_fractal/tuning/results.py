"""What a search leaves: a table, a plot and the best trial's flags."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from keras_fractal.errors import UsageError
from keras_fractal.files import replacing, write_csv
from keras_fractal.plots.tradeoff import plot_trials
from keras_fractal.tuning.hypermodel import FAILURES
from keras_fractal.tuning.space import Space


def describe_trial(trial: Any, space: Space) -> dict[str, Any]:
    """A row of the table."""
    values, metrics = space.values(trial.hyperparameters), trial.metrics
    status = FAILURES[int(metrics.get_last_value("failure"))] if metrics.exists("failure") else "done"
    row = {"trial": trial.trial_id, "status": status, "accuracy": trial.score if status == "done" else None}
    for name in ("parameters", "multiply_adds", "seconds", "memory_mb"):
        row[name] = round(metrics.get_last_value(name)) if metrics.exists(name) else None
    row |= {name: values[name] for name in ("epochs", *space.axes)}
    return row | {"defaults": int(trial.trial_id) == 0}


def write_results(folder: Path, trials: Iterable[Any], space: Space, flags: dict[str, Any]) -> list[dict[str, Any]]:
    """Writes trials.csv, trials.png and best.flags with further `flags`, and returns the rows, best first."""
    trials = {trial.trial_id: trial for trial in trials if trial.status == "COMPLETED"}
    rows = [describe_trial(trial, space) for trial in trials.values()]
    rows.sort(key=lambda row: (row["status"] != "done", -(row["accuracy"] or 0), -row["epochs"], int(row["trial"])))
    scored = [row for row in rows if row["status"] == "done"]
    for row in rows:
        row["frontier"] = row in scored and not any(_beats(other, row) for other in scored)
    write_csv(folder / "trials.csv", rows)
    if not scored:
        raise UsageError(f"No trial has a score; {folder / 'trials.csv'} says why. Change the limits or the ranges.")
    plot_trials(scored, folder / "trials.png")
    with replacing(folder / "best.flags") as partial:
        best = space.plan(trials[scored[0]["trial"]].hyperparameters)
        partial.write_text(_as_flags(flags | best.values()), "utf-8")
    return rows


def _as_flags(values: dict[str, Any]) -> str:
    """A flag file with every setting that has a value."""
    lines = []
    for name, value in values.items():
        if name == "data" and isinstance(value, tuple):
            lines += [_as_flags({name: part}) for part in value]
        elif value not in (None, ""):
            text = value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
            if isinstance(value, tuple) and len(value) > 1:
                text = text[1:-1]
            lines.append(f'--{name}="{text}"\n' if re.search(r"\s(#|--)", text) else f"--{name}={text}\n")
    return "".join(lines)


def _beats(one: dict[str, Any], other: dict[str, Any]) -> bool:
    points = [(row["accuracy"], -row["multiply_adds"]) for row in (one, other)]
    return points[0] != points[1] and all(a >= b for a, b in zip(*points, strict=True))
