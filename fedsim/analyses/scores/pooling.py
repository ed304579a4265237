"""Each real site's scores, and those of all sites together, from what the sites sent."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from fedsim.analyses.scores.bootstrap import guessing_metrics, resampled_scores
from fedsim.analyses.scores.parts import Part, calibration_bins
from fedsim.analyses.scores.score import NormalScore, Score, Scores
from fedsim.analyses.scores.summaries import ALL_FOLDS, GUESS, PREDICTION_SD, restored_scores, rows_of_bins
from fedsim.analyses.scores.within_sites import variance_of_mean
from fedsim.tasks import metrics as known
from fedsim.tasks.metrics import METRICS, Metric
from fedsim.types import FEDERATED

WITHHELD = {
    "privacy": "kept its scores, which would have no noise",
    "only trained": "was tested in no fold",
    "policy": "withheld its scores by its policy",
    "small count": "withheld its scores, since too few of its test rows have one of the outcomes",
}
Sent = Sequence[tuple[int, Scores]]
"""For each site, its number of test rows and the federated model's scores on them."""
_MEANS_OF_ROWS = (known.LOSS, known.BRIER, known.MEAN_RISK, known.EXCESS_RISK)
_OF_RANKS = (known.AUROC, known.AUPRC)


@dataclass(frozen=True, eq=False)
class RealSite(Part):
    """A real site's scores, as it sent them.

    Its `class_counts` are its other test rows and its informative ones. `sent` has the guesses too.
    """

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
    sites: Mapping[int, Mapping[str, Any]], task: str, binary: bool, records: pd.DataFrame, bins: pd.DataFrame
) -> list[RealSite]:
    """Read each site's scores from the summary's `sites` (by number), site_scores.csv and risk_bins.csv."""
    parts = []
    for client, site in sites.items():
        counts = np.array([site["tested"] - site["informative"], site["informative"]])
        if site["withheld"]:
            parts.append(RealSite(site["name"], counts, {}, {}, task, client, site["withheld"]))
            continue
        sent = restored_scores(records[records["client"] == client], task)
        shown = {model: _without_auxiliaries(scores) for model, scores in sent.items()}
        site_bins, curves = bins[bins["client"] == client], {}
        if len(site_bins) and (binary or task == "survival"):
            curves[FEDERATED] = calibration_bins(rows_of_bins(site_bins), 1)
        parts.append(RealSite(site["name"], counts, shown, curves, task, client, sent=sent[FEDERATED]))
    return parts


def _without_auxiliaries(scores: Scores) -> Scores:
    """Leave out what a site sends only so that its scores can be pooled and set against guessing."""
    return Scores(
        {key: score for key, score in scores.items() if key not in (PREDICTION_SD, *guessing_metrics())}
    )


def overall_scores(sites: Sequence[RealSite], binary: bool, bins: pd.DataFrame) -> Scores:
    """Pool the federated model's scores over the sites that sent theirs.

    A score is that of the pooled rows where the sites' sums or bins give it, and else the sites' mean.
    """
    sent = [(site.rows, site.sent) for site in sites if site.sent]
    if len(sent) == 1:
        return sent[0][1]
    metrics = dict.fromkeys(metric for _, scores in sent for metric in scores)
    overall = Scores({metric: _mean_over_sites(sent, metric) for metric in metrics})
    if math.isfinite(overall[known.RMSE].value):
        overall |= _pooled_errors(sent, overall)
        overall[known.VALUE_SLOPE] = _pooled_slope(sent, overall)
    if bins.empty:
        return overall
    wanted = [*METRICS.values(), *guessing_metrics()] if binary else [known.SLOPE]
    for metric, binned in resampled_scores({ALL_FOLDS: rows_of_bins(bins)}, wanted).items():
        replicates = binned.replicates
        if metric in _MEANS_OF_ROWS:  # The bins give the spread, and the sites' sums the value.
            exact = overall[metric].value
            replicates = {key: values - values[0] + exact for key, values in replicates.items()}
        elif metric in _OF_RANKS:
            lost = _lost_to_ties(sites, bins, metric)
            replicates = {key: np.clip(values + lost, *metric.range) for key, values in replicates.items()}
        overall[metric] = replace(binned, replicates=replicates)
    return overall


