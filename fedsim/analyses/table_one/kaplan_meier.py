"""Kaplan-Meier curves from life tables on a public grid of times: of all rows, and of each subgroup.

Where events compete they are Aalen and Johansen's cumulative incidences.
"""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pandas as pd
import scipy  # Its parts load on first use: scipy.optimize would cost every site 20 MB.

from fedsim.clients.local_data import LocalData
from fedsim.clients.query import HISTOGRAM_ZEROED, Bounds, Scope, SumQuery, Takes, When, listed_query
from fedsim.clients.target import require_rising
from fedsim.privacy.plan import Over
from fedsim.privacy.steps import BudgetSpent
from fedsim.stats.censoring import CENSORED, EVENT, aalen_johansen, incidence_band, still_at_risk
from fedsim.stats.intervals import Z95
from fedsim.stats.suppression import SMALLEST_CELL
from fedsim.tasks.survival import Survival

EXACT_STEPS, NOISED_STEPS = 400, 12
_REPLICATES = 1000
_LEAST_SIGNAL = 4
"""A noised curve ends where fewer rows are at risk than so many times the SD of the noise in their number."""


def grid_of_times(horizon: float, most: int) -> np.ndarray:
    """Choose up to `most` times that end at the horizon. Their step is round, so that visits fall on them."""
    power = 10.0 ** math.floor(math.log10(horizon / most))
    step = next(factor * power for factor in (1, 2, 5, 10) if factor * power * most >= horizon * (1 - 1e-9))
    times = [float(f"{step * place:.12g}") for place in range(1, math.ceil(horizon / step - 1e-9))]
    return np.array([*times, horizon])


