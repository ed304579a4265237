"""How explanations compare: against chance, over a sweep, between models, and over rounds."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from fedsim.report.findings.finding import Answer, Finding, judge_difference
from fedsim.report.runs.explanations import REPEAT, Explained, federated_rows, matrix, where
from fedsim.report.runs.groups import Group
from fedsim.report.runs.series import Named, epsilon_series, matched_sets
from fedsim.stats.agreement import TOPS, median_distance, row_measures
from fedsim.stats.comparisons import CENTRAL_GAP, FEDERATED_FLOOR
from fedsim.stats.intervals import Estimate
from fedsim.stats.wording import main_features

ALPHA = "partition.alpha_class"
# A linear model's seed floor is nearly 0, and any distance would exceed it.
LEAST_FLOOR = 0.01
_LEAST_DISTANCE = 1e-4
TOP = TOPS[0]
_MOST_FOR_ALL_PAIRS = 3


@dataclass(frozen=True)
class Gap(Finding):
    """A verdict on the distance between two sets of explanations.

    The estimate is the distance that was judged, and `floor` what chance gives. `by_seed` counts verdicts.

    `seeds_needed` is the `explain.seeds` that should settle an undecided one.
    """

    floor: float = math.nan
    by_seed: Mapping[str, int] = field(default_factory=dict)
    seeds_needed: int | None = None


@dataclass(frozen=True)
class Narrowing(Finding):
    """The change in the distance to the central model's explanations, from `baseline` to `setting`."""

    setting: Explained
    baseline: Explained


def gap_finding(setting: Explained, gap: str) -> Gap:
    """Combine the seeds' verdicts on a distance, or say why there is none."""
    stored, distance = setting.table("verdicts", comparison=gap), setting.distance(gap)
    if stored.empty:
        return Gap(Answer.UNMEASURED if setting.has(gap) else Answer.UNDEFINED, distance)
    counts = dict(stored["verdict"].value_counts())
    verdict = Answer(next(iter(counts))) if len(counts) == 1 else Answer.MIXED
    if stored["distance"].notna().any():
        distance = Estimate(stored["distance"].mean())
    seeds = None
    if verdict == Answer.UNDECIDED and stored["more_needed"].notna().all():
        seeds = setting.group.settings["explain.seeds"] + int(stored["more_needed"].max())
    verdict = verdict if setting.has(gap) else Answer.UNDEFINED
    return Gap(verdict, distance, stored["floor_distance"].mean(), counts, seeds)


def gap_features(setting: Explained, gap: str) -> pd.Series:
    """The main features' shares of a gap's excess; none unless a seed found the gap beyond its floor."""
    real = setting.table("verdicts", comparison=gap, verdict=Answer.BEYOND)
    stored = setting.table("gap_features", comparison=gap) if len(real) else real
    if stored.empty:
        return pd.Series(dtype=float)
    stored = stored[stored["seed"].isin(real["seed"])]
    return main_features(stored.groupby("feature", sort=False)["share"].sum() / len(real))


def _change(change: Estimate, higher_is_better: bool) -> Finding:
    """Judge a paired change, which is unmeasured if it has no interval."""
    return (
        judge_difference(change, higher_is_better)
        if change.has_interval
        else Finding(Answer.UNMEASURED, change)
    )


def narrowings(settings: Sequence[Explained]) -> list[Narrowing]:
    """Compare each strategy and number of local epochs with FedAvg at the most local epochs."""
    by_group = {setting.group: setting for setting in settings if setting.has(CENTRAL_GAP)}
    changes = []
    for _, matched in matched_sets(list(by_group), ["strategy", "local_epochs"]):
        first = min(
            matched,
            key=lambda group: (group.settings["strategy"] != "FedAvg", -group.settings["local_epochs"]),
        )
        baseline = by_group[first]
        for setting in (by_group[group] for group in matched if group is not first):
            paired = setting.medians(CENTRAL_GAP) - baseline.medians(CENTRAL_GAP)
            change = _change(setting.estimate(paired), False)
            changes.append(Narrowing(change.verdict, change.estimate, setting, baseline))
    return changes


def gap_closed(setting: Explained, table: pd.DataFrame, background: str, combined: bool = False) -> Finding:
    """The share of the local gap that a shared background closes: for rows, or for `combined` importances.

    It is the paired fall in distance over the mean gap, since a mean of shares would follow the least gap.
    """
    own_rows, rows = where(table, background="own"), where(table, background=background)
    before, after, share = (
        ("client_importance_distance", "importance_distance", "importance_closed")
        if combined
        else ("median", "median", "closed")
    )
    if rows[share].isna().all() or len(rows) != len(own_rows):
        return Finding(Answer.UNDEFINED, Estimate(math.nan))
    gap = own_rows[before].to_numpy()
    return _change(setting.estimate((gap - rows[after]) / np.nanmean(gap)).within(-math.inf, 1), True)


def settling(setting: Explained, to_final: pd.DataFrame | None) -> Finding:
    """The round from which the `mean` distance to the final explanations stays under the seed floor."""
    floor = setting.distance(setting.seed_floor).mean
    if to_final is None or np.isnan(floor):
        return Finding(Answer.UNMEASURED, Estimate(math.nan))
    settled = to_final.index[to_final["mean"][::-1].cummax()[::-1] <= floor]
    return Finding(Answer.YES if len(settled) > 1 else Answer.NO, Estimate(min(settled, default=math.nan)))


@dataclass(frozen=True)
class Shift(Finding):
    """One setting against the reference: within the seed floor, where explanations hold, or beyond it.

    The estimate is distance over floor, paired by seed and fold. Distances scatter in proportion to their
    size, so its mean and interval come from its logarithm.
    """

    setting: Explained
    value: float
    distance: Estimate
    floor: Estimate


