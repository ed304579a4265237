"""Fitting a table's encoder: on training rows, or under privacy without looking at them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from fedsim.data.dataset import Dataset
from fedsim.data.encoding import scaling
from fedsim.data.encoding.table_encoder import Hashed, Part, Scaled, TableEncoder
from fedsim.data.tables.cells import Column
from fedsim.data.tables.outliers import outlier_warnings
from fedsim.tasks.classification import Classification

ByColumn = dict[str, Any]
SCHEMA_NOTE = (
    "The table's layout is taken as public: the names, kinds and notation of its columns, which columns and "
    "rows are left out, and the names of the classes and sites. The account of how it was read, and the "
    "warnings about it, are made from all rows without noise."
)


@dataclass(frozen=True)
class TablePreparation:
    """Fits a table's encoder: from rows, from the parties' summaries, or from public constants.

    `public` holds, by column, the parts that privacy may use for free: constants or declared bounds.
    """

    columns: tuple[Column, ...]
    public: Mapping[str, Part] = field(default_factory=dict)
    public_note: str = ""
    cuts_outliers: bool = False

    def fit(self, rows: pd.DataFrame) -> TableEncoder:
        """Fit the encoder for one party that holds all these rows."""
        usual = usual_ranges([self.ranges(rows)])
        return self.encoder([self.summaries(rows, usual)], usual)

    def ranges(self, rows: pd.DataFrame, least: int = 1) -> ByColumn:
        """Give one party's range of each number whose outliers are cut off."""
        cut = [column for column in self.columns if self.cuts_outliers and column.kind in ("number", "date")]
        return {column.name: scaling.own_range(column.numbers(rows[column.name]), least) for column in cut}

    def summaries(
        self, rows: pd.DataFrame, usual: ByColumn, groups: np.ndarray | None = None, least: int = 1
    ) -> ByColumn:
        """Summarise one party's columns, given all parties' `usual` ranges."""
        return {
            column.name: scaling.category_summary(column, rows[column.name], groups, least)
            if column.kind == "category"
            else scaling.number_summary(column.numbers(rows[column.name]), usual.get(column.name))
            for column in self.columns
        }

    def encoder(self, summaries: Sequence[ByColumn], usual: ByColumn) -> TableEncoder:
        """Make the encoder from all parties' summaries."""
        parts: list[Part] = []
        for column in self.columns:
            of_column = [party[column.name] for party in summaries]
            if column.kind == "category":
                declared = getattr(self.public.get(column.name), "levels", ())
                parts.append(scaling.one_hot(column, of_column, declared))
            else:
                parts.append(
                    scaling.scaled_number(column, of_column, usual.get(column.name), self.cuts_outliers)
                )
        return TableEncoder(tuple(parts))

    @property
    def unbounded(self) -> list[Column]:
        """The numbers and dates that have no public scale."""
        return [c for c in self.columns if c.kind in ("number", "date") and c.name not in self.public]

    @property
    def private_not_covered(self) -> tuple[str, ...]:
        return (self.public_note,) if self.public_note else ()

    def public_encoder(self, scaled: Iterable[Scaled]) -> TableEncoder:
        """Make the encoder from public constants, and these parts for the `unbounded` columns."""
        parts: dict[str, Part] = {
            column.name: Hashed(column) if column.kind == "category" else Scaled(column, 0.5, 0.5)
            for column in self.columns
        }
        parts |= {**self.public, **{part.column.name: part for part in scaled}}
        return TableEncoder(tuple(parts.values()))

    def display(self, rows: pd.DataFrame) -> np.ndarray:
        """Give the rows as unscaled numbers for figures, with a code for each category."""
        shown = np.empty((len(rows), len(self.columns)))
        for place, column in enumerate(self.columns):
            cells = rows[column.name]
            if column.kind == "category":
                shown[:, place] = np.where(cells.isna(), np.nan, cells.cat.codes)
            else:
                shown[:, place] = column.numbers(cells)
        return shown

    def to_json(self) -> dict[str, Any]:
        """How the file spelt its values is left out: it changes no result."""
        public = {name: {**asdict(part), "column": None} for name, part in self.public.items()}
        return {"kinds": [column.kind for column in self.columns], "public": public}


def usual_ranges(ranges: Sequence[ByColumn]) -> ByColumn:
    """Join all parties' ranges, column by column."""
    return {name: scaling.usual_range([party[name] for party in ranges]) for name in ranges[0]}


def published_table(
    name: str,
    frame: pd.DataFrame,
    labels: np.ndarray,
    classes: tuple[str, ...],
    constants: Mapping[str, tuple[float, float]],
    **rest: Any,
) -> Dataset:
    """A built-in table of numbers. `constants` are each column's public mean and SD."""
    columns = tuple(Column(feature, "number") for feature in constants)
    public = {c.name: Scaled(c, constants[c.name][0], constants[c.name][1] or 1.0) for c in columns}
    note = (
        f"The scaling constants and class weights that ship with {name} are taken as public. They are "
        "rounded means, SDs and class shares of the whole published data set."
    )
    far = outlier_warnings({name: frame[name].to_numpy(np.float64) for name in constants}, cut_off=False)
    rest["warnings"] = (*rest.get("warnings", ()), *far)
    return Dataset(
        name=name,
        rows=frame[list(constants)].astype(np.float64),
        targets=labels.astype(np.int64),
        task=Classification(classes),
        features=tuple(constants),
        ids=np.arange(len(labels), dtype=np.int64),
        preparation=TablePreparation(columns, public, note),
        **rest,
    )
