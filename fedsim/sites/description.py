"""What a site tells the coordinator of its file before there is a study: its columns and its target.

It is the same whether nobody or a few patients have a value: what too few have is smoothed over first.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from fedsim.data.dataset import Dataset, stated_size
from fedsim.data.outcome import Outcome
from fedsim.data.table import Table
from fedsim.data.tables import roles
from fedsim.data.tables.cells import as_list, as_text, canonical
from fedsim.data.tables.columns import read_columns
from fedsim.data.tables.names import find_columns, with_names
from fedsim.data.tables.raw_table import RawTable
from fedsim.data.tables.readings import Reading
from fedsim.errors import DataError
from fedsim.sites.small_groups import group_size, without_rare_cells
from fedsim.sites.study_file import KINDS, require_printable
from fedsim.tasks.classification import Classification
from fedsim.tasks.regression import Regression
from fedsim.tasks.survival import Survival
from fedsim.tasks.task import Task
from fedsim.validation import PositiveInt

ROLES = ("target", "event", "group")
BLANK, UNUSABLE, DROPPED = "empty or constant", "identifier or free text", "dropped"
_LEFT_OUT = {"empty": BLANK, "the same in every row": BLANK, "named in dataset.drop": DROPPED}


@dataclass(frozen=True)
class Description:
    """What a site declares about its file. It holds no value of any feature.

    `columns` gives each one's kind or role, or why it is left out.

    `rows` is the file's rounded size, in groups where rows are grouped. `target_values` are the classes that
    enough rows have, and `horizon` is a round time for survival, where enough rows have the event.
    """

    site: str
    rows: PositiveInt
    columns: dict[str, str]
    task: str
    target_values: list[str]
    horizon: float | None

    def __post_init__(self) -> None:
        require_printable([self.site, self.columns, self.target_values])
        if not {"target"} <= set(self.columns.values()) <= {*KINDS, *ROLES, BLANK, UNUSABLE, DROPPED}:
            raise ValueError("unknown kinds of column")

    def named(self, role: str) -> str | None:
        return next((name for name, kind in self.columns.items() if kind == role), None)


@dataclass(frozen=True, eq=False, kw_only=True)
class SiteRows(Dataset):
    """A site's usable rows. The file holds `size` records: rows or groups, with or without an outcome.

    `records` has each usable row's, by its place in the file.
    """

    records: np.ndarray
    size: int
    other_classes: int = 0
    """How many records have a row whose class is not among a study's."""

    at_sites: ClassVar[bool] = True


def _records_in(frame: pd.DataFrame, group_column: Any) -> np.ndarray:
    """Number each row's record: its group, or its own position."""
    groups = find_columns(frame, "group_column", group_column)
    return roles.read_groups(frame[groups[0]]) if groups else np.arange(len(frame))


def with_records(
    dataset: Dataset, raw: RawTable, group_column: Any, other_classes: Sequence[int] = ()
) -> SiteRows:
    """Number the records of the whole file, so that no row's outcome changes their number or their order.

    `other_classes` are the positions of the rows that are left out for their class.
    """
    frame = with_names(raw.frame)[0]
    usable, records = frame.index.get_indexer(dataset.ids), _records_in(frame, group_column)
    if dataset.groups is not None:
        # A key can make a group of rows whose cell would otherwise count as empty.
        records[usable] = pd.Series(records[usable]).groupby(dataset.groups).transform("min")
        records = pd.factorize(records)[0]
    attributes = {key.name: getattr(dataset, key.name) for key in fields(dataset)}
    size, others = int(records.max()) + 1, group_size(records[list(other_classes)])
    return SiteRows(**attributes, records=records[usable], size=size, other_classes=others)


def units_of(dataset: Dataset) -> np.ndarray:
    return dataset.ids if dataset.groups is None else dataset.groups


class CellError(DataError):
    """Its message may quote a cell, so it stays at the site. The names of its `columns` may leave."""

    def __init__(self, message: str, columns: Iterable[Any]) -> None:
        super().__init__(message)
        self.columns = named_in(message, columns)


