"""What a user declares about columns, which privacy may then use for free."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from fedsim.data.encoding.table_encoder import OneHot, Part, Scaled
from fedsim.data.tables.cells import Column, as_text, key_of
from fedsim.errors import SettingsError

_FORM = "[low, high] for a number or a date, or the list of a column's categories"
_STRAY_SHARE = 0.05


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


def bounds_warnings(parts: Mapping[str, Part], rows: pd.DataFrame) -> list[str]:
    """Warn of columns with many values outside their declared bounds.

    Bounds in another unit or spelling than the column's would blank it out under privacy.
    """
    warnings = []
    for name, part in parts.items():
        known = rows[name].dropna()
        if isinstance(part, OneHot):
            outside = ~known.isin(part.levels).to_numpy()
            fate = "set no input"
        else:
            assert isinstance(part, Scaled)
            outside = np.abs(part.column.numbers(known) - part.centre) > part.limit * part.scale * (1 + 1e-9)
            fate = "are cut off"
        if outside.sum() > _STRAY_SHARE * len(known):
            warnings.append(
                f"In column '{name}', {outside.mean():.0%} of the values lie outside dataset.bounds, such as "
                f"'{as_text(known[outside].iloc[0])}'. Under privacy they {fate}. Check the bounds."
            )
    return warnings
