"""A study at real sites, from the study file to the stored tables and the report."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from fedsim.analyses.predictions import round_warnings
from fedsim.clients.target import fit_task_privately
from fedsim.data.dataset import Dataset
from fedsim.data.encoding.table_encoder import Scaled, TableEncoder
from fedsim.data.encoding.table_fitting import TablePreparation
from fedsim.explain.backgrounds import from_moments
from fedsim.federation.flower.engines import open_engine
from fedsim.federation.flower.simulation import Simulation
from fedsim.federation.loop import run_rounds
from fedsim.models.glm.family import Glm
from fedsim.runtime.process import borrowed_process
from fedsim.runtime.progress import notice
from fedsim.runtime.seeds import generator
from fedsim.settings.resolve import Resolved
from fedsim.sites import queries, tables
from fedsim.sites.agreement import Agreement
from fedsim.sites.design import (
    declared_fold,
    declared_table,
    design_of,
    identity_of,
    preparation_of,
    resolve_agreement,
)
from fedsim.sites.disclosure import privacy_at_sites, what_leaves
from fedsim.sites.hub import coefficients
from fedsim.sites.hub.sites import SiteClients, Sites
from fedsim.sites.link.relay import strong_masks
from fedsim.store.files import write_json, write_table
from fedsim.store.jobs import Jobs
from fedsim.study.lifecycle import Study
from fedsim.study.outputs import ledger_entries, write_model
from fedsim.study.validate_parts import blank_histograms, check_federation, design_warnings
from fedsim.training.design import Design, Fold
from fedsim.training.encode import EncodedFold
from fedsim.training.federate import Federation
from fedsim.training.history import history_table
from fedsim.training.prepare import _with_cap, prepare_exactly, prepare_privately
from fedsim.training.train import Training
from fedsim.types import FEDERATED
from fedsim.wording import listed


def checked_study(agreement: Agreement, files: str = "", **local: Any) -> Study:
    """Every check that needs no site, with the rows shared evenly. `local` are the hub's own keys."""
    resolved, dataset = resolve_agreement(agreement, **local), declared_table(agreement, files)
    folds, sites = resolved.experiment.folds, len(agreement.sites)
    rows = max(1, round(agreement.rows / sites * (1 - 1 / (folds if folds > 1 else 5))))
    design = _design_for(resolved, dataset, [[rows] * sites] * folds)
    assert isinstance(dataset.preparation, TablePreparation)
    encoder = TableEncoder(tuple(Scaled(column, 0.0, 1.0) for column in dataset.preparation.columns))
    task = fit_task_privately(design.dataset.task, blank_histograms, rows)
    with borrowed_process(0, "cpu"), open_engine("local", 1):
        warnings = check_federation(EncodedFold(design, design.folds[0], encoder, task))
    return Study(
        design,
        identity_of(design, agreement),
        list(design.resolved.notices),
        warnings + design_warnings(design),
    )


def _design_for(resolved: Resolved, dataset: Dataset, sizes: Iterable[Sequence[int]]) -> Design:
    """`sizes` are the sites' training records in each fold."""
    folds: list[Fold] = [declared_fold(resolved.experiment, *each) for each in enumerate(sizes)]
    return design_of(resolved, dataset, folds)


def run_at_sites(
    study: Study,
    agreement: Agreement,
    connect: Callable[[], AbstractContextManager[Sites]],
    rehearsal: bool = False,
) -> None:
    """A resumed hub asks again for what it has not stored, and the sites repeat their replies."""
    if study.reuse():
        return
    with study.locked():
        if not study.computed:
            with study.computing(None) as workspace, strong_masks(), connect() as sites:
                gained = _Run(study, sites, workspace.jobs).gained()
                study.store_summary(gained | {"study": agreement.code, "rehearsal": rehearsal}, workspace)
        study.finish()


