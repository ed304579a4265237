"""Base values by fold, for the pooled test rows and for each client's own."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from fedsim.report.render.blocks import TableBlock
from fedsim.report.render.tabulate import tabulate
from fedsim.report.runs.explanations import Explained, seed_entry
from fedsim.report.words import about
from fedsim.stats.comparisons import CENTRAL_POOLED, FEDERATED_LOCAL, FEDERATED_POOLED
from fedsim.wording import file_name


def base_value_tables(settings: Sequence[Explained]) -> list[TableBlock]:
    """Tabulate the base values by fold, for the pooled background and for each client's."""
    unit = f"in {settings[0].facts['unit']}"
    if len(settings[0].classes) > 2:
        unit += ", as a mean over the rows, since each class has its own"
    pooled = [
        {"Scenario": scenario, "Setting": setting.label, **row}
        for scenario in (CENTRAL_POOLED, FEDERATED_POOLED)
        for setting in settings
        for row in _by_fold(setting, setting.table("shap", scenario=scenario))
    ]
    caption = f"Base values (the mean output over the background) by fold, {unit}."
    tables = [tabulate("base_values", caption, _without_repeated_central(pooled))]
    for setting in settings:
        local = dict(list(setting.table("shap", scenario=FEDERATED_LOCAL).groupby("client")))
        rows = [
            {"Client": name, **row}
            for client, name in setting.clients.items()
            for row in (_by_fold(setting, local[client]) if client in local else [{}])
        ]
        caption = (
            f"base values by fold and client, each from the client's own background, {unit}. The largest "
            "client comes first, and a dash stands where none of a client's rows was explained."
        )
        name = file_name("base_values_by_client", setting.label)
        tables.append(tabulate(name, about(setting.label, caption), rows))
    return tables


def _by_fold(setting: Explained, rows: pd.DataFrame) -> list[dict[str, Any]]:
    """Make a row of base values for each seed, since another seed cuts other folds."""
    lines = []
    for seed, seed_rows in rows.groupby("seed"):
        values = (
            seed_rows.groupby("fold")["base_value"].mean().astype(float).reindex(range(setting.group.folds))
        )
        folds = {f"Fold {fold}": value for fold, value in values.items()}
        summary = {"Mean": values.mean(), "SD": values.std()} if len(values) > 1 else {}
        lines.append({"Seed": seed_entry(setting, seed), **folds, **summary})
    return lines


def _without_repeated_central(rows: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Settings that share their central model get one line for it."""
    lines: dict[object, dict[str, Any]] = {}
    for at, row in enumerate(rows):
        key = repr(row | {"Setting": ""}) if row["Scenario"] == CENTRAL_POOLED else at
        lines[key] = (
            (row | {"Setting": f"{lines[key]['Setting']}; {row['Setting']}"}) if key in lines else row
        )
    return list(lines.values())
