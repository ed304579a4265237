"""The scores of a study at real sites: each site's own, and all sites' together, from what they sent."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from fedsim.report.runs.curves import calibration_bins
from fedsim.report.runs.groups import Group
from fedsim.report.runs.predictions import Scores, resampled_scores
from fedsim.report.runs.scores import Scored
from fedsim.report.runs.site_summaries import ALL_FOLDS, PREDICTION_SD, restored_scores, stand_in_rows
from fedsim.report.runs.sites import Site
from fedsim.results import Run
from fedsim.stats.resampling import Predictions, Score, Training
from fedsim.tasks import metrics as known
from fedsim.tasks.metrics import METRICS, Metric
from fedsim.types import FEDERATED, LOCAL_ONLY, ModelId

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


def _stored_bins(run: Run) -> pd.DataFrame:
    if (groups := run.table("risk_groups")) is not None:  # An earlier release stored means, in place of bins.
        flagged = np.rint(groups["flagged"] * groups["rows"])
        return groups.assign(low=groups["log_odds"], high=groups["log_odds"], flagged=flagged)
    return _table(run, "risk_bins")


def _table(run: Run, name: str) -> pd.DataFrame:
    return pd.DataFrame({"client": []}) if (table := run.table(name)) is None else table


class ScoredAtSites(Scored):
    """As the findings and sections take a simulation's scores. There is no central model, and no row."""

    def __init__(self, group: Group) -> None:
        super().__init__(group)
        self._binary = len(group.classes) == 2
        self._spreads, self._bins = _table(group.runs[0], "site_scores"), _stored_bins(group.runs[0])

    @property
    def has_bins(self) -> bool:
        return not self._bins.empty

    def has(self, model: ModelId) -> bool:
        return model == FEDERATED or (model == LOCAL_ONLY and bool(self.group.settings["alone"]))

    @cached_property
    def sites(self) -> list[Site]:
        summary = self.group.summary
        numbered = {summary["client_names"].index(each["name"]): each for each in summary["sites"]}
        found = read_sites(numbered, self.group.task, self._binary, self._spreads, self._bins)
        return sorted(found, key=lambda site: -site.rows)

    def scores(self, model: ModelId = FEDERATED) -> Scores:
        if model not in self._scores:
            sites = [site for site in self.sites if isinstance(site, RealSite)]
            self._scores[model] = overall_scores(sites, self._binary, self._bins)
        return self._scores[model]

    def predictions(self, model: ModelId = FEDERATED) -> dict[Training, Predictions]:
        return {ALL_FOLDS: stand_in_rows(self._bins)}

    def guessed_for(self, metric: Metric) -> str:
        return "all rows" if self._binary or metric is known.RMSE else "each site"
