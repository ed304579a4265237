"""The query by which a hub compares the sites' units, in a study without privacy."""

import math
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from fedsim.clients.local_data import LocalData
from fedsim.clients.query import Query, Scope, listed_query
from fedsim.data.tables.site_units import Magnitude
from fedsim.stats.censoring import EVENT
from fedsim.tasks.regression import Regression
from fedsim.tasks.survival import Survival


@listed_query
@dataclass(frozen=True)
class Magnitudes(Query):
    """Give the rough size of each numeric column, and of a target that is a number or a time."""

    name = "magnitudes"

    def run(self, local: LocalData, draws: np.random.Generator) -> dict[str, Any]:
        assert local.table is not None
        columns = [column for column in local.table.columns if column.kind == "number"]
        answer = {
            column.name: _rounded(column.numbers(local.frame[column.name]), local) for column in columns
        }
        if isinstance(local.task, Regression):
            answer[local.task.target] = _rounded(local.train.y, local)
        elif isinstance(local.task, Survival):
            answer[local.task.target] = _rounded(local.train.y[:, 0], local, local.train.y[:, 1] == EVENT)
        return answer

    @classmethod
    def allowance(cls, scope: Scope) -> int:
        return 1 if scope.dataset.at_sites and scope.fold == 0 and not scope.private else 0

    @classmethod
    def disclosure(cls, scope: Scope) -> str:
        rate = ", and the rate of events" if isinstance(scope.dataset.task, Survival) else ""
        return (
            "to compare units, the rounded mean and SD of each number's logarithm, the rough share of its "
            f"commonest value{rate}"
        )


def _rounded(numbers: np.ndarray, local: LocalData, events: np.ndarray | None = None) -> dict[str, Any]:
    """Measure a column so coarsely that no row shows, and leave out what too few rows or groups have."""
    units = np.arange(len(numbers)) if local.groups is None else local.groups

    def enough(rows: np.ndarray) -> bool:
        return len(np.unique(units[rows])) >= local.least

    if not enough(~np.isnan(numbers)):
        return {"rows": 0}
    figures = asdict(Magnitude.of(numbers, events if events is not None and enough(events == 1) else None))
    coarse = {"rows": figures.pop("rows"), "top_share": math.floor(10 * figures.pop("top_share")) / 10}
    if not (enough(np.nan_to_num(numbers) != 0) and math.isfinite(figures["error"])):
        return coarse
    coarse["log_mean"] = round(figures.pop("log_mean"), 2)
    return coarse | {key: float(f"{value:.2g}") for key, value in figures.items() if math.isfinite(value)}
