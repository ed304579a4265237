"""The coefficients that a copy may hold."""

from collections.abc import Collection, Mapping
from typing import Any

import pandas as pd

from fedsim.data.tables.cells import canonical
from fedsim.report.sharing.contents import only_columns
from fedsim.report.sharing.counts import FEWEST
from fedsim.results import Run
from fedsim.types import FEDERATED

_COLUMNS = "model term estimate standard_error low high p_value standardised reference class client"
_COLUMNS += " cause role variable unit"
_ROWS_A_TERM = 3
"""A client's own fit with fewer rows for each term nearly repeats its rows' outcomes."""


def common_coefficients(run: Run, classes: Collection[int], client_rows: Mapping[int, int]) -> pd.DataFrame:
    """Take the stored lines that rest on enough rows. Only clients in `client_rows` keep their own fit."""
    table = run.table("coefficients")
    assert table is not None
    terms = table.groupby("client")["term"].nunique()
    clients = [client for client, rows in client_rows.items() if rows >= _ROWS_A_TERM * terms.get(client, 0)]
    kept = table["support"] >= FEWEST if "support" in table else _common_without_counts(run, table)
    kept &= table["client"].isna() | table["client"].isin(clients)
    if "role" in table:  # A small site's intercept tells its rows' outcomes.
        kept &= table["role"] != "site"
    if run.summary.get("task") == "survival":
        # The intercepts name intervals of time, which end at the last event's.
        kept &= table["standardised"].notna()
    return _of_classes(run, table[kept], classes)


def number_columns(run: Run) -> list[str]:
    """The columns that were read as numbers or dates, and so name no category."""
    return [
        line["column"] for line in run.summary["data"]["reading"] if line["read_as"] in ("number", "date")
    ]


def _common_without_counts(run: Run, table: pd.DataFrame) -> pd.Series:
    """Tell the common terms of a run that stores no `support`: an earlier release's, or one at real sites."""
    common = table["term"].isin(number_columns(run)) & table["client"].isna()
    if run.summary["classes"] and run.summary["coefficients"]["errors"] == "model-based":
        # A row adds at most 1/4 to a logistic model's information. So a category of n rows, or a reference of
        # n rows, has a variance of at least 4 / n.
        common |= table["standard_error"] ** 2 <= 4 / FEWEST
    return common


def private_coefficients(run: Run, classes: Collection[int]) -> tuple[pd.DataFrame, list[str]]:
    """Take the private model's lines. Also returns the columns that get none.

    A simulation reads the names of the categories that `dataset.bounds` does not list from the rows.
    """
    table = run.table("coefficients")
    assert table is not None
    bounds = set(map(canonical, run.summary["settings"]["dataset"]["arguments"].get("bounds") or ()))
    categories = [line["column"] for line in run.summary["data"]["reading"] if line["read_as"] == "category"]
    unlisted = [name for name in categories if canonical(name) not in bounds]
    kept = table["model"] == FEDERATED.label
    for name in unlisted:  # The intercept stands for a reference in every column.
        kept &= table["standardised"].notna() & ~table["term"].str.contains(f"{name}=", regex=False)
    return _of_classes(run, table[kept], classes), unlisted


def _of_classes(run: Run, table: pd.DataFrame, classes: Collection[int]) -> pd.DataFrame:
    """Keep the lines of these classes. All lines are set against the first class, so they need that one."""
    names: list[Any] = run.summary["classes"]
    if names and (0 not in classes or len(classes) < 2):
        table = table[:0]
    elif "class" in table:
        table = table[_labels(table["class"], names).isin(classes)]
    return only_columns(table, _COLUMNS.split()).astype({"client": "Int64"})


def _labels(stored: pd.Series, names: list[str]) -> pd.Series:
    """Find each class's position. Where all names are numbers, the CSV file gave them back as numbers."""
    if pd.api.types.is_numeric_dtype(stored) and not pd.api.types.is_bool_dtype(stored):
        numbers = pd.to_numeric(pd.Series(names), errors="coerce")
        return stored.map({number: label for label, number in enumerate(numbers)})
    return stored.astype(str).map({name: label for label, name in enumerate(names)})
