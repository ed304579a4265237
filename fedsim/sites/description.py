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
from fedsim.data.doubts import COPIES, Doubt
from fedsim.data.encoding.table_fitting import TablePreparation
from fedsim.data.outcome import Outcome
from fedsim.data.table import Table
from fedsim.data.tables import roles
from fedsim.data.tables.cells import as_list, as_text, canonical, key_of
from fedsim.data.tables.class_checks import class_doubts
from fedsim.data.tables.cleaning import CleanTable
from fedsim.data.tables.columns import read_columns
from fedsim.data.tables.readings import CONSTANT_COLUMN, Reading
from fedsim.data.tables.repairs import for_site
from fedsim.errors import DataError
from fedsim.sites.codes import coded_columns, common_values
from fedsim.sites.small_groups import group_size, without_rare_cells
from fedsim.sites.study_file import KINDS, require_printable
from fedsim.tasks.classification import Classification
from fedsim.tasks.regression import Regression
from fedsim.tasks.survival import Survival
from fedsim.tasks.task import Task
from fedsim.validation import PositiveInt

ROLES = ("target", "event", "group")
BLANK, UNUSABLE, DROPPED = "empty or constant", "identifier or free text", "dropped"
_LEFT_OUT = {
    "empty": BLANK,
    CONSTANT_COLUMN: BLANK,
    roles.DROPPED: DROPPED,
    roles.NOT_CHOSEN: DROPPED,
}


@dataclass(frozen=True)
class Description:
    """What a site declares about its file. It holds no count, and no value that few rows have.

    `columns` gives each one's kind or role, or why it is left out.

    `rows` is the file's rounded size, in groups where rows are grouped. `target_values` are the classes that
    enough rows have, and `horizon` is a round time for survival, where enough rows have the event.

    `values` are the common values of the columns that hold a few codes, and `units` those that cells state.
    """

    site: str
    rows: PositiveInt
    columns: dict[str, str]
    task: str
    target_values: list[str]
    horizon: float | None
    values: dict[str, list[str]] = field(default_factory=dict)
    units: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        require_printable([self.site, self.columns, self.target_values, self.values, self.units])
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
    coded: Mapping[str, pd.Categorical] = field(default_factory=dict)
    """The features that may hold codes, and the events."""
    units: Mapping[str, str] = field(default_factory=dict)
    """By column, the unit that its cells state."""

    at_sites: ClassVar[bool] = True


def _records_in(table: CleanTable) -> np.ndarray:
    """Number each row's record: its group, or its own position."""
    group = table.named.group
    return np.arange(len(table.frame)) if group is None else roles.read_groups(table.frame[group])


def site_rows(dataset: Dataset, table: CleanTable, other_classes: Sequence[int] = ()) -> SiteRows:
    """Number the records of the whole file, so that no row's outcome changes their number or their order.

    `other_classes` are the positions of the rows that are left out for their class.
    """
    usable, records, event = table.frame.index.get_indexer(dataset.ids), _records_in(table), table.named.event
    assert isinstance(dataset.preparation, TablePreparation)
    units = {column.name: column.unit for column in dataset.preparation.columns}
    return SiteRows(
        **{key.name: getattr(dataset, key.name) for key in fields(dataset)},
        records=records[usable],
        size=int(records.max()) + 1,
        other_classes=group_size(records[list(other_classes)]),
        coded=coded_columns(dataset, None if event is None else table.frame[event].iloc[usable]),
        units={
            name: unit for name, unit in (units | {table.named.target: table.target_unit}).items() if unit
        },
    )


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


class SiteTable(Table):
    """One site's table, which may lack a column that is dropped or confirmed at another."""

    def _named(self, frame: pd.DataFrame) -> tuple[pd.DataFrame, dict[str, Any]]:
        there = {canonical(as_text(name)) for name in frame.columns}
        drop = [name for name in as_list(self.drop) if canonical(as_text(name)) in there]
        confirm = [name for name in as_list(self.confirm) if canonical(as_text(name)) in {*there, COPIES}]
        return frame, vars(self) | {"drop": drop, "confirm": confirm}

    def _with_copies(
        self, groups: np.ndarray | None, joined: np.ndarray, doubts: list[Doubt]
    ) -> np.ndarray | None:
        """Keep the groups that the study knows of. At a site, copies are a question."""
        return groups