def _lost_to_ties(sites: Sequence[RealSite], bins: pd.DataFrame, metric: Metric) -> float:
    """Estimate what a ranking score loses because rows tie within a bin: the sites' mean, by rows."""
    gaps, sizes = [], []
    for site in sites:
        site_bins = bins[bins["client"] == site.client]
        if site.sent and len(site_bins):
            binned = resampled_scores({ALL_FOLDS: rows_of_bins(site_bins)}, [metric])[metric]
            if math.isfinite(gap := site.sent[metric].value - binned.value):
                gaps.append(gap)
                sizes.append(site.rows)
    return float(np.average(gaps, weights=sizes)) if gaps else 0.0


def _mean_over_sites(sent: Sent, metric: Metric) -> Score:
    """Average a score over the sites that define it: by rows, or for the C-index by events."""
    defined = [(rows, scores) for rows, scores in sent if math.isfinite(scores[metric].value)]
    if not defined:
        return Scores()[metric]
    parts = [scores[metric] for _, scores in defined]
    weights = np.array(
        [scores[metric].events if metric is known.C_INDEX else rows for rows, scores in defined]
    )
    shares, difference_variances = weights / weights.sum(), {}
    if metric.guess and metric not in guessing_metrics():
        leads = [scores[metric] - scores[metric.guessing] for _, scores in defined]
        difference_variances[GUESS] = variance_of_mean(shares, [lead.variance for lead in leads])
    return NormalScore(
        float(np.average([part.value for part in parts], weights=weights)),
        variance_of_mean(shares, [part.variance for part in parts]),
        GUESS if metric in guessing_metrics() else FEDERATED.label,
        difference_variances,
        metric=metric,
        units=sum(part.units for part in parts),
        events=sum(part.events for part in parts),
        rows=parts[0].rows and sum(part.rows or 0 for part in parts),
    )


class _SiteColumns:
    """The scores of the sites that have an RMSE, as arrays by site."""

    def __init__(self, sent: Sent) -> None:
        defined = [(rows, scores) for rows, scores in sent if math.isfinite(scores[known.RMSE].value)]
        self.scores = [scores for _, scores in defined]
        self.shares = np.array([rows for rows, _ in defined]) / sum(rows for rows, _ in defined)

    def values(self, metric: Metric) -> np.ndarray:
        return np.nan_to_num([scores[metric].value for scores in self.scores])

    def variances(self, metric: Metric) -> np.ndarray:
        return np.array([scores[metric].variance for scores in self.scores])

    def from_mean(self, metric: Metric) -> np.ndarray:
        """Compute how far each site's value lies from the mean by rows."""
        return np.asarray(self.values(metric) - self.shares @ self.values(metric))