@dataclass(frozen=True)
class DistanceSeries:
    """Settings that differ by one number, from the value nearest the reference down."""

    label: str
    reference: Explained
    steps: list[Shift]

    @property
    def held(self) -> list[Shift]:
        """The steps that hold, down to the first that does not: a lucky one below that does not count."""
        broken = (at for at, step in enumerate(self.steps) if step.verdict != Answer.WITHIN)
        return self.steps[: next(broken, len(self.steps))]


def distances_between(setting: Explained, reference: Explained) -> dict[Any, float]:
    """Measure the median distance between two federated models' explanations, by seed and fold."""
    if setting.features != reference.features or setting.group.folds != reference.group.folds:
        return {}
    keys = [*REPEAT, "row_id", "explained_class"]
    ours, theirs = (federated_rows(explained).set_index(keys) for explained in (setting, reference))
    return {
        repeat: median_distance(matrix(rows), matrix(theirs.loc[rows.index]))
        for repeat, rows in ours[ours.index.isin(theirs.index)].groupby(REPEAT)
    }


def _distance_series(
    label: str, reference: Explained, members: Sequence[tuple[float, Explained]]
) -> DistanceSeries:
    """Measure how far each member's explanations lie from the reference's, over the seed floor."""
    floors = reference.medians(reference.seed_floor)
    steps = []
    for value, setting in sorted(members, key=lambda member: -member[0]):
        distances = distances_between(setting, reference)
        ratios = [
            np.maximum(distance, _LEAST_DISTANCE) / max(floors[repeat], LEAST_FLOOR)
            for repeat, distance in distances.items()
            if repeat in floors
        ]
        ratio = Estimate(*np.exp(setting.estimate(np.log(ratios))).tolist())
        verdict = Answer.WITHIN if ratio.high <= 1 else Answer.BEYOND if ratio.low > 1 else Answer.UNDECIDED
        verdict = verdict if ratio.has_interval else Answer.UNMEASURED
        distance = setting.mean_distance(list(distances.values()))
        steps.append(
            Shift(verdict, ratio, setting, value, distance, reference.distance(reference.seed_floor))
        )
    return DistanceSeries(label, reference, steps)


def privacy_series(settings: Sequence[Explained]) -> list[DistanceSeries]:
    """Compare each series over ε with its reference without noise."""
    by_group = {setting.group: setting for setting in settings}
    return [
        _distance_series(
            series.label, by_group[series.reference], [(one.epsilon, by_group[one]) for one in series.groups]
        )
        for series in epsilon_series(list(by_group))
        if series.reference
    ]


def heterogeneity_series(settings: Sequence[Explained]) -> list[DistanceSeries]:
    """Compare each series over α with its most even class mix, the largest α."""
    by_group = {setting.group: setting for setting in settings if ALPHA in setting.group.settings}
    all_series = []
    for label, matched in matched_sets(list(by_group), [ALPHA]):
        members = [(float(group.settings[ALPHA]), by_group[group]) for group in matched]
        *others, (largest, reference) = sorted(members, key=lambda member: member[0])
        if others and others[-1][0] < largest:
            all_series.append(_distance_series(label, reference, others))
    return all_series


@dataclass(frozen=True)
class ModelAgreement:
    """How far two models' SHAP values agree.

    Over seeds and folds: the rows' median cosine distance, and their mean top features in common.

    `same_sign` is the share of those that push the same way. `rank_correlation` is Spearman's, of the
    features' mean |SHAP|. `floors` are each model's distance from itself under another seed.
    """

    rows: int
    distance: Estimate
    shared: Estimate
    same_sign: Estimate
    rank_correlation: Estimate
    floors: tuple[Estimate, Estimate]


@dataclass(frozen=True)
class Pair:
    """Two named groups to compare: the first against the other."""

    name: str
    group: Group
    other_name: str
    other: Group

    @property
    def label(self) -> str:
        return f"{self.name} vs {self.other_name}"


def pairs(named: Named) -> list[Pair]:
    """Pair all of a few models, or else each with the first."""
    every = [Pair(*later, *earlier) for earlier, later in combinations(named, 2)]
    return every if len(named) <= _MOST_FOR_ALL_PAIRS else every[: len(named) - 1]


def agreement(pair: Pair) -> ModelAgreement | None:
    """Measure how far two federated models' SHAP values agree; None if they explain no row in common."""
    if not all(group.summary["explanations"] for group in (pair.group, pair.other)):
        return None
    first, second = Explained(pair.group), Explained(pair.other)
    ours, theirs = (federated_rows(setting).set_index([*REPEAT, "row_id"]) for setting in (first, second))
    by_repeat, rows = [], 0
    for _, fold_rows in ours[ours.index.isin(theirs.index)].groupby(REPEAT):
        a, b = matrix(fold_rows), matrix(theirs.loc[fold_rows.index])
        measures = row_measures(a, b).dropna(subset="cosine")
        sizes = pd.DataFrame({"a": abs(a).mean(axis=0), "b": abs(b).mean(axis=0)})
        means = measures[[f"overlap@{TOP}", f"sign_fraction@{TOP}"]].mean()
        by_repeat.append([measures["cosine"].median(), *means, sizes.corr("spearman").loc["a", "b"]])
        rows += len(measures)
    if not rows:
        return None
    distance, shared, same_sign, correlation = map(first.estimate, zip(*by_repeat, strict=True))
    return ModelAgreement(
        rows,
        distance.within(0, 2),
        shared.within(0, TOP),
        same_sign.within(0, 1),
        correlation.within(-1, 1),
        (first.distance(FEDERATED_FLOOR), second.distance(FEDERATED_FLOOR)),
    )
