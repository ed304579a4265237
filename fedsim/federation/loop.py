"""The round loop, with early stopping and checkpoints, for federated and solitary training alike."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from fedsim.federation.client import epoch_generators, require_finite
from fedsim.federation.memory import Unstorable
from fedsim.progress import bar
from fedsim.rows import Arrays, Rows
from fedsim.store.jobs import Record, nest, read_record, under, write_record
from fedsim.training.trainer import Trainer

CHECKPOINT_SECONDS = 4.0

Scores = dict[str, float]
Watcher = Callable[[Arrays, int, bool], Arrays]
"""Gets the weights, the round, and whether this is the model that is kept; returns arrays to store."""


class Learner(Protocol):
    def begin(self, weights: Arrays) -> Arrays: ...

    def advance(self, weights: Arrays, server_round: int) -> tuple[Arrays, dict[str, int]]: ...

    def snapshot(self) -> Record: ...

    def restore(self, record: Record) -> None: ...


@dataclass
class Solitary:
    """Training on one set of rows, an epoch a round: the central model, or a client by itself."""

    trainer: Trainer
    rows: Rows
    class_weights: np.ndarray | None
    seed: int
    fold: int
    client: int
    name: str
    state: Arrays = field(default_factory=dict)

    def begin(self, weights: Arrays) -> Arrays:
        return weights

    def advance(self, weights: Arrays, server_round: int) -> tuple[Arrays, dict[str, int]]:
        done = server_round - 1
        epoch = epoch_generators(self.seed, self.fold, self.client, done, 1)
        fit = self.trainer.fit(
            weights, self.state, self.rows, epoch, turn=done, class_weights=self.class_weights
        )
        require_finite(fit.loss, fit.weights, f"in epoch {server_round} of {self.name}")
        self.state = fit.state
        return fit.weights, {}

    def snapshot(self) -> Record:
        return Record(self.state)

    def restore(self, record: Record) -> None:
        self.state = record.arrays


@dataclass(frozen=True)
class Stopping:
    """Stop after `patience` rounds without a better macro-F1, or a lower loss at the same macro-F1."""

    patience: int
    judge: Callable[[Arrays], Scores]


def run_rounds(
    learner: Learner,
    weights: Arrays,
    rounds: int,
    *,
    label: str,
    checkpoint: Path,
    stopping: Stopping | None = None,
    measure: Callable[[Arrays], Scores] | None = None,
    watch: Watcher | None = None,
) -> Record:
    """Train, going on from `checkpoint` if it is there. `measure` only feeds the history.

    The result holds the kept weights under "weights", what `watch` returned under "watched", and the facts
    `history`, `kept_round`, `unstorable` (why there were no checkpoints) and `seconds` (of earlier starts).
    """
    if checkpoint.exists():
        stored = read_record(checkpoint)
        facts = stored.facts["loop"]
        weights, kept, watched = (under(part, stored.arrays) for part in ("weights", "kept", "watched"))
        learner.restore(Record(under("learner", stored.arrays), stored.facts["learner"]))
    else:
        facts = {"history": [], "kept_round": 0, "best": None, "unstorable": None, "seconds": 0.0}
        weights = kept = learner.begin(weights)
        watched = {}
    history: list[dict[str, Any]] = facts["history"]
    started = saved = time.perf_counter()

    with bar(label, rounds, len(history)) as advance:
        for server_round in range(len(history) + 1, rounds + 1):
            weights, entry = learner.advance(weights, server_round)
            history.append({"round": server_round, **(measure(weights) if measure else {}), **entry})
            merit = None
            if stopping:
                scores = stopping.judge(weights)
                history[-1]["validation_f1"] = scores["f1_macro"]
                merit = [scores["f1_macro"], -scores["loss"]]
            if facts["best"] is None or merit > facts["best"]:
                kept, facts["kept_round"], facts["best"] = weights, server_round, merit
            stale = server_round - facts["kept_round"]
            last = server_round == rounds or (stopping is not None and stale >= stopping.patience)
            if watch:
                watched |= watch(weights, server_round, last and not stale)
                if last and stale:
                    watched |= watch(kept, facts["kept_round"], True)
            advance(1)

            now = time.perf_counter()
            due = now - saved >= CHECKPOINT_SECONDS and not last
            # Tried in the first and last rounds too, so that a warning does not depend on speed.
            if not facts["unstorable"] and (due or last or server_round == 1):
                try:
                    state = learner.snapshot()
                except Unstorable as reason:
                    facts["unstorable"] = str(reason)
                else:
                    if due:
                        parts = {
                            "weights": weights,
                            "kept": kept,
                            "watched": watched,
                            "learner": state.arrays,
                        }
                        arrays = {
                            key: each for part in parts for key, each in nest(part, parts[part]).items()
                        }
                        loop = {**facts, "seconds": facts["seconds"] + now - started}
                        write_record(checkpoint, Record(arrays, {"loop": loop, "learner": state.facts}))
                        saved = time.perf_counter()
            if last:
                break
    return Record(nest("weights", kept) | nest("watched", watched), facts)
