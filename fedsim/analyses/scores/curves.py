"""ROC, calibration and decision curves of two-class predictions."""

from collections.abc import Sequence

import numpy as np

from fedsim.stats.intervals import Estimate, proportion
from fedsim.stats.resampling import Predictions

BIN_EVENTS = 10
"""There is one bin for so many rows of the rarer class."""
_FEWEST_IN_BIN = 5
_BINS = 10

Bins = list[tuple[float, Estimate]]


def _rates(rows: Predictions, thresholds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Count the false and the true positives at each threshold, as shares of all rows."""
    risks = (np.sort(np.asarray(rows.positive)[rows.labels == label]) for label in (0, 1))
    false, true = (
        (len(ordered) - np.searchsorted(ordered, thresholds)) / len(rows.labels) for ordered in risks
    )
    return false, true


def roc(trainings: Sequence[Predictions], false_rates: np.ndarray) -> np.ndarray:
    """The true-positive rate at each false-positive rate: a mean over the trainings with both classes."""
    curves = []
    for rows in (rows for rows in trainings if np.ptp(rows.labels)):
        false, true = _rates(rows, np.append(np.inf, np.unique(np.asarray(rows.positive))[::-1]))
        curves.append(np.interp(false_rates, false / false[-1], true / true[-1]))
    return np.asarray(np.mean(curves, axis=0)) if curves else np.full(len(false_rates), np.nan)


def net_benefit(rows: Predictions, thresholds: np.ndarray) -> np.ndarray:
    """Compute Vickers and Elkin's net benefit at each threshold of risk."""
    false, true = _rates(rows, thresholds)
    return np.asarray(true - false * thresholds / (1 - thresholds))


def calibration_bins(rows: Predictions, seeds: int) -> Bins:
    """Mean predicted risk and observed share, in bins of equal size. Seeds repeat the same rows."""
    events = int(np.bincount(rows.labels, minlength=2).min())
    bins = min(_BINS, events // seeds // BIN_EVENTS)
    if rows.positive is None or bins < 2:
        return []
    # Cutting by value keeps tied rows together: the file's order may follow their labels.
    place = np.searchsorted(np.quantile(rows.positive, np.arange(1, bins) / bins), rows.positive)
    weights = np.ones(len(place)) if rows.weights is None else rows.weights
    total, predicted, observed, squares = (
        np.bincount(place, weights * values, bins) for values in (1, rows.positive, rows.labels, weights)
    )
    counts = total**2 / np.where(squares > 0, squares, 1)  # Kish's effective number of rows.
    return [
        (predicted[at] / total[at], proportion(observed[at] / total[at], counts[at] / seeds))
        for at in np.flatnonzero(counts >= _FEWEST_IN_BIN * seeds)
    ]
