"""Scores within sites. Over all rows, a model that only tells sites apart seems to tell patients apart."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from fedsim.analyses.scores.bootstrap import ByTraining, as_two_classes, resampled_scores
from fedsim.analyses.scores.score import BootstrapScore, NormalScore, Score, Scores
from fedsim.stats.censoring import concordant_pairs
from fedsim.stats.resampling import Predictions, Resamples, curve_times
from fedsim.tasks import outcome_scores
from fedsim.tasks.metrics import (
    AUROC,
    C_INDEX,
    R2,
    RMSE,
    SLOPE,
    VALUE_SD,
    VALUE_SLOPE,
    Metric,
    calibration_slope,
)

RANKINGS = (AUROC, C_INDEX)
FEWEST_IN_SITE = 20
"""Sites with fewer test rows share one intercept in a calibration slope, which theirs would each inflate."""


def _rows_by_site(rows: Predictions) -> list[np.ndarray]:
    return list(pd.Series(rows.sites).groupby(rows.sites).indices.values())


def _concordance(counts: Resamples) -> np.ndarray:
    """The AUROC or C-index of the pairs that share a site. A site's pairs count as 1 over its rows.

    A resample moves it by its rows' influences, which holds for sites of a few rows too.
    """
    rows = counts.rows
    if rows.events is None:
        times, events, risks = -rows.labels, rows.labels, np.asarray(rows.log_odds)
    else:
        times, events, risks = rows.labels, rows.events, rows.predicted
    by_row = np.zeros((2, len(times)))
    for site in _rows_by_site(rows):
        by_row[:, site] = np.divide(concordant_pairs(times[site], events[site], risks[site], True), len(site))
    concordant, pairs = by_row
    value = concordant.sum() / pairs.sum()
    return np.asarray(np.clip(value + counts.mean(2 * (concordant - value * pairs)) / pairs.mean(), 0, 1))


def _strata(rows: Predictions) -> np.ndarray:
    """Number each row's site from 0, with the small ones as one."""
    _, sites, sizes = np.unique(np.asarray(rows.sites), return_inverse=True, return_counts=True)
    return np.unique(np.where(sizes[sites] < FEWEST_IN_SITE, -1, sites), return_inverse=True)[1]


def _site_means(values: np.ndarray, sites: np.ndarray) -> np.ndarray:
    """Give each row the mean of its site's values. These have a row's along their first axis."""
    return pd.DataFrame(values).groupby(sites).transform("mean").to_numpy().reshape(values.shape)


def _value_slope(counts: Resamples) -> np.ndarray:
    strata = _strata(counts.rows)
    predicted, observed = (x - _site_means(x, strata) for x in (counts.rows.predicted, counts.rows.labels))
    spread = outcome_scores.covariance(counts, predicted, predicted)
    varies = spread > 1e-12 * np.var(counts.rows.predicted)
    return np.where(varies, outcome_scores.covariance(counts, predicted, observed) / spread, math.nan)


_WITHIN = {
    AUROC: _concordance,
    C_INDEX: _concordance,
    SLOPE: lambda counts: calibration_slope(counts, _strata(counts.rows)),
    VALUE_SLOPE: _value_slope,
}


def score_within_sites(predictions: ByTraining, metric: Metric) -> Score:
    """Score rows with `sites`. A ranking compares rows of one site, and a slope gives each an intercept."""
    if metric is SLOPE:
        predictions = {key: rows for key, rows in as_two_classes(predictions).items() if len(rows.labels)}
    stratified = replace(metric, value=_WITHIN.get(metric, metric.value))
    if not predictions or not (scores := resampled_scores(predictions, [stratified])):
        return Scores()[metric]
    return replace(scores[stratified], metric=metric)


