"""Numbers and dates as people write them. Every function takes lower-case text, with "" for missing."""

import re
import warnings
from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc


def _number_pattern(mark: str, thousands: str) -> str:
    """Build the pattern of a number with the given decimal and thousands marks."""
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:[{thousands} '’]\d{{3}})+)"
    return rf"(?:[+-]?(?:{whole}(?:[{mark}]\d*)?|[{mark}]\d+)(?:e[+-]?\d+)?)"


_NUMBER = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}
_OTHER_MARK = {".": ",", ",": "."}
_AMBIGUOUS = r"[+-]?[1-9]\d{0,2}[.,]\d{3}"
_PLAIN = r"-?\d+(?:\.\d+)?(?:[eE][+-]?\d{1,2})?"
_DIGITS = r"[\d.,'’ ]*\d[.,]?"
_CURRENCY = r"(?:(?:r|us)?\$|[€£¥₹]|usd|eur|gbp|chf)"
_MEASURE = rf"^[+-]?({_CURRENCY}?) ?[+-]?{_DIGITS} ?((?:[a-zμ°%€£$][a-zμ°%/. ]{{0,11}}[23]?)?)$"

_TIME = r"(?:(?:,? |t)\d{1,2}:\d{2}.*)?"
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_YEAR_FIRST = rf"\d{{4}}(?:[-/.]\d{{1,2}}[-/.]\d{{1,2}}{_TIME}|-(?:0[1-9]|1[0-2]))"
_YEAR_LAST = rf"(\d{{1,2}})([-/.])(\d{{1,2}})[-/.](?:\d{{4}}|\d{{2}}){_TIME}"
_NAMED = rf"(?:\d{{1,2}}[-/ ]{_MONTH}[-/ ,]+|{_MONTH} \d{{1,2}},? )(?:\d{{4}}|\d{{2}}){_TIME}"
_SAS_DATE = r"^(\d{1,2})(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(\d{4}|\d{2})(?:[: ](\d.*))?$"
_SHORT_YEAR = (
    rf"^(\d{{1,2}}[-/.]\d{{1,2}}[-/.]|\d{{1,2}}[-/ ]{_MONTH}[-/ ,]+|{_MONTH} \d{{1,2}},? )(\d{{2}})({_TIME})$"
)
_MIN_ARROW_TEXTS = 500
FIRST_YEAR = 1930
"""The earliest year that two digits usually mean. Left to pandas, it would move with today's date."""
CLOCK = "h:mm"
"""The unit of durations such as 2:18 or "5 days 02:00:00", which are read as days."""
_CLOCK = r"(?:(\d+) days?,? )?(\d{1,4}):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?"
_ACROSS_YEARS = 2


def _matches(texts: pd.Series, pattern: str) -> np.ndarray:
    """Mark the texts that match the pattern in full."""
    if len(texts) < _MIN_ARROW_TEXTS:  # Arrow compiles a pattern anew for each call.
        return np.array([bool(re.fullmatch(pattern, text, re.ASCII)) for text in texts.tolist()], bool)
    return texts.str.fullmatch(f"(?:{pattern})").to_numpy(bool)


def has_digits(texts: pd.Series) -> bool:
    return any(re.search(r"\d", text) for text in texts[texts != ""])


def singular(unit: str) -> str:
    """Turn "days" into "day", and leave "ms" as it is."""
    return unit.removesuffix("s") if len(unit) > 2 else unit


def _strip_unit(texts: pd.Series, unit: str) -> pd.Series:
    """Remove the unit, and write −5, (5) and 5- with a plain minus sign."""
    if unit:
        for spelling in dict.fromkeys((unit, singular(unit))):
            texts = texts.str.replace(spelling, "", regex=False)
        texts = texts.str.strip().str.replace("- ", "-", regex=False)
    if texts.str.contains(r"^[−–(]|-$").any():
        for negative in (r"^[−–](.+)$", rf"^\(({_DIGITS})\)$", rf"^({_DIGITS})-$"):
            texts = texts.str.replace(negative, r"-\1", regex=True)
    return texts


def without_limits(texts: pd.Series) -> pd.Series:
    """Remove the sign of a detection limit, as in "<0.01"."""
    return texts.str.replace(r"^(?:[<>]=?|[≤≥]) ?", "", regex=True)


def looks_like_number(texts: pd.Series) -> np.ndarray:
    """Mark the texts that are numbers under either decimal mark, limits and percentages included."""
    return _matches(without_limits(texts).str.removesuffix("%"), f"{_NUMBER['.']}|{_NUMBER[',']}")


