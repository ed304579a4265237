"""One fold's explanations, and its rows of the stored tables."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from fedsim.analyses.explanations.explainer import FoldExplainer, FoldValues
from fedsim.stats.agreement import row_measures, summarise

Pair = tuple[np.ndarray, np.ndarray]


class Contest(NamedTuple):
    """A comparison and its floor: median distances by pair of seeds or by partition, and parts by feature."""

    distances: np.ndarray
    floors: np.ndarray
    parts: np.ndarray
    floor_parts: np.ndarray


def importance(values: np.ndarray) -> np.ndarray:
    return np.abs(values).mean(axis=0, dtype=np.float64)


class FoldExplanations:
    """`positions` and `clients` are those of the explained rows. It is kept until the last fold is done."""

    def __init__(self, explainer: FoldExplainer) -> None:
        self.index, self.features = explainer.fold.index, explainer.dataset.features
        self.positions = explainer.positions[explainer.explained]
        self.clients = explainer.clients[explainer.explained]
        self.test_rows = pd.DataFrame({"row_id": explainer.ids, "client": explainer.clients})
        self.floor_rows, self.background_rows = len(explainer.sampled), len(explainer.background)
        self.scenarios: dict[str, FoldValues] = {}
        self.contests: dict[str, Contest] = {}
        self.tables: dict[str, list[pd.DataFrame]] = defaultdict(list)
        self.warnings: list[str] = []

    def add(self, file: str, rows: pd.DataFrame, **constants: object) -> None:
        """Rows for a table, after the fold and other columns that are the same for all of them."""
        leading = pd.DataFrame({"fold": self.index, **constants}, index=rows.index)
        self.tables[file].append(pd.concat([leading, rows], axis="columns"))

    def add_importance(self, source: str, importances: np.ndarray, **more: float) -> None:
        rows = pd.DataFrame({"feature": self.features, "importance": importances, **more})
        self.add("importance.csv", rows, source=source)

    def add_agreement(self, comparison: str, places: np.ndarray, pairs: Sequence[Pair]) -> None:
        """`pairs` holds the two explanations of each replicate. Their summaries are averaged."""
        about = self.test_rows.iloc[places].reset_index(drop=True)
        measures = [row_measures(*pair) for pair in pairs]
        for replicate, own in enumerate(measures):
            rows = pd.concat([about, own], axis="columns")
            self.add("row_agreement.parquet", rows, comparison=comparison, replicate=replicate)
        by_metric = pd.concat(map(summarise, measures)).groupby("metric", sort=False, as_index=False)
        averaged = by_metric.agg({"mean": "mean", "median": "mean", "rows": "max"})
        self.add("agreement.csv", averaged, comparison=comparison)
