"""The server's side of a private GLM, after the noisy Newton method of Avella-Medina, Bradshaw and Loh.

1. Two noised Gram matrices whiten the terms.
2. Each site's noised mean row centres its rows, so that the slopes hardly depend on its noised intercept.
3. Each round releases a gradient. Near the fit they all estimate one linear function, so they are averaged.
4. Two noised Hessians give the steps their length, and the estimate its covariance.

The covariance is H⁻¹ (M + N + S) H⁻¹: M from sampling, N from the noise in the mean gradient, and S for the
confounding that may be left by sites that are too small to tell their intercept through the noise.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
from scipy.special import expit, logit

from fedsim.models.glm import sums
from fedsim.models.glm.inference import Fit
from fedsim.models.glm.model import GlmModel
from fedsim.models.glm.private.bounded import View, unpacked_triangle
from fedsim.models.glm.private.nuisance import LONGEST_STEP, Baseline, Sites, towards
from fedsim.models.glm.sums import INTERCEPTS, SITES, SLOPES
from fedsim.types import ArrayDict

GRAM, TOTALS, SITE_MEANS, SITE_RESIDUALS = "Gram matrix", "counts", "site means", "site intercepts"
GRADIENT, HESSIAN, BASELINE = "gradient", "Hessian", "baseline hazard"
GRAM_PASSES, HESSIANS = 2, 2
SITE_ROUNDS = (0, 2, 4, 7, 11)
"""After these rounds the sites' intercepts are brought up to date, and but for the first the baseline."""
RADIUS = 1.15
"""In root-mean-square lengths of a whitened row."""
WASTED_ROUNDS = 2.5
"""About so many gradients are taken too far from the fit to count in the mean."""
_CAPS = {"classification": 1.0, "regression": 2.0, "survival": 2.0}
_UNBOUNDED = 1e6
_CLEAR_OF_NOISE = 1.5
"""A direction counts only if its curvature is so many times what noise alone could give it."""


class Channel(Protocol):
    """Releases a private GLM's sums, each with the SD of its noise."""

    @property
    def site_rows(self) -> np.ndarray:
        """Each site's public number of records. Without sites' intercepts, all rows are one site."""

    @property
    def bounds_rows(self) -> bool:
        """False at ε = inf, where nothing is bounded."""

    def total(self, kind: str, view: View) -> tuple[np.ndarray, float]:
        """Sum over all clients. Where each adds its own noise, the small ones count for less."""

    def by_site(self, kind: str, view: View) -> tuple[np.ndarray, float]: ...

    def weighing(self, view: View) -> "Weighing":
        """Say how `total` would weigh the sites under this view."""


@dataclass(frozen=True)
class Weighing:
    """The mean of each site's rows' weights, the mean of their squares, and the noise in one gradient."""

    weights: np.ndarray
    squares: np.ndarray
    noise: float


@dataclass(frozen=True)
class Whitening:
    """The `basis` that whitens a constant and the terms, and the terms' `means`.

    The whitened terms' variance may be off by `slack` in some direction.
    """

    basis: np.ndarray
    means: np.ndarray
    slack: float


def blank_view(task: str, terms: int, sites: int) -> View:
    """Make a view that has the bounds for so many terms, takes them as they are, and has no model."""
    size = terms + 1
    return View(
        {}, np.eye(size), np.zeros((sites, size)), np.ones(sites), RADIUS * math.sqrt(size), _CAPS[task]
    )


def _first_view(model: GlmModel, channel: Channel) -> View:
    view = replace(blank_view(model.task.name, len(model.terms), len(channel.site_rows)), weights=model.zeros)
    return view if channel.bounds_rows else replace(view, radius=_UNBOUNDED, cap=_UNBOUNDED)


def least_curvature(noise: float, size: int) -> float:
    """Give the curvature from which a direction counts, in a Hessian with noise of this SD."""
    return _CLEAR_OF_NOISE * _largest_from_noise(noise, size)


def _largest_from_noise(noise: float, size: int) -> float:
    """Estimate the largest eigenvalue that noise of this SD gives a packed symmetric matrix."""
    return noise * math.sqrt(2 * size)


