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
from fedsim.data.doubts import COPIES, Doubt, Note, Question
from fedsim.data.encoding.bounds import bounds_questions, check_bounds, declared_part
from fedsim.data.encoding.table_fitting import SCHEMA_NOTE, TablePreparation
from fedsim.data.outcome import Outcome, check_task
from fedsim.data.subgroups import subgroups_of
from fedsim.data.tables import roles
from fedsim.data.tables.cells import as_list, as_text, canonical
from fedsim.data.tables.checks import Checks, stated_unit_questions
from fedsim.data.tables.cleaning import CleanTable, after_repairs, cleaned
from fedsim.data.tables.columns import Notation, read_by_itself, read_columns, times_of
from fedsim.data.tables.declared import from_frame
from fedsim.data.tables.files import check_file, read_file
from fedsim.data.tables.missing_codes import check_missing
from fedsim.data.tables.names import find_columns
from fedsim.data.tables.raw_table import ROWS, FileOptions, RawTable
from fedsim.data.tables.readings import CONSTANT_COLUMN, Reading, read_constant
from fedsim.data.tables.repairs import check_repairs, renamed
from fedsim.data.tables.survival_guards import gap_questions
from fedsim.data.tables.twins import groups_of_copies, twins_question
from fedsim.errors import DataError, SettingsError
from fedsim.keys import AGREED, NOT_YET, Decides, Only, Place, key
from fedsim.tasks.task import Task

_ALL = Decides.ALL_MODELS
_MARKS = {"point": ".", "comma": ",", ".": ".", ",": ","}
_DELIMITERS = {"comma": ",", "semicolon": ";", "tab": "\t", "\\t": "\t", "space": " ", "pipe": "|"}


