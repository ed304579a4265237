"""Table 1 inside ε: one noised sum by outcome, one by site, and intervals for what the noise may have done.

A row spreads a weight of 1 over each variable's cells. A category's goes to its level. A number at t, from 0
to 1 between its bounds, gives (1 - t)², 2t(1 - t) and t², from which its count, mean and variance follow. So
with d variables, replacing a row changes a sum by at most 2d in L1 and √(2d) in L2, as for histograms.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pandas as pd

from fedsim.analyses.table_one.exact import ALL_ROWS, PATIENTS, ROWS, SQUARES, SUM
from fedsim.analyses.table_one.variables import (
    GAP,
    Described,
    Variable,
    outcome_codes,
    outcome_columns,
    require_variables,
)
from fedsim.clients.local_data import LocalData
from fedsim.clients.query import HISTOGRAM_ZEROED, Bounds, Scope, SumQuery, When, listed_query
from fedsim.privacy.plan import Over

_CELLS_OF_A_NUMBER = 4
_POWERS = np.array([[1, -1, 1], [1, 0, -1], [1, 1, 1]])
"""Turns a number's three weights into 1, u and u², where u = 2t - 1 is its scaled value."""
_REPLICATES = 2000
_LEAST_SIGNAL = 5
"""A share or a mean needs so many times as many rows as the SD of the noise in their number."""


@dataclass(frozen=True)
class _NoisedSums(SumQuery):
    variables: list[Variable]

    when, over, zeroed = When.ANALYSING, Over.ALL, HISTOGRAM_ZEROED

    def _weights(self, local: LocalData, columns: np.ndarray, count: int) -> np.ndarray:
        """Sum the rows' weights, (columns, cells)."""
        membership, blocks = (columns == np.arange(count)[:, None]).astype(np.float64), []
        for variable in self.variables:
            if width := len(variable.levels):  # With no array of rows by levels, which could fail for size.
                codes = variable.codes(local)
                cells = (columns * width + codes)[codes >= 0]
                blocks.append(np.bincount(cells, minlength=count * width).reshape(count, width))
            else:
                t = (variable.scaled(local).clip(-1, 1) + 1) / 2
                weights = np.nan_to_num(np.stack([(1 - t) ** 2, 2 * t * (1 - t), t**2, np.isnan(t)], axis=1))
                blocks.append(membership @ weights)
        return np.hstack(blocks, dtype=np.float64)

    def sensitivity(self) -> Bounds:
        require_variables(self.variables)
        return Bounds(math.sqrt(2 * len(self.variables)), 2.0 * len(self.variables))

    @classmethod
    def allowance(cls, scope: Scope) -> int:
        return 1 if scope.experiment.table_one and scope.fold == 0 and scope.private else 0


@listed_query
@dataclass(frozen=True)
class NoisedByOutcome(_NoisedSums):
    """Sum the rows' weights for each outcome, or for all rows where Table 1 is not split."""

    name = "table one by outcome"
    shares: ClassVar = {"gaussian": 0.3, "laplace": 0.1}

    def run(self, local: LocalData, draws: np.random.Generator) -> np.ndarray:
        outcomes = len(outcome_columns(local.task))
        return self._weights(local, outcome_codes(local) * (outcomes > 0), max(outcomes, 1))

    @classmethod
    def disclosure(cls, scope: Scope) -> str:
        return (
            "for Table 1, by outcome, the counts of categories and gaps, and each number's first two moments"
        )


@listed_query
@dataclass(frozen=True)
class NoisedBySite(_NoisedSums):
    """Sum the weights of all of a site's rows."""

    name, by_client = "table one by site", True
    shares: ClassVar = {"gaussian": 0.2, "laplace": 0.05}

    def run(self, local: LocalData, draws: np.random.Generator) -> np.ndarray:
        return self._weights(local, np.zeros(len(local.train), np.int64), 1)

    @classmethod
    def allowance(cls, scope: Scope) -> int:
        may_leave = cls.leaves_by_site(scope) or not scope.dataset.at_sites
        return super().allowance(scope) if may_leave and scope.experiment.partition.target == "natural" else 0

    @classmethod
    def disclosure(cls, scope: Scope) -> str:
        return "the same for each site by itself, over all outcomes"


