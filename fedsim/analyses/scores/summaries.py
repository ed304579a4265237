"""A real site's scores as they leave it, and as the report reads them back.

The lines of a bootstrap would let a hub solve for single rows. So a site sends only each score's value and
variance, and the variance of its paired differences. The report draws normal lines that have just those.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit, ndtri

from fedsim.analyses.scores.bootstrap import (
    CALIBRATION,
    VALUE_CALIBRATION,
    ByTraining,
    Scores,
    as_two_classes,
    model_scores,
)
from fedsim.runtime.seeds import generator
from fedsim.stats.resampling import RESAMPLES, Predictions, Score
from fedsim.tasks import outcome_scores
from fedsim.tasks.metrics import METRICS, VALUE_SD, Metric
from fedsim.types import FEDERATED, LOCAL_ONLY, ModelId

ALL_FOLDS = (0, 0)
"""The one key of a site's lines: its folds leave as one."""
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
    """A line for each metric, and the federated model's bins of risk, none of under `least` patients."""
    guesses = [metric.guessing for metric in METRICS.values() if metric.guess]
    ours = model_scores(federated, [*METRICS.values(), PREDICTION_SD, *guesses], few_rows=True)
    own = model_scores(alone, METRICS.values(), few_rows=True) if alone else Scores()
    task = next(iter(federated.values())).task
    bins = [] if task == "regression" else _risk_bins(as_two_classes(federated), least)
    # By the horizon there may have been only an event or two.
    hidden = [*guesses, *CALIBRATION] if task == "survival" and not bins else guesses
    lines = []
    for metric in (each for each in ours if each not in hidden):
        score = ours[metric]
        line: dict[str, Any] = {"metric": metric.name, "units": score.units, "events": score.events}
        line |= {"rows": float(score.rows or math.nan), "value": score.value, "variance": score.variance}
        for name, other in (
            ("alone", own[metric]),
            ("guess", ours[metric.guessing] if metric.guess else None),
        ):
            other = other or Scores()[metric]
            gap = (score - other).variance
            line |= {name: other.value, f"{name}_variance": other.variance, f"{name}_gap_variance": gap}
        lines.append(line)
    return lines, bins


def _risk_bins(two_classes: ByTraining, least: int) -> list[dict[str, Any]]:
    """Count each outcome's rows in the public bins. Empty if either outcome has under `least` patients."""
    rows, found = Predictions.joined(list(two_classes.values())), list[dict[str, Any]]()
    weights = np.ones(len(rows.labels)) if rows.weights is None else rows.weights
    log_odds = np.nan_to_num(np.asarray(rows.log_odds)).clip(-_BINS_END, _BINS_END - _BIN_WIDTH / 2)
    for outcome in (0, 1):
        own = rows.labels == outcome
        units = len(np.unique(rows.units[own]))
        if units < least:
            return []
        bins = _without_small_bins(np.floor(log_odds[own] / _BIN_WIDTH), rows.units[own], least)
        numbers, counts = np.unique(bins, return_counts=True)
        # Only their total leaves: the flagged rows are taken to fill the bins from the top.
        flagged = np.clip(rows.predicted[own].sum() - (counts.sum() - counts.cumsum()), 0, counts)
        for number, count, positive in zip(numbers.tolist(), counts.tolist(), flagged.tolist(), strict=True):
            weight = float(f"{weights[own][bins == number].mean():.2g}")
            found.append(
                {"outcome": outcome, "low": number * _BIN_WIDTH, "high": (number + 1) * _BIN_WIDTH}
                | {"rows": count, "units": units, "weight": weight, "flagged": int(positive)}
            )
    return found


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


def stand_in_rows(bins: pd.DataFrame) -> Predictions:
    """For each bin, as many rows at its middle. If patients have several, neighbours share a unit."""
    place = np.repeat(np.arange(len(bins)), bins["rows"])
    rows = bins.iloc[place].reset_index(drop=True)
    alike = rows.groupby(["client", "outcome"])
    within = alike.cumcount() * rows["units"] // alike["rows"].transform("size")
    units = alike.ngroup() * len(rows) + within
    flagged = rows.groupby(place).cumcount() < rows["flagged"]
    odds, labels = (rows["low"] + rows["high"]).to_numpy(float) / 2, rows["outcome"].to_numpy(np.int64)
    likelihoods = -np.logaddexp(0, np.where(labels == 1, -odds, odds))
    weights = None if (rows["weight"] == 1).all() else rows["weight"].to_numpy(float)
    return Predictions(
        units.to_numpy(), labels, flagged.to_numpy(np.int64), likelihoods, expit(odds), odds, weights=weights
    )


def restored_scores(table: pd.DataFrame, task: str, client: int) -> dict[ModelId, Scores]:
    """From one site's lines."""
    known = {each.name: each for each in METRICS.values()}
    if task == "regression":
        known |= {each.name: each for each in (*VALUE_CALIBRATION, VALUE_SD, PREDICTION_SD)}
    first, second = _normal_lines(client)
    found = {FEDERATED: Scores(), LOCAL_ONLY: Scores()}
    for line in table.to_dict("records"):
        metric = known[line["metric"]]
        found[FEDERATED][metric] = _score(metric, line, line["value"], math.sqrt(line["variance"]) * first)
        found[LOCAL_ONLY][metric] = _score(metric, line, line["alone"], _paired(line, "alone", first, second))
        if metric.guess:
            guess = _score(metric, line, line["guess"], _paired(line, "guess", first, second))
            found[FEDERATED][metric.guessing] = replace(guess, rows=None)
    if table["alone"].isna().all():
        del found[LOCAL_ONLY]
    return found


def _normal_lines(client: int) -> np.ndarray:
    """Two with a mean of 0, a variance of 1 and no correlation. Each site has its own."""
    scores = ndtri((np.arange(RESAMPLES) + 0.5) / RESAMPLES)
    first, second = (generator(0, "site's lines", client, each).permutation(scores) for each in (0, 1))
    second = second - first * (first @ second) / (first @ first)
    return np.array([first / first.std(), second / second.std()])


def _paired(line: Mapping[Any, Any], name: str, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The shifts of another score, whose difference from the federated model's has the stated variance."""
    own, other, gap = line["variance"], line[f"{name}_variance"], line[f"{name}_gap_variance"]
    # Folds can add more to a difference's variance than to its parts'. Verdicts go by the difference.
    ahead = (
        np.clip((own + gap - other) / (2 * math.sqrt(own)), -math.sqrt(gap), math.sqrt(gap)) if own else 0.0
    )
    return np.asarray((math.sqrt(own) - ahead) * first + np.sqrt(np.maximum(gap - ahead**2, 0)) * second)


def _score(metric: Metric, line: Mapping[Any, Any], value: float, shifts: np.ndarray) -> Score:
    lines = {ALL_FOLDS: value + np.append(0, shifts)} if math.isfinite(value) else {}
    rows = line["rows"] if math.isfinite(line["rows"]) else None
    return Score(lines, line["units"], line["events"], metric.range, metric.coarse, rows, metric.in_units)
