"""Centring encoded rows from noised sums, so that a clip is spent on what tells the rows apart.

Whatever the server asks, a client bounds each row's part in a sum by itself. All else is post-processing.
"""

import math
from dataclasses import dataclass

import numpy as np

from fedsim.data.client_data import ClientData, Question
from fedsim.data.dataset import Release
from fedsim.privacy.mechanism import Mechanism
from fedsim.privacy.steps import BudgetSpent
from fedsim.types import Request

ROW_NORM = 4.0
"""The mean norm of a table's centred rows. The intercept's input of 1 then takes little of the clip."""
_NOISE_SDS = 2.5
_LEAST_NORM = 0.2


@dataclass(frozen=True)
class RowSums:
    """The sum of a client's rows, each cut down to `radius` in L2 and to `l1_radius` in L1.

    Asked about a `centre`, it counts each of the `classes` instead, and then adds up the rows' distances
    from the centre, as shares of `radius` and at most 1.
    """

    radius: float
    l1_radius: float
    classes: int = 0

    def total(self, data: ClientData, question: Question) -> np.ndarray:
        x, asked = data.train.x, question.request.arrays
        if "centre" in asked:
            distances = np.fmin(np.linalg.norm(x - asked["centre"], axis=1) / self.radius, 1)
            counts = np.bincount(data.train.y, minlength=self.classes) if self.classes else np.zeros(0)
            return np.append(counts, distances.sum(dtype=np.float64))
        factors = np.minimum(
            Mechanism("gaussian", self.radius).factors(np.linalg.norm(x, axis=1)),
            Mechanism("laplace", self.l1_radius).factors(np.linalg.norm(x, 1, axis=1)),
        )
        kept = factors > 0
        return (x[kept] * factors[kept, None]).sum(axis=0, dtype=np.float64)

    def bounds(self, request: Request) -> tuple[float, float]:
        if "centre" not in request.arrays:
            return 2 * self.radius, 2 * self.l1_radius
        if np.ndim(request.arrays["centre"]) != 1:  # Each further centre would count every row again.
            raise BudgetSpent("distances are summed from one centre only")
        return math.sqrt(3), 3.0


@dataclass(frozen=True)
class Moments:
    """The sum of a client's rows of `inputs` numbers, each cut down to a norm of 1.

    Asked about a `centre`, it sums the outer products of the rows' directions from there instead.
    """

    inputs: int

    def total(self, data: ClientData, question: Question) -> np.ndarray:
        asked = question.request.arrays
        if "centre" not in asked:
            return self._rows.total(data, question)
        x = data.train.x - asked["centre"].astype(np.float64)
        norms = np.linalg.norm(x, axis=1)
        kept = np.isfinite(norms) & (norms > 0)
        directions = x[kept] / norms[kept, None]
        return directions.T @ directions

    def bounds(self, request: Request) -> tuple[float, float]:
        # Two outer products are never more than a right angle apart.
        return (math.sqrt(2), 2.0 * self.inputs) if "centre" in request.arrays else self._rows.bounds(request)

    @property
    def _rows(self) -> RowSums:
        return RowSums(1.0, math.sqrt(self.inputs))


def whiten(release: Release, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """A centre, and a matrix that shrinks the directions in which the centred rows vary most.

    They come from two releases of `Moments`. Directions whose variance is lost in the noise stay as they are.
    """
    centre = (release({})[0] / rows).astype(np.float32)
    total, noise = release({"centre": centre})
    variances, axes = np.linalg.eigh((total + total.T) / (2 * rows))
    # The noise alone has eigenvalues of up to its SD times √(2 · inputs).
    floor = max(0.7 * noise / rows * math.sqrt(2 * len(centre)), 2 / len(centre))
    return centre, (axes * np.sqrt(floor / np.maximum(variances, floor)) @ axes.T).astype(np.float32)


@dataclass(frozen=True)
class TableCentring:
    """What a linear model of a table starts from. `shares` are those of the classes."""

    centre: np.ndarray
    gain: float
    shares: np.ndarray
    loss_weight: float


def table_sums(columns: int, classes: int) -> RowSums:
    """An encoded column has a norm of about 1."""
    return RowSums(math.sqrt(columns), 1.5 * columns, classes)


def centre_table(sums: RowSums, release: Release, rows: int) -> TableCentring:
    """From two releases of `sums`, over `rows` rows."""
    total, noise = release({})
    # Most inputs are the empty buckets of categories, where a noised mean would only lengthen every row.
    centre = np.where(np.abs(total) > _NOISE_SDS * noise, total / rows, 0).astype(np.float32)
    total, noise = release({"centre": centre})
    counts, error = total[:-1], noise / rows
    norm = sums.radius * float(np.clip(total[-1] / rows, min(_LEAST_NORM + 2 * error, 1), 1))
    if not sums.classes:
        return TableCentring(centre, ROW_NORM / norm, counts, 1.0)
    counted = counted_rows(counts, noise, rows)
    # No share is taken to be below what the noise lets one tell from zero.
    shares = np.maximum((counts + (counted - counts.sum()) / len(counts)) / counted, error / 2 + 0.5 / rows)
    shares /= shares.sum()
    return TableCentring(centre, ROW_NORM / norm, shares, 1 / _largest_error(shares, error))


def counted_rows(counts: np.ndarray, noise: float, records: int) -> float:
    """How many rows a noised histogram counts: as many as there are `records`, unless clearly fewer.

    At a real site a record with no outcome is in no bin.
    """
    total = float(counts.sum())
    return max(total, 1.0) if total < records - 4 * noise * math.sqrt(counts.size) else records


def _largest_error(shares: np.ndarray, noise: float) -> float:
    """The size of the largest prediction errors, which the clip must leave whole to keep risks calibrated.

    Under much noise a model stays near the base rates. With two even classes its errors are then all near
    0.5, and would fill only half of the clip.
    """
    if len(shares) > 2 or not noise:
        return 1.0
    return min(1.0, float(shares.max()) + 0.05 + 0.004 / noise)
