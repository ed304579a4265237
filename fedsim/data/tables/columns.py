"""Deciding each column's kind and notation."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from fedsim.data.doubts import Question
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
_MIN_CLEAR_VALUES = 3
_MIN_NUMBERS_BESIDE_LIMITS = 5
_USUAL_MARK = {",": ".", ";": ","}
_GAPS = pa.array([None, *MISSING, *map(str.upper, MISSING), "NaN"], pa.large_string())


@dataclass(frozen=True)
class Notation:
    """The user's decimal mark and date order, and the file's delimiter, which hints at the decimal mark."""

    decimal: str | None
    date_order: str | None
    delimiter: str | None


def read_columns(
    frame: pd.DataFrame, hints: Notation, categories: Collection[str], bounds: Mapping[str, Sequence[Any]]
) -> dict[str, Reading]:
    """Decide each column's kind and notation, and parse its cells.

    A column that the user names in `categories` or `bounds` is kept unless empty; a range makes it a number.
    """
    numbers = {name for name, bound in bounds.items() if is_range(bound)}
    readings, undecided = {}, []
    shown: dict[str, set[str]] = {"decimal": set(), "date_order": set()}
    with bar("Reading columns", frame.shape[1]) as advance:
        for name in frame.columns:
            cells, declared = frame[name], name in categories or name in bounds
            if name in categories:
                readings[name] = read_categories(Column(name, "category"), Values(cells), True)
            elif holds_numbers(cells):
                readings[name] = read_typed_numbers(name, cells, name in numbers)
            else:
                evidence = _inspect(name, cells, name in numbers)
                usual = evidence.inferred == _USUAL_MARK.get(hints.delimiter or "")
                if evidence.inferred and not evidence.lists and (evidence.is_certain or usual):
                    shown[evidence.key].add(evidence.inferred)
                setting = getattr(hints, evidence.key) or evidence.inferred
                if (evidence.lists and hints.decimal != ",") or (evidence.example and not setting):
                    undecided.append((replace(evidence, values=None), declared))
                else:
                    readings[name] = evidence.read(setting, declared)
            advance(1)
    for evidence, declared in undecided:
        readings[evidence.column.name] = _read_undecided(evidence, shown[evidence.key], hints, declared)
    return {name: readings[name] for name in frame.columns}


@dataclass(frozen=True)
class _Evidence:
    """What a text column's values show about its kind and notation.

    `key` is the setting that matters to it, "decimal" or "date_order", and `inferred` is the value that the
    column shows for it. If it `is_certain`, that value also holds for other columns. `example` is a cell that
    is ambiguous without the setting, and `lists` are cells like 2,5 that may be no numbers at all. `plain`
    are the parsed numbers, if all are written as programs write them.
    """

    column: Column
    cells: pd.Series
    key: str = "decimal"
    inferred: str | None = None
    is_certain: bool = True
    example: str | None = None
    lists: Sequence[str] = ()
    values: Values | None = None
    plain: np.ndarray | None = None

    def read(self, setting: str | None, declared: bool) -> Reading:
        """Parse the column with the given decimal mark or date order."""
        changes: dict[str, Any] = {self.key: setting} if setting else {}
        column = replace(self.column, **changes)
        if self.plain is not None and column.decimal == ".":
            return read_numbers(column, self.plain, declared, self.cells)
        return read_values(column, self.values or Values(self.cells), declared, self.cells)


def _inspect(name: str, cells: pd.Series, declared_number: bool) -> _Evidence:
    """Guess a text column's kind, and collect the evidence for its notation."""
    if cells.dtype == "string[pyarrow]" and (plain := notation.plain_numbers(cells, _GAPS)):
        numbers, n_clear, example = plain
        inferred, is_certain = "." if n_clear else None, n_clear >= _MIN_CLEAR_VALUES
        return _Evidence(
            Column(name, "number"), cells, "decimal", inferred, is_certain, example, plain=finite(numbers)
        )
    values = Values(cells)
    column, texts = _guess_kind(name, values, declared_number), values.texts
    if column.kind == "date":
        order = notation.date_order_of(texts)
        return _Evidence(
            column, cells, "date_order", order, True, notation.ambiguous_date(texts), values=values
        )
    if column.kind != "number":
        return _Evidence(column, cells, values=values)
    inferred, lead = notation.decimal_evidence(values.measured, column.unit)
    example = notation.ambiguous_number(values.measured, column.unit)
    lists = notation.listed_answers(texts) if inferred == "," and not declared_number else []
    return _Evidence(column, cells, "decimal", inferred, lead >= _MIN_CLEAR_VALUES, example, lists, values)