def plain_numbers(cells: pd.Series, gaps: pa.Array) -> tuple[np.ndarray, int, str | None] | None:
    """Parse raw cells quickly if each is a number as programs write it, or one of the `gaps`; else None.

    Returns the numbers, how many distinct ones show that the point is a decimal mark, and the first that
    could also have thousands.
    """
    texts = pa.array(cells.array)
    texts = pc.if_else(pc.is_in(texts, gaps), None, texts)
    if not all(re.fullmatch(_PLAIN, text) for text in texts[:20].drop_null().to_pylist()):
        return None
    if not pc.all(pc.match_substring_regex(texts, f"^{_PLAIN}$"), min_count=0).as_py():
        return None
    with_point = texts.filter(pc.match_substring(texts, "."))
    is_ambiguous = pc.match_substring_regex(with_point, f"^{_AMBIGUOUS}$")
    clear, ambiguous = with_point.filter(pc.invert(is_ambiguous)), with_point.filter(is_ambiguous)
    numbers = pc.cast(texts, pa.float64()).to_numpy(zero_copy_only=False)
    return numbers, len(pc.unique(clear[:10_000])), ambiguous[0].as_py() if len(ambiguous) else None


def to_numbers(texts: pd.Series, mark: str, unit: str = "") -> np.ndarray:
    """Parse texts into numbers, or NaN. The decimal `mark` settles only what could be read both ways."""
    numbers = np.full(len(texts), np.nan)
    if not has_digits(texts):
        return numbers
    texts = _strip_unit(texts, unit)
    for decimal in (mark, _OTHER_MARK[mark]):
        unread = np.flatnonzero(np.isnan(numbers))
        matching = unread[_matches(texts.iloc[unread], _NUMBER[decimal])]
        if not matching.size:
            continue
        plain = texts.iloc[matching].str.replace(f"[{_OTHER_MARK[decimal]} '’+]", "", regex=True)
        plain = plain.str.replace(",", ".", regex=False)
        numbers[matching] = pc.cast(pa.array(plain, pa.string()), pa.float64()).to_numpy(zero_copy_only=False)
    return numbers


def decimal_evidence(texts: pd.Series, unit: str = "") -> tuple[str | None, int]:
    """Return the decimal mark that most unambiguous values have, or None, and by how many it leads."""
    texts = _strip_unit(texts, unit)
    point, comma = (_matches(texts, _NUMBER[mark]) for mark in ".,")
    lead = int((point & ~comma).sum() - (comma & ~point).sum())
    return None if not lead else "." if lead > 0 else ",", abs(lead)


def decimal_mark_of(texts: pd.Series, unit: str = "") -> str | None:
    """Return the decimal mark that most unambiguous values have, or None."""
    return decimal_evidence(texts, unit)[0]


def listed_answers(texts: pd.Series) -> list[str]:
    """List the values like 2,5, if all could be a survey's ticked boxes in ascending order."""
    texts = texts[texts != ""]
    if not _matches(texts, r"[1-9]\d?(?:, ?[1-9]\d?)*").all():
        return []
    lists = {text: list(map(int, text.split(","))) for text in texts if "," in text}
    ascending = all(items == sorted(set(items)) for items in lists.values())
    return list(lists) if ascending and len({items[-1] for items in lists.values()}) > 1 else []


def ambiguous_number(texts: pd.Series, unit: str = "") -> str | None:
    """Find the first value like 1.234, which is a thousand times larger under the other decimal mark."""
    return next(iter(texts[_matches(_strip_unit(texts, unit), _AMBIGUOUS)]), None)


def units_of(texts: pd.Series) -> list[str]:
    """List the units or currencies, as in "72 kg" or "$5", commonest first. Empty unless most have one."""
    if not has_digits(texts):
        return []
    sample = _strip_unit(texts[texts != ""].iloc[:1000], "")
    sample = sample[~_matches(sample, f"{_NUMBER['.']}|{_NUMBER[',']}")]
    affixes = sample.str.extract(_MEASURE).dropna()
    units = (affixes[0] + affixes[1]).str.strip()
    units = units[units != ""]
    if len(units) <= min(1000, (texts != "").sum()) / 2:
        return []
    spelt = [str(unit) for unit in units.value_counts().index]
    return [unit for unit in spelt if singular(f"{unit}s") != unit or f"{unit}s" not in spelt]


