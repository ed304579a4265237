"""What a copy may hold of a GLM: its coefficients, their joint tests and curves, and facts on the fit."""

from collections.abc import Collection, Mapping
from typing import Any

import pandas as pd

from fedsim.data.tables.cells import canonical
from fedsim.report.runs.hidden_counts import HiddenCounts
from fedsim.report.sharing.contents import Contents, columns_read_as, is_grouped_at_sites, only_columns, pick
from fedsim.report.sharing.counts import FEWEST
from fedsim.results import Run
from fedsim.types import FEDERATED
from fedsim.wording import listed

# A term's patients and events stay out: they could give back the small cells that Table 1 hides.
_COLUMNS = "model term estimate standard_error low high p_value standardised reference class client"
_COLUMNS += " cause role variable unit"
_OF_VARIABLES = {
    "joint_tests": "variable test df statistic p_value class cause",
    "effects": "variable given x reference_x estimate low high class cause",
}
_FACTS = "fit errors l2 missing imputations site_intercepts small_sites"
_ROWS_A_TERM = 3
"""A client's own fit with fewer rows for each term nearly repeats its rows' outcomes."""


def add_exact_fit(
    contents: Contents, run: Run, classes: Collection[int], client_rows: Mapping[int, int]
) -> None:
    """Add what rests on enough rows. Only clients in `client_rows` keep their own fit."""
    if "coefficients" not in run.summary:
        return
    table, facts = _stored(run), run.summary["coefficients"]
    terms = table.groupby("client")["term"].nunique()
    clients = [client for client, rows in client_rows.items() if rows >= _ROWS_A_TERM * terms.get(client, 0)]
    kept = table["support"] >= FEWEST if "support" in table else _common_without_support(run, table)
    partly_shown = set()
    if "role" in table:
        rare = table["variable"][~kept & (table["model"] == FEDERATED.label)].dropna()
        partly_shown = {column for variable in rare for column in _columns(run, variable)}
        # A separated category is often a rare one, and may be the reference of its interactions.
        partly_shown |= {
            name for name in run.summary["features"] if _has_level([*rare, *facts["omitted"]], name)
        }
        # Only a category's own lines show that its reference is common.
        partly_shown |= set(columns_read_as(run, "category")) - set(table["variable"])
        kept &= table["role"] != "site"  # A small site's intercept tells its rows' outcomes.
    kept &= table["client"].isna() | table["client"].isin(clients)
    if run.summary.get("task") == "survival":
        # The intercepts name intervals of time, which end at the last event's.
        kept &= table["standardised"].notna()
    if _add(contents, run, table[kept], classes, partly_shown):
        hidden, counts = HiddenCounts(run).of_the_fit, _common_counts(run)
        contents.summary["coefficients"] |= {name: counts[name] for name in counts if name not in hidden}
    contents.notes.append(
        f"The coefficient of any category, answer or missing value that cannot be shown to have {FEWEST} "
        "rows, or groups, with its column's interactions, tests and curves. The other coefficients are still "
        "adjusted for such terms. Also each term's counts, the sites' intercepts and the equation."
    )


def add_private_fit(contents: Contents, run: Run, classes: Collection[int]) -> None:
    """Add the private model's lines, if they have intervals.

    A simulation reads the names of the categories that `dataset.bounds` does not list from the rows.
    """
    if (facts := run.summary.get("coefficients", {})).get("errors") != "private":
        return
    table = _stored(run)
    bounds = set(map(canonical, run.summary["settings"]["dataset"]["arguments"].get("bounds") or ()))
    unlisted = [name for name in columns_read_as(run, "category") if canonical(name) not in bounds]
    kept = (table["model"] == FEDERATED.label) & ~table["variable"].isin(unlisted)
    if unlisted:  # The intercept stands for a reference in every column.
        kept &= table["standardised"].notna()
        contents.notes.append(
            f"The coefficients of {listed([repr(column) for column in unlisted])}, their interactions, and "
            "the intercept: a category's name is public only if dataset.bounds lists it."
        )
    if _add(contents, run, table[kept], classes, set(unlisted)):
        # The reasons follow from noised sums, but only a listed category's terms are public.
        omitted = {
            term: reason
            for term, reason in facts["omitted"].items()
            if not any(_has_level([f"{term} {reason}"], name) for name in unlisted)
        }
        contents.summary["coefficients"] |= pick(facts, "rows rows_noise_sd") | {"omitted": omitted}


def _stored(run: Run) -> pd.DataFrame:
    table = run.table("coefficients")
    assert table is not None
    return table


def _has_level(terms: Collection[str], column: str) -> bool:
    """Say whether any of these terms names a category of the column."""
    return any(f"{column}=" in term for term in terms)


