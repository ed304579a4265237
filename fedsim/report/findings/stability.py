"""Explanations across a sweep: how far each setting's lie from a reference's, and whether they hold."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedsim.report.findings.finding import Answer, Finding
from fedsim.report.runs.explanations import REPEAT, Explained, federated_rows, matrix
from fedsim.report.runs.matching import matched_sets
from fedsim.report.runs.series import epsilon_series
from fedsim.stats.agreement import median_distance
from fedsim.stats.intervals import Estimate

ALPHA = "partition.alpha_class"
# A linear model's seed floor is nearly 0, and any distance would exceed it.
LEAST_FLOOR = 0.01
_LEAST_DISTANCE = 1e-4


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


def _series(label: str, reference: Explained, members: Sequence[tuple[float, Explained]]) -> DistanceSeries:
    """Measure how far each member's explanations lie from the reference's, over the seed floor."""
    keys = [*REPEAT, "row_id", "explained_class"]
    theirs = federated_rows(reference).set_index(keys)
    floors = reference.medians(reference.seed_floor)
    steps = []
    for value, setting in sorted(members, key=lambda member: -member[0]):
        distances = {}
        if setting.features == reference.features and setting.group.folds == reference.group.folds:
            ours = federated_rows(setting).set_index(keys)
            for repeat, rows in ours[ours.index.isin(theirs.index)].groupby(REPEAT):
                distances[repeat] = median_distance(matrix(rows), matrix(theirs.loc[rows.index]))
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
        _series(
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
            all_series.append(_series(label, reference, others))
    return all_series
