"""What the hub learns of a study's models from the sites, which score and explain them on their own rows."""

from functools import cached_property
from typing import Any

import numpy as np

from fedsim.analyses.analysis import Analysis, Results, TrainedFold, listed_analysis
from fedsim.analyses.privacy_spent import ledger_entries
from fedsim.explain.backgrounds import from_moments
from fedsim.runtime.batching import map_batched
from fedsim.runtime.seeds import generator
from fedsim.sites import tables
from fedsim.sites.design import DeclaredTable
from fedsim.sites.disclosure import privacy_at_sites, what_leaves
from fedsim.sites.hub.sites import trains_in_step
from fedsim.sites.queries import Explanations, InputMoments, Join, KeepModel, Scores
from fedsim.training.design import Design
from fedsim.training.workspace import Workspace
from fedsim.types import FEDERATED
from fedsim.wording import listed


def _hand_over(trained: TrainedFold) -> None:
    """Give the sites a fold's federated model."""
    trained.clients.ask(KeepModel(dict(sorted(trained.trainings[FEDERATED][0].weights.items()))))


@listed_analysis
class SiteScores(Analysis):
    """Gives the sites each fold's model, and stores what they tell of it, and what ε they spent."""

    needs_test_rows = False

    def __init__(self, design: Design, workspace: Workspace, results: Results) -> None:
        super().__init__(design, workspace, results)
        self._folds: list[TrainedFold] = []

    @classmethod
    def applies(cls, design: Design) -> bool:
        return design.dataset.at_sites

    def add_fold(self, trained: TrainedFold) -> None:
        self._folds.append(trained)
        if not self._in_step:
            _hand_over(trained)  # At once, since it frees the site of the fold's rows.
        elif len(self._folds) == len(self.design.folds):
            map_batched(_hand_over, self._folds)

    @cached_property
    def _in_step(self) -> bool:
        return trains_in_step(self._folds[0].encodings[FEDERATED])

    def add_final(self, trained: TrainedFold) -> None:
        if trained.fold.index == len(self._folds):
            _hand_over(trained)

    def finish(self) -> None:
        """Collect the sites' scores and explanations, and store them with the privacy record."""
        design, results, clients = self.design, self.results, self._folds[0].clients
        assert isinstance(design.dataset, DeclaredTable)
        joined, scored = (dict(enumerate(clients.ask(query))) for query in (Join(), Scores()))
        sites = tables.site_facts(design.dataset.site_names, joined, scored)
        by_file = tables.score_tables(design, sites, scored)
        if "private_scores.csv" in results.tables:
            by_file = tables.with_private_scores(by_file, *results.tables["private_scores.csv"])
        if design.experiment.explain and not all(site["withheld"] for site in sites):
            by_file |= tables.explanation_tables(self._explanations(design.experiment.explain.background))
        results.tables |= {file: [table] for file, table in by_file.items() if len(table)}
        if "site_importance.csv" in results.tables:
            results.facts["explanations"] = self._folds[0].encodings[FEDERATED].task.explained_words()
        if names := [sites[site]["name"] for site, sizes in joined.items() if sizes["other_classes"]]:
            results.warnings.append(
                f"Some rows at {listed(names)} are left out, since their class is too rare to be named at "
                "any site."
            )
        results.warnings += tables.withheld_warnings(sites)
        results.facts |= {
            "sites": sites,
            "released": what_leaves(design),
            "study": design.dataset.study_file.code,
            "rehearsal": bool(design.dataset.files),
        }
        turns = [(trained.fold, trained.trainings[FEDERATED][0].turns) for trained in self._folds]
        ledger = [entry for fold, fold_turns in turns for entry in ledger_entries(design, fold, fold_turns)]
        results.privacy = privacy_at_sites(design, ledger)

    def _explanations(self, background_rows: int) -> dict[int, Any]:
        """Ask each site for its SHAP summary, against backgrounds drawn from all sites' moments."""
        backgrounds = []
        by_fold = map_batched(lambda trained: trained.clients.ask(InputMoments()), self._folds)
        for trained, by_site in zip(self._folds, by_fold, strict=True):
            if not (moments := list(filter(None, by_site))):
                self.results.warnings.append(
                    "There are no explanations: no site has enough test rows in each fold."
                )
                return {}
            draws = generator(self.design.experiment.seed, "shared background", trained.fold.index)
            backgrounds.append(from_moments(moments, background_rows, draws).astype(np.float32))
        return dict(enumerate(self._folds[0].clients.ask(Explanations(backgrounds))))
