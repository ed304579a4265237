"""A simulation's privacy.json: what each client spent, and what ε does not cover."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from fedsim.analyses.analysis import Analysis, Results, TrainedFold, listed_analysis
from fedsim.analyses.scores.private.queries import scores_privately
from fedsim.clients.query import Scope
from fedsim.privacy.stages import with_earlier_stages
from fedsim.privacy.statement import privacy_record
from fedsim.settings.families import family_class
from fedsim.training.design import Design, Fold
from fedsim.training.federate import round_steps
from fedsim.training.workspace import Workspace
from fedsim.types import FEDERATED


@listed_analysis
class PrivacySpent(Analysis):
    """Keeps the ledger of all folds, and states the guarantee that follows from it."""

    needs_pooled_rows, needs_test_rows = True, False

    def __init__(self, design: Design, workspace: Workspace, results: Results) -> None:
        super().__init__(design, workspace, results)
        self._ledger: list[dict[str, int]] = []

    def add_fold(self, trained: TrainedFold) -> None:
        self._ledger += ledger_entries(self.design, trained.fold, trained.trainings[FEDERATED][0].turns)
        encoded = trained.encodings[FEDERATED]
        if self.design.plan.by_record and "clipping" not in self.results.facts:
            sgd = round_steps(encoded, self.design.plan, encoded.model)[0].sgd
            clipping = getattr(encoded.model, "clipping", None)
            self.results.facts["clipping"] = clipping and clipping(self.design.experiment.optimizer, sgd)

    def finish(self) -> None:
        design, groups = self.design, self.design.dataset.groups
        largest_group = 1 if groups is None else int(np.unique(groups, return_counts=True)[1].max())
        record = privacy_record(design.plan, self._ledger, largest_group, list(_uncovered(design)))
        self.results.privacy = with_earlier_stages(record, design.start_history.charged)


def ledger_entries(design: Design, fold: Fold, turns: dict[int, int]) -> list[dict[str, int]]:
    """List each client's records, budget and charged turns in one fold.

    Secret draws are paid for in every round, whether or not the client was drawn.
    """
    budgets = fold.cohorts.budgets(design.experiment.rounds)
    charged = budgets if fold.cohorts.sampling == "poisson" else turns
    counts: dict[str, Any] = {"rows": fold.sizes, "budget": budgets, "turns": charged}
    return [
        {
            "fold": fold.index,
            "client": client,
            **{key: int(by_client[client]) for key, by_client in counts.items()},
        }
        for client in turns
    ]


def _uncovered(design: Design) -> Iterator[str]:
    """Yield a sentence for each part of this study that ε does not cover."""
    experiment, dataset = design.experiment, design.dataset
    if design.private_preprocessing:
        yield from design.dataset.preparation.private_not_covered
    else:
        yield (
            "With privacy.preprocessing=exact, scaling, imputing, categories and any centring or whitening "
            "were fitted on the private rows without noise. They are outside ε, and the model depends on "
            "them: the stated ε holds only if they are taken as public."
        )
    if design.dataset.task.name == "survival":
        yield (
            "The horizon at which risks are read off the model and scored is taken as public. Unless "
            "dataset.horizon gives it, it is a rounded quantile of all rows' times. Training does not use it."
        )
    if family_class(experiment.model).has_coefficients and experiment.rounds:
        yield "In coefficients.csv, the column `support`, and the lines of any model but the federated one."
    if experiment.table_one:
        yield (
            "The exact figures beside the private Table 1 and curves. Its categories, unless dataset.bounds "
            "lists them, are read from the rows without noise, as real sites would declare them."
        )
    if experiment.split == "site" and len(design.folds) > 1 and scores_privately(Scope(experiment, dataset)):
        yield (
            f"The private scores and importances come from the models of all {len(design.folds)} folds, so "
            "they spend up to that many times this ε and δ."
        )
    if design.plan.training_sums and dataset.sites is not None and experiment.partition.target != "natural":
        yield "Each site's number of training rows is taken as public, though the clients are others."
    if design.dataset.subgroups:
        yield "The subgroups' names and bands are read from the rows without noise."
    if experiment.start:
        yield (
            "The start weights are taken as public, but for any earlier stage that ε counts. If they were "
            "trained on these rows in another way, ε does not hold."
        )
    if experiment.personal.target != "none":
        yield "The personal models. Each learns from its client's rows without noise, and must stay there."
    if experiment.validation:
        yield "The validation scores have no noise. Settings that are chosen by them lie outside ε."
    if not experiment.attack.is_built_in("attack"):
        yield f"An attacker's rows are covered only if {experiment.attack.name} changes each label by itself."
    if experiment.hooks:
        yield f"What the hooks return ({', '.join(experiment.hooks)}) leaves the clients without noise."
    if experiment.explain and experiment.explain.mend:
        yield "The shared backgrounds (federated moments and k-means) leave the clients without noise."
    if experiment.explain and experiment.explain.floors:
        yield "The further models behind the seed floor each spend the budget again."
        yield (
            "The controls for the explanations train on the same rows without noise. They are not private, "
            "nor are the distances and findings that come from them."
        )
    if experiment.privacy.audit:
        yield "The audit trains further models on the same rows, one of them without noise."
