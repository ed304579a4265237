"""Parsing a column whose kind and notation are known, with the doubts that this raises."""

import re
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from fedsim.data import limits
from fedsim.data.doubts import Doubt, Note, Question
from fedsim.data.tables import guards, notation
from fedsim.data.tables.cells import DATE_ORIGIN, TRUTH, Column, Values, finite, holds_durations, tidy
from fedsim.errors import DataError

IDENTIFIER = "an identifier, or free text"
CONSTANT_COLUMN = "the same in every row"
_STRAY_SHARE = 0.02
"""So few words among numbers are gaps like any others."""
_MOST_LISTED = 10
_LETTERED_CODE = re.compile(r"[A-Za-z]\d{2,}(?:\.\d+)?")


@dataclass
class Reading:
    """A parsed column, with a detail for the table of how columns were read. `column` is None if left out."""

    column: Column | None
    detail: str
    cells: Any = None
    doubts: list[Doubt] = field(default_factory=list)


def share_of_cells(values: Values, chosen: np.ndarray) -> float:
    """Return the share of the non-missing cells that hold one of the `chosen` distinct values."""
    return float(values.counts[chosen].sum() / max(values.counts[values.present].sum(), 1))


def read_typed_numbers(name: str, cells: pd.Series, declared: bool) -> Reading:
    """Read a column that already has a numeric dtype."""
    raw = cells.to_numpy(np.float64, na_value=np.nan)
    reading = read_numbers(Column(name, "number"), finite(raw), declared, cells)
    if reading.column and (n_infinite := int(np.isnan(reading.cells).sum() - np.isnan(raw).sum())):
        reading.doubts.append(Note(name, f"Infinite values ({n_infinite:,}) count as missing."))
    return reading


def read_values(column: Column, values: Values, declared: bool, cells: pd.Series) -> Reading:
    """Parse a column of text as its kind, and ask about values that do not fit."""
    if column.kind == "category":
        return read_categories(column, values, declared)
    doubts: list[Doubt] = []
    if column.kind == "date":
        if (first_year := notation.first_year_of(values.texts)) is None:
            doubts.append(_century_question(column.name))
        column = replace(column, first_year=first_year or notation.FIRST_YEAR)
    parsed = column.parse(values)
    reading = read_numbers(column, parsed[values.codes], declared, cells)
    if column.kind == "number":
        doubts += _detection_limits(column.name, values, parsed) + _mixed_percent(column, values, parsed)
    if reading.column or np.isnan(parsed).all():
        reading.doubts += doubts + _stray_words(column, values, values.present & np.isnan(parsed))
    return reading


def _century_question(name: str) -> Question:
    return Question(
        name,
        f"'{name}' has two-digit years that do not show their century. They are read as "
        f"{notation.FIRST_YEAR} to {notation.FIRST_YEAR + 99}.",
        "If some lie outside those years, save the dates with four digits",
    )


def _stray_words(column: Column, values: Values, stray: np.ndarray) -> list[Doubt]:
    """Tell of the values that are not of their column's kind, and ask if they are more than a few."""
    name, count = column.name, values.counts[stray].sum()
    words = list(dict.fromkeys(tidy(values.spellings[place]) for place in np.flatnonzero(stray)[:100]))
    examples = ", ".join(repr(word[:20]) for word in words[:3])
    if count <= 1 or share_of_cells(values, stray) <= _STRAY_SHARE:
        return (
            [Note(name, f"Other values ({count:,}, such as {examples}) count as missing.")] if count else []
        )
    seen = (
        f"'{name}' is read as {column.kind}, and {count:,} other values count as missing, such as {examples}."
    )
    remedy = "If they stand for values, give those with dataset.recode. If "
    if len(words) > _MOST_LISTED or all(map(_LETTERED_CODE.fullmatch, words)):
        return [Question(name, seen, f"{remedy}the column holds codes", {"categories": [name]})]
    return [Question(name, seen, f"{remedy}they mean that there is none", {"missing": {name: words}})]


def _detection_limits(name: str, values: Values, parsed: np.ndarray) -> list[Doubt]:
    places = np.flatnonzero((values.measured != values.texts).to_numpy(bool) & ~np.isnan(parsed))
    if not places.size:
        return []
    examples = ", ".join(repr(tidy(values.spellings[place])) for place in places[:3])
    count = values.counts[places].sum()
    return [Note(name, f"Limits of detection ({count:,}, such as {examples}) are read as the limit itself.")]


def _mixed_percent(column: Column, values: Values, parsed: np.ndarray) -> list[Doubt]:
    """Ask where a column in percent also has bare numbers that look like shares."""
    bare = parsed[~values.texts.str.endswith("%").to_numpy(bool) & ~np.isnan(parsed)]
    if column.unit != "%" or not bare.any() or np.abs(bare).max() > 1:
        return []
    name, largest = column.name, bare.max()
    seen = f"'{name}' is in percent, and also has bare numbers such as {largest:g}, read as {largest:g}%."
    return [Question(name, seen, f"If that means {100 * largest:g}%", {"convert": {name: [100, 0]}})]


