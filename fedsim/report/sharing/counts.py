"""Which names and scores of a simulation rest on enough patients.

A unit is a row or, where rows are grouped, a group. A part is a fold's, a client's or a subgroup's test rows.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pandas as pd

from fedsim.results import Run
from fedsim.stats.censoring import EVENT
from fedsim.stats.support import units_off_the_mode

FEWEST = 5
"""No name, coefficient or score in a copy rests on fewer units."""
HIDDEN = -1


class Patients:
    """A simulation's rows, from its assignments.parquet."""

    def __init__(self, run: Run) -> None:
        table = run.table("assignments")
        assert table is not None
        survival, outcome = run.summary.get("task") == "survival", table["label"]
        if survival:  # Its scores tell how many had the event by the horizon.
            outcome = ((table["event"] == EVENT) & (table["label"] <= run.summary["horizon"])).astype(int)
        self._table = table.assign(unit=table["group" if "group" in table else "row_id"], outcome=outcome)
        self._two_outcomes = survival or len(run.summary["classes"]) == 2

    def split(self, name: str) -> pd.DataFrame:
        """The rows of one split, in all folds."""
        return self._table[self._table["split"] == name]

    def common(self, column: str) -> set[int]:
        """The clients, or the labels, that enough units have."""
        units = self._table.groupby(column)["unit"].nunique()
        return set(units.index[units >= FEWEST])

    def clients_with_a_rare_class(self) -> set[int]:
        """The clients at which some class has a few units, but not enough."""
        units = self._table.groupby(["client", "label"])["unit"].nunique()
        return set(units[units < FEWEST].index.get_level_values("client"))

    @cached_property
    def rows_of_too_few(self) -> int:
        """The most rows that too few units can hold. Any more rows, whichever they are, are enough."""
        sizes = self._table.drop_duplicates("row_id")["unit"].value_counts()
        return int(sizes.nlargest(FEWEST - 1).sum())

    def can_be_scored(self, rows: pd.DataFrame) -> bool:
        """Whether enough of these rows differ in outcome. A score of rows with one outcome tells it of each.

        Only folds with several outcomes count, since AUROC and the C-index are means over just those.
        """
        rows = rows[rows.groupby("fold")["outcome"].transform("nunique") > 1]
        return units_off_the_mode(rows["outcome"].to_numpy(), rows["unit"].to_numpy()) >= FEWEST

    def outcomes(self, rows: pd.DataFrame) -> list[np.ndarray]:
        """A mask for each outcome whose count the scores give away."""
        return [(rows["outcome"] == outcome).to_numpy() for outcome in (0, 1)] if self._two_outcomes else []


class ScoredParts:
    """Chooses the parts that get scores, so that no sum or difference of scores isolates a few units.

    Most scores are means over rows, so the total less the parts that are shown gives the parts that are not.
    A subgroup less a client with nearly the same rows does the like. Each choice therefore allows for the
    total and for all earlier choices.
    """

    def __init__(self, patients: Patients) -> None:
        self._patients, self._rows = patients, patients.split("test")
        self._shown = [np.zeros(len(self._rows), np.int64)]
        self.has_total = patients.can_be_scored(self._rows) and self._is_safe(self._shown)

    def show_all(self, column: str) -> bool:
        """Show every part by this column if that is safe, and else none. Returns which it was."""
        parts = self._candidates(column)
        shown = [*self._shown, self._codes(column, parts)]
        if len(parts) < self._rows[column].nunique() or not self._is_safe(shown):
            return False
        self._shown = shown
        return True

    def show_largest(self, column: str) -> list:
        """Show as many of the largest parts by this column as is safe, and return their values."""
        parts = self._candidates(column)
        safe, unsafe, trying = 0, len(parts) + 1, len(parts)
        while unsafe - safe > 1:
            if self._is_safe([*self._shown, self._codes(column, parts[:trying])]):
                safe = trying
            else:
                unsafe = trying
            trying = (safe + unsafe) // 2
        self._shown.append(self._codes(column, parts[:safe]))
        return parts[:safe]

    def _candidates(self, column: str) -> list:
        """The parts that could be scored by themselves, the largest first."""
        parts = self._rows.groupby(column, observed=True)
        sizes = {value: len(rows) for value, rows in parts if self._patients.can_be_scored(rows)}
        return sorted(sizes, key=lambda value: -sizes[value])

    def _codes(self, column: str, parts: list) -> np.ndarray:
        return pd.Index(parts, dtype=object).get_indexer(pd.Index(self._rows[column], dtype=object))

    def _is_safe(self, shown: Sequence[np.ndarray]) -> bool:
        return not isolates_few(shown, self._rows["unit"].to_numpy(), self._patients.outcomes(self._rows))


def isolates_few(breakdowns: Sequence[np.ndarray], units: np.ndarray, outcomes: Sequence[np.ndarray]) -> bool:
    """Whether some combination of the parts' sums may cover under FEWEST units, in all or of an outcome.

    Each breakdown has each row's part from 0, or HIDDEN. Regress on the parts' indicators: if a combination
    is zero outside some rows, the leverages of those rows add up to at least 1. So there is none if the
    FEWEST - 1 units of most leverage stay below 1. The test errs only towards withholding.
    """
    ranks = set()
    for rows in (np.ones(len(units), bool), *outcomes):
        leverages, rank = _leverages([codes[rows] for codes in breakdowns], units[rows])
        if leverages.nlargest(FEWEST - 1).sum() > 1 - 1e-6:
            return True
        ranks.add(rank)
    # A lower rank among one outcome's rows means that some combination covers none of them.
    return len(ranks) > 1


def _leverages(breakdowns: Sequence[np.ndarray], units: np.ndarray) -> tuple[pd.Series, int]:
    """Each unit's leverage in a regression on the parts' indicators, and the rank of those."""
    # A unit's rows count once in each set of parts, so that a frequent visitor weighs no more than others.
    distinct = pd.DataFrame(np.column_stack([units, *breakdowns])).drop_duplicates().to_numpy()
    units, size, indicators = distinct[:, 0], 1, []  # Indicator 0 collects the hidden rows, and is dropped.
    for codes in distinct[:, 1:].T:
        indicators.append(np.where(codes == HIDDEN, 0, codes + size))
        size += codes.max(initial=HIDDEN) + 1
    pairs = [(first, second) for first in indicators for second in indicators]
    gram = np.zeros((size, size))
    for pair in pairs:
        np.add.at(gram, pair, 1)
    gram[0] = gram[:, 0] = 0
    values, vectors = np.linalg.eigh(gram)
    kept = values > 1e-11 * values.max()
    inverse = (vectors[:, kept] / values[kept]) @ vectors[:, kept].T
    by_row = np.sum([inverse[pair] for pair in pairs], axis=0)
    return pd.Series(by_row).groupby(units).sum(), int(kept.sum())
