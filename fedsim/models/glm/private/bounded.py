"""The sums of a private GLM, in each of which a row's effect is bounded.

A row's terms are whitened to z, and the row is weighed down if z is long. The weight depends on the inputs
alone, so the estimating equation stays unbiased, which it would not be with a clipped gradient. A row with a
gap, or with anything that is not finite, adds zero.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from fedsim.models.glm import sums
from fedsim.store.records import storable
from fedsim.tasks.regression import Regression
from fedsim.tasks.survival import Survival
from fedsim.tasks.task import Task
from fedsim.types import ArrayDict, Rows

HESSIAN_REACH = 1.2
"""Beyond so many radii a row's weight falls with the square of its length, which bounds its Hessian too."""


@storable
@dataclass(frozen=True)
class View:
    """How a client looks at its rows for one sum.

    z is a constant 1 and the terms, times `basis`, less the row's site's `centres`. A row with z beyond the
    `radius` is weighed down, and every row by its `site_weights`. Residuals are those at the model's
    `weights`, and `cap` bounds them in a linear or a hazard model. A client that holds several sites sums
    them `apart`.
    """

    weights: ArrayDict
    basis: np.ndarray
    centres: np.ndarray
    site_weights: np.ndarray
    radius: float
    cap: float
    apart: bool = False

    def is_bounded(self) -> bool:
        """Check, without any row, all that the bounds rest on."""
        arrays = (self.basis, self.centres, self.site_weights, *self.weights.values())
        if not all(isinstance(array, np.ndarray) and array.dtype == np.float64 for array in arrays):
            return False
        if not all(type(bound) is float and 1 <= bound < 1e9 for bound in (self.radius, self.cap)):
            return False
        shapes = self.basis.shape, self.centres.shape, self.site_weights.shape
        size, sites = len(self.basis), self.site_weights.size
        in_range = ((self.site_weights >= 0) & (self.site_weights <= 1)).all()
        return bool(sites and in_range and shapes == ((size, size), (sites, size), (sites,)))


def largest_curvature(task: Task) -> float:
    return 1.0 if isinstance(task, Survival | Regression) else 0.25


class Weighed:
    """A client's rows of the design matrix as a `View` shows them: each one's z, site and weight."""

    def __init__(self, task: Task, view: View, rows: Rows) -> None:
        self._task, self._view, self._rows = task, view, rows
        x, sites, counted = sums.parts_of(rows.x, view.weights)
        self.sites = sites.clip(0, len(view.centres) - 1)
        z = view.basis[0] + x @ view.basis[1:] - view.centres[self.sites]
        lengths = np.sqrt(np.einsum("ij,ij->i", z, z))
        self.counted = np.isfinite(lengths) & (counted == 1)
        self.z = np.where(self.counted[:, None], z, 0)
        self.reach = view.radius / np.where(self.counted, np.maximum(lengths, view.radius), np.inf)
        self.weights = (
            np.minimum(self.reach, (HESSIAN_REACH * self.reach) ** 2) * view.site_weights[self.sites]
        )

    def outcomes(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Give each row's observed and expected outcome by interval, and its curvature. All are bounded.

        A linear model's residual is Huber's. In a hazard model a row is weighed down if its predicted hazard
        over all intervals exceeds the cap, which its own time has no part in.
        """
        task, cap, y = self._task, self._view.cap, self._rows.y
        outputs = np.nan_to_num(sums.linear(self._view.weights, self._rows.x)).clip(-50, 50)
        if isinstance(task, Survival):
            exposures, failed = task.person_periods(y)
            hazards = np.exp(outputs)
            kept = np.minimum(1, cap / hazards.sum(axis=1, keepdims=True))
            # At the fit a row's event has the mean of its curvature, and a smaller bound.
            return kept * failed, kept * exposures * hazards, (kept * failed).sum(axis=1)
        if isinstance(task, Regression):
            residuals = np.nan_to_num((y[:, None] - task.centre) / (task.scale or 1.0) - outputs)
            return residuals.clip(-cap, cap), outputs * 0, 1.0 * (np.abs(residuals[:, 0]) < cap)
        risks = expit(outputs)
        return 1.0 * (y[:, None] == 1), risks, risks[:, 0] * (1 - risks[:, 0])

    def residuals(self) -> np.ndarray:
        observed, expected, _ = self.outcomes()
        return np.asarray((observed - expected).sum(axis=1))

    def by_site(self, values: np.ndarray) -> np.ndarray:
        """Sum weighted values for each site, or for the one site that the client is."""
        if not self._view.apart:
            return np.asarray((self.weights @ values)[None])
        return sums.by_label(values, self.weights, self.sites, len(self._view.centres))


def packed_triangle(matrix: np.ndarray) -> np.ndarray:
    """Take a symmetric matrix's upper triangle, scaled so that its norm is the whole matrix's."""
    rows, columns = np.triu_indices(len(matrix))
    return np.asarray(matrix[rows, columns] * np.where(rows == columns, 1, math.sqrt(2)))


def unpacked_triangle(triangle: np.ndarray) -> np.ndarray:
    size = math.isqrt(2 * len(triangle))
    matrix = np.zeros((size, size))
    matrix[np.triu_indices(size)] = triangle / math.sqrt(2)
    return np.asarray(matrix + matrix.T - np.diag(np.diag(matrix)) * (2 - math.sqrt(2)))
