"""Deciding each column's kind and notation."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from fedsim.data.tables import notation
from fedsim.data.tables.cells import (
    MISSING,
    TRUTH,
    Column,
    Values,
    days,
    finite,
    holds_numbers,
)
from fedsim.data.tables.readings import (
    Reading,
    read_categories,
    read_numbers,
    read_typed_numbers,
    read_values,
    share_of_cells,
)
from fedsim.errors import DataError
from fedsim.runtime.progress import bar

_MOSTLY = 0.8
_FEWEST_TELLING = 3
_FEWEST_MEASURED = 5
_USUAL_MARK = {",": ".", ";": ","}
_GAPS = pa.array([None, *MISSING, *map(str.upper, MISSING), "NaN"], pa.large_string())


@dataclass(frozen=True)
class Notation:
    """The user's keys, and the file's delimiter, which hints at the decimal mark."""

    decimal: str | None
    date_order: str | None
    delimiter: str | None


def read_columns(
    frame: pd.DataFrame, notes: Notation, categories: Collection[str], bounds: Mapping[str, Sequence[Any]]
) -> dict[str, Reading]:
    """A column that the user names in `categories` or `bounds` is kept; a range makes it a number."""
    numbers = {name for name, each in bounds.items() if is_range(each)}
    readings, waiting = {}, []
    shown: dict[str, set[str]] = {"decimal": set(), "date_order": set()}
    with bar("Reading columns", frame.shape[1]) as advance:
        for name in frame.columns:
            cells, declared = frame[name], name in categories or name in bounds
            if name in categories:
                readings[name] = read_categories(Column(name, "category"), Values(cells), True)
            elif holds_numbers(cells):
                readings[name] = read_typed_numbers(name, cells, name in numbers)
            else:
                seen = _look(name, cells, name in numbers)
                usual = seen.own == _USUAL_MARK.get(notes.delimiter or "")
                if seen.own and not seen.lists and (seen.sure or usual):
                    shown[seen.key].add(seen.own)
                setting = getattr(notes, seen.key) or seen.own
                if (seen.lists and notes.decimal != ",") or (seen.example and not setting):
                    waiting.append((replace(seen, values=None), declared))
                else:
                    readings[name] = seen.read(setting, declared)
            advance(1)
    for seen, declared in waiting:
        readings[seen.column.name] = _settled(seen, shown[seen.key], notes, declared)
    return {name: readings[name] for name in frame.columns}


@dataclass(frozen=True)
class _Seen:
    """What a column of text shows by itself.

    `key` is the notation that matters to it, and `own` the setting that its values show; it is `sure` enough
    to speak for other columns. `example` is a value that needs the setting, and `lists` are those that may be
    no numbers at all. `plain` are its numbers, if it has nothing but plain ones with a decimal point.
    """

    column: Column
    cells: pd.Series
    key: str = "decimal"
    own: str | None = None
    sure: bool = True
    example: str | None = None
    lists: Sequence[str] = ()
    values: Values | None = None
    plain: np.ndarray | None = None

    def read(self, setting: str | None, declared: bool) -> Reading:
        column = replace(self.column, **{self.key: setting}) if setting else self.column
        if self.plain is not None and column.decimal == ".":
            return read_numbers(column, self.plain, declared, self.cells)
        return read_values(column, self.values or Values(self.cells), declared, self.cells)


def _look(name: str, cells: pd.Series, declared_number: bool) -> _Seen:
    if cells.dtype == "string[pyarrow]" and (plain := notation.plain_numbers(cells, _GAPS)):
        numbers, telling, example = plain
        own, sure = "." if telling else None, telling >= _FEWEST_TELLING
        return _Seen(Column(name, "number"), cells, "decimal", own, sure, example, plain=finite(numbers))
    values = Values(cells)
    column, texts = _guess(name, values, declared_number), values.texts
    if column.kind == "date":
        order = notation.date_order_of(texts)
        return _Seen(column, cells, "date_order", order, True, notation.ambiguous_date(texts), values=values)
    if column.kind != "number":
        return _Seen(column, cells, values=values)
    own, lead = notation.decimal_evidence(values.measured, column.unit)
    example = notation.ambiguous_number(values.measured, column.unit)
    lists = notation.listed_answers(texts) if own == "," and not declared_number else []
    return _Seen(column, cells, "decimal", own, lead >= _FEWEST_TELLING, example, lists, values)


def _settled(seen: _Seen, shown: set[str], notes: Notation, declared: bool) -> Reading:
    """Once all other columns have shown their notation."""
    name = seen.column.name
    if not seen.lists:
        return seen.read(_settle(seen.column, seen.key, seen.example or "", shown, notes), declared)
    example, shown = max(seen.lists, key=len), {notes.decimal} if notes.decimal else shown
    if example.count(",") > 1 or "." in shown or (not shown and notes.delimiter != ";"):
        reading = read_categories(Column(name, "category"), Values(seen.cells), True)
        fate = "a list of answers, which is a category. If it has decimals, give dataset.decimal=comma"
    else:
        reading = seen.read(",", declared)
        fate = "a number with decimals. If it is a list of answers, name the column in dataset.categories"
    if shown != {","} or example.count(",") > 1:
        reading.warnings.append(f"In column '{name}', '{example}' is read as {fate}.")
    return reading


def target_numbers(frame: pd.DataFrame, name: str, notes: Notation) -> np.ndarray:
    """A column as numbers, by the features' rules of notation; NaN for a word."""
    if holds_numbers(frame[name]):
        return Column(name, "number").numbers(frame[name])

    seen = _look(name, frame[name], True)
    mark = notes.decimal or (seen.own if seen.key == "decimal" else None)
    if seen.key == "decimal" and seen.example and not mark:
        others = [_look(each, frame[each], False) for each in frame if not holds_numbers(frame[each])]
        marks = {each.own for each in others if each.own in (".", ",") and each.sure and not each.lists}
        mark = _settle(seen.column, "decimal", seen.example, {each for each in marks if each}, notes)
    values = Values(frame[name])
    return Column(name, "number", mark or ".", seen.column.unit).parse(values, limits=False)[values.codes]