@dataclass(frozen=True, eq=False)
class Table:
    """Your own table, for `Experiment(dataset=...)`.

    A run reads each column as a number, yes/no, a date or a category, and leaves out empty and constant
    columns and identifiers. Letter case and spaces do not matter in names. Where a doubt could change the
    result, the run stops before training with a question, and names the arguments that answer it.
    docs/tables.md has the rules.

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
    confirm : column name or list of them, default=None
        Columns that are right as they stand. It answers every question about them.
    features : column name or list of them, default=None
        The only columns to use as inputs. None takes all that have no other role.
    rename : mapping, default=None
        New names by old name, such as `{"SBP": "sysbp"}`. All other arguments use the new ones.
    recode : mapping, default=None
        New values by column and old value, such as `{"sex": {1: "M", 2: "F"}}`. For one site's rows,
        `{"sex": {"north": {1: "M", 2: "F"}}}`.
    convert : mapping, default=None
        A factor and an offset by column, such as `{"weight": [0.4536, 0]}`. For one site's rows,
        `{"weight": {"north": [0.4536, 0]}}`.
    units : mapping, default=None
        By column, the unit that its numbers should have, such as `{"weight": "kg"}`. Cells that state
        another raise a question.
    competing : value or list of values, default=None
        For survival, the values of `event` that end a row's chance of the event, such as death from another
        cause. Risks are then cumulative incidences.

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
    time_column: Hashable | None = key(None, _ALL, Only(None, NOT_YET))
    subgroups: Hashable | Collection[Hashable] | None = key(None, _ALL, AGREED)
    missing: Hashable | Collection[Hashable] | Mapping[str, Collection[Hashable]] | None = key(
        None, _ALL, AGREED
    )
    confirm: Hashable | Collection[Hashable] | None = key(None, _ALL, AGREED)
    features: Hashable | Collection[Hashable] | None = key(None, _ALL, Place.DRAFT)
    rename: Mapping[Any, str] | None = key(None, _ALL, Place.SITE)
    recode: Mapping[str, Mapping[Any, Any]] | None = key(None, _ALL, Place.SITE)
    convert: Mapping[str, Sequence[float] | Mapping[Any, Sequence[float]]] | None = key(
        None, _ALL, Place.SITE
    )
    units: Mapping[str, str] | None = key(None, Decides.NOTHING, AGREED)
    competing: Hashable | Collection[Hashable] | None = key(None, _ALL, AGREED)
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
        check_repairs(vars(self))
        if self.units is not None and not (
            isinstance(self.units, Mapping) and all(isinstance(unit, str) for unit in self.units.values())
        ):
            raise SettingsError(
                f"dataset.units must give units by column, as in {{weight:kg}}; not {self.units!r}."
            )
        check_task(
            self.task,
            self.event is not None,
            self.horizon,
            self.positive is not None,
            bool(as_list(self.competing)),
        )

    @property
    def _file_options(self) -> FileOptions:
        encoding = None if self.encoding is None else str(self.encoding)
        delimiter = None if self.delimiter is None else str(self.delimiter)
        return FileOptions(encoding, _DELIMITERS.get(delimiter or "", delimiter), self.sheet, self.header_row)

    def load(self, seed: int, clients: int | None) -> Dataset:
        if isinstance(self.path, pd.DataFrame):
            return self._build(self._clean(from_frame(self.path, "The DataFrame")), None)
        assert self.path is not None
        file, target = check_file(self.path), as_text(as_list(self.target)[0])
        old_names = [
            old for old, new in (self.rename or {}).items() if canonical(as_text(new)) == canonical(target)
        ]
        digest, wanted = sha256(file), [target, *map(as_text, old_names)]
        return cached(
            lambda: self._build(self._clean(read_file(file, self._file_options, wanted)), digest),
            self,
            digest,
        )

    def _clean(self, raw: RawTable) -> CleanTable:
        notation = Notation(_MARKS.get(self.decimal or ""), self.date_order, raw.delimiter)
        return cleaned(raw, *self._named(renamed(raw.frame, self.rename or {})), notation)

    def _named(self, frame: pd.DataFrame) -> tuple[pd.DataFrame, dict[str, Any]]:
        """Give the cells under their final names, and the keys that hold for them. A real site's differ."""
        return frame, vars(self)

    def _build(self, table: CleanTable, digest: str | None) -> Dataset:
        """Read the outcome, the sites, the groups and the features, and check them."""
        named, notation, doubts = table.named, table.notation, list(table.doubts)
        target, client, event, time = named.target, named.client, named.event, named.time
        if event is not None:
            doubts += gap_questions(table.frame, target, event)
        frame = named.usable_rows(table.frame, notation, doubts)
        bounds = _by_column(frame, "bounds", self.bounds)
        declared = target in (*named.categories, *table.categories)
        outcome = Outcome(
            frame,
            target,
            task=self.task,
            event=event,
            horizon=self.horizon,
            positive=as_list(self.positive),
            declared=declared,
            bounds=bounds.get(target),
            notation=notation,
            labels=table.labels.get(event or target, {}),
            competing=as_list(self.competing),
        )
        task, targets, of_outcome = self._read_outcome(outcome)
        groups = named.groups(frame, doubts)
        sites, site_names = (None, ()) if client is None else roles.read_sites(frame[client], groups, doubts)
        others = named.described(list(frame.columns), task, targets, groups, site_names)

        # Two declared codes that mean yes and no give the same model either way.
        nominal = [name for name in table.categories if name in frame and not roles.is_yes_no(frame[name])]
        features = frame.drop(columns=list(others))
        readings = self._read_columns(features, notation, {*named.categories, *nominal}, bounds)
        columns = tuple(reading.column for reading in readings.values() if reading.column)
        if not columns:
            reasons = "".join(f" '{name}': {r.detail}." for name, r in list(readings.items())[:10])
            raise DataError(f"The table has no column left to learn '{target}' from.{reasons} Add features.")
        rows = pd.DataFrame({column.name: readings[column.name].cells for column in columns})
        public = {c.name: declared_part(c, bounds[c.name]) for c in columns if c.name in bounds}

        doubts += of_outcome + [doubt for reading in readings.values() for doubt in reading.doubts]
        if COPIES in named.confirm:
            doubts.append(Note(ROWS, "Confirmed: equal rows are different patients."))
        elif (joined := groups_of_copies(rows, targets, sites, groups)) is not None:
            doubts.append(twins_question(target, groups, joined))
            groups = self._with_copies(groups, joined, doubts)
        times = None if time is None else read_by_itself(frame, time, notation)
        doubts += Checks(
            table, frame, readings, rows, task, targets, sites, site_names, bounds, times
        ).doubts(groups)
        units = {column.name: column.unit for column in columns} | {target: table.target_unit}
        doubts += [
            *bounds_questions(public, rows),
            *stated_unit_questions(units, _by_column(frame, "units", self.units)),
        ]
        described = others | {
            n: (r.column.kind if r.column else "left out", r.detail) for n, r in readings.items()
        }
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
            target=target,
            groups=groups,
            times=None if time is None else times_of(frame, time, notation),
            subgroups={
                name: subgroups_of(frame[name], readings.get(name) or read_by_itself(frame, name, notation))
                for name in named.subgroups
            },
            file_sha256=digest,
            spellings={c.name: roles.spellings(frame[c.name]) for c in columns if c.kind == "category"}
            | {c.name: roles.yes_no_spellings(frame[c.name]) for c in columns if c.kind == "yes/no"},
            for_new_rows=self._for_new_rows(table, rows),
            reading=_reading(table, described, doubts),
            questions=tuple(after_repairs(question, table) for question in _open_questions(doubts, named)),
            given=self._given(table),
        )

    def _read_outcome(self, outcome: Outcome) -> tuple[Task, np.ndarray, list[Doubt]]:
        return outcome.read()

    def _read_columns(
        self, frame: pd.DataFrame, notes: Notation, categories: Collection[str], bounds: Mapping[str, Any]
    ) -> dict[str, Reading]:
        """Read the features, and keep a constant one that was asked for: a stored model may need it.

        A real site reads its columns, and its outcome, as its study says.
        """
        readings = read_columns(frame, notes, categories, bounds)
        for name, reading in readings.items():
            if self.features is not None and reading.detail == CONSTANT_COLUMN:
                readings[name] = read_constant(name, frame[name])
        return readings

    def _with_copies(
        self, groups: np.ndarray | None, joined: np.ndarray, doubts: list[Doubt]
    ) -> np.ndarray | None:
        """Choose the groups of a table that has copies of rows: those that `joined` them."""
        doubts.append(Note(ROWS, f"Copies of a row stay in one fold: there are {joined.max() + 1:,} groups."))
        return joined

    def _for_new_rows(self, table: CleanTable, rows: pd.DataFrame) -> dict[str, Any]:
        """Collect what a stored run needs to read other rows as these were read."""
        by_column = {key: getattr(table, key) for key in ("missing", "labels", "recode", "convert")}
        return {
            "file": asdict(self._file_options),
            "header": sorted(table.raw.header_digests),
            "rename": {as_text(old): as_text(new) for old, new in (self.rename or {}).items()},
            "site": table.named.client,
            "site_labels": table.labels.get(table.named.client or "", {}),
            "site_recode": table.recode.get(table.named.client or "", {}),
            "gaps": [name for name in rows if rows[name].hasnans],
            **{key: {name: own[name] for name in rows if own.get(name)} for key, own in by_column.items()},
        }

    def _given(self, table: CleanTable) -> dict[str, Any]:
        """Give the keys to which answers add, by the file's own names."""
        named = table.named
        return {
            **{key: list(getattr(named, key)) for key in ("drop", "categories", "confirm")},
            "missing": table.missing,
            "recode": table.recode,
            "convert": {name: conversion["rule"] for name, conversion in table.convert.items()},
        }


