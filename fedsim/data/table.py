"""A user's own table."""

import os
import re
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from fedsim import validation
from fedsim.data.cache import cached, sha256
from fedsim.data.dataset import Dataset
from fedsim.data.encoding.bounds import bounds_warnings, check_bounds, declared_part
from fedsim.data.encoding.table_fitting import SCHEMA_NOTE, TablePreparation
from fedsim.data.outcome import Outcome, check_task
from fedsim.data.subgroups import subgroups_of
from fedsim.data.tables import guards, roles
from fedsim.data.tables.cells import Column, Values, as_list, as_text, key_of
from fedsim.data.tables.columns import Notation, read_by_itself, read_columns, times_of
from fedsim.data.tables.declared import from_frame
from fedsim.data.tables.files import check_file, read_file
from fedsim.data.tables.missing_codes import (
    check_missing,
    code_warnings,
    codes_by_column,
    unused_code_warnings,
    without_codes,
)
from fedsim.data.tables.names import find_columns, labelled, whole_labels, with_names
from fedsim.data.tables.outcome_guards import outcome_warnings
from fedsim.data.tables.outliers import outlier_warnings
from fedsim.data.tables.raw_table import FileOptions, RawTable
from fedsim.data.tables.readings import Reading
from fedsim.errors import DataError, SettingsError
from fedsim.keys import AGREED, Decides, Only, Place, key
from fedsim.tasks.classification import Classification
from fedsim.tasks.task import Task

_ALL, _NOT_YET = Decides.ALL_MODELS, Only(None, "only simulations have it")
_MARKS = {"point": ".", "comma": ",", ".": ".", ",": ","}
_DELIMITERS = {"comma": ",", "semicolon": ";", "tab": "\t", "\\t": "\t", "space": " ", "pipe": "|"}


