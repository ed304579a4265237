"""Reading a site's file as a study says: its columns with their kinds, and its classes."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedsim.data.dataset import Dataset
from fedsim.data.doubts import Doubt, Note, Question
from fedsim.data.encoding.table_fitting import TablePreparation
from fedsim.data.outcome import Outcome
from fedsim.data.tables.cells import Column, Values, as_list, as_text, canonical, key_of, tidy
from fedsim.data.tables.cleaning import CleanTable
from fedsim.data.tables.columns import Notation, read_columns
from fedsim.data.tables.readings import Reading
from fedsim.errors import DataError
from fedsim.sites.codes import value_questions
from fedsim.sites.description import SiteRows, SiteTable, at_one_site, cells_read, site_rows
from fedsim.sites.design import declared_table
from fedsim.sites.study_file import StudyFile
from fedsim.sites.subgroups import agreed_subgroups
from fedsim.tasks.classification import Classification
from fedsim.tasks.registry import stored_task
from fedsim.tasks.task import Task

_MOSTLY, _NEARLY_ALL = 0.8, 0.95
_FEW_ROWS = 4


@dataclass(frozen=True, eq=False)
class _AsAgreed(SiteTable):
    """A site's table, read with the study's columns and classes.

    A column that is empty or constant here stays, since it is not at other sites.
    """

    study_file: StudyFile = field(kw_only=True)

    def _named(self, frame: pd.DataFrame) -> tuple[pd.DataFrame, dict[str, Any]]:
        """Spell the columns' names as the study does."""
        agreed = {canonical(name): name for name in self.study_file.used_columns}
        names = [agreed.get(canonical(as_text(name)), name) for name in frame.columns]
        if lacking := [name for name in agreed.values() if name not in names]:
            raise DataError(
                f"The file lacks columns of the study: {', '.join(map(repr, lacking))}. If it has them under "
                f'other names, give "dataset.rename={{OLD:{lacking[0]}}}".'
            )
        return super()._named(frame.set_axis(names, axis=1))

    def _build(self, table: CleanTable, digest: str | None) -> Dataset:
        """Build the data set without the rows of other classes, and hold it against the study's values."""
        usable, other = table, np.zeros(len(table.frame), bool)
        if self.study_file.target_values:
            usable, other = self._with_study_classes(table)
        rows = site_rows(super()._build(usable, digest), table, np.flatnonzero(other).tolist())
        declared = {
            name: own for name, own in self.study_file.values.items() if name not in table.named.confirm
        }
        questions = (*value_questions(rows.coded, declared, self.study_file.columns), *rows.questions)
        # Which columns have gaps at other sites is not known here, but the model's inputs show it.
        for_new_rows = {key: value for key, value in rows.for_new_rows.items() if key != "gaps"}
        return replace(rows, questions=questions, for_new_rows=for_new_rows)

    def _with_study_classes(self, table: CleanTable) -> tuple[CleanTable, np.ndarray]:
        """Leave out the rows whose class is not among the study's, and mark them."""
        target, doubts = table.named.target, list(table.doubts)
        values = Values(table.frame[target])
        known = np.isin(values.keys, ["", *map(key_of, self.study_file.target_values)])
        if self.positive is not None:  # Any other value is negative, but for a placeholder such as "-".
            known |= values.present
        if (other := ~known[values.codes]).all():
            raise DataError(f"No row has one of the study's classes of '{target}'. Describe the file again.")
        if other.any():
            example = tidy(values.spellings[values.codes[other.argmax()]])
            seen = f"{other.sum():,} rows have none of the study's classes of '{target}', and are left out."
            seen += f" One has {example!r}."
            many = values.counts[~known & values.present].sum() > max(
                _FEW_ROWS, (1 - _NEARLY_ALL) * len(other)
            )
            doubts.append(
                Question(target, seen, "To keep them, use dataset.recode") if many else Note(target, seen)
            )
        # Or other rows' labels would decide whether "none" is a class.
        named = replace(table.named, categories=[*table.named.categories, target])
        return replace(table, frame=table.frame[~other], named=named, doubts=doubts), other

    def _read_outcome(self, outcome: Outcome) -> tuple[Task, np.ndarray, list[Doubt]]:
        """Read the targets of the study's task, with the classes numbered as at every site."""
        agreed, values = stored_task(self.study_file.task), self.study_file.target_values
        with cells_read(outcome.frame):
            if not isinstance(agreed, Classification):
                return agreed, *at_one_site(outcome).read()[1:]
            # With all sites' values in front, the classes get the same numbers everywhere.
            cells = pd.DataFrame({outcome.name: [*values, *outcome.cells]}, dtype=object)
            whole = replace(outcome, frame=cells, labels={}, declared=False, one_site=True)
            task, targets, doubts = whole.read()
        if len(classes := task.to_json()["classes"]) != len(agreed.classes):
            raise DataError(f"The values of '{outcome.name}' do not make the study's classes.")
        keys, agreed_keys = ([key_of(name) for name in names] for names in (classes, agreed.classes))
        if sorted(keys) == sorted(agreed_keys):  # The study may have them in the order of a file's codes.
            targets = np.array([agreed_keys.index(key) for key in keys])[targets]
        return agreed, targets[len(values) :], doubts

    def _read_columns(
        self, frame: pd.DataFrame, notes: Notation, categories: Collection[str], bounds: Mapping[str, Any]
    ) -> dict[str, Reading]:
        """Read the study's columns as the kinds that it gives them, and leave out the rest."""
        kinds = self.study_file.columns
        of_kind = {kind: [name for name in kinds if kinds[name] == kind] for kind in ("category", "number")}
        ranges: dict[str, Sequence[Any]] = dict.fromkeys(of_kind["number"], (0, 1))  # A range makes a number.
        with cells_read(frame):
            readings = read_columns(frame[list(kinds)], notes, of_kind["category"], ranges)
        for name, reading in readings.items():
            if reading.column is None or reading.column.kind != kinds[name]:
                readings[name] = _as_kind(Column(name, kinds[name]), frame[name], reading)
        return readings | {name: Reading(None, "not in the study") for name in frame if name not in kinds}


