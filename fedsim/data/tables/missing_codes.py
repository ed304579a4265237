"""Codes that stand for "missing", such as 999: those that the user names, and likely others."""

import re
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any

import numpy as np
import pandas as pd

from fedsim.data.doubts import Note
from fedsim.data.tables.cells import DATE_ORIGIN, Values, as_list, as_text, holds_numbers, key_of
from fedsim.data.tables.far_values import counted_sd
from fedsim.data.tables.names import find_columns
from fedsim.data.tables.notation import to_numbers
from fedsim.data.tables.raw_table import ROWS
from fedsim.errors import SettingsError

_CODE = re.compile(r"-[1-9]|-?(?:9*[7-9]|9+[5-9]|([1678])\1+|9+\.9+)")
_MAX_CODES, _SHORT_SCALE = 4, 10
_GAP, _ZERO_GAP = 3, 10
"""How many times further a code lies from the other values than they lie from each other."""
_ZERO_SDS, _MEASURED_VALUES = 3, 21
_EPOCHS = ("1582-10-14", "1753-01-01", "1800-01-01", "1899-12-30", "1899-12-31", "1900-01-01", "1904-01-01")
_DATE_CODES = np.array([*_EPOCHS, "1960-01-01", "1970-01-01", "2099-12-31", "2100-01-01"], "datetime64[D]")
"""What programs and people write for no date."""
_YEAR = 365


def check_missing(missing: Any) -> None:
    """Check that dataset.missing is a list of codes, or such lists by column."""
    for codes in missing.values() if isinstance(missing, Mapping) else [missing]:
        if isinstance(codes, Mapping) or any(map(pd.api.types.is_list_like, as_list(codes))):
            raise SettingsError(
                "dataset.missing must be a list of codes, as in [999,-9], or such lists by column, as in "
                f"{{age:[999]}}; not {missing!r}."
            )


def code_keys(codes: Any) -> list[str]:
    """Convert codes to category keys, and drop those that count as missing anyway."""
    return [key for code in as_list(codes) if (key := key_of(as_text(code)))]


def codes_by_column(missing: Any, frame: pd.DataFrame, group: str | None) -> dict[str, list[str]]:
    """Expand dataset.missing into the codes of each column.

    A list for all columns spares the group column, in which 999 is one more patient.
    """
    if isinstance(missing, Mapping):
        return {
            find_columns(frame, "missing", [name])[0]: code_keys(codes) for name, codes in missing.items()
        }
    keys = code_keys(missing)
    return {name: keys for name in frame.columns if keys and name != group}


def codes_of_labels(
    missing: Mapping[str, Sequence[str]], labels: Mapping[str, Mapping[Any, str]]
) -> dict[str, dict[str, str]]:
    """Find the value labels that dataset.missing names in the place of a code, by column and code."""
    found = {}
    for name in filter(labels.__contains__, missing):
        by_code = {key_of(as_text(code)): key_of(label) for code, label in labels[name].items()}
        found[name] = {
            code: label for code, label in by_code.items() if label in missing[name] and label not in by_code
        }
    return found


def unused_code_notes(
    missing: Any, codes: Mapping[str, Sequence[str]], used: set[tuple[str, str]]
) -> list[Note]:
    """Tell of codes in dataset.missing that no cell has."""
    if isinstance(missing, Mapping):
        unused = [(name, key) for name in codes for key in codes[name] if (name, key) not in used]
    else:
        unused = [(ROWS, key) for key in sorted(set(code_keys(missing)) - {key for _, key in used})]
    return [Note(name, f"No cell has the code {key} of dataset.missing.") for name, key in unused[:10]]


