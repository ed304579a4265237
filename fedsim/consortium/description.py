"""What a site tells the coordinator of its file before there is a study: its columns and its target."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import pandas as pd

from fedsim.consortium.agreement import KINDS, require_printable
from fedsim.consortium.small_groups import group_size
from fedsim.data.dataset import Dataset
from fedsim.data.outcome import Outcome
from fedsim.data.table import Table
from fedsim.data.tables import roles
from fedsim.data.tables.cells import as_list, as_text, canonical
from fedsim.data.tables.columns import read_columns
from fedsim.data.tables.raw_table import RawTable
from fedsim.data.tables.readings import Reading
from fedsim.errors import DataError
from fedsim.tasks.classification import Classification
from fedsim.tasks.regression import Regression
from fedsim.tasks.task import Task
from fedsim.validation import whole

ROLES = ("target", "event", "group")
BLANK, UNUSABLE, DROPPED = "empty or constant", "identifier or free text", "dropped"
_LEFT_OUT = {"empty": BLANK, "the same in every row": BLANK, "named in dataset.drop": DROPPED}


@dataclass(frozen=True)
class Description:
    """`columns` gives each one's kind or role, or why it is left out. It holds no value of any feature.

    `target_values` are the classes that enough rows have, and `horizon` a round time for survival.
    """

    site: str
    rows: int
    columns: dict[str, str]
    task: str
    target_values: list[str]
    horizon: float | None

    def __post_init__(self) -> None:
        require_printable([self.site, self.columns, self.target_values])
        whole("A description's rows", self.rows)
        if not {"target"} <= set(self.columns.values()) <= {*KINDS, *ROLES, BLANK, UNUSABLE, DROPPED}:
            raise ValueError("unknown kinds of column")

    def named(self, role: str) -> str | None:
        return next((name for name, kind in self.columns.items() if kind == role), None)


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


class _OneOfSeveral(Table):
    """One site's file may hold a single class, or lack a column that is dropped at another."""

    def _build(self, raw: RawTable, digest: str | None) -> Dataset:
        there = {canonical(as_text(name)) for name in raw.frame.columns}
        drop = [name for name in as_list(self.drop) if canonical(as_text(name)) in there]
        return Table._build(replace(self, drop=drop), raw, digest)

    def _read_outcome(
        self, outcome: Outcome, labels: Mapping[str, str]
    ) -> tuple[Task, np.ndarray, list[str]]:
        if outcome.event is None and outcome.task != Regression.name:
            column = roles.target_column(outcome.name, outcome.cells, (), outcome.declared)
            declared = outcome.declared or outcome.positive or outcome.task == Classification.name
            if declared or not outcome.is_continuous(column):
                return Classification(column.names), column.codes, []
        with cells_read(outcome.frame):
            return replace(outcome, horizon=None).read()

    def _read_columns(self, frame: pd.DataFrame, *keys: Any) -> dict[str, Reading]:  # type: ignore[override]
        with cells_read(frame):
            return read_columns(frame, *keys)


def describe(site: str, keys: Mapping[str, Any], least: int) -> tuple[Description, Dataset]:
    """`keys` are those of `dataset=table`. A class that fewer than `least` rows have is not named."""
    table = Table(**keys)
    given: dict[str, Any] = {each.name: getattr(table, each.name) for each in fields(table)}
    dropped = [*as_list(table.drop), *as_list(table.client_column)]
    given.update(drop=dropped, client_column=None)
    dataset = _OneOfSeveral(**given).load(0, None)
    columns = {
        line["column"]: _LEFT_OUT.get(line["detail"], UNUSABLE) if kind == "left out" else kind
        for line in dataset.reading
        if (kind := line["read_as"]) in (*KINDS, *ROLES, "left out")
        and not line["column"].startswith("(column ")
    }
    task, units = dataset.task.to_json(), units_of(dataset)
    values = [
        name for at, name in enumerate(task["classes"]) if group_size(units[dataset.targets == at]) >= least
    ]
    horizon = float(f"{found:.2g}") if (found := task.get("horizon")) else None
    # Rounded, or the study's rows would tell how many have a class that is not named.
    rows = max(10, round(len(dataset), -1))
    return Description(site, rows, columns, dataset.task.name, values, horizon), dataset