def _as_kind(column: Column, cells: pd.Series, reading: Reading) -> Reading:
    """Read a column as the study's kind, where by itself it would be read as another or left out."""
    if column.kind == "category":
        return Reading(column, reading.detail, pd.Categorical([None] * len(cells)))
    values = Values(cells)
    numbers = column.numbers(cells)
    if np.isfinite(numbers).sum() < _MOSTLY * values.counts[values.present].sum():
        raise DataError(f"The study reads column '{column.name}' as {column.kind}, which it is not here.")
    return Reading(column, reading.detail, cells.to_numpy() if column.kind == "date" else numbers)


def _merged_missing_codes(study_file: StudyFile, *given: Any) -> dict[str, list[Any]]:
    """Merge the study's codes for missing values with the site's own, by column."""
    codes: dict[str, list[Any]] = {}
    columns = [name for name in study_file.used_columns if name != study_file.table.get("group_column")]
    for missing in given:
        for name, column_codes in (
            missing if isinstance(missing, Mapping) else dict.fromkeys(columns, missing)
        ).items():
            codes.setdefault(canonical(name), []).extend(as_list(column_codes))
    return codes


def read_as_agreed(
    study_file: StudyFile, file: Path, reading: Mapping[str, Any]
) -> tuple[SiteRows, dict[str, Column]]:
    """Read a site's file as the study says, and return its rows and each column's notation.

    `reading` has the site's own keys.
    """
    keys = study_file.table | dict(reading)
    if "missing" in reading and "missing" in study_file.table:
        keys["missing"] = _merged_missing_codes(study_file, study_file.table["missing"], reading["missing"])
    keys["positive"] = as_list(keys.get("positive")) or None
    task = stored_task(study_file.task).name
    keys["confirm"] = [*as_list(study_file.table.get("confirm")), *as_list(reading.get("confirm"))]
    keys.pop("subgroups", None)  # The study file divides them, and not this file's values.
    rows = _AsAgreed(path=file, task=task, **keys, study_file=study_file).load(0, None)
    declared = declared_table(study_file)
    assert isinstance(rows, SiteRows) and isinstance(rows.preparation, TablePreparation)
    notation = {column.name: column for column in rows.preparation.columns}
    assert isinstance(rows.rows, pd.DataFrame)
    rows = replace(rows, subgroups=agreed_subgroups(study_file, rows.rows))
    return replace(rows, preparation=declared.preparation, site_names=declared.site_names), notation