def at_one_site(outcome: Outcome) -> Outcome:
    """Read `dataset.positive` as labels only, since a code may mean the opposite at another site."""
    return replace(outcome, one_site=True, labels={} if outcome.positive else outcome.labels)


class _BeforeStudy(SiteTable):
    """A site's table as it reads by itself. It may hold a single class."""

    def _build(self, table: CleanTable, digest: str | None) -> Dataset:
        return site_rows(super()._build(table, digest), table)

    def _read_outcome(self, outcome: Outcome) -> tuple[Task, np.ndarray, list[Doubt]]:
        if outcome.event is None and outcome.task != Regression.name:
            column = roles.target_column(outcome.name, outcome.cells, (), outcome.declared)
            if outcome.labels and len(column.names) > 1:  # In the order that a simulation gives them.
                order = replace(outcome, positive=()).read()[0].to_json()["classes"]
                column = roles.target_column(
                    outcome.name, outcome.cells, (), outcome.declared, [*map(key_of, order)]
                )
            declared = outcome.declared or outcome.positive or outcome.task == Classification.name
            if declared or outcome.labels or not outcome.is_continuous(column):
                task = Classification(column.names)
                return task, column.codes, class_doubts(column, task, column.codes, one_site=True)
        with cells_read(outcome.frame):
            return replace(at_one_site(outcome), horizon=None).read()

    def _read_columns(self, frame: pd.DataFrame, *keys: Any) -> dict[str, Reading]:  # type: ignore[override]
        with cells_read(frame):
            return read_columns(frame, *keys)


@dataclass(frozen=True, eq=False)
class _AsDescribed(_BeforeStudy):
    """Reads the target and the columns without what fewer than `least` of the rows' `records` have."""

    least: int = field(kw_only=True)
    records: pd.Series = field(default_factory=pd.Series, kw_only=True, repr=False)

    def _build(self, table: CleanTable, digest: str | None) -> Dataset:
        frame, target, records = table.frame.copy(deep=False), table.named.target, _records_in(table)
        frame[target] = without_rare_cells(frame[target], records, self.least)
        with_records = replace(self, records=pd.Series(records, frame.index))
        return _BeforeStudy._build(with_records, replace(table, frame=frame), digest)

    def _read_columns(self, frame: pd.DataFrame, *keys: Any) -> dict[str, Reading]:  # type: ignore[override]
        records = self.records[frame.index].to_numpy()
        smoothed = {name: without_rare_cells(frame[name], records, self.least) for name in frame}
        return super()._read_columns(pd.DataFrame(smoothed, frame.index), *keys)


def describe(site: str, keys: Mapping[str, Any], least: int) -> tuple[Description, Dataset]:
    """Describe a file, and give its rows. Nothing that fewer than `least` rows or groups have shows.

    `keys` are those of `dataset=table`.
    """
    table = Table(**for_site(keys, site))
    given: dict[str, Any] = {key.name: getattr(table, key.name) for key in fields(table)}
    dropped = [*as_list(table.drop), *as_list(table.client_column)]
    given.update(drop=dropped, client_column=None)
    as_it_is, dataset = _BeforeStudy(**given).load(0, None), _AsDescribed(**given, least=least).load(0, None)
    assert isinstance(dataset, SiteRows)
    task, units = dataset.task, dataset.unit_ids
    columns = {
        line["column"]: _LEFT_OUT.get(line["detail"].partition(". ")[0], UNUSABLE)
        if kind == "left out"
        else kind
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
    common = {
        name: own
        for name, codes in dataset.coded.items()
        if (own := common_values(codes, columns[name] == "number", units, least))
        and (columns[name] != "event" or table.positive is not None)
    }
    return Description(site, size, columns, task.name, values, horizon, common, dict(dataset.units)), as_it_is
