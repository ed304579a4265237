"""Fitting a task to a fold's training rows: a number's centre and scale, or the intervals of time.

All that it learns comes from sums over clients. Under privacy those are at most two noised histograms, in
which a row adds 1 to one bin: one of magnitudes, unless the target has public bounds, and one within range.
"""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike

from fedsim.clients import private_scaling
from fedsim.clients.centring import counted_rows
from fedsim.clients.local_data import LocalData
from fedsim.clients.query import HISTOGRAM_ZEROED, Bounds, Scope, Summing, SumQuery, Takes, listed_query
from fedsim.privacy.steps import BudgetSpent
from fedsim.settings.families import learns_from_sums
from fedsim.tasks.regression import Regression
from fedsim.tasks.survival import Survival
from fedsim.tasks.task import Task

_ROUND_TIMES = np.array([float(f"{digits}e{power}") for power in range(-7, 18) for digits in range(10, 100)])
"""The numbers with two significant digits, up to a century in nanoseconds. The intervals end at some."""
_MOST_INTERVALS, _EVENTS_AN_INTERVAL = 10, 20
_PRIVATE_EDGES = np.array([1 / 64, 1 / 16, 1 / 4, 1 / 2, 1])


@listed_query
@dataclass(frozen=True)
class TargetSums(SumQuery):
    """Sum a number's deviations from a `centre`, and their squares; or count times, between `edges`."""

    centre: float = 0.0
    edges: np.ndarray | None = None

    name, takes = "target sums", Takes.TARGETS

    def run(self, local: LocalData, draws: np.random.Generator) -> np.ndarray:
        y = local.train.y
        if not isinstance(local.task, Survival):
            return np.array([np.sum((y - self.centre) ** power) for power in (1, 2)])
        if self.edges is None:
            return _counts(y, _ROUND_TIMES)
        return np.sum(replace(local.task, edges=tuple(self.edges)).person_periods(y), axis=1)

    @classmethod
    def allowance(cls, scope: Scope) -> int:
        return 2 if isinstance(scope.dataset.task, Regression | Survival) and not scope.private else 0

    @classmethod
    def disclosure(cls, scope: Scope) -> str:
        if isinstance(scope.dataset.task, Survival):
            return "the numbers of events and of censored rows at each time, to two digits"
        return "the target's sum and sum of squares"


@listed_query
@dataclass(frozen=True)
class ClassCounts(SumQuery):
    """Count the rows of each class."""

    name, takes = "classes", Takes.TARGETS

    def run(self, local: LocalData, draws: np.random.Generator) -> np.ndarray:
        assert local.task is not None
        return np.bincount(local.train.y, minlength=local.task.model_arguments["n_classes"])

    @classmethod
    def allowance(cls, scope: Scope) -> int:
        """Allow one count where a model that learns from sums balances its classes.

        With each client's own class weights, a model that learns from sums would follow the partition.
        """
        weighs = scope.experiment.balance_classes and "n_classes" in scope.dataset.task.model_arguments
        return 1 if weighs and learns_from_sums(scope.experiment) and not scope.on_all_rows else 0

    @classmethod
    def disclosure(cls, scope: Scope) -> str:
        return "for the class weights, the number of rows in each class"


@listed_query
@dataclass(frozen=True)
class TargetHistogram(SumQuery):
    """Count the target's values: by octave; in `bins` equal bins between `ends`; or by `edges` and event."""

    ends: np.ndarray | None = None
    bins: int = 0
    edges: np.ndarray | None = None

    name, takes = "target", Takes.TARGETS
    shares: ClassVar = {"gaussian": 0.25, "laplace": 0.1}
    zeroed = HISTOGRAM_ZEROED

    def run(self, local: LocalData, draws: np.random.Generator) -> np.ndarray:
        y = local.train.y
        if self.edges is not None:
            return _counts(y, self.edges)
        return private_scaling.histogram(y if y.ndim == 1 else y[:, 0], self.ends, self.bins)

    def sensitivity(self) -> Bounds:
        private_scaling.require_bins(self.ends, (2,), self.bins)
        if self.edges is not None:
            require_rising(self.edges)
        return Bounds(math.sqrt(2), 2.0)

    @classmethod
    def allowance(cls, scope: Scope) -> int:
        task = scope.dataset.task
        if not (scope.prepares_privately and isinstance(task, Regression | Survival)):
            return 0
        return 1 if task.bounds else 2

    @classmethod
    def disclosure(cls, scope: Scope) -> str:
        return "the histograms behind the target's scale, or its intervals of time"


