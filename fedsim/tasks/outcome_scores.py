"""The metrics for regression and survival. Each gives one value for each bootstrap replicate."""

import math

import numpy as np

from fedsim.stats.censoring import concordant_pairs
from fedsim.stats.resampling import Resamples, curve_times


def errors(counts: Resamples) -> np.ndarray:
    """Each row's prediction less its observed value."""
    return np.asarray(counts.rows.predicted - counts.rows.labels)


def covariance(counts: Resamples, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    a, b = a - np.median(a), b - np.median(b)  # Equal values give exactly 0.
    return np.asarray(counts.mean(a * b) - counts.mean(a) * counts.mean(b))


def sd(counts: Resamples) -> np.ndarray:
    """The SD of the observed values, which is the RMSE of always predicting their mean."""
    return np.sqrt(np.maximum(covariance(counts, counts.rows.labels, counts.rows.labels), 0))


def rmse(counts: Resamples) -> np.ndarray:
    return np.sqrt(counts.mean(errors(counts) ** 2))


def mae(counts: Resamples) -> np.ndarray:
    return counts.mean(np.abs(errors(counts)))


def mae_of_median(counts: Resamples) -> np.ndarray:
    """The MAE of always predicting the median."""
    return counts.mean(np.abs(counts.rows.labels - np.median(counts.rows.labels)))


def r2(counts: Resamples) -> np.ndarray:
    spread = sd(counts)
    return np.where(spread > 0, 1 - (rmse(counts) / spread) ** 2, math.nan)


def slope(counts: Resamples) -> np.ndarray:
    """The calibration slope: that of the observed values on the predicted ones."""
    predicted = counts.rows.predicted
    spread = covariance(counts, predicted, predicted)
    return np.where(spread > 0, covariance(counts, predicted, counts.rows.labels) / spread, math.nan)


def c_index(counts: Resamples) -> np.ndarray:
    """Harrell's C-index. A resample moves it by its rows' influences, so pairs are counted only once."""
    rows = counts.rows
    concordant, pairs = concordant_pairs(
        rows.labels, np.asarray(rows.events), rows.predicted, counts.resampled
    )
    value = concordant.sum() / pairs.sum()
    if not counts.resampled:
        return np.array([value])
    return np.clip(value + counts.mean(2 * (concordant - value * pairs)) / pairs.mean(), 0, 1)


def integrated_brier(counts: Resamples, guessing: bool = False) -> np.ndarray:
    """Graf's Brier score, averaged over the times up to the horizon that these rows were followed to.

    At each time the sites that followed their rows so long stand for all.
    """
    happened, weights = counts.rows.outcomes_by(curve_times(counts.rows.horizon))
    shares = np.mean(~np.isnan(weights), axis=0)
    if not (followed := shares > 0).any():
        return np.full(len(counts.total), math.nan)
    weights = np.nan_to_num(weights) / np.where(followed, shares, 1)
    risks = (happened * weights).mean(axis=0) if guessing else counts.rows.risks
    return counts.mean((weights * (happened - risks) ** 2)[:, followed].mean(axis=1))


def brier_of_kaplan_meier(counts: Resamples) -> np.ndarray:
    """The integrated Brier score of giving every row the Kaplan-Meier risk."""
    return integrated_brier(counts, guessing=True)
