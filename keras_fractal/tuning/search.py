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

from keras_fractal.errors import UsageError, check_choice, check_format, check_range
from keras_fractal.files import StrPath, write_json
from keras_fractal.training.folder import check_same, identify, locked
from keras_fractal.tuning.hypermodel import FAILURES, Failure, HyperModel
from keras_fractal.tuning.oracles import TUNERS, make_oracle
from keras_fractal.tuning.results import write_results

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
SEARCH = "search.json"


def tune(
    run_dir: StrPath | None = None,
    tuner: str = "hyperband",
    max_trials: int | None = None,
    export_dir: StrPath | None = None,
    **arguments: Any,
) -> list[dict[str, Any]]:
    """Searches, or resumes a search, and returns the table of trials, best first. A worker returns no rows.

    Args:
        run_dir: The search's folder; by default runs/<data>-<model>-search.
        tuner: "hyperband", "bayesian" or "random".
        max_trials: By default 20, or all of Hyperband's brackets. A resumed search may raise it.
        export_dir: Goes into best.flags. A search exports nothing.
        **arguments: Those of `HyperModel`.
    """
    check_choice("tuner", tuner, TUNERS)
    check_range("max_trials", 1 if max_trials is None else max_trials, 1)
    shared = [f"KERASTUNER_{name}" in os.environ for name in ("ORACLE_IP", "ORACLE_PORT", "TUNER_ID")]
    if shared[0] and not all(shared):
        raise UsageError("With KERASTUNER_ORACLE_IP, set KERASTUNER_ORACLE_PORT and KERASTUNER_TUNER_ID too.")
    worker = shared[0] and "chief" not in os.environ["KERASTUNER_TUNER_ID"]
    hypermodel = HyperModel(**arguments)
    space, defaults = hypermodel.space, hypermodel.space.defaults
    folder = Path(run_dir or f"runs/{Path(defaults.data).name}-{defaults.model}-search").expanduser()
    search = {"tuner": tuner, "column": hypermodel.column, "limits": hypermodel.limits, "ranges": space.axes}
    fingerprint = hypermodel.source.fingerprint()
    with contextlib.nullcontext() if worker else locked(folder, SEARCH):
        if (folder / SEARCH).exists():
            stored = json.loads((folder / SEARCH).read_bytes())
            check_format(folder, stored["format_version"], FORMAT_VERSION)
            changed = [
                f"{k} was {stored[k]}, now {v}" for k, v in json.loads(json.dumps(search)).items() if stored[k] != v
            ]
            check_same(stored, defaults, fingerprint, f"{folder} holds another search", also=changed)
        elif not worker:
            write_json(folder / SEARCH, {"format_version": FORMAT_VERSION, **identify(defaults, fingerprint), **search})
        space.declare(axes := keras_tuner.HyperParameters())
        oracle = make_oracle(tuner, axes, max_trials, defaults.epochs or 1, defaults.seed)
        runner = _Runner(oracle, hypermodel, str(folder), ".trials" if worker else "trials")
        if worker:
            logger.info("Asking the chief for trials.")
        else:
            oracle.resume()
        runner.search()
        if worker:
            return []
        rows = write_results(folder, oracle.trials.values(), space, export_dir)
        logger.info("Train the best with: keras-fractal train --flagfile=%s", folder / "best.flags")
        return rows


class _Runner(keras_tuner.engine.base_tuner.BaseTuner):
    """Runs the trials that the oracle hands out. All state is the oracle's."""

    def run_trial(self, trial: Any) -> dict[str, float]:
        hp, start = trial.hyperparameters, time.monotonic()
        try:
            results = self.hypermodel.fit(hp, self.hypermodel.build(hp))
            outcome = f"validation accuracy {results['val_accuracy']:.2%}"
        except Failure as failure:
            # A score of zero lets Hyperband promote the rest, and steers Bayesian search away.
            results, outcome = {"val_accuracy": 0.0, "failure": FAILURES.index(str(failure))}, str(failure)
        _release_memory()
        results |= {"seconds": time.monotonic() - start, "memory_mb": psutil.Process().memory_info().rss / 1e6}
        values = self.hypermodel.space.declare(hp) | {"epochs": self.hypermodel.space.settings(hp).epochs}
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
