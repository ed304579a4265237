"""Each real site's scores, and those of all sites together, from what the sites sent."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from fedsim.analyses.scores.bootstrap import Scores, resampled_scores
from fedsim.analyses.scores.curves import calibration_bins
from fedsim.analyses.scores.parts import Site
from fedsim.analyses.scores.summaries import ALL_FOLDS, PREDICTION_SD, restored_scores, stand_in_rows
from fedsim.stats.resampling import Score
from fedsim.tasks import metrics as known
from fedsim.tasks.metrics import METRICS, Metric
from fedsim.types import FEDERATED

WITHHELD = {
    "privacy": "kept its scores, which would have no noise",
    "policy": "withheld its scores by its policy",
    "small count": "withheld its scores, since too few of its test rows have one of the outcomes",
}
_MEANS_OF_ROWS = (known.LOSS, known.BRIER, known.MEAN_RISK, known.EXCESS_RISK)
_OF_RANKS = (known.AUROC, known.AUPRC)


@dataclass(frozen=True, eq=False)
class RealSite(Site):
    """Its `class_counts` are its other test rows and its informative ones. `sent` has the guesses too."""

    client: int = 0
    withheld: str = ""
    sent: Scores | None = None

    @property
    def informative(self) -> int:
        return int(self.class_counts[-1])

    @property
    def too_few(self) -> str:
        return WITHHELD[self.withheld] if self.withheld else super().too_few


def read_sites(
    sites: Mapping[int, Mapping[str, Any]], task: str, binary: bool, spreads: pd.DataFrame, bins: pd.DataFrame
) -> list[RealSite]:
    """From the summary's `sites` by their numbers, site_scores.csv and risk_bins.csv."""
    found = []
    for client, site in sites.items():
        counts = np.array([site["tested"] - site["informative"], site["informative"]])
        if site["withheld"]:
            found.append(RealSite(site["name"], counts, {}, {}, task, client, site["withheld"]))
            continue
        sent = restored_scores(spreads[spreads["client"] == client], task, client)
        inner = [PREDICTION_SD, *(each.guessing for each in METRICS.values() if each.guess)]
        shown = {
            model: Scores({key: own[key] for key in own if key not in inner}) for model, own in sent.items()
        }
        own = bins[bins["client"] == client]
        drawn = len(own) and (binary or task == "survival")
        curves = {FEDERATED: calibration_bins(stand_in_rows(own), 1)} if drawn else {}
        found.append(RealSite(site["name"], counts, shown, curves, task, client, sent=sent[FEDERATED]))
    return found


def overall_scores(sites: Sequence[RealSite], binary: bool, bins: pd.DataFrame) -> Scores:
    """Over the sites that sent theirs: means by rows, or the pooled rows' score where that can be had."""
    told = [(site.rows, site.sent) for site in sites if site.sent]
    if len(told) == 1:
        return told[0][1]
    scores = Scores({metric: _mean(told, metric) for _, own in told for metric in own})
    if known.RMSE in scores:
        scores |= _of_numbers(told, scores)
    if bins.empty:
        return scores
    guesses = [each.guessing for each in METRICS.values() if each.guess]
    wanted = [*METRICS.values(), *guesses] if binary else [known.SLOPE]
    for metric, pooled in resampled_scores({ALL_FOLDS: stand_in_rows(bins)}, wanted).items():
        lines = dict(zip([ALL_FOLDS], pooled.lines.values(), strict=False))
        if metric in _MEANS_OF_ROWS:  # The bins give the spread, and the sites' sums the value.
            lines = {key: line - line[0] + scores[metric].value for key, line in lines.items()}
        elif metric in _OF_RANKS:
            lost = _lost_to_ties(sites, bins, metric)
            lines = {key: np.clip(line + lost, *metric.range) for key, line in lines.items()}
        scores[metric] = replace(pooled, lines=lines)
    return scores


def _lost_to_ties(sites: Sequence[RealSite], bins: pd.DataFrame, metric: Metric) -> float:
    """How far the sites' exact scores lie above those of their bins, in which rows tie: the mean by rows."""
    gaps, sizes = [], []
    for site in sites:
        own = bins[bins["client"] == site.client]
        if site.sent and len(own):
            binned = resampled_scores({ALL_FOLDS: stand_in_rows(own)}, [metric])[metric]
            if math.isfinite(gap := site.sent[metric].value - binned.value):
                gaps.append(gap)
                sizes.append(site.rows)
    return float(np.average(gaps, weights=sizes)) if gaps else 0.0


def _mean(
    told: Sequence[tuple[int, Scores]], metric: Metric, line_of: Callable[[Scores], np.ndarray] | None = None
) -> Score:
    """Over the sites at which the metric is defined. Those with no interval add none to it."""
    having = [(rows, own) for rows, own in told if own[metric].lines]
    if not having:
        return Scores()[metric]
    lines = np.array([line_of(own) if line_of else _line(own, metric) for _, own in having])
    if np.isfinite(lines[:, 1]).any():
        lines = np.where(np.isfinite(lines), lines, lines[:, :1])
    scores = [own[metric] for _, own in having]
    weights = [own[metric].events if metric is known.C_INDEX else rows for rows, own in having]
    return replace(
        scores[0],
        lines={ALL_FOLDS: np.average(lines, axis=0, weights=weights)},
        units=sum(each.units for each in scores),
        events=sum(each.events for each in scores),
        rows=scores[0].rows and sum(each.rows or 0 for each in scores),
    )


def _line(scores: Scores, metric: Metric) -> np.ndarray:
    return scores[metric].lines.get(ALL_FOLDS, np.zeros(1))


def _of_numbers(told: Sequence[tuple[int, Scores]], means: Scores) -> dict[Metric, Score]:
    """Squares add up over sites, with what the sites' means differ by."""

    def pooled(line_of: Callable[[Scores], np.ndarray]) -> np.ndarray:
        return _mean(told, known.RMSE, line_of).lines[ALL_FOLDS]

    def off(own: Scores, metric: Metric) -> float:
        return own[metric].value - means[metric].value

    def covariance(own: Scores) -> np.ndarray:
        within = _line(own, known.VALUE_SLOPE) * own[PREDICTION_SD].value ** 2
        return within + off(own, known.MEAN_PREDICTION) * (
            off(own, known.MEAN_PREDICTION) - _line(own, known.BIAS) + _line(means, known.BIAS)
        )

    errors = pooled(lambda own: _line(own, known.RMSE) ** 2)
    values = pooled(lambda own: _line(own, known.RMSE.guessing) ** 2 + off(own, known.MEAN_VALUE) ** 2)
    spread = pooled(lambda own: _line(own, PREDICTION_SD) ** 2 + off(own, known.MEAN_PREDICTION) ** 2)[0]
    with np.errstate(invalid="ignore", divide="ignore"):
        lines = {
            known.RMSE: np.sqrt(errors),
            known.RMSE.guessing: np.sqrt(values),
            known.VALUE_SD: np.sqrt(values),
            known.R2: 1 - errors / values,
            known.VALUE_SLOPE: pooled(covariance) / spread,
        }
    return {
        metric: replace(means[metric], lines={ALL_FOLDS: line} if np.isfinite(line[0]) else {})
        for metric, line in lines.items()
    }
