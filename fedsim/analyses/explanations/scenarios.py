"""The three scenarios of one fold, their drift over the rounds, and the shared backgrounds."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import pandas as pd

from fedsim.analyses.analysis import Analysis, Results, TrainedFold, listed_analysis
from fedsim.analyses.explanations.explainer import POOLED, FoldExplainer, FoldExplanations, importance
from fedsim.analyses.explanations.faithfulness import add_faithfulness
from fedsim.analyses.explanations.floors import add_floors
from fedsim.analyses.explanations.tables import explanation_tables
from fedsim.analyses.explanations.tokens import token_importance, vocabulary_of
from fedsim.clients.explanations import BackgroundSummary, ImportanceShares
from fedsim.clients.protocol import Clients
from fedsim.explain.backgrounds import FEWEST_ROWS, SHARED
from fedsim.explain.private_importance import rows_used
from fedsim.stats import comparisons
from fedsim.stats.agreement import cosine_distance, ranks, row_measures, summarise
from fedsim.stats.comparisons import (
    CENTRAL_GAP,
    CENTRAL_POOLED,
    FEDERATED_LOCAL,
    FEDERATED_POOLED,
    LOCAL_GAP,
    PERSONAL_GAP,
    PERSONAL_LOCAL,
)
from fedsim.training.controls import Controls, train_controls
from fedsim.training.design import Design
from fedsim.training.encode import Encodings
from fedsim.training.train import Trainings
from fedsim.training.workspace import Workspace
from fedsim.types import FEDERATED, PERSONAL, ArrayDict

_MOST_RELEASED_ROWS = {"table": 50_000, "array": 5000, "image": 1000}


@listed_analysis
class RowExplanations(Analysis):
    """Explains test rows under each scenario, trains the controls, and stores how far they all agree."""

    needs_pooled_rows = True

    def __init__(self, design: Design, workspace: Workspace, results: Results) -> None:
        super().__init__(design, workspace, results)
        self._folds: list[FoldExplanations] = []
        self._vocabulary: Sequence[str] = ()

    @classmethod
    def applies(cls, design: Design) -> bool:
        return design.experiment.explain is not None

    def add_fold(self, trained: TrainedFold) -> None:
        controls = train_controls(trained.encodings, self.workspace)
        explained = explain_fold(
            trained.encodings, trained.trainings, trained.clients, controls, self.workspace
        )
        self._folds.append(explained)
        self._vocabulary = self._vocabulary or vocabulary_of(trained.encodings[FEDERATED])

    def finish(self) -> None:
        """Join all folds' explanations into the stored tables."""
        settings, results = self.design.experiment.explain, self.results
        assert settings is not None
        tables, results.facts["explanations"], warnings = explanation_tables(
            settings, self.design.dataset, self._folds
        )
        if self._vocabulary:
            given = (self.design.dataset, self._folds, self._vocabulary, settings.show_rows)
            tables["token_importance.csv"] = token_importance(*given)
        results.tables |= {file: [table] for file, table in tables.items()}
        results.warnings += warnings


def explain_fold(
    encodings: Encodings, trainings: Trainings, clients: Clients, controls: Controls, workspace: Workspace
) -> FoldExplanations:
    """Explain a fold's test rows under each scenario, and add the floors and extras that are asked for."""
    settings = encodings[FEDERATED].design.experiment.explain
    assert settings is not None
    explainer = FoldExplainer({**encodings, **controls.encodings}, clients, workspace, settings)
    explanations, places = FoldExplanations(explainer), explainer.explained
    scenarios, federated = explanations.scenarios, trainings[FEDERATED][0]
    for model, name in POOLED.items():
        if model in trainings:
            scenarios[name] = explainer.pooled(name, model, trainings[model][0].weights, places)
    scenarios[FEDERATED_LOCAL] = explainer.local(FEDERATED_LOCAL, federated.weights, places)
    if personal := [
        by_seed[0].weights for model, by_seed in trainings.items() if model.kind == PERSONAL.kind
    ]:
        scenarios[PERSONAL_LOCAL] = explainer.personal(PERSONAL_LOCAL, personal, places)

    for name, explained in scenarios.items():
        # The mean over all clients' rows is their importances combined by size.
        explanations.add_importance(name, importance(explained.values))
    for comparison in (CENTRAL_GAP, LOCAL_GAP, PERSONAL_GAP):
        first, second = comparison.split(":")
        if first in scenarios and second in scenarios:
            explanations.add_agreement(
                comparison, places, [(scenarios[first].values, scenarios[second].values)]
            )
    if settings.floors:
        add_floors(explainer, explanations, trainings, controls)
    if settings.faithfulness and len(explanations.features) > 1:
        add_faithfulness(explainer, explanations, trainings, controls)
    if settings.every:
        kept = {
            observation.round: observation.arrays
            for observation in federated.rounds.observations
            if observation.hook is None
        }
        add_drift(explainer, explanations, kept)
    if settings.mend:
        add_shared_backgrounds(explainer, explanations, federated.weights)
    if settings.private_importance:
        _add_private_importance(explainer, explanations, federated.weights)
    return explanations