def read_numbers(column: Column, numbers: np.ndarray, declared: bool, raw: pd.Series) -> Reading:
    """Finish a column of parsed numbers: leave it out, or keep it as numbers, dates, yes/no or codes.

    A column that the user has `declared` keeps its kind, and is left out only if it is empty.
    """
    known = numbers[~np.isnan(numbers)]
    distinct = pd.unique(known)
    if not known.size:
        return Reading(None, "empty")
    if len(distinct) == 1 and len(known) == len(numbers) and not declared:
        return Reading(None, CONSTANT_COLUMN)
    details = []
    if column.kind == "number" and not (declared or holds_durations(raw)):
        if len(distinct) == 2 and set(distinct) == {0, 1}:
            column = replace(column, kind="yes/no")
        elif guards.is_number_identifier(column.name, distinct, len(known)):
            return _left_out_as_identifier(column.name, len(distinct), len(known), "dataset.bounds")
        elif guards.are_codes(column.name, distinct):
            return read_categories(Column(column.name, "category"), Values(raw), False)
    if column.decimal == ",":
        details.append("decimal comma (dataset.decimal)")
    if column.unit:
        details.append(f"in {column.unit}, as days" if column.unit == notation.CLOCK else f"in {column.unit}")
    elif holds_durations(raw):
        details.append("a duration, as days")
    cells: Any = numbers + 0.0  # -0.0 would hash apart from 0.0
    if column.kind == "date":
        details.append(f"as days; {column.date_order} where the year comes last (dataset.date_order)")
        if column.first_year != notation.FIRST_YEAR:
            details.append(f"two-digit years from {column.first_year} on")
        cells = DATE_ORIGIN + np.round(numbers * 86_400).astype("timedelta64[s]")
    return Reading(column, "; ".join([*details, _missing_count(len(numbers) - len(known))]), cells)


def read_constant(name: str, cells: pd.Series) -> Reading:
    """Keep a column that has one value: as a yes/no or a number if it is one, and else as a category."""
    values = Values(cells)
    column = Column(name, "yes/no" if values.keys[0] in TRUTH else "number")
    if np.isnan(numbers := column.numbers(cells, quiet=True)).any():
        return read_categories(Column(name, "category"), values, True)
    return read_numbers(column, numbers, True, cells)


def _missing_count(count: int) -> str:
    return f"{count:,} missing" if count else "none missing"


def _left_out_as_identifier(name: str, distinct: int, rows: int, key: str) -> Reading:
    note = f"It has {distinct:,} different values in {rows:,} rows. To keep it, name it in {key}."
    return Reading(None, IDENTIFIER, doubts=[Note(name, note)])


def read_categories(column: Column, values: Values, declared: bool) -> Reading:
    """Read a column as categories, or leave it out if it is empty, constant or an identifier."""
    name = column.name
    codes, levels = pd.factorize(np.where(values.keys == "", np.nan, values.keys), sort=True)
    rows = int(values.counts[codes >= 0].sum())
    if not rows:
        return Reading(None, "empty")
    if len(levels) == 1 and rows == len(values.codes) and not declared:
        return Reading(None, CONSTANT_COLUMN)
    doubts = [] if declared else _mixed_with_words(name, values) or _mixed_units(name, values)
    if not declared and guards.is_text_identifier(name, len(levels), rows):
        if doubts:
            return Reading(None, "numbers mixed with words", doubts=doubts)
        return _left_out_as_identifier(name, len(levels), rows, "dataset.categories")
    if len(levels) > limits.CATEGORIES:
        raise DataError(
            f"Column '{name}' has {len(levels):,} categories, more than the limit of {limits.CATEGORIES:,}. "
            "Merge them, leave it out with dataset.drop, or, if it names a patient, make it "
            "dataset.group_column."
        )
    detail = f"{len(levels):,} categories"
    if len(levels) > limits.MAX_LEVELS:
        detail += f", of which the {limits.MAX_LEVELS} commonest get a model input"
    cells = pd.Categorical.from_codes(codes[values.codes], pd.Index(levels, dtype=object))
    detail += f"; {_missing_count(len(cells) - rows)}"
    return Reading(column, detail, cells, doubts + merged_codes(name, values))


def merged_codes(name: str, values: Values) -> list[Doubt]:
    """Ask where codes such as 042 and 42, which can mean two things, are read as one."""
    first: dict[str, str] = {}
    for key, spelling in zip(values.keys, map(tidy, values.spellings), strict=True):
        code = re.sub(r"[.,]0$", "", spelling)  # Programs write 1 as 1.0.
        if re.fullmatch(r"[-\d.,]*\d", code) and first.setdefault(key, code) != code:
            seen = f"In '{name}', '{first[key]}' and '{code}' are the same number, and are read as one code."
            return [Question(name, seen, "If they are different codes, put a letter before each in the file")]
    return []


def _mixed_with_words(name: str, values: Values) -> list[Doubt]:
    """Ask where a column of categories holds many different numbers among its words."""
    is_number = ~np.isnan(Column(name, "number").parse(values, limits=False))
    if is_number.sum() <= _MOST_LISTED or not 0.2 <= (share := share_of_cells(values, is_number)) < 1:
        return []
    words = [tidy(values.spellings[place]) for place in np.flatnonzero(values.present & ~is_number)[:100]]
    seen = f"'{name}' mixes numbers ({share:.0%}) with words such as {words[0][:20]!r}, so it is no number."
    if len(words) > _MOST_LISTED:
        remedy = "To read it as numbers, give its range in dataset.bounds. If it holds codes"
        return [Question(name, seen, remedy, {"categories": [name]})]
    return [Question(name, seen, "If the words mean that there is no value", {"missing": {name: words}})]


def _mixed_units(name: str, values: Values) -> list[Doubt]:
    """Ask where a column is no number only because its cells state several units."""
    if values.present.sum() <= _MOST_LISTED or not 1 < len(units := notation.units_of(values.measured)) <= 3:
        return []
    if min(map(len, units)) < 2:  # Codes such as 12a and 12b.
        return []
    seen = f"'{name}' has numbers in several units ({', '.join(units)}), so it is not read as a number."
    return [Question(name, seen, "If it is a measurement, bring its cells to one unit in the file")]
