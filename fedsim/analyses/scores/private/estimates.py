"""Scores and curves from noised sums, with intervals from a parametric bootstrap.

Negative counts are kept, since to clip them would bias every sum. Each replicate draws the noise again, and
the rows' own chance too. Arrays are (replicates, bins), and the first replicate is the release itself.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.special import entr, expit, logit

from fedsim.analyses.scores.parts import FEWEST_EVENTS
from fedsim.analyses.scores.private.bins import Law
from fedsim.analyses.scores.private.tallies import (
    POSITION,
    ClassTally,
    SurvivalTally,
    Tally,
    ValueTally,
)
from fedsim.stats.resampling import RESAMPLES
from fedsim.tasks import metrics as known
from fedsim.tasks.metrics import METRICS, Metric

CLEAR_SDS = 3
"""A count that a score divides by must lie so many SDs of its noise above 0."""
_NEWTON_STEPS = 12
_LEAST_RISK = 1e-9

Replicates = dict[Metric, np.ndarray]


class NoisedSums(NamedTuple):
    """A release over so many `records`: each statistic's values, and the SD of the noise in each of them."""

    values: Mapping[str, np.ndarray]
    noise: Mapping[str, float]
    records: int

    @classmethod
    def of(cls, tally: Tally, total: np.ndarray, noise_sd: float, records: int | None = None) -> "NoisedSums":
        """Take a flat release apart, and undo its weights. Where `records` is not public, it is estimated."""
        statistics = tally.statistics
        parts = np.split(total, np.cumsum([cells for cells, _ in statistics.values()])[:-1])
        values = {name: part / statistics[name].weight for name, part in zip(statistics, parts, strict=True)}
        if records is None:
            records = max(0, round(sum(values[name].sum() for name in tally.counts)))
        return cls(values, {name: noise_sd / weight for name, (_, weight) in statistics.items()}, records)

    @property
    def noise_sd(self) -> float:
        """The SD of the noise in one count."""
        return next(iter(self.noise.values()))


def added(parts: Sequence[NoisedSums], weights: Sequence[float] | None = None) -> NoisedSums:
    """Add up releases that have independent noise, each times its weight."""
    pairs = list(zip(weights or [1.0] * len(parts), parts, strict=True))
    return NoisedSums(
        {name: np.sum([by * part.values[name] for by, part in pairs], axis=0) for name in parts[0].values},
        {name: math.hypot(*(by * part.noise[name] for by, part in pairs)) for name in parts[0].noise},
        round(sum(by * part.records for by, part in pairs)),
    )


class Pairs(NamedTuple):
    """Of the pairs of rows that a ranking metric compares: those in order, those in one bin, and all."""

    ordered: np.ndarray
    tied: np.ndarray
    compared: np.ndarray

    @classmethod
    def between(cls, events: np.ndarray, others: np.ndarray) -> "Pairs":
        """Pair each event with each other row. Ties count half."""
        ordered = (events * (others.cumsum(axis=1) - others / 2)).sum(axis=1)
        return cls(ordered, (events * others).sum(axis=1), events.sum(axis=1) * others.sum(axis=1))

    def concordance(self, bins: int, draws: np.random.Generator) -> np.ndarray:
        """Estimate the share of pairs in order, with those that the bins tie.

        Rows in one bin lie closer than others, by about 1.5 times the share of ties, and are taken to be
        ordered that much less well. More ties than even bins give may be equal predictions, and gain
        nothing. The more ties there are, the more the replicates doubt all that.
        """
        ties, share = float(np.clip(self.tied[0] / self.compared[0], 0, 1)), self.ordered / self.compared
        of_binning = min(ties, 1.5 / bins, 0.5)
        gain = 1.5 * of_binning**2 / (1 - of_binning)
        return np.asarray(share + gain * (share - 0.5) + ties**2 / 4 * _normal(draws, 1)[:, 0])


@dataclass
class Binned:
    """What one release gives.

    `rows` counts each bin's rows, `predicted` has their mean prediction, and `observed` the sum of their
    outcomes. `events` counts the rows that limit the scores. There are no `scores` unless those stand out
    from the noise.
    """

    records: int
    rows: np.ndarray
    predicted: np.ndarray
    observed: np.ndarray
    rows_noise: float
    events: int = 0
    scores: Replicates = field(default_factory=dict)
    pairs: Pairs | None = None


def _normal(draws: np.random.Generator, cells: int) -> np.ndarray:
    """Draw standard normal replicates, of which the first is 0."""
    return np.vstack([np.zeros(cells), draws.standard_normal((RESAMPLES, cells))])


