"""Finding the groups of rows that are too small for a sum over them to leave a site."""

import numpy as np
import pandas as pd

from fedsim.data.tables.cells import TRUTH, Column, Values, holds_numbers

_GAP, _Y_OR_N, _T_OR_F, _YES_OR_NO, _WHOLE, _FRACTION, _WORD = range(7)


def group_size(units: np.ndarray) -> int:
    """Count the distinct `units`, which are each row's group or id: ten stays of a patient count once."""
    return len(np.unique(units))


def is_small(units: np.ndarray, least: int) -> bool:
    return 0 < group_size(units) < least


def commonest(values: np.ndarray) -> float:
    distinct, counts = np.unique(values, return_counts=True)
    return distinct[counts.argmax()]


def small_inputs(x: np.ndarray, units: np.ndarray, least: int) -> np.ndarray:
    """Mark the inputs in which only a few rows differ from the rest.

    A sum weighted by such an input shows those rows.
    """
    return np.array([is_small(units[column != commonest(column)], least) for column in x.T], bool)


def nearly_constant(x: np.ndarray, units: np.ndarray, least: int) -> np.ndarray:
    """Mark the inputs in which a few rows differ from the rest, or none do.

    To hide only the first kind would reveal that such rows exist.
    """
    return np.array([group_size(units[column != commonest(column)]) < least for column in x.T], bool)


def without_small_inputs(x: np.ndarray, units: np.ndarray, least: int) -> np.ndarray:
    """Return a copy in which each of the `small_inputs` has its commonest value throughout."""
    x = x.copy()
    for place in np.flatnonzero(small_inputs(x, units, least)):
        x[:, place] = commonest(x[:, place])
    return x


def without_rare_cells(cells: pd.Series, units: np.ndarray, least: int) -> pd.Series:
    """Put a column's commonest value in place of the cells that would give a few rows away through its kind.

    Those are the cells of a rare form, such as the one gap or the one 2 among 0s and 1s; and the few that
    differ from an otherwise constant column.
    """
    values = Values(cells)
    forms = _forms(values, holds_numbers(cells))[values.codes]
    keys = pd.factorize(values.typed if holds_numbers(cells) else values.keys, use_na_sentinel=False)[0]
    keys = keys[values.codes]
    rare = np.isin(forms, [form for form in np.unique(forms) if group_size(units[forms == form]) < least])
    if rare.all():
        return cells.mask(rare)
    stand_in = usual = np.flatnonzero(~rare & (keys == commonest(keys[~rare])))[0]
    if (known := ~rare & (forms != _GAP)).any():
        usual = np.flatnonzero(known & (keys == commonest(keys[known])))[0]
    others = known & (keys != keys[usual])
    sources = np.where(rare, stand_in, np.arange(len(cells)))
    if group_size(units[others]) < least:
        sources[others] = usual
    return cells.iloc[sources].set_axis(cells.index)


def _forms(values: Values, typed: bool) -> np.ndarray:
    """Classify each distinct value by the forms that decide a column's kind, such as gap or whole number."""
    if typed:
        numbers, texts, gaps = values.typed, pd.Series("", range(len(values.counts))), np.isnan(values.typed)
    else:
        numbers, texts, gaps = Column("", "number").parse(values), values.texts, ~values.present
    tests = {
        _GAP: gaps,
        _Y_OR_N: texts.isin(["y", "n"]).to_numpy(bool),
        _T_OR_F: texts.isin(["t", "f"]).to_numpy(bool),
        _YES_OR_NO: texts.isin(TRUTH).to_numpy(bool) | np.isin(numbers, (0, 1)),
        _WHOLE: numbers % 1 == 0,
        _FRACTION: ~np.isnan(numbers),
    }
    return np.select(list(tests.values()), list(tests), _WORD)
