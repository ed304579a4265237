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
from fedsim.tasks.survival import CLOGLOG, LOG, Survival
from fedsim.tasks.task import Task

_ROUND_TIMES = np.array([float(f"{digits}e{power}") for power in range(-7, 18) for digits in range(10, 100)])
"""The numbers with two significant digits, up to a century in nanoseconds. The intervals end at some."""
_MOST_INTERVALS, _EVENTS_AN_INTERVAL = 10, 20
_MOST_VISITS, _EVENTS_A_VISIT, _MOST_VISIT_INTERVALS = 60, 5, 20
"""Events that fall on so few times, with so many at each, were seen at visits and not when they happened."""
_PRIVATE_EDGES = np.array([1 / 64, 1 / 16, 1 / 4, 1 / 2, 1])


@listed_query
@dataclass(frozen=True)
class TargetSums(SumQuery):
    """Sum a number's deviations from a `centre`, and their squares; or count times, between `edges`."""

    centre: float = 0.0
    edges: np.ndarray | None = None
    link: str = LOG

    name, takes = "target sums", Takes.TARGETS

    def run(self, local: LocalData, draws: np.random.Generator) -> np.ndarray:
        y = local.train.y
        if not isinstance(local.task, Survival):
            return np.array([np.sum((y - self.centre) ** power) for power in (1, 2)])
        if self.edges is None:
            return count_times(y, _ROUND_TIMES, local.task.causes)
        return np.sum(replace(local.task, edges=tuple(self.edges), link=self.link).person_periods(y), axis=1)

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
        return 1 if weighs and learns_from_sums(scope.experiment) else 0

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
    by_client = True  # A hub compares the sites' units by it.
    shares: ClassVar = {"gaussian": 0.25, "laplace": 0.1}
    zeroed = HISTOGRAM_ZEROED

    def run(self, local: LocalData, draws: np.random.Generator) -> np.ndarray:
        y = local.train.y
        if self.edges is not None:
            assert isinstance(local.task, Survival)
            return count_times(y, self.edges, local.task.causes)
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


def count_times(targets: np.ndarray, edges: np.ndarray, causes: int) -> np.ndarray:
    """Count the censored rows, and then each cause's events, in each interval and after the last."""
    shape = (causes + 1, len(edges) + 1)
    cells = targets[:, 1].astype(np.int64) * shape[1] + np.searchsorted(edges, targets[:, 0])
    return np.bincount(cells, minlength=math.prod(shape)).reshape(shape).astype(np.float64)


def fit_task(task: Task, summing: Summing, rows: int) -> Task:
    """Fit the task from exact sums over so many `rows`. Classes need none."""
    if isinstance(task, Regression):
        centre = float(summing(TargetSums()).total[0] / rows)
        spread = math.sqrt(summing(TargetSums(centre)).total[1] / rows)
        return replace(task, centre=centre, scale=spread if spread > 1e-12 * abs(centre) else 1.0)
    if not isinstance(task, Survival):
        return task
    edges, link = _intervals(summing(TargetSums()).total[:, :-1].round())
    exposures, events = summing(TargetSums(edges=edges, link=link)).total
    # Half an event keeps the hazard of an interval with none, or with no survivor, off 0 and infinity.
    half = np.where((events > 0.5) & (exposures > 1e-6), 0, 0.5)
    rates = (events + half) / (exposures + half)
    baseline = np.log(np.log1p(rates) if link == CLOGLOG else rates)
    return replace(task, edges=tuple(edges.tolist()), baseline=tuple(baseline.tolist()), link=link)


def _intervals(counts: np.ndarray) -> tuple[np.ndarray, str]:
    """Choose the intervals' edges and the link, from `count_times` at the round times."""
    by_cause = counts[1:] if counts[1:].any() else counts[:1]
    events, visits = by_cause.sum(), np.count_nonzero(by_cause.sum(axis=0))
    if visits <= min(_MOST_VISITS, events / _EVENTS_A_VISIT):
        places = _equal_events(by_cause, min(_MOST_VISIT_INTERVALS, int(events) // _EVENTS_A_VISIT))
        # An interval that no row survives has an infinite hazard, and tells nothing of who is at more risk.
        if len(places) > 1 and counts[:, places[-2] + 1 :].sum() == by_cause[:, places[-2] + 1 :].sum():
            places = places[:-1]
        if len(places) > 1:
            return _ROUND_TIMES[places], CLOGLOG
    places = _equal_events(by_cause, int(np.clip(events // _EVENTS_AN_INTERVAL, 2, _MOST_INTERVALS)))
    edges = _ROUND_TIMES[places] if len(places) else np.ones(1)
    return edges if len(edges) > 1 else edges * (0.5, 1), LOG


def _equal_events(by_cause: np.ndarray, intervals: int) -> np.ndarray:
    """Find the round times that end up to so many intervals, with about as many events in each.

    Each has an event of every cause that has any, or a hazard would be 0. Events at time 0 go with the next.
    """
    so_far = by_cause[by_cause.any(axis=1)].cumsum(axis=1)
    totals = so_far.sum(axis=0)
    later = np.flatnonzero(np.diff(totals)) + 1
    if not len(later):
        return later
    candidates = np.searchsorted(totals, totals[-1] * np.arange(1, intervals) / intervals)
    places, before = [], np.zeros(len(so_far))
    for place in np.unique(np.maximum(candidates, later[0])):
        if ((before < so_far[:, place]) & (so_far[:, place] < so_far[:, -1])).all():
            places.append(place)
            before = so_far[:, place]
    return np.array([*places, later[-1]])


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
    """Estimate the baseline's log hazards, by cause and interval, from a noised life table.

    Each cause's hazard is shrunk towards a constant one, the more so the more noise there is. `records` is
    public.
    """
    rows = counted_rows(counts, noise, records)
    counts = counts + (rows - counts.sum()) / counts.size
    ended, events, floor = counts[:, :-1].sum(axis=0), counts[1:, :-1], noise + 1
    at_risk = np.maximum(rows - np.cumsum(ended) + ended / 2, floor)
    exposure = at_risk * np.diff(edges, prepend=0)
    even = np.maximum(events.sum(axis=1, keepdims=True), floor) * exposure / exposure.sum()
    spread = np.maximum((events - even) ** 2 - noise**2, (even / 2) ** 2)
    events = np.maximum(even + (events - even) * spread / (spread + noise**2), even / 10)
    return np.asarray(np.log(np.minimum(events / at_risk, 2)).ravel())
