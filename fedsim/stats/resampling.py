"""A paired bootstrap of predictions, whose cost does not grow with rows times resamples.

Each row, or group of rows, belongs by a hash of its id to one of 200 blocks, and whole blocks are resampled.
Every score is then a function of sums that are taken once for each block. All models, folds, seeds and
settings share the one set of resamples, so any two of their scores are paired.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np
import pandas as pd

from fedsim.runtime.seeds import generator
from fedsim.stats.censoring import EVENT, censoring_weights

THRESHOLD = 0.5
RESAMPLES = 500
BLOCKS = 200
_LEVELS = 64
_CURVE_POINTS = 20
_LEAST_PROBABILITY = float(np.finfo(np.float32).smallest_subnormal)
_ONCE = np.ones((1, 1))

Training = tuple[int, int]
"""A seed and a fold."""


def curve_times(horizon: float) -> np.ndarray:
    """The times at which predicted risks are stored and scored."""
    return horizon * (np.arange(1, _CURVE_POINTS + 1) / _CURVE_POINTS)


@dataclass(frozen=True)
class Predictions:
    """One model's predictions, with the targets. Rows that share a `unit` are resampled together.

    A unit is a row id, or a patient.

    Of classes, `log_likelihoods` are the logarithms of the probabilities given to the labels. Where there are
    two, `positive` is the probability of class 1, and `log_odds` its logit. Where there are more,
    `confidence` is the probability of the class predicted. A row counts as often as `weights` say.

    Of numbers, there are only `labels` and `predicted`. Of survival, `labels` are the times, `risks` those of
    an event by each of the `curve_times` of the `horizon`, and `predicted` the last of them.

    `sites` has each row's real site, where the data have any. It is never a made-up client.
    """

    units: np.ndarray
    labels: np.ndarray
    predicted: np.ndarray
    log_likelihoods: np.ndarray | None = None
    positive: np.ndarray | None = None
    log_odds: np.ndarray | None = None
    confidence: np.ndarray | None = None
    weights: np.ndarray | None = None
    events: np.ndarray | None = None
    risks: np.ndarray | None = None
    horizon: float = math.nan
    sites: np.ndarray | None = None

    @property
    def task(self) -> str:
        if self.events is not None:
            return "survival"
        return "regression" if self.log_likelihoods is None else "classification"

    @classmethod
    def of_times(
        cls, units: np.ndarray, times: np.ndarray, events: np.ndarray, risks: np.ndarray, horizon: float
    ) -> "Predictions":
        """Make survival predictions, from each row's `risks` at the `curve_times`."""
        return cls(units, times, risks[:, -1], events=events, risks=risks, horizon=horizon)

    @classmethod
    def of(
        cls, units: np.ndarray, labels: np.ndarray, logs: np.ndarray, threshold: float = THRESHOLD
    ) -> "Predictions":
        """Make class predictions from log-probabilities (rows, classes).

        At the usual threshold an even guess counts as negative.
        """
        likelihoods = logs[np.arange(len(labels)), labels]
        if logs.shape[1] != 2:
            return cls(units, labels, logs.argmax(axis=1), likelihoods, confidence=np.exp(logs.max(axis=1)))
        positive, log_odds = np.exp(logs[:, 1]), logs[:, 1] - logs[:, 0]
        predicted = log_odds > 0 if threshold == THRESHOLD else positive >= threshold
        return cls(units, labels, predicted.astype(np.int64), likelihoods, positive, log_odds)

    @classmethod
    def of_columns(
        cls, units: np.ndarray, columns: Mapping[str, np.ndarray], threshold: float, horizon: float | None
    ) -> "Predictions":
        """Make predictions from the columns of predictions.parquet."""
        if "probabilities" in columns:
            logs = np.log(np.maximum(columns["probabilities"], _LEAST_PROBABILITY), dtype=np.float64)
            return cls.of(units, columns["label"].astype(np.int64), logs, threshold)
        rows = cls(units, columns["label"], columns["prediction"])
        return (
            replace(rows, events=columns["event"], risks=columns["risks"], horizon=horizon)
            if horizon
            else rows
        )

    @classmethod
    def joined(cls, parts: Sequence["Predictions"]) -> "Predictions":
        arrays = {name: np.concatenate([getattr(part, name) for part in parts]) for name in parts[0]._arrays}
        return replace(parts[0], **arrays)  # type: ignore[arg-type]

    def take(self, rows: np.ndarray) -> "Predictions":
        return replace(self, **{name: getattr(self, name)[rows] for name in self._arrays})

    @property
    def _arrays(self) -> list[str]:
        return [name for name, value in vars(self).items() if isinstance(value, np.ndarray)]

    @property
    def kinds(self) -> np.ndarray:
        """Each row's class; for survival 1 if it has the event, and for regression 0."""
        if self.task == "classification":
            return self.labels
        return np.zeros(len(self.labels), int) if self.events is None else (self.events == EVENT).astype(int)

    @property
    def informative(self) -> np.ndarray:
        """Mark the rows that limit a score's precision: outside the commonest class, or with the event."""
        if self.task == "classification":
            return np.asarray(self.labels != np.bincount(self.labels).argmax())
        return np.asarray(self.kinds == (self.task == "survival"))

    def outcomes_by(self, times: np.ndarray, fewest: int = 1) -> tuple[np.ndarray, np.ndarray]:
        """Give whether each row's event has happened by each time, and its censoring weight.

        Both are (rows, times). A weight is NaN where its site followed under `fewest` rows so long.
        """
        assert self.events is not None
        happened = (self.labels[:, None] <= times) & (self.events[:, None] == EVENT)
        return happened, censoring_weights(self.labels, self.events, times, self.sites, fewest)


