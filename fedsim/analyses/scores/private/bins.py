"""Placing the bins of prediction, from public facts and two noised histograms.

A bin that holds no row still holds noise, and one that holds all rows ranks none. So the bins follow a
logistic law that is fitted to the predictions' log-odds, and there are fewer the more noise there is.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit, softmax

from fedsim.analyses.scores.private.queries import LOCATING_HISTOGRAMS
from fedsim.analyses.scores.private.tallies import (
    MOST_INTERVALS,
    ClassTally,
    RiskTally,
    SurvivalTally,
    Tally,
    ValueTally,
)
from fedsim.clients.query import Released
from fedsim.stats.resampling import curve_times
from fedsim.tasks.classification import Classification
from fedsim.tasks.regression import Regression
from fedsim.tasks.survival import Survival
from fedsim.tasks.task import Task

_FEWEST_BINS, _MOST_BINS = 3, 20
_FIRST_EDGES = np.arange(-7.0, 8.0)
_CENTRES, _LOG_SCALES = np.meshgrid(np.linspace(-9, 9, 361), np.linspace(math.log(0.02), math.log(4), 24))
_MISFIT = 0.03
"""Of the rows, about how many a logistic law puts into the wrong bin."""
_RISK_IN_INTERVAL = 0.2
_FARTHEST = 30.0


class Law(NamedTuple):
    """A logistic distribution of the predictions' log-odds."""

    centre: float
    scale: float

    def quantiles(self, shares: np.ndarray) -> np.ndarray:
        """Give the predictions below which these shares of the rows lie."""
        return np.asarray(expit(np.clip(self.centre + self.scale * logit(shares), -_FARTHEST, _FARTHEST)))

    def within(self, limits: np.ndarray, count: int = 16) -> np.ndarray:
        """Give evenly likely predictions within each bin, (bins, count)."""
        below = expit((logit(limits) - self.centre) / self.scale)
        shares = below[:-1, None] + np.diff(below)[:, None] * (np.arange(count) + 0.5) / count
        return np.asarray(np.clip(self.quantiles(shares), limits[:-1, None], limits[1:, None]))


def tally_for(task: Task, rows_per_noise: float, trained: bool) -> Tally:
    """Choose a fitted task's tally, with the first histogram's bins.

    The less noise, the further out a number is cut off. A model not `trained` here may know no scale.
    """
    edges = expit(_FIRST_EDGES)
    if isinstance(task, Regression):
        reach = (task.scale or 1.0) * max(3.0, 0.8 * rows_per_noise**0.25)
        ends = task.bounds if task.bounds and not trained else (task.centre - reach, task.centre + reach)
        return ValueTally(edges, np.array(ends, np.float64))
    if isinstance(task, Survival):
        causes = task.outputs[-1]
        risks = np.maximum.accumulate(task.risks(np.zeros((1, causes)), curve_times(task.horizon))[0])
        risks = risks + 1e-9 * curve_times(1)
        intervals = min(math.ceil(risks[-1] / _RISK_IN_INTERVAL), MOST_INTERVALS)
        return SurvivalTally(edges, intervals * (risks / risks[-1]), causes)
    assert isinstance(task, Classification)
    return RiskTally(edges) if len(task.classes) == 2 else ClassTally(edges, len(task.classes))


def locate(tally: Tally, counting: Callable[[Tally], Released], rows: int) -> Law:
    """Fit the law to noised histograms, each of which looks closer where the last one found the rows."""
    scales = np.exp(_LOG_SCALES)
    log_posterior = -((_CENTRES / 3) ** 2 + (_LOG_SCALES + 0.7) ** 2) / 2
    for _ in range(LOCATING_HISTOGRAMS):
        counts, noise_sd = counting(tally)
        below = expit((logit(tally.limits) - _CENTRES[..., None]) / scales[..., None])
        variance = noise_sd**2 + (_MISFIT * rows) ** 2
        log_posterior = log_posterior - ((counts - rows * np.diff(below)) ** 2).sum(axis=-1) / (2 * variance)
        posterior = softmax(log_posterior)
        centre = float(np.sum(posterior * _CENTRES))
        # Doubt about the centre widens the law. A logistic law's variance is its scale squared times π² / 3.
        doubt = np.sum(posterior * (_CENTRES - centre) ** 2) * 3 / math.pi**2
        law = Law(centre, math.sqrt(np.exp(2 * np.sum(posterior * _LOG_SCALES)) + doubt))
        tally = replace(tally, edges=np.unique(law.quantiles(np.arange(1, 8) / 8)))
    return law


def with_bins(tally: Tally, law: Law, rows_per_noise: float, threshold: float) -> Tally:
    """Give the tally the bins for its scores. Of two classes, the `threshold` is one of the edges."""
    risk, centre = float(law.within(np.array([0.0, 1.0])).mean()), law.centre
    rarer = min(risk, 1 - risk) / math.sqrt(len(tally.statistics) / 3)
    bins = int(np.clip(math.sqrt(rarer * rows_per_noise), _FEWEST_BINS, _MOST_BINS))
    if not isinstance(tally, ValueTally):  # The rarer outcome limits the scores, and lies to one side.
        centre += (1 - 2 * risk) * law.scale * min(1.5 * law.scale, 1)
    edges = Law(centre, law.scale).quantiles(np.arange(1, bins) / bins)
    if isinstance(tally, RiskTally):
        edges = np.append(edges[np.abs(logit(edges) - logit(threshold)) > 2 * law.scale / bins], threshold)
    return replace(tally, edges=np.unique(edges))
