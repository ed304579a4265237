"""Do explanations differ beyond chance, what brings them nearer, and when do they settle?"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from fedsim.report.findings.comparison import judge_difference
from fedsim.report.findings.finding import Answer, Finding
from fedsim.report.runs.explanations import Explained, where
from fedsim.report.runs.matching import matched_sets
from fedsim.stats.comparisons import CENTRAL_GAP
from fedsim.stats.intervals import Estimate
from fedsim.stats.wording import main_features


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
