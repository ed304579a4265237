"""Warnings about columns that hold the outcome, or its follow-up time, in another form."""

import re

import numpy as np
import pandas as pd

from fedsim.runtime.seeds import generator
from fedsim.tasks.regression import Regression
from fedsim.tasks.survival import Survival
from fedsim.tasks.task import Task

_SAMPLE_ROWS = 50_000
_MIN_ROWS, _MIN_DISTINCT_TIMES = 20, 8
_LEAK_RATIO = 0.1
_SAME_ORDER = 0.98
_UNIT = "(time|days?|weeks?|months?|years?|yrs|duration)"
_FOLLOW_UP = re.compile(
    rf"\b(follow ?up|fu ?{_UNIT}|(surv(ival)?|os|pfs|dfs|rfs|event|censor(ing)?) ?{_UNIT}|last contact)\b"
    rf"|\b{_UNIT} (to|until)\b|^(t|tte|time|days|weeks|months|duration)$"
)
_EVENT = re.compile(r"\b(event|died|dead|death|deceased|censor(ed)?|cens|vital)\b|^(e|status)$")


def outcome_warnings(name: str, task: Task, rows: pd.DataFrame, targets: np.ndarray) -> list[str]:
    """Warn of features that give the outcome away. `name` is the target's, and `rows` are the features."""
    sample = generator(0, "outcome guard").permutation(len(targets))[:_SAMPLE_ROWS]
    numbers, sampled = rows.select_dtypes("number").iloc[sample], targets[sample]
    if isinstance(task, Regression):
        return _same_order_warnings(name, numbers, sampled) + _censored_target_warnings(
            name, rows.iloc[sample], sampled
        )
    leaks = _leak_warnings(rows, task.strata(targets))
    if isinstance(task, Survival):
        return leaks + _same_order_warnings(name, numbers, sampled[:, 0])
    return leaks + [
        f"Column '{column}' looks like follow-up time, which is not known in advance and gives '{name}' "
        f"away. For survival, give dataset.target={column} dataset.event={name}; or else leave it out with "
        "dataset.drop."
        for column, cells in numbers.items()
        if sampled.max() == 1 and _is_follow_up(str(column), cells.to_numpy(float), sampled)
    ]


def _leak_warnings(rows: pd.DataFrame, labels: np.ndarray) -> list[str]:
    """Warn of columns that give the class away: sorted by one, neighbours nearly always share their class."""
    sample = generator(0, "leak guard").permutation(len(labels))[:_SAMPLE_ROWS]
    labels = labels[sample]
    chance = 1 - ((np.bincount(labels) / len(labels)) ** 2).sum()
    warnings = []
    for name in rows.columns:
        ranks = pd.factorize(rows[name].iloc[sample], sort=True)[0]
        order = np.argsort(ranks, kind="stable")
        differ = np.diff(labels[order]) != 0
        tied = np.diff(ranks[order]) == 0
        # Where values repeat, only rows of one value are compared: the order of categories means nothing.
        compared = differ[tied] if tied.mean() > 0.9 or rows[name].dtype == "category" else differ
        expected = chance * len(compared)
        if expected >= 8 and compared.sum() <= _LEAK_RATIO * expected:
            warnings.append(
                f"Column '{name}' gives the label away: by itself it tells the class of nearly every row. If "
                "it is not known before the outcome, leave it out with dataset.drop."
            )
    return warnings


def _words(name: str) -> str:
    return " ".join(re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))


def _is_follow_up(name: str, values: np.ndarray, events: np.ndarray) -> bool:
    """Tell whether a column looks like follow-up time.

    Its name may say so, or it has whole numbers that are much smaller in the rows with one of the two values
    of `events`.
    """
    values, events = values[~np.isnan(values)], events[~np.isnan(values)]
    if len(np.unique(values)) < _MIN_DISTINCT_TIMES or values.min() < 0:
        return False
    if _FOLLOW_UP.search(_words(name)):
        return True
    early, late = sorted(
        (values[events == 0], values[events == 1]), key=lambda times: times.sum() / (len(times) or 1)
    )
    if min(len(early), len(late)) < _MIN_ROWS or (values % 1).any():
        return False
    return bool(0 < np.median(early) < np.quantile(late, 0.1) / 2)


def _censored_target_warnings(name: str, rows: pd.DataFrame, values: np.ndarray) -> list[str]:
    """Warn where a regression's target looks like follow-up time, and a column like its event."""
    events = [column for column in rows if _EVENT.search(_words(str(column))) and rows[column].nunique() == 2]
    return [
        f"The target '{name}' looks like follow-up time, and '{event}' like its event. Where follow-up ended "
        f"first, the true time is longer, and a regression ignores that. For survival, give "
        f"dataset.event={event}."
        for event in events
        if _is_follow_up(name, values, pd.factorize(rows[event])[0])
    ][:1]


def _same_order_warnings(name: str, numbers: pd.DataFrame, values: np.ndarray) -> list[str]:
    """Warn of columns whose rank correlation with the target is nearly perfect."""
    varied = numbers.loc[:, (numbers.count() >= _MIN_ROWS) & (numbers.nunique() > 1)]
    with np.errstate(invalid="ignore", divide="ignore"):
        ranks = varied.rank().corrwith(pd.Series(values, numbers.index).rank())
    return [
        f"Column '{column}' gives the target away: it puts the rows in nearly the same order as '{name}'. If "
        "it is not known before the outcome, leave it out with dataset.drop."
        for column in ranks.index[ranks.abs() > _SAME_ORDER]
    ]
