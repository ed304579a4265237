"""The dates and durations of Stata, SPSS and SAS, which are numbers under a display format.

pyreadstat's own conversion drops a duration's days, and fails for a whole file on one far date.
"""

import re

import numpy as np
import pandas as pd

_DAY = 86_400.0
_SINCE_1960, _SINCE_1582 = np.datetime64("1960-01-01", "s"), np.datetime64("1582-10-14", "s")
_FIRST, _LAST = np.datetime64("0001-01-01", "s"), np.datetime64("9999-12-31", "s")
# By package: a format's name, the seconds that 1 stands for, and the origin, which a duration lacks.
_FORMATS: dict[str, list[tuple[str, float, np.datetime64 | None]]] = {
    "SPSS": [
        (r"[AEJS]?DATE|DATETIME|YMDHMS|QYR|MOYR|WKYR", 1, _SINCE_1582),
        (r"[DM]?TIME", 1, None),
    ],
    "SAS": [
        (r"DATETIME|DATEAMPM|MDYAMPM|DT[A-Z]+|NLDATM[A-Z]*|(?:E|B|IS)8601D[NTXZ]", 1, _SINCE_1960),
        (
            r"DATE|(?:DDMMYY|MMDDYY|YYMMDD|MMYY|YYMM|YYQR?)[BCDNPS]?|MONYY|YYMON|JULIAN|(?:WEEK|WORD)DAT[EX]"
            r"|NLDATE[A-Z]*|(?:E|B|IS)8601DA",
            _DAY,
            _SINCE_1960,
        ),
        (r"TIME|TIMEAMPM|TOD|HHMM|MMSS|HOUR|(?:E|B|IS)8601T[MZ]", 1, None),
    ],
    "Stata": [(r"%-?t[cC].*", 0.001, _SINCE_1960), (r"%-?t?d.*", _DAY, _SINCE_1960)],
}


def as_times(cells: pd.Series, package: str, display_format: str | None) -> pd.Series:
    """Convert a column to dates or durations, if its format says that it holds them.

    A date beyond the year 9999 becomes 9999-12-31, which is then asked about as a code.
    """
    for pattern, seconds, origin in _FORMATS[package]:
        if cells.dtype.kind in "iuf" and re.fullmatch(rf"(?:{pattern})[\d.]*", display_format or "", re.I):
            spans = (cells.to_numpy(np.float64) * seconds).clip(-1e15, 1e15).round().astype("timedelta64[s]")
            return pd.Series(spans if origin is None else (origin + spans).clip(_FIRST, _LAST), cells.index)
    return cells
