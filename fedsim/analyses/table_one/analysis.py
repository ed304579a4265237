"""Asking the clients for Table 1 and the Kaplan-Meier curves, and storing them."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from fedsim.analyses.analysis import Analysis, TrainedFold, listed_analysis
from fedsim.analyses.table_one import kaplan_meier
from fedsim.analyses.table_one.exact import ALL_ROWS, TableOneSums, exact_figures
from fedsim.analyses.table_one.noised import NoisedByOutcome, NoisedBySite, as_exact_sums, noised_figures
from fedsim.analyses.table_one.variables import (
    Categories,
    CommonCategories,
    Described,
    common_categories,
    described_variables,
    outcome_columns,
    outcome_names,
)
from fedsim.clients.protocol import Clients
from fedsim.clients.query import Scope
from fedsim.data.dataset import Dataset
from fedsim.data.encoding.bounds import common_levels
from fedsim.data.encoding.table_fitting import TablePreparation
from fedsim.federation.flower.grids import LocalEngine
from fedsim.privacy.plan import WITHOUT_PRIVACY, Over
from fedsim.runtime.seeds import generator
from fedsim.tasks.survival import Survival
from fedsim.training.design import Design, Fold
from fedsim.training.simulated import SimulatedClients
from fedsim.types import FEDERATED

MOST_SITES = 100
_KEY = ["variable", "level", "column", "statistic"]


def _nameable(categories: Categories, dataset: Dataset) -> Categories:
    """Keep, of each column of categories, those that a private simulation may name."""
    assert isinstance(dataset.preparation, TablePreparation)
    kept = dict(categories)
    for name in (column.name for column in dataset.preparation.columns if column.kind == "category"):
        common = common_levels(dataset.rows[name], dataset.groups)
        kept[name] = {key: text for key, text in categories.get(name, {}).items() if key in common}
    return kept


@listed_analysis
class TableOne(Analysis):
    """Stores table_one.csv, table_one_by_outcome.csv and, for survival, kaplan_meier.csv.

    A private simulation adds the `exact` figures, which lie outside ε.
    """

    needs_test_rows = False

    @classmethod
    def applies(cls, design: Design) -> bool:
        return bool(design.experiment.table_one)

    def add_fold(self, trained: TrainedFold) -> None:
        """Describe all rows, once, after the first fold."""
        if trained.fold.index > 0:
            return
        design, private = self.design, self.design.plan.enabled
        sites = self._sites(trained.fold)
        exact: Clients | None = None if private else trained.clients
        if not design.dataset.at_sites:
            exact = self._simulated(trained.fold, sites)
        categories: Categories = design.dataset.spellings
        if exact:
            categories = common_categories(exact.ask(CommonCategories()))
        if exact and private:
            categories = _nameable(categories, design.dataset)
        described = described_variables(trained.encodings[FEDERATED], categories)
        facts = self.results.facts["table_one"] = {"noised": design.plan.adds_noise, "withheld": []}
        if exact:
            figures, facts["withheld"] = self._exact_table(exact, described, sites)
        if private:
            noised = self._private_table(trained.clients, described, sites)
            beside = figures.rename(columns={"value": "exact"}) if exact else None
            figures = noised if beside is None else noised.merge(beside, "left", _KEY)
            facts["bounds"] = {
                variable.name: [variable.centre - variable.scale, variable.centre + variable.scale]
                for variable, _, scaled in described
                if scaled and not variable.levels
            }
        self._store(figures, described[0].variable.name, sites)
        if isinstance(design.dataset.task, Survival):
            curves = self._curves(trained.clients if private else None, exact)
            self.results.tables["kaplan_meier.csv"].append(curves)

    def _sites(self, fold: Fold) -> list[int]:
        """List the clients that get a column: real sites, unless they are too many."""
        design, clients = self.design, range(self.design.experiment.clients)
        if design.experiment.partition.target != "natural" or len(clients) > MOST_SITES:
            return []
        if design.plan.enabled and not NoisedBySite.allowance(Scope(design.experiment, design.dataset)):
            return []
        if design.dataset.at_sites or not design.plan.enabled:
            return list(clients)
        return [client for client in clients if len(fold.summed(Over.ALL, client))]

    def _simulated(self, fold: Fold, sites: Sequence[int]) -> Clients:
        """Make clients without privacy that hold all rows, or under privacy those that its sums are over."""
        dataset = self.design.dataset
        rows = fold.summed(Over.ALL) if self.design.plan.enabled else np.arange(len(dataset))
        parts = [rows[np.asarray(dataset.sites)[rows] == site] for site in sites] or [rows]
        return SimulatedClients(
            self.design, fold, LocalEngine(), WITHOUT_PRIVACY, parts, [rows[:0]] * len(parts)
        )

    def _exact_table(
        self, clients: Clients, described: Sequence[Described], sites: Sequence[int]
    ) -> tuple[pd.DataFrame, list[str]]:
        variables = [item.variable for item in described]
        by_outcome = clients.sum(TableOneSums(variables, by_outcome=True)).total
        by_site = (
            [own.total for own in clients.each(TableOneSums(variables, by_outcome=False))] if sites else []
        )
        has_outcome = bool(outcome_names(self.design.dataset.task))
        return exact_figures(described, by_outcome, np.concatenate([by_outcome[:0], *by_site]), has_outcome)

    def _private_table(
        self, clients: Clients, described: Sequence[Described], sites: Sequence[int]
    ) -> pd.DataFrame:
        """Estimate each column from noised sums. At ε = inf they have none, and small cells are hidden."""
        task, variables = self.design.dataset.task, [item.variable for item in described]
        split = len(outcome_columns(task))
        by_outcome, noise_sd = clients.sum(NoisedByOutcome(variables))
        by_site = clients.each(NoisedBySite(variables)) if sites else []
        columns = [(by_outcome.sum(axis=0), noise_sd * len(by_outcome) ** 0.5)]
        columns += [(weights, noise_sd) for weights in by_outcome[:split]]
        columns += [(own.total[0], own.noise_sd) for own in by_site]
        if not self.design.plan.adds_noise:
            sums = as_exact_sums(described, np.array([weights for weights, _ in columns]))
            has_outcome = bool(outcome_names(task))
            return exact_figures(described, sums[: 1 + split], sums[1 + split :], has_outcome)[0]
        draws = generator(0, "intervals of table one")
        frames = [
            noised_figures(described, *column, draws).assign(column=at) for at, column in enumerate(columns)
        ]
        return pd.concat(frames).sort_index(kind="stable").reset_index(drop=True)

    def _store(self, figures: pd.DataFrame, outcome: str, sites: Sequence[int]) -> None:
        """Store the columns of all rows and of the sites in one file, and the outcomes' in another."""
        outcomes = outcome_columns(self.design.dataset.task)
        values = [name for name in ("value", "low", "high", "exact") if name in figures]
        figures["client"] = figures["column"].map(dict(enumerate(sites, 1 + len(outcomes)))).astype("Int64")
        figures["outcome"] = figures["column"].map(dict(enumerate(outcomes, 1)))
        split = figures["outcome"].notna()
        tables = self.results.tables
        tables["table_one.csv"].append(
            figures.loc[~split, ["variable", "level", "client", "statistic", *values]]
        )
        if outcomes:
            lines = figures[split & (figures["variable"] != outcome)]
            tables["table_one_by_outcome.csv"].append(
                lines[["variable", "level", "outcome", "statistic", *values]]
            )

    def _curves(self, private: Clients | None, exact: Clients | None) -> pd.DataFrame:
        """Estimate the curve of all rows, and one for each subgroup."""
        task, by_column = self.design.dataset.task, self.design.dataset.subgroups
        assert isinstance(task, Survival)
        subgroups = list(by_column)
        strata = [
            (ALL_ROWS, ""),
            *((name, level) for name in subgroups for level in by_column[name].categories),
        ]

        def labelled(curves: Sequence[pd.DataFrame]) -> pd.DataFrame:
            return pd.concat(curves, keys=strata, names=["variable", "level"]).reset_index([0, 1])

        if exact:
            times = kaplan_meier.grid_of_times(task.horizon, kaplan_meier.EXACT_STEPS)
            if private:
                times = np.union1d(times, kaplan_meier.grid_of_times(task.horizon, kaplan_meier.NOISED_STEPS))
            tables = exact.sum(kaplan_meier.LifeTables(times, subgroups)).total
            curves = labelled([kaplan_meier.exact_curve(times, table) for table in tables])
        if not private:
            return curves
        times = kaplan_meier.grid_of_times(task.horizon, kaplan_meier.NOISED_STEPS)
        tables, noise_sd = private.sum(kaplan_meier.NoisedLifeTables(times, subgroups))
        draws = generator(0, "intervals of kaplan meier")
        noised = labelled([kaplan_meier.noised_curve(times, table, noise_sd, draws) for table in tables])
        if not exact:
            return noised
        key = ["variable", "level", "time"]
        beside = curves[key].assign(exact=curves["risk"].mask(curves["time"] == 0, 0))  # Before any event.
        return noised.merge(beside, "left", key)
