"""Centring encoded rows from noised sums, so that a clip is spent on what tells the rows apart.

Whatever the server asks, a client bounds each row's part in a sum by itself. All else is post-processing.
"""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from fedsim.clients.local_data import LocalData
from fedsim.clients.query import Bounds, Scope, Summing, SumQuery, Takes, listed_query
from fedsim.data import limits
from fedsim.models.family import Centring
from fedsim.privacy.mechanism import Mechanism
from fedsim.privacy.steps import BudgetSpent

ROW_NORM = 4.0
"""The mean norm of a table's centred rows. The intercept's input of 1 then takes little of the clip."""
_NOISE_SDS = 2.5
_LEAST_NORM = 0.2


class _CentringSum(SumQuery):
    """One of the two sums behind a model's centring. The second is taken about a `centre`."""

    centre: np.ndarray | None

    serves: ClassVar[tuple[Centring, ...]]
    takes, budget_name = Takes.FEATURES, "centring"
    shares: ClassVar = {"gaussian": 0.3, "laplace": 0.1}
    # By the counts of classes. Sums of rows have 1/2, and outer products 1/√2 in L2 and 1/2 in L1.
    zeroed: ClassVar = {"gaussian": (2 / 3) ** 0.5, "laplace": 2 / 3}

    @classmethod
    def allowance(cls, scope: Scope) -> int:
        if scope.private and not scope.prepares_privately:
            return 0
        return 2 if scope.family.centring(scope.private) in cls.serves else 0

    def _require_one_centre(self) -> None:
        """Refuse a request with several centres."""
        if np.asarray(self.centre).ndim != 1:  # Each further centre would count every row again.
            raise BudgetSpent("distances are summed from one centre only")


def _clipped_sum(x: np.ndarray, radius: float, l1_radius: float) -> np.ndarray:
    """Sum the rows, each clipped to `radius` in L2 and to `l1_radius` in L1."""
    factors = np.minimum(
        Mechanism("gaussian", radius).factors(np.linalg.norm(x, axis=1)),
        Mechanism("laplace", l1_radius).factors(np.linalg.norm(x, 1, axis=1)),
    )
    kept = factors > 0
    return np.asarray((x[kept] * factors[kept, None]).sum(axis=0, dtype=np.float64))


@listed_query
@dataclass(frozen=True)
class RowSums(_CentringSum):
    """Sum the clipped rows of a table of so many `columns`, each of which has a norm of about 1.

    About a `centre` it counts each class instead, and then adds up the rows' distances from the centre, as
    shares of the `radius` and at most 1.
    """

    columns: int
    centre: np.ndarray | None = None

    name, serves = "centring", (Centring.TABLE, Centring.STEPS)

    @property
    def radius(self) -> float:
        return math.sqrt(self.columns)

    def run(self, local: LocalData, draws: np.random.Generator) -> np.ndarray:
        assert local.task is not None
        x, classes = local.train.x, local.task.model_arguments.get("n_classes", 0)
        if self.centre is None:
            return _clipped_sum(x, self.radius, 1.5 * self.columns)
        distances = np.fmin(np.linalg.norm(x - self.centre, axis=1) / self.radius, 1)
        counts = np.bincount(local.train.y, minlength=classes) if classes else np.zeros(0)
        return np.append(counts, distances.sum(dtype=np.float64))

    def sensitivity(self) -> Bounds:
        if type(self.columns) is not int or not 1 <= self.columns <= limits.COLUMNS:
            raise BudgetSpent("a table has a whole number of columns")
        if self.centre is None:
            return Bounds(2 * self.radius, 3.0 * self.columns)
        self._require_one_centre()
        return Bounds(math.sqrt(3), 3.0)

    @classmethod
    def disclosure(cls, scope: Scope) -> str:
        return "for the model's centring and its start, two sums of the scaled rows and of their classes"


@listed_query
@dataclass(frozen=True)
class WhiteningSums(_CentringSum):
    """Sum rows of so many `inputs`, each clipped to a norm of 1.

    About a `centre` it sums the outer products of the rows' directions from there instead.
    """

    inputs: int
    centre: np.ndarray | None = None

    name, serves = "whitening", (Centring.WHITENING,)

    def run(self, local: LocalData, draws: np.random.Generator) -> np.ndarray:
        if self.centre is None:
            return _clipped_sum(local.train.x, 1.0, math.sqrt(self.inputs))
        x = local.train.x - self.centre.astype(np.float64)
        norms = np.linalg.norm(x, axis=1)
        kept = np.isfinite(norms) & (norms > 0)
        directions = x[kept] / norms[kept, None]
        return np.asarray(directions.T @ directions)

    def sensitivity(self) -> Bounds:
        if self.centre is None:
            return Bounds(2.0, 2 * math.sqrt(self.inputs))
        self._require_one_centre()
        return Bounds(math.sqrt(2), 2.0 * self.inputs)  # Two outer products are at most a right angle apart.

    @classmethod
    def disclosure(cls, scope: Scope) -> str:
        return "the two sums behind the model's centring and whitening"


def whiten(inputs: int, summing: Summing, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Find a centre, and a matrix that shrinks the directions in which the centred rows vary most.

    Directions whose variance is lost in the noise stay as they are.
    """
    centre = (summing(WhiteningSums(inputs)).total / rows).astype(np.float32)
    total, noise = summing(WhiteningSums(inputs, centre))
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


def centre_table(columns: int, summing: Summing, rows: int) -> TableCentring:
    """Find a table's centre, its rows' mean norm and its classes' shares, from two sums over `rows` rows."""
    total, noise = summing(RowSums(columns))
    # Most inputs are the empty buckets of categories, where a noised mean would only lengthen every row.
    centre = np.where(np.abs(total) > _NOISE_SDS * noise, total / rows, 0).astype(np.float32)
    total, noise = summing(RowSums(columns, centre))
    counts, error = total[:-1], noise / rows
    norm = math.sqrt(columns) * float(np.clip(total[-1] / rows, min(_LEAST_NORM + 2 * error, 1), 1))
    if not len(counts):
        return TableCentring(centre, ROW_NORM / norm, counts, 1.0)
    counted = counted_rows(counts, noise, rows)
    # No share is taken to be below what the noise lets one tell from zero.
    shares = np.maximum((counts + (counted - counts.sum()) / len(counts)) / counted, error / 2 + 0.5 / rows)
    shares /= shares.sum()
    return TableCentring(centre, ROW_NORM / norm, shares, 1 / _largest_error(shares, error))


def counted_rows(counts: np.ndarray, noise: float, records: int) -> float:
    """Estimate the rows in a noised histogram: as many as there are `records`, unless clearly fewer.

    At a real site a record with no outcome is in no bin.
    """
    total = float(counts.sum())
    return max(total, 1.0) if total < records - 4 * noise * math.sqrt(counts.size) else records


def _largest_error(shares: np.ndarray, noise: float) -> float:
    """Estimate the largest prediction errors, which must stay unclipped to keep risks calibrated.

    Under much noise a model stays near the base rates. With two even classes its errors are then all near
    0.5, and would fill only half of the clip.
    """
    if len(shares) > 2 or not noise:
        return 1.0
    return min(1.0, float(shares.max()) + 0.05 + 0.004 / noise)
