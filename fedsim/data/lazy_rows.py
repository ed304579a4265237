"""Rows that are read when they are needed: from a torch data set, or an array that is mapped to a file."""

import hashlib
import math
import mmap
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fedsim.errors import DataError
from fedsim.runtime.progress import bar

MEMORY_BYTES = 300_000_000
"""Larger data stay where they are. A study holds several copies of those in memory."""
_CHUNK_BYTES = 16_000_000

Reader = Callable[[np.ndarray, bool], np.ndarray]
"""Gives the rows at some places. With True they are augmented anew, by the global generators."""


def digests_of(rows: np.ndarray) -> np.ndarray:
    """Digest each row of an array to 64 bits."""
    return np.frombuffer(b"".join(hashlib.sha256(row.tobytes()).digest()[:8] for row in rows), "<u8")


@dataclass(frozen=True, eq=False)
class LazyRows:
    """Rows that are read on demand. Index them like an array, and read them with `np.asarray`.

    That always gives the same values.

    `digest` is that of all rows of the source, and `extremes` their least and largest value. `row_digests`
    are there if the rows do not fit in memory.
    """

    read: Reader
    places: np.ndarray
    row_shape: tuple[int, ...]
    dtype: np.dtype
    augmented: bool = False
    digest: str = ""
    extremes: tuple[float, float] = (0, 0)
    row_digests: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint64))

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self), *self.row_shape)

    @property
    def fits_memory(self) -> bool:
        return not self.augmented and math.prod(self.shape) * self.dtype.itemsize <= MEMORY_BYTES

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, int | np.integer):
            return np.asarray(self[[index]])[0]
        return replace(self, places=self.places[index])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return self._filled(False).astype(dtype or self.dtype, copy=False)

    def for_training(self) -> np.ndarray:
        """Read the rows, with new random augmentation."""
        return self._filled(True)

    def chunks(self) -> list[slice]:
        """Cut the rows into slices that are small enough to read at once."""
        step = max(1, _CHUNK_BYTES // (math.prod(self.row_shape) * self.dtype.itemsize))
        return [slice(start, start + step) for start in range(0, len(self), step)]

    def _filled(self, anew: bool) -> np.ndarray:
        """Read all rows into one array."""
        rows = np.empty(self.shape, self.dtype)
        for part in self.chunks():
            rows[part] = self.read(self.places[part], anew)
        return rows

    def checked(self) -> "LazyRows":
        """Read all rows once, to refuse values that are not finite and to fill in `digest` and `extremes`.

        A fault thus shows before training, and the run's id depends on the rows.
        """
        digest, low, high, by_row = hashlib.sha256(), math.inf, -math.inf, []
        with bar("Reading rows", len(self)) as advance:
            for part in self.chunks():
                rows = np.asarray(self[part])
                if not (finite := np.isfinite(rows).reshape(len(rows), -1).all(axis=1)).all():
                    raise DataError(
                        f"Row {part.start + finite.argmin()} has values that are NaN or infinite, and "
                        "unscaled rows go to the model as they are. Fill them in."
                    )
                digest.update(rows.data)
                by_row.append(digests_of(rows[:0] if self.fits_memory else rows))
                low, high = min(low, rows.min().item()), max(high, rows.max().item())
                advance(len(rows))
        return replace(
            self, digest=digest.hexdigest(), extremes=(low, high), row_digests=np.concatenate(by_row)
        )


@dataclass(frozen=True)
class FromArray:
    """A `Reader` of an array, which may be mapped to a file."""

    x: np.ndarray

    def __call__(self, places: np.ndarray, anew: bool) -> np.ndarray:
        """Copy the rows at `places`, and release the pages of a mapped file."""
        rows, base = np.array(self.x[places]), self.x
        while isinstance(base.base, np.ndarray):
            base = base.base
        # Pages that were read would otherwise count as this process's memory until the system needs them.
        if (
            isinstance(base.base, mmap.mmap)
            and getattr(base, "mode", "c") != "c"
            and hasattr(mmap, "MADV_DONTNEED")
        ):
            base.base.madvise(mmap.MADV_DONTNEED)
        return rows
