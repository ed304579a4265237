"""Codes that stand for "missing", such as 999: those that the user names, and a warning on likely others."""

import re
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any

import numpy as np
import pandas as pd

from fedsim.data.tables.cells import Values, as_list, as_text, holds_numbers, key_of
from fedsim.data.tables.names import find_columns
from fedsim.data.tables.notation import to_numbers
from fedsim.errors import SettingsError

_CODE = re.compile(r"-[1-9]|-?(?:9*[7-9]|9+[5-9]|([1678])\1+|9+\.9+)")
_MAX_CODES = 4
_GAP, _ZERO_GAP = 3, 10
"""How many times further a code lies from the other values than they lie from each other."""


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


def unused_code_warnings(
    missing: Any, codes: Mapping[str, Sequence[str]], used: set[tuple[str, str]]
) -> list[str]:
    """Warn of codes in dataset.missing that no cell has."""
    if isinstance(missing, Mapping):
        unused = [f"{key} in '{name}'" for name in codes for key in codes[name] if (name, key) not in used]
    else:
        unused = sorted(set(code_keys(missing)) - {key for _, key in used})
    if not unused:
        return []
    return [f"No cell has these codes of dataset.missing: {', '.join(unused[:10])}."]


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


def likely_codes(numbers: np.ndarray) -> dict[float, int]:
    """Find values such as 999 or -9 that lie apart at either end of a column, and count their rows."""
    values, counts = np.unique(numbers[~np.isnan(numbers)], return_counts=True)
    max_codes = min(_MAX_CODES, max(len(values) - 2, 0))

    def count_codes(ordered: np.ndarray) -> int:
        return len(list(takewhile(_looks_like_code, ordered[:max_codes])))

    n_low, n_high = count_codes(values), count_codes(values[::-1])
    suspects: list[int] = []
    if n_low + n_high == 0 or len(values) - n_low - n_high < 2:
        return {}
    gaps = np.diff(values)
    usual_gap = np.quantile(gaps[n_low : len(gaps) - n_high], 0.9)
    for at in range(n_low):
        factor = _ZERO_GAP if values[at] == 0 else _GAP
        if (
            gaps[at] >= factor * usual_gap
            and values[at] <= 0 <= values[at + 1]
            and (values[at] or len(gaps) > 20)
        ):
            suspects = list(range(at + 1))
    apart = [at for at in range(len(values) - n_high, len(values)) if gaps[at - 1] >= _GAP * usual_gap]
    if apart and values[apart[0]] > 0:
        suspects += range(apart[0], len(values))
    # One such value alone is as likely a measurement, unless it has three digits or its sign sets it apart.
    return {
        float(values[at]): int(counts[at]) for at in suspects if counts[at] > 1 or not 0 <= values[at] < 100
    }


def _looks_like_code(value: float) -> bool:
    return value == 0 or bool(_CODE.fullmatch(f"{value:.7g}"))


def code_warnings(columns: Mapping[str, np.ndarray]) -> list[str]:
    """Warn of likely missing codes, with the setting that would declare them."""
    likely = {name: codes for name, numbers in columns.items() if (codes := likely_codes(numbers))}
    if not likely:
        return []
    shown = dict(list(likely.items())[:10])
    named = "; ".join(
        f"'{name}' has "
        + ", ".join(f"{code:.7g} in {rows:,} {'rows' if rows > 1 else 'row'}" for code, rows in codes.items())
        for name, codes in shown.items()
    )
    if len(likely) > len(shown):
        named += f"; and so have {len(likely) - len(shown)} more columns"
    key = ",".join(f"{name}:[{','.join(f'{code:.7g}' for code in codes)}]" for name, codes in shown.items())
    return [
        f"Some values look like codes for 'missing', and are read as data: {named}. If they are such "
        f'codes, give "dataset.missing={{{key}}}". An empty list says that a column has none.'
    ]
