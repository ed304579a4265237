"""What a cell means, however it was typed. Training and prediction read cells through the same code."""

import datetime
import re
import unicodedata
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from fedsim.data.tables import notation
from fedsim.runtime.progress import notice

MISSING = frozenset(
    {"", "na", "n/a", "n.a.", "nan", "nat", "<na>", "null", "\\n", "?", "#n/a", "#na", "#n/d", "#nv"}
    | {"#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"}
    | {f".{letter}" for letter in "abcdefghijklmnopqrstuvwxyz_"}  # Stata's and SAS's
)
# Missing among numbers, but real values among categories: a symptom of "none", a test result of "-".
PLACEHOLDERS = frozenset({"none", "missing", "-", "--", "–", "—", "."})
TRUTH = {
    **dict.fromkeys(("1", "yes", "y", "true", "t", "sim", "sí", "si", "ja", "oui"), 1.0),
    **dict.fromkeys(("0", "no", "n", "false", "f", "não", "nao", "nein", "non"), 0.0),
    **dict.fromkeys(("verdadeiro", "verdadero", "wahr", "vrai"), 1.0),
    **dict.fromkeys(("falso", "falsch", "faux"), 0.0),
}
DATE_ORIGIN = np.datetime64("2020-01-01")
_NUMBER_TYPES = (float, Real, Decimal, np.bool_)  # A float is Real, but much quicker to check.
_LARGEST = 1e150  # its square is still finite
_PLAIN_NUMBER = re.compile(r"(-?)0*(\d+)(?:[.,](\d{1,2}|\d{4,}))?")
_ESCAPE_CODE = re.compile(r"\x1b\[[0-?]*[@-~]")
JOINERS = "\u200c\u200d\u2060"
"""The invisible characters that text keeps. Persian and Indic scripts spell with them."""
_DURATIONS = (datetime.timedelta, np.timedelta64, datetime.time)


def as_list(value: Any) -> list[Any]:
    """Turn None, a single value or a collection into a list."""
    return [] if value is None else list(value) if pd.api.types.is_list_like(value) else [value]


def tidy(text: str) -> str:
    """Remove stray spaces, invisible marks and a terminal's escape codes from text."""
    if not text.isprintable():
        text = _ESCAPE_CODE.sub("", text)
        text = "".join(char for char in text if char.isprintable() or char.isspace() or char in JOINERS)
    return " ".join(unicodedata.normalize("NFC", text).split())


def canonical(text: str) -> str:
    """Normalise text, so that spellings that differ only in case, spaces or Unicode form are equal."""
    if text.isascii() and text.isprintable():  # Most text is, and this is ten times as fast.
        return " ".join(text.split()).lower()
    return unicodedata.normalize("NFKC", tidy(text)).casefold()


def as_text(value: Any) -> str:
    """Write a cell as text: "" if it is None, 3 for 3.0, and a date in ISO form."""
    if value is None or value is pd.NA or value is pd.NaT:
        return ""
    if isinstance(value, float | np.floating):
        return str(int(value)) if float(value).is_integer() else str(value)
    if isinstance(value, datetime.date):
        return value.isoformat().removesuffix("T00:00:00")
    return str(value)


def key_of(text: str) -> str:
    """Return the key that identifies a category, or "" if the value is missing.

    1, 01 and 1.0 have one key, since programs rewrite them. 250.1 and 250.10 are two codes.
    """
    spelling = canonical(text)
    if plain := _PLAIN_NUMBER.fullmatch(spelling):
        return f"{plain[1]}{plain[2]}" + (f".{plain[3]}" if (plain[3] or "").strip("0") else "")
    return "" if spelling in MISSING else spelling.removesuffix(".") or spelling


def loose_key(text: str) -> str:
    """Return a key that 250.1 and 250.10 share, for values that a program may have rewritten as numbers."""
    key = key_of(text)
    return key.rstrip("0") if re.fullmatch(r"-?\d+\.\d*[1-9]0+", key) else key


class Values:
    """A column as its distinct values, so that each is parsed once: row i holds value `codes[i]`."""

    def __init__(self, cells: pd.Series) -> None:
        if cells.dtype.kind == "m":
            cells = cells.astype("timedelta64[us]") / pd.Timedelta(days=1)
        elif cells.dtype == object:
            cells = cells.map(_plain_cell)
        self.codes, self._distinct = pd.factorize(cells, use_na_sentinel=False)
        self.counts = np.bincount(self.codes, minlength=len(self._distinct))
        self._all_text = isinstance(cells.dtype, pd.StringDtype)

    @cached_property
    def spellings(self) -> list[str]:
        """The distinct values as text, as they were written."""
        return [as_text(value) for value in self._distinct.tolist()]

    @cached_property
    def keys(self) -> np.ndarray:
        """The distinct values' category keys."""
        return np.array([key_of(text) for text in self.spellings], object)

    @cached_property
    def typed(self) -> np.ndarray:
        """The values that came as numbers and not as text; NaN for the others."""
        if self._all_text:
            return np.full(len(self.counts), np.nan)
        return np.array([float(value) if _is_number(value) else np.nan for value in self._distinct.tolist()])

    @cached_property
    def texts(self) -> pd.Series:
        """Canonical text, with "" for what is missing or came as a number."""
        texts = pd.Series(self._distinct if self._all_text else self.spellings, dtype="string[pyarrow]")
        texts = texts.fillna("").str.strip().str.lower()
        unusual = texts.str.contains("[^ -~]").to_numpy(bool)
        if unusual.any():
            texts[unusual] = texts[unusual].map(canonical)
        return texts.mask(texts.isin(MISSING | PLACEHOLDERS).to_numpy(bool) | ~np.isnan(self.typed), "")

    @cached_property
    def measured(self) -> pd.Series:
        """The texts, with a detection limit such as "<0.01" as its number."""
        return notation.without_limits(self.texts)

    @cached_property
    def present(self) -> np.ndarray:
        """Whether each distinct value is neither missing nor a placeholder such as "-"."""
        return (self.texts != "").to_numpy(bool) | ~np.isnan(self.typed)


