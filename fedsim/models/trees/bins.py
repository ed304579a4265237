"""Bins that all clients share, found from summed counts alone.

A value's key is its input's number, followed by its 32 bits in an order that sorts as the values do. The
server asks how many rows lie in some ranges of keys, and then looks closer at the full ones. The counts are
those of the pooled rows, so the bins do not depend on the partition.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedsim.models.neural.kernels.compilation import kernel

MISSING = 255
"""The code of a missing value. Any other value's code is the number of its bin."""
_KEYS, _SIGN = 2**32, 2**31
_PARTS = 16
_WIDEST = 2**16  # Such a range spans under 1% of its values' size.
_FEWEST_ROWS = 4


@dataclass(frozen=True)
class Bins:
    """The thresholds that cut each input into bins.

    `edges` has a row (input, threshold) for each, ascending. A value above k thresholds has the code k.

    `flags` gives, for each input, the one that marks it as missing, or -1.
    """

    edges: np.ndarray
    flags: np.ndarray

    @cached_property
    def first_edges(self) -> np.ndarray:
        """Where each input's edges begin, and where the last one's end."""
        return np.searchsorted(self.edges[:, 0], np.arange(len(self.flags) + 1))

    @cached_property
    def first_slots(self) -> np.ndarray:
        """Where each input's slots begin in a histogram: one for each bin, and one if it has a flag."""
        return np.append(0, np.cumsum(np.diff(self.first_edges) + 1 + (self.flags >= 0)))

    def codes(self, x: np.ndarray) -> np.ndarray:
        """Give each value's bin, (inputs, rows)."""
        thresholds = np.ascontiguousarray(self.edges[:, 1])
        table = as_table(x)
        codes = np.empty(table.shape[::-1], np.uint8)
        _write_codes(codes, table, thresholds, self.first_edges, self.flags)
        return codes


def as_table(x: np.ndarray) -> np.ndarray:
    """Flatten rows into the contiguous float32 matrix that the kernels take."""
    return np.require(x.reshape(len(x), int(np.prod(x.shape[1:]))), np.float32, ["C", "W"])


@kernel
def _write_codes(
    codes: np.ndarray, x: np.ndarray, thresholds: np.ndarray, first: np.ndarray, flags: np.ndarray
) -> None:
    """Find each value's bin by binary search in its input's thresholds."""
    for start in range(0, len(x), 128):  # a block of rows stays in the cache for all inputs
        for column in range(x.shape[1]):
            flag = flags[column]
            for row in range(start, min(start + 128, len(x))):
                low, high = first[column], first[column + 1]
                while low < high:
                    middle = (low + high) // 2
                    if x[row, column] > thresholds[middle]:
                        low = middle + 1
                    else:
                        high = middle
                codes[column, row] = MISSING if flag >= 0 and x[row, flag] > 0.5 else low - first[column]


class KeyCounts:
    """A client's sorted keys, from which it counts its values in any range."""

    def __init__(self, x: np.ndarray, flags: np.ndarray) -> None:
        table, keys, counts = as_table(x), [], []
        for column, flag in enumerate(flags):
            known = table[:, column] if flag < 0 else table[table[:, flag] <= 0.5, column]
            values, times = np.unique(known + np.float32(0), return_counts=True)  # -0 + 0 is 0
            bits = values.view(np.uint32).astype(np.int64)
            keys.append(column * _KEYS + np.where(bits < _SIGN, bits + _SIGN, _KEYS - 1 - bits))
            counts.append(times)
        self._keys, self._below = np.concatenate(keys), np.append(0, np.cumsum(np.concatenate(counts)))

    def __call__(self, ranges: np.ndarray) -> np.ndarray:
        """Cut each range into equal parts, and count the values in each, (ranges, parts)."""
        ends = ranges[:, :1] + ranges[:, 1:] // _PARTS * np.arange(_PARTS + 1)
        return np.diff(self._below[np.searchsorted(self._keys, ends)]).astype(np.float64)


def whole_ranges(flags: np.ndarray) -> np.ndarray:
    """Give each input's whole range of keys, as (first key, width).

    Flags need no bins: their inputs have a code for missing.
    """
    inputs = np.setdiff1d(np.arange(len(flags)), flags)
    return np.column_stack([inputs * _KEYS, np.full(len(inputs), _KEYS)])


def counts_like(ranges: np.ndarray) -> np.ndarray:
    """Give zeros in the shape of the counts for these ranges."""
    return np.zeros((len(ranges), _PARTS))


def narrowed(ranges: np.ndarray, counts: np.ndarray, rows: int, bins: int) -> tuple[np.ndarray, np.ndarray]:
    """Split counted ranges into the parts to count again, and the finished ones with their counts."""
    parent, part = np.nonzero(counts)
    widths, counts = ranges[parent, 1] // _PARTS, counts[parent, part].astype(np.int64)
    parts = np.column_stack([ranges[parent, 0] + part * widths, widths, counts])
    coarse = (widths > _WIDEST) | ((widths > 1) & (counts > max(rows / bins, _FEWEST_ROWS)))
    return parts[coarse, :2], parts[~coarse]


def edges_between(parts: np.ndarray, bins: int) -> np.ndarray:
    """Join each input's finished parts into bins of about equal counts, and give their edges."""
    parts, edges = parts[np.argsort(parts[:, 0])], []
    inputs, starts = np.unique(parts[:, 0] // _KEYS, return_index=True)
    for column, of_input in zip(inputs, np.split(parts, starts[1:]), strict=False):
        first, width, count = of_input.T
        joined = np.arange(len(of_input))
        if len(of_input) > bins:
            joined = (2 * count.cumsum() - count) * bins // (2 * count.sum())
        before = np.flatnonzero(np.diff(joined))
        halfway = (_value(first[before] + width[before] - 1) + _value(first[before + 1])) / 2
        edges.append(np.column_stack([np.full(len(before), column), halfway]))
    return np.concatenate([np.zeros((0, 2)), *edges])


def _value(keys: np.ndarray) -> np.ndarray:
    """Turn keys back into the values that they stand for."""
    keys = keys % _KEYS
    bits = np.where(keys >= _SIGN, keys - _SIGN, _KEYS - 1 - keys)
    return np.asarray(bits.astype(np.uint32).view(np.float32), np.float64)