@dataclass(frozen=True)
class _LifeTables(SumQuery):
    """Sum (strata, causes + 1, places). The strata are all rows, and then the `subgroups` of each column."""

    times: np.ndarray
    subgroups: list[str]

    takes, when, over = Takes.TARGETS, When.ANALYSING, Over.ALL

    def _tables(self, local: LocalData, width: int, *shares: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
        """Count the rows, each of which puts some `shares` of itself at some places."""
        assert isinstance(local.task, Survival)
        ended, strata = local.train.y[:, 1].astype(np.int64), [np.ones(len(local.train), bool)]
        for column in self.subgroups:
            subgroups = local.subgroups[column].loc[local.train.ids].cat
            strata += list(subgroups.codes.to_numpy() == np.arange(len(subgroups.categories))[:, None])
        tables = np.zeros((len(strata), local.task.causes + 1, width))
        for table, rows in zip(tables, strata, strict=True):
            for places, share in shares:
                np.add.at(table, (ended[rows], places[rows]), share[rows])
        return tables

    @classmethod
    def _asked(cls, scope: Scope) -> bool:
        return bool(
            scope.experiment.table_one and scope.fold == 0 and isinstance(scope.dataset.task, Survival)
        )


@listed_query
@dataclass(frozen=True)
class LifeTables(_LifeTables):
    """Count the rows that end at time 0, and then before and at each of the `times`, and after the last."""

    name = "life tables"

    def run(self, local: LocalData, draws: np.random.Generator) -> np.ndarray:
        grid, times = np.append(0, self.times), local.train.y[:, 0]
        places = np.searchsorted(grid, times, "left") + np.searchsorted(grid, times, "right") - 1
        return self._tables(local, 2 * len(grid), (places, np.ones(len(times))))

    @classmethod
    def allowance(cls, scope: Scope) -> int:
        return 1 if cls._asked(scope) and not scope.private else 0

    @classmethod
    def disclosure(cls, scope: Scope) -> str:
        return (
            f"for Kaplan-Meier curves, the events and the censored rows in up to {EXACT_STEPS} steps of time"
        )


@listed_query
@dataclass(frozen=True)
class NoisedLifeTables(_LifeTables):
    """Count the events up to each of the `times`, and last the rows that outlast them all.

    A censored row counts at the end of its step by the share of it that was seen, and else at its start.
    """

    name, zeroed = "kaplan meier", HISTOGRAM_ZEROED
    shares: ClassVar = {"gaussian": 0.15, "laplace": 0.05}

    def run(self, local: LocalData, draws: np.random.Generator) -> np.ndarray:
        grid, (times, ended) = np.append(0, self.times), local.train.y.T
        steps = np.asarray(np.searchsorted(self.times, times))
        seen = np.asarray(np.interp(times, grid, np.arange(len(grid))) - steps)
        seen = np.where((ended == CENSORED) & (steps < len(self.times)), seen.clip(0, 1), 1)
        tables = self._tables(local, len(grid) + 1, (steps + 1, seen), (steps, 1 - seen))
        # After the last time it makes no difference how a row ends, and one cell has less noise than three.
        tables[:, CENSORED, -2] += tables[:, :, -1].sum(axis=1)
        return tables[:, :, :-1]

    def sensitivity(self) -> Bounds:
        require_rising(self.times)
        if len(set(self.subgroups)) < len(self.subgroups):  # Enough of them could fail for the rows' number.
            raise BudgetSpent("a column's subgroups are asked for twice")
        tables = 1 + len(self.subgroups)
        return Bounds(math.sqrt(2 * tables), 2.0 * tables)

    @classmethod
    def allowance(cls, scope: Scope) -> int:
        return 1 if cls._asked(scope) and scope.private else 0

    @classmethod
    def disclosure(cls, scope: Scope) -> str:
        return (
            f"for Kaplan-Meier curves, the events and the censored rows in up to {NOISED_STEPS} steps of time"
        )


def _incidence(at_risk: np.ndarray, table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    competing = table[..., EVENT + 1 :, :].sum(axis=-2)
    return aalen_johansen(np.maximum(at_risk, 1e-9), table[..., EVENT, :], competing)


def exact_curve(times: np.ndarray, table: np.ndarray) -> pd.DataFrame:
    """Estimate the risk by each time from one stratum of `LifeTables`, while enough rows are at risk."""
    table = table.round()
    reached, between = still_at_risk(table), np.arange(table.shape[1]) % 2
    # Between two times, censored rows count as at risk for half the step.
    risk, variance = (array[::2] for array in _incidence(reached - between * table[CENSORED] / 2, table))
    at_risk, risk = reached[::2], risk.round(14)
    low, high = incidence_band(risk, variance, at_risk)
    return _curve(times, at_risk, risk, low, high)[at_risk >= SMALLEST_CELL]


def noised_curve(
    times: np.ndarray, table: np.ndarray, noise_sd: float, draws: np.random.Generator
) -> pd.DataFrame:
    """Estimate the same from `NoisedLifeTables`. The band has the rows' variance and the noise's."""
    tables = np.concatenate(
        [table[None], table + noise_sd * draws.standard_normal((_REPLICATES, *table.shape))]
    )
    tables[:, EVENT:, 0] = 0  # No event is counted there.
    at_risk = still_at_risk(tables)
    clear = at_risk[0] >= np.maximum(_LEAST_SIGNAL * at_risk[1:].std(axis=0), SMALLEST_CELL)
    kept = np.logical_and.accumulate(clear)
    # Negative counts stay in, or the noise would add to the risk at each step.
    risks, variances = _incidence(np.maximum(at_risk, 1)[:, kept], tables[..., kept])
    risk, half_width = risks[0], Z95 * np.sqrt(variances[0] + risks[1:].var(axis=0))
    rising = [
        scipy.optimize.isotonic_regression(values).x.clip(0, 1) if kept.any() else values
        for values in (risk, risk - half_width, risk + half_width)
    ]
    for values in rising:
        values[:1] = 0
    followed = scipy.optimize.isotonic_regression(_followed(table, at_risk[0]), increasing=False).x
    return _curve(times, followed.clip(0).round()[kept], *rising)


def _followed(table: np.ndarray, at_risk: np.ndarray) -> np.ndarray:
    """Estimate the rows at risk at each time: those that pass it, and half of those censored around it."""
    followed = at_risk - table[EVENT:].sum(axis=0) - table[CENSORED] / 2
    followed[0], followed[-1] = at_risk[0], table[CENSORED, -1]
    return np.asarray(followed)


def _curve(times: np.ndarray, *columns: np.ndarray) -> pd.DataFrame:
    names = ("at_risk", "risk", "low", "high")
    return pd.DataFrame(
        {"time": np.append(0, times)[: len(columns[0])], **dict(zip(names, columns, strict=True))}
    )