def without_codes(
    frame: pd.DataFrame, codes: Mapping[str, Sequence[str]]
) -> tuple[pd.DataFrame, set[tuple[str, str]]]:
    """Empty the cells that hold a missing code. Also return the pairs of column and code that occurred."""
    frame, used = frame.copy(deep=False), set()
    for name, keys in codes.items():
        if name not in frame or not keys:
            continue
        numbers = to_numbers(pd.Series(keys, dtype="string[pyarrow]"), ".")
        if holds_numbers(cells := frame[name]):
            parsed = cells.to_numpy(np.float64, na_value=np.nan)
            # A float32 column holds the float32 that is nearest to 99.9.
            matches = [np.isclose(parsed, code, rtol=1e-7 if code % 1 else 0, atol=0) for code in numbers]
        else:
            values = Values(cells)
            parsed = to_numbers(values.texts, ".")
            matches = [
                ((values.keys == key) | (parsed == number))[values.codes]
                for key, number in zip(keys, numbers, strict=True)
            ]
        used |= {(name, key) for key, rows in zip(keys, matches, strict=True) if rows.any()}
        if (coded := np.any(matches, axis=0)).any():
            frame[name] = cells.mask(coded)
    return frame, used


def likely_codes(values: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Mark the distinct, sorted `values` that look like 999 or -9, and lie apart at a column's end."""
    max_codes, coded = min(_MAX_CODES, max(len(values) - 2, 0)), np.zeros(len(values), bool)

    def count_codes(ordered: np.ndarray) -> int:
        return len(list(takewhile(_looks_like_code, ordered[:max_codes])))

    n_low, n_high = count_codes(values), count_codes(values[::-1])
    if n_low and values[n_low - 1] == 0 and len(values) <= _MEASURED_VALUES:
        n_low -= 1  # Among codes or counts, 0 is one more.
    if n_low + n_high == 0 or len(values) - n_low - n_high < 2:
        return coded
    gaps, inner = np.diff(values), slice(n_low, len(values) - n_high)
    usual_gap, width = np.quantile(gaps[n_low : len(gaps) - n_high], 0.9), np.ptp(values[inner])
    for at in range(n_low):
        if values[at] == 0:
            apart = gaps[at] >= _ZERO_GAP * usual_gap and _keeps_off_zero(values[inner], counts[inner])
        else:  # Among values of both signs, only a gap as wide as they are sets a code apart.
            apart = values[at] < 0 and gaps[at] >= (_GAP * usual_gap if values[at + 1] >= 0 else width)
            # A short scale that went below 0 would not skip it.
            apart |= values[at] == -1 and values[at + 1] == usual_gap == 1 and width < _SHORT_SCALE
        if apart and gaps[at] >= width * _widths_needed(values[at], counts[: at + 1].max()):
            coded[: at + 1] = True
    for at in range(len(values) - n_high, len(values)):
        needed = max(_GAP * usual_gap, width * _widths_needed(values[at], counts[at:].max()))
        if values[at] > 0 and gaps[at - 1] >= needed:
            coded[at:] = True
    return coded


def _looks_like_code(value: float) -> bool:
    return value == 0 or bool(_CODE.fullmatch(f"{value:.7g}"))


def _keeps_off_zero(values: np.ndarray, counts: np.ndarray) -> bool:
    """Tell whether a measurement lies far from 0, as cholesterol does, and a cost or a dose does not."""
    return bool(np.average(values, weights=counts) > _ZERO_SDS * counted_sd(values, counts))


def _widths_needed(value: float, rows: int) -> float:
    """Say how far beyond the other values a code in so few rows must lie: a tail has some by chance."""
    if rows >= (8 if 0 < value < 100 else 3):
        return 0
    if value in (7, 8):  # Any small count reaches these.
        return 3
    return max(3 / rows, 0.75) if 0 <= value < 100 else 0.9


def likely_date_codes(days: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Mark the distinct, sorted dates that stand for none, as 9999-12-31 and 1900-01-01 do."""
    dates = DATE_ORIGIN + np.floor(days).astype("timedelta64[D]")
    beyond = (dates < np.datetime64("1500")) | (dates > np.datetime64("2500"))
    suspect = np.isin(dates, _DATE_CODES) | beyond
    if suspect.all() or not suspect.any():
        return np.zeros(len(days), bool)
    others = days[~suspect]
    margin = max(_YEAR, _GAP * np.diff(others).max(initial=0))
    piled_up = counts > 5 * counts[~suspect].max()
    return np.asarray(
        suspect & (beyond | piled_up | (days < others[0] - margin) | (days > others[-1] + margin))
    )