def _read_undecided(evidence: _Evidence, shown: set[str], hints: Notation, declared: bool) -> Reading:
    """Read a column whose notation is ambiguous, by the notation that the other columns have `shown`."""
    name = evidence.column.name
    if not evidence.lists:
        return evidence.read(
            _notation_from_others(evidence.column, evidence.key, evidence.example or "", shown, hints),
            declared,
        )
    example, shown = max(evidence.lists, key=len), {hints.decimal} if hints.decimal else shown
    if example.count(",") > 1 or "." in shown or (not shown and hints.delimiter != ";"):
        reading = read_categories(Column(name, "category"), Values(evidence.cells), True)
        seen = f"In '{name}', '{example}' is read as a list of answers, which is a category."
        question = Question(name, seen, "If it has decimals", {"decimal": "comma"})
    else:
        reading = evidence.read(",", declared)
        seen = f"In '{name}', '{example}' is read as a number with decimals."
        question = Question(name, seen, "If it is a list of answers", {"categories": [name]})
    if len(shown) != 1 and example.count(",") == 1:  # Or else the file has settled it.
        reading.doubts.append(question)
    return reading


def target_numbers(frame: pd.DataFrame, name: str, hints: Notation) -> np.ndarray:
    """Parse the target into numbers, by the same rules of notation as the features. A word gives NaN."""
    if holds_numbers(frame[name]):
        return Column(name, "number").numbers(frame[name])
    values = Values(frame[name])
    return number_notation(frame, name, hints).parse(values, limits=False)[values.codes]


def number_notation(frame: pd.DataFrame, name: str, hints: Notation) -> Column:
    """Find the decimal mark and the unit of a column that is taken to hold numbers."""
    if holds_numbers(frame[name]):
        return Column(name, "number")
    evidence = _inspect(name, frame[name], True)
    mark = hints.decimal or (evidence.inferred if evidence.key == "decimal" else None)
    if evidence.key == "decimal" and evidence.example and not mark:
        others = [_inspect(other, frame[other], False) for other in frame if not holds_numbers(frame[other])]
        shown = {
            other.inferred for other in others if other.inferred and other.is_certain and not other.lists
        }
        mark = _notation_from_others(evidence.column, "decimal", evidence.example, shown & {".", ","}, hints)
    return Column(name, "number", mark or ".", evidence.column.unit)


def read_by_itself(frame: pd.DataFrame, name: str, hints: Notation) -> Reading:
    """Read one column that is not a feature, and keep it even if it looks like an identifier."""
    return read_columns(frame[[name]], hints, (), {name: ()})[name]


def times_of(frame: pd.DataFrame, name: str, hints: Notation) -> np.ndarray:
    """Parse the time column into numbers that order the rows, with NaN where a row has no time."""
    reading = read_by_itself(frame, name, hints)
    if not reading.column or reading.column.kind == "category":
        fault = "holds neither dates nor numbers" if reading.column else f"is {reading.detail}"
        raise DataError(f"Column '{name}' is dataset.time_column, but it {fault}.")
    return days(pd.Series(reading.cells)) if reading.column.kind == "date" else np.asarray(reading.cells)


def is_range(declared: Sequence[Any]) -> bool:
    """Tell whether a column's bounds are two numbers, and not a list of categories."""
    return len(declared) == 2 and all(isinstance(end, Real) and not isinstance(end, bool) for end in declared)


def _guess_kind(name: str, values: Values, declared_number: bool) -> Column:
    """Decide whether a text column holds dates, yes and no, numbers or categories."""
    if share_of_cells(values, notation.looks_like_date(values.texts)) >= _MOSTLY:
        return Column(name, "date")
    # A few values such as 1:20 and 1:40 are titres.
    if (
        values.present.sum() > 10
        and share_of_cells(values, notation.looks_like_clock(values.texts)) >= _MOSTLY
    ):
        return Column(name, "number", unit=notation.CLOCK)
    number = Column(name, "number", unit=notation.unit_of(values.measured))
    is_number = ~np.isnan(number.parse(values, limits=False))
    # Among few numbers, "<30" and ">30" are the names of categories.
    if is_number.sum() >= _MIN_NUMBERS_BESIDE_LIMITS:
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


def _notation_from_others(column: Column, key: str, example: str, shown: set[str], hints: Notation) -> str:
    """Take the decimal mark or date order from the other columns, or else ask the user for it."""
    if len(shown) == 1:
        return next(iter(shown))
    if key == "date_order":
        raise DataError(
            f"In column '{column.name}', '{example}' could have the day or the month first. Say which with "
            "dataset.date_order=dmy or dataset.date_order=mdy."
        )
    if not shown and "." in example and hints.delimiter in (",", None):
        return "."
    raise DataError(
        f"In column '{column.name}', '{example}' could have decimals or thousands. Say which mark comes "
        "before decimals with dataset.decimal=point or dataset.decimal=comma."
    )