@dataclass
class _Run:
    study: Study
    sites: Sites
    jobs: Jobs
    warnings: list[str] = field(default_factory=list)

    def gained(self) -> dict[str, Any]:
        """Take every step, write every file but the summary, and return what that gains."""
        joined = dict(enumerate(self.sites.ask(queries.Join())))
        design = self._design(list(joined.values()))
        folds = list(self._trained(design))
        (first, trained), facts = folds[0], dict[str, Any]()
        history = [history_table(design, e.fold.index, FEDERATED, each.rounds.history) for e, each in folds]
        found = {"history.csv": pd.concat(history, ignore_index=True)}
        if isinstance(first.family, Glm):
            rows = [each["rows"] for each in joined.values()]
            fitted = (
                coefficients.of_private_model(first, trained.weights)
                if first.private
                else coefficients.fit_on_all_rows(design, self.sites, rows, first.family.l2)
            )
            found["coefficients.csv"], facts["coefficients"] = fitted.table, fitted.facts
            self.warnings += fitted.warnings
        scored = dict(enumerate(self.sites.ask(queries.Scores())))
        sites = tables.site_facts(design.dataset.site_names, joined, scored)
        found |= tables.score_tables(design, sites, scored)
        found |= self._explained(design, [site for site, each in enumerate(sites) if not each["withheld"]])
        found = {file: table for file, table in found.items() if len(table) or file == "coefficients.csv"}
        for file, table in found.items():
            write_table(self.study.folder / file, table)
        ledger = [entry for e, each in folds for entry in ledger_entries(design, e.fold, each.turns)]
        write_json(self.study.folder / "privacy.json", privacy_at_sites(design, ledger))
        return facts | {
            "sites": sites,
            "released": what_leaves(design),
            "warnings": self.warnings + tables.withheld_warnings(sites),
            "kept_rounds": {FEDERATED.name: [each.rounds.kept_round for _, each in folds]},
            "paths": {FEDERATED.kind: trained.path},
            "explanations": first.task.explained_words() if "site_importance.csv" in found else {},
            "tables": sorted(found),
        }

    def _design(self, joined: Sequence[dict[str, Any]]) -> Design:
        """With the sites' true sizes, and the noise that each says it adds."""
        planned = self.study.design
        design = _design_for(
            planned.resolved, planned.dataset, zip(*(each["sizes"] for each in joined), strict=True)
        )
        names = [
            name
            for name, each in zip(design.dataset.site_names, joined, strict=True)
            if each["other_classes"]
        ]
        if names:
            self.warnings.append(
                f"Some rows at {listed(names)} are left out, since their class is too rare to be named at "
                "any site."
            )
        if not design.plan.multiplier:
            return design
        own: dict[tuple[float, int], float] = {}
        for fold in design.folds:
            for rows, turns, site in zip(
                fold.sizes, fold.cohorts.budgets(design.experiment.rounds), joined, strict=True
            ):
                steps, multiplier = (
                    design.plan.noisy_steps(int(rows), int(turns)),
                    site["multipliers"][fold.index],
                )
                own[steps] = min(multiplier, own.get(steps, multiplier))
        plan = replace(
            design.plan, multiplier=max(own.values()), client_multipliers=own if len(own) > 1 else {}
        )
        return replace(design, plan=plan)

    def _trained(self, design: Design) -> Iterator[tuple[EncodedFold, Training]]:
        for fold in design.folds:
            clients = SiteClients(self.sites, design, fold)
            prepare = prepare_privately if design.plan.enabled else prepare_exactly
            encoded = _with_cap(prepare(design, fold, clients), clients)
            warnings = list(encoded.design.dataset.warnings)
            clients.ask(queries.KeepEncoding(preparation_of(encoded)))
            training = self.jobs.once(f"federated-fold{fold.index}", partial(self._train, encoded))
            clients.ask(queries.KeepModel(dict(sorted(training.weights.items()))))
            write_model(self.study.folder, FEDERATED, encoded, training.weights, self.study.identity)
            self.warnings += [*warnings * (fold.index == 0), *round_warnings(design, fold, training)]
            notice(f"Fold {fold.index + 1} of {len(design.folds)} is trained.")
            yield encoded, training

    def _train(self, encoded: EncodedFold) -> Training:
        """The simulator's server and round loop, with the sites in place of its clients."""
        design, fold, seed = encoded.design, encoded.fold.index, encoded.design.experiment.seed
        model = encoded.new_model(seed)
        start = encoded.start(model, seed)
        federation = Federation(encoded, model, start, design.plan, seed)
        learner = Simulation(self.sites.engine(fold), (), federation.strategy, federation.server, {})
        label, checkpoint = (
            f"Fold {fold + 1} of {len(design.folds)}",
            self.jobs.path(f"checkpoint-fold{fold}"),
        )
        settled = None if encoded.private else encoded.family.settled
        done = run_rounds(learner, start, design.experiment.rounds, label, checkpoint, settled=settled)
        return Training(done, np.zeros(0), federation.program.trainer.path, learner.server.turns())

    def _explained(self, design: Design, telling: list[int]) -> dict[str, pd.DataFrame]:
        if not (settings := design.experiment.explain) or not telling:
            return {}
        backgrounds = []
        for fold in design.folds:
            if not (moments := list(filter(None, self.sites.ask(queries.InputMoments(), fold.index)))):
                self.warnings.append("There are no explanations: no site has enough test rows in each fold.")
                return {}
            draws = generator(design.experiment.seed, "shared background", fold.index)
            backgrounds.append(from_moments(moments, settings.background, draws).astype(np.float32))
        answers = dict(enumerate(self.sites.ask(queries.Explanations(backgrounds))))
        return tables.explanation_tables(answers)
