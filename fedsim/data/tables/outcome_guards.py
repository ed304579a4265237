"""Questions about columns that hold the outcome, or its follow-up time, in another form."""

import re

import numpy as np
import pandas as pd

from fedsim.data.doubts import Question
from fedsim.data.tables.names import as_phrase
from fedsim.runtime.seeds import generator
from fedsim.tasks.regression import Regression
from fedsim.tasks.survival import Survival
from fedsim.tasks.task import Task

_SAMPLE_ROWS = 50_000
_MIN_ROWS, _MIN_DISTINCT_TIMES = 20, 8
_LEAK_RATIO = 0.1
_SAME_ORDER = 0.98
_UNKNOWN_IN_ADVANCE = "If it is not known before the outcome"
_UNIT = "(time|days?|weeks?|months?|years?|yrs|duration)"
_FOLLOW_UP = re.compile(
    rf"\b(follow ?up|fu ?{_UNIT}|(surv(ival)?|os|pfs|dfs|rfs|event|censor(ing)?) ?{_UNIT}|last contact)\b"
    rf"|\b{_UNIT} (to|until)\b|^(t|tte|time|days|weeks|months|duration)$"
)
_EVENT = re.compile(r"\b(event|died|dead|death|deceased|censor(ed)?|cens|vital)\b|^(e|status)$")


def outcome_questions(name: str, task: Task, rows: pd.DataFrame, targets: np.ndarray) -> list[Question]:
    """Ask about features that give the outcome away. `name` is the target's, and `rows` are the features."""
    sample = generator(0, "outcome guard").permutation(len(targets))[:_SAMPLE_ROWS]
    features, sampled = rows.iloc[sample], targets[sample]
    numbers = features.select_dtypes("number")
    if isinstance(task, Regression):
        return _same_order(name, numbers, sampled) + _censored_target(name, features, sampled)
    leaks = _leaks(name, features, task.strata(targets)[sample])
    if isinstance(task, Survival):
        return leaks + _same_order(name, numbers, sampled[:, 0])
    return leaks + [
        Question(
            str(column),
            f"'{column}' looks like follow-up time, which is not known in advance and gives '{name}' away.",
            f"For survival, give dataset.target={column} dataset.event={name}. To leave it out",
            {"drop": [column]},
        )
        for column, cells in numbers.items()
        if sampled.max() == 1 and _is_follow_up(str(column), cells.to_numpy(float), sampled)
    ]


def _leaks(target: str, rows: pd.DataFrame, labels: np.ndarray) -> list[Question]:
    """Ask about columns that give the class away: sorted by one, neighbours nearly always share a class."""
    chance = 1 - ((np.bincount(labels) / len(labels)) ** 2).sum()
    questions = []
    for name in rows.columns:
        ranks = pd.factorize(rows[name], sort=True)[0]
        order = np.argsort(ranks, kind="stable")
        differ = np.diff(labels[order]) != 0
        tied = np.diff(ranks[order]) == 0
        # Where values repeat, only rows of one value are compared: the order of categories means nothing.
        compared = differ[tied] if tied.mean() > 0.9 or rows[name].dtype == "category" else differ
        expected = chance * len(compared)
        if expected >= 8 and compared.sum() <= _LEAK_RATIO * expected:
            seen = f"'{name}' gives the label away: by itself it tells '{target}' for nearly every row."
            questions.append(Question(name, seen, _UNKNOWN_IN_ADVANCE, {"drop": [name]}))
    return questions


def _is_follow_up(name: str, values: np.ndarray, events: np.ndarray) -> bool:
    """Tell whether a column looks like follow-up time.

    Its name may say so and its values follow `events`, or it has whole numbers that are much smaller in the
    rows with one of the two values of `events`.
    """
    values, events = values[~np.isnan(values)], events[~np.isnan(values)]
    if len(np.unique(values)) < _MIN_DISTINCT_TIMES or values.min() < 0:
        return False
    if _FOLLOW_UP.search(as_phrase(name)) and len(np.unique(events)) > 1:
        # Follow-up ends with the event. A time that has nothing to do with it is harmless.
        correlation = np.corrcoef(pd.Series(values).rank(), events)[0, 1]
        return bool(abs(correlation) * np.sqrt(len(values)) > 2.5)
    early, late = sorted(
        (values[events == 0], values[events == 1]), key=lambda times: times.sum() / (len(times) or 1)
    )
    if min(len(early), len(late)) < _MIN_ROWS or (values % 1).any():
        return False
    return bool(0 < np.median(early) < np.quantile(late, 0.1) / 2)


def _censored_target(name: str, rows: pd.DataFrame, values: np.ndarray) -> list[Question]:
    """Ask where a regression's target looks like follow-up time, and a column like its event."""
    events = [
        column for column in rows if _EVENT.search(as_phrase(str(column))) and rows[column].nunique() == 2
    ]
    return [
        Question(
            name,
            f"The target '{name}' looks like follow-up time, and '{event}' like its event. Where follow-up "
            "ended first, the true time is longer, and a regression ignores that.",
            "For survival",
            {"event": event},
        )
        for event in events
        if _FOLLOW_UP.search(as_phrase(name)) or _is_follow_up(name, values, pd.factorize(rows[event])[0])
    ][:1]


def _same_order(name: str, numbers: pd.DataFrame, values: np.ndarray) -> list[Question]:
    """Ask about columns whose rank correlation with the target is nearly perfect."""
    varied = numbers.loc[:, (numbers.count() >= _MIN_ROWS) & (numbers.nunique() > 1)]
    with np.errstate(invalid="ignore", divide="ignore"):
        ranks = varied.rank().corrwith(pd.Series(values, numbers.index).rank())
    return [
        Question(
            column,
            f"'{column}' gives '{name}' away: it puts the rows in nearly the same order.",
            _UNKNOWN_IN_ADVANCE,
            {"drop": [column]},
        )
        for column in ranks.index[ranks.abs() > _SAME_ORDER]
    ]
