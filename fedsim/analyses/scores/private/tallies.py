"""What a test row adds to the sums behind private scores, for each task.

Every prediction is first put on a scale from 0 to 1. A row counts in that prediction's bin, by its outcome,
and adds its position within the bin. A statistic's `weight` trades its own noise against the others'.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, ClassVar, NamedTuple

import numpy as np

from fedsim.clients.query import HISTOGRAM_ZEROED, Bounds
from fedsim.privacy.steps import BudgetSpent
from fedsim.stats.resampling import curve_times
from fedsim.store.records import storable
from fedsim.tasks.task import Task

MOST_BINS = 64
MOST_INTERVALS = 4
POSITION = "position"
_POSITION_WEIGHT, _CLASS_WEIGHT = 0.6, 0.6
_BIN_WEIGHT = 0.7
_MOMENT_WEIGHTS = {
    "squared error": 1.0,
    "squared value": 1.0,
    "absolute error": 0.4,
    "fourth power of error": 0.3,
    "fourth power of value": 0.3,
    "cut off": 0.3,
}


class Statistic(NamedTuple):
    """How many cells a statistic has, and what its values are multiplied by before the noise."""

    cells: int
    weight: float = 1.0


Terms = Mapping[str, tuple[np.ndarray, np.ndarray]]
"""By statistic, each row's cell and what it adds there."""