def _counts(sums: NoisedSums, name: str, draws: np.random.Generator) -> np.ndarray:
    """Draw replicates of a count, which varies as a Poisson one does."""
    values = sums.values[name]
    variances = np.maximum(values, 0.5) + sums.noise[name] ** 2
    return np.asarray(values + np.sqrt(variances) * _normal(draws, len(values)))


def _stands_out(count: float, noise_sd: float) -> bool:
    return bool(count >= max(FEWEST_EVENTS, CLEAR_SDS * noise_sd))


def _mean_predictions(
    tally: Tally, law: Law, sums: NoisedSums, rows: np.ndarray, rows_noise: float, draws: np.random.Generator
) -> np.ndarray:
    """Estimate each bin's mean prediction from its rows' positions; where noise hides those, from the law."""
    limits, likely, rows = tally.limits, law.within(tally.limits), np.maximum(rows, rows_noise + 1)
    widths, positions = np.diff(limits), np.clip(sums.values[POSITION] / rows, -1, 1)
    prior = likely.var(axis=1) + (0.01 * widths) ** 2
    error = (widths / rows) ** 2 * (sums.noise[POSITION] ** 2 + (positions * rows_noise) ** 2) + prior / rows
    trust = prior / (prior + error)
    means = trust * (limits[:-1] + widths * (positions + 0.5)) + (1 - trust) * likely.mean(axis=1)
    means = np.clip(means + np.sqrt(trust * error) * _normal(draws, tally.bins), limits[:-1], limits[1:])
    return np.asarray(np.clip(means, _LEAST_RISK, 1 - _LEAST_RISK))


def common_slope(sites: Sequence[Binned]) -> np.ndarray:
    """Fit a logistic line to the bins' outcomes, with an intercept for each site.

    A bin that may be empty would add only noise, and is left out. Arrays are (replicates, sites, bins).
    """
    kept = np.array([site.rows[0] > 2 * site.rows_noise for site in sites])
    fitted = [site for site, bins in zip(sites, kept, strict=True) if bins.sum() >= 2]
    if not fitted:
        return np.full(len(sites[0].rows), math.nan)
    kept = kept[kept.sum(axis=1) >= 2]
    rows = kept * np.stack([np.maximum(site.rows, 1) for site in fitted], axis=1)
    events = kept * np.stack([site.observed for site in fitted], axis=1)
    x = logit(np.stack([site.predicted for site in fitted], axis=1))
    by_site = partial(np.sum, axis=2, keepdims=True)
    # So that an intercept exists, a replicate's share of events stays off 0 and 1.
    shares = np.clip(by_site(events), 0.5, by_site(rows) - 0.5) / by_site(rows)
    events = events + rows * (shares - by_site(events) / by_site(rows))
    log_odds, slope, step = logit(shares) + 0 * x, np.zeros(len(rows)), np.zeros(len(rows))
    with np.errstate(all="ignore"):
        for _ in range(_NEWTON_STEPS):
            risks = expit(log_odds)
            residuals, weights = events - rows * risks, rows * risks * (1 - risks)
            centred = x - by_site(weights * x) / by_site(weights)
            step = (residuals * centred).sum(axis=(1, 2)) / (weights * centred**2).sum(axis=(1, 2))
            log_odds = log_odds + by_site(residuals) / by_site(weights) + step[:, None, None] * centred
            slope = slope + step
    return np.where(np.abs(step) < 1e-4, slope, math.nan)


def _calibration(binned: Binned) -> Replicates:
    """Compare the risks with what happened."""
    total = binned.rows.sum(axis=1)
    mean, observed = (binned.rows * binned.predicted).sum(axis=1) / total, binned.observed.sum(axis=1) / total
    levels = {known.MEAN_RISK: mean, known.OBSERVED: observed, known.EXCESS_RISK: mean - observed}
    return {known.SLOPE: common_slope([binned]), **levels}


def _of_two_outcomes(
    tally: Tally, law: Law, sums: NoisedSums, names: tuple[str, str], draws: np.random.Generator
) -> Binned:
    """Draw the replicates of a yes-or-no outcome, and score its calibration."""
    others, events = (_counts(sums, name, draws) for name in names)
    rows, rows_noise = others + events, sums.noise_sd * math.sqrt(2)
    predicted = _mean_predictions(tally, law, sums, rows[0], rows_noise, draws)
    binned = Binned(sums.records, rows, predicted, events, rows_noise)
    binned.events = round(min(others[0].sum(), events[0].sum()))
    if _stands_out(binned.events, sums.noise_sd * math.sqrt(tally.bins)):
        binned.scores = _calibration(binned)
    return binned


