"""Bounding what one person adds to a sum, where a record is not exactly one row.

A record is what ε protects: a group, such as a patient, with any number of rows; or at a real site a row of
the file, which may lack an outcome. Each release takes at most one row of each record, drawn at random and in
secret. Whatever is drawn, two neighbouring data sets then differ in one row, so a row's ε is the record's.

To take a row of every group would make all patients count the same, though scores count rows. So in training
a group of n rows gives one with a chance of n / cap: every row then counts the same, up to the cap.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

LARGEST_CAP = 16
_NOISE_SDS = 3
# Rough errors in a predicted risk: from leaving out all rows, and from noise as large as the clip.
_ERROR_OF_LOST_ROWS, _ERROR_OF_NOISE = 0.15, 20.0


class RowCap(NamedTuple):
    """How many of a group's `rows` count in full, and the share of groups that then `fill` a sum."""

    rows: int = 1
    fill: float = 1.0


@dataclass(frozen=True, eq=False)
class Records:
    """A client's `count` training records, whose number is public. `of_rows` has each row's, from 0."""

    of_rows: np.ndarray
    count: int

    @cached_property
    def sizes(self) -> np.ndarray:
        """Each record's number of rows."""
        return np.bincount(self.of_rows, minlength=self.count)

    @cached_property
    def _rows_by_record(self) -> np.ndarray:
        return np.argsort(self.of_rows, kind="stable")

    def draw(self, generator: np.random.Generator, cap: int = 1) -> tuple[np.ndarray, np.ndarray]:
        """Draw at most one row of each record: the rows' positions, and whether each record gave one."""
        places = (generator.random(self.count) * np.maximum(self.sizes, cap)).astype(np.int64)
        filled, starts = places < self.sizes, np.cumsum(self.sizes) - self.sizes
        return self._rows_by_record[(starts + places)[filled]], filled

    def histogram(self) -> np.ndarray:
        """Count the records by their number of rows, from 0 to `LARGEST_CAP` or more."""
        return np.bincount(np.minimum(self.sizes, LARGEST_CAP), minlength=LARGEST_CAP + 1)


def choose_cap(histogram: np.ndarray, histogram_noise: float, training_noise: float) -> RowCap:
    """Choose a cap from the noised histogram of all groups' sizes.

    A higher cap loses fewer rows, but leaves fewer groups in a sum beside the same noise. `training_noise` is
    that noise's SD in the mean of all gradients, as a share of the clip.
    """
    counts = np.where(histogram > _NOISE_SDS * histogram_noise, histogram, 0)
    if not counts[1:].any():
        return RowCap()
    caps = range(1, LARGEST_CAP + 1)
    kept = {cap: np.average(np.minimum(np.arange(len(counts)), cap), weights=counts) for cap in caps}

    def error(cap: int) -> float:
        """Estimate the error in a predicted risk at this cap, from lost rows and from noise."""
        lost, fill = 1 - kept[cap] / kept[LARGEST_CAP], kept[cap] / cap
        return math.hypot(_ERROR_OF_LOST_ROWS * lost, _ERROR_OF_NOISE * training_noise / fill)

    best = min(caps, key=error)
    return RowCap(best, min(1.0, float(kept[best] / best)))
