"""Parsing a column whose kind and notation are known, with the warnings that this gives."""

import re
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from fedsim.data import limits
from fedsim.data.tables import guards, notation
from fedsim.data.tables.cells import DATE_ORIGIN, Column, Values, finite, tidy
from fedsim.errors import DataError

_SUSPECT_SPAN_DAYS = 80 * 365


@dataclass
class Reading:
    """A parsed column, with a detail for the table of how columns were read. `column` is None if left out."""

    column: Column | None
    detail: str
    cells: Any = None
    warnings: list[str] = field(default_factory=list)


def share_of_cells(values: Values, chosen: np.ndarray) -> float:
    """Return the share of the non-missing cells that hold one of the `chosen` distinct values."""
    return float(values.counts[chosen].sum() / max(values.counts[values.present].sum(), 1))


def read_typed_numbers(name: str, cells: pd.Series, declared: bool) -> Reading:
    """Read a column that already has a numeric dtype."""
    raw = cells.to_numpy(np.float64, na_value=np.nan)
    reading = read_numbers(Column(name, "number"), finite(raw), declared, cells)
    if reading.column and (n_infinite := int(np.isnan(reading.cells).sum() - np.isnan(raw).sum())):
        reading.warnings.append(
            f"Column '{name}' has infinite values ({n_infinite:,}), which count as missing."
        )
    return reading


def read_values(column: Column, values: Values, declared: bool, cells: pd.Series) -> Reading:
    """Parse a column of text as its kind, and warn of values that do not fit."""
    if column.kind == "category":
        return read_categories(column, values, declared)
    parsed = column.parse(values)
    reading = read_numbers(column, parsed[values.codes], declared, cells)
    if column.kind == "number" and reading.column:
        reading.warnings += _detection_limit_warnings(column.name, values, parsed) + _percent_warnings(
            column, values, parsed
        )
    stray = np.flatnonzero(values.present & np.isnan(parsed))
    if stray.size and (reading.column or np.isnan(parsed).all()):
        examples = ", ".join(repr(tidy(values.spellings[place])[:20]) for place in stray[:3])
        reading.warnings.append(
            f"Column '{column.name}' is read as {column.kind}. Other values in it "
            f"({values.counts[stray].sum():,}, such as {examples}) count as missing. If it holds categories, "
            "name it in dataset.categories."
        )
    if column.kind == "date":
        short = parsed[notation.has_short_year(values.texts) & ~np.isnan(parsed)]
        if short.size and np.ptp(short) > _SUSPECT_SPAN_DAYS:
            reading.warnings.append(
                f"Column '{column.name}' has two-digit years, which are read as {notation.FIRST_YEAR} to "
                f"{notation.FIRST_YEAR + 99} and reach both ends of that span. Some may lie a century off: "
                "save them with four digits."
            )
    return reading


def _detection_limit_warnings(name: str, values: Values, parsed: np.ndarray) -> list[str]:
    places = np.flatnonzero((values.measured != values.texts).to_numpy(bool) & ~np.isnan(parsed))
    if not places.size:
        return []
    examples = ", ".join(repr(tidy(values.spellings[place])) for place in places[:3])
    return [
        f"In column '{name}', {values.counts[places].sum():,} values are limits of detection, such as "
        f"{examples}. Each is read as the limit itself."
    ]


def _percent_warnings(column: Column, values: Values, parsed: np.ndarray) -> list[str]:
    """Warn where a column in percent also has bare numbers that look like shares."""
    bare = parsed[~values.texts.str.endswith("%").to_numpy(bool) & ~np.isnan(parsed)]
    if column.unit != "%" or not bare.any() or np.abs(bare).max() > 1:
        return []
    return [
        f"Column '{column.name}' is in percent, and also has bare numbers such as {bare.max():g}, which are "
        f"read as {bare.max():g}%. If they are shares, format them as percent."
    ]


