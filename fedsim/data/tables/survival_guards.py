"""Questions about a survival table's layout: times that only some rows have, and rows that are intervals."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from fedsim.data.doubts import Question
from fedsim.data.tables import roles
from fedsim.data.tables.names import as_phrase
from fedsim.stats.censoring import CENSORED, EVENT

_FEWEST_ROWS = 10
_ENTRY_NAMES = {"start", "tstart", "start time", "time start", "entry", "entry time", "time entry", "begin"}


def gap_questions(frame: pd.DataFrame, time: str, event: str) -> Iterator[Question]:
    """Ask where the rows that would be left out, for lack of a time or an event, decide the risk."""
    no_time, no_event = roles.missing(frame[time]), roles.missing_labels(frame[event], False)
    levels = roles.levels_of(frame[event].mask(no_event))
    if (no_event & ~no_time).sum() >= _FEWEST_ROWS and len(levels.keys) == 1:
        seen = (
            f"'{event}' is '{levels.names[0]}' or empty, and the {no_event.sum():,} empty rows are left out."
        )
        yield Question(event, seen, "If an empty cell means no event", {"recode": {event: {"NA": 0}}})
    lost, kept = (
        np.bincount(levels.codes[rows & ~no_event], minlength=len(levels.keys))
        for rows in (no_time, ~no_time)
    )
    if lost.sum() < _FEWEST_ROWS or not kept.any():
        return
    gaps = lost / lost.sum() - kept / kept.sum()
    error = np.sqrt(1 / lost.sum() + 1 / kept.sum()) / 2  # At most.
    if gaps.max() > 3.5 * error and lost.sum() > 0.02 * kept.sum():
        others = [name for name in frame if name != time and _fills(frame[name], no_time)]
        yield Question(
            time,
            f"{no_time.sum():,} rows have no '{time}' and are left out, and {lost[gaps.argmax()]:,} of "
            f"them have '{levels.names[gaps.argmax()]}' in '{event}'. Without them the risk is wrong.",
            "A row with no event needs its time of follow-up in the same column"
            + (f". Fill it in from '{others[0]}', in the file" if others else ""),
        )


def _fills(cells: pd.Series, gaps: np.ndarray) -> bool:
    """Tell whether a column has values mostly where another has `gaps`, and nowhere else."""
    return bool(np.mean(roles.missing(cells) != gaps) > 0.9)


def zero_time_questions(name: str, targets: np.ndarray) -> Iterator[Question]:
    """Ask where 0 stands for the time of the rows with no event, so that they are never at risk."""
    at_zero, censored = targets[:, 0] == 0, targets[:, 1] == CENSORED
    if (count := (at_zero & censored).sum()) >= max(_FEWEST_ROWS, censored.sum() / 2):
        yield Question(
            name,
            f"'{name}' is 0 in {count:,} of the {censored.sum():,} rows with no event, so they are never at "
            "risk. Without them the risk is wrong.",
            "A row with no event needs its time of follow-up in the same column",
        )


def interval_questions(
    name: str, rows: pd.DataFrame, targets: np.ndarray, groups: np.ndarray | None
) -> Iterator[Question]:
    """Ask where each row is an interval of a patient's follow-up, as in R's (start, stop] form."""
    remedy = "Keep one row for each patient, with the last time and event, and what was known at the start"
    rule = "fedsim takes each row for a patient who is at risk from time 0."
    for column, cells in rows.select_dtypes("number").items():
        if _is_entry(str(column), cells.to_numpy(), targets):
            yield Question(
                str(column), f"'{column}' looks like the time at which a row starts. {rule}", remedy
            )
            return
    if groups is not None and _events_come_last(targets, groups):
        seen = f"A group has several values of '{name}', and an event only at its last, as intervals do."
        yield Question(name, f"{seen} {rule}", remedy)


def _is_entry(name: str, starts: np.ndarray, targets: np.ndarray) -> bool:
    """Tell whether numbers come before their rows' times, and are named so or are other rows' ends."""
    times, events = targets.T
    if not ((starts >= 0) & (starts <= times)).all() or (later := starts[starts > 0]).size < _FEWEST_ROWS:
        return False
    ends, begins = (pd.Series(values).value_counts() for values in (times[events == CENSORED], later))
    continued = np.minimum(begins, ends.reindex(begins.index, fill_value=0)).sum()
    follows = continued >= 0.95 * len(later) and (starts < times).all() and (starts == 0).any()
    return bool(follows or as_phrase(name) in _ENTRY_NAMES)


def _events_come_last(targets: np.ndarray, groups: np.ndarray) -> bool:
    times = pd.Series(targets[:, 0]).groupby(groups)
    several = (times.transform("nunique") > 1).to_numpy() & (targets[:, 1] == EVENT)
    return bool(
        several.sum() >= 2 * _FEWEST_ROWS and (targets[:, 0] == times.transform("max"))[several].all()
    )
