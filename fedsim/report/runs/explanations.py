"""The explanation tables of one setting's runs."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from fedsim.report.runs.groups import Group, seed_of
from fedsim.report.runs.scores import ScoredFromRows
from fedsim.stats.comparisons import FEDERATED_FLOOR, FEDERATED_POOLED, FLOOR_OF, SCENARIOS, SEED_FLOOR
from fedsim.stats.intervals import Estimate, mean_interval

REPEAT = ["seed", "fold"]


class Explained:
    """A group of runs that hold explanations. Each table is read when first needed."""

    def __init__(self, group: Group) -> None:
        self.group, self.label, self.scored = group, group.label, ScoredFromRows(group)
        self.facts: dict[str, Any] = group.summary["explanations"]
        self.term = "SHAP" if self.facts.get("is_shap", True) else "attribution"
        """What the values are called, as in "mean |SHAP|"."""
        self.features: list[str] = group.summary["features"]
        self.classes: list[str] = group.classes or [group.summary["target"]]
        self.image_shape: list[int] | None = group.summary["data"]["image_shape"] or None
        self.first_seed = seed_of(group.runs[0])
        self._tables: dict[str, Any] = {}

    def table(self, name: str, **values: object) -> pd.DataFrame:
        """The runs' tables as one, with a `seed` column, cut to the rows with these values."""
        if name not in self._tables:
            self._tables[name] = self.group.table(name)
        return where(self._tables[name], **values)

    @cached_property
    def row_places(self) -> dict[Any, np.ndarray]:
        """Where `row_agreement` holds the rows of each (comparison, seed, fold)."""
        return dict(self.table("row_agreement").groupby(["comparison", *REPEAT]).indices)

    def first_seed_rows(self) -> dict[str, pd.DataFrame]:
        """The first seed's explanations, by scenario."""
        by_scenario = {name: self.table("shap", seed=self.first_seed, scenario=name) for name in SCENARIOS}
        return {name: rows for name, rows in by_scenario.items() if len(rows)}

    def importance(self, source: str) -> pd.DataFrame:
        """Mean |SHAP|, a row for each seed and fold and a column for each feature; no rows if not stored."""
        return self._by_feature(self.table("importance", source=source), REPEAT)

    def by_training(self, source: str) -> pd.DataFrame:
        """Mean |SHAP| on the floors' rows, for every model that the floors trained."""
        return self._by_feature(self.table("seed_importance", source=source), [*REPEAT, "replicate"])

    def _by_feature(self, stored: pd.DataFrame, index: list[str]) -> pd.DataFrame:
        if stored.empty:
            return pd.DataFrame(columns=self.features, dtype=float)
        return stored.pivot(index=index, columns="feature", values="importance")[self.features]

    @cached_property
    def clients(self) -> dict[int, str]:
        """Every client's name by its number, the one with the most rows first."""
        names = self.group.summary["client_names"]
        sizes = np.bincount(where(self.group.runs[0].table("assignments"))["client"], minlength=len(names))
        return {client: names[client] for client in np.argsort(-sizes, kind="stable").tolist()}

    @cached_property
    def _medians(self) -> dict[Any, pd.Series]:
        stored = self.table("agreement", metric="cosine")
        by_comparison = [] if stored.empty else stored.groupby("comparison")
        return {name: rows.groupby(REPEAT)["median"].mean() for name, rows in by_comparison}

    def medians(self, comparison: str) -> pd.Series:
        """The rows' median cosine distance, by seed and fold, wherever it is defined."""
        return self._medians[comparison] if self.has(comparison) else pd.Series(dtype=float)

    def estimate(self, by_repeat: Any) -> Estimate:
        """Average one value for each seed and fold, with its interval."""
        return mean_interval(by_repeat, self.group.folds)

    def mean_distance(self, by_repeat: Any) -> Estimate:
        return self.estimate(by_repeat).within(0, 2)

    def distance(self, comparison: str) -> Estimate:
        """The mean of a comparison's median cosine distances, with its interval."""
        return self.mean_distance(self.medians(comparison))

    @property
    def seed_floor(self) -> str:
        """The floor for two federated models: their own, where it was measured."""
        return FEDERATED_FLOOR if self.has(FEDERATED_FLOOR) else SEED_FLOOR

    def has(self, comparison: str) -> bool:
        return comparison in self._medians


def where(table: pd.DataFrame | None, **values: object) -> pd.DataFrame:
    """The rows with these values; an empty table, which may lack the columns, stays as it is."""
    table = pd.DataFrame() if table is None else table
    for column, value in values.items():
        table = table if table.empty else table[table[column] == value]
    return table


def federated_rows(setting: Explained) -> pd.DataFrame:
    """Read the federated model's SHAP values. They are not kept: a sweep's can outgrow the memory."""
    return where(setting.group.table("shap"), scenario=FEDERATED_POOLED)


def matrix(rows: pd.DataFrame) -> np.ndarray:
    """Stack the rows' values as (rows, features)."""
    return np.stack(list(rows["values"]))


def gaps_in(settings: Sequence[Explained]) -> list[str]:
    """List the distances that any of these settings has measured."""
    return [gap for gap in FLOOR_OF if any(setting.has(gap) for setting in settings)]


def seed_entry(setting: Explained, seed: int) -> int | None:
    """The seed for a table's cell; None where the setting has only one."""
    return seed if len(setting.group.runs) > 1 else None
