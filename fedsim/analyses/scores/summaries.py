"""A real site's scores as they leave it, and as they are read back.

Bootstrap replicates would let a hub solve for single rows. So a site sends only each score's value and
variance, the variances of its paired differences, and counts in bins of risk.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit

from fedsim.analyses.scores.bootstrap import (
    CALIBRATION,
    VALUE_CALIBRATION,
    ByTraining,
    as_two_classes,
    guessing_metrics,
    model_scores,
)
from fedsim.analyses.scores.score import NormalScore, Scores
from fedsim.stats.resampling import Predictions
from fedsim.tasks import outcome_scores
from fedsim.tasks.metrics import METRICS, VALUE_SD
from fedsim.types import FEDERATED, LOCAL_ONLY, ModelId

ALL_FOLDS = (0, 0)
"""The one training of rows that come from bins: a site's folds leave it as one."""
ALONE, GUESS = "alone", "guess"
"""The predictors that the federated model is paired with. Columns of site_scores.csv have these names."""
PREDICTION_SD = replace(
    VALUE_SD,
    name="predicted_sd",
    label="SD of the predictions",
    value=lambda of: np.sqrt(
        np.maximum(outcome_scores.covariance(of, of.rows.predicted, of.rows.predicted), 0)
    ),
)
_BIN_WIDTH, _BINS_END = 0.25, 8.0
"""The public bins of predicted log-odds. The two at the ends take what lies beyond."""


def summarise_scores(
    federated: ByTraining, alone: ByTraining, least: int
) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """Summarise a site's predictions: a record for each metric, and bins of at least `least` patients."""
    scores = model_scores(federated, [*METRICS.values(), PREDICTION_SD, *guessing_metrics()], few_rows=True)
    alone_scores = model_scores(alone, METRICS.values(), few_rows=True) if alone else Scores()
    task = next(iter(federated.values())).task
    bins = [] if task == "regression" else _risk_bins(as_two_classes(federated), least)
    # By the horizon there may have been only an event or two.
    hidden = [*guessing_metrics(), *CALIBRATION] if task == "survival" and not bins else guessing_metrics()
    records = []
    for metric, score in scores.items():
        if metric in hidden:
            continue
        record: dict[str, Any] = {"metric": metric.name, "units": score.units, "events": score.events}
        record |= {"rows": float(score.rows or math.nan), "value": score.value, "variance": score.variance}
        guess = scores[metric.guessing] if metric.guess else Scores()[metric]
        for name, other in ((ALONE, alone_scores[metric]), (GUESS, guess)):
            record[name] = other.value
            record[f"{name}_variance"] = other.variance
            record[f"{name}_gap_variance"] = (score - other).variance
        records.append(record)
    return records, bins


def _risk_bins(two_classes: ByTraining, least: int) -> list[dict[str, Any]]:
    """Count each outcome's rows in the public bins. Empty if either outcome has under `least` patients."""
    rows, records = Predictions.joined(list(two_classes.values())), list[dict[str, Any]]()
    weights = np.ones(len(rows.labels)) if rows.weights is None else rows.weights
    log_odds = np.nan_to_num(np.asarray(rows.log_odds)).clip(-_BINS_END, _BINS_END - _BIN_WIDTH / 2)
    for outcome in (0, 1):
        has_outcome = rows.labels == outcome
        units = len(np.unique(rows.units[has_outcome]))
        if units < least:
            return []
        bins = _without_small_bins(
            np.floor(log_odds[has_outcome] / _BIN_WIDTH), rows.units[has_outcome], least
        )
        numbers, counts = np.unique(bins, return_counts=True)
        # Only their total leaves: the flagged rows are taken to fill the bins from the top.
        flagged = np.clip(rows.predicted[has_outcome].sum() - (counts.sum() - counts.cumsum()), 0, counts)
        for number, count, positive in zip(numbers.tolist(), counts.tolist(), flagged.tolist(), strict=True):
            weight = float(f"{weights[has_outcome][bins == number].mean():.2g}")
            records.append(
                {"outcome": outcome, "low": number * _BIN_WIDTH, "high": (number + 1) * _BIN_WIDTH}
                | {"rows": count, "units": units, "weight": weight, "flagged": int(positive)}
            )
    return records


def _without_small_bins(bins: np.ndarray, units: np.ndarray, least: int) -> np.ndarray:
    """Join neighbouring bins until each has `least` patients, and move their rows to their mean bin."""
    parts, gathered = list[np.ndarray](), np.zeros(len(bins), bool)
    for number in np.unique(bins):
        gathered = gathered | (bins == number)
        if len(np.unique(units[gathered])) >= least:
            parts.append(gathered)
            gathered = np.zeros(len(bins), bool)
    parts[-1] = parts[-1] | gathered
    moved = bins.copy()
    for part in parts:
        moved[part] = np.rint(bins[part].mean())
    return moved


def rows_of_bins(bins: pd.DataFrame) -> Predictions:
    """Expand counts in bins of risk to rows at the bins' middles. Neighbours may share a patient."""
    place = np.repeat(np.arange(len(bins)), bins["rows"])
    rows = bins.iloc[place].reset_index(drop=True)
    same_outcome = rows.groupby(["client", "outcome"])
    within = same_outcome.cumcount() * rows["units"] // same_outcome["rows"].transform("size")
    units = same_outcome.ngroup() * len(rows) + within
    flagged = rows.groupby(place).cumcount() < rows["flagged"]
    odds, labels = (rows["low"] + rows["high"]).to_numpy(float) / 2, rows["outcome"].to_numpy(np.int64)
    likelihoods = -np.logaddexp(0, np.where(labels == 1, -odds, odds))
    weights = None if (rows["weight"] == 1).all() else rows["weight"].to_numpy(float)
    by_row = (units.to_numpy(), labels, flagged.to_numpy(np.int64), likelihoods, expit(odds), odds)
    return Predictions(*by_row, weights=weights, sites=rows["client"].to_numpy())


def restored_scores(table: pd.DataFrame, task: str) -> dict[ModelId, Scores]:
    """Read one site's records of site_scores.csv back as each model's scores."""
    metrics = dict(METRICS)
    if task == "regression":
        metrics |= {metric.name: metric for metric in (*VALUE_CALIBRATION, VALUE_SD, PREDICTION_SD)}
    federated, alone = Scores(), Scores()
    for record in table.to_dict("records"):
        metric = metrics[record["metric"]]
        federated[metric] = score = NormalScore(
            record["value"],
            record["variance"],
            FEDERATED.label,
            {name: record[f"{name}_gap_variance"] for name in (ALONE, GUESS)},
            metric=metric,
            units=record["units"],
            events=record["events"],
            rows=record["rows"] if math.isfinite(record["rows"]) else None,
        )
        alone[metric] = _other_predictor(score, record, ALONE)
        if metric.guess:
            federated[metric.guessing] = replace(_other_predictor(score, record, GUESS), rows=None)
    if table[ALONE].isna().all():
        return {FEDERATED: federated}
    return {FEDERATED: federated, LOCAL_ONLY: alone}


def _other_predictor(federated: NormalScore, record: Mapping[Any, Any], name: str) -> NormalScore:
    """Read the score of the site's own model, or of guessing, on the same rows."""
    variance = record[f"{name}_variance"]
    return replace(
        federated, mean=record[name], stated_variance=variance, predictor=name, difference_variances={}
    )