def _columns(run: Run, variable: str) -> list[str]:
    """List the columns that a term of the formula is made of."""
    return list(run.summary["coefficients"]["variables"].get(variable, {}).get("columns", [variable]))


def _add(
    contents: Contents, run: Run, table: pd.DataFrame, classes: Collection[int], partly_shown: set[str]
) -> bool:
    """Add these lines, less all that is tied to a column which is only partly shown. Returns if any is left.

    An interaction, and the coefficients of its factors, name or rest on that column's reference. A joint test
    or a curve, less the lines that are shown, would tell of those that are not.
    """
    facts = run.summary["coefficients"]
    tied = set(partly_shown)
    for about in facts["variables"].values():
        if about["interaction"] and partly_shown.intersection(about["columns"]):
            tied.update(about["columns"])
    withheld = [name for name, about in facts["variables"].items() if tied.intersection(about["columns"])]
    table = _of_classes(run, table[~table["variable"].isin(withheld)] if withheld else table, classes)
    if table.empty:
        return False
    contents.tables["coefficients.csv"] = only_columns(table, _COLUMNS.split()).astype({"client": "Int64"})
    for name, columns in _OF_VARIABLES.items():
        if (stored := run.table(name)) is not None:
            stored = _of_classes(run, stored[~stored["variable"].isin([*tied, *withheld])], classes)
            if len(stored):
                contents.tables[f"{name}.csv"] = only_columns(stored, columns.split())
    if (curves := contents.tables.get("effects.csv")) is not None:
        # A curve can span its column's mean and SD, whose last digits would tell how many values it has.
        curves["x"] = [float(f"{value:.5g}") for value in curves["x"]]
    shown = set(table.get("variable", ()))
    contents.summary["coefficients"] = pick(facts, _FACTS) | {
        "between_sites": [term for term in facts["between_sites"] if term in set(table["term"])],
        "variables": {
            name: pick(about, "columns interaction given shared")
            for name, about in facts["variables"].items()
            if name in shown
        },
    }
    return True


def _common_counts(run: Run) -> dict[str, int]:
    """Take the fit's numbers of rows, gaps and events, unless a few patients would stand out."""
    facts = run.summary["coefficients"]
    if "rows_with_gaps" not in facts or facts["errors"] == "cluster-robust" or is_grouped_at_sites(run):
        return {}
    gaps, is_all_rows = facts["rows_with_gaps"], facts["missing"] != "complete" or not facts["rows_with_gaps"]
    if 0 < gaps < FEWEST:
        return {}
    # The events of the complete rows, less Table 1's, would give the outcomes of the others.
    common = is_all_rows and FEWEST <= facts.get("events", 0) <= facts["rows"] - FEWEST
    return pick(facts, "rows rows_with_gaps events" if common else "rows rows_with_gaps")


def _common_without_support(run: Run, table: pd.DataFrame) -> pd.Series:
    """Tell the common terms of a run that stores no `support`: an earlier release's, or one at real sites."""
    numbers = columns_read_as(run, "number", "date")
    common = table["term"].isin(numbers) & table["client"].isna()
    if "role" in table:
        of_numbers = [name for name in table["variable"].dropna() if set(_columns(run, name)) <= set(numbers)]
        common |= table["variable"].isin(of_numbers) & table["role"].eq("spline") & table["client"].isna()
    if "reference_rows" in table and not is_grouped_at_sites(run):
        common |= (table["rows"] >= FEWEST) & (table["reference_rows"] >= FEWEST)
    if run.summary["classes"] and run.summary["coefficients"]["errors"] == "model-based":
        # A row adds at most 1/4 to a logistic model's information. So a category of n rows, or a reference of
        # n rows, has a variance of at least 4 / n.
        common |= table["standard_error"] ** 2 <= 4 / FEWEST
    return common


def _of_classes(run: Run, table: pd.DataFrame, classes: Collection[int]) -> pd.DataFrame:
    """Keep the lines of these classes. All lines are set against the first class, so they need that one."""
    names: list[Any] = run.summary["classes"]
    if names and (0 not in classes or len(classes) < 2):
        table = table[:0]
    elif "class" in table:
        table = table[_labels(table["class"], names).isin(classes)]
    return table


def _labels(stored: pd.Series, names: list[str]) -> pd.Series:
    """Find each class's position. Where all names are numbers, the CSV file gave them back as numbers."""
    if pd.api.types.is_numeric_dtype(stored) and not pd.api.types.is_bool_dtype(stored):
        numbers = pd.to_numeric(pd.Series(names), errors="coerce")
        return stored.map({number: label for label, number in enumerate(numbers)})
    return stored.astype(str).map({name: label for label, name in enumerate(names)})
