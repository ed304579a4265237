"""The points of the curves that show predictions: ROC, decision, predicted against observed, Kaplan-Meier."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fedsim.stats.censoring import cumulative_incidence, incidence_band
from fedsim.stats.intervals import Estimate, half_width
from fedsim.stats.resampling import Predictions

_BINS, _ROWS_A_BIN = 10, 15
_GROUP_NAMES = {1: ("all",), 2: ("low", "high"), 3: ("low", "middle", "high")}
_FEWEST_IN_GROUP = 10


class ValueBin(NamedTuple):
    """One bin of predicted values.

    The mean prediction; the mean observed; and the range of the middle 80% of the observed values.
    """

    predicted: float
    observed: Estimate
    low: float
    high: float


def _cut(values: np.ndarray, parts: int) -> np.ndarray:
    """Number each value's quantile bin, keeping ties together."""
    return np.asarray(np.searchsorted(np.quantile(values, np.arange(1, parts) / parts), values))


def value_bins(rows: Predictions, seeds: int) -> list[ValueBin]:
    """Bin rows by their predicted value, in bins of equal size. Seeds repeat the same rows."""
    place = _cut(rows.predicted, int(np.clip(len(rows.labels) // seeds // _ROWS_A_BIN, 1, _BINS)))
    bins = []
    for in_bin in (rows.take(place == at) for at in np.unique(place)):
        units = len(np.unique(in_bin.units))
        if len(in_bin.labels) >= _FEWEST_IN_GROUP * seeds and units > 1:
            mean, half = in_bin.labels.mean(), half_width(in_bin.labels) * np.sqrt(len(in_bin.labels) / units)
            observed = Estimate(mean, mean - half, mean + half)
            bins.append(ValueBin(in_bin.predicted.mean(), observed, *np.quantile(in_bin.labels, (0.1, 0.9))))
    return bins


class RiskGroup(NamedTuple):
    """The rows in one third by predicted risk."""

    name: str
    rows: Predictions

    def survival(self, times: np.ndarray) -> np.ndarray:
        """(3, times): the share without the event, and its 95% interval on the log-log scale.

        That is Kaplan and Meier's estimate or, where events compete, 1 less Aalen and Johansen's. It is NaN
        after the group's last follow-up, unless all have had the event by then.
        """
        risk, variance = cumulative_incidence(self.rows.labels, np.asarray(self.rows.events), times)
        at_risk = np.where(risk == 1, len(self.rows.labels), self.at_risk(times))
        low, high = incidence_band(risk, variance, at_risk)
        return np.where(at_risk > 0, [1 - risk, 1 - high, 1 - low], np.nan)

    def at_risk(self, times: np.ndarray) -> np.ndarray:
        """Count the rows still followed at each time."""
        return np.asarray((self.rows.labels[:, None] >= times).sum(axis=0))


def risk_groups(folds: Sequence[Predictions]) -> list[RiskGroup]:
    """Thirds of each fold's rows by predicted risk: every fold has a model of its own."""
    rows, place = Predictions.joined(folds), np.concatenate([_cut(fold.predicted, 3) for fold in folds])
    kept = np.flatnonzero(np.bincount(place) >= _FEWEST_IN_GROUP)
    names = _GROUP_NAMES.get(len(kept), ())
    return [RiskGroup(name, rows.take(place == at)) for name, at in zip(names, kept, strict=True)]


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
