"""Reading what is to be predicted: classes, a number, or a time with its event."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from fedsim import validation
from fedsim.data.doubts import Doubt, Note, Question
from fedsim.data.encoding.bounds import range_questions
from fedsim.data.tables import roles
from fedsim.data.tables.cells import Column, Values, as_text, key_of, tidy
from fedsim.data.tables.class_checks import class_doubts, count_questions, unknown_questions
from fedsim.data.tables.columns import Notation, target_numbers
from fedsim.data.tables.names import as_phrase
from fedsim.data.tables.notation import looks_like_date
from fedsim.errors import DataError, SettingsError, suggestion
from fedsim.stats.censoring import COMPETING, EVENT
from fedsim.tasks.classification import MOST_CLASSES, Classification, looks_continuous, read_classes
from fedsim.tasks.registry import TASKS
from fedsim.tasks.regression import Regression
from fedsim.tasks.survival import Survival
from fedsim.tasks.task import TargetColumn, Task

_FEW_EVENTS = 20
_LONGEST_PRIVATE = 2.0**44
"""The largest magnitude that the noised histograms tell apart."""
_NOT_THE_EVENT = re.compile(
    r"cnsr|(?<!li)cens(?!us)|zensiert|alive|\b(?:living|survived|survivor|survival$|event free|no event)\b"
)
_LONG_TAIL = 5
_NO_NOTATION = Notation(None, None, None)


def check_task(
    task: Any, has_event: bool, horizon: Any, has_positive: bool = False, has_competing: bool = False
) -> None:
    """Refuse a `dataset.task` that the other keys contradict."""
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
    if has_competing and not has_event:
        raise SettingsError("dataset.competing names values of dataset.event. Name that column too.")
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
    labels: Mapping[str, str] = field(default_factory=dict)
    """By code, the labels that the file gives to the classes or the events. The cells hold the labels."""
    competing: Sequence[Any] = ()

    @property
    def cells(self) -> pd.Series:
        return self.frame[self.name]

    def read(self) -> tuple[Task, np.ndarray, list[Doubt]]:
        """Return the task, each row's target, and doubts."""
        doubts: list[Doubt] = []
        if self.event is not None:
            return *self._times(self.event, doubts), doubts
        if self.task != Regression.name:
            column = self._column(self.name, self.declared or self.task == Classification.name)
            declared = column.declared or bool(self.labels)
            if declared or self.positive or not self.is_continuous(column):
                if self.labels and (happened := roles.positive_label(column.names)) is not None:
                    column = replace(column, answers=happened.astype(float))
                task, labels = read_classes(column)
                doubts += class_doubts(column, task, labels, self.one_site)
                if not (declared or self.positive):
                    doubts += count_questions(self.name, column.numbers, np.bincount(column.codes))
                return task, labels, doubts
        return *self._values(doubts), doubts

    def _column(self, name: str, declared: bool) -> TargetColumn:
        """Parse the classes or the events. Labels keep their codes' order, and `positive` may name a code."""
        order = [key_of(self.labels[code]) for code in roles.levels_of(pd.Series(list(self.labels))).keys]
        return roles.target_column(name, self.frame[name], self._labelled(self.positive), declared, order)

    def _labelled(self, values: Sequence[Any]) -> list[Any]:
        """Put its label in place of each of these values that is a code."""
        labels, keys = set(map(key_of, self.labels.values())), [key_of(as_text(value)) for value in values]
        return [
            value if key in labels else self.labels.get(key, value)
            for key, value in zip(keys, values, strict=True)
        ]

    def is_continuous(self, column: TargetColumn) -> bool:
        """Whether the target holds a measured number, and not classes.

        Numbers with a unit, or with marks for thousands, show only once their notation is known.
        """
        if looks_continuous(column):
            return True
        if len(column.names) <= MOST_CLASSES:
            return False
        return bool(np.isnan(target_numbers(self.frame, self.name, self.notation)).mean() < 0.5)

    def _values(self, doubts: list[Doubt]) -> tuple[Task, np.ndarray]:
        """Read the target for regression."""
        values = self._numbers("a number to predict")
        if values.min() == values.max() and not self.one_site:
            raise DataError(f"The target '{self.name}' is {values[0]:g} in every row. Choose another.")
        if (values - values.mean()).max() > _LONG_TAIL * values.std() and values.min() >= 0:
            squares = np.sort((values - values.mean()) ** 2)
            if (share := squares[-max(1, len(values) // 100) :].sum() / squares.sum()) > 0.5:
                note = (
                    f"The target has a long tail: 1% of the rows hold {share:.0%} of its variance, so they "
                    "decide the fit and the scores. Its logarithm may serve better."
                )
                doubts.append(Note(self.name, note))
        return Regression(self.name, self._bounds(values, doubts)), values

    def _times(self, event: str, doubts: list[Doubt]) -> tuple[Task, np.ndarray]:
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
        events = self._with_competing(event, doubts) if self.competing else self._events(event, doubts)
        if (count := np.sum(events == EVENT)) < _FEW_EVENTS:
            doubts.append(Note(event, f"Only {count} rows have the event: too few to learn from."))
        if self.horizon and not times[events == EVENT].min() <= self.horizon <= times.max():
            raise DataError(
                f"dataset.horizon={self.horizon:g} lies outside what can be scored: the first event is at "
                f"{times[events == EVENT].min():g}, and the longest '{self.name}' is {times.max():g}."
            )
        horizon = float(self.horizon or _horizon(times, events))
        task = Survival(
            self.name, event, horizon, self._bounds(times, doubts), causes=2 if self.competing else 1
        )
        return task, np.stack([times, events], axis=1)

    def _numbers(self, role: str) -> np.ndarray:
        """Parse the target as numbers, and refuse any cell that is not one."""
        if self.declared:
            raise SettingsError(f"'{self.name}' is {role}, so it cannot also be in dataset.categories.")
        if self.event is not None and _holds_dates(self.cells):
            others = [name for name in self.frame if name != self.name and _holds_dates(self.frame[name])]
            start = f", perhaps '{others[0]}'," if others else ""
            raise DataError(
                f"The time '{self.name}' holds dates, and survival needs each row's length of follow-up. "
                f"Subtract the start date{start} in a new column, and name that in dataset.target."
            )
        numbers = target_numbers(self.frame, self.name, self.notation)
        if (unread := np.isnan(numbers)).any():
            for_classes = " For classes, give dataset.task=classification." if self.event is None else ""
            raise DataError(
                f"The target '{self.name}' is {role}, but {unread.sum():,} of {len(numbers):,} values are "
                f"not numbers, such as '{tidy(as_text(self.cells[unread].iloc[0]))}'. Fix them, or empty "
                f"them to leave those rows out.{for_classes}"
            )
        return numbers

    def _with_competing(self, name: str, doubts: list[Doubt]) -> np.ndarray:
        """Read the event column, of whose values `competing` names some."""
        levels, named = roles.levels_of(self.frame[name]), self._labelled(self.competing)
        keys, positive = (
            [key_of(as_text(value)) for value in values] for values in (named, self._labelled(self.positive))
        )
        for key, value in zip(keys, map(as_text, named), strict=True):
            if key in positive:
                raise SettingsError(
                    f"'{value}' is in both dataset.positive and dataset.competing. Choose one."
                )
            if key not in levels.keys and not self.one_site:
                raise DataError(
                    f"dataset.competing names '{value}', which '{name}' never has. "
                    + suggestion(value, levels.names[:1000])
                )
        others = ~np.isin(levels.keys, keys)[levels.codes]
        events = np.full(len(others), float(COMPETING))
        if others.any():
            events[others] = replace(self, frame=self.frame[others])._events(name, doubts)
        elif not self.one_site:
            raise DataError(f"dataset.competing names every value of '{name}': there is no event to learn.")
        return events

    def _events(self, name: str, doubts: list[Doubt]) -> np.ndarray:
        """Read the event column: 1 where the event happened, and 0 where the time is censored."""
        column = self._column(name, False)
        names, happened = np.array(column.names, object), column.positive
        shown = ", ".join(f"'{value}'" for value in names[:6])
        if len(names) > 6:
            shown += ", ..."
        if happened is None and len(names) == 1 and self.positive:
            positive = roles.levels_of(pd.Series(self.positive))
            answers = roles.target_column(name, pd.Series(self.positive), (), False).answers
            happened = np.array([key_of(names[0]) in positive.keys or column.answers[0] in answers])
        elif happened is None:
            happened = self._unnamed_events(column, shown, doubts)
        elif unknown := list(unknown_questions(column, ~happened, "censored")):
            doubts += unknown
        elif (~happened).sum() > 1:
            doubts.append(self._competing_question(name, shown, list(names[~happened])))
        if not (happened.any() or self.one_site):
            raise DataError(f"The event column '{name}' is {shown} in every row: there is no event to learn.")
        return happened[column.codes].astype(np.float64)

    def _competing_question(self, name: str, shown: str, censored: list[str]) -> Question:
        """Ask whether some of the several values that count as `censored` are competing events."""
        seen = (
            f"'{name}' has the values {shown}, and all but dataset.positive count as censored. If one "
            "is a competing event, such as death from another cause, the risks are too high."
        )
        remedy = "To predict the first of several events, add them to dataset.positive. "
        rivals = [value for value in censored if not roles.ends_follow_up(value)]
        if not 0 < len(rivals) < len(censored):
            return Question(name, seen, remedy + "Name competing events in dataset.competing")
        answer = {"competing": [*self.competing, *rivals]}
        return Question(name, seen, remedy + "If the others end a row's chance of the event", answer)

    def _unnamed_events(self, column: TargetColumn, shown: str, doubts: list[Doubt]) -> np.ndarray:
        """Mark the values that mean the event, where `dataset.positive` does not say."""
        name, names = column.name, np.array(column.names, object)
        if (happened := roles.event_words(column.names)) is not None:
            return happened
        by_code = {key_of(label): code for code, label in self.labels.items()}
        codes = [by_code.get(key_of(value)) for value in names]
        if not np.isnan(column.answers).any():
            happened = column.answers == 1
            sign = "is named like a flag for censoring" if _NOT_THE_EVENT.search(as_phrase(name)) else ""
        elif set(codes) <= {"0", "1"}:
            happened, sign = np.array(codes) == "1", "has labels that do not say which is the event"
        else:
            raise DataError(
                f"The event column '{name}' has the values {shown}, and fedsim cannot tell which is the "
                "event. Name it with dataset.positive; every other value then counts as censored."
            )
        if sign:
            event, other = next(iter(names[happened]), "1"), next(iter(names[~happened]), "0")
            seen = (
                f"'{name}' {sign}. fedsim takes '{event}' for the event; the wrong one reverses all effects."
            )
            doubts.append(Question(name, seen, f"If '{other}' is the event", {"positive": other}))
        return happened

    def _bounds(self, values: np.ndarray, doubts: list[Doubt]) -> tuple[float, float] | None:
        """Give the target's public range, and ask if it misses the values."""
        name, ends = self.name, self.public_range()
        if ends:
            doubts += range_questions(name, values, ends)
        elif np.median(np.abs(values)) > _LONGEST_PRIVATE:
            seen = f"'{name}' is around {np.median(values):.2g}, too large to be scaled under privacy."
            remedy = "Give its range in dataset.bounds, or a larger unit with dataset.convert"
            doubts.append(Question(name, seen, remedy, private=True))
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


def _holds_dates(cells: pd.Series) -> bool:
    values = Values(cells.iloc[:1000])
    return bool(values.present.any() and looks_like_date(values.texts[values.present]).mean() > 0.8)


def _horizon(times: np.ndarray, events: np.ndarray) -> float:
    """Choose the default horizon.

    It is a round time by which most events have happened, and to which a fifth of the rows were followed.
    """
    happened = times[events == EVENT] if (events == EVENT).any() else times
    time = max(min(np.quantile(happened, 0.9), np.quantile(times, 0.8)), np.quantile(happened, 0.25))
    time = time or times[times > 0].min()
    rounded = float(f"{time:.2g}")
    return rounded if happened.min() <= rounded <= times.max() else float(time)
