"""A centre and a scale for numeric columns, from two noised histograms.

The first, over the powers of two, finds each column's range. The second, over equal bins of that
range, finds its mean and SD. A row adds 1 to at most one bin of each column, so with d columns replacing it
changes a histogram by at most 2d in L1 and √(2d) in L2. All else is post-processing.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from fedsim.clients.local_data import LocalData
from fedsim.clients.query import HISTOGRAM_ZEROED, Bounds, Scope, Summing, SumQuery, listed_query
from fedsim.data.dataset import Dataset, Encoder
from fedsim.data.encoding.table_encoder import Scaled
from fedsim.data.encoding.table_fitting import TablePreparation
from fedsim.data.tables.cells import Column
from fedsim.privacy.steps import BudgetSpent

LIMIT = 3.0
_LOWEST, _OCTAVES = -20, 64  # magnitudes from 2**-20 to 2**44; the end bins take what lies beyond
_ZERO = 2 * _OCTAVES
OCTAVE_BINS = _ZERO + 1
_MOST_BINS = 256
_WINDOW = 3
_NEGLIGIBLE_SHARE = 0.005


@listed_query
@dataclass(frozen=True)
class NumberHistograms(SumQuery):
    """Count the values of each of these `columns`: by octave, or in `bins` equal bins between its `ends`."""

    columns: list[str]
    ends: np.ndarray | None = None
    bins: int = 0

    name = "statistics"
    by_client = True  # A hub compares the sites' units by them.
    shares: ClassVar = {"gaussian": 0.42, "laplace": 0.2}
    zeroed = HISTOGRAM_ZEROED

    def run(self, local: LocalData, draws: np.random.Generator) -> np.ndarray:
        assert local.table is not None
        numbers = {column.name: column for column in local.table.columns if column.kind != "category"}
        counts = []
        for place, name in enumerate(self.columns):
            x = numbers[name].numbers(local.frame[name])
            counts.append(
                histogram(x[~np.isnan(x)], None if self.ends is None else self.ends[place], self.bins)
            )
        return np.array(counts, np.float64)

    def sensitivity(self) -> Bounds:
        require_bins(self.ends, (len(self.columns), 2), self.bins)
        return Bounds(math.sqrt(2 * len(self.columns)), 2.0 * len(self.columns))

    @classmethod
    def allowance(cls, scope: Scope) -> int:
        preparation = scope.dataset.preparation
        needed = isinstance(preparation, TablePreparation) and preparation.unbounded
        return 2 if needed and scope.prepares_privately else 0

    @classmethod
    def disclosure(cls, scope: Scope) -> str:
        return "for scaling, two histograms of each number that has no declared bounds"


def require_bins(ends: np.ndarray | None, shape: tuple[int, ...], bins: int) -> None:
    """Refuse equal bins that have no place for some number, since failing on it would reveal it."""
    if ends is None:
        return
    if not (
        isinstance(ends, np.ndarray) and (ends.shape, ends.dtype, type(bins)) == (shape, np.float64, int)
    ):
        raise BudgetSpent("a histogram needs two ends for each column, and a whole number of bins")
    with np.errstate(all="ignore"):
        widths = np.diff(ends)
    if not (np.isfinite(widths).all() and (widths > 0).all() and 1 <= bins <= _MOST_BINS):
        raise BudgetSpent(f"a histogram needs rising ends, and 1 to {_MOST_BINS} bins")


def private_encoder(dataset: Dataset, summing: Summing, rows: int) -> Encoder:
    """Fit the encoder from public constants and DP statistics only. `rows` is their public number."""
    preparation = dataset.preparation
    if not isinstance(preparation, TablePreparation):
        return dataset.fit_encoder(np.zeros(0, np.int64))
    unbounded = preparation.unbounded
    return preparation.public_encoder(_scale_privately(unbounded, summing, rows) if unbounded else ())


def _scale_privately(columns: Sequence[Column], summing: Summing, rows: int) -> list[Scaled]:
    """Find each column's centre and scale. Whatever the noise, every input stays within ±LIMIT."""
    counts, noise = summing(NumberHistograms([column.name for column in columns]))
    ranges = {index: ends for index, octaves in enumerate(counts) if (ends := _range(octaves, noise, rows))}
    parts = [Scaled(column, 0.0, 2.0, LIMIT, flag=True, squash=True) for column in columns]
    if ranges:
        bins = int(np.clip(rows / (3 * noise), 8, _MOST_BINS)) if noise else _MOST_BINS
        names = [columns[index].name for index in ranges]
        counts, noise = summing(NumberHistograms(names, np.array(list(ranges.values())), bins))
        for (index, ends), in_bins in zip(ranges.items(), counts, strict=True):
            parts[index] = Scaled(columns[index], *moments(in_bins, ends, noise), LIMIT, flag=True)
    return parts