def unit_of(texts: pd.Series) -> str:
    """Find the one unit or currency that most values carry; "" if there is none."""
    units = units_of(texts)
    return units[0] if len(units) == 1 else ""


def looks_like_clock(texts: pd.Series) -> np.ndarray:
    """Mark the texts that have the form of a duration, such as 2:18."""
    return _matches(texts, _CLOCK)


def to_days(texts: pd.Series) -> np.ndarray:
    """Parse durations such as 2:18 or "5 days 02:00:00" into days, or NaN."""
    parts = texts.astype(object).str.extract(f"^{_CLOCK}$").astype(float).to_numpy()
    return np.where(np.isnan(parts[:, 1]), np.nan, np.nan_to_num(parts) @ [86_400, 3600, 60, 1] / 86_400)


def _space_sas_dates(texts: pd.Series) -> pd.Series:
    """Put spaces into dates such as 05MAR2020:10:30:00, which SAS and Stata write."""
    return texts.str.replace(_SAS_DATE, r"\1 \2 \3 \4", regex=True).str.rstrip()


def looks_like_date(texts: pd.Series) -> np.ndarray:
    """Mark the texts that have the form of a date."""
    return _matches(texts, f"{_YEAR_FIRST}|{_YEAR_LAST}|{_NAMED}|{_SAS_DATE}")


def date_order_of(texts: pd.Series) -> str | None:
    """Return "dmy" or "mdy" if the dates that end in their year show their order, or else None."""
    parts = texts[_matches(texts, _YEAR_LAST)].str.extract(_YEAR_LAST)
    day_first, month_first = (parts[0].astype(int) > 12).any(), (parts[2].astype(int) > 12).any()
    if day_first != month_first:
        return "dmy" if day_first else "mdy"
    return "dmy" if len(parts) and not day_first and (parts[1] == ".").all() else None


def ambiguous_date(texts: pd.Series) -> str | None:
    """Find the first date that ends in its year, and so needs an order of day and month."""
    return next(iter(texts[_matches(texts, _YEAR_LAST)]), None)


def has_short_year(texts: pd.Series) -> np.ndarray:
    """Mark the dates that have a two-digit year."""
    return _matches(_space_sas_dates(texts), _SHORT_YEAR)


def first_year_of(texts: pd.Series) -> int | None:
    """Find the earliest year that a column's two-digit years can mean, or None if they leave that open.

    The century turns in the longest run of years that no date has. It moves from its usual place only where
    the dates run straight across that place, as births from 1920 to 1984 do.
    """
    short = _space_sas_dates(texts[has_short_year(texts)])
    if short.empty:
        return FIRST_YEAR
    years = np.unique((short.str.extract(_SHORT_YEAR)[1].astype(int) - FIRST_YEAR) % 100)
    *inner, usual = np.diff(years, append=years[0] + 100).tolist()
    if usual > _ACROSS_YEARS and usual >= max(inner, default=0):
        return FIRST_YEAR
    widest, second = sorted([*inner, usual])[:-3:-1]
    if usual > _ACROSS_YEARS or widest < 3 * second:
        return None
    return int(FIRST_YEAR - 100 + years[inner.index(widest)] + widest // 2)


def _with_century(first_year: int, date: re.Match[str]) -> str:
    return f"{date[1]}{first_year + (int(date[2]) - first_year) % 100}{date[3]}"


def to_dates(texts: pd.Series, order: str, first_year: int = FIRST_YEAR) -> pd.Series:
    """Parse texts into times in UTC, or NaT."""
    texts = _space_sas_dates(texts)
    if has_short_year(texts).any():
        texts = texts.str.replace(_SHORT_YEAR, partial(_with_century, first_year), regex=True)
    dates = pd.Series(pd.NaT, index=texts.index, dtype="datetime64[us, UTC]")
    for pattern, notation, day_first in (
        (_YEAR_FIRST, "ISO8601", False),
        (f"{_YEAR_FIRST}|{_NAMED}", "mixed", False),
        (_YEAR_LAST, "mixed", order == "dmy"),
    ):
        matching = _matches(texts, pattern) & dates.isna().to_numpy()
        if matching.any():
            with warnings.catch_warnings(action="ignore"):  # of unknown time zones, which give NaT
                parsed = pd.to_datetime(
                    texts[matching].str.upper(),
                    format=notation,
                    dayfirst=day_first,
                    utc=True,
                    errors="coerce",
                )
            dates[matching] = parsed.dt.as_unit("us")
    return dates
