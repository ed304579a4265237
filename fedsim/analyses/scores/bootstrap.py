"""Scores of a model's predictions, with intervals from the paired bootstrap."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cache

import numpy as np

from fedsim.analyses.scores.score import BootstrapScore, Scores
from fedsim.stats.resampling import Predictions, Training, resample
from fedsim.tasks import metrics as known
from fedsim.tasks.metrics import (
    METRICS,
    Metric,
)

ByTraining = Mapping[Training, Predictions]
CALIBRATION = (known.SLOPE, known.MEAN_RISK, known.OBSERVED, known.EXCESS_RISK)
VALUE_CALIBRATION = (known.VALUE_SLOPE, known.MEAN_PREDICTION, known.MEAN_VALUE, known.BIAS)

_ALL_FOLDS = -1
_FEWEST_FOLLOWED = 10


def resampled_scores(
    predictions: ByTraining, metrics: Iterable[Metric], few_rows: bool = False
) -> dict[Metric, BootstrapScore]:
    """Bootstrap the metrics that fit the rows. With `few_rows`, pool the folds where a metric allows it."""
    pooled = _pooled(predictions)
    fewest = min(pooled.values(), key=lambda rows: len(rows.labels))
    units = len(np.unique(fewest.units))
    events = len(np.unique(fewest.units[fewest.informative]))
    by_seed = {key: resample(rows) for key, rows in pooled.items()}
    by_fold = cache(lambda: {key: resample(rows) for key, rows in predictions.items()})
    scores = {}
    for metric in filter(lambda metric: metric.fits(fewest), metrics):
        parts = by_seed if metric.folds == "pooled" or (few_rows and metric.folds == "either") else by_fold()
        replicates = {
            key: values for key, sums in parts.items() if math.isfinite((values := metric.of(sums))[0])
        }
        rows = min(map(metric.share_of, by_seed.values())) if metric.share_of else None
        scores[metric] = BootstrapScore(replicates, metric=metric, units=units, events=events, rows=rows)
    return scores


def as_two_classes(predictions: ByTraining) -> ByTraining:
    """Recast predictions as risks of a yes-or-no outcome, on which calibration is judged.

    Of many classes: was the likeliest right, and how sure was the model? Of survival: had the event happened
    by the horizon? Rows that were censored before it are left out, and the others weighted to stand for them.
    """
    first = next(iter(predictions.values()))
    if first.task == "survival":
        return _at_horizon(predictions)
    if first.confidence is None:
        return predictions
    return {
        key: _yes_or_no(rows, rows.labels == rows.predicted, np.asarray(rows.confidence))
        for key, rows in predictions.items()
    }


def _yes_or_no(rows: Predictions, happened: np.ndarray, risks: np.ndarray) -> Predictions:
    """Make two-class predictions from outcomes and their predicted risks."""
    risks = np.clip(risks, 1e-7, 1 - 1e-7)
    logs = np.log(np.stack([1 - risks, risks], axis=1))
    return replace(Predictions.of(rows.units, happened.astype(np.int64), logs), sites=rows.sites)


def _at_horizon(predictions: ByTraining) -> ByTraining:
    """Recast survival as the event by the horizon, with weights for censoring.

    A seed's folds become one, so that censoring is estimated from all their rows.

    No row is kept of a site where censoring left only a few to stand for all.
    """
    two_classes = {}
    for key, rows in _pooled(predictions).items():
        happened, weights = _outcomes_at_horizon(rows)
        two_classes[key] = replace(_yes_or_no(rows, happened, rows.predicted), weights=weights).take(
            weights > 0
        )
    return two_classes


def _outcomes_at_horizon(rows: Predictions) -> tuple[np.ndarray, np.ndarray]:
    happened, weights = rows.outcomes_by(np.array([rows.horizon]), _FEWEST_FOLLOWED)
    return happened[:, 0], weights[:, 0]


def _pooled(predictions: ByTraining) -> dict[Training, Predictions]:
    """Join each seed's folds into one set of rows."""
    return {
        (seed, _ALL_FOLDS): Predictions.joined([rows for key, rows in predictions.items() if key[0] == seed])
        for seed in dict.fromkeys(seed for seed, _ in predictions)
    }


def model_scores(predictions: ByTraining, metrics: Iterable[Metric], few_rows: bool = False) -> Scores:
    """Score a model by the metrics that fit its task, and by those of calibration."""
    scores = resampled_scores(predictions, [*metrics, *VALUE_CALIBRATION, known.VALUE_SD], few_rows)
    missing = [metric for metric in CALIBRATION if metric not in scores and known.BIAS not in scores]
    if not missing:
        return Scores(scores)
    if two_classes := {key: rows for key, rows in as_two_classes(predictions).items() if len(rows.labels)}:
        scores |= resampled_scores(two_classes, missing, few_rows)
        if next(iter(predictions.values())).task == "survival":
            scores |= _risk_by_horizon(predictions, scores[known.OBSERVED])
    return Scores(scores)


def _risk_by_horizon(predictions: ByTraining, observed: BootstrapScore) -> dict[Metric, BootstrapScore]:
    """Score the mean predicted risk and its excess. Censored rows have a risk too, so it needs no weights.

    It is that of the sites whose share was observed.
    """
    pooled = {
        key: rows.take(~np.isnan(_outcomes_at_horizon(rows)[1]))
        for key, rows in _pooled(predictions).items()
        if key in observed.replicates
    }
    replicates = {key: resample(rows).mean(rows.predicted) for key, rows in pooled.items()}
    mean = replace(observed, replicates=replicates, metric=known.MEAN_RISK)
    return {known.MEAN_RISK: mean, known.EXCESS_RISK: mean - observed}


def task_metrics(task: str, two_classes: bool) -> list[Metric]:
    """List the metrics that scores.csv has for a task."""
    stored = (metric for metric in METRICS.values() if metric.stored and metric.task == task)
    return [metric for metric in stored if two_classes or not metric.two_classes]


def guessing_metrics() -> list[Metric]:
    """List the metrics that score the best guess from the targets alone."""
    return [metric.guessing for metric in METRICS.values() if metric.guess]
