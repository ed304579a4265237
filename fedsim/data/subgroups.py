"""The subgroups by which scores are also given: a column's values, or bands of a number."""

from itertools import pairwise

import numpy as np
import pandas as pd

from fedsim.data.tables import roles
from fedsim.data.tables.cells import days
from fedsim.data.tables.readings import Reading

MISSING, OTHER = "(missing)", "(other)"
MOST_VALUES = 12


def subgroups_of(cells: pd.Series, reading: Reading) -> pd.Categorical:
    """Each row's subgroup."""
    kind = reading.column and reading.column.kind
    if kind in ("number", "date") and (parsed := pd.Series(reading.cells)).nunique() > MOST_VALUES:
        codes, names = _bands(parsed, kind == "date")
    else:
        codes, names = _values(cells)
    return pd.Categorical.from_codes(
        np.where(codes < 0, len(names), codes), pd.Index([*names, MISSING], dtype=object)
    ).remove_unused_categories()


def _values(cells: pd.Series) -> tuple[np.ndarray, list[str]]:
    """Make a subgroup of each common value, and one of all others. Give the rows' codes, and the names."""
    levels = roles.levels_of(cells)
    counts = np.bincount(levels.codes[levels.codes >= 0], minlength=len(levels.names))
    if len(counts) <= MOST_VALUES:
        return levels.codes, list(levels.names)
    kept = np.sort(np.argsort(-counts, kind="stable")[: MOST_VALUES - 1])
    places = np.append(np.full(len(counts), len(kept)), -1)
    places[kept] = np.arange(len(kept))
    return places[levels.codes], [*(levels.names[place] for place in kept), OTHER]


def _bands(parsed: pd.Series, dates: bool) -> tuple[np.ndarray, list[str]]:
    """Cut numbers or dates into quartiles, at round values. Give the rows' codes, and the names."""
    quartiles = parsed.dropna().quantile([0.25, 0.5, 0.75])
    if dates:
        cuts = quartiles.dt.floor("D").drop_duplicates()
        x, edges, shown = days(parsed), days(cuts), list(cuts.dt.strftime("%Y-%m-%d"))
    else:
        x = parsed.to_numpy(np.float64)
        spread = np.ptp(quartiles.to_numpy()) or np.nanstd(x)
        edges = round_cuts(quartiles.to_numpy(), spread)
        shown = [f"{edge:.12g}" for edge in edges]
    codes = np.where(np.isnan(x), -1, np.searchsorted(edges, x, side="right"))
    return codes, band_names(shown)


def round_cuts(cuts: np.ndarray, spread: float) -> np.ndarray:
    """Round the cuts between bands to two digits of their `spread`."""
    return np.unique(cuts.round(1 - int(np.floor(np.log10(spread)))))


def band_names(cuts: list[str]) -> list[str]:
    between = [f"{low} to under {high}" for low, high in pairwise(cuts)]
    return [f"under {cuts[0]}", *between, f"{cuts[-1]} or more"]
