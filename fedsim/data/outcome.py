"""Reading what is to be predicted: classes, a number, or a time with its event."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from fedsim import validation
from fedsim.data.tables import roles
from fedsim.data.tables.cells import Column
from fedsim.data.tables.columns import Notation, target_numbers
from fedsim.errors import DataError, SettingsError
from fedsim.tasks.classification import MOST_CLASSES, Classification, looks_continuous, read_classes
from fedsim.tasks.registry import TASKS
from fedsim.tasks.regression import Regression
from fedsim.tasks.survival import Survival
from fedsim.tasks.task import TargetColumn, Task

_FEW_EVENTS = 20
_COUNT_VALUES = 6
_LONG_TAIL = 5
_NO_NOTATION = Notation(None, None, None)


def check_task(task: Any, has_event: bool, horizon: Any, has_positive: bool = False) -> None:
    """Refuses a `dataset.task` that the other keys contradict."""
    validation.choice("dataset.task", task, ["auto", *TASKS])
    if task == Survival.name and not has_event:
        raise SettingsError(
            "dataset.task=survival needs dataset.event: the column that says whether a row's time ended in "
            "the event. dataset.target is then the time."
        )
    if has_event and task not in ("auto", Survival.name):
        raise SettingsError(f"dataset.event is for survival, and dataset.task={task}. Leave one of them out.")
    if horizon is not None and not has_event:
        raise SettingsError("dataset.horizon is for survival. Name dataset.event too, or leave it out.")
    if horizon is not None:
        validation.number("dataset.horizon", horizon)
    if has_positive and task == Regression.name:
        raise SettingsError(
            "dataset.positive makes two classes, and dataset.task=regression has none. Leave one of them out."
        )


@dataclass(frozen=True)
class Outcome:
    """Reads a table's target, and its event if any, as a task. No cell of them may be missing.

    `declared` marks a target in `dataset.categories`. `bounds` are its public ones.
    """

    frame: pd.DataFrame
    name: str
    task: str = "auto"
    event: str | None = None
    horizon: float | None = None
    positive: Sequence[Any] = ()
    declared: bool = False
    bounds: Sequence[Any] | None = None
    notation: Notation = _NO_NOTATION
    one_site: bool = False
    """Whether these are only one site's rows, which may have no event, or one value throughout."""

    @property
    def cells(self) -> pd.Series:
        return self.frame[self.name]

    def read(self) -> tuple[Task, np.ndarray, list[str]]:
        """Return the task, each row's target, and warnings."""
        warnings: list[str] = []
        if self.event is not None:
            return *self._times(self.event, warnings), warnings
        if self.task != Regression.name:
            declared = self.declared or self.task == Classification.name
            column = roles.target_column(self.name, self.cells, self.positive, declared)
            if declared or self.positive or not self.is_continuous(column):
                task, labels, warnings = read_classes(column)
                if not (declared or self.positive) and _looks_like_count(column):
                    warnings.append(_COUNT.format(self.name, len(column.names)))
                return task, labels, warnings
        return *self._values(warnings), warnings

    def is_continuous(self, column: TargetColumn) -> bool:
        """Whether the target holds a measured number, and not classes.

        Numbers with a unit, or with marks for thousands, show only once their notation is known.
        """
        if looks_continuous(column) or len(column.names) <= MOST_CLASSES:
            return looks_continuous(column)
        return bool(np.isnan(target_numbers(self.frame, self.name, self.notation)).mean() < 0.5)

    def _values(self, warnings: list[str]) -> tuple[Task, np.ndarray]:
        """Read the target for regression."""
        values = self._numbers("a number to predict")
        if values.min() == values.max() and not self.one_site:
            raise DataError(f"The target '{self.name}' is {values[0]:g} in every row. Choose another.")
        if (values - values.mean()).max() > _LONG_TAIL * values.std() and values.min() >= 0:
            squares = np.sort((values - values.mean()) ** 2)
            if (share := squares[-max(1, len(values) // 100) :].sum() / squares.sum()) > 0.5:
                warnings.append(
                    f"The target '{self.name}' has a long tail: 1% of the rows hold {share:.0%} of its "
                    "variance, so they decide the fit and the scores. Check them, or predict its logarithm."
                )
        return Regression(self.name, self._bounds(values, warnings)), values

    def _times(self, event: str, warnings: list[str]) -> tuple[Task, np.ndarray]:
        """Read the target and the event for survival."""
        times = self._numbers("a time")
        if (negative := times < 0).any():
            raise DataError(
                f"The time '{self.name}' is negative in {negative.sum():,} of {len(times):,} rows, such as "
                f"{times[negative][0]:g}. A time counts from the start of follow-up: fix those rows, or "
                "empty the cells to leave them out."
            )
        if not times.any():
            raise DataError(f"The time '{self.name}' is 0 in every row. Choose another dataset.target.")
        if np.isin(times, (0, 1)).all():
            raise DataError(
                f"The time '{self.name}' is only ever 0 or 1. dataset.target must name the time, and "
                "dataset.event the column that says whether the event happened."
            )
        events = self._events(event, warnings)
        if events.sum() < _FEW_EVENTS:
            warnings.append(f"Only {events.sum():.0f} rows have the event: too few to learn from.")
        if self.horizon and not times[events == 1].min() <= self.horizon <= times.max():
            raise DataError(
                f"dataset.horizon={self.horizon:g} lies outside what can be scored: the first event is at "
                f"{times[events == 1].min():g}, and the longest '{self.name}' is {times.max():g}."
            )
        horizon = float(self.horizon or _horizon(times, events))
        task = Survival(self.name, event, horizon, self._bounds(times, warnings))
        return task, np.stack([times, events], axis=1)

    def _numbers(self, role: str) -> np.ndarray:
        """Parse the target as numbers, and refuse any cell that is not one."""
        if self.declared:
            raise SettingsError(f"'{self.name}' is {role}, so it cannot also be in dataset.categories.")
        numbers = target_numbers(self.frame, self.name, self.notation)
        if (unread := np.isnan(numbers)).any():
            for_classes = " For classes, give dataset.task=classification." if self.event is None else ""
            raise DataError(
                f"The target '{self.name}' is {role}, but {unread.sum():,} of {len(numbers):,} values are "
                f"not numbers, such as '{self.cells[unread].iloc[0]}'. Fix them, or empty them to leave "
                f"those rows out.{for_classes}"
            )
        return numbers

    def _events(self, name: str, warnings: list[str]) -> np.ndarray:
        """Read the event column: 1 where the event happened, and 0 where the time is censored."""
        column = roles.target_column(name, self.frame[name], self.positive, False)
        names, happened = np.array(column.names, object), column.positive
        shown = ", ".join(f"'{value}'" for value in names[:6])
        if len(names) > 6:
            shown += ", ..."
        if happened is None and len(names) == 1 and self.positive:
            happened = np.array([roles.levels_of(pd.Series(self.positive)).names == column.names])
        elif happened is None:
            if np.isnan(column.answers).any():
                raise DataError(
                    f"The event column '{name}' has the values {shown}, and fedsim cannot tell which is the "
                    "event. Name it with dataset.positive; every other value then counts as censored."
                )
            happened = column.answers == 1
        elif (~happened).sum() > 1:
            warnings.append(
                f"The event column '{name}' has the values {shown}, and all but dataset.positive count as "
                "censored. If one is a competing event, such as death from another cause, the risks are "
                "those of a world without it, and too high for this one."
            )
        if not (happened.any() or self.one_site):
            raise DataError(f"The event column '{name}' is {shown} in every row: there is no event to learn.")
        return happened[column.codes].astype(np.float64)

    def _bounds(self, values: np.ndarray, warnings: list[str]) -> tuple[float, float] | None:
        """Give the target's public range, and warn if many values lie outside it."""
        ends = self.public_range()
        if ends and (outside := np.mean((values < ends[0]) | (values > ends[1]))) > 0.05:
            warnings.append(f"In '{self.name}', {outside:.0%} of the values lie outside dataset.bounds.")
        return ends

    def public_range(self) -> tuple[float, float] | None:
        """The target's [low, high] from `dataset.bounds`, if it has one."""
        if self.bounds is None:
            return None
        ends = Column(self.name, "number").numbers(pd.Series(list(self.bounds), dtype=object))
        if len(ends) != 2 or not ends[0] < ends[1] or (self.event is not None and ends[0] < 0):
            raise SettingsError(
                f"dataset.bounds must give [low, high] for '{self.name}', not {list(self.bounds)!r}."
            )
        return float(ends[0]), float(ends[1])


_COUNT = (
    "The target '{}' looks like a count, and is read as {} classes with no order. To predict it as a number, "
    "give dataset.task=regression; dataset.task=classification keeps the classes without this warning."
)


def _looks_like_count(column: TargetColumn) -> bool:
    """Whether a target that is read as classes looks like a count.

    Counts are whole numbers from 0 up. Codes for classes, such as digits, are few and about equally common.
    """
    numbers, rows = column.numbers, np.bincount(column.codes)
    whole = len(numbers) >= _COUNT_VALUES and ((numbers >= 0) & (numbers % 1 == 0)).all()
    return bool(whole and (len(numbers) > 10 or rows.max() > 2 * rows.min()))


def _horizon(times: np.ndarray, events: np.ndarray) -> float:
    """Choose the default horizon.

    It is a round time by which most events have happened, and to which a fifth of the rows were followed.
    """
    happened = times[events == 1] if events.any() else times
    time = max(min(np.quantile(happened, 0.9), np.quantile(times, 0.8)), np.quantile(happened, 0.25))
    time = time or times[times > 0].min()
    rounded = float(f"{time:.2g}")
    return rounded if happened.min() <= rounded <= times.max() else float(time)
