"""The scores in the copy of a run without noise, and the findings on them."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import pandas as pd

from fedsim.analyses.scores.bootstrap import guessing_metrics, model_scores
from fedsim.analyses.scores.parts import Part
from fedsim.analyses.scores.score import Scores
from fedsim.report.findings.questions import QUESTIONS, answers
from fedsim.report.render.blocks import Block, Section, TableBlock, Text
from fedsim.report.render.tabulate import measured, tabulate
from fedsim.report.runs.groups import Group
from fedsim.report.runs.predictions import TestedRows
from fedsim.report.runs.scores import Scored, ScoredAtSites, ScoredFromRows, tabled_metrics
from fedsim.report.sections import validation
from fedsim.report.sections.scores import meanings
from fedsim.report.sharing.contents import Contents, only_columns
from fedsim.report.sharing.counts import FEWEST, Patients, ScoredParts
from fedsim.report.words import MODELS
from fedsim.results import Run
from fedsim.tasks.metrics import METRICS
from fedsim.types import CENTRAL, FEDERATED, SUBGROUP, ModelId
from fedsim.wording import counted

_METRICS = """
    accuracy f1_macro loss auroc auprc brier calibration_slope mean_predicted observed sensitivity specificity
    calibration rmse mae r2 c_index integrated_brier
"""
_TRAFFIC = ["fold", "model", "round", "clients", "bytes_up", "bytes_down"]
_ASKED = ("useful", "calibration", "federated_vs_central", "joining")
_ALL_FOLDS = -1
_NO_SCORES = (
    f"All scores: it cannot be shown that {FEWEST} test rows, or groups, differ from the rest in outcome."
)


class _SimulationScores(ScoredFromRows):
    """A simulation's scores from the `original` rows, under the names that `group` has for the copy."""

    def __init__(self, group: Group, original: Run, by_fold: bool) -> None:
        super().__init__(group)
        self._original, self._by_fold = original, by_fold

    @cached_property
    def _tested(self) -> list[TestedRows]:
        return [TestedRows(self._original)]

    def _score(self, model: ModelId) -> Scores:
        if self._by_fold:
            return super()._score(model)
        # A mean over folds of unequal size, less the pooled mean, would isolate the small folds.
        return model_scores(self.predictions(model), [*METRICS.values(), *guessing_metrics()], few_rows=True)


def add_simulation_scores(contents: Contents, run: Run, group: Group, patients: Patients) -> dict[int, int]:
    """Add the scores that are safe. Returns the test rows of each client that has some."""
    parts = ScoredParts(patients)
    if not parts.has_total:
        contents.notes.append(_NO_SCORES)
        return {}
    by_fold = parts.show_all("fold")
    scored = _SimulationScores(group, run, by_fold)
    if by_fold:
        _add_fold_scores(contents, run, patients)
    else:
        lines = [{"fold": _ALL_FOLDS} | _line(run, model, scored.scores(model)) for model in _models(scored)]
        contents.tables["scores.csv"] = pd.DataFrame(lines)
        contents.notes.append(
            "Each fold's scores, and the learning curves: a fold has too few of an outcome."
        )
        scored.periods = []
    clients = _add_overall_and_clients(contents, run, scored, parts.show_largest("client"))

    subgroups, hidden = {}, 0
    for column, column_parts in scored.subgroups.items():
        values = parts.show_largest(f"{SUBGROUP}{column}")
        hidden += len(column_parts) - len(values)
        if values:
            subgroups[column] = [part for part in column_parts if part.name in values]
    lines = [
        {"fold": _pooled_fold(group), "model": model.label, "column": column, "value": part.name}
        | _line(run, model, scores)
        | {"rows": part.rows}
        for column, column_parts in subgroups.items()
        for part in column_parts
        for model, scores in part.scores.items()
    ]
    if lines:
        contents.tables["subgroup_scores.csv"] = pd.DataFrame(lines)
    if hidden:
        contents.notes.append(
            f"The names and scores of {counted(hidden, 'subgroup')}: {_too_few('subgroup')}"
        )

    # From here on, the sections see only the parts that are shown.
    scored.sites, scored.subgroups = list(clients.values()), subgroups
    for section in validation.sections({group: scored}):
        blocks = [
            block for block in section.blocks if not (isinstance(block, TableBlock) and block.frame.empty)
        ]
        if blocks:
            contents.sections.append(replace(section, blocks=blocks))
    return {client: site.rows for client, site in clients.items()}


def site_counts(run: Run) -> pd.DataFrame:
    """For each real site that sent scores, its tested `units`, and as `events` those of a rarer outcome."""
    sent = run.table("site_scores")
    if sent is None:
        return pd.DataFrame({"units": [], "events": []})
    counts = sent.groupby("client")[["units", "events"]].min()
    return counts.assign(events=counts["units"]) if run.summary.get("task") == "regression" else counts