def _of_risks(
    tally: Tally, law: Law, sums: NoisedSums, threshold: float, draws: np.random.Generator
) -> Binned:
    binned = _of_two_outcomes(tally, law, sums, ("negative", "positive"), draws)
    events, others, risks = binned.observed, binned.rows - binned.observed, binned.predicted
    binned.pairs = Pairs.between(events, others)
    if not binned.scores:
        return binned
    flagged, total = tally.limits[:-1] >= threshold, binned.rows.sum(axis=1)
    actual = np.stack([others.sum(axis=1), events.sum(axis=1)], axis=1)
    found = np.stack([others[:, ~flagged].sum(axis=1), events[:, flagged].sum(axis=1)], axis=1)
    shares, wrong = np.clip(actual / total[:, None], 0, 1), total - found.sum(axis=1)
    binned.scores |= {
        known.ACCURACY: 1 - wrong / total,
        known.ACCURACY.guessing: shares.max(axis=1),
        known.MACRO_F1: (2 * found / (2 * found + wrong[:, None])).mean(axis=1),
        known.MACRO_F1.guessing: np.full(len(total), 0.5),
        known.LOSS: -(events * np.log(risks) + others * np.log1p(-risks)).sum(axis=1) / total,
        known.LOSS.guessing: entr(shares).sum(axis=1),
        known.AUROC: binned.pairs.concordance(tally.bins, draws),
        known.AUROC.guessing: np.full(len(total), 0.5),
        known.BRIER: (events * (1 - risks) ** 2 + others * risks**2).sum(axis=1) / total,
        known.BRIER.guessing: shares.prod(axis=1),
        METRICS["sensitivity"]: found[:, 1] / actual[:, 1],
        METRICS["specificity"]: found[:, 0] / actual[:, 0],
    }
    return binned


def _of_classes(tally: ClassTally, law: Law, sums: NoisedSums, draws: np.random.Generator) -> Binned:
    binned = _of_two_outcomes(tally, law, sums, ("wrong", "right"), draws)
    found, missed, mistaken = (_counts(sums, name, draws) for name in ("found", "missed", "mistaken"))
    actual, total, noise_sd = found + missed, binned.rows.sum(axis=1), sums.noise["found"]
    binned.events = round(actual[0].sum() - actual[0].max())
    if not _stands_out(binned.events, noise_sd * math.sqrt(2 * tally.classes)) or total[0] <= 0:
        binned.scores = {}
        return binned
    binned.scores[known.ACCURACY] = binned.observed.sum(axis=1) / total
    binned.scores[known.ACCURACY.guessing] = actual.max(axis=1) / actual.sum(axis=1)
    denominators = 2 * found + missed + mistaken
    if _stands_out(denominators[0].min(), noise_sd * math.sqrt(6)):
        binned.scores[known.MACRO_F1] = (2 * found / denominators).mean(axis=1)
        binned.scores[known.MACRO_F1.guessing] = np.full(len(total), 1 / tally.classes)
    return binned


def _of_survival(tally: SurvivalTally, law: Law, sums: NoisedSums, draws: np.random.Generator) -> Binned:
    """Score the order of events up to the horizon, and the risks by then. Each bin has its own censoring."""
    drawn = {name: _counts(sums, name, draws) for name in tally.statistics if name != POSITION}
    rows, noise_sd = np.sum(list(drawn.values()), axis=0), sums.noise_sd
    rows_noise = noise_sd * math.sqrt(len(drawn))
    at_risk, observed, competed, weight = rows, 0 * rows, 0 * rows, 1.0
    pairs, events, prior_rows = np.zeros((3, len(rows))), 0.0, CLEAR_SDS * rows_noise + 1
    for interval in range(tally.intervals):
        censored, failed = drawn[f"censored {interval}"], drawn[f"event {interval}"]
        usual = np.clip(censored.sum(axis=1) / np.maximum(at_risk.sum(axis=1), 1), -0.5, 0.9)[:, None]
        # A bin's own share of censored rows counts as far as it stands out from the noise.
        lost = (censored + prior_rows * usual) / (np.maximum(at_risk, 0) + prior_rows)
        weight = weight / (1 - np.clip(lost, -0.5, 0.9))
        observed, at_risk = observed + weight * failed, at_risk - censored - failed
        pairs += Pairs.between(failed, at_risk + competed)
        # Two events in one short interval come in either order about as often.
        pairs += np.outer([0.5, 0, 1], failed.sum(axis=1) ** 2 / 2)
        competing = drawn.get(f"competing {interval}", 0)
        at_risk, competed, events = at_risk - competing, competed + competing, events + failed[0].sum()
    predicted = _mean_predictions(tally, law, sums, rows[0], rows_noise, draws)
    binned = Binned(sums.records, rows, predicted, observed, rows_noise, round(events), pairs=Pairs(*pairs))
    if _stands_out(events, noise_sd * math.sqrt(tally.bins * tally.intervals)):
        binned.scores[known.C_INDEX] = Pairs(*pairs).concordance(tally.bins, draws)
        binned.scores[known.C_INDEX.guessing] = np.full(len(rows), 0.5)
        if _stands_out(at_risk[0].sum(), noise_sd * math.sqrt(tally.bins)):
            binned.scores |= _calibration(binned)
    return binned


