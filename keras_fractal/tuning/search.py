"""`tune`: a search that can be killed, resumed and shared."""

import contextlib
import ctypes
import gc
import json
import logging
import os
import time
from pathlib import Path
from typing import Any

import keras
import keras_tuner
import psutil

from keras_fractal.config.settings import Settings
from keras_fractal.errors import UsageError, check_choice, check_range
from keras_fractal.files import StrPath, reading, write_json
from keras_fractal.runs.folder import locked
from keras_fractal.runs.formats import Identity, refuse
from keras_fractal.training.start import default_folder
from keras_fractal.tuning.hypermodel import FAILURES, Failure, HyperModel
from keras_fractal.tuning.oracles import TUNERS, make_oracle
from keras_fractal.tuning.results import write_results

logger = logging.getLogger(__name__)

SEARCH = "search.json"


def tune(
    run_dir: StrPath | None = None,
    tuner: str | None = None,
    max_trials: int | None = None,
    export_dir: StrPath | None = None,
    **arguments: Any,
) -> list[dict[str, Any]]:
    """Searches, or resumes a search, and returns the table of trials, best first. A worker returns no rows.

    Args:
        run_dir: The search's folder; by default runs/<data>-<model>-search.
        tuner: "hyperband" (the default), "bayesian" or "random".
        max_trials: By default 20, or all of Hyperband's brackets. A resumed search may raise it.
        export_dir: Goes into best.flags. A search exports nothing.
        **arguments: Those of `HyperModel`.
    """
    check_choice("tuner", tuner or TUNERS[0], TUNERS)
    check_range("max_trials", 1 if max_trials is None else max_trials, 1)
    shared = [f"KERASTUNER_{name}" in os.environ for name in ("ORACLE_IP", "ORACLE_PORT", "TUNER_ID")]
    if shared[0] and not all(shared):
        raise UsageError("With KERASTUNER_ORACLE_IP, set KERASTUNER_ORACLE_PORT and KERASTUNER_TUNER_ID too.")
    worker = shared[0] and "chief" not in os.environ["KERASTUNER_TUNER_ID"]
    given = Settings(**{name: value for name, value in arguments.items() if hasattr(Settings, name)})
    folder = Path(run_dir or default_folder(given.for_plan(), "-search")).expanduser()
    stored, left = _read(folder / SEARCH)
    ranges = left.get("ranges", {}) | dict(arguments.get("ranges") or {})
    hypermodel = HyperModel(**left | {name: v for name, v in arguments.items() if v is not None} | {"ranges": ranges})
    if not run_dir and not stored:
        folder = default_folder(hypermodel.prepared.plan.values(), "-search")
    space, tuner = hypermodel.space, tuner or stored.get("tuner", TUNERS[0])
    max_trials, export_dir = max_trials or stored.get("max_trials"), export_dir or stored.get("export_dir")
    kept = {"fixed": list(space.given), "max_trials": max_trials, "export_dir": export_dir and str(export_dir)}
    search = {"tuner": tuner, "column": hypermodel.column, "limits": hypermodel.limits, "ranges": space.axes}
    if stored:
        changed = [f"{k} was {stored[k]}, now {v}" for k, v in json.loads(json.dumps(search)).items() if stored[k] != v]
        refuse(f"{folder} holds another search", changed)
    with contextlib.nullcontext() if worker else locked(folder, SEARCH):
        if not worker:
            for note in hypermodel.prepared.notes:
                logger.info(note)
            identity = Identity.of(hypermodel.prepared)
            write_json(folder / SEARCH, identity.to_json() | search | kept)
        space.declare(axes := keras_tuner.HyperParameters())
        oracle = make_oracle(tuner, axes, max_trials, space.defaults.epochs, space.defaults.seed)
        runner = _Runner(oracle, hypermodel, str(folder), ".trials" if worker else "trials")
        if worker:
            logger.info("Asking the chief for trials.")
        else:
            with reading(folder / "trials"):
                oracle.resume()
        runner.search()
        if worker:
            return []
        rows = write_results(folder, oracle.trials.values(), space, given.given() | {"export_dir": kept["export_dir"]})
        logger.info("Train the best with: keras-fractal train --flagfile=%s", folder / "best.flags")
        return rows


def _read(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """A stored search, and the arguments of `HyperModel` that stand in for those which a command leaves out."""
    if not path.exists():
        return {}, {}
    with reading(path):
        stored = json.loads(path.read_bytes())
        identity = Identity.from_json(stored, path.parent)
        # Format 1 does not say which settings were given. It searched the others, and scaled the warm-up.
        written = {name for name, value in stored["settings"].items() if value is not None} & set(
            identity.plan.values()
        )
        fixed = stored.get("fixed", written - {*stored["ranges"], "warmup_steps"})
        left = {name: identity.plan.values()[name] for name in fixed if name != "data"}
        left |= {f"max_{name}": limit for name, limit in stored["limits"].items()}
        ranges = {name: bounds for name, (_, *bounds) in stored["ranges"].items()}
        return stored, left | {"stored": identity, "column": stored["column"], "ranges": ranges}


class _Runner(keras_tuner.engine.base_tuner.BaseTuner):
    """Runs the trials that the oracle hands out. All state is the oracle's."""

    def run_trial(self, trial: Any) -> dict[str, float]:
        hp, start = trial.hyperparameters, time.monotonic()
        try:
            results = self.hypermodel.fit(hp, self.hypermodel.build(hp))
            outcome = f"validation accuracy {results['val_accuracy']:.2%}"
        except Failure as failure:
            # A score of zero lets Hyperband promote the rest, and steers Bayesian search away.
            results, outcome = {"val_accuracy": 0.0, "failure": FAILURES.index(failure.reason)}, failure.reason
        _release_memory()
        results |= {"seconds": time.monotonic() - start, "memory_mb": psutil.Process().memory_info().rss / 1e6}
        values = self.hypermodel.space.declare(hp) | {"epochs": self.hypermodel.space.values(hp)["epochs"]}
        shown = ", ".join(f"{name} {value}" for name, value in values.items())
        logger.info("Trial %s (%s): %s, %.0f s", trial.trial_id, shown, outcome, results["seconds"])
        return results

    def _try_run_and_update_trial(self, trial: Any) -> None:
        """Lets an unforeseen error, such as a full disk, stop the search. The trial then runs again on resuming."""
        self.oracle.update_trial(trial.trial_id, self.run_trial(trial))
        trial.status = "COMPLETED"

    def _populate_initial_space(self) -> None:
        """The oracle comes with its space, so a chief need decode no image."""

    def pre_create_trial(self) -> None:
        time.sleep(0.05)  # An idle worker would otherwise ask without a pause.

    def save(self) -> None:
        if not self._is_worker():
            self.oracle.save()


def _release_memory() -> None:
    keras.backend.clear_session()
    gc.collect()
    # glibc keeps freed memory for itself unless it is asked.
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL("libc.so.6").malloc_trim(0)