def add_site_scores(contents: Contents, run: Run, group: Group) -> list[int]:
    """Add the scores of a study at real sites that are safe. Returns the sites that have some."""
    contents.tables["history.csv"] = only_columns(run.history, _TRAFFIC)
    events = site_counts(run)["events"].sort_values(ascending=False, kind="stable")
    if events.sum() < FEWEST:
        contents.notes.append(_NO_SCORES)
        return []
    shown = list(events.index[events >= FEWEST])
    if len(shown) < len(events) and events.drop(shown).sum() < FEWEST:
        shown.pop()  # Or the total, less the others, would give the small sites' scores.
    contents.tables["scores.csv"] = only_columns(run.scores, ["fold", "model", *_METRICS.split()])
    _add_overall_and_clients(contents, run, ScoredAtSites(group), shown)
    return shown


def _add_fold_scores(contents: Contents, run: Run, patients: Patients) -> None:
    """Add each fold's scores and history, with only the columns that are safe."""
    metrics = _METRICS.split()
    contents.tables["scores.csv"] = only_columns(run.scores, ["fold", "model", *metrics])
    in_history = [*_TRAFFIC, *metrics]
    if all(patients.can_be_scored(rows) for _, rows in patients.split("validation").groupby("fold")):
        in_history += [f"validation_{name.removesuffix('_macro')}" for name in metrics]
        if (stored := run.table("validation_scores")) is not None:
            contents.tables["validation_scores.csv"] = only_columns(stored, ["fold", "model", *metrics])
    # A round's training loss can be that of one client alone.
    if patients.split("train").groupby(["fold", "client"])["unit"].nunique().min() >= FEWEST:
        in_history.append("train_loss")
    contents.tables["history.csv"] = only_columns(run.history, in_history)


def _add_overall_and_clients(
    contents: Contents, run: Run, scored: Scored, shown: Sequence[int]
) -> dict[int, Part]:
    """Add the findings, the overall scores and those of the clients in `shown`. Returns these clients."""
    group, names = scored.group, scored.group.summary["client_names"]
    by_name = {site.name: site for site in scored.sites}
    clients = {int(client): by_name[names[client]] for client in shown}
    subjects = {None, *(site.name for site in clients.values())}
    for answered in answers({group: scored}, [question for question in QUESTIONS if question.name in _ASKED]):
        if conclusions := [
            conclusion for conclusion in answered.conclusions if conclusion.subject in subjects
        ]:
            contents.answered.append(replace(answered, conclusions=conclusions))

    metrics = tabled_metrics([group])

    def estimates(model: ModelId, scores: Scores) -> dict[str, Any]:
        return {"model": MODELS.get(model, model.label)} | {m.label: measured(scores[m]) for m in metrics}

    overall = [estimates(model, scored.scores(model)) for model in _models(scored)]
    opening = "The federated model is MF in the files, and any central one, trained on the pooled rows, MC."
    blocks: list[Block] = [
        Text(opening + meanings(metrics)),
        tabulate("scores", "Scores on the test rows, with 95% intervals.", overall),
    ]
    client_models = [
        (client, site, model, scores)
        for client, site in clients.items()
        for model, scores in site.scores.items()
    ]
    if client_models:
        contents.tables["client_scores.csv"] = pd.DataFrame(
            {"fold": _pooled_fold(group), "model": model.label, "client": client}
            | _line(run, model, scores)
            | {"rows": site.rows}
            for client, site, model, scores in client_models
        )
        rows = [
            {"client": site.name, "test rows": site.rows} | estimates(model, scores)
            for _, site, model, scores in client_models
        ]
        blocks.append(tabulate("client_scores", "Scores on each client's test rows, over all folds.", rows))
    contents.sections.append(Section("Scores", [], blocks, questions=_ASKED))
    if hidden := len(names) - len(clients):
        contents.notes.append(f"The scores and own fits of {counted(hidden, 'client')}: {_too_few('client')}")
    return clients


def _models(scored: Scored) -> list[ModelId]:
    """List the central and federated models that have scores."""
    return [model for model in (CENTRAL, FEDERATED) if scored.has(model)]


def _line(run: Run, model: ModelId, scores: Scores) -> dict[str, Any]:
    """A model's scores, in the columns of the run's scores.csv."""
    names = only_columns(run.scores, _METRICS.split()).columns
    return {"model": model.label} | {name: scores[METRICS[name]].value for name in names}


def _pooled_fold(group: Group) -> int:
    """The fold number of scores over all folds."""
    return 0 if group.folds == 1 else _ALL_FOLDS


def _too_few(part: str) -> str:
    """Say why a client or a subgroup has no scores."""
    return (
        f"a {part} needs {FEWEST} test rows, or groups, outside its commonest outcome. A larger one is left "
        "out too where a subtraction from the total would give a small one's scores."
    )