def whiten(model: GlmModel, channel: Channel) -> Whitening:
    """Find the basis in which the terms have mean 0 and are uncorrelated, as far as noise lets it be seen."""
    view, size = _first_view(model, channel), len(model.terms)
    rows = float(channel.weighing(view).weights @ channel.site_rows)
    # A rare category's rows would else grow so long that their weights fall to nothing.
    jumps = np.array([term.is_indicator / term.step for term in model.terms.fitted])
    least = np.diag(jumps**2 / (2 * view.radius**2))
    for _ in range(GRAM_PASSES):
        total, noise = channel.total(GRAM, view)
        gram = unpacked_triangle(total)
        count = rows * float(towards(0.85, 0.3, gram[0, 0] / rows, noise / rows).clip(0.05, 1))
        means = towards(0, 0.7, gram[0, 1:] / count, noise / count / math.sqrt(2))
        covariance = gram[1:, 1:] / count - np.outer(means, means)
        variances, axes = np.linalg.eigh(covariance + view.basis[1:, 1:].T @ least @ view.basis[1:, 1:])
        slack = _largest_from_noise(noise, size) / count
        variances = towards(1, 1, np.maximum(variances, np.clip(slack, 1e-4, 1)), slack)
        step = np.eye(size + 1)
        step[1:, 1:] = axes / np.sqrt(variances) @ axes.T
        step[0, 1:] = -means @ step[1:, 1:]
        view = replace(view, basis=view.basis @ step)
    return Whitening(view.basis, np.linalg.inv(view.basis)[0, 1:], slack)