def _pooled_errors(sent: Sent, means: Scores) -> dict[Metric, Score]:
    """Compute the pooled rows' RMSE, SD and R² from the sites' sums of squares.

    Their variances come from the delta method.
    """
    sites, guess = _SiteColumns(sent), known.RMSE.guessing
    site_rmse, site_sd = sites.values(known.RMSE), sites.values(guess)
    rmse = np.sqrt(sites.shares @ site_rmse**2)
    between = sites.from_mean(known.MEAN_VALUE)
    sd = np.sqrt(sites.shares @ (site_sd**2 + between**2))

    # A site states the variances of its RMSE, of its SD and of their difference, its lead over guessing.
    of_rmse = sites.variances(known.RMSE)
    of_lead = np.array([(scores[known.RMSE] - scores[guess]).variance for scores in sites.scores])
    most = np.sqrt(of_rmse * of_lead)  # Folds can add more to a difference's variance than to its parts'.
    covariance = np.clip((of_rmse + of_lead - sites.variances(guess)) / 2, -most, most)

    def variance(by_rmse: float, by_sd: float) -> float:
        """Compute the variance of a function of the pooled RMSE and SD that has these derivatives."""
        lead_slope = -by_sd * site_sd / sd
        rmse_slope = by_rmse * site_rmse / rmse - lead_slope
        terms = rmse_slope**2 * of_rmse + lead_slope**2 * of_lead + 2 * rmse_slope * lead_slope * covariance
        of_means = (by_sd * between / sd) ** 2 * sites.variances(known.MEAN_VALUE)
        # Chance in a site's bias moves its RMSE and its observed mean together.
        shared = -by_rmse * by_sd * sites.values(known.BIAS) * between / (rmse * sd)
        terms = terms + of_means + 2 * shared * sites.variances(known.BIAS)
        return variance_of_mean(sites.shares, np.maximum(terms, 0))

    with np.errstate(invalid="ignore", divide="ignore"):
        of_r2 = variance(-2 * rmse / sd**2, 2 * rmse**2 / sd**3)
        return {
            known.RMSE: _restated(means[known.RMSE], rmse, variance(1, 0), variance(1, -1)),
            guess: replace(_restated(means[guess], sd, variance(0, 1)), predictor=GUESS),
            known.VALUE_SD: _restated(means[known.VALUE_SD], sd, variance(0, 1)),
            known.R2: _restated(means[known.R2], 1 - (rmse / sd) ** 2, of_r2, of_r2),
        }


def _pooled_slope(sent: Sent, means: Scores) -> Score:
    """Compute the pooled slope of observed on predicted values, from its parts within and between sites."""
    sites = _SiteColumns(sent)
    within, between = sites.values(PREDICTION_SD) ** 2, sites.from_mean(known.MEAN_PREDICTION)
    spread = sites.shares @ (within + between**2)
    observed_between = between - sites.from_mean(known.BIAS)
    covariance = sites.shares @ (sites.values(known.VALUE_SLOPE) * within + between * observed_between)
    # A site's slope and its bias are taken as independent, as a regression's slope and mean are.
    variances = within**2 * sites.variances(known.VALUE_SLOPE) + between**2 * sites.variances(known.BIAS)
    with np.errstate(invalid="ignore", divide="ignore"):
        variance = variance_of_mean(sites.shares, variances) / spread**2
        return _restated(means[known.VALUE_SLOPE], covariance / spread, variance)


def _restated(mean: Score, value: float, variance: float, lead_variance: float = math.nan) -> NormalScore:
    """Put a pooled value in the place of the sites' mean. `lead_variance` is that of it less guessing."""
    return NormalScore(
        float(value) if math.isfinite(value) else math.nan,
        float(variance),
        FEDERATED.label,
        {GUESS: lead_variance},
        metric=mean.metric,
        units=mean.units,
        events=mean.events,
    )


def read_subgroups(
    task: str, binary: bool, records: pd.DataFrame, bins: pd.DataFrame
) -> dict[str, list[Part]]:
    """Pool each subgroup's scores over the sites that sent them, by the column that defines it."""
    by_column: dict[str, list[Part]] = {}
    for (column, value), lines in records.sort_values("place", kind="stable").groupby(
        ["column", "subgroup"], sort=False
    ):
        own_bins = bins[(bins["column"] == column) & (bins["subgroup"] == value)] if len(bins) else bins
        sizes = lines.groupby("client")[["tested", "informative"]].first().to_dict("index")
        facts = {int(str(site)): {"name": "", "withheld": "", **size} for site, size in sizes.items()}  # type: ignore[dict-item]
        sites = read_sites(facts, task, binary, lines, own_bins)
        counts = np.sum([site.class_counts for site in sites], axis=0)
        scores = overall_scores(sites, binary, own_bins)
        by_column.setdefault(str(column), []).append(
            RealSite(str(value), counts, {FEDERATED: scores}, {}, task)
        )
    return by_column
