"""A coded column's common values: those that a site declares, and its file held against the study's."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pandas as pd

from fedsim.data.dataset import Dataset
from fedsim.data.doubts import Question
from fedsim.data.tables.site_codes import (
    MOST_NUMBER_CODES,
    as_codes,
    could_be_recoded,
    outcome_codes,
    recode_question,
)
from fedsim.sites.small_groups import group_size

_MOST_VALUES = 12
_COMMON, _COVERED = 0.02, 0.8
_STRANGE_ROWS, _STRANGE_SHARE, _LARGE_SHARE = 5, 0.05, 0.28


def coded_columns(dataset: Dataset, events: pd.Series | None) -> dict[str, pd.Categorical]:
    """Give the features that may hold codes, and the usable rows' `events`, as their values' keys."""
    coded = {name: codes for name in dataset.features if (codes := as_codes(dataset.rows[name])) is not None}
    return coded if events is None else coded | {str(events.name): outcome_codes(events)}


def common_values(codes: pd.Categorical, is_number: bool, units: np.ndarray, least: int) -> list[str]:
    """List the values that `least` rows or groups have, and one in fifty. Empty unless a few cover most."""
    needed = max(least, _COMMON * group_size(units))
    persons = pd.Series(units).groupby(codes, observed=True).nunique()
    common = persons[persons >= needed]
    is_coded = len(common) <= (MOST_NUMBER_CODES if is_number else _MOST_VALUES)
    return list(map(str, common.index)) if is_coded and common.sum() >= _COVERED * persons.sum() else []


def value_questions(
    coded: Mapping[str, pd.Categorical], declared: Mapping[str, Sequence[str]], kinds: Mapping[str, str]
) -> Iterator[Question]:
    """Ask about columns that lack one of the study's `declared` values, and often have another."""
    for name in filter(coded.__contains__, declared):
        counts = coded[name].value_counts()
        counts, are_numbers = counts[counts > 0], kinds.get(name) in ("number", "yes/no")
        strange = counts[~counts.index.isin(declared[name])]
        often = (strange >= max(_STRANGE_ROWS, _STRANGE_SHARE * counts.sum())).any()
        values = list(counts.index)
        if not (often and could_be_recoded(values, declared[name], are_numbers)):
            continue
        if _look_rewritten(values, declared[name], are_numbers, strange.sum() / counts.sum()):
            yield recode_question(name, {"": values}, declared[name], "in the study")


def _look_rewritten(values: Sequence[str], declared: Sequence[str], are_numbers: bool, share: float) -> bool:
    """Tell whether values look like the declared ones in other codes, and not like a scale's other end.

    So large a `share` of the rows has one that is not declared. The other sites' shares, which would
    tell more, stay with them.
    """
    strange, lacking = {*values} - {*declared}, {*declared} - {*values}
    if len(values) - len(strange) < 2:
        return True
    if are_numbers:  # One site counts from 0, and the other from 1.
        return "0" in strange | lacking or (len(values) <= 3 and share >= _LARGE_SHARE)
    return share >= _LARGE_SHARE or any(ours[0] == theirs[0] for ours in strange for theirs in lacking)