def _of_values(tally: ValueTally, law: Law, sums: NoisedSums, draws: np.random.Generator) -> Binned:
    """Score a number. Sums are in units of half the distance between the ends, about their middle."""
    noise, middle, unit = sums.noise, tally.ends.mean(), np.ptp(tally.ends) / 2
    rows = sums.values["rows"] + noise["rows"] * _normal(draws, tally.bins)
    total = rows.sum(axis=1)
    count, means = max(total[0], 1), {name: values.sum() for name, values in sums.values.items()}
    means = {name: value / count for name, value in means.items()}
    chances = _normal(draws, 3).T

    def drawn_mean(name: str, variance: float, chance: np.ndarray) -> np.ndarray:
        noised = sums.values[name] + noise[name] * _normal(draws, 1)[:, 0]
        return np.asarray(noised / total + math.sqrt(max(variance, 0) / count) * chance)

    def variance_of_square(of: str) -> float:
        """It lies between that of normal values and the most that the cut-off allows."""
        square, fourth = float(np.clip(means[f"squared {of}"], 0, 1)), f"fourth power of {of}"
        return min(max(means[fourth] - square**2, 2 * square**2), square * (1 - square))

    # For normal values, squared errors and squared values correlate by the share of variance that is left.
    left = float(np.clip(means["squared error"] / max(means["squared value"], 1e-12), 0, 0.9))
    chance_of_values = left * chances[0] + math.sqrt(1 - left**2) * chances[1]
    squared_error = drawn_mean("squared error", variance_of_square("error"), chances[0])
    squared_value = drawn_mean("squared value", variance_of_square("value"), chance_of_values)
    absolute = drawn_mean("absolute error", squared_error[0] - means["absolute error"] ** 2, chances[0])
    of_errors = np.maximum(rows[0], 1) * max(squared_error[0], 0) + noise["error"] ** 2
    errors = sums.values["error"] + np.sqrt(of_errors) * _normal(draws, tally.bins)
    predicted = 2 * _mean_predictions(tally, law, sums, rows[0], noise["rows"], draws) - 1
    in_units = middle + unit * predicted
    binned = Binned(
        sums.records, rows, in_units, rows * in_units + unit * errors, noise["rows"], round(count)
    )

    mean, bias = (rows * predicted).sum(axis=1) / total, -errors.sum(axis=1) / total
    centred, variance = predicted - mean[:, None], squared_value - (mean - bias) ** 2
    if not (_stands_out(count, noise["rows"] * math.sqrt(tally.bins)) and variance[0] > 0):
        return binned
    if count * variance[0] < CLEAR_SDS * noise["squared value"]:
        return binned
    spread = (np.maximum(rows, 0) * centred**2).sum(axis=1)
    mean = mean + math.sqrt(spread[0]) / count * chances[2]
    sd = unit * np.sqrt(np.maximum(variance, 0))
    binned.scores = {
        known.RMSE: unit * np.sqrt(np.maximum(squared_error, 0)),
        known.RMSE.guessing: sd,
        known.MAE: unit * absolute,
        known.R2: 1 - squared_error / np.where(variance > 0, variance, math.nan),
        known.R2.guessing: np.zeros(len(total)),
        known.VALUE_SLOPE: 1 + (centred * errors).sum(axis=1) / spread,
        known.MEAN_PREDICTION: middle + unit * mean,
        known.MEAN_VALUE: middle + unit * (mean - bias),
        known.BIAS: unit * bias,
        known.VALUE_SD: sd,
    }
    return binned


def estimate(
    tally: Tally, law: Law, sums: NoisedSums, threshold: float, draws: np.random.Generator
) -> Binned:
    """Work out all that one release gives."""
    with np.errstate(all="ignore"):
        if isinstance(tally, ClassTally):
            return _of_classes(tally, law, sums, draws)
        if isinstance(tally, SurvivalTally):
            return _of_survival(tally, law, sums, draws)
        if isinstance(tally, ValueTally):
            return _of_values(tally, law, sums, draws)
        return _of_risks(tally, law, sums, threshold, draws)