def histogram(x: np.ndarray, ends: np.ndarray | None, bins: int) -> np.ndarray:
    """Count values in equal bins between the `ends`, or else by octave."""
    if ends is None:
        return np.bincount(_octave(x), minlength=OCTAVE_BINS)
    return np.bincount(_equal_bin(ends, bins, x), minlength=bins)


def _octave(x: np.ndarray) -> np.ndarray:
    """Find each value's bin by magnitude: positive values first, then negative ones, then zero."""
    octave = np.clip(np.frexp(x)[1] - 1 - _LOWEST, 0, _OCTAVES - 1)
    return np.where(x == 0, _ZERO, octave + _OCTAVES * (x < 0))


def octave_ends() -> np.ndarray:
    """Give the two ends of each octave's bin. The last bin, which holds the zeros, has none."""
    ends = 2.0 ** (_LOWEST + np.arange(_OCTAVES)[:, None] + [0, 1])
    return np.concatenate([ends, -ends])


def _equal_bin(ends: np.ndarray, bins: int, x: np.ndarray) -> np.ndarray:
    """Find each value's bin, among equal bins between the `ends`."""
    return np.clip((x - ends[0]) / (ends[1] - ends[0]) * bins, 0, bins - 1).astype(np.int64)


def _range(counts: np.ndarray, noise: float, rows: int) -> tuple[float, float] | None:
    """Estimate a column's range from its noised octaves. None if noise alone could have filled them."""
    return likeliest_range(counts, noise, rows) if stands_out(_windows(counts).max(), noise) else None


def stands_out(rows: float, noise: float) -> bool:
    """Say whether so many rows in a few octaves show above that noise."""
    return bool(rows > 3.5 * (math.sqrt(_WINDOW) * noise))


def _windows(counts: np.ndarray) -> np.ndarray:
    """Sum the counts in each window of neighbouring octaves, for positive and for negative values."""
    sides = counts[:_ZERO].reshape(2, _OCTAVES)
    return np.asarray(np.lib.stride_tricks.sliding_window_view(sides, _WINDOW, axis=1).sum(axis=2))


def likeliest_range(counts: np.ndarray, noise: float, rows: int, signed: bool = True) -> tuple[float, float]:
    """Find the range around the fullest octaves. Unless `signed`, no value is negative."""
    sides, windows = counts[:_ZERO].reshape(2, _OCTAVES), _windows(counts)
    if not signed:
        windows[1] = -np.inf
    side, start = map(int, np.unravel_index(windows.argmax(), windows.shape))
    window_noise = math.sqrt(_WINDOW) * noise
    negligible = _NEGLIGIBLE_SHARE * rows
    filled = sides[side] > max(1.5 * noise, negligible)
    low = high = start + int(sides[side, start : start + _WINDOW].argmax())
    while low > 0 and filled[low - 1]:
        low -= 1
    while high < _OCTAVES - 1 and filled[high + 1]:
        high += 1
    near, far = 2.0 ** (low + _LOWEST), 2.0 ** (high + 1 + _LOWEST)
    if windows[1 - side, start] > max(2.5 * window_noise, negligible):
        near = -far
    elif counts[_ZERO] > max(2 * noise, negligible):
        near = 0.0
    return (-far, -near) if side else (near, far)


def moments(counts: np.ndarray, ends: tuple[float, float], noise: float) -> tuple[float, float]:
    """Estimate the mean and SD of the bins that stand above the noise."""
    width = (ends[1] - ends[0]) / len(counts)
    middles = ends[0] + width * (np.arange(len(counts)) + 0.5)
    weights = np.where(counts > noise * math.sqrt(2 * math.log(len(counts))), counts, 0)
    if not weights.any():
        return (ends[0] + ends[1]) / 2, (ends[1] - ends[0]) / 4
    mean = float(np.average(middles, weights=weights))
    # Half a bin is added for what the bins, and the tails lost in the noise, cannot show.
    return mean, math.sqrt(np.average((middles - mean) ** 2, weights=weights) + (width / 2) ** 2)