def read_by_itself(frame: pd.DataFrame, name: str, notes: Notation) -> Reading:
    """A column that is no feature, and is kept whatever it looks like."""
    return read_columns(frame[[name]], notes, (), {name: ()})[name]


def times_of(frame: pd.DataFrame, name: str, notes: Notation) -> np.ndarray:
    """Numbers that order the rows; NaN where a row has no time."""
    reading = read_by_itself(frame, name, notes)
    if not reading.column or reading.column.kind == "category":
        fault = "holds neither dates nor numbers" if reading.column else f"is {reading.detail}"
        raise DataError(f"Column '{name}' is dataset.time_column, but it {fault}.")
    return days(pd.Series(reading.cells)) if reading.column.kind == "date" else np.asarray(reading.cells)


def is_range(declared: Sequence[Any]) -> bool:
    return len(declared) == 2 and all(isinstance(end, Real) and not isinstance(end, bool) for end in declared)


def _guess(name: str, values: Values, declared_number: bool) -> Column:
    if share_of_cells(values, notation.looks_like_date(values.texts)) >= _MOSTLY:
        return Column(name, "date")
    number = Column(name, "number", unit=notation.unit_of(values.measured))
    is_number = ~np.isnan(number.parse(values, limits=False))
    if is_number.sum() >= _FEWEST_MEASURED:  # Otherwise "<30" and ">30" are the names of categories.
        is_number = ~np.isnan(number.parse(values))
    words = values.texts[values.present & ~is_number]
    truths = words[words.isin(TRUTH)]
    letters = {word for word in truths if len(word) == 1}
    if len(truths) and (letters <= {"y", "n"} or letters <= {"t", "f"}):
        yes_no = Column(name, "yes/no")
        parsed = yes_no.parse(values)
        # A third answer that is more than a slip, such as "former", makes it a category.
        others = values.counts[values.present & np.isnan(parsed)].sum()
        if set(parsed[~np.isnan(parsed)]) == {0, 1} and others <= 1:
            return yes_no
    many_numbers_few_words = is_number.sum() > 10 and words.nunique() <= 2
    if declared_number or share_of_cells(values, is_number) >= _MOSTLY or many_numbers_few_words:
        return number
    return Column(name, "category")


def _settle(column: Column, key: str, example: str, shown: set[str], notes: Notation) -> str:
    """A notation that the column does not show is taken from the other columns, or asked for."""
    if len(shown) == 1:
        return next(iter(shown))
    if key == "date_order":
        raise DataError(
            f"In column '{column.name}', '{example}' could have the day or the month first. Say which with "
            "dataset.date_order=dmy or dataset.date_order=mdy."
        )
    if not shown and "." in example and notes.delimiter in (",", None):
        return "."
    raise DataError(
        f"In column '{column.name}', '{example}' could have decimals or thousands. Say which mark comes "
        "before decimals with dataset.decimal=point or dataset.decimal=comma."
    )