@dataclass(frozen=True)
class Tally(ABC):
    """The sums of one task. `edges` lie between the bins, and a prediction on one counts below it."""

    edges: np.ndarray

    kind: ClassVar[str]
    zeroed: ClassVar[Mapping[str, float]] = HISTOGRAM_ZEROED
    """By mechanism, the bound on one row's norm as a share of the `bounds`."""

    @property
    def bins(self) -> int:
        return len(self.edges) + 1

    @property
    def limits(self) -> np.ndarray:
        """The bins' edges, with 0 and 1."""
        return np.array([0, *self.edges, 1])

    @property
    @abstractmethod
    def statistics(self) -> dict[str, Statistic]:
        """The statistics, in the order in which they are sent."""

    @property
    def counts(self) -> list[str]:
        """The statistics that together count every row once."""
        return list(takewhile(lambda name: name not in (POSITION, "error"), self.statistics))

    @abstractmethod
    def fits(self, task: Task) -> bool:
        """Whether it takes this task's outputs and targets."""

    @abstractmethod
    def predictions(self, task: Task, outputs: np.ndarray) -> np.ndarray:
        """Put each row's prediction on the scale from 0 to 1."""

    @abstractmethod
    def _terms(self, task: Task, outputs: np.ndarray, targets: np.ndarray, bins: np.ndarray) -> Terms:
        """Give each row's part in every statistic but its position."""

    def bounds(self) -> Bounds:
        """Bound the change from replacing a row. At worst another outcome lies across the same bin."""
        return Bounds(math.sqrt(2 + _POSITION_WEIGHT**2), 2 + _POSITION_WEIGHT)

    def require_valid(self) -> None:
        """Refuse numbers with which a sum could fail for some rows and not for others."""
        _require(_is_vector(self.edges) and self.bins <= MOST_BINS and (np.diff(self.limits) > 0).all())

    def binned(self, task: Task, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Give each row's bin, and its position there from -1/2 to 1/2."""
        predictions, limits = np.nan_to_num(self.predictions(task, outputs)).clip(0, 1), self.limits
        bins = np.searchsorted(self.edges, predictions)
        return bins, np.clip((predictions - limits[bins]) / np.diff(limits)[bins], 0, 1) - 0.5

    def sums(self, task: Task, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Sum the rows' weighted terms into one flat array."""
        bins, positions = self.binned(task, outputs)
        terms = {**self._terms(task, outputs, targets, bins), POSITION: (bins, positions)}
        return np.concatenate(
            [
                weight * np.bincount(terms[name][0], terms[name][1].astype(np.float64), cells)
                for name, (cells, weight) in self.statistics.items()
            ]
        )

    def _by_bin(self, *names: str) -> dict[str, Statistic]:
        """List counts by bin, and the rows' positions."""
        counts = dict.fromkeys(names, Statistic(self.bins))
        return counts | {POSITION: Statistic(self.bins, _POSITION_WEIGHT)}


@storable
@dataclass(frozen=True)
class RiskTally(Tally):
    """Of two classes: the rows of each, by predicted risk."""

    kind = "risk"

    @property
    def statistics(self) -> dict[str, Statistic]:
        return self._by_bin("negative", "positive")

    def fits(self, task: Task) -> bool:
        return task.model_arguments.get("n_classes") == 2

    def predictions(self, task: Task, outputs: np.ndarray) -> np.ndarray:
        return task.predict(outputs)[:, 1].astype(np.float64)

    def _terms(self, task: Task, outputs: np.ndarray, targets: np.ndarray, bins: np.ndarray) -> Terms:
        return {"negative": (bins, targets == 0), "positive": (bins, targets == 1)}


@storable
@dataclass(frozen=True)
class ClassTally(Tally):
    """Of more classes: right and wrong answers by confidence, and each class's hits and errors."""

    classes: int

    kind = "class"

    @property
    def statistics(self) -> dict[str, Statistic]:
        by_class = dict.fromkeys(("found", "missed", "mistaken"), Statistic(self.classes, _CLASS_WEIGHT))
        return self._by_bin("wrong", "right") | by_class

    def fits(self, task: Task) -> bool:
        return type(self.classes) is int and task.model_arguments.get("n_classes") == self.classes

    def predictions(self, task: Task, outputs: np.ndarray) -> np.ndarray:
        return task.predict(outputs).max(axis=1).astype(np.float64)

    def _terms(self, task: Task, outputs: np.ndarray, targets: np.ndarray, bins: np.ndarray) -> Terms:
        answers = task.predict(outputs).argmax(axis=1)
        right = answers == targets
        by_class = {"found": (targets, right), "missed": (targets, ~right), "mistaken": (answers, ~right)}
        return {"wrong": (bins, ~right), "right": (bins, right), **by_class}

    def bounds(self) -> Bounds:
        """A wrong answer counts for two classes."""
        l2, l1 = super().bounds()
        return Bounds(math.hypot(l2, 2 * _CLASS_WEIGHT), l1 + 4 * _CLASS_WEIGHT)


@storable
@dataclass(frozen=True)
class SurvivalTally(Tally):
    """A life table for each bin of the risk by the horizon.

    `clock` has the `curve_times` on a scale on which interval j runs from j to j + 1. A row whose follow-up
    ends inside an interval is shared between its two ends, so that its time at risk is kept.
    """

    clock: np.ndarray
    causes: int

    kind = "survival"

    @property
    def intervals(self) -> int:
        return int(self.clock[-1])

    @property
    def statistics(self) -> dict[str, Statistic]:
        ended = ("event", "competing")[: self.causes]
        names = [f"{how} {interval}" for how in ended for interval in range(self.intervals)]
        return self._by_bin(*names, *(f"censored {end}" for end in range(self.intervals + 1)))

    def fits(self, task: Task) -> bool:
        return task.name == "survival" and task.outputs[-1] == self.causes

    def require_valid(self) -> None:
        super().require_valid()
        _require(_is_vector(self.clock) and len(self.clock) == len(curve_times(1)))
        _require((np.diff(self.clock, prepend=0) >= 0).all() and 1 <= self.clock[-1] <= MOST_INTERVALS)
        _require(self.clock[-1] == self.intervals and type(self.causes) is int)

    def predictions(self, task: Task, outputs: np.ndarray) -> np.ndarray:
        return task.predict(outputs)

    def _terms(self, task: Task, outputs: np.ndarray, targets: np.ndarray, bins: np.ndarray) -> Terms:
        horizon, (times, endings) = task.to_json()["horizon"], targets.T
        clock = np.interp(times, [0, *curve_times(horizon)], [0, *self.clock])
        endings, intervals = endings * (times <= horizon), np.maximum(np.ceil(clock) - 1, 0)
        terms = {
            f"{how} {interval}": (bins, (endings == ending) & (intervals == interval))
            for ending, how in enumerate(("event", "competing"), 1)
            for interval in range(self.intervals)
        }
        for end in range(self.intervals + 1):
            terms[f"censored {end}"] = (bins, (endings == 0) * np.maximum(1 - np.abs(clock - end), 0))
        return terms


@storable
@dataclass(frozen=True)
class ValueTally(Tally):
    """Of a number: the errors by bin of prediction, and the moments of errors and values.

    Values and predictions are cut off at the `ends`, and errors at half their distance, which is the unit.
    """

    ends: np.ndarray

    kind = "value"
    zeroed: ClassVar = {"gaussian": 0.86, "laplace": 0.75}

    @property
    def statistics(self) -> dict[str, Statistic]:
        by_bin = dict.fromkeys(("rows", "error"), Statistic(self.bins, _BIN_WEIGHT))
        moments = {name: Statistic(1, weight) for name, weight in _MOMENT_WEIGHTS.items()}
        return by_bin | self._by_bin() | moments

    def fits(self, task: Task) -> bool:
        return task.name == "regression"

    def require_valid(self) -> None:
        super().require_valid()
        _require(_is_vector(self.ends) and len(self.ends) == 2 and self.ends[0] < self.ends[1])

    def _scaled(self, values: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            return np.asarray(np.nan_to_num((values - self.ends[0]) / np.ptp(self.ends)).clip(-1, 2))

    def predictions(self, task: Task, outputs: np.ndarray) -> np.ndarray:
        return self._scaled(task.predict(outputs))

    def _terms(self, task: Task, outputs: np.ndarray, targets: np.ndarray, bins: np.ndarray) -> Terms:
        pairs = 2 * np.stack([self._scaled(targets), self.predictions(task, outputs)]) - 1
        values, predictions = pairs.clip(-1, 1)
        errors = np.clip(values - predictions, -1, 1)
        cut_off = (np.abs(pairs) > 1).any(axis=0) | (np.abs(values - predictions) > 1)
        moments = (errors**2, values**2, np.abs(errors), errors**4, values**4, cut_off)
        terms = {name: (0 * bins, term) for name, term in zip(_MOMENT_WEIGHTS, moments, strict=True)}
        return terms | {"rows": (bins, np.ones(len(bins))), "error": (bins, errors)}

    def bounds(self) -> Bounds:
        """An error may change its sign, or move with its count to another bin. Each moment lies in 0 to 1."""
        weights = list(_MOMENT_WEIGHTS.values())
        l2 = math.hypot(2 * _BIN_WEIGHT, _POSITION_WEIGHT, *weights)
        return Bounds(l2, 4 * _BIN_WEIGHT + _POSITION_WEIGHT + sum(weights))


_TALLIES: dict[str, Any] = {tally.kind: tally for tally in (RiskTally, ClassTally, SurvivalTally, ValueTally)}


def tally_to_json(tally: Tally) -> dict[str, Any]:
    return {"kind": tally.kind} | {name: np.asarray(value).tolist() for name, value in vars(tally).items()}


def tally_from_json(stored: Mapping[str, Any]) -> Tally:
    fields = {name: np.array(value) if isinstance(value, list) else value for name, value in stored.items()}
    tally: Tally = _TALLIES[str(fields.pop("kind"))](**fields)
    return tally


def _is_vector(values: Any) -> bool:
    is_flat = isinstance(values, np.ndarray) and values.ndim == 1 and values.dtype == np.float64
    return bool(is_flat and np.isfinite(values).all())


def _require(holds: Any) -> None:
    if not holds:
        raise BudgetSpent("the bins of a score's sums must be plain, rising numbers")
