"""Explanations of the global model as it was in earlier rounds."""

import pandas as pd

from fedsim.analyses.explanations.explainer import FoldExplainer
from fedsim.analyses.explanations.fold_explanations import FoldExplanations, importance
from fedsim.stats import comparisons
from fedsim.stats.agreement import ranks, row_measures, summarise
from fedsim.stats.comparisons import CENTRAL_POOLED, FEDERATED_LOCAL, FEDERATED_POOLED
from fedsim.types import FEDERATED, ArrayDict


def add_drift(explainer: FoldExplainer, found: FoldExplanations, snapshots: dict[int, ArrayDict]) -> None:
    """Works on copies of the weights, after training, so watching cannot change a weight."""
    places = explainer.sampled
    final = {name: each.at(places) for name, each in found.scenarios.items()}
    if not snapshots:
        found.warnings.append(
            f"Training in fold {found.index} ended before round {explainer.settings.every}, so it shows no "
            "drift. Lower explain.every."
        )
    for number, weights in snapshots.items():
        pooled = explainer.pooled(f"{FEDERATED_POOLED}-round{number}", FEDERATED, weights, places).values
        local = explainer.local(f"{FEDERATED_LOCAL}-round{number}", weights, places).values
        pairs = {
            comparisons.FINAL_GAP: (pooled, final[FEDERATED_POOLED]),
            comparisons.LOCAL_GAP: (local, pooled),
        }
        if CENTRAL_POOLED in final:
            pairs[comparisons.CENTRAL_GAP] = (pooled, final[CENTRAL_POOLED])
        for comparison, pair in pairs.items():
            found.add("drift.csv", summarise(row_measures(*pair)), round=number, comparison=comparison)
        sizes = importance(pooled)
        ranked = {"feature": explainer.dataset.features, "importance": sizes, "rank": ranks(sizes) + 1}
        found.add("drift_ranks.csv", pd.DataFrame(ranked), round=number)
