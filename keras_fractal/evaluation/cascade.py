"""The anytime cascade: cheap networks answer when they are sure, and pass on the rest.

A stage is a number: a column's, or C + 1 for the full network.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator

import numpy as np

MAX_STAGES = 3
# The best of thousands of cascades has had some luck, so its loss is counted with this many standard errors on top.
ERRORS = 2
QUANTILES = np.linspace(0, 1, 41)


def confidence(probabilities: np.ndarray) -> np.ndarray:
    """One minus the ratio of the two best classes. It tells hard images better than the best one alone."""
    best = np.sort(probabilities, -1)[..., -2:]
    return 1 - best[..., 0] / best[..., -1]


@dataclasses.dataclass(frozen=True)
class Outcomes:
    """How every network did on a split. Row k - 1 is stage k, so the last is the full network.

    Attributes:
        confidence: `[stages, images]`, from 0 to 1.
        correct: `[stages, images]`, whether the best class was the right one.
        multiply_adds: `[stages]`, the cost of one image.
    """

    confidence: np.ndarray
    correct: np.ndarray
    multiply_adds: np.ndarray

    @functools.cached_property
    def frontier(self) -> list[tuple["Cascade", float]]:
        """From cheap to dear, each cascade that is safer than all cheaper ones, and its bound on the loss."""
        full = self.correct[-1].astype(int)
        trials = []
        for cascade in _candidates(self):
            correct, cost = cascade.simulate(self)
            # A gain on these images may be luck, so it earns no room.
            loss = (max(np.sum(full - correct), 0) + ERRORS * np.sqrt(np.sum(full != correct) + 1)) / len(full)
            trials.append((cost, 0.0 if cascade.stages == (len(self.correct),) else float(loss), cascade))
        best: list[tuple[Cascade, float]] = []
        for _, loss, cascade in sorted(trials, key=lambda trial: trial[:2]):
            if not best or best[-1][1] > loss:
                best.append((cascade, loss))
        return best


@dataclasses.dataclass(frozen=True)
class Cascade:
    """Stages in order, and for each but the last the confidence at which it answers."""

    stages: tuple[int, ...]
    thresholds: tuple[float, ...]

    def simulate(self, outcomes: Outcomes) -> tuple[np.ndarray, float]:
        """Whether each answer is right, and the mean multiply-adds of all stages that ran."""
        correct = np.zeros(outcomes.correct.shape[1], bool)
        waiting, cost = ~correct, 0.0
        for stage, threshold in zip(self.stages, (*self.thresholds, 0.0), strict=True):
            cost += waiting.mean() * outcomes.multiply_adds[stage - 1]
            correct = np.where(waiting, outcomes.correct[stage - 1], correct)
            waiting = waiting & (outcomes.confidence[stage - 1] < threshold)
        return correct, float(cost)


def fit(validation: Outcomes, tolerance: float) -> Cascade:
    """The cheapest cascade that loses at most `tolerance` of the full network's accuracy.

    With too few images to show that this will hold on new ones, the cascade is the full network alone.
    """
    return next(cascade for cascade, loss in validation.frontier if loss <= tolerance)


def _candidates(outcomes: Outcomes) -> Iterator[Cascade]:
    levels = np.quantile(outcomes.confidence, QUANTILES[1:-1], axis=1).T.astype("float32").tolist()
    for count in range(1, MAX_STAGES + 1):
        for stages in itertools.combinations(range(1, len(levels) + 1), count):
            for thresholds in itertools.product(*(levels[stage - 1] for stage in stages[:-1])):
                yield Cascade(stages, thresholds)
