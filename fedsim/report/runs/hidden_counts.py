"""The counts that a run's Table 1 hides, which the report's other tables must not give back."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pandas as pd

from fedsim.data.tables.cells import canonical
from fedsim.results import Run
from fedsim.stats.suppression import SMALLEST_CELL


class HiddenCounts:
    """Says which other counts may stand beside a run's exact Table 1. Without one, all may.

    Table 1 hides a small cell and others that protect it, so it decides for a whole column at a time.
    """

    def __init__(self, run: Run) -> None:
        by_site, self._by_outcome = _counts(run, "table_one"), _counts(run, "table_one_by_outcome")
        self._overall, self._at_sites = by_site[by_site["client"].isna()], by_site.dropna(subset="client")
        self._outcome = list(by_site["variable"].unique()[1:2])  # It follows the number of rows.
        self._fit: Mapping[str, Any] = run.summary.get("coefficients", {})
        self._left_out = self._fit.get("rows_with_gaps", 0) * (self._fit.get("missing") == "complete")

    @property
    def of_outcomes_by_site(self) -> bool:
        """Whether a site's count of an outcome is hidden."""
        return bool(np.isnan(_of(self._at_sites, self._outcome)).any())

    @property
    def of_the_fit(self) -> set[str]:
        """Those of a GLM's `rows`, `events` and `rows_with_gaps` that must stay off the page."""
        hidden, gaps = set[str](), self._overall["value"][self._overall["statistic"] == "missing"]
        if gaps.isna().any() and self._fit.get("rows_with_gaps"):
            hidden |= {"rows_with_gaps", "rows", "events"} if self._left_out else {"rows_with_gaps"}
        rows, events = (self._fit.get(name, np.nan) for name in ("rows", "events"))
        if self._gives_away(_of(self._overall, self._outcome), np.array([events, rows - events])):
            hidden.add("events")
        return hidden

    def of_terms(self, columns: Collection[str], rows: np.ndarray, events: np.ndarray) -> set[str]:
        """Those of `rows` and `events` that must stay off the page, for a GLM's lines on these columns."""
        of_the_fit = self.of_the_fit
        if "rows" in of_the_fit or self._gives_away(_of(self._overall, columns), rows):
            return {"rows", "events"}
        by_outcome = _of(self._by_outcome, columns)
        if "events" in of_the_fit or self._gives_away(by_outcome, np.append(events, rows - events)):
            return {"events"}
        return set()

    def _gives_away(self, cells: np.ndarray, counts: np.ndarray) -> bool:
        """Say whether a cell is hidden, or less a count of complete rows could leave a few patients."""
        left = cells[:, None] - counts
        return bool(np.isnan(cells).any() or (self._left_out and ((left > 0) & (left < SMALLEST_CELL)).any()))


def _counts(run: Run, name: str) -> pd.DataFrame:
    """Read the exact counts of one of Table 1's files. A hidden `value` is NaN."""
    table = run.table(name)
    if table is None or ("low" in table and "exact" not in table):
        return pd.DataFrame(columns=["variable", "client", "statistic", "value"])
    table = table.assign(value=table.get("exact", table["value"]))
    return table[table["statistic"].isin(("n", "count", "missing"))]


def _of(counts: pd.DataFrame, columns: Collection[str]) -> np.ndarray:
    keys = {canonical(str(column)) for column in columns}
    names = [name for name in counts["variable"].unique() if canonical(str(name)) in keys]
    return counts["value"][counts["variable"].isin(names)].to_numpy(np.float64)