def named_in(text: str, columns: Iterable[Any]) -> list[str]:
    return [name for name in map(as_text, columns) if f"'{name}'" in text]


@contextmanager
def cells_read(frame: pd.DataFrame) -> Iterator[None]:
    try:
        yield
    except DataError as error:
        raise CellError(str(error), frame.columns) from error


class _SiteTable(Table):
    """One site's table, which may hold a single class, or lack a column that is dropped at another."""

    def _build(self, raw: RawTable, digest: str | None) -> Dataset:
        there = {canonical(as_text(name)) for name in raw.frame.columns}
        drop = [name for name in as_list(self.drop) if canonical(as_text(name)) in there]
        return with_records(Table._build(replace(self, drop=drop), raw, digest), raw, self.group_column)

    def _read_outcome(
        self, outcome: Outcome, labels: Mapping[str, str]
    ) -> tuple[Task, np.ndarray, list[str]]:
        if outcome.event is None and outcome.task != Regression.name:
            column = roles.target_column(outcome.name, outcome.cells, (), outcome.declared)
            declared = outcome.declared or outcome.positive or outcome.task == Classification.name
            if declared or not outcome.is_continuous(column):
                return Classification(column.names), column.codes, []
        with cells_read(outcome.frame):
            return replace(outcome, horizon=None, one_site=True).read()

    def _read_columns(self, frame: pd.DataFrame, *keys: Any) -> dict[str, Reading]:  # type: ignore[override]
        with cells_read(frame):
            return read_columns(frame, *keys)


@dataclass(frozen=True, eq=False)
class _AsDescribed(_SiteTable):
    """Reads the target and the columns without what fewer than `least` of the rows' `units` have."""

    least: int = field(kw_only=True)
    units: pd.Series = field(default_factory=pd.Series, kw_only=True, repr=False)

    def _build(self, raw: RawTable, digest: str | None) -> Dataset:
        frame = with_names(raw.frame)[0]
        units = pd.Series(_records_in(frame, self.group_column), frame.index)
        [target] = find_columns(frame, "target", self.target)
        frame[target] = without_rare_cells(frame[target], units.to_numpy(), self.least)
        return _SiteTable._build(replace(self, units=units), replace(raw, frame=frame), digest)

    def _read_columns(self, frame: pd.DataFrame, *keys: Any) -> dict[str, Reading]:  # type: ignore[override]
        units = self.units[frame.index].to_numpy()
        smoothed = {name: without_rare_cells(frame[name], units, self.least) for name in frame}
        return super()._read_columns(pd.DataFrame(smoothed, frame.index), *keys)


def describe(site: str, keys: Mapping[str, Any], least: int) -> tuple[Description, Dataset]:
    """Describe a file, and give its rows. Nothing that fewer than `least` rows or groups have shows.

    `keys` are those of `dataset=table`.
    """
    table = Table(**keys)
    given: dict[str, Any] = {key.name: getattr(table, key.name) for key in fields(table)}
    dropped = [*as_list(table.drop), *as_list(table.client_column)]
    given.update(drop=dropped, client_column=None)
    as_it_is, dataset = _SiteTable(**given).load(0, None), _AsDescribed(**given, least=least).load(0, None)
    assert isinstance(dataset, SiteRows)
    task, units = dataset.task, units_of(dataset)
    columns = {
        line["column"]: _LEFT_OUT.get(line["detail"], UNUSABLE) if kind == "left out" else kind
        for line in dataset.reading
        if (kind := line["read_as"]) in (*KINDS, *ROLES, "left out")
        and not line["column"].startswith("(column ")
    }
    classes, horizon = enumerate(task.to_json()["classes"]), None
    values = [name for number, name in classes if group_size(units[dataset.targets == number]) >= least]
    if isinstance(task, Survival) and group_size(units[dataset.targets[:, 1] == 1]) >= least:
        horizon = float(f"{task.horizon:.2g}")
    # Rounded, or the rows of a study without noise would tell how many have a class that is not named.
    size = stated_size(dataset.size)
    return Description(site, size, columns, task.name, values, horizon), as_it_is