def _guesses_by_site(rows: Predictions, threshold: float) -> Predictions:
    """Give each row its site's outcomes as its prediction."""
    means = partial(_site_means, sites=np.asarray(rows.sites))
    if rows.task == "regression":
        return replace(rows, predicted=means(rows.labels))
    if rows.task == "survival":
        happened, weights = rows.outcomes_by(curve_times(rows.horizon))
        return replace(rows, risks=np.nan_to_num(means(happened * weights)))
    classes = 2 if rows.positive is not None else max(3, rows.labels.max() + 1)
    shares = means(np.eye(classes)[rows.labels])
    return Predictions.of(rows.units, rows.labels, np.log(shares.clip(1e-12)), threshold)


def against_site_guess(predictions: ByTraining, overall: Scores, metric: Metric, threshold: float) -> Scores:
    """Give a metric, and its score for guessing by someone who knows each row's site."""
    if metric in RANKINGS:
        return Scores(
            {metric: score_within_sites(predictions, metric), metric.guessing: overall[metric.guessing]}
        )
    guesses = {key: _guesses_by_site(rows, threshold) for key, rows in predictions.items()}
    if metric is not R2:
        candidates = (resampled_scores(guesses, [metric])[metric], overall[metric.guessing])
        best = max(candidates, key=lambda score: metric.sign * score.value)
        return Scores({metric: overall[metric], metric.guessing: best})
    errors, spread = overall[RMSE], resampled_scores(guesses, [RMSE])[RMSE]
    assert isinstance(errors, BootstrapScore)
    replicates = {
        key: 1 - (values / np.where(spread.replicates[key] > 0, spread.replicates[key], math.nan)) ** 2
        for key, values in errors.replicates.items()
    }
    return Scores({R2: replace(errors, replicates=replicates, metric=R2), R2.guessing: overall[R2.guessing]})


def mean_over_sites(sites: Sequence[Scores]) -> Scores:
    """Average each score over the sites that define it, where no row is at hand."""
    means = Scores()
    for metric in dict.fromkeys(metric for scores in sites for metric in scores):
        if defined := [scores for scores in sites if math.isfinite(scores[metric].value)]:
            weights = np.array([_weight(scores, metric) for scores in defined])
            means[metric] = _weighted_mean([scores[metric] for scores in defined], weights / weights.sum())
    return means


def _weight(site: Scores, metric: Metric) -> float:
    """A ranking and a slope count by the events that limit them, R² by its sum of squares, others by rows."""
    score = site[metric]
    if metric.name == R2.name and site[VALUE_SD].value > 0:
        return score.units * site[VALUE_SD].value ** 2
    by_events = metric.name in (AUROC.name, C_INDEX.name, SLOPE.name)
    return max(score.events if by_events else score.units, 1)


def _weighted_mean(scores: Sequence[Score], shares: np.ndarray) -> Score:
    """Average independent sites' scores, which are all of one kind."""
    first = replace(
        scores[0],
        units=sum(score.units for score in scores),
        events=sum(score.events for score in scores),
        rows=scores[0].rows and sum(score.rows or 0 for score in scores),
    )
    if isinstance(first, NormalScore):
        stated = [score.difference_variances for score in scores if isinstance(score, NormalScore)]
        return replace(
            first,
            mean=float(shares @ [score.value for score in scores]),
            stated_variance=variance_of_mean(shares, [score.variance for score in scores]),
            difference_variances={
                other: variance_of_mean(shares, [variances[other] for variances in stated])
                for other in first.difference_variances
            },
        )
    assert isinstance(first, BootstrapScore)
    by_site, replicates = [score.replicates for score in scores if isinstance(score, BootstrapScore)], {}
    for training in dict.fromkeys(training for site in by_site for training in site):
        having = [place for place, site in enumerate(by_site) if training in site]
        replicates[training] = np.average([by_site[at][training] for at in having], 0, shares[having])
    return replace(first, replicates=replicates)


def variance_of_mean(shares: np.ndarray, variances: ArrayLike) -> float:
    """Compute the variance of a weighted mean over independent sites. A site that states none adds none."""
    terms = shares**2 * np.asarray(variances)
    return float(np.nansum(terms)) if np.isfinite(terms).any() else math.nan
