"""Means with 95% intervals. docs/findings.md gives the reasons for each method."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtri, stdtrit

Z95 = 1.959963984540054


class Estimate(NamedTuple):
    """A value with its 95% interval. What cannot be told is NaN."""

    mean: float
    low: float = math.nan
    high: float = math.nan

    @property
    def has_interval(self) -> bool:
        return math.isfinite(self.low) and math.isfinite(self.high)

    def inside(self, least: float, most: float) -> bool:
        """Whether the whole interval lies from `least` to `most`."""
        return least <= self.low and self.high <= most

    def excludes(self, value: float) -> bool:
        return self.low > value or self.high < value

    def shifted(self, by: float) -> "Estimate":
        return Estimate(self.mean + by, self.low + by, self.high + by)

    def times(self, sign: int) -> "Estimate":
        """Multiply the value and its interval by a `sign` of 1 or -1."""
        return self if sign > 0 else Estimate(-self.mean, -self.high, -self.low)

    def within(self, least: float, most: float) -> "Estimate":
        """The interval cut to the values that the measure can take."""
        return Estimate(self.mean, *(float(min(max(end, least), most)) for end in self[1:]))


def half_width(values: ArrayLike, folds: int = 1) -> np.ndarray:
    """Half the 95% t interval of the mean along the first axis; NaN for a single value.

    With `folds` above 1 the values are those of a (repeated) cross-validation. Its folds share training
    rows, so the variance gets Nadeau and Bengio's correction: test rows over training rows.
    """
    array = np.asarray(values, dtype=float)
    count = len(array)
    if count < 2:
        return np.full(array.shape[1:], math.nan)
    overlap = 1 / (folds - 1) if folds > 1 else 0.0
    return np.asarray(stdtrit(count - 1, 0.975) * array.std(axis=0, ddof=1) * math.sqrt(1 / count + overlap))


def mean_interval(values: ArrayLike, folds: int = 1) -> Estimate:
    """Give the mean of one value for each seed and fold, with its t interval.

    Values that are not finite are left out.
    """
    array = np.asarray(values, dtype=float)
    array = array[np.isfinite(array)]
    if not len(array):
        return Estimate(math.nan)
    mean, half = float(array.mean()), float(half_width(array, folds))
    return Estimate(mean, mean - half, mean + half)


def proportion(share: float, count: float, tests: int = 1) -> Estimate:
    """Wilson's interval for a share of `count` independent rows, widened for as many `tests`."""
    if not count:
        return Estimate(math.nan)
    z = float(ndtri(1 - 0.025 / tests))
    z2_over_n = z**2 / count
    centre = (share + z2_over_n / 2) / (1 + z2_over_n)
    half_width = z * math.sqrt(share * (1 - share) / count + z2_over_n / (4 * count)) / (1 + z2_over_n)
    return Estimate(share, min(centre - half_width, share), max(centre + half_width, share)).within(0, 1)


def auroc_interval(area: float, positives: int, negatives: int) -> Estimate:
    """Hanley and McNeil's interval, for an AUROC whose rows are no longer at hand."""
    variance = area * (1 - area)
    variance += (positives - 1) * (area / (2 - area) - area**2)
    variance += (negatives - 1) * (2 * area**2 / (1 + area) - area**2)
    half_width = Z95 * math.sqrt(max(variance, 0) / (positives * negatives))
    return Estimate(area, area - half_width, area + half_width).within(0, 1)


def crossed_mean(values: ArrayLike, rows: ArrayLike, trainings: ArrayLike) -> Estimate:
    """Give the mean of values that each belong to one row and one training, with its t interval.

    The variance is the sum of those clustered by row and by training, with Satterthwaite's degrees of
    freedom. With one training, the interval leaves out the randomness of training.
    """
    array = np.asarray(values, dtype=float)
    if len(np.unique(rows)) < 2:
        return Estimate(float(array.mean()) if len(array) else math.nan)
    mean, parts = float(array.mean()), []
    for clusters in (rows, trainings):
        totals = np.bincount(np.unique(clusters, return_inverse=True)[1], array - mean) / len(array)
        if (count := len(totals)) > 1:
            parts.append((count / (count - 1) * float(totals @ totals), count - 1))
    if not (variance := sum(part for part, _ in parts)):
        return Estimate(mean, mean, mean)
    freedom = 1 / sum((part / variance) ** 2 / degrees for part, degrees in parts)
    half = float(stdtrit(freedom, 0.975)) * math.sqrt(variance)
    return Estimate(mean, mean - half, mean + half)
