"""Column names, and the value labels that a file gives to a column's codes."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from fedsim.data.doubts import Doubt, Note, Question
from fedsim.data.tables.cells import Values, as_list, as_text, canonical, key_of, tidy
from fedsim.data.tables.raw_table import ROWS
from fedsim.errors import DataError, suggestion

REPEATED = re.compile(r"(.*) \(column \d+\)")
"""Matches the name that a column gets when an earlier column has the same one."""
_LISTS = ("drop", "categories", "subgroups", "features", "confirm")
_UNNAMED = re.compile(r"(unnamed: ?\d+)?")


def find_columns(frame: pd.DataFrame, key: str, wanted: Any) -> list[str]:
    """Look up the columns that `dataset.<key>` names, ignoring letter case and spaces."""
    names, columns = list(frame.columns), []
    for name in (tidy(as_text(entry)) for entry in as_list(wanted)):
        matches = (
            [name] if name in names else [other for other in names if canonical(other) == canonical(name)]
        )
        if len(matches) != 1:
            hint = list_hint(key, name) if key in _LISTS else ""
            raise DataError(
                f"The table has no column '{name}' (dataset.{key}). {suggestion(name, names)}{hint}"
            )
        columns += matches
    return columns


def words_of(name: str) -> list[str]:
    """Split a column's name into lower-case words, at camelCase too, and without its digits."""
    return re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def as_phrase(name: str) -> str:
    """Write a column's name as its lower-case words, with spaces between them."""
    return " ".join(words_of(name))


def list_hint(key: str, typed: str) -> str:
    """Suggest brackets, if a value looks like a list that was written without them."""
    return f' For several, write "dataset.{key}=[{typed}]".' if "," in typed else ""


def with_names(frame: pd.DataFrame) -> tuple[pd.DataFrame, list[int], list[Doubt]]:
    """Drop the unnamed columns, and tell repeated names apart.

    Returns the frame, the numbers of the unnamed columns that had values, and doubts.
    """
    places: dict[str, int] = {}
    unnamed, doubts = [], list[Doubt]()
    for place, name in enumerate(tidy(as_text(cell)) for cell in frame.columns):
        if _UNNAMED.fullmatch(canonical(name)):
            if Values(frame.iloc[:, place]).present.any():
                unnamed.append(place + 1)
        elif name in places:
            places[second := f"{name} (column {place + 1})"] = place
            doubts.append(Note(second, f"Two columns are named '{name}', and this is the later one."))
        else:
            places[name] = place
    if beyond_first := [str(number) for number in unnamed if number > 1]:
        seen = f"Columns with values but no name are left out: number {', '.join(beyond_first[:10])}."
        doubts.append(Question(ROWS, seen, "If the model should have them, give them names in the file"))
    return frame.iloc[:, list(places.values())].set_axis(list(places), axis=1), unnamed, doubts


def whole_labels(frame: pd.DataFrame, labels: Mapping[str, Mapping[Any, str]]) -> dict[str, dict[str, str]]:
    """Select the value labels of the columns in which every value has one.

    A scale that labels only its ends stays a number.
    """
    complete = {}
    for name in filter(frame.columns.__contains__, labels):
        by_key = {key_of(as_text(code)): tidy(label) for code, label in labels[name].items() if tidy(label)}
        if set(Values(frame[name]).keys) - {""} <= by_key.keys():
            complete[name] = by_key
    return complete


def labelled(frame: pd.DataFrame, labels: Mapping[str, Mapping[str, str]]) -> pd.DataFrame:
    """Replace codes with their value labels."""
    frame = frame.copy(deep=False)
    for name in filter(frame.columns.__contains__, labels):
        values = Values(frame[name])
        texts = np.array(list(map(labels[name].get, values.keys, values.spellings)), object)
        frame[name] = pd.array(texts[values.codes], "string[pyarrow]")
    return frame
