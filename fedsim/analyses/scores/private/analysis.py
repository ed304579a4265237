"""The analysis that asks the clients for private scores and importances, and stores them."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from fedsim.analyses.analysis import Analysis, Results, TrainedFold, listed_analysis
from fedsim.analyses.scores.bootstrap import guessing_metrics
from fedsim.analyses.scores.private import queries
from fedsim.analyses.scores.private.bins import locate, tally_for, with_bins
from fedsim.analyses.scores.private.estimates import NoisedSums
from fedsim.analyses.scores.private.released import FoldSums, PrivateScores
from fedsim.analyses.scores.score import Scores
from fedsim.clients.centring import counted_rows
from fedsim.clients.protocol import Clients
from fedsim.clients.query import Scope
from fedsim.runtime.progress import notice
from fedsim.stats.intervals import Z95
from fedsim.training.design import Design
from fedsim.training.encode import EncodedFold
from fedsim.training.workspace import Workspace
from fedsim.types import FEDERATED, ArrayDict


def release_scores(
    clients: Clients, encoded: EncodedFold, weights: ArrayDict, tested: np.ndarray
) -> FoldSums:
    """Place the bins, and collect the noised sums of clients with these numbers of test records."""
    experiment, records, asked = encoded.design.experiment, int(tested.sum()), np.flatnonzero(tested).tolist()
    joint = queries.JointScoreSums.allowance(Scope(experiment, encoded.design.dataset, encoded.fold.index))
    plan = clients.terms.plan
    name = (queries.JointScoreSums if joint else queries.SiteScoreSums).name
    rows_per_noise = records / plan.side_release(name, 1.5, 2.6, 1).noise_sd(len(asked))

    tally = tally_for(encoded.task, rows_per_noise, trained=bool(encoded.fold.sizes.any()))
    law = locate(tally, lambda bins: clients.sum(queries.PredictionCounts(weights, bins), encoded), records)
    tally = with_bins(tally, law, rows_per_noise, experiment.threshold)
    by_client = {
        client: NoisedSums.of(tally, *released, int(tested[client]))
        for client, released in zip(
            asked, clients.each(queries.SiteScoreSums(weights, tally), encoded), strict=True
        )
    }
    total = clients.sum(queries.JointScoreSums(weights, tally), encoded) if joint else None
    by_subgroup = {}
    for column, subgroups in encoded.design.dataset.subgroups.items():
        totals, noise_sd = clients.sum(queries.SubgroupScoreSums(weights, tally, column), encoded)
        for name, sums in zip(subgroups.categories, totals, strict=True):
            by_subgroup[column, str(name)] = NoisedSums.of(tally, sums, noise_sd)
    of_all = total and NoisedSums.of(tally, *total, records)
    return FoldSums(encoded.fold.index, tally, law, by_client, of_all, by_subgroup)


@listed_analysis
class ScoresWithinEpsilon(Analysis):
    """Stores the test rows' noised sums, and the scores and importances that follow from them.

    Each fold spends ε again. So a simulation shows what one fold gives, unless the folds test other sites.
    """

    def __init__(self, design: Design, workspace: Workspace, results: Results) -> None:
        super().__init__(design, workspace, results)
        self._folds: list[FoldSums] = []
        self._importances: list[tuple[np.ndarray, float, float]] = []

    @classmethod
    def applies(cls, design: Design) -> bool:
        return queries.scores_privately(Scope(design.experiment, design.dataset))

    def add_fold(self, trained: TrainedFold) -> None:
        design, fold = self.design, trained.fold
        if fold.index and not (design.dataset.at_sites or design.experiment.split == "site"):
            return
        encoded, weights = trained.encodings[FEDERATED], trained.trainings[FEDERATED][0].weights
        weights, tested = dict(sorted(weights.items())), self.workspace.consortium.test_records(fold)
        self._folds.append(release_scores(trained.clients, encoded, weights, tested))
        if queries.ImportanceSums.allowance(Scope(design.experiment, design.dataset, fold.index)):
            total, noise_sd = trained.clients.sum(queries.ImportanceSums(weights), encoded)
            self._importances.append((total, noise_sd, counted_rows(total, noise_sd, int(tested.sum()))))

    def finish(self) -> None:
        design, tables = self.design, self.results.tables
        scores = PrivateScores(self._folds, design.dataset.task.name, design.experiment.threshold)
        self.results.facts["private_scores"] = [fold.about() for fold in self._folds]
        tables["noised_sums.csv"] = [fold.table() for fold in self._folds]
        tables["private_scores.csv"] = [_scores_table(scores)]
        if design.experiment.explain and not self._importances:
            notice(
                "Note: With rounds=0 there are no importances within ε, since no centre of the rows is known."
            )
        if self._importances:
            tables["private_importance.csv"] = [_importance_table(design.dataset.features, self._importances)]


def _scores_table(scores: PrivateScores) -> pd.DataFrame:
    """Tabulate the scores of all clients together, and of each that has any."""
    by_client: dict[int | None, Scores] = {None: scores.overall}
    for client in scores.clients:
        by_client[client] = scores.part("", client).scores.get(FEDERATED, Scores())
    lines = [
        (client, metric.name, *score.estimate(), score.units)
        for client, own in by_client.items()
        for metric, score in own.items()
        if metric not in guessing_metrics()
    ]
    columns = ["client", "metric", "estimate", "low", "high", "records"]
    return pd.DataFrame(lines, columns=columns).astype({"client": "Int64"})


def _importance_table(features: Sequence[str], folds: list[tuple[np.ndarray, float, float]]) -> pd.DataFrame:
    """Tabulate each feature's mean share of a row's |SHAP| values, from each fold's sum, noise and rows.

    A share p varies between rows by at most p (1 - p), which the interval takes.
    """
    totals, noises, counts = map(np.array, zip(*folds, strict=True))
    shares, noise_sd = totals.sum(axis=0) / counts.sum(), float(np.linalg.norm(noises) / counts.sum())
    bounded = np.clip(shares, 0, 1)
    half_widths = Z95 * np.sqrt(noise_sd**2 + bounded * (1 - bounded) / counts.sum())
    ends = {"low": np.clip(shares - half_widths, 0, 1), "high": np.clip(shares + half_widths, 0, 1)}
    return pd.DataFrame({"feature": features, "importance": bounded, **ends, "noise_sd": noise_sd})
