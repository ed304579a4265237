"""Questions about a column of numbers or dates: codes for "missing", far values, and codes with no order."""

import re
from collections.abc import Iterator

import numpy as np
import pandas as pd

from fedsim.data.doubts import Question
from fedsim.data.tables.cells import DATE_ORIGIN, as_text, holds_numbers, key_of, loose_key
from fedsim.data.tables.far_values import far_values
from fedsim.data.tables.missing_codes import likely_codes, likely_date_codes
from fedsim.data.tables.names import as_phrase
from fedsim.wording import counted, listed

_MOST_LISTED = 10
_SAMPLE_ROWS = 2000
_FEW_CODES = 30
_WHICH = "(?:icd|cm|cd|primary|prim|main|principal|secondary|first|final|admission|admit|admitting|discharge)"
_CODE_NAME = re.compile(
    r"(?!(?:n|num|number|count) )(?:.* )?(?:icd|icdcm|drg|cpt|snomed|zip|zipcode|postcode|code|codes)(?: cm)?"
    rf"|(?:{_WHICH} )*(?:icd|diagnosis|diagnose|diag|dgns|dx)(?: {_WHICH})*"
)


class Numbers:
    """A column's parsed `numbers`, with dates as days, beside the `cells` as the file has them."""

    def __init__(self, name: str, numbers: np.ndarray, cells: pd.Series, is_date: bool = False) -> None:
        self.name, self.numbers, self._cells, self.is_date = name, numbers, cells, is_date
        values, counts = np.unique(numbers[~np.isnan(numbers)], return_counts=True)
        coded = (likely_date_codes if is_date else likely_codes)(values, counts)
        self._codes, self._coded_rows = values[coded], int(counts[coded].sum())
        self.values, self.counts = values[~coded], counts[~coded]
        """The distinct values that are no likely codes for "missing", and their numbers of rows."""

    @property
    def without_codes(self) -> np.ndarray:
        if not len(self._codes):
            return self.numbers
        return np.where(np.isin(self.numbers, self._codes), np.nan, self.numbers)

    def missing_codes(self) -> Iterator[Question]:
        """Ask about values such as 999 or 9999-12-31."""
        if len(self._codes):
            codes, rows = listed(self._shown(self._codes)), counted(self._coded_rows, "row")
            yield Question(
                self.name,
                f"'{self.name}' has {codes} in {rows}, beside values from {self._span(self.values)}.",
                "If that is a code for 'missing', or an error",
                {"missing": {self.name: self._as_written(self._codes)}},
            )

    def far_values(self) -> Iterator[Question]:
        """Ask about values that lie apart from all others."""
        if not (far := far_values(self.values, self.counts)).any():
            return
        few, rows = far.sum() <= _MOST_LISTED, counted(int(self.counts[far].sum()), "row")
        shown = (
            listed(self._shown(self.values[far])) if few else f"values from {self._span(self.values[far])}"
        )
        seen = f"'{self.name}' has {shown} in {rows}, far from its others, {self._span(self.values[~far])}."
        remedy = "If they are errors, or in another unit, fix them in the file"
        if few:
            answer = {"missing": {self.name: self._as_written(self.values[far])}}
            yield Question(self.name, seen, f"{remedy}, or count them as missing", answer)
        else:
            yield Question(self.name, seen, f"{remedy}, or leave the column out", {"drop": [self.name]})

    def unordered_codes(self) -> Iterator[Question]:
        """Ask whether numbers are codes with no order, such as diagnoses, by their name or their spelling."""
        if self.is_date or not 2 < len(self.values) <= len(self.numbers) / 2:
            return
        if _CODE_NAME.fullmatch(as_phrase(self.name)):
            sign = "its name"
        elif not (sign := self._spelt_like_codes()):
            return
        seen = f"'{self.name}' is read as a number, and looks like codes by {sign}."
        yield Question(self.name, seen, "If they have no order", {"categories": [self.name]})

    def _spelt_like_codes(self) -> str:
        """Quote cells that no program would write for a measurement; "" if there are none."""
        if holds_numbers(self._cells):
            return ""
        texts = [cell for cell in pd.unique(self._cells.iloc[:_SAMPLE_ROWS]) if isinstance(cell, str)]
        if padded := [text for text in texts if re.fullmatch(r"0\d{2,}(?:\.\d+)?", text)]:
            return f"the leading zero of '{padded[0]}'"
        first: dict[str, str] = {}
        for text in texts if len(self.values) <= _FEW_CODES else ():
            if re.fullmatch(r"\d{3}\.\d+", text) and first.setdefault(loose_key(text), text) != text:
                return f"having both '{first[loose_key(text)]}' and '{text}'"
        return ""

    def _shown(self, values: np.ndarray) -> list[str]:
        if self.is_date:
            return [str(DATE_ORIGIN + np.timedelta64(int(np.floor(day)), "D")) for day in values]
        return [f"{value:.7g}" for value in values]

    def _span(self, values: np.ndarray) -> str:
        return " to ".join(self._shown(values[[0, -1]]))

    def _as_written(self, values: np.ndarray) -> list[str]:
        """Spell values as the file does, so that `dataset.missing` finds them."""
        cells = self._cells[np.isin(self.numbers, values)]
        return sorted({key_of(as_text(cell)) for cell in cells.drop_duplicates()})