def require_rising(edges: ArrayLike) -> None:
    """Refuse intervals of time that are out of order, where one row's interval can depend on another's."""
    edges = np.asarray(edges, np.float64)
    if edges.ndim != 1 or not (np.isfinite(edges).all() and (np.diff(edges, prepend=0) > 0).all()):
        raise BudgetSpent("the intervals of time must end at rising times")


def _counts(targets: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Count the censored rows and the events in each interval, and after the last."""
    cells = 2 * np.searchsorted(edges, targets[:, 0]) + targets[:, 1].astype(np.int64)
    return np.bincount(cells, minlength=2 * len(edges) + 2).reshape(-1, 2).T.astype(np.float64)


def fit_task(task: Task, summing: Summing, rows: int) -> Task:
    """Fit the task from exact sums over so many `rows`. Classes need none."""
    if isinstance(task, Regression):
        centre = float(summing(TargetSums()).total[0] / rows)
        spread = math.sqrt(summing(TargetSums(centre)).total[1] / rows)
        return replace(task, centre=centre, scale=spread if spread > 1e-12 * abs(centre) else 1.0)
    if not isinstance(task, Survival):
        return task
    censored, events = summing(TargetSums()).total[:, :-1]
    edges = _equal_events(events if events.any() else censored)
    at_risk, failed = summing(TargetSums(edges=edges)).total
    # Half an event keeps the hazard of an interval with none, or with no survivor, off 0 and 1.
    share = np.where((failed > 0) & (failed < at_risk), 0, 0.5)
    baseline = np.log((failed + share) / (at_risk - failed + share))
    return replace(task, edges=tuple(edges.tolist()), baseline=tuple(baseline.tolist()))


def _equal_events(counts: np.ndarray) -> np.ndarray:
    """Choose intervals of time with about as many events in each. Events at time 0 go with the next."""
    intervals = int(np.clip(counts.sum() // _EVENTS_AN_INTERVAL, 2, _MOST_INTERVALS))
    places = np.searchsorted(counts.cumsum(), counts.sum() * np.arange(1, intervals + 1) / intervals)
    later = np.flatnonzero(counts[1:]) + 1
    edges = _ROUND_TIMES[np.unique(np.maximum(places, later[0]))] if len(later) else np.ones(1)
    return edges if len(edges) > 1 else edges * (0.5, 1)


def fit_task_privately(task: Task, summing: Summing, rows: int, noise: float = 0.0) -> Task:
    """Fit the task from noised histograms only.

    `rows` is their public number. `noise` is the SD that the plan will add to a count, which sets the number
    of bins where public bounds spare the first histogram.
    """
    if not isinstance(task, Regression | Survival):
        return task
    ends = task.bounds
    if ends is None:
        counts, noise = summing(TargetHistogram())
        ends = private_scaling.likeliest_range(counts, noise, rows, signed=isinstance(task, Regression))
    if isinstance(task, Survival):
        edges = ends[1] * _PRIVATE_EDGES
        baseline = _noised_baseline(*summing(TargetHistogram(edges=edges)), edges, rows)
        return replace(task, edges=tuple(edges.tolist()), baseline=tuple(baseline.tolist()))
    bins = int(np.clip(rows / (10 * noise), 8, 128)) if noise else 128
    counts, noise = summing(TargetHistogram(np.array(ends, np.float64), bins))
    centre, scale = private_scaling.moments(counts, ends, noise)
    return replace(task, centre=centre, scale=scale)


def _noised_baseline(counts: np.ndarray, noise: float, edges: np.ndarray, records: int) -> np.ndarray:
    """Estimate each interval's baseline log-odds of the event from a noised life table.

    The hazard is shrunk towards a constant one, the more so the more noise there is. `records` is public.
    """
    rows = counted_rows(counts, noise, records)
    counts = counts + (rows - counts.sum()) / counts.size
    censored, events = counts[:, :-1]
    floor = noise + 1
    at_risk = np.maximum(rows - np.cumsum(censored + events) + events + censored / 2, floor)
    exposure = at_risk * np.diff(edges, prepend=0)
    even = max(events.sum(), floor) * exposure / exposure.sum()
    spread = np.maximum((events - even) ** 2 - noise**2, (even / 2) ** 2)
    events = np.maximum(even + (events - even) * spread / (spread + noise**2), even / 10)
    hazards = np.minimum(events / at_risk, 0.9)
    return np.asarray(np.log(hazards / (1 - hazards)))
