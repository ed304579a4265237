"""Fitting a task to a fold's training rows: a number's centre and scale, or the intervals of time.

All that it learns comes from sums over clients. Under privacy those are at most two noised histograms, in
which a row adds 1 to one bin: one of magnitudes, unless the target has public bounds, and one within range.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from fedsim.data.client_data import ClientData, Question
from fedsim.data.dataset import Release
from fedsim.data.encoding import private_scaling
from fedsim.data.encoding.centring import counted_rows
from fedsim.privacy.steps import BudgetSpent
from fedsim.tasks.regression import Regression
from fedsim.tasks.survival import Survival
from fedsim.tasks.task import Task
from fedsim.types import Request

_ROUND_TIMES = np.array([float(f"{digits}e{power}") for power in range(-7, 14) for digits in range(10, 100)])
"""The numbers with two significant digits, of which the intervals' edges are some."""
_MOST_INTERVALS, _EVENTS_AN_INTERVAL = 10, 20
_PRIVATE_EDGES = np.array([1 / 64, 1 / 16, 1 / 4, 1 / 2, 1])


@dataclass(frozen=True)
class TargetSums:
    """A client's exact sums over its targets, which nothing bounds: they are not for privacy."""

    task: Task

    def total(self, data: ClientData, question: Question) -> np.ndarray:
        y, asked = data.train.y, question.request.arrays
        if not isinstance(self.task, Survival):
            return np.array([np.sum((y - asked["centre"]) ** power) for power in (1, 2)])
        if "edges" in asked:
            return np.sum(replace(self.task, edges=tuple(asked["edges"])).person_periods(y), axis=1)
        return _counts(y, _ROUND_TIMES)


@dataclass(frozen=True)
class TargetHistogram:
    """A client's counts: by octave; in `bins` equal bins between `ends`; or by `edges` and event."""

    def total(self, data: ClientData, question: Question) -> np.ndarray:
        y, asked = data.train.y, question.request.arrays
        if "edges" in asked:
            return _counts(y, asked["edges"])
        return private_scaling.histogram(y.reshape(len(y), -1)[:, 0], asked.get("ends"), asked.get("bins"))

    def bounds(self, request: Request) -> tuple[float, float]:
        private_scaling.require_bins(request.arrays, (2,))
        if "edges" in request.arrays:
            require_rising(request.arrays["edges"])
        return math.sqrt(2), 2.0


def require_rising(edges: ArrayLike) -> None:
    """Refuse intervals of time that are out of order, where one row's interval can depend on another's."""
    edges = np.asarray(edges, np.float64)
    if edges.ndim != 1 or not (np.isfinite(edges).all() and (np.diff(edges, prepend=0) > 0).all()):
        raise BudgetSpent("the intervals of time must end at rising times")


def _counts(targets: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """The censored rows and the events in each interval, and after the last."""
    cells = 2 * np.searchsorted(edges, targets[:, 0]) + targets[:, 1].astype(np.int64)
    return np.bincount(cells, minlength=2 * len(edges) + 2).reshape(-1, 2).T.astype(np.float64)


def fit_task(task: Task, release: Release, rows: int) -> Task:
    """From the exact totals of `TargetSums` over `rows` rows. Classes need none."""
    if isinstance(task, Regression):
        centre = float(release({"centre": np.zeros(())})[0][0] / rows)
        spread = math.sqrt(release({"centre": np.array(centre)})[0][1] / rows)
        return replace(task, centre=centre, scale=spread if spread > 1e-12 * abs(centre) else 1.0)
    if not isinstance(task, Survival):
        return task
    censored, events = release({})[0][:, :-1]
    edges = _equal_events(events if events.any() else censored)
    at_risk, failed = release({"edges": edges})[0]
    # Half an event keeps the hazard of an interval with none, or with no survivor, off 0 and 1.
    share = np.where((failed > 0) & (failed < at_risk), 0, 0.5)
    baseline = np.log((failed + share) / (at_risk - failed + share))
    return replace(task, edges=tuple(edges.tolist()), baseline=tuple(baseline.tolist()))


def _equal_events(counts: np.ndarray) -> np.ndarray:
    """Edges with about as many events between them. Events at time 0 go with the next."""
    intervals = int(np.clip(counts.sum() // _EVENTS_AN_INTERVAL, 2, _MOST_INTERVALS))
    places = np.searchsorted(counts.cumsum(), counts.sum() * np.arange(1, intervals + 1) / intervals)
    later = np.flatnonzero(counts[1:]) + 1
    edges = _ROUND_TIMES[np.unique(np.maximum(places, later[0]))] if len(later) else np.ones(1)
    return edges if len(edges) > 1 else edges * (0.5, 1)


def private_releases(task: Task) -> int:
    """How many releases `fit_task_privately` makes."""
    return (1 if task.bounds else 2) if isinstance(task, Regression | Survival) else 0


def fit_task_privately(task: Task, release: Release, rows: int) -> Task:
    """From noised totals of `TargetHistogram`, and from no row."""
    if not isinstance(task, Regression | Survival):
        return task
    ends = task.bounds
    if ends is None:
        counts, noise = release({})
        ends = private_scaling.likeliest_range(counts, noise, rows, signed=isinstance(task, Regression))
    if isinstance(task, Survival):
        edges = ends[1] * _PRIVATE_EDGES
        baseline = _noised_baseline(*release({"edges": edges}), edges, rows)
        return replace(task, edges=tuple(edges.tolist()), baseline=tuple(baseline.tolist()))
    bins = int(np.clip(rows / (10 * noise), 8, 128)) if noise else 128
    counts, noise = release({"ends": np.array(ends, np.float64), "bins": np.array(bins)})
    centre, scale = private_scaling.moments(counts, ends, noise)
    return replace(task, centre=centre, scale=scale)


def _noised_baseline(counts: np.ndarray, noise: float, edges: np.ndarray, records: int) -> np.ndarray:
    """A life table, drawn towards a constant hazard as far as the noise asks. `records` is public."""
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
