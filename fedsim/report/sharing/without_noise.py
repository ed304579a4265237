"""The copy of a run without noise: its exact results, as far as they rest on enough patients."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from fedsim.analyses.scores.bootstrap import guessing_metrics, model_scores
from fedsim.analyses.scores.parts import Part
from fedsim.analyses.scores.score import Scores
from fedsim.privacy.statement import NO_PRIVACY, NOTHING_COVERED
from fedsim.report.findings.questions import QUESTIONS, answers
from fedsim.report.render.blocks import Block, Section, TableBlock, Text, measured, tabulate
from fedsim.report.runs.groups import Group, group_runs
from fedsim.report.runs.scores import Scored, ScoredAtSites, ScoredFromRows, TestedRows, tabled_metrics
from fedsim.report.sections import validation
from fedsim.report.sections.scores import meanings
from fedsim.report.sharing.coefficients import add_exact_fit
from fedsim.report.sharing.contents import (
    Contents,
    columns_read_as,
    common_summary,
    is_grouped_at_sites,
    only_columns,
    pick,
)
from fedsim.report.sharing.counts import FEWEST, Patients, ScoredParts
from fedsim.report.sharing.table_one import add_exact_table_one
from fedsim.report.words import MODELS
from fedsim.results import Run
from fedsim.tasks.metrics import METRICS
from fedsim.tasks.registry import stored_task
from fedsim.types import CENTRAL, FEDERATED, SUBGROUP, ModelId
from fedsim.wording import counted

# seed_importance.csv and drift_ranks.csv stay out: they are means over some of the rows of importance.csv,
# and the difference could be a single row's.
_EXPLANATIONS = {
    "agreement": "fold comparison metric mean median rows",
    "importance": "fold source feature importance",
    "verdicts": """
        comparison floor verdict distance floor_distance effect low high margin p_value replicates more_needed
        level
    """,
    "gap_features": "comparison feature share",
    "controls": "subject verdict distance floor effect low high margin seeds_needed",
}
_SITE_EXPLANATIONS = {
    "site_importance": "client model feature mean standard_error rows",
    "site_distances": "client between mean standard_error rows",
}
_KNOWN_TABLES = """
    agreement assignments client_scores coefficients control_features control_pairs controls directions drift
    drift_ranks feature_values gap_features history hooks importance membership mending predictions risk_bins
    risk_groups row_agreement scores seed_importance shap site_distances site_importance site_scores
    subgroup_scores validation_scores verdicts
    table_one table_one_by_outcome kaplan_meier proportional_hazards joint_tests effects
"""
_ROWS_OF_A_DIRECTION = 20
"""Runs that store no `support` named a category in directions.csv only if it had so many rows."""
_HEADLINE = (
    f"This copy holds no row, no cell and no name or score of fewer than {FEWEST} rows, or groups. The run "
    "has no noise: what the copy holds is exact, and no ε bounds what it tells of a patient."
)
_NOTES = [
    "The rows, their predictions and explanations, the models, and the figures in which single rows or small "
    "bins show, such as ROC and calibration curves.",
    "The file's path, the data's checksums, the run's id, the details of how the table was read, and the "
    "settings that can quote a cell.",
]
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


def copy_contents(run: Run) -> Contents:
    """Choose what the copy of a run without noise holds."""
    contents = _of_real_sites(run) if "sites" in run.summary else _of_simulation(run)
    add_exact_table_one(contents, run)
    return contents


def _of_simulation(run: Run) -> Contents:
    """Choose what a simulation's copy holds."""
    patients = Patients(run)
    classes = patients.common("label")
    contents, group = _begin(run, classes, patients.common("client"))
    if group.folds:
        client_rows = add_simulation_scores(contents, run, group, patients)
    else:
        client_rows = patients.split("train").groupby("client")["unit"].nunique().to_dict()
    if run.summary["classes"]:  # A client's own coefficients for a class of one row would describe that row.
        unfit = patients.clients_with_a_rare_class()
        client_rows = {client: rows for client, rows in client_rows.items() if client not in unfit}
    add_exact_fit(contents, run, classes, client_rows)
    if run.summary.get("explanations"):
        _add_explanations(contents, run, group, patients)
    return contents


def _of_real_sites(run: Run) -> Contents:
    """Choose what the copy of a study at sites holds."""
    counts, grouped = site_counts(run), is_grouped_at_sites(run)
    sizes = counts["units"] if grouped else pd.Series([site["rows"] for site in run.summary["sites"]])
    # Sites tell no class's count. Of two classes, each has at least the sum of the sites' rarer outcomes.
    rarer, fit = counts["events"].sum(), run.summary.get("coefficients", {})
    if "events" in fit and not grouped:
        rarer = max(rarer, min(fit["events"], fit["rows"] - fit["events"]))
    classes = {0, 1} if len(run.summary["classes"]) == 2 and rarer >= FEWEST else set()
    contents, group = _begin(run, classes, set(sizes.index[sizes >= FEWEST]))
    shown = add_site_scores(contents, run, group) if group.folds else []
    add_exact_fit(contents, run, classes, {})
    if group.folds:
        contents.notes.append("The sites' risk groups or bins: treat those as patients' rows.")
    tables = {}
    for name, columns in _SITE_EXPLANATIONS.items():
        # A line counts its rows, which may all be one patient's where rows are grouped.
        if (table := run.table(name)) is not None and not grouped:
            kept = table[table["client"].isin(shown) & (table["rows"] >= FEWEST)]
            tables[f"{name}.csv"] = only_columns(kept, columns.split())
    if len(tables) == len(_SITE_EXPLANATIONS) and all(len(table) for table in tables.values()):
        contents.tables |= tables
        contents.summary["explanations"] = stored_task(contents.summary).explained_words()
    return contents