def _is_number(value: Any) -> bool:
    return isinstance(value, _NUMBER_TYPES)


def _plain_cell(cell: Any) -> Any:
    """Turn a duration or a time of day into days, and what cannot be hashed, such as a list, into text."""
    if isinstance(cell, _DURATIONS):
        span = cell.strftime("%H:%M:%S.%f") if isinstance(cell, datetime.time) else cell
        return pd.Timedelta(span) / pd.Timedelta(days=1)
    return cell if _is_number(cell) or np.isscalar(cell) else as_text(cell)


def holds_durations(cells: pd.Series) -> bool:
    """Tell whether a column's cells are typed as durations, which are read as days."""
    typed = cells.dtype == object and any(isinstance(cell, _DURATIONS) for cell in cells.iloc[:100])
    return typed or cells.dtype.kind == "m"


@dataclass(frozen=True)
class Column:
    """A column's name and kind, and how its file writes it. `kind` is number, date, yes/no or category."""

    name: str
    kind: str
    decimal: str = "."
    unit: str = ""
    date_order: str = "dmy"
    first_year: int = notation.FIRST_YEAR

    def parse(self, values: Values, limits: bool = True) -> np.ndarray:
        """Parse each distinct value into a number, or NaN. A date counts days from DATE_ORIGIN.

        With `limits`, a detection limit such as "<0.01" is read as its number.
        """
        if self.kind == "date":
            return days(notation.to_dates(values.texts, self.date_order, self.first_year))
        texts = values.measured if limits and self.kind == "number" else values.texts
        if self.unit == notation.CLOCK:
            numbers = notation.to_days(texts)
        else:
            numbers = notation.to_numbers(texts, self.decimal, self.unit)
        if not self.unit and (percent := texts.str.endswith("%").to_numpy(bool)).any():
            # Among shares 70% is 0.7, as a spreadsheet has it. Among larger numbers it is 70.
            divisor = 1 if (np.abs(numbers) > 1).any() else 100
            numbers[percent] = notation.to_numbers(texts[percent], self.decimal, "%") / divisor
        if self.kind == "yes/no":
            words = values.texts.map(TRUTH).to_numpy(np.float64, na_value=np.nan)
            numbers = np.where(np.isnan(numbers), words, numbers)
        return finite(np.where(np.isnan(values.typed), numbers, values.typed))

    def numbers(self, cells: pd.Series, quiet: bool = False) -> np.ndarray:
        """Parse each row into a number.

        New rows may come from another program, so the notation that they show beats the stored one.
        """
        if self.kind != "date" and holds_numbers(cells):
            return finite(cells.to_numpy(np.float64, na_value=np.nan))
        if self.kind == "date" and cells.dtype.kind == "M":
            return days(cells)
        values = Values(cells)
        decimal = notation.decimal_mark_of(values.measured, self.unit) or self.decimal
        order = notation.date_order_of(values.texts) or self.date_order
        parsed = replace(self, decimal=decimal, date_order=order).parse(values)
        if not quiet and (unread := values.counts[values.present & np.isnan(parsed)].sum()):
            notice(f"In column '{self.name}', {unread:,} values are not a {self.kind}, and count as missing.")
        return parsed[values.codes]

    def categories(self, cells: pd.Series) -> tuple[np.ndarray, np.ndarray]:
        """Return codes and keys, so that row i holds the category `keys[codes[i]]`. Keys may repeat."""
        values = Values(cells)
        return values.codes, values.keys


def holds_numbers(cells: pd.Series) -> bool:
    """Tell whether a column has a numeric or boolean dtype."""
    return cells.dtype.kind in "biuf"


def finite(numbers: np.ndarray) -> np.ndarray:
    """Replace infinite numbers, and those too large to square, with NaN."""
    return np.where(np.abs(numbers) < _LARGEST, numbers, np.nan)


def days(dates: pd.Series) -> np.ndarray:
    """Convert dates to days since DATE_ORIGIN."""
    moments = pd.to_datetime(dates, utc=True).dt.tz_localize(None).to_numpy("datetime64[s]")
    return (moments - DATE_ORIGIN) / np.timedelta64(1, "D")
