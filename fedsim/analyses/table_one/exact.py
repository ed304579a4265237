"""Table 1 without noise: the clients' sums, and the figures that may be published from them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from fedsim.analyses.table_one.variables import (
    GAP,
    OTHER,
    Described,
    Variable,
    outcome_codes,
    outcome_columns,
    patients_of,
)
from fedsim.clients.local_data import LocalData
from fedsim.clients.query import Scope, SumQuery, When, listed_query
from fedsim.privacy.plan import Over
from fedsim.stats.suppression import Cells, hidden_cells, shown_parts

ALL_ROWS = "(all)"
"""The variable whose `n` is a column's number of rows."""
ROWS, PATIENTS, SUM, SQUARES, WITHHELD = range(5)
"""What is summed in each cell. `WITHHELD` counts the sites that kept it back."""


@listed_query
@dataclass(frozen=True)
class TableOneSums(SumQuery):
    """Sum (columns, cells, 5): a column for all rows and, if `by_outcome`, one for each outcome.

    The first cell has all rows. Each variable then has one for each level, or for a number's values and gaps.
    """

    variables: list[Variable]
    by_outcome: bool

    name, when, over = "table one", When.ANALYSING, Over.ALL
    by_client = of_sites = True

    def run(self, local: LocalData, draws: np.random.Generator) -> np.ndarray:
        zeros = np.zeros(len(local.train))
        blocks = [self._sums(local, zeros.astype(np.int64), 1, zeros)]
        for variable in self.variables:
            if variable.levels:
                blocks.append(self._sums(local, variable.codes(local), len(variable.levels), zeros))
            else:
                values = variable.scaled(local)
                blocks.append(self._sums(local, np.isnan(values) * 1, 2, np.nan_to_num(values)))
        return np.concatenate(blocks, axis=1)

    def _sums(self, local: LocalData, cells: np.ndarray, width: int, values: np.ndarray) -> np.ndarray:
        """Sum one variable. A small cell keeps back the split by outcome, or if it is a total's, all."""
        outcomes = len(outcome_columns(local.task)) if self.by_outcome else 0
        in_columns = [
            cells >= 0,
            *((cells >= 0) & (outcome_codes(local) == code) for code in range(outcomes)),
        ]
        sums = np.zeros((len(in_columns), width, 5))
        for column, rows in zip(sums, in_columns, strict=True):
            for power, layer in enumerate((ROWS, SUM, SQUARES)):
                column[:, layer] = np.bincount(cells[rows], values[rows] ** power, width)
            column[:, PATIENTS] = column[:, ROWS]
            if local.groups is not None:
                distinct = np.unique(patients_of(local)[rows] * width + cells[rows])
                column[:, PATIENTS] = np.bincount(distinct % width, minlength=width)
        small = (sums[..., ROWS] > 0) & (sums[..., PATIENTS] < local.least_summed)
        if small.any():
            sums[0 if small[0].any() else 1 :] = np.arange(5) == WITHHELD
        return sums

    @classmethod
    def allowance(cls, scope: Scope) -> int:
        return 2 if scope.experiment.table_one and scope.fold == 0 and not scope.private else 0

    @classmethod
    def disclosure(cls, scope: Scope) -> str:
        return (
            "over all rows and by outcome, the count of each category and of each column's gaps, and each "
            "number's sum and sum of squares (a column with a count under min_cell stays here, unless small "
            "groups are allowed)"
        )


def cell_counts(described: Sequence[Described]) -> list[int]:
    """Count the cells of `TableOneSums`: for all rows, and for each variable."""
    return [1, *(len(item.variable.levels) or 2 for item in described)]


