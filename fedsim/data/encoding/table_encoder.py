"""Model inputs from a table's columns."""

import hashlib
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import pandas as pd

from fedsim.data import limits
from fedsim.data.tables.cells import Column, canonical, loose_key, tidy
from fedsim.errors import DataError, suggestion

HASH_BUCKETS = 16
CUTS = np.array([-2.5, -1.8, -1.2, -0.7, -0.2, 0.2, 0.7, 1.2, 1.8, 2.5])
_STEP = 0.75  # A normal variable's steps then have a mean square of about 1, as it has itself.


@dataclass(frozen=True)
class Scaled:
    """A number, date or yes/no as (x - centre) / scale, cut off at ±limit; a missing value becomes 0.

    `flag` adds an input that marks missing values. `squash` takes asinh(x) first, for a column whose order
    of magnitude is unknown.
    """

    column: Column
    centre: float
    scale: float
    limit: float = 1e6
    flag: bool = False
    squash: bool = False

    @property
    def width(self) -> int:
        return 1 + self.flag

    def write(self, cells: pd.Series, out: np.ndarray) -> None:
        """Write the column's inputs into `out`, which is (rows, width)."""
        x = self.column.numbers(cells)
        missing = np.isnan(x)
        scaled = ((np.arcsinh(x) if self.squash else x) - self.centre) / self.scale
        out[:, 0] = np.where(missing, 0, scaled.clip(-self.limit, self.limit))
        if self.flag:
            out[:, 1] = missing


@dataclass(frozen=True)
class Stepped(Scaled):
    """A scaled number as one input for each of the CUTS, which says on which side of it the number lies."""

    @property
    def width(self) -> int:
        return len(CUTS) + self.flag

    def write(self, cells: pd.Series, out: np.ndarray) -> None:
        """Write an input for each cut, which is set if the value lies beyond that cut."""
        scaled = np.zeros((len(out), 2), np.float32)
        super().write(cells, scaled)
        # Only a step away from the centre sets an input, which keeps rows short, and a missing value at 0.
        out[:, : len(CUTS)] = _STEP * np.sign(CUTS) * (scaled[:, :1] / CUTS > 1)
        if self.flag:
            out[:, -1] = scaled[:, 1]


@dataclass(frozen=True)
class OneHot:
    """An input for each of `levels`, where "" stands for missing. Any other value sets none."""

    column: Column
    levels: tuple[str, ...]

    @property
    def width(self) -> int:
        return len(self.levels)

    def write(self, cells: pd.Series, out: np.ndarray) -> None:
        """Write a 1 for each row's category. An unknown category gets only zeros."""
        codes, keys = self.column.categories(cells)
        if "" not in self.levels:  # pandas reads the category "None" as missing
            keys = np.where(keys == "", "none", keys)
        slots = pd.Index(self.levels, dtype=object).get_indexer(pd.Index(keys, dtype=object))
        if not isinstance(cells.dtype, pd.CategoricalDtype):
            # New rows, in which 250.10 may have become 250.1.
            loose = {loose_key(level): slot for slot, level in enumerate(self.levels)}
            slots[slots < 0] = [loose.get(loose_key(key), -1) for key in keys[slots < 0]]
        slots = slots[codes]
        known = np.flatnonzero(slots >= 0)
        out[known, slots[known]] = 1


@dataclass(frozen=True)
class Hashed:
    """A category as one bucket in each of two sets, so that no list of categories is needed.

    Two categories share both buckets with a chance of 1 in 256.
    """

    column: Column

    width = 2 * HASH_BUCKETS

    def write(self, cells: pd.Series, out: np.ndarray) -> None:
        """Write each row's category into two hash buckets, for a norm of 1."""
        codes, keys = self.column.categories(cells)
        # pandas reads the category "None" as missing, so the two share their buckets.
        digests = np.array([hashlib.sha256((key or "none").encode()).digest()[0] for key in keys], int)[codes]
        rows = np.arange(len(codes))
        out[rows, digests % HASH_BUCKETS] = 0.5**0.5
        out[rows, HASH_BUCKETS + digests // HASH_BUCKETS % HASH_BUCKETS] = 0.5**0.5


Part = Scaled | OneHot | Hashed


@dataclass(frozen=True)
class TableEncoder:
    """Turns a table's rows into model inputs.

    One part for each feature. With a `centre`, their inputs x become (x - centre) * gain.
    """

    parts: tuple[Part, ...]
    centre: tuple[float, ...] = ()
    gain: float = 1.0

    @property
    def input_shape(self) -> tuple[int, ...]:
        return (sum(part.width for part in self.parts),)

    @property
    def _starts(self) -> np.ndarray:
        return np.cumsum([0, *(part.width for part in self.parts[:-1])])

    @property
    def flags(self) -> np.ndarray:
        """For each input, the index of the input that marks it as missing, or -1."""
        flags = np.full(self.input_shape, -1)
        flagged = self._starts[[isinstance(part, Scaled) and part.flag for part in self.parts]]
        flags[flagged] = flagged + 1
        return flags

    def _blank_inputs(self, count: int, dtype: type) -> np.ndarray:
        """Make zeros for so many rows' inputs, or refuse too many."""
        [width] = self.input_shape
        if count * width > limits.INPUT_VALUES:
            raise DataError(
                f"{count:,} rows of {width:,} model inputs exceed the limit of {limits.INPUT_VALUES:,} "
                "values. Use fewer rows, or leave out category columns with dataset.drop."
            )
        return np.zeros((count, width), dtype)

    def encode(self, rows: Any) -> np.ndarray:
        """Turn a table's rows into float32 model inputs."""
        columns = self.columns(rows)
        inputs = self._blank_inputs(len(columns[0]), np.float32)
        for part, cells, start in zip(self.parts, columns, self._starts, strict=True):
            part.write(cells, inputs[:, start : start + part.width])
        if self.centre:
            inputs -= np.array(self.centre, np.float32)
            inputs *= np.float32(self.gain)
        return inputs

    def columns(self, rows: Any) -> list[pd.Series]:
        """Pick each part's column: by name from a DataFrame, or by position from an array."""
        names = [part.column.name for part in self.parts]
        if not isinstance(rows, pd.DataFrame):
            array = np.asarray(rows)
            if array.ndim != 2 or array.shape[1] != len(names):
                raise DataError(
                    f"The model takes a DataFrame, a file, or an array of shape (rows, {len(names)}), and "
                    f"got an array of shape {array.shape}."
                )
            rows = pd.DataFrame(array, columns=names)
        given_names = [str(name) for name in rows.columns]
        places = {canonical(name): place for place, name in enumerate(given_names)}
        places |= {name: place for place, name in enumerate(given_names) if name in names}
        absent = [name for name in names if name not in places and canonical(name) not in places]
        if absent:
            others = [tidy(name) for name in given_names if name not in names]
            raise DataError(
                f"The rows lack columns that the model needs: {', '.join(map(repr, absent[:10]))}. "
                + (suggestion(absent[0], others) if others else "Add them, empty if unknown.")
            )
        return [rows.iloc[:, places[name if name in places else canonical(name)]] for name in names]

    def to_columns(self, values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values, self._starts, axis=1)

    def to_json(self) -> dict[str, Any]:
        parts = [{"part": type(part).__name__, **asdict(part)} for part in self.parts]
        centring = {"centre": self.centre, "gain": self.gain} if self.centre else {}
        return {"kind": "table", "parts": parts, **centring}
