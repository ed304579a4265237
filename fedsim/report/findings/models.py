"""Models that were trained on the same folds and clients: how far their explanations of a row agree."""

from dataclasses import dataclass
from itertools import combinations

import pandas as pd

from fedsim.report.runs.explanations import REPEAT, Explained, federated_rows, matrix
from fedsim.report.runs.groups import Group
from fedsim.report.runs.series import Named
from fedsim.stats.agreement import TOPS, row_measures
from fedsim.stats.comparisons import FEDERATED_FLOOR
from fedsim.stats.intervals import Estimate

TOP = TOPS[0]
_MOST_FOR_ALL_PAIRS = 3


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