def exact_figures(
    described: Sequence[Described], by_outcome: np.ndarray, by_site: np.ndarray, has_outcome: bool
) -> tuple[pd.DataFrame, list[str]]:
    """Work out Table 1 from `TableOneSums`, and list the variables of which a site kept back a part.

    The lines have a `column`: 0 for all rows, then the outcomes, then the sites. A hidden `value` is NaN.
    With `has_outcome`, the first variable is the outcome.
    """
    ends, sites_from = np.cumsum(cell_counts(described))[:-1], len(by_outcome)
    sums = np.concatenate([by_outcome, by_site])
    sums[..., [ROWS, PATIENTS, WITHHELD]] = sums[..., [ROWS, PATIENTS, WITHHELD]].round()
    everyone, *blocks = np.split(sums, ends, axis=1)
    splits = np.arange(sites_from), np.r_[0, sites_from : len(sums)]
    shown_outcomes = np.ones(sites_from - 1, bool)
    frames, withheld = [], []
    for place, (item, block) in enumerate(zip(described, blocks, strict=True)):
        told = block[:, 0, WITHHELD] == 0
        if not told[:sites_from].all():
            withheld.append(item.variable.name)
        is_outcome = has_outcome and place == 0
        told[1:sites_from] &= shown_outcomes & (not is_outcome)
        shown = told & _large_enough(everyone[:, 0], told, splits)
        hidden = _hidden(block, shown, splits)
        if is_outcome and sites_from > 1:  # An outcome's column adds up to its count, so both go together.
            shown_outcomes = ~hidden[0]
        counts = np.where(hidden, np.nan, block[..., ROWS])
        if item.variable.levels:
            lines = _of_categories(item, counts, everyone[:, 0, ROWS])
        else:
            lines = _of_number(
                item.variable, counts, block[:, 0], shown & _large_enough(block[:, 0], shown, splits)
            )
        frames.append(lines_frame(item.variable.name, lines))
    shown = np.r_[True, shown_outcomes, np.ones(len(by_site), bool)] & ~everyone[:, 0, WITHHELD].astype(bool)
    shown &= _large_enough(everyone[:, 0], shown, splits)
    sizes = lines_frame(ALL_ROWS, [("", "n", np.where(shown, everyone[:, 0, ROWS], np.nan))])
    return pd.concat([sizes, *frames], ignore_index=True), withheld


def _large_enough(cell: np.ndarray, told: np.ndarray, splits: Sequence[np.ndarray]) -> np.ndarray:
    """Mark the columns in which one cell has enough patients to be described, also after subtraction."""
    shown = np.zeros(len(cell), bool)
    for columns in splits:
        sizes = np.where(told | (np.arange(len(cell)) == 0), cell[:, PATIENTS], 0)
        shown[columns] = shown_parts(cell[columns, ROWS], sizes[columns])
    return shown


def _hidden(block: np.ndarray, shown: np.ndarray, splits: Sequence[np.ndarray]) -> np.ndarray:
    """Mark the hidden cells of one variable, (columns, cells)."""
    outcomes, sites = splits
    cells = np.where(shown[:, None, None], block, np.nan)
    cells[0] = block[0] if shown[0] else np.nansum(cells[sites[1:]], axis=0)
    by_site, by_outcome = (
        Cells(cells[part, :, ROWS], cells[part, :, PATIENTS]) for part in (sites, outcomes)
    )
    hidden = np.empty(block.shape[:2], bool)
    hidden[sites], hidden[outcomes] = hidden_cells(by_site, by_outcome)
    return np.asarray(hidden | ~shown[:, None])


Line = tuple[str, str, np.ndarray]
"""A level, a statistic, and its value in each column."""


def _of_categories(item: Described, counts: np.ndarray, rows: np.ndarray) -> Iterator[Line]:
    for key, label, count in zip(item.variable.levels, item.labels, counts.T, strict=True):
        if key == GAP:
            yield "", "missing", count
        elif key != OTHER or count[0] != 0:
            yield label, "count", count
            yield label, "percent", 100 * count / np.maximum(rows, 1)


def _of_number(variable: Variable, counts: np.ndarray, sums: np.ndarray, shown: np.ndarray) -> Iterator[Line]:
    known = np.where(shown, sums[:, ROWS], np.nan)
    mean = sums[:, SUM] / known
    variance = np.maximum(sums[:, SQUARES] - known * mean**2, 0) / (known - 1)
    yield "", "n", counts[:, 0]
    yield "", "mean", variable.centre + variable.scale * mean
    yield "", "sd", variable.scale * np.sqrt(variance)
    yield "", "missing", counts[:, 1]


def lines_frame(variable: str, lines: Any) -> pd.DataFrame:
    """Lay out one variable's lines, with a row for each column."""
    levels, statistics, values = zip(*lines, strict=True)
    columns = len(values[0])
    return pd.DataFrame(
        {
            "variable": variable,
            "level": np.repeat(levels, columns),
            "column": np.tile(np.arange(columns), len(values)),
            "statistic": np.repeat(statistics, columns),
            "value": np.concatenate(values),
        }
    )