def _by_variable(described: Sequence[Described], weights: np.ndarray) -> list[np.ndarray]:
    widths = [len(item.variable.levels) or _CELLS_OF_A_NUMBER for item in described]
    return np.split(weights, np.cumsum(widths)[:-1], axis=-1)


def as_exact_sums(described: Sequence[Described], weights: np.ndarray) -> np.ndarray:
    """Turn weights that have no noise, as at ε = inf, into the sums that `exact_figures` takes."""
    blocks = _by_variable(described, weights)
    cells = [blocks[0].sum(axis=1, keepdims=True)[..., None] * [1, 0, 0]]
    for item, block in zip(described, blocks, strict=True):
        if item.variable.levels:
            cells.append(block[..., None] * [1, 0, 0])
        else:
            cells.append(np.stack([block[:, :3] @ _POWERS, block[:, 3:] * [1, 0, 0]], axis=1))
    moments = np.concatenate(cells, axis=1)
    sums = np.zeros((*moments.shape[:2], 5))
    sums[..., [ROWS, PATIENTS, SUM, SQUARES]] = moments[..., [0, 0, 1, 2]]
    return sums


def noised_figures(
    described: Sequence[Described], weights: np.ndarray, noise_sd: float, draws: np.random.Generator
) -> pd.DataFrame:
    """Estimate one column of Table 1 from its noised weights, with a 95% interval for each exact figure.

    The intervals are percentiles of the same estimates after the noise is drawn once more.
    """
    replicates = weights + noise_sd * draws.standard_normal((_REPLICATES, len(weights)))
    blocks = _by_variable(described, np.vstack([weights, replicates]))
    # Each variable's cells add up to the number of rows, which all of them together tell best.
    precisions = [1 / block.shape[1] for block in blocks]
    rows = np.average([block.sum(axis=1) for block in blocks], axis=0, weights=precisions)
    lines = [(ALL_ROWS, "", "n", *_summary(rows.clip(0)))]
    for item, block in zip(described, blocks, strict=True):
        cells = block + (rows - block.sum(axis=1))[:, None] / block.shape[1]
        figures = _of_categories(item, cells, rows) if item.variable.levels else _of_number(item, cells)
        lines += [(item.variable.name, level, name, *_summary(values)) for level, name, values in figures]
    return pd.DataFrame(lines, columns=["variable", "level", "statistic", "value", "low", "high"])


def _summary(values: np.ndarray) -> tuple[float, float, float]:
    low, high = np.quantile(values[1:], [0.025, 0.975])
    return values[0], low, high


def _as_divisor(rows: np.ndarray) -> np.ndarray:
    """Give a noised number of rows, or NaN if the noise is too large a part of it."""
    return rows.clip(1) if rows[0] > max(_LEAST_SIGNAL * rows[1:].std(), 2) else np.full(len(rows), np.nan)


def _of_categories(item: Described, cells: np.ndarray, rows: np.ndarray) -> Iterator[tuple]:
    divisor = _as_divisor(rows)
    for key, label, count in zip(item.variable.levels, item.labels, cells.T.clip(0), strict=True):
        if key == GAP:
            yield "", "missing", count
        else:
            yield label, "count", count
            yield label, "percent", 100 * np.minimum(count / divisor, 1)


def _of_number(item: Described, cells: np.ndarray) -> Iterator[tuple]:
    variable, (known, total, squares) = item.variable, (cells[:, :3] @ _POWERS).T
    divisor = _as_divisor(known) if item.scaled else np.full(len(known), np.nan)
    mean = (total / divisor).clip(-1, 1)
    variance = (squares / divisor - mean**2).clip(0, 1) * divisor / np.maximum(divisor - 1, 1)
    yield "", "n", known.clip(0)
    yield "", "mean", variable.centre + variable.scale * mean
    yield "", "sd", variable.scale * np.sqrt(variance)
    yield "", "missing", cells[:, 3].clip(0)
