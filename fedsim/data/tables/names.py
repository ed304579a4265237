"""The names of a table's columns, and those that its file gives to their codes."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from fedsim.data.tables.cells import Values, as_list, as_text, canonical, key_of, tidy
from fedsim.errors import DataError, suggestion

REPEATED = re.compile(r"(.*) \(column \d+\)")
"""The name of a column whose own an earlier one has."""
_UNNAMED = re.compile(r"(unnamed: ?\d+)?")


def find_columns(frame: pd.DataFrame, key: str, wanted: Any) -> list[str]:
    """The columns that a key names, whatever its letter case and spaces."""
    names, found = list(frame.columns), []
    for name in (tidy(as_text(each)) for each in as_list(wanted)):
        matches = [name] if name in names else [each for each in names if canonical(each) == canonical(name)]
        if len(matches) != 1:
            several = list_hint(key, name) if key in ("drop", "categories", "subgroups") else ""
            raise DataError(
                f"The table has no column '{name}' (dataset.{key}). {suggestion(name, names)}{several}"
            )
        found += matches
    return found


def list_hint(key: str, typed: str) -> str:
    """For a list that was written without its brackets."""
    return f' For several, write "dataset.{key}=[{typed}]".' if "," in typed else ""


def with_names(frame: pd.DataFrame) -> tuple[pd.DataFrame, list[int], list[str]]:
    """The columns that have names, the numbers of those that have values but no name, and warnings."""
    places: dict[str, int] = {}
    unnamed, warnings = [], []
    for place, name in enumerate(tidy(as_text(each)) for each in frame.columns):
        if _UNNAMED.fullmatch(canonical(name)):
            if Values(frame.iloc[:, place]).present.any():
                unnamed.append(place + 1)
        elif name in places:
            places[f"{name} (column {place + 1})"] = place
            warnings.append(
                f"Two columns are named '{name}'. The second is read as '{name} (column {place + 1})'."
            )
        else:
            places[name] = place
    if beyond_first := [str(number) for number in unnamed if number > 1]:
        warnings.append(
            f"Columns with values but no name are left out: number {', '.join(beyond_first[:10])}."
        )
    return frame.iloc[:, list(places.values())].set_axis(list(places), axis=1), unnamed, warnings


def whole_labels(frame: pd.DataFrame, labels: Mapping[str, Mapping[Any, str]]) -> dict[str, dict[str, str]]:
    """By column and key, where every value has a label. A scale that names only its ends stays a number."""
    found = {}
    for name in filter(frame.columns.__contains__, labels):
        own = {key_of(as_text(code)): tidy(label) for code, label in labels[name].items() if tidy(label)}
        if set(Values(frame[name]).keys) - {""} <= own.keys():
            found[name] = own
    return found


def labelled(frame: pd.DataFrame, labels: Mapping[str, Mapping[str, str]]) -> pd.DataFrame:
    frame = frame.copy(deep=False)
    for name in filter(frame.columns.__contains__, labels):
        values = Values(frame[name])
        texts = np.array(list(map(labels[name].get, values.keys, values.spellings)), object)
        frame[name] = pd.array(texts[values.codes], "string[pyarrow]")
    return frame
