"""Explanations across a sweep: how far each setting's lie from a reference's, and whether they hold."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from fedsim.analysis.intervals import Estimate
from fedsim.analysis.measures import median_distance
from fedsim.report.explanations.stored import REPEAT, Explained, matrix, where
from fedsim.report.groups import BUDGET, families, reference_for

ALPHA = "partition.alpha_class"
HOLD, MOVE, OPEN, UNTOLD = "hold", "move", "too close to tell", "cannot be told"


@dataclass(frozen=True)
class Rung:
    """One setting against the reference. `excess` is distance less floor, paired by seed and fold."""

    setting: Explained
    value: float
    distance: Estimate
    floor: Estimate
    excess: Estimate

    @property
    def outcome(self) -> str:
        if not self.excess.has_interval:
            return UNTOLD
        return HOLD if self.excess.high <= 0 else MOVE if self.excess.low > 0 else OPEN


@dataclass(frozen=True)
class Ladder:
    """Settings that differ by one number, from the value nearest the reference down."""

    label: str
    reference: Explained
    rungs: list[Rung]

    @property
    def held(self) -> list[Rung]:
        """The rungs that hold, down to the first that does not: a lucky one below that does not count."""
        broken = (at for at, rung in enumerate(self.rungs) if rung.outcome != HOLD)
        return self.rungs[: next(broken, len(self.rungs))]


def federated_rows(setting: Explained) -> pd.DataFrame:
    """Read afresh and not kept: a sweep's explanations together can outgrow the memory."""
    return where(setting.table("shap"), scenario="MF_DT")


def _ladder(label: str, reference: Explained, steps: Sequence[tuple[float, Explained]]) -> Ladder:
    keys = [*REPEAT, "row_id", "explained_class"]
    theirs = federated_rows(reference).set_index(keys)
    floors = reference.medians(reference.seed_floor)
    rungs = []
    for value, setting in sorted(steps, key=lambda step: -step[0]):
        distances = {}
        if setting.features == reference.features and setting.group.folds == reference.group.folds:
            ours = federated_rows(setting).set_index(keys)
            for repeat, rows in ours[ours.index.isin(theirs.index)].groupby(REPEAT):
                distances[repeat] = median_distance(matrix(rows), matrix(theirs.loc[rows.index]))
        excess = [distance - floors[repeat] for repeat, distance in distances.items() if repeat in floors]
        rungs.append(
            Rung(
                setting,
                value,
                setting.estimate(list(distances.values())).within(0, 2),
                reference.distance(reference.seed_floor),
                setting.estimate(excess),
            )
        )
    return Ladder(label, reference, rungs)


def privacy_ladders(settings: Sequence[Explained]) -> list[Ladder]:
    by_group = {each.group: each for each in settings}
    ladders = []
    for label, family in families([group for group in by_group if group.noisy], BUDGET[1:]):
        if reference := reference_for(family[0], list(by_group)):
            steps = [(group.epsilon, by_group[group]) for group in family]
            ladders.append(_ladder(label, by_group[reference], steps))
    return ladders


def heterogeneity_ladders(settings: Sequence[Explained]) -> list[Ladder]:
    """The reference is the most even class mix that was run: the largest alpha."""
    by_group = {each.group: each for each in settings if ALPHA in each.group.settings}
    ladders = []
    for label, family in families(list(by_group), [ALPHA]):
        steps = [(float(group.settings[ALPHA]), by_group[group]) for group in family]
        *others, (largest, reference) = sorted(steps, key=lambda step: step[0])
        if others and others[-1][0] < largest:
            ladders.append(_ladder(label, reference, others))
    return ladders
