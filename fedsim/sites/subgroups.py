"""The subgroups of a study at sites. The study file fixes them, so that every site has the same."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from fedsim.data.subgroups import MISSING, MOST_VALUES, OTHER, band_names, round_cuts
from fedsim.data.tables.cells import Column, as_list, as_text, key_of
from fedsim.errors import SettingsError
from fedsim.sites.study_file import StudyFile


def agreed_subgroups(study_file: StudyFile, rows: pd.DataFrame) -> dict[str, pd.Categorical]:
    """Give each row's subgroup in each of the study's `dataset.subgroups`. None depends on another row."""
    names = as_list(study_file.table.get("subgroups"))
    if unknown := [name for name in names if name not in study_file.columns]:
        raise SettingsError(
            f"dataset.subgroups has '{unknown[0]}', which is none of the study's features. At real sites "
            "only those can give subgroups."
        )
    return {name: _subgroups(study_file, name, rows[name]) for name in names}


def _subgroups(study_file: StudyFile, name: str, cells: pd.Series) -> pd.Categorical:
    column, bounds = Column(name, study_file.columns[name]), (study_file.table.get("bounds") or {}).get(name)
    values = study_file.values.get(name)
    if column.kind == "category" and (levels := bounds or values) and len(levels) <= MOST_VALUES:
        names = list({key_of(text): text for text in map(as_text, levels)}.values())
        places, keys = column.categories(cells)
        codes = _places(keys[places], [*map(key_of, names)], keys[places] == "")
    elif column.kind == "yes/no" or (column.kind == "number" and values):
        listed = {"no": 0.0, "yes": 1.0}
        if column.kind == "number":
            listed = {value: float(value) for value in sorted(values or (), key=float)}
        numbers, names = column.numbers(cells, quiet=True), list(listed)
        codes = _places(numbers, list(listed.values()), np.isnan(numbers))
    elif column.kind == "number" and bounds:
        low, high = map(float, bounds)
        cuts = round_cuts(np.linspace(low, high, 5)[1:-1], (high - low) / 2)
        numbers, names = column.numbers(cells, quiet=True), band_names([f"{cut:.12g}" for cut in cuts])
        codes = np.where(np.isnan(numbers), len(names) + 1, np.searchsorted(cuts, numbers, side="right"))
    else:
        raise SettingsError(
            f"dataset.subgroups has '{name}', and all sites must divide it alike. Give dataset.bounds for "
            f"it: up to {MOST_VALUES} categories, or a number's range. A date cannot serve at real sites."
        )
    return pd.Categorical.from_codes(codes, pd.Index([*names, OTHER, MISSING], dtype=object))


def _places(values: np.ndarray, listed: Sequence[str | float], missing: np.ndarray) -> np.ndarray:
    """Give each value's place in the list. After those come any other value, and then the gaps."""
    places = pd.Index(listed, dtype=object).get_indexer(pd.Index(values, dtype=object))
    return np.where(places >= 0, places, len(listed) + missing)