def _by_column(frame: pd.DataFrame, key: str, given: Mapping[str, Any] | None) -> dict[str, Any]:
    """Spell the columns of a key that is given by column as the file does."""
    return {find_columns(frame, key, [name])[0]: value for name, value in (given or {}).items()}


def _open_questions(doubts: Sequence[Doubt], named: roles.NamedColumns) -> tuple[Question, ...]:
    """Select the questions that `dataset.confirm` does not answer. The target stands for whole rows."""
    questions = (
        replace(doubt, column=named.target) if doubt.column == ROWS else doubt
        for doubt in doubts
        if isinstance(doubt, Question)
    )
    # Two doubts with one answer are one question.
    distinct = {(question.column, str(question.answer or question.text)): question for question in questions}
    return tuple(question for question in distinct.values() if question.column not in named.confirm)


def _reading(
    table: CleanTable, described: Mapping[str, tuple[str, str]], doubts: Sequence[Doubt]
) -> tuple[dict[str, str], ...]:
    """Make the table of how the file and each column were read, with the notes and what is confirmed."""
    notes: dict[str, list[str]] = {}
    for doubt in doubts:
        if isinstance(doubt, Note):
            notes.setdefault(doubt.column, []).append(doubt.text)
        elif (table.named.target if doubt.column == ROWS else doubt.column) in table.named.confirm:
            notes.setdefault(doubt.column, []).append(f"Confirmed: {doubt.text}")
    lines = [(ROWS, choice, detail) for choice, detail in table.raw.choices.items()]
    lines += [(ROWS, "rows", " ".join(notes[ROWS]))] if ROWS in notes else []
    lines += [
        (f"(column {place})", "left out", "it has no name, like a saved index") for place in table.unnamed
    ]
    for name in table.frame.columns:
        kind, detail = described[name]
        lines.append((name, kind, f"{detail}. {' '.join(notes[name])}" if name in notes else detail))
    return tuple(dict(zip(("column", "read_as", "detail"), line, strict=True)) for line in lines)
