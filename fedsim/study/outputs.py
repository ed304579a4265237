"""Collecting a study's results fold by fold, and writing every file but the summary and the report."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedsim.analyses.audit import AuditResult
from fedsim.analyses.coefficients import Coefficients
from fedsim.analyses.explanations.fold_explanations import FoldExplanations
from fedsim.analyses.explanations.tables import explanation_tables
from fedsim.analyses.predictions import (
    assignments,
    hook_tables,
    model_tables,
    overfitting_warnings,
    training_warnings,
)
from fedsim.privacy.audit import shown_epsilon
from fedsim.privacy.statement import privacy_record
from fedsim.settings.families import family_class
from fedsim.store.files import write_json, write_table
from fedsim.store.records import write_weights
from fedsim.study.identity import Identity
from fedsim.study.lifecycle import Study
from fedsim.training.design import Design, Fold
from fedsim.training.encode import EncodedFold, Encodings
from fedsim.training.train import Trainings
from fedsim.types import FEDERATED, ArrayDict, ModelId


class TableWriter:
    """Keeps the rows of a study's tables until its last fold. Weights are written at once."""

    def __init__(self, study: Study) -> None:
        self._study, self._design = study, study.design
        self._pieces: dict[str, list[pd.DataFrame]] = defaultdict(list)
        self._kept_rounds: dict[str, list[int]] = defaultdict(list)
        self._paths: dict[str, str] = {}
        self._warnings: list[str] = []
        self._ledger: list[dict[str, int]] = []
        self._explanations: list[FoldExplanations] = []
        self._audit: AuditResult | None = None
        self._facts: dict[str, Any] = {}

    def add_trainings(self, encodings: Encodings, trainings: Trainings) -> None:
        design, fold, federated = self._design, encodings[FEDERATED].fold, trainings[FEDERATED][0]
        pieces = [("assignments.parquet", assignments(design, fold))]
        for model, (training, *_) in trainings.items():
            write_model(self._study.folder, model, encodings[model], training.weights, self._study.identity)
            pieces += model_tables(encodings[model], model, training)
            if model.client is None:
                self._kept_rounds[model.name].append(training.rounds.kept_round)
                self._paths[model.kind] = training.path
                self._warnings += overfitting_warnings(model, training)
        for file, piece in (*pieces, *hook_tables(design, fold, federated)):
            self._pieces[file].append(piece)
        self._warnings += training_warnings(design, fold, federated)
        self._ledger += ledger_entries(design, fold, federated.turns)

    def add_explanations(self, explanations: FoldExplanations) -> None:
        self._explanations.append(explanations)

    def add_coefficients(self, found: Coefficients | None) -> None:
        if found:
            self._pieces["coefficients.csv"].append(found.table)
            self._facts["coefficients"] = found.facts
            self._warnings += found.warnings

    def add_audit(self, audit: AuditResult) -> None:
        self._audit = audit
        self._pieces["membership.csv"].append(audit.membership)

    def write_tables(self) -> dict[str, Any]:
        """Returns what the summary gains."""
        tables = {file: pd.concat(parts, ignore_index=True) for file, parts in self._pieces.items()}
        explained: dict[str, Any] = {}
        if settings := self._design.experiment.explain:
            more, explained, warnings = explanation_tables(settings, self._design.dataset, self._explanations)
            tables |= more
            self._warnings += warnings
        for file, table in tables.items():
            write_table(self._study.folder / file, table)
        self._write_privacy()
        return {
            "warnings": self._warnings,
            "kept_rounds": self._kept_rounds,
            "paths": self._paths,
            "explanations": explained,
            "tables": sorted(tables),
            **self._facts,
        }

    def _write_privacy(self) -> None:
        design, audit, groups = self._design, self._audit, self._design.dataset.groups
        largest_group = 1 if groups is None else int(np.unique(groups, return_counts=True)[1].max())
        privacy = privacy_record(design.plan, self._ledger, largest_group, list(_uncovered(design)))
        if audit:
            privacy |= audit.record(design.plan, privacy["ledger"])
        write_json(self._study.folder / "privacy.json", privacy)
        if audit and shown_epsilon(privacy) > privacy["epsilon_spent"]:
            self._warnings.append(
                f"The audit's lower bound on ε, {shown_epsilon(privacy):.3g}, is above the stated "
                f"{privacy['epsilon_spent']:.3g}. Chance does this at most 6 times in 100: do not rely "
                "on this ε until an audit with another seed has cleared it."
            )


def write_model(
    folder: Path, model: ModelId, encoded: EncodedFold, weights: ArrayDict, run: Identity
) -> None:
    stem, plugin = folder / "models" / f"fold{encoded.fold.index}-{model.name}", encoded.plugin
    write_weights(stem.with_suffix(".safetensors"), encoded.fitted | weights)
    about = {
        "model": plugin.name if plugin.is_built_in("model") else f"the user's {plugin.name}",
        "arguments": run.settings["central_model" if encoded.baseline else "model"]["arguments"],
        "input_shape": encoded.encoder.input_shape,
        "encoder": encoded.encoder.to_json(),
        "task": encoded.task.to_json(),
    }
    write_json(stem.with_suffix(".json"), about)


def ledger_entries(design: Design, fold: Fold, turns: dict[int, int]) -> list[dict[str, int]]:
    """Secret draws are paid for in every round, whether or not the client was drawn."""
    budgets = fold.cohorts.budgets(design.experiment.rounds)
    charged = budgets if fold.cohorts.sampling == "poisson" else turns
    counts: dict[str, Any] = {"rows": fold.sizes, "budget": budgets, "turns": charged}
    return [
        {"fold": fold.index, "client": client, **{key: int(each[client]) for key, each in counts.items()}}
        for client in turns
    ]


def _uncovered(design: Design) -> Iterator[str]:
    experiment = design.experiment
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
    if family_class(experiment.model).has_coefficients:
        yield (
            "The estimates in coefficients.csv follow from the first fold's private model. Which categories "
            "it names, and which is each column's reference, are read from the rows without noise."
        )
    if experiment.start:
        yield "The start weights are taken as public. If they were trained on these rows, ε does not hold."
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