def _begin(run: Run, classes: set[int], clients: set[int]) -> tuple[Contents, Group]:
    """Start the contents. Also returns the run as its findings must see it: under the copy's names."""
    summary = common_summary(run, classes, clients) | pick(run.summary, "kept_rounds")
    if horizon := run.summary.get("horizon"):
        # fedsim's own choice can be one row's time, to the last digit.
        declared = run.summary["settings"]["dataset"]["arguments"].get("horizon")
        summary["horizon"] = horizon if declared else float(f"{horizon:.2g}")
    count = len(run.summary["warnings"])
    summary["withheld_warnings"] = count
    notes = list(_NOTES)
    if count:
        summary["warnings"] = [
            f"The original run has {counted(count, 'warning')}. This copy withholds the text, which can "
            "quote cells. Ask the run's owner whether the results are affected."
        ]
    if summary["classes"] != run.summary["classes"] or summary["client_names"] != run.summary["client_names"]:
        notes.append(f"The names of classes and sites that cannot be shown to have {FEWEST} rows, or groups.")
    tables = [file for file in run.summary["tables"] if file.rpartition(".")[0] in _KNOWN_TABLES.split()]
    contents = Contents(summary, _privacy(run), tables, _HEADLINE, notes)

    renamed = copy.copy(run)
    renamed.summary = run.summary | pick(summary, "classes client_names horizon")
    if "sites" in run.summary:
        sites = zip(run.summary["sites"], summary["client_names"], strict=True)
        renamed.summary["sites"] = [site | {"name": name} for site, name in sites]
    return contents, group_runs([renamed])[0]


def _privacy(run: Run) -> dict[str, Any]:
    """Make the copy's privacy.json, which says that there is no guarantee."""
    figures = """
        mechanism unit trust neighbouring delta epsilon_requested epsilon_spent epsilon_replace_one
        epsilon_zero_out noise_multiplier clip accounting
    """
    return pick(run.privacy, figures) | {
        "group": None,
        "statement": [NO_PRIVACY],
        "not_covered": [NOTHING_COVERED],
        "ledger": [],
    }


def _add_explanations(contents: Contents, run: Run, group: Group, patients: Patients) -> None:
    """Add the tables of explanations that rest on enough patients."""
    agreement = run.agreement
    explained = agreement.loc[agreement["metric"] == "cosine"]
    if explained["fold"].nunique() < group.folds or explained["rows"].min() <= patients.rows_of_too_few:
        contents.notes.append(f"The explanations: a fold's may rest on fewer than {FEWEST} rows, or groups.")
        return
    facts = pick(
        run.summary["explanations"], "method is_shap unit samples background rows_explained rows_total"
    )
    contents.summary["explanations"] = stored_task(contents.summary).explained_words() | facts
    for name, columns in _EXPLANATIONS.items():
        if (table := run.table(name)) is not None:
            if "rows" in table:
                table = table[table["rows"] > patients.rows_of_too_few]
            contents.tables[f"{name}.csv"] = only_columns(table, columns.split())
    if (directions := run.table("directions")) is not None:
        contents.tables["directions.csv"] = _common_directions(run, directions, patients)
    contents.answered += answers(
        {group: ScoredFromRows(group)}, [q for q in QUESTIONS if q.name == "explanations"]
    )


def _common_directions(run: Run, table: pd.DataFrame, patients: Patients) -> pd.DataFrame:
    """Empty the lines that rest on too few. A rare answer's direction tells its patients' outcome."""
    if "support" in table:
        common = table["support"] >= FEWEST
    else:
        common = table["feature"].isin(columns_read_as(run, "number", "date"))
        if patients.rows_of_too_few < _ROWS_OF_A_DIRECTION:
            common |= table["highest"].notna()
    kept = only_columns(table, ["feature", "correlation", "highest", "lowest"])
    kept.loc[~common, ["correlation", "highest", "lowest"]] = np.nan
    return kept


class _SimulationScores(ScoredFromRows):
    """A simulation's scores from the `original` rows, under the names that `group` has for the copy."""

    def __init__(self, group: Group, original: Run, by_fold: bool) -> None:
        super().__init__(group)
        self._original, self._by_fold = original, by_fold

    @cached_property
    def _tested(self) -> list[TestedRows]:
        return [TestedRows(self._original)]

    def _score(self, model: ModelId) -> Scores:
        """Bootstrap a model's metrics: fold by fold, or else on all folds' rows pooled."""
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
        lines = [
            {"fold": _ALL_FOLDS} | _scores_row(run, model, scored.scores(model)) for model in _models(scored)
        ]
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
        | _scores_row(run, model, scores)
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
    if len(run.history):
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
    if run.history.empty:
        return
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
    scored.quotable = {site.name for site in clients.values()}
    subjects = {None, *scored.quotable}
    for answered in answers({group: scored}, [question for question in QUESTIONS if question.name in _ASKED]):
        if conclusions := [
            conclusion for conclusion in answered.conclusions if conclusion.subject in subjects
        ]:
            contents.answered.append(replace(answered, conclusions=conclusions))

    metrics = tabled_metrics([group])

    def estimates(model: ModelId, scores: Scores) -> dict[str, Any]:
        return {"model": scored.name_of(model) if model in MODELS else model.label} | {
            m.label: measured(scores[m]) for m in metrics
        }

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
            | _scores_row(run, model, scores)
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


def _scores_row(run: Run, model: ModelId, scores: Scores) -> dict[str, Any]:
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
