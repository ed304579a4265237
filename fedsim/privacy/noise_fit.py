"""A Gaussian fit to canaries' scores: how much noise hides a canary, against how much was stated."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy  # Its parts load on first use: scipy.stats takes most of a second.

CONFIDENCE = 0.99
_SLACK = 1.01  # Sums of thousands of equal float32 numbers are off by up to a thousandth.
_VARIANCE = {"gaussian": 1, "laplace": 2}
_SPREAD_OF_SQUARES = {"gaussian": 1, "laplace": 2.5}


class CanaryScores(NamedTuple):
    """The noise observed in one client's releases, or the server's, in units of its stated scale.

    That scale is for the shift that was measured.
    Each array of weights has a sum of `squares` and its degrees of `freedom`. The shift was that of `trials`
    canaries, each of which a batch took with the chance `rate`.
    """

    squares: np.ndarray
    freedom: np.ndarray
    trials: int
    rate: float


class NoiseFit(NamedTuple):
    """The noise found over the noise stated. A true mechanism has `high` below 1 at most once in 100."""

    ratio: float
    low: float
    high: float


def fit_noise(scores: Sequence[CanaryScores], mechanism: str) -> NoiseFit | None:
    """Estimate the ratio of the observed noise to the stated noise, with its interval.

    It is for all scores together, unless one array of weights, or one client, shows a lack that they hide.
    """
    if not scores:
        return None
    squares, freedom, trials, rates = map(np.array, zip(*scores, strict=True))

    def by_part(table: np.ndarray) -> np.ndarray:
        return np.concatenate([[table.sum()], table.sum(axis=0), table.sum(axis=1)])

    total = by_part(freedom)
    risk = (1 - CONFIDENCE) / (len(total) + len(scores))
    effective = total / _SPREAD_OF_SQUARES[mechanism]

    def ratios(drawn: np.ndarray, chi_square: np.ndarray) -> np.ndarray:
        # The more canaries the batches took, the less each one moved them.
        scaled = squares * (drawn / (trials * rates))[:, None] ** 2 / _VARIANCE[mechanism]
        return np.sqrt(by_part(scaled) / total * effective / chi_square)

    estimates = ratios(trials * rates, effective)
    low = ratios(scipy.stats.binom.ppf(risk, trials, rates), scipy.stats.chi2.isf(risk, effective)) / _SLACK
    high = ratios(scipy.stats.binom.isf(risk, trials, rates), scipy.stats.chi2.ppf(risk, effective)) * _SLACK
    part = int(high.argmin()) if high.min() < 1 <= high[0] or high.min() < high[0] / 2 else 0
    return NoiseFit(float(estimates[part]), float(low[part]), float(high[part]))
