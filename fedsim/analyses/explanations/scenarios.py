"""The three scenarios of one fold, and then whatever else the settings ask for."""

import numpy as np

from fedsim.analyses.analysis import Analysis, Results, TrainedFold, listed_analysis
from fedsim.analyses.explanations.drift import add_drift
from fedsim.analyses.explanations.explainer import POOLED, FoldExplainer
from fedsim.analyses.explanations.floors import add_floors
from fedsim.analyses.explanations.fold_explanations import FoldExplanations, importance
from fedsim.analyses.explanations.shared_backgrounds import add_shared_backgrounds
from fedsim.analyses.explanations.tables import explanation_tables
from fedsim.clients.explanations import ImportanceShares
from fedsim.clients.protocol import Clients
from fedsim.explain.private_importance import rows_used
from fedsim.stats.comparisons import CENTRAL_GAP, FEDERATED_LOCAL, LOCAL_GAP, PERSONAL_GAP, PERSONAL_LOCAL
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

    @classmethod
    def applies(cls, design: Design) -> bool:
        return design.experiment.explain is not None

    def add_fold(self, trained: TrainedFold) -> None:
        controls = train_controls(trained.encodings, self.workspace)
        explained = explain_fold(
            trained.encodings, trained.trainings, trained.clients, controls, self.workspace
        )
        self._folds.append(explained)

    def finish(self) -> None:
        settings, results = self.design.experiment.explain, self.results
        assert settings is not None
        tables, results.facts["explanations"], warnings = explanation_tables(
            settings, self.design.dataset, self._folds
        )
        results.tables |= {file: [table] for file, table in tables.items()}
        results.warnings += warnings


def explain_fold(
    encodings: Encodings, trainings: Trainings, clients: Clients, controls: Controls, workspace: Workspace
) -> FoldExplanations:
    settings = encodings[FEDERATED].design.experiment.explain
    assert settings is not None
    explainer = FoldExplainer({**encodings, **controls.encodings}, clients, workspace, settings)
    found, places = FoldExplanations(explainer), explainer.explained
    scenarios, federated = found.scenarios, trainings[FEDERATED][0]
    for model, name in POOLED.items():
        if model in trainings:
            scenarios[name] = explainer.pooled(name, model, trainings[model][0].weights, places)
    scenarios[FEDERATED_LOCAL] = explainer.local(FEDERATED_LOCAL, federated.weights, places)
    if own := [each[0].weights for model, each in trainings.items() if model.kind == PERSONAL.kind]:
        scenarios[PERSONAL_LOCAL] = explainer.personal(PERSONAL_LOCAL, own, places)

    for name, explained in scenarios.items():
        # The mean over all clients' rows is their importances combined by size.
        found.add_importance(name, importance(explained.values))
    for comparison in (CENTRAL_GAP, LOCAL_GAP, PERSONAL_GAP):
        first, second = comparison.split(":")
        if first in scenarios and second in scenarios:
            found.add_agreement(comparison, places, [(scenarios[first].values, scenarios[second].values)])
    if settings.floors:
        add_floors(explainer, found, trainings, controls)
    if settings.every:
        kept = {each.round: each.arrays for each in federated.rounds.observations if each.hook is None}
        add_drift(explainer, found, kept)
    if settings.mend:
        add_shared_backgrounds(explainer, found, federated.weights)
    if settings.private_importance:
        _add_private_importance(explainer, found, federated.weights)
    return found


def _add_private_importance(explainer: FoldExplainer, found: FoldExplanations, weights: ArrayDict) -> None:
    design, fold, encoded = explainer.design, explainer.fold, explainer.federated
    share = min(1.0, _MOST_RELEASED_ROWS[design.dataset.kind] / fold.sizes.sum())

    def release() -> list:
        shares = ImportanceShares(encoded.model, weights, encoded.encoder.to_columns, share)
        return list(explainer.federation.sum(shares, encoded))

    total, noise_sd = explainer.workspace.jobs.once(explainer.key("private-importance"), release)
    count = sum(rows_used(size, share) for size in fold.sizes)
    found.add_importance("private", np.maximum(total / count, 0), noise_sd=noise_sd / count)
