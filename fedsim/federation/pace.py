"""Training pooled rows at a federation's pace: as many steps a round as one of its clients takes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from fedsim.federation.sampling import Cohorts
from fedsim.models.trainer import Fit, Trainer, stepping
from fedsim.privacy.steps import PrivateSgd
from fedsim.types import ArrayDict, Rows


class Pace(NamedTuple):
    """A federation's sequential `steps` in a round, and the share of rounds that are a client's `turn`."""

    steps: float
    batch_size: int
    turn: float


def pace_of(
    cohorts: Cohorts, sizes: np.ndarray, by_size: bool, rounds: int, local_epochs: int, batch_size: int | None
) -> Pace:
    """Work out how many sequential steps a federation takes in a round.

    Clients train in parallel, so a round advances by the mean of their steps, weighted as their updates are.
    """
    batch_size = batch_size or int(sizes.sum())
    steps, by_round, turns = local_epochs * np.ceil(sizes / batch_size), [], 0
    for number in range(1, rounds + 1):
        if replying := sorted(set(cohorts.asked(number)) - cohorts.absent(number)):
            by_round.append(np.average(steps[replying], weights=sizes[replying] if by_size else None))
            turns += len(replying)
    return Pace(float(np.mean(by_round)), batch_size, turns / (rounds * len(cohorts.members)))


@dataclass
class PacedTrainer:
    """Takes `pace.steps` steps in a turn, on a fresh sample of the rows, in place of whole epochs on all."""

    trainer: Trainer
    pace: Pace
    local_epochs: int | None = None
    """Those that the pace is for. A strategy may ask for others."""

    def __post_init__(self) -> None:
        self.path, self.thread_safe = self.trainer.path, self.trainer.thread_safe

    def fit(
        self,
        weights: ArrayDict,
        state: ArrayDict,
        rows: Rows,
        epochs: Sequence[np.random.Generator],
        *,
        turn: int,
        **options: Any,
    ) -> Fit:
        """Train for one round's worth of steps, on a sample of the rows if that needs fewer than all."""
        pace = self.pace
        if self.local_epochs and len(epochs) != self.local_epochs:
            pace = pace._replace(steps=pace.steps * len(epochs) / self.local_epochs)
        passes = math.ceil(round(pace.steps / math.ceil(len(rows) / pace.batch_size), 9))
        # What one turn rounds away, a later one makes up.
        batches = round(pace.steps / passes * (turn + 1)) - round(pace.steps / passes * turn)
        if (count := batches * pace.batch_size) < len(rows):
            rows = rows[np.sort(epochs[0].choice(len(rows), count, replace=False))]
        # A client's rate decays with its own turns.
        return self.trainer.fit(weights, state, rows, epochs[:passes], turn=int(turn * pace.turn), **options)

    def gradient_sum(self, *arguments: Any, **options: Any) -> ArrayDict:
        return self.trainer.gradient_sum(*arguments, **options)

    def with_sgd(self, sgd: PrivateSgd) -> Trainer:
        return replace(self, trainer=stepping(self.trainer).with_sgd(sgd))

    def with_lr(self, lr: float) -> Trainer:
        return replace(self, trainer=stepping(self.trainer).with_lr(lr))

    def outputs(self, weights: ArrayDict, x: np.ndarray, workers: int) -> np.ndarray:
        return self.trainer.outputs(weights, x, workers)