class Resamples:
    """Sums over predictions in each bootstrap replicate, from which the metrics are computed.

    `weights` is (replicates, blocks), and says how often a block counts. `blocks` gives each row's block. By
    default there is one replicate, in which every row counts once.
    """

    def __init__(self, rows: Predictions, blocks: np.ndarray | int = 0, weights: np.ndarray = _ONCE) -> None:
        self.rows, self._blocks, self._weights = rows, blocks, weights
        if rows.task != "classification":
            self.total = self.sums(np.zeros(len(rows.labels), int), 1)[:, 0]
            return
        classes = max(int(rows.labels.max()), int(rows.predicted.max()), 1) + 1
        # Each is (replicates, classes).
        self.n_actual = self.sums(rows.labels, classes)
        self.n_predicted = self.sums(rows.predicted, classes)
        self.true_positives = self.sums(rows.labels, classes, rows.labels == rows.predicted)
        self.total = self.n_actual.sum(axis=1)

    @property
    def resampled(self) -> bool:
        return self._weights is not _ONCE

    @property
    def shares(self) -> np.ndarray:
        """Each class's share of the rows, (replicates, classes)."""
        return np.asarray(self.n_actual / self.total[:, None])

    def sums(self, bins: np.ndarray, count: int, values: np.ndarray | None = None) -> np.ndarray:
        """The sum of `values`, or the number of rows, in each of `count` bins."""
        if self.rows.weights is not None:
            values = self.rows.weights if values is None else self.rows.weights * values
        by_block = np.bincount(self._blocks * count + bins, values, self._weights.shape[1] * count)
        return np.asarray(self._weights @ by_block.reshape(-1, count).astype(float))

    def mean(self, values: np.ndarray) -> np.ndarray:
        """The mean of one value a row, in each replicate."""
        if not self.resampled and self.rows.weights is None:
            return np.asarray(values.mean(dtype=np.float64, keepdims=True))
        return np.asarray(self.sums(np.zeros(len(values), int), 1, values)[:, 0] / self.total)

    @property
    def positive(self) -> np.ndarray:
        """Each row's predicted probability of class 1."""
        return np.asarray(self.rows.positive, float)

    @cached_property
    def _levels(self) -> tuple[np.ndarray, np.ndarray]:
        """Each row's place among the distinct probabilities, and the negatives and positives at each."""
        distinct, level = np.unique(-self.positive, return_inverse=True)
        return level, np.bincount(2 * level + self.rows.labels, minlength=2 * len(distinct)).reshape(-1, 2)

    @cached_property
    def _merged_levels(self) -> np.ndarray:
        """The negatives and positives in at most _LEVELS bands of probability, (replicates, 2, bands)."""
        level, exact = self._levels
        if len(exact) > _LEVELS:
            # By the share of each class that lies above, so that a rare one keeps its resolution.
            shares = exact / np.maximum(exact.sum(axis=0), 1)
            level = (_LEVELS * (shares.cumsum(axis=0) - shares).mean(axis=1)).astype(int)[level]
        count = min(len(exact), _LEVELS)
        return self.sums(level + count * self.rows.labels, 2 * count).reshape(-1, 2, count)

    def ranked(self, area: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> np.ndarray:
        """Compute a ranking metric, such as the AUROC, in each replicate.

        `area` takes the negatives and the positives at each probability, highest first, and lies from 0 to 1.
        """
        exact = area(*self._levels[1].T[:, None])
        if not self.resampled:
            return exact
        # The resamples of merged levels give the spread; the value itself comes from every distinct level.
        merged = area(self._merged_levels[:, 0], self._merged_levels[:, 1])
        return np.asarray(np.clip(merged - merged[0] + exact[0], 0, 1))


@cache
def _weights() -> np.ndarray:
    """How often each block is drawn: once each in the first replicate, and at random in the others."""
    times = generator(0, "bootstrap").multinomial(BLOCKS, np.full(BLOCKS, 1 / BLOCKS), RESAMPLES)
    return np.vstack([np.ones(BLOCKS), times])


def resample(rows: Predictions) -> Resamples:
    """Bootstrap some predictions. The first replicate has the rows as they are."""
    present, blocks = np.unique(pd.util.hash_array(rows.units) % BLOCKS, return_inverse=True)
    return Resamples(rows, blocks, _weights()[:, present])
