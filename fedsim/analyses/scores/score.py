"""A score with its uncertainty: all that findings and sections know of one.

A `Score` gives a value, an interval, and its paired difference from another. Its uncertainty comes from
replicates (`BootstrapScore`) or from a stated variance (`NormalScore`).
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np
from scipy.special import stdtrit

from fedsim.stats.intervals import Estimate, proportion
from fedsim.stats.resampling import BLOCKS, Training
from fedsim.tasks.metrics import Metric

_LEAST_DEFINED = 0.8
"""The share of the replicates in which a score must be defined to get an interval."""


class Uncertainty(NamedTuple):
    """The variance of a score. `below` and `above` are how far its 2.5th and 97.5th percentiles lie off.

    `mostly_seeds` says that several seeds' spread makes up more of it than the test rows do.
    """

    variance: float
    degrees_of_freedom: float
    below: float = 0.0
    above: float = 0.0
    mostly_seeds: bool = False


@dataclass(frozen=True, kw_only=True)
class Score(ABC):
    """One metric of one model on some test rows, or the difference of two.

    `units` counts the independent rows or groups, and `events` those outside the commonest class, or with
    the event. `rows` is set for a share of rows, and counts them.
    """

    metric: Metric
    units: int = 0
    events: int = 0
    rows: float | None = None
    is_difference: bool = False

    @property
    @abstractmethod
    def value(self) -> float:
        """The score itself; NaN where the rows leave it undefined."""

    @abstractmethod
    def __sub__(self, other: "Score") -> "Score":
        """Subtract another score on the same rows. The difference has no interval unless they are paired."""

    @abstractmethod
    def _uncertainty(self) -> Uncertainty | None:
        """Return the uncertainty of a defined value; None where it is not known."""

    @property
    def sd(self) -> float:
        """The sample SD over folds and seeds; NaN unless the score has a value for each of several."""
        return math.nan

    def paired_with(self, other: "Score") -> Self:
        """Restrict this score to the folds and seeds that `other` has too."""
        return self

    @property
    def variance(self) -> float:
        """The variance of the value; NaN where it has no interval."""
        uncertainty = self._known_uncertainty()
        return float(uncertainty.variance) if uncertainty else math.nan

    @property
    def by_seed(self) -> list[float]:
        """Each seed's mean over its folds; empty unless the score has a value for each training."""
        return []

    @property
    def limited_by_seeds(self) -> bool:
        """Whether more seeds would narrow the interval more than more test rows would."""
        uncertainty = self._known_uncertainty()
        return bool(uncertainty and uncertainty.mostly_seeds)

    def estimate(self, tests: int = 1, inflation: float = 1) -> Estimate:
        """Return the value with its interval. As many intervals as `tests` hold together at 95% (Bonferroni).

        `inflation` multiplies the variance.
        """
        value, tail = self.value, 0.025 / tests
        if (uncertainty := self._known_uncertainty()) is None:
            return Estimate(value)
        error = math.sqrt(inflation * uncertainty.variance)
        half_width = stdtrit(uncertainty.degrees_of_freedom, 1 - tail) * error
        if self.metric.coarse:  # The "rule of three": what no row showed may hold for this share of rows.
            half_width = max(half_width, -math.log(2 * tail) / self.units)
        # A skewed score reaches further on one side, as its percentiles show.
        low, high = value + min(-half_width, uncertainty.below), value + max(half_width, uncertainty.above)
        if self.rows:  # Resampling sees too little spread where few rows, or none, are wrong.
            wilson = proportion(value, self.rows, tests)
            low, high = min(low, wilson.low), max(high, wilson.high)
        least, most = self.metric.range
        if self.is_difference:
            least, most = least - most, most - least
        return Estimate(value, low, high).within(least, most)

    def _known_uncertainty(self) -> Uncertainty | None:
        """Return the uncertainty, unless the value is undefined or rests on a single row or group."""
        return self._uncertainty() if math.isfinite(self.value) and self.units >= 2 else None

    @property
    def _degrees_of_freedom(self) -> float:
        """The degrees of freedom that the rows give. The bootstrap's blocks are finite too, and cap them."""
        return max(min(self.events or self.units, self.units, BLOCKS // 2) - 1, 1)


@dataclass(frozen=True)
class BootstrapScore(Score):
    """A score with bootstrap replicates, from resampled rows or from a parametric bootstrap.

    For each training that defines the score, `replicates` has its value and then its value in each
    replicate. Two scores are paired if their replicates come from the same draws.
    """

    replicates: Mapping[Training, np.ndarray]

    @property
    def values(self) -> np.ndarray:
        """The value for each training."""
        return np.array([values[0] for values in self.replicates.values()])

    @property
    def value(self) -> float:
        return float(self.values.mean()) if self.replicates else math.nan

    @property
    def sd(self) -> float:
        return float(self.values.std(ddof=1)) if len(self.replicates) > 1 else math.nan

    @property
    def by_seed(self) -> list[float]:
        seeds = np.array([seed for seed, _ in self.replicates])
        return [float(self.values[seeds == seed].mean()) for seed in np.unique(seeds)]

    def paired_with(self, other: Score) -> Self:
        theirs = _replicates_of(other)
        shared = {training: values for training, values in self.replicates.items() if training in theirs}
        return replace(self, replicates=shared)

    def __sub__(self, other: Score) -> "BootstrapScore":
        ours, theirs = self.paired_with(other).replicates, _replicates_of(other)
        differences = {training: values - theirs[training] for training, values in ours.items()}
        return replace(self, replicates=differences, rows=None, is_difference=True)

    def _uncertainty(self) -> Uncertainty | None:
        """Estimate the variance and percentiles from the replicates, if enough are defined."""
        replicates = np.array(list(self.replicates.values()))
        shifts = replicates[:, 1:] - replicates[:, :1]
        defined = np.isfinite(shifts)
        shifts, counts = np.where(defined, shifts, 0), defined.sum(axis=0)
        mean_shifts = np.sort(shifts.sum(axis=0)[counts > 0] / counts[counts > 0])
        if len(mean_shifts) < max(_LEAST_DEFINED * shifts.shape[1], 2):
            return None
        outer = len(mean_shifts) // 40
        variance, freedom = self._with_training_variance(shifts, mean_shifts.var())
        mostly_seeds = len(self.by_seed) > 1 and variance > 2 * mean_shifts.var()
        return Uncertainty(variance, freedom, mean_shifts[outer], mean_shifts[-1 - outer], mostly_seeds)

    def _with_training_variance(self, shifts: np.ndarray, of_rows: float) -> tuple[float, float]:
        """Add the variance between trainings to the rows', and return it with its degrees of freedom."""
        count, freedom = len(self.replicates), self._degrees_of_freedom
        if count < 2:
            return of_rows, freedom
        excess = max(0.0, self.sd**2 - shifts.var(axis=0, ddof=1).mean()) / count
        if excess and len({seed for seed, _ in self.replicates}) > 1:
            # Seeds stand for all the trainings that could be run: Satterthwaite's degrees of freedom.
            freedom = (of_rows + excess) ** 2 / (of_rows**2 / freedom + excess**2 / (count - 1))
        return of_rows + excess, freedom


def _replicates_of(score: Score) -> Mapping[Training, np.ndarray]:
    return score.replicates if isinstance(score, BootstrapScore) else {}


@dataclass(frozen=True)
class NormalScore(Score):
    """A score of which only the value and the variance are known, as of one that a site sent.

    `predictor` names what was scored. `difference_variances` has the variance of the paired difference from
    each other predictor that was scored on the same rows.
    """

    mean: float
    stated_variance: float = math.nan
    predictor: str = ""
    difference_variances: Mapping[str, float] = field(default_factory=dict)

    @property
    def value(self) -> float:
        return self.mean

    def __sub__(self, other: Score) -> "NormalScore":
        variance = math.nan
        if isinstance(other, NormalScore):
            reverse = other.difference_variances.get(self.predictor, math.nan)
            variance = self.difference_variances.get(other.predictor, reverse)
        return NormalScore(
            self.value - other.value,
            variance,
            metric=self.metric,
            units=self.units,
            events=self.events,
            is_difference=True,
        )

    def _uncertainty(self) -> Uncertainty | None:
        if not math.isfinite(self.stated_variance):
            return None
        return Uncertainty(self.stated_variance, self._degrees_of_freedom)


class Scores(dict[Metric, Score]):
    """A model's scores by metric. One that does not fit the rows is NaN, so a table can mix tasks."""

    def __missing__(self, metric: Metric) -> Score:
        return BootstrapScore({}, metric=metric)
