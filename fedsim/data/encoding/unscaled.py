"""Rows of any shape, handed to the model as they are."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedsim.data.dataset import Dataset
from fedsim.data.lazy_rows import LazyRows
from fedsim.errors import DataError
from fedsim.tasks.task import Task

_MOST_CHANNELS = 4


def input_type(given: np.dtype) -> np.dtype:
    """Choose the model's input type: integers stay integers that torch has, and all else is float32."""
    if given.kind not in "iu":
        return np.dtype(np.float32)
    return given if given.kind == "i" or given == np.uint8 else np.dtype(np.int64)


@dataclass(frozen=True)
class Unscaled:
    """An encoder that hands rows on unchanged.

    Nothing is fitted, so it is its own preparation. An image's channels count as one feature a pixel.
    """

    input_shape: tuple[int, ...]
    dtype: str

    private_not_covered = ()

    @property
    def _channel_axis(self) -> int | None:
        shape = self.input_shape
        return next((axis for axis in (0, 2) if len(shape) == 3 and shape[axis] <= _MOST_CHANNELS), None)

    @property
    def feature_shape(self) -> tuple[int, ...]:
        """A row's shape without its axis of channels."""
        return tuple(side for axis, side in enumerate(self.input_shape) if axis != self._channel_axis)

    def encode(self, rows: Any) -> Any:
        """Check the rows' shape and type, and convert them to the model's type."""
        if isinstance(rows, LazyRows):
            return rows
        x = np.asarray(rows)
        kinds = "biuf" if self.dtype == "float32" else "iu"
        if x.shape[1:] != self.input_shape or x.dtype.kind not in kinds:
            raise DataError(
                f"The model takes an array of {self.dtype} values, of shape {('rows', *self.input_shape)}, "
                f"and got {x.dtype} values of shape {x.shape}."
            )
        return x.astype(self.dtype, order="C")

    def to_columns(self, values: np.ndarray) -> np.ndarray:
        summed = values if (axis := self._channel_axis) is None else values.sum(axis=1 + axis)
        return summed.reshape(len(values), math.prod(self.feature_shape))

    def from_columns(self, by_feature: np.ndarray) -> np.ndarray:
        """Repeat one value for each feature over the channels, into a row's shape."""
        shaped, axis = by_feature.reshape(self.feature_shape), self._channel_axis
        return np.broadcast_to(shaped if axis is None else np.expand_dims(shaped, axis), self.input_shape)

    def to_json(self) -> dict[str, Any]:
        return {"kind": "unscaled", "input_shape": self.input_shape, "dtype": self.dtype}

    def fit(self, rows: Any) -> "Unscaled":
        return self

    def display(self, rows: Any) -> np.ndarray:
        channels = math.prod(self.input_shape) // math.prod(self.feature_shape)
        return self.to_columns(np.asarray(rows, np.float32)) / channels


def unscaled_dataset(
    name: str, rows: LazyRows, targets: np.ndarray, task: Task, features: Any = None, **rest: Any
) -> Dataset:
    """Make a data set whose rows reach the model unscaled.

    Rows that are few enough, and not augmented, are held in memory, where the fast paths can take them.
    """
    encoder = Unscaled(rows.shape[1:], rows.dtype.name)
    shape = encoder.feature_shape
    stem = "pixel_" if len(shape) == 2 else "x"
    return Dataset(
        name=name,
        rows=np.asarray(rows) if rows.fits_memory else rows,
        targets=targets,
        task=task,
        features=tuple(features or (stem + "_".join(map(str, place)) for place in np.ndindex(shape))),
        ids=np.arange(len(targets), dtype=np.int64),
        preparation=encoder,
        image_shape=(shape[0], shape[1]) if len(shape) == 2 else None,
        **rest,
    )
