"""What a cell means, however it was typed. Training and prediction read cells through the same code."""

import datetime
import re
import unicodedata
from dataclasses import dataclass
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
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\x00"))


def as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if pd.api.types.is_list_like(value) else [value]


def tidy(text: str) -> str:
    """Without stray spaces and invisible marks."""
    return " ".join(unicodedata.normalize("NFC", text).translate(_INVISIBLE).split())


def canonical(text: str) -> str:
    """The form in which two spellings of a name are equal."""
    if text.isascii() and text.isprintable():  # Most text is, and this is ten times as fast.
        return " ".join(text.split()).lower()
    return unicodedata.normalize("NFKC", tidy(text)).casefold()


def as_text(value: Any) -> str:
    if value is None or value is pd.NA or value is pd.NaT:
        return ""
    if isinstance(value, float | np.floating):
        return str(int(value)) if float(value).is_integer() else str(value)
    if isinstance(value, datetime.date):
        return value.isoformat().removesuffix("T00:00:00")
    return str(value)


def key_of(text: str) -> str:
    """What identifies a category, "" if it is missing. 1, 01 and 1.0 are one: programs rewrite them."""
    spelling = canonical(text)
    if plain := _PLAIN_NUMBER.fullmatch(spelling):
        return f"{plain[1]}{plain[2]}.{(plain[3] or '').rstrip('0')}".rstrip(".")
    return "" if spelling in MISSING else spelling.removesuffix(".") or spelling


class Values:
    """A column as its distinct values, so that each is parsed once: row i holds value `codes[i]`."""

    def __init__(self, cells: pd.Series) -> None:
        if cells.dtype == object:  # it may hold lists, which cannot be hashed
            cells = cells.map(lambda cell: cell if _is_number(cell) or np.isscalar(cell) else as_text(cell))
        self.codes, self._distinct = pd.factorize(cells, use_na_sentinel=False)
        self.counts = np.bincount(self.codes, minlength=len(self._distinct))
        self._all_text = isinstance(cells.dtype, pd.StringDtype)

    @cached_property
    def spellings(self) -> list[str]:
        return [as_text(value) for value in self._distinct.tolist()]

    @cached_property
    def keys(self) -> np.ndarray:
        return np.array([key_of(text) for text in self.spellings], object)

    @cached_property
    def typed(self) -> np.ndarray:
        """The values that came as numbers and not as text; NaN for the others."""
        if self._all_text:
            return np.full(len(self.counts), np.nan)
        return np.array([float(each) if _is_number(each) else np.nan for each in self._distinct.tolist()])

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
        return (self.texts != "").to_numpy(bool) | ~np.isnan(self.typed)


def _is_number(value: Any) -> bool:
    return isinstance(value, _NUMBER_TYPES)


@dataclass(frozen=True)
class Column:
    """`kind` is number, date, yes/no or category. The other fields say how its file spelt it."""

    name: str
    kind: str
    decimal: str = "."
    unit: str = ""
    date_order: str = "dmy"

    def parse(self, values: Values, limits: bool = True) -> np.ndarray:
        """A number for each distinct value, NaN where there is none. A date counts days from DATE_ORIGIN."""
        if self.kind == "date":
            return days(notation.to_dates(values.texts, self.date_order))
        texts = values.measured if limits and self.kind == "number" else values.texts
        numbers = notation.to_numbers(texts, self.decimal, self.unit)
        if not self.unit and (percent := texts.str.endswith("%").to_numpy(bool)).any():
            numbers[percent] = notation.to_numbers(texts[percent], self.decimal, "%") / self._per_cent(
                numbers
            )
        if self.kind == "yes/no":
            words = values.texts.map(TRUTH).to_numpy(np.float64, na_value=np.nan)
            numbers = np.where(np.isnan(numbers), words, numbers)
        return finite(np.where(np.isnan(values.typed), numbers, values.typed))

    @staticmethod
    def _per_cent(others: np.ndarray) -> int:
        """Among shares 70% is 0.7, as a spreadsheet has it. Among larger numbers it is 70."""
        return 1 if (np.abs(others) > 1).any() else 100

    def numbers(self, cells: pd.Series) -> np.ndarray:
        """A number for each row. New rows may come from another program, so their notation counts first."""
        if self.kind != "date" and holds_numbers(cells):
            return finite(cells.to_numpy(np.float64, na_value=np.nan))
        if self.kind == "date" and cells.dtype.kind == "M":
            return days(cells)
        values = Values(cells)
        decimal = notation.decimal_mark_of(values.measured, self.unit) or self.decimal
        order = notation.date_order_of(values.texts) or self.date_order
        parsed = Column(self.name, self.kind, decimal, self.unit, order).parse(values)
        if unread := values.counts[values.present & np.isnan(parsed)].sum():
            notice(f"In column '{self.name}', {unread:,} values are not a {self.kind}, and count as missing.")
        return parsed[values.codes]

    def categories(self, cells: pd.Series) -> tuple[np.ndarray, np.ndarray]:
        """Row i holds the category keys[codes[i]]; keys may repeat."""
        values = Values(cells)
        return values.codes, values.keys


def holds_numbers(cells: pd.Series) -> bool:
    return cells.dtype.kind in "biuf"


def finite(numbers: np.ndarray) -> np.ndarray:
    return np.where(np.abs(numbers) < _LARGEST, numbers, np.nan)


def days(dates: pd.Series) -> np.ndarray:
    moments = pd.to_datetime(dates, utc=True).dt.tz_localize(None).to_numpy("datetime64[s]")
    return (moments - DATE_ORIGIN) / np.timedelta64(1, "D")