def _add_private_importance(
    explainer: FoldExplainer, explanations: FoldExplanations, weights: ArrayDict
) -> None:
    """Release each feature's global importance as a noised sum over the clients."""
    design, fold, encoded = explainer.design, explainer.fold, explainer.federated
    share = min(1.0, _MOST_RELEASED_ROWS[design.dataset.kind] / fold.sizes.sum())

    def release() -> list:
        shares = ImportanceShares(encoded.model, weights, encoded.encoder.to_columns, share)
        return list(explainer.federation.sum(shares, encoded))

    total, noise_sd = explainer.workspace.jobs.once(explainer.key("private-importance"), release)
    count = sum(rows_used(size, share) for size in fold.sizes)
    explanations.add_importance("private", np.maximum(total / count, 0), noise_sd=noise_sd / count)


def add_drift(
    explainer: FoldExplainer, explanations: FoldExplanations, snapshots: dict[int, ArrayDict]
) -> None:
    """Measure how the explanations change over the rounds.

    It works on copies of the weights, after training, so watching cannot change a weight.
    """
    places = explainer.sampled
    final = {name: scenario.at(places) for name, scenario in explanations.scenarios.items()}
    if not snapshots:
        explanations.warnings.append(
            f"Training in fold {explanations.index} ended before round {explainer.settings.every}, so it "
            "shows no drift. Lower explain.every."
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
            explanations.add("drift.csv", summarise(row_measures(*pair)), round=number, comparison=comparison)
        importances = importance(pooled)
        ranked = {
            "feature": explainer.dataset.features,
            "importance": importances,
            "rank": ranks(importances) + 1,
        }
        explanations.add("drift_ranks.csv", pd.DataFrame(ranked), round=number)


_SMALLEST_GAP = 1e-3
_LOCAL_DISCLOSES = "Each client's mean |SHAP| of each feature and its count of rows, without noise."


def add_shared_backgrounds(
    explainer: FoldExplainer, explanations: FoldExplanations, weights: ArrayDict
) -> None:
    """Measure how far each shared background closes the gap between local and pooled explanations."""
    pooled = explanations.scenarios[FEDERATED_POOLED].values
    local_gaps = _gaps(explanations.scenarios[FEDERATED_LOCAL].values, pooled, explanations.clients)

    def add(name: str, gaps: dict[str, float], discloses: str) -> None:
        """Add one background's row to mending.csv."""
        row = gaps | {
            "closed": _closed(gaps["median"], local_gaps["median"]),
            "importance_closed": _closed(
                gaps["importance_distance"], local_gaps["client_importance_distance"]
            ),
        }
        explanations.add("mending.csv", pd.DataFrame([row]).assign(discloses=discloses), background=name)

    add("own", local_gaps, _LOCAL_DISCLOSES)
    for name, shared in SHARED.items():
        build = partial(_shared_background, explainer, name)
        arrays = explainer.workspace.jobs.once(explainer.key(f"{name}-background"), build)
        if not arrays:
            explanations.warnings.append(
                f"No client has {FEWEST_ROWS} test rows in fold {explanations.index}, so there is no shared "
                "background: a summary of fewer rows would give them away. Use fewer clients or folds."
            )
            return
        label = f"{FEDERATED_LOCAL}-{name}"
        values = explainer.local(label, weights, explainer.explained, arrays["background"]).values
        add(name, _gaps(values, pooled, explanations.clients), shared.discloses)
        explanations.add_importance(name, importance(values))


def _shared_background(explainer: FoldExplainer, name: str) -> ArrayDict:
    """Build a shared background from the clients' summaries. Empty if no client has enough rows."""
    replies = explainer.federation.ask(BackgroundSummary(name), explainer.federated, purpose=name)
    if not (replies := [reply for reply in replies if reply["count"].any()]):
        return {}
    draws = explainer.generator(f"{name} background")
    flat = SHARED[name].combine(replies, explainer.settings.background, draws)
    return {"background": flat.reshape(-1, *explainer.federated.encoder.input_shape).astype(np.float32)}


def _gaps(local: np.ndarray, pooled: np.ndarray, clients: np.ndarray) -> dict[str, float]:
    """Measure distances to the pooled explanation: of rows, the combined importance, and a client's."""
    rows, target = pd.Series(cosine_distance(local, pooled)), importance(pooled)
    present, owner = np.unique(clients, return_inverse=True)
    by_client = cosine_distance(
        np.stack([importance(local[clients == client]) for client in present]), target
    )
    return {
        "mean": rows.mean(),
        "median": rows.dropna().median(),
        "importance_distance": float(cosine_distance(importance(local), target)),
        "client_importance_distance": pd.Series(by_client[owner]).mean(),
    }


def _closed(left: float, gap: float) -> float:
    """Compute the share of a gap that was closed. NaN if there was hardly a gap."""
    return 1 - left / gap if gap >= _SMALLEST_GAP else np.nan
