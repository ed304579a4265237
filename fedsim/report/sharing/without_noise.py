"""The copy of a run without noise: its exact results, as far as they rest on enough patients."""

import copy
from typing import Any

import numpy as np
import pandas as pd

from fedsim.report.findings.questions import QUESTIONS, answers
from fedsim.report.runs.groups import Group, group_runs
from fedsim.report.runs.scores import ScoredFromRows
from fedsim.report.sharing.coefficients import common_coefficients, number_columns
from fedsim.report.sharing.contents import Contents, only_columns
from fedsim.report.sharing.counts import FEWEST, Patients
from fedsim.report.sharing.layout import common_summary, is_grouped_at_sites, pick
from fedsim.report.sharing.scores import add_simulation_scores, add_site_scores, site_counts
from fedsim.results import Run
from fedsim.tasks.registry import stored_task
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


def contents(run: Run) -> Contents:
    """Choose what the copy of a run without noise holds."""
    return _of_real_sites(run) if "sites" in run.summary else _of_simulation(run)


def _of_simulation(run: Run) -> Contents:
    """Choose what a simulation's copy holds."""
    patients = Patients(run)
    classes = patients.common("label")
    held, group = _begin(run, classes, patients.common("client"))
    client_rows = add_simulation_scores(held, run, group, patients)
    if run.summary["classes"]:  # A client's own coefficients for a class of one row would describe that row.
        unfit = patients.clients_with_a_rare_class()
        client_rows = {client: rows for client, rows in client_rows.items() if client not in unfit}
    _add_coefficients(held, run, classes, client_rows)
    if run.summary.get("explanations"):
        _add_explanations(held, run, group, patients)
    return held


def _of_real_sites(run: Run) -> Contents:
    """Choose what the copy of a study at sites holds."""
    counts, grouped = site_counts(run), is_grouped_at_sites(run)
    sizes = counts["units"] if grouped else pd.Series([site["rows"] for site in run.summary["sites"]])
    # Sites tell no class's count. Of two classes, each has at least the sum of the sites' rarer outcomes.
    classes = {0, 1} if len(run.summary["classes"]) == 2 and counts["events"].sum() >= FEWEST else set()
    held, group = _begin(run, classes, set(sizes.index[sizes >= FEWEST]))
    shown = add_site_scores(held, run, group)
    _add_coefficients(held, run, classes, {})
    held.notes.append("The sites' risk groups or bins: treat those as patients' rows.")
    tables = {}
    for name, columns in _SITE_EXPLANATIONS.items():
        # A line counts its rows, which may all be one patient's where rows are grouped.
        if (table := run.table(name)) is not None and not grouped:
            kept = table[table["client"].isin(shown) & (table["rows"] >= FEWEST)]
            tables[f"{name}.csv"] = only_columns(kept, columns.split())
    if len(tables) == len(_SITE_EXPLANATIONS) and all(len(table) for table in tables.values()):
        held.tables |= tables
        held.summary["explanations"] = stored_task(held.summary).explained_words()
    return held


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
    held = Contents(summary, _privacy(run), tables, _HEADLINE, notes)

    renamed = copy.copy(run)
    renamed.summary = run.summary | pick(summary, "classes client_names horizon")
    if "sites" in run.summary:
        sites = zip(run.summary["sites"], summary["client_names"], strict=True)
        renamed.summary["sites"] = [site | {"name": name} for site, name in sites]
    return held, group_runs([renamed])[0]


def _privacy(run: Run) -> dict[str, Any]:
    """Make the copy's privacy.json, which says that there is no guarantee."""
    figures = """
        mechanism unit trust neighbouring delta epsilon_requested epsilon_spent epsilon_replace_one
        epsilon_zero_out noise_multiplier clip accounting
    """
    return pick(run.privacy, figures) | {
        "group": None,
        "statement": ["This run has no differential privacy."],
        "not_covered": ["Everything: no noise was added."],
        "ledger": [],
    }


def _add_coefficients(held: Contents, run: Run, classes: set[int], client_rows: dict[int, int]) -> None:
    """Add the coefficients that rest on enough patients."""
    if "coefficients" not in run.summary:
        return
    table = common_coefficients(run, classes, client_rows)
    if len(table):
        held.tables["coefficients.csv"] = table
        held.summary["coefficients"] = pick(run.summary["coefficients"], "fit errors l2")
    held.notes.append(
        f"The coefficient of any category, answer or missing value that cannot be shown to have {FEWEST} "
        "rows, or groups. The other coefficients are still adjusted for such terms."
    )


def _add_explanations(held: Contents, run: Run, group: Group, patients: Patients) -> None:
    """Add the tables of explanations that rest on enough patients."""
    agreement = run.agreement
    explained = agreement.loc[agreement["metric"] == "cosine"]
    if explained["fold"].nunique() < group.folds or explained["rows"].min() <= patients.rows_of_too_few:
        held.notes.append(f"The explanations: a fold's may rest on fewer than {FEWEST} rows, or groups.")
        return
    facts = pick(run.summary["explanations"], "method samples background rows_explained rows_total")
    held.summary["explanations"] = stored_task(held.summary).explained_words() | facts
    for name, columns in _EXPLANATIONS.items():
        if (table := run.table(name)) is not None:
            if "rows" in table:
                table = table[table["rows"] > patients.rows_of_too_few]
            held.tables[f"{name}.csv"] = only_columns(table, columns.split())
    if (directions := run.table("directions")) is not None:
        held.tables["directions.csv"] = _common_directions(run, directions, patients)
    held.answered += answers(
        {group: ScoredFromRows(group)}, [q for q in QUESTIONS if q.name == "explanations"]
    )


def _common_directions(run: Run, table: pd.DataFrame, patients: Patients) -> pd.DataFrame:
    """Empty the lines that rest on too few. A rare answer's direction tells its patients' outcome."""
    if "support" in table:
        common = table["support"] >= FEWEST
    else:
        common = table["feature"].isin(number_columns(run))
        if patients.rows_of_too_few < _ROWS_OF_A_DIRECTION:
            common |= table["highest"].notna()
    kept = only_columns(table, ["feature", "correlation", "highest", "lowest"])
    kept.loc[~common, ["correlation", "highest", "lowest"]] = np.nan
    return kept
