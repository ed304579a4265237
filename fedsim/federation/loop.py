"""The round loop, with early stopping and checkpoints, for federated models and baselines alike."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from fedsim.errors import TrainingError, Unstorable
from fedsim.runtime.progress import bar
from fedsim.store.records import recall, storable, write_record
from fedsim.tasks.metrics import METRICS
from fedsim.types import ArrayDict

CHECKPOINT_SECONDS = 4.0

Scorer = Callable[[ArrayDict], dict[str, float]]


@storable
@dataclass(frozen=True)
class Traffic:
    """What passed between the server and the clients in a round. `released` says that the model changed."""

    clients: int
    refused: int
    bytes_up: int
    bytes_down: int
    released: bool
    clip: float | None = None
    """The adaptive clip that the server sent."""


@storable
@dataclass(frozen=True)
class Round:
    """One round of the history. `validation` has the validation rows' scores, or else early stopping's."""

    number: int
    scores: dict[str, float]
    validation: dict[str, float]
    traffic: Traffic | None
    train_loss: float | None = None
    strategy_metrics: dict[str, float] = field(default_factory=dict)


@storable
@dataclass(frozen=True)
class Observation:
    """Arrays that were kept at the end of a round: by the server, or from one client's run of a hook."""

    round: int
    arrays: ArrayDict
    hook: str | None = None
    client: int | None = None


Watcher = Callable[[ArrayDict, int, bool], list[Observation]]
"""Gets the weights, the round, and whether this is the model that is kept."""


@storable
@dataclass
class Rounds:
    """A training so far. `weights` are those of `kept_round`; `unstorable` says why it has no checkpoints."""

    weights: ArrayDict
    kept_round: int = 0
    kept_merit: list[float] | None = None
    history: list[Round] = field(default_factory=list)
    observations: list[Observation] = field(default_factory=list)
    unstorable: str | None = None
    earlier_seconds: float = 0.0
    settled: bool = False


class Learner(Protocol):
    """A federation, or one set of rows. A snapshot is a record of all that it keeps between rounds.

    One that may tell its last round's mean loss on the training rows has an attribute `train_loss`, and
    one with a strategy has `strategy_metrics`.
    """

    def begin(self, weights: ArrayDict) -> ArrayDict:
        """Return the weights that round 1 starts from."""

    def advance(self, weights: ArrayDict, server_round: int) -> tuple[ArrayDict, Traffic | None]:
        """Train for one round, and return the new weights and the round's traffic."""

    def snapshot(self) -> Any:
        """Return the state to store in a checkpoint."""

    def restore(self, snapshot: Any) -> None:
        """Take up the state of a checkpoint."""


@dataclass(frozen=True)
class Stopping:
    """Stop after `patience` rounds without a better score. Each later one of the `metrics` breaks ties."""

    patience: int
    metrics: tuple[str, ...]
    scorer: Scorer

    def judge(self, weights: ArrayDict) -> tuple[dict[str, float], list[float]]:
        """Return the scores, and a merit of which more is better. An undefined metric ties."""
        scores = self.scorer(weights)
        return scores, np.nan_to_num([scores[name] * METRICS[name].sign for name in self.metrics]).tolist()


def require_finite(loss: float, weights: ArrayDict, where: str) -> None:
    """Raise a `TrainingError` if the loss or any weight is NaN or infinite."""
    if not (math.isfinite(loss) and all(np.isfinite(array).all() for array in weights.values())):
        raise TrainingError(
            f"Training diverged {where}: the loss or the weights are NaN or infinite. Lower optimizer.lr."
        )


def run_rounds(
    learner: Learner,
    weights: ArrayDict,
    rounds: int,
    label: str,
    checkpoint: Path,
    stopping: Stopping | None = None,
    measure: Scorer | None = None,
    watch: Watcher | None = None,
    settled: Callable[[ArrayDict, ArrayDict], bool] | None = None,
    validate: Scorer | None = None,
    listen: Callable[[list[Round]], None] | None = None,
) -> Rounds:
    """Train for up to `rounds` rounds, and resume from `checkpoint` if it exists.

    `measure` and `validate` only feed the history, which `listen` gets after each round. `settled` gets the
    weights before and after a round, and says whether training has converged.
    """
    if stored := recall(checkpoint):
        done, weights, snapshot = stored
        learner.restore(snapshot)
    else:
        weights = learner.begin(weights)
        done = Rounds(weights)
    started = saved = time.perf_counter()

    with bar(label, rounds, len(done.history)) as advance:
        for server_round in range(len(done.history) + 1, rounds + 1):
            before, (weights, traffic) = weights, learner.advance(weights, server_round)
            done.settled = settled is not None and settled(before, weights)
            validation, merit = stopping.judge(weights) if stopping else ({}, None)
            validation = validate(weights) if validate else validation
            scores, train_loss = measure(weights) if measure else {}, getattr(learner, "train_loss", None)
            from_strategy = getattr(learner, "strategy_metrics", {})
            done.history.append(Round(server_round, scores, validation, traffic, train_loss, from_strategy))
            if done.kept_merit is None or merit > done.kept_merit:
                done.weights, done.kept_round, done.kept_merit = weights, server_round, merit
            rounds_since_kept = server_round - done.kept_round
            last = server_round == rounds or (stopping is not None and rounds_since_kept >= stopping.patience)
            last = last or done.settled
            if watch:
                done.observations += watch(weights, server_round, last and not rounds_since_kept)
                if last and rounds_since_kept:
                    done.observations += watch(done.weights, done.kept_round, True)
            if listen:
                listen(done.history)
            advance(1)

            now = time.perf_counter()
            due = now - saved >= CHECKPOINT_SECONDS and not last
            # Tried in the first and last rounds too, so that a warning does not depend on speed.
            if not done.unstorable and (due or last or server_round == 1):
                try:
                    snapshot = learner.snapshot()
                except Unstorable as reason:
                    done.unstorable = str(reason)
                if due and not done.unstorable:
                    timed = replace(done, earlier_seconds=done.earlier_seconds + now - started)
                    write_record(checkpoint, [timed, weights, snapshot])
                    saved = time.perf_counter()
            if last:
                break
    return done