def read_numbers(column: Column, numbers: np.ndarray, declared: bool, raw: pd.Series) -> Reading:
    """Finish a column of parsed numbers: leave it out, or keep it as numbers, dates, yes/no or codes.

    A column that the user has `declared` keeps its kind, and is left out only if it is empty.
    """
    known = numbers[~np.isnan(numbers)]
    distinct = pd.unique(known)
    if not known.size:
        return Reading(None, "empty")
    if len(distinct) == 1 and len(known) == len(numbers) and not declared:
        return Reading(None, "the same in every row")
    details = []
    if column.kind == "number" and not declared:
        if len(distinct) == 2 and set(distinct) == {0, 1}:
            column = replace(column, kind="yes/no")
        elif guards.is_number_identifier(column.name, distinct, len(known)):
            return _left_out_as_identifier(column.name, len(distinct), len(known), "dataset.bounds")
        elif guards.are_codes(column.name, distinct):
            return read_categories(Column(column.name, "category"), Values(raw), False)
    if column.decimal == ",":
        details.append("decimal comma (dataset.decimal)")
    if column.unit:
        details.append(f"in {column.unit}")
    cells: Any = numbers + 0.0  # -0.0 would hash apart from 0.0
    if column.kind == "date":
        details.append(f"as days; {column.date_order} where the year comes last (dataset.date_order)")
        cells = DATE_ORIGIN + np.round(numbers * 86_400).astype("timedelta64[s]")
    return Reading(column, "; ".join([*details, _missing_count(len(numbers) - len(known))]), cells)


def _missing_count(count: int) -> str:
    return f"{count:,} missing" if count else "none missing"


def _left_out_as_identifier(name: str, distinct: int, rows: int, key: str) -> Reading:
    grouping = f" If it names a patient, set dataset.group_column={name}." if distinct < 0.95 * rows else ""
    warning = (
        f"Column '{name}' looks like an identifier ({distinct:,} different values in {rows:,} rows), and is "
        f"left out.{grouping} To keep it as a feature, name it in {key}."
    )
    return Reading(None, "an identifier, or free text", warnings=[warning])


def read_categories(column: Column, values: Values, declared: bool) -> Reading:
    """Read a column as categories, or leave it out if it is empty, constant or an identifier."""
    name = column.name
    codes, levels = pd.factorize(np.where(values.keys == "", np.nan, values.keys), sort=True)
    rows = int(values.counts[codes >= 0].sum())
    if not rows:
        return Reading(None, "empty")
    if len(levels) == 1 and rows == len(values.codes) and not declared:
        return Reading(None, "the same in every row")
    warnings = [] if declared else _mixed_warnings(name, values)
    if not declared and guards.is_text_identifier(name, len(levels), rows):
        if warnings:
            return Reading(None, "numbers mixed with words", warnings=warnings)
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
    if not declared and guards.is_named_id(name) and len(levels) > guards.FEW_CODES:
        warnings.append(
            f"Column '{name}' is named like an identifier, but has only {len(levels)} values, and is read as "
            f"categories. If it names a patient, set dataset.group_column={name}."
        )
    cells = pd.Categorical.from_codes(codes[values.codes], pd.Index(levels, dtype=object))
    return Reading(
        column,
        f"{detail}; {_missing_count(len(cells) - rows)}",
        cells,
        warnings + _merged_warnings(name, values),
    )


def _merged_warnings(name: str, values: Values) -> list[str]:
    """Warn where codes such as 250.1 and 250.10, which can mean two things, are read as one."""
    first: dict[str, str] = {}
    for key, spelling in zip(values.keys, map(tidy, values.spellings), strict=True):
        if re.fullmatch(r"[-\d.,]*\d", spelling) and first.setdefault(key, spelling) != spelling:
            return [
                f"In column '{name}', '{first[key]}' and '{spelling}' are the same number, and are read as "
                "one category. If they are different codes, put a letter before each."
            ]
    return []


def _mixed_warnings(name: str, values: Values) -> list[str]:
    """Warn where a column of categories holds many numbers among its words."""
    is_number = ~np.isnan(Column(name, "number").parse(values, limits=False))
    if not 0.2 <= (share := share_of_cells(values, is_number)) < 1:
        return []
    example = tidy(values.spellings[(values.present & ~is_number).argmax()])[:20]
    return [
        f"Column '{name}' mixes numbers ({share:.0%}) with words such as {example!r}, and is not read as "
        "numbers. To read it so, with the words as missing, give its range in dataset.bounds. If the "
        "word looks garbled, set dataset.encoding."
    ]
