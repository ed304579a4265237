"""How far the sites' own estimates of one thing differ: a random-effects meta-analysis."""

import math
from typing import NamedTuple

import numpy as np
import scipy  # Its parts load on first use.
from numpy.typing import ArrayLike
from scipy.special import chdtrc, softmax, stdtrit

from fedsim.stats.intervals import Z95, Estimate

_GRID = (np.arange(100) + 0.5) / 100


class Spread(NamedTuple):
    """The result of a random-effects meta-analysis of the sites' estimates.

    `mean` is that of the sites' true values, and `sd` their SD: τ. `share` is I², and `p_value` Cochran's.

    `new_site` is the 95% prediction interval for the true value at one more such site. It needs three sites.
    """

    sites: int
    mean: Estimate
    sd: float
    share: float
    p_value: float
    new_site: Estimate


def between_sites(estimates: ArrayLike, errors: ArrayLike) -> Spread | None:
    """Pool the sites' estimates by random effects, with Paule and Mandel's τ and t intervals.

    None unless two sites have an estimate and an error.
    """
    values, variances = np.asarray(estimates, float), np.asarray(errors, float) ** 2
    usable = np.isfinite(values) & np.isfinite(variances) & (variances > 0)
    values, variances = values[usable], variances[usable]
    if (sites := len(values)) < 2:
        return None

    def excess(between: float) -> float:
        weights = 1 / (variances + between)
        return float(weights @ (values - np.average(values, weights=weights)) ** 2) - (sites - 1)

    q, most = excess(0) + sites - 1, 2 * float(values.var(ddof=1))
    between = scipy.optimize.brentq(excess, 0, most, xtol=1e-12 * most) if q > sites - 1 else 0.0
    weights = 1 / (variances + between)
    mean, variance = float(np.average(values, weights=weights)), 1 / weights.sum()
    half_width = stdtrit(sites - 1, 0.975) * math.sqrt(variance)
    prediction_half_width = stdtrit(sites - 2, 0.975) * math.sqrt(variance + between)
    return Spread(
        sites,
        Estimate(mean, mean - half_width, mean + half_width),
        math.sqrt(between),
        max(0.0, 1 - (sites - 1) / q) if q else 0.0,
        float(chdtrc(sites - 1, q)),
        Estimate(mean, mean - prediction_half_width, mean + prediction_half_width),
    )


def shrunken(estimates: ArrayLike, errors: ArrayLike, trend: np.ndarray | None = None) -> list[Estimate]:
    """Draw each site's estimate towards the others', the more the less precise it is. It needs three sites.

    These are the posterior means of a normal hierarchical model with flat priors, so the intervals allow for
    the doubt about τ. With a `trend`, such as the sites' sizes, they are drawn towards a line in it.
    """
    values, variances = np.asarray(estimates, float), np.asarray(errors, float) ** 2
    x = np.ones((len(values), 1))
    if trend is not None and np.ptp(trend) > 0:
        x = np.column_stack([x, trend - trend.mean()])
    # Arrays are (values of τ, sites). The grid is densest near 0.
    taus = 5 * max(values.std(), np.sqrt(np.median(variances))) * _GRID[:, None] ** 2
    weights = 1 / (variances + taus**2)
    covariances = np.linalg.inv(np.einsum("ts,si,sj->tij", weights, x, x))
    lines = np.einsum("si,tij,tj->ts", x, covariances, (weights * values) @ x)
    misfits = (weights * (values - lines) ** 2 - np.log(weights)).sum(axis=1)
    posterior = softmax(np.log(_GRID) + (np.linalg.slogdet(covariances)[1] - misfits) / 2)
    pulls = variances * weights
    means = values + pulls * (lines - values)
    spreads = pulls * taus**2 + pulls**2 * np.einsum("si,tij,sj->ts", x, covariances, x)
    mean = posterior @ means
    half_widths = Z95 * np.sqrt(posterior @ (spreads + (means - mean) ** 2))
    return list(map(Estimate, mean.tolist(), (mean - half_widths).tolist(), (mean + half_widths).tolist()))
