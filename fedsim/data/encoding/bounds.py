"""What a user declares about columns, which privacy may then use for free."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from fedsim.data.doubts import Question
from fedsim.data.encoding.table_encoder import OneHot, Part, Scaled
from fedsim.data.tables.cells import Column, as_text, key_of
from fedsim.errors import SettingsError

_FORM = "[low, high] for a number or a date, or the list of a column's categories"
_STRAY_SHARE = 0.05
_LEAST_USED = 0.1
_COMMON_PATIENTS, _COMMON_SHARE = 10, 0.02


def check_bounds(bounds: Any) -> None:
    """Refuse a `dataset.bounds` that does not give a list for each column."""
    if bounds is not None and not (
        isinstance(bounds, Mapping)
        and all(
            isinstance(declared, Sequence) and not isinstance(declared, str) and declared
            for declared in bounds.values()
        )
    ):
        raise SettingsError(f"dataset.bounds must give, by column, {_FORM}; not {bounds!r}.")


def declared_part(column: Column, declared: Sequence[Any]) -> Part:
    """Make a column's part of the encoder from its declared bounds or categories.

    A range maps to -2 to 2, and values beyond it are cut off.
    """
    if column.kind == "category":
        return OneHot(column, tuple(sorted({"", *(key_of(as_text(level)) for level in declared)})))
    ends = Column(column.name, column.kind).numbers(pd.Series(list(declared), dtype=object))
    ends = np.sort(ends) if column.kind == "yes/no" else ends
    if len(ends) != 2 or not 0 < ends[1] - ends[0] < math.inf:
        raise SettingsError(
            f"Column '{column.name}' is read as {column.kind}, so dataset.bounds must give [low, high] for "
            f"it, not {list(declared)!r}. If it holds categories, name it in dataset.categories."
        )
    return Scaled(column, float(ends.mean()), float(ends[1] - ends[0]) / 4, limit=2.0, flag=True)


def common_levels(cells: pd.Series, groups: np.ndarray | None) -> list[str]:
    """List the categories that a private simulation may name though they are not declared.

    They stand for those that real sites' owners declare, so they count patients, and not a patient's rows.
    """
    patients = pd.Series(np.arange(len(cells)) if groups is None else groups)
    counts = patients.groupby(cells.to_numpy(object)).nunique()
    return list(counts.index[counts >= max(_COMMON_PATIENTS, _COMMON_SHARE * counts.sum())])


def bounds_questions(parts: Mapping[str, Part], rows: pd.DataFrame) -> Iterator[Question]:
    """Ask about columns that do not fit their bounds, as with another unit or spelling."""
    for name, part in parts.items():
        known = rows[name].dropna()
        if isinstance(part, Scaled):
            reach = part.limit * part.scale * (1 + 1e-9)
            ends = part.centre - reach, part.centre + reach
            yield from range_questions(name, part.column.numbers(known), ends)
        elif isinstance(part, OneHot):
            outside = ~known.isin(part.levels)
            if outside.sum() > _STRAY_SHARE * len(known):
                seen = (
                    f"In '{name}', {outside.mean():.0%} of the values are not listed in dataset.bounds, such "
                    f"as '{as_text(known[outside].iloc[0])}'. Under privacy they set no input."
                )
                yield Question(name, seen, "Fix the list, or the spelling with dataset.recode", private=True)


def range_questions(name: str, numbers: np.ndarray, ends: tuple[float, float]) -> Iterator[Question]:
    """Ask if many of a column's known `numbers` lie outside its bounds, or all in a corner of them."""
    outside = (numbers < ends[0]) | (numbers > ends[1])
    remedy = "Fix the bounds, or the unit with dataset.convert"
    if outside.sum() > _STRAY_SHARE * len(numbers):
        seen = f"In '{name}', {outside.mean():.0%} of the values lie outside dataset.bounds."
        yield Question(name, f"{seen} Under privacy they are cut off.", remedy, private=True)
    elif len(pd.unique(numbers[:1000])) > 10 and numbers.max() - ends[0] < _LEAST_USED * (ends[1] - ends[0]):
        seen = f"All values of '{name}' lie in the lowest tenth of dataset.bounds."
        yield Question(name, f"{seen} Under privacy noise then drowns them.", remedy, private=True)
