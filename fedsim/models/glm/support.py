"""The `support` of a GLM's coefficients: how many rows, or groups, each one rests on."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from fedsim.data.dataset import Encoder
from fedsim.data.encoding.table_encoder import OneHot, Scaled, TableEncoder
from fedsim.models.glm.terms import OTHER, Term
from fedsim.stats.support import count_units, units_off_the_mode
from fedsim.types import Rows


def with_support(table: pd.DataFrame, encoder: Encoder, terms: Sequence[Term], rows: Rows) -> pd.DataFrame:
    """Add `support` to the coefficients that were fitted to these rows, whose ids are their groups'.

    A category's is the smaller of its own count and its reference's, and a number's the count of those that
    differ from its commonest value. An intercept stands for all references, and has the least of those.
    """
    inputs = _Inputs(encoder, rows)
    by_name: dict[str, int] = {}
    of_intercept = count_units(rows.ids)
    for term in terms:
        with_term, reference = inputs.counts(term)
        by_name[term.name] = min(with_term, reference, by_name.get(term.name, with_term))
        of_intercept = min(of_intercept, reference)
    support = table["term"].map(by_name).fillna(of_intercept)
    return table.assign(support=support.astype("int64"))


class _Inputs:
    """A fit's design matrix, column by column."""

    def __init__(self, encoder: Encoder, rows: Rows) -> None:
        self._parts = encoder.parts if isinstance(encoder, TableEncoder) else ()
        self._starts = np.cumsum([0, *(part.width for part in self._parts)])
        self._x: Any = sparse.csc_array(rows.x) if sparse.issparse(rows.x) else rows.x
        self._units = rows.ids

    def counts(self, term: Term) -> tuple[int, int]:
        """Count the units that have the term, and those that it is set against."""
        part = self._parts[term.feature] if self._parts else None
        if isinstance(part, OneHot):
            start = self._starts[term.feature]
            reference = self._column(start + part.levels.index(term.reference)) != 0
            if term.level == OTHER:
                has_level = np.asarray(self._x[:, start : start + part.width].sum(axis=1)).ravel() == 0
            else:
                has_level = self._column(term.input_index) != 0
            return count_units(self._units[has_level]), count_units(self._units[reference])
        values = self._column(term.input_index)
        if term.level is not None:  # The marker of missing values.
            return count_units(self._units[values != 0]), count_units(self._units[values == 0])
        if isinstance(part, Scaled) and part.flag:
            values = np.where(self._column(term.input_index + 1) != 0, np.nan, values)
        off_the_mode = units_off_the_mode(values, self._units)
        return off_the_mode, off_the_mode

    def _column(self, place: int) -> np.ndarray:
        """Give one input's values as a dense array."""
        column = self._x[:, [place]]
        return np.ravel(column.toarray() if sparse.issparse(column) else column)