@dataclass(frozen=True, eq=False)
class Table:
    """Your own table, for `Experiment(dataset=...)`.

    A run reads each column as a number, yes/no, a date or a category, and leaves out empty and constant
    columns and identifiers. Letter case and spaces do not matter in names. docs/tables.md has the rules.

    Parameters
    ----------
    path : path or DataFrame
        A CSV, Excel, Parquet, Stata, SPSS, SAS or ARFF file, packed or not; or the table itself.
    target : column name
        The column to predict: classes, a number, or with `event` a time.
    positive : value or list of values, default=None
        The target's positive values; all others are negative. With None the classes are in sorted order, and
        the second of two is positive. With `event`, that column's values which mean the event.
    drop : column name or list of them, default=None
        Columns to leave out.
    client_column : column name, default=None
        Each row's site. It sets the clients, and is not a feature.
    group_column : column name, default=None
        Each row's group, such as its patient. A group stays in one fold and on one client.
    encoding : str, default=None
        The text encoding, such as "cp1250". None detects UTF-8, UTF-16 and Windows-1252.
    sheet : str or int, default=None
        The Excel sheet's name, or its number from 1. None takes the one that has the target.
    bounds : mapping, default=None
        By column, a public `[low, high]` or list of categories, which privacy uses at no cost in ε.
    categories : column name or list of them, default=None
        Columns to read as categories, though they look like numbers.
    delimiter : str, default=None
        One character, or "comma", "semicolon", "tab", "pipe" or "space". None detects the first four.
    header_row : int, default=None
        The row that holds the column names, from 1. None takes the one that has the target.
    decimal : {"point", "comma"}, default=None
        The decimal mark. None infers it from the values.
    date_order : {"dmy", "mdy"}, default=None
        How to read dates like 01/02/2024. None infers it from the values.
    task : {"auto", "classification", "regression", "survival"}, default="auto"
        What is predicted. "auto" reads a target of many different numbers as regression.
    event : column name, default=None
        For survival, the column that says whether a row's time ended in the event, or was censored.
    horizon : float, default=None
        For survival, the time by which risks are predicted and up to which they are scored. None takes a
        round time by which most events have happened.
    time_column : column name, default=None
        Each row's date or time, by which `split="time"` orders the rows. It is not a feature.
    subgroups : column name or list of them, default=None
        Columns by whose values the scores are also given. A number is cut into bands.
    missing : list or mapping, default=None
        Codes that mean "missing", such as `[999, -9]` for all columns, or `{"age": [999]}` by column.

    Examples
    --------
    >>> import fedsim
    >>> from sklearn.datasets import load_wine
    >>> wine = fedsim.Table(load_wine(as_frame=True).frame, target="target", drop=["ash", "hue"])
    >>> run = fedsim.run(fedsim.Experiment(dataset=wine, folds=1, rounds=2, explain=None, report=False))
    >>> run.summary["classes"], len(run.summary["features"])
    (['0', '1', '2'], 11)
    """

    path: str | os.PathLike[str] | pd.DataFrame | None = key(None, _ALL, Place.SITE)
    target: Hashable | None = key(None, _ALL, AGREED)
    positive: Hashable | Collection[Hashable] | None = key(None, _ALL, AGREED)
    drop: Hashable | Collection[Hashable] | None = key(None, _ALL, Place.DRAFT)
    client_column: Hashable | None = key(None, _ALL, Place.DRAFT)
    group_column: Hashable | None = key(None, _ALL, AGREED)
    encoding: str | None = key(None, _ALL, Place.SITE)
    sheet: str | int | None = key(None, _ALL, Place.SITE)
    bounds: Mapping[str, Sequence[Hashable]] | None = key(None, _ALL, AGREED)
    categories: Hashable | Collection[Hashable] | None = key(None, _ALL, AGREED)
    delimiter: str | None = key(None, _ALL, Place.SITE)
    header_row: int | None = key(None, _ALL, Place.SITE)
    decimal: str | None = key(None, _ALL, Place.SITE)
    date_order: str | None = key(None, _ALL, Place.SITE)
    task: str = key("auto", _ALL, Place.DRAFT)
    event: Hashable | None = key(None, _ALL, AGREED)
    horizon: float | None = key(None, _ALL, Place.DRAFT)
    time_column: Hashable | None = key(None, _ALL, _NOT_YET)
    subgroups: Hashable | Collection[Hashable] | None = key(None, _ALL, _NOT_YET)
    missing: Hashable | Collection[Hashable] | Mapping[str, Collection[Hashable]] | None = key(
        None, _ALL, AGREED
    )
    name: ClassVar[str] = "table"

    def __post_init__(self) -> None:
        if not isinstance(self.path, str | os.PathLike | pd.DataFrame):
            raise SettingsError("dataset=table needs dataset.path: a CSV, TSV, Excel or Parquet file.")
        if self.target is None:
            raise SettingsError("dataset=table needs dataset.target: the name of the column to predict.")
        for role in ("target", "client_column", "group_column", "event", "time_column"):
            if len(as_list(getattr(self, role))) > 1:
                raise SettingsError(f"dataset.{role} must name one column, not {getattr(self, role)!r}.")
        if self.encoding is not None:
            try:
                "".encode(str(self.encoding))
            except (LookupError, ValueError):
                raise SettingsError(
                    f"dataset.encoding={self.encoding} is unknown. Use a name such as utf-8, cp1250 or "
                    "shift_jis."
                ) from None
        if self.delimiter is not None and not re.fullmatch(r'[^"\r\n]', self._file_options.delimiter or ""):
            raise SettingsError(
                f"dataset.delimiter must be one character, or comma, semicolon, tab, space or pipe; not "
                f"{self.delimiter!r}."
            )
        if self.header_row is not None:
            validation.whole("dataset.header_row", self.header_row)
        if self.decimal is not None:
            validation.choice("dataset.decimal", self.decimal, list(_MARKS))
        if self.date_order is not None:
            validation.choice("dataset.date_order", self.date_order, ["dmy", "mdy"])
        check_bounds(self.bounds)
        check_missing(self.missing)
        check_task(self.task, self.event is not None, self.horizon, self.positive is not None)

    @property
    def _file_options(self) -> FileOptions:
        encoding = None if self.encoding is None else str(self.encoding)
        delimiter = None if self.delimiter is None else str(self.delimiter)
        return FileOptions(encoding, _DELIMITERS.get(delimiter or "", delimiter), self.sheet, self.header_row)

    def load(self, seed: int, clients: int | None) -> Dataset:
        if isinstance(self.path, pd.DataFrame):
            return self._build(from_frame(self.path, "The DataFrame"), None)
        assert self.path is not None
        file, wanted = check_file(self.path), [as_text(name) for name in as_list(self.target)]
        digest = sha256(file)
        return cached(lambda: self._build(read_file(file, self._file_options, wanted), digest), self, digest)

    def _build(self, raw: RawTable, digest: str | None) -> Dataset:
        frame, unnamed, warnings = with_names(raw.frame)
        named = roles.NamedColumns.find(frame, vars(self))
        target, client, group, event, time = named.target, named.client, named.group, named.event, named.time
        positive, declared = as_list(self.positive), target in named.categories
        codes = codes_by_column(self.missing, frame, group)
        frame, used_codes = without_codes(frame, codes)
        warnings += unused_code_warnings(self.missing, codes, used_codes)
        # The outcome keeps its codes, whose order says which class is positive.
        labels = whole_labels(frame, raw.labels)
        outcome_labels = {name: labels.pop(name) for name in (target, event) if name and name in labels}
        frame = labelled(frame, labels)
        by_label = {key_of(label): code for code, label in outcome_labels.get(event or target, {}).items()}
        positive = [by_label.get(key_of(as_text(value)), value) for value in positive]
        for name in {client, group} & {*named.categories, *(column for column in codes if not codes[column])}:
            frame[name] = roles.literally(frame[name])
        notation = Notation(_MARKS.get(self.decimal or ""), self.date_order, raw.delimiter)
        frame = named.usable_rows(frame, notation, warnings)
        bounds = {
            find_columns(frame, "bounds", [name])[0]: bound for name, bound in (self.bounds or {}).items()
        }
        keys = (self.task, event, self.horizon, positive, declared, bounds.get(target), notation)
        task, targets, doubts = self._read_outcome(
            Outcome(frame, target, *keys), outcome_labels.get(target, {})
        )
        groups = named.groups(frame, warnings)
        sites, site_names = (
            (None, ()) if client is None else roles.read_sites(frame[client], groups, warnings)
        )
        others = named.described(task, targets, groups, site_names)

        nominal = [name for name in raw.categories if name in frame and frame[name].nunique() > 2]
        categories = {*named.categories, *nominal}
        readings = self._read_columns(frame.drop(columns=list(others)), notation, categories, bounds)
        columns = tuple(reading.column for reading in readings.values() if reading.column)
        if not columns:
            reasons = "".join(f" '{name}': {r.detail}." for name, r in list(readings.items())[:10])
            raise DataError(f"The table has no column left to learn '{target}' from.{reasons} Add features.")
        rows = pd.DataFrame({column.name: readings[column.name].cells for column in columns})

        warnings += doubts + [warning for reading in readings.values() for warning in reading.warnings]
        warnings += outcome_warnings(target, task, rows, targets)
        numbers = {column.name: readings[column.name].cells for column in columns if column.kind == "number"}
        unnamed_codes = {name: _as_numbers(frame[name]) for name in (target, event) if name} | numbers
        cleared = {name for name in codes if not codes[name]}
        warnings += code_warnings(
            {name: cells for name, cells in unnamed_codes.items() if name not in cleared}
        )
        warnings += outlier_warnings(numbers)
        if sites is not None:
            warnings += guards.site_warnings(rows, sites, site_names)
        described = others | {
            n: (r.column.kind if r.column else "left out", r.detail) for n, r in readings.items()
        }
        lines = [("(file)", choice, detail) for choice, detail in raw.choices.items()]
        lines += [
            (f"(column {place})", "left out", "it has no name, like a saved index") for place in unnamed
        ]
        lines += [(name, *described[name]) for name in frame.columns]
        public = {c.name: declared_part(c, bounds[c.name]) for c in columns if c.name in bounds}
        warnings += bounds_warnings(public, rows)
        return Dataset(
            name=self.name,
            rows=rows,
            targets=targets,
            task=task,
            features=tuple(rows.columns),
            ids=frame.index.to_numpy(np.int64),
            preparation=TablePreparation(columns, public, SCHEMA_NOTE, cuts_outliers=True),
            sites=sites,
            site_names=site_names,
            groups=groups,
            times=None if time is None else times_of(frame, time, notation),
            subgroups={
                name: subgroups_of(frame[name], readings.get(name) or read_by_itself(frame, name, notation))
                for name in named.subgroups
            },
            file_sha256=digest,
            spellings={c.name: roles.spellings(frame[c.name]) for c in columns if c.kind == "category"},
            for_new_rows={
                "file": asdict(self._file_options),
                "header": sorted(raw.header_digests),
                "missing": {name: codes[name] for name in rows if codes.get(name)},
                "labels": {name: labels[name] for name in rows if name in labels},
            },
            warnings=(*raw.warnings, *warnings),
            reading=tuple(dict(zip(("column", "read_as", "detail"), line, strict=True)) for line in lines),
        )

    def _read_outcome(
        self, outcome: Outcome, labels: Mapping[str, str]
    ) -> tuple[Task, np.ndarray, list[str]]:
        """`labels` are those that the file gives to the target's codes."""
        task, targets, warnings = outcome.read()
        if isinstance(task, Classification) and labels:
            classes = (
                ", ".join(labels.get(code, code) for code in name.split(", ")) for name in task.classes
            )
            task = replace(task, classes=tuple(classes))
        return task, targets, warnings

    def _read_columns(
        self, frame: pd.DataFrame, notes: Notation, categories: Collection[str], bounds: Mapping[str, Any]
    ) -> dict[str, Reading]:
        """A real site reads its columns, and its outcome, as its study says."""
        return read_columns(frame, notes, categories, bounds)


def _as_numbers(cells: pd.Series) -> np.ndarray:
    values = Values(cells)
    return Column("", "number").parse(values, limits=False)[values.codes]
