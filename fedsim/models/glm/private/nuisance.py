"""What a private GLM fits beside its slopes: the sites' intercepts, and the shape of a baseline hazard.

Each is followed from noised sums, and says how much its error can add to the slopes' variance.
"""

import math

import numpy as np

LONGEST_STEP = 1.5
_CONFOUNDING = 0.6
"""The assumed correlation, over the sites, between a term's mean and the outcome's."""


def towards(prior: float, spread: float, value: np.ndarray | float, noise: float) -> np.ndarray:
    """Draw a noised value towards a prior mean with that SD."""
    return np.asarray(prior + (value - prior) * spread**2 / (spread**2 + noise**2))


def _between_sites(values: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """Estimate the variance of the sites' true values about 0. It errs upwards, to shrink too little."""
    weights = 1 / (noise + 0.05) ** 2
    estimate = (weights * (values**2 - noise)).sum(axis=0) / weights.sum(axis=0)
    return np.asarray(estimate.clip(0, 9) + np.sqrt(2 / weights.sum(axis=0)).clip(0, 1))


class Sites:
    """The sites' centres and intercepts, each shrunk as far as its noise calls for."""

    def __init__(self, totals: np.ndarray, noise: float, rows: np.ndarray) -> None:
        """Take the noised totals of each site's weights and weighted z, and its public number of rows."""
        overall = np.clip(totals[:, 0].sum() / rows.sum(), 0.05, 1)
        overall = float(towards(0.9, 0.2, overall, noise * math.sqrt(len(rows)) / rows.sum()))
        shares = overall + (totals[:, 0] / rows - overall) * 0.01 / (0.01 + (noise / rows) ** 2)
        self.rows = rows * shares.clip(1e-3, 1)
        means, variances = totals / self.rows[:, None], (noise / self.rows[:, None]) ** 2
        self._centre_spread = _between_sites(means, variances).clip(0, 1)
        kept = self._centre_spread / (self._centre_spread + variances)
        self.centres, self._centre_error = kept * means, kept * variances
        self.centres[:, 0] = self._centre_error[:, 0] = 0
        self.shifts, self._raw, self._noise = (
            np.zeros(len(rows)),
            np.zeros(len(rows)),
            np.full(len(rows), np.inf),
        )
        self._spread, self._error = 1.0, np.ones(len(rows))

    def update(self, residuals: np.ndarray, noise: float, curvatures: np.ndarray) -> None:
        """Take a Newton step for each intercept from noised residuals, and average it with the earlier."""
        information = self.rows * curvatures
        steps, variances = residuals / information, (noise / information) ** 2 + 1e-12
        weights = 1 / (variances + self._spread)
        steps -= np.average(steps, weights=weights)  # The common intercept takes what all sites share.
        longest = LONGEST_STEP + 3 * np.sqrt(variances)
        steps = steps.clip(-longest, longest)
        gains = 1 / (1 + variances / self._noise)
        self._raw += gains * (self.shifts + steps - self._raw)
        self._raw -= np.average(self._raw, weights=weights)
        self._noise = gains * variances
        self._spread = float(_between_sites(self._raw, self._noise))
        kept = self._spread / (self._spread + self._noise)
        moved, self.shifts, self._error = kept * self._raw - self.shifts, kept * self._raw, kept * self._noise
        self._noise = self._noise + (0.3 * moved) ** 2 + 1e-12  # A long step is a rough one.

    @property
    def doubts(self) -> np.ndarray:
        """By site and term, how much of the covariance of centre and intercept the shrinking leaves in."""
        return np.asarray(
            self._error[:, None] * self._centre_error / np.sqrt(self._spread * self._centre_spread)
        )

    @property
    def weighings(self) -> list[np.ndarray]:
        """Weights for the sites, from equal ones to those that nearly leave the doubtful sites out."""
        doubts = self.doubts.mean(axis=1)
        candidates = [1 / (1 + strictness * doubts) for strictness in (0, 3, 10, 30, 100, 300)]
        return [weights / weights.max() for weights in candidates]

    def confounding(self, information: np.ndarray) -> np.ndarray:
        """Estimate the mean square of what the sites' errors add to each coordinate of the gradient."""
        by_chance = information**2 @ (self._error[:, None] * self._centre_error)
        return np.asarray((_CONFOUNDING * information @ self.doubts) ** 2 + by_chance)

    def mean_variance(self, shares: np.ndarray) -> float:
        """The variance that noise leaves in the mean of the intercepts."""
        return float(shares**2 @ self._error)


class Baseline:
    """The `log_hazards` of the intervals of time, but for the level that all of them share."""

    def __init__(self, log_hazards: np.ndarray, events: np.ndarray, rows: float) -> None:
        """Start from a baseline that knows no term, and each interval's noised number of events."""
        self.log_hazards, self._variances = log_hazards, np.full(len(log_hazards), 0.2)
        events = events.clip(0) + 0.01 * max(events.sum(), 1)
        self._shares, self._events = events / events.sum(), min(events.sum(), 0.9 * rows)
        self._so_far = -np.log1p(-(self._shares.cumsum() - self._shares / 2) * self._events / rows)

    def update(self, observed: np.ndarray, expected: np.ndarray, noise: float, moved: float) -> None:
        """Move each interval towards its events. The slopes have `moved` so far since the last time."""
        counts = np.maximum((observed + expected) / 2, self._shares * self._events / 2)
        steps, variances = (observed - expected) / counts, 2 * (noise / counts) ** 2 + 1e-12
        self._variances = self._variances + (0.3 * moved) ** 2 + 1e-12
        gains = self._variances / (self._variances + variances)
        self.log_hazards = self.log_hazards + gains * (steps - np.average(steps, weights=counts))
        self._variances = gains * variances

    @property
    def error(self) -> float:
        """The SD of the share by which errors in the shape stretch or shrink all slopes.

        Rows at high risk leave early, so the mean row at risk drifts by the slopes times the hazard so far.
        """
        drift = self._shares * (self._so_far - self._shares @ self._so_far)
        return math.sqrt(drift**2 @ self._variances)
