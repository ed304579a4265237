"""Fitting a table's encoder: on training rows, or under privacy without looking at them."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from fedsim.data.dataset import Dataset
from fedsim.data.encoding.table_encoder import Hashed, OneHot, Part, Scaled, TableEncoder
from fedsim.data.limits import MAX_LEVELS
from fedsim.data.tables.cells import Column
from fedsim.data.tables.outliers import outlier_warnings, outliers
from fedsim.tasks.classification import Classification

_LEAST_LIMIT = 5.0
SCHEMA_NOTE = (
    "The table's layout is taken as public: the names, kinds and notation of its columns, which columns and "
    "rows are left out, and the names of the classes and sites. The account of how it was read, and the "
    "warnings about it, are made from all rows without noise."
)


@dataclass(frozen=True)
class TablePreparation:
    """`public` holds, by column, the parts that privacy may use for free: constants or declared bounds."""

    columns: tuple[Column, ...]
    public: Mapping[str, Part] = field(default_factory=dict)
    public_note: str = ""
    cuts_outliers: bool = False

    def fit(self, rows: pd.DataFrame) -> TableEncoder:
        parts = [
            _fit_levels(column, rows[column.name])
            if column.kind == "category"
            else _fit_scale(column, rows[column.name], self.cuts_outliers)
            for column in self.columns
        ]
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


def _fit_scale(column: Column, cells: pd.Series, cuts_outliers: bool) -> Scaled:
    x = column.numbers(cells)
    known = x[~np.isnan(x)]
    flag = len(known) < len(x)
    if not known.size:
        return Scaled(column, 0.0, 1.0, limit=0.0, flag=flag)
    if known.min() == known.max():
        return Scaled(column, float(known[0]), 1.0, flag=flag)
    far = outliers(known) if cuts_outliers else np.zeros(len(known), bool)
    rest = known[~far]
    scaled = Scaled(column, float(rest.mean()), float(rest.std()) or 1.0, flag=flag)
    if not cuts_outliers:
        return scaled
    # An outlier can also lie among the test rows alone.
    reach = float(np.abs(rest - scaled.centre).max() / scaled.scale)
    return replace(scaled, limit=reach if far.any() else max(_LEAST_LIMIT, 2 * reach))


def _fit_levels(column: Column, cells: pd.Series) -> OneHot:
    codes, keys = column.categories(cells)
    counts = pd.Series(np.bincount(codes, minlength=len(keys))).groupby(keys).sum()
    commonest = counts[counts > 0].sort_values(ascending=False, kind="stable").index[:MAX_LEVELS]
    return OneHot(column, tuple(sorted(commonest)))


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