class PrivateFit:
    """Fits a GLM in so many `rounds`. Its point has the constant and the slopes in whitened coordinates."""

    def __init__(self, model: GlmModel, whitening: Whitening, channel: Channel, rounds: int) -> None:
        self._model, self._channel, self._rounds, self._task = model, channel, rounds, model.task.name
        view = _first_view(model, channel)
        self._view, size = replace(view, basis=whitening.basis), len(whitening.basis)
        self._point = self._point_of_baseline = np.zeros(size)
        self._baseline: Baseline | None = None
        self._baseline_error = 0.0
        self._sites: Sites | None = None
        self._count()
        if SITES in model.zeros:
            self._sites = Sites(*channel.by_site(SITE_MEANS, self._current), channel.site_rows)
            self._view = replace(self._view, centres=self._sites.centres)
            self._update_sites()
            self._view = replace(self._view, site_weights=self._site_weights(self._sites))
        self._weighing = channel.weighing(self._view)
        information = (
            self._curvature * self.rows * np.average(self._weighing.weights, weights=channel.site_rows)
        )
        self._hessian = information * np.diag([1, *[1 + min(whitening.slack, size) / 2] * (size - 1)])
        self._hessian_noise, self._hessians, self._roughness = 0.0, 0, min(1.0, 0.3 + whitening.slack)
        self._mean_point, self._mean_gradient, self._variance, self._error = (
            self._point,
            self._point,
            np.inf,
            0.0,
        )
        self.round = 0

    @property
    def weights(self) -> ArrayDict:
        return self._weights_at(self._point)

    def _weights_at(self, point: np.ndarray) -> ArrayDict:
        constant, *slopes = self._view.basis @ point
        weights = self._model.zeros
        intercepts = self._baseline.log_hazards if self._baseline else weights[INTERCEPTS]
        weights |= {SLOPES: np.array([slopes]), INTERCEPTS: intercepts + constant}
        if self._sites:
            weights[SITES] = (self._sites.shifts - self._sites.centres @ point)[:, None]
        return weights

    @property
    def _current(self) -> View:
        return replace(self._view, weights=self.weights)

    def _count(self) -> None:
        """Release the number of complete rows, and start the intercepts from the outcome's totals."""
        (rows, *outcomes), noise = self._channel.total(TOTALS, self._current)
        public = self._channel.site_rows.sum()
        self.rows = float(public * towards(0.97, 0.3, rows / public, noise / public).clip(0.02, 1))
        self.count_noise, self._curvature = noise, 0.95
        observed, expected = np.split(np.array(outcomes), 2)
        least = min(0.5, max(1, noise) / self.rows)
        if self._task == "classification":
            rate = float(np.clip(observed[0] / self.rows, least, 1 - least))
            self._point[0], self._curvature = logit(rate), rate * (1 - rate)
        elif self._task == "survival":
            self._curvature = float(np.clip(observed.sum() / self.rows, least, 1))
            expected, cushion = self._view.cap * expected, 3 * noise + 1e-3
            self._point[0] = math.log((max(observed.sum(), 0) + cushion) / (max(expected.sum(), 0) + cushion))
            self._baseline = Baseline(self._model.zeros[INTERCEPTS], observed, self.rows)

    def _update_baseline(self, baseline: Baseline) -> None:
        (_, *outcomes), noise = self._channel.total(BASELINE, self._current)
        observed, expected = np.split(np.array(outcomes), 2)
        moved = float(np.linalg.norm(self._point - self._point_of_baseline))
        baseline.update(observed, self._view.cap * expected, noise, moved)
        self._point_of_baseline = self._point

    def _update_sites(self) -> None:
        assert self._sites
        view, curvatures = self._current, np.full(len(self._sites.shifts), self._curvature)
        if self._task == "classification":
            risks = expit(self._point[0] + np.append(self._sites.shifts, 0))
            curvatures *= (risks * (1 - risks))[:-1] / (risks[-1] * (1 - risks[-1]))
        elif self._task == "survival":
            curvatures = np.minimum(curvatures * np.exp(self._sites.shifts), view.cap)
        unweighted = replace(view, site_weights=np.ones(len(curvatures)))
        residuals, noise = self._channel.by_site(SITE_RESIDUALS, unweighted)
        self._sites.update(residuals[:, 0], noise, np.maximum(curvatures, self._curvature / 3))

    def _site_weights(self, sites: Sites) -> np.ndarray:
        """Weigh down the sites that would add more confounding than information."""
        information = sites.rows * self._curvature

        def variance(site_weights: np.ndarray) -> float:
            weighing = self._channel.weighing(replace(self._view, site_weights=site_weights))
            spread = weighing.squares @ information + weighing.noise**2 / self._rounds
            spread += sites.confounding(weighing.weights * information).mean()
            return float(spread / (weighing.weights @ information) ** 2)

        return min(sites.weighings, key=variance)

    def step(self) -> None:
        """Release a gradient, and move to the best point that all gradients so far allow."""
        gradient, noise = self._channel.total(GRADIENT, self._current)
        # The earlier gradients count for less, the further from here they were taken.
        gain = 1 / (1 + noise**2 / (self._variance + self._error + 1e-300))
        self._variance = (0 if gain == 1 else (1 - gain) ** 2 * self._variance) + (gain * noise) ** 2
        self._mean_point = self._mean_point + gain * (self._point - self._mean_point)
        self._mean_gradient = self._mean_gradient + gain * (gradient - self._mean_gradient)
        if self._baseline:
            self._baseline_error += gain * (self._baseline.error - self._baseline_error)
        self.round += 1
        if self.round in (math.ceil(self._rounds / 3), self._rounds):
            self._update_hessian()
        step = self._shrunken_point() - self._point
        self._point = self._point + step / max(1, np.linalg.norm(step) / LONGEST_STEP)
        self._error = self._linearisation_error(self._point)
        if self._sites and self.round in SITE_ROUNDS:
            self._update_sites()
        if self._baseline and self.round in SITE_ROUNDS:
            self._update_baseline(self._baseline)
        if self.round == self._rounds:
            self.fit = self._final_fit()

    def _update_hessian(self) -> None:
        """Release a Hessian, and average it with the first as far as the two agree within their noise."""
        total, noise = self._channel.total(HESSIAN, self._current)
        hessian, size = unpacked_triangle(total), len(self._point)
        if self._hessians:
            apart = np.sum((hessian - self._hessian) ** 2) / len(total)
            earlier = max(noise**2, apart - noise**2 * (1 + 4 / math.sqrt(len(total)))) + 1e-300
            gain = earlier / (earlier + noise**2)
            hessian, noise = self._hessian + gain * (hessian - self._hessian), noise * math.sqrt(gain)
        self._hessian, self._hessian_noise, self._hessians = hessian, noise, self._hessians + 1
        self._roughness = min(1.0, _largest_from_noise(noise, size) / 2 / self._curvatures()[0].mean())

    def _curvatures(self) -> tuple[np.ndarray, np.ndarray, float]:
        """Give the Hessian's eigenvalues and axes, and the floor to which the small ones are raised."""
        values, axes = np.linalg.eigh(self._hessian)
        floor = max(_largest_from_noise(self._hessian_noise, len(values)), 1e-6 * values[-1], 1e-6)
        return np.maximum(values, floor), axes, floor

    def _shrunken_point(self) -> np.ndarray:
        """Solve for a zero of the mean gradient, with a prior for the slopes that noise would drown."""
        values, axes, _ = self._curvatures()
        hessian, to_slopes = axes * values @ axes.T, self._view.basis[1:]
        prior = to_slopes.T @ to_slopes * max(1, len(to_slopes) / 4) * self._variance
        step = np.linalg.solve(
            hessian @ hessian + prior, hessian @ self._mean_gradient - prior @ self._mean_point
        )
        return np.asarray(self._mean_point + step)

    def _linearisation_error(self, point: np.ndarray) -> float:
        """Estimate the square error in a coordinate of the mean gradient, once it is carried to a point."""
        distance, values = float(np.linalg.norm(point - self._mean_point)), self._curvatures()[0]
        return float((values.mean() * distance * (self._roughness + distance / 2)) ** 2 / len(values))

    def _final_fit(self) -> Fit:
        """Take the prior out of the directions that stand clear of the noise, and compute the covariance."""
        values, axes, floor = self._curvatures()
        clear, hessian = values > _CLEAR_OF_NOISE * floor, axes * values @ axes.T
        left = self._mean_gradient - hessian @ (self._point - self._mean_point)
        self._point = self._point + axes[:, clear] @ (left @ axes[:, clear] / values[clear])
        rows, weighing = self._channel.site_rows, self._weighing
        sampling = (weighing.squares @ rows) / (weighing.weights @ rows)
        if self._task == "regression":  # Huber's residuals are cut off in rows that have no curvature.
            (_, squares, _), noise = self._channel.total(TOTALS, self._current)
            sampling *= self._view.cap**2 * (max(squares, 0) + noise) / self.rows / 0.9
        added = np.full(len(values), self._variance + self._linearisation_error(self._point))
        if self._sites:
            added += self._sites.confounding(weighing.weights * self._sites.rows * self._curvature)
        # A curvature near the noise is as likely too large as too small, and too large would flatter.
        inverse = axes / np.sqrt(values**2 - (floor / 2) ** 2) @ axes.T
        covariance = inverse @ (sampling * hessian + np.diag(added)) @ inverse
        slopes = np.append(0, self._point[1:])
        covariance += np.outer(slopes, slopes) * self._baseline_error**2
        unclear = axes[:, ~clear] @ axes[:, ~clear].T
        return self._as_weights(covariance, unclear @ covariance @ unclear)

    def _as_weights(self, covariance: np.ndarray, doubt: np.ndarray) -> Fit:
        """Carry the point's covariance over to the model's weights."""
        origin, weights = sums.flat(self._weights_at(self._point * 0)), self.weights
        moves = np.array([sums.flat(self._weights_at(axis)) - origin for axis in np.eye(len(covariance))])
        covariance, doubt = moves.T @ covariance @ moves, moves.T @ doubt @ moves
        if self._sites:
            covariance[0, 0] += self._sites.mean_variance(weights[sums.SITE_SHARES])
        none = np.zeros((len(origin), 0))
        return Fit(weights, covariance, none, none, np.full(len(origin), np.inf), doubt=doubt)


def client_weights(
    sizes: Sequence[int] | np.ndarray, curvature: float, noise: float, rounds: int
) -> np.ndarray:
    """Weigh clients that each add this `noise` to a gradient, by the share of signal in their mean one."""
    information = curvature * np.asarray(sizes, np.float64)
    weights = information / (information + noise**2 / rounds)
    return np.asarray(weights / weights.max())
