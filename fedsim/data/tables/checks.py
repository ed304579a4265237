"""The checks of a table that has been read: each column by itself, between sites, and against the outcome."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from fedsim.data.doubts import Doubt, Note, Question
from fedsim.data.tables import persons, site_codes, site_units, survival_guards
from fedsim.data.tables.cells import Column, Values, canonical, days
from fedsim.data.tables.cleaning import CleanTable
from fedsim.data.tables.notation import singular
from fedsim.data.tables.outcome_guards import outcome_questions
from fedsim.data.tables.readings import IDENTIFIER, Reading, merged_codes
from fedsim.data.tables.value_checks import Numbers
from fedsim.tasks.classification import Classification
from fedsim.tasks.survival import Survival
from fedsim.tasks.task import Task
from fedsim.wording import listed


@dataclass(frozen=True)
class Checks:
    """`frame` has the cells of the usable rows, and `rows` their parsed features.

    `ranged` are the columns for which the user gives bounds, and `times` those of `dataset.time_column`.
    """

    table: CleanTable
    frame: pd.DataFrame
    readings: Mapping[str, Reading]
    rows: pd.DataFrame
    task: Task
    targets: np.ndarray
    sites: np.ndarray | None
    site_names: Sequence[str]
    ranged: Collection[str]
    times: Reading | None

    def doubts(self, groups: np.ndarray | None) -> Iterator[Doubt]:
        """Make every check. `groups` are the rows that stay together."""
        named = self.table.named
        between_sites = list(self._between_sites())
        differing = {doubt.column for doubt in between_sites if isinstance(doubt, Question)}
        for name, numbers in self._numeric_columns.items():
            if self.table.missing.get(name) != []:  # An empty list says that a column has none.
                yield from numbers.missing_codes()
            if name not in differing:
                yield from self._odd_values(name, numbers)
        yield from between_sites
        yield from (of_persons := self._persons(groups))
        # A person's id gives the outcome away, but to drop it would hide the leak and not end it.
        features = self.rows.drop(columns=[question.column for question in of_persons], errors="ignore")
        yield from outcome_questions(named.target, self.task, features, self.targets)
        if isinstance(self.task, Survival):
            yield from survival_guards.zero_time_questions(named.target, self.targets)
            yield from survival_guards.interval_questions(named.target, self.rows, self.targets, groups)
        if named.client is not None:
            yield from merged_codes(named.client, Values(self.frame[named.client]))
        if named.group is not None:
            yield from persons.rounded_id_questions(named.group, self.frame[named.group])

    def _persons(self, groups: np.ndarray | None) -> list[Question]:
        named = self.table.named
        roles = filter(None, (named.target, named.event, named.client, named.group))
        others = self.frame.drop(columns=list(roles))
        features = {} if named.group else self.readings
        identifiers = [name for name, reading in features.items() if reading.detail == IDENTIFIER]
        unnamed = list(filter(self._may_be_id, features))
        return list(persons.person_questions(others, identifiers, unnamed, self.rows, self.sites, groups))

    @cached_property
    def _numeric_columns(self) -> dict[str, Numbers]:
        """The outcome, the features and the time column, as far as they hold numbers or dates."""
        named, parsed = self.table.named, {}
        for name in filter(None, (named.target, named.event)):
            if name == named.target and not isinstance(self.task, Classification):
                numbers = self.targets.reshape(len(self.targets), -1)[:, 0]
            else:
                values = Values(self.frame[name])
                numbers = Column(name, "number").parse(values, limits=False)[values.codes]
            parsed[name] = Numbers(name, numbers, self.frame[name])
        readings = {**self.readings, **({named.time: self.times} if named.time and self.times else {})}
        for name, reading in readings.items():
            if reading.column and reading.column.kind in ("number", "date"):
                is_date = reading.column.kind == "date"
                numbers = days(pd.Series(reading.cells)) if is_date else np.asarray(reading.cells)
                parsed[name] = Numbers(name, numbers, self.frame[name], is_date)
        return parsed

    def _odd_values(self, name: str, numbers: Numbers) -> list[Question]:
        """Ask if a feature holds codes; or else about its far values, which among codes mean nothing."""
        if name in self.rows and name not in self.ranged and (codes := list(numbers.unordered_codes())):
            return codes
        if name == self.table.named.target and isinstance(self.task, Classification):
            return []
        return [] if self._is_misread(name) else list(numbers.far_values())

    def _is_misread(self, name: str) -> bool:
        """Tell whether a column's numbers are in doubt already, so that it is too early to compare them."""
        return name in self.readings and any(
            isinstance(doubt, Question) for doubt in self.readings[name].doubts
        )

    def _may_be_id(self, name: str) -> bool:
        """Tell whether a column has many labels or whole numbers, each in a few rows."""
        reading = self.readings[name]
        if reading.detail == IDENTIFIER:
            distinct = self.frame[name].nunique()
        elif reading.column and reading.column.kind == "category":
            distinct = len(reading.cells.categories)
        elif name in self._numeric_columns and not self._numeric_columns[name].is_date:
            values = self._numeric_columns[name].values
            distinct = 0 if (values % 1).any() else len(values)
        else:
            return False
        return persons.may_name_persons(distinct, len(self.frame))

    def _between_sites(self) -> Iterator[Doubt]:
        """Compare the sites' codes and units, column by column."""
        if (sites := self.sites) is None or len(self.site_names) < 2:
            return
        named = self.table.named
        positions = np.split(np.argsort(sites, kind="stable"), np.bincount(sites).cumsum()[:-1])
        by_site = dict(zip(self.site_names, positions, strict=True))
        yield from never_recorded(self.rows, sites, self.site_names)
        coded = named.target if isinstance(self.task, Classification) else named.event
        for name in filter(None, dict.fromkeys((named.target, named.event, *self.rows))):
            numbers = self._numeric_columns.get(name)
            if name == coded:
                codes: pd.Categorical | None = site_codes.outcome_codes(self.frame[name])
            elif (numbers and numbers.is_date) or self._is_misread(name):
                continue
            else:
                codes = site_codes.as_codes(numbers.without_codes if numbers else self.rows[name])
            questions: list[Question] = []
            if codes is not None and len(codes.categories):
                are_numbers = numbers is not None and name != coded
                labels = self.targets.reshape(len(sites), -1)[:, -1]
                positive = list(codes[labels == 1].unique()) if name == coded else None
                questions += site_codes.code_questions(
                    name, codes, are_numbers, sites, self.site_names, positive
                )
            if numbers and name != coded and not questions:
                is_time = name == named.target and isinstance(self.task, Survival)
                values = numbers.without_codes
                sizes = {
                    site: site_units.Magnitude.of(values[rows], self.targets[rows, 1] if is_time else None)
                    for site, rows in by_site.items()
                }
                questions += site_units.unit_questions(name, sizes, is_time)
                questions += () if is_time else site_units.constant_questions(name, sizes)
            yield from questions


def stated_unit_questions(stated: Mapping[str, str], declared: Mapping[str, str]) -> Iterator[Question]:
    """Ask about columns whose cells state another unit than `dataset.units` does."""
    for name, unit in declared.items():
        if stated.get(name) and singular(stated[name]) != singular(canonical(unit)):
            seen = f"'{name}' is in {stated[name]}, and the study takes it in {unit}."
            yield Question(
                name, seen, f"If they differ, convert it: dataset.convert={{{name}:[FACTOR,OFFSET]}}"
            )


def never_recorded(rows: pd.DataFrame, sites: np.ndarray, site_names: Sequence[str]) -> Iterator[Note]:
    """Tell of the columns that a site never recorded."""
    for name in rows.columns:
        recorded = np.bincount(sites, rows[name].notna().to_numpy(), len(site_names))
        if never := [site for site, count in zip(site_names, recorded, strict=True) if not count]:
            yield Note(
                name, f"'{name}' is never recorded at {listed(never)}, which a model can tell from the gap."
            )
