"""Applying what a file and the user declare of its cells: names, missing codes, labels and repairs."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from fedsim.data.doubts import Doubt, Note, Question, as_words
from fedsim.data.tables import repairs, roles
from fedsim.data.tables.cells import Values, as_list, as_text, holds_numbers, key_of, loose_key, tidy
from fedsim.data.tables.columns import Notation, number_notation
from fedsim.data.tables.missing_codes import (
    codes_by_column,
    codes_of_labels,
    unused_code_notes,
    without_codes,
)
from fedsim.data.tables.names import find_columns, labelled, whole_labels, with_names
from fedsim.data.tables.notation import CLOCK
from fedsim.data.tables.raw_table import RawTable
from fedsim.data.tables.readings import share_of_cells

_SAMPLE_ROWS = 1000


@dataclass
class CleanTable:
    """Cells that are ready to be read, and what was done to them, which new rows go through again.

    `labels`, `missing`, `recode` and `convert` are by column. `categories` are the columns that the file
    declares as such, and `unnamed` the numbers of those that have no name.
    """

    raw: RawTable
    frame: pd.DataFrame
    named: roles.NamedColumns
    notation: Notation
    unnamed: list[int]
    doubts: list[Doubt]
    missing: dict[str, list[str]]
    labels: dict[str, dict[str, str]]
    categories: list[str]
    recode: dict[str, Any] = field(default_factory=dict)
    convert: dict[str, Any] = field(default_factory=dict)
    target_unit: str = ""
    before_repairs: dict[str, pd.Series] = field(default_factory=dict)


def cleaned(raw: RawTable, frame: pd.DataFrame, keys: Mapping[str, Any], notation: Notation) -> CleanTable:
    """Clean a raw table's `frame`, whose columns have their final names, by the `keys` of `dataset=table`."""
    pairs = zip(raw.frame.columns, frame.columns, strict=True)
    new_name = {tidy(as_text(old)): tidy(as_text(new)) for old, new in pairs}
    frame, unnamed, doubts = with_names(frame)
    named = roles.NamedColumns.find(frame, keys)
    missing = codes_by_column(keys["missing"], frame, named.group)
    all_labels = {new_name.get(name, name): own for name, own in raw.labels.items()}
    by_label = codes_of_labels(missing, all_labels)
    missing = {name: [*codes, *by_label.get(name, ())] for name, codes in missing.items()}
    frame, used_codes = without_codes(frame, missing)
    used_codes |= {(name, label) for name, own in by_label.items() for label in own.values()}
    doubts = [*raw.doubts, *doubts, *unused_code_notes(keys["missing"], missing, used_codes)]
    labels = whole_labels(frame, all_labels)
    if is_number := named.event is not None or keys["task"] == "regression":
        labels.pop(named.target, None)
    frame = labelled(frame, labels)
    categories = [new_name[name] for name in raw.categories if not (is_number and name == named.target)]
    table = CleanTable(raw, frame, named, notation, unnamed, doubts, missing, labels, categories)
    for name in {named.client, named.group} & {*named.categories, *(c for c in missing if not missing[c])}:
        frame[name] = roles.literally(frame[name])
    _repair(table, keys)
    if not (as_list(keys["positive"]) and named.event is None) and named.target not in named.categories:
        _bare_target(table)
    return table


def _repair(table: CleanTable, keys: Mapping[str, Any]) -> None:
    """Recode and convert the table's columns."""
    frame = table.frame
    sites = None if table.named.client is None else frame[table.named.client]
    for given, rule in (keys["recode"] or {}).items():
        [name], count = find_columns(frame, "recode", [given]), 0
        table.before_repairs.setdefault(name, frame[name])
        for own, rows in repairs.rules_by_rows("recode", rule, sites):
            frame[name], changed = repairs.recoded(frame[name], own, rows, table.labels.get(name, {}))
            count += changed
        table.recode[name] = rule
        table.doubts.append(Note(name, f"dataset.recode changed {count:,} cells."))
    for given, rule in (keys["convert"] or {}).items():
        [name] = find_columns(frame, "convert", [given])
        table.before_repairs.setdefault(name, frame[name])
        column = number_notation(frame, name, table.notation)
        rules = repairs.rules_by_rows("convert", rule, sites)
        frame[name] = repairs.converted(frame[name], column, list(rules))
        table.convert[name] = {"rule": rule, "decimal": column.decimal, "unit": column.unit}
        table.doubts.append(Note(name, "dataset.convert has converted it."))


def after_repairs(question: Question, table: CleanTable) -> Question:
    """Restate the answer to a question about cells that were recoded or converted, for the file as it is."""
    name, answer = question.column, question.answer
    if name not in table.before_repairs:
        return question
    if codes := answer.get("missing", {}).get(name):  # Missing codes apply first.
        cells, codes = table.frame[name], pd.Series(codes)
        numbers = pd.to_numeric(cells, errors="coerce").to_numpy(float, na_value=np.nan)
        meant = cells.astype(str).isin(codes.astype(str)).to_numpy().copy()
        for code in pd.to_numeric(codes, errors="coerce").dropna():
            meant |= np.isclose(numbers, code, rtol=1e-6, atol=0)
        in_file = [as_text(cell) for cell in table.before_repairs[name][meant].unique()]
        return replace(question, answer={**answer, "missing": {name: in_file}})
    for key, given in (
        ("recode", table.recode.get(name)),
        ("convert", table.convert.get(name, {}).get("rule")),
    ):
        if given and (rule := answer.get(key, {}).get(name)) and not repairs.can_join(key, given, rule):
            remedy = (
                f"{question.remedy}, change your dataset.{key}. After it, {as_words(answer)} is still needed"
            )
            return replace(question, remedy=remedy, answer={})
    return question


def _bare_target(table: CleanTable) -> None:
    """Turn a target such as "$12.50" or "12 days" into its bare numbers, which then decide the task."""
    frame, name = table.frame, table.named.target
    if holds_numbers(frame[name]) or name in table.labels:
        return
    sample = Values(frame[name].iloc[:_SAMPLE_ROWS])
    texts = sample.texts[sample.texts != ""]
    with_digits = texts[texts.str.contains(r"\d")]
    plain = with_digits.str.fullmatch(r"-?\d+(?:[.,]\d+)?").all()
    if plain and len(set(map(key_of, texts))) == len(set(map(loose_key, texts))):  # 0.5 and 0.50 are one.
        return
    values, column = Values(frame[name]), number_notation(frame, name, table.notation)
    numbers = column.parse(values, limits=False)
    if share_of_cells(values, ~np.isnan(numbers)) >= 0.8:
        unread = (values.present & np.isnan(numbers))[values.codes]
        bare = pd.Series(numbers[values.codes], frame.index)
        frame[name] = bare.astype(object).mask(unread, frame[name].astype(object)) if unread.any() else bare
        table.target_unit = "days" if column.unit == CLOCK else column.unit
