"""A table's encoder without privacy, from each site's counts and sums. No single value is among them."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from fedsim.clients.local_data import LocalData
from fedsim.clients.query import Query, Scope, listed_query
from fedsim.data.encoding.table_encoder import OneHot, Part, Scaled, TableEncoder
from fedsim.data.encoding.table_fitting import TablePreparation
from fedsim.data.limits import MAX_LEVELS
from fedsim.data.tables.cells import Column
from fedsim.data.tables.outliers import outliers
from fedsim.wording import listed

Summary = dict[str, dict[str, Any]]
"""One site's, by column."""
_LIMIT = 10.0
"""In SDs. A simulation cuts outliers off at the other rows' range, which is two patients' values."""
_APART = 5


@listed_query
@dataclass(frozen=True)
class ColumnSummaries(Query):
    """Summarise each column. A category is named only if the client's `least` rows, or groups, have it."""

    name = "scaling"

    def run(self, local: LocalData, draws: np.random.Generator) -> Summary:
        assert local.table is not None
        units = np.arange(len(local.train)) if local.groups is None else local.groups
        summary: Summary = {}
        for column in local.table.columns:
            cells: Any = local.train.x[column.name]
            if column.kind == "category":
                own = _levels(column, cells, units, local.spellings.get(column.name, {}), local.least)
            else:
                own = _moments(column.numbers(cells), local.table.cuts_outliers)
            summary[column.name] = {"gaps": bool(cells.isna().any()), **own}
        return summary

    @classmethod
    def allowance(cls, scope: Scope) -> int:
        return 0 if scope.private else 1

    @classmethod
    def disclosure(cls, scope: Scope) -> str:
        return (
            "for scaling, each number's count, mean and sum of squares, whether a column has gaps, and the "
            "names and counts of the categories that enough rows have"
        )


def _levels(
    column: Column, cells: pd.Series, units: np.ndarray, spellings: Mapping[str, str], least: int
) -> dict[str, Any]:
    codes, keys = column.categories(cells)
    counts = pd.Series(units).groupby(keys[codes]).agg(["size", "nunique"]).drop("", errors="ignore")
    named = counts["size"][counts["nunique"] >= least]
    return {
        "levels": {key: int(count) for key, count in named.items()},
        "spellings": {key: spellings.get(key, key) for key in named.index},
    }


def _moments(x: np.ndarray, cuts_outliers: bool) -> dict[str, Any]:
    known = x[~np.isnan(x)]
    known = known[~outliers(known)] if cuts_outliers else known
    mean = float(known.mean()) if known.size else 0.0
    return {"count": len(known), "mean": mean, "squares": float(np.sum((known - mean) ** 2))}


def pooled_encoder(preparation: TablePreparation, summaries: Sequence[Summary]) -> TableEncoder:
    """Sums are taken in the order of the sites, so that the bits do not depend on who replies first."""
    parts: list[Part] = []
    for column in preparation.columns:
        own = [each[column.name] for each in summaries]
        gaps = any(each["gaps"] for each in own)
        if column.kind != "category":
            parts.append(_scaled(column, own, gaps, preparation.cuts_outliers))
            continue
        counts = sum((Counter(each["levels"]) for each in own), Counter[str]())
        declared = getattr(preparation.public.get(column.name), "levels", ())
        named = dict.fromkeys([*(key for key, _ in counts.most_common()), *filter(None, declared)])
        levels = [*[""] * (gaps or not named), *named][:MAX_LEVELS]
        parts.append(OneHot(column, tuple(sorted(levels))))
    return TableEncoder(tuple(parts))


def _scaled(column: Column, sites: Sequence[Mapping[str, Any]], gaps: bool, cuts_outliers: bool) -> Scaled:
    if not (count := sum(each["count"] for each in sites)):
        return Scaled(column, 0.0, 1.0, limit=0.0, flag=gaps)
    mean = sum(each["count"] * each["mean"] for each in sites) / count
    spread = math.sqrt(
        sum(each["squares"] + each["count"] * (each["mean"] - mean) ** 2 for each in sites) / count
    )
    scale = spread if spread > 1e-12 * abs(mean) else 1.0
    return Scaled(column, mean, scale, _LIMIT if cuts_outliers else Scaled.limit, gaps)


def pooled_spellings(summaries: Sequence[Summary]) -> dict[str, dict[str, str]]:
    """The first site's that names a category."""
    return {
        name: {key: text for each in summaries[::-1] for key, text in each[name].get("spellings", {}).items()}
        for name in summaries[0]
    }


def scaling_warnings(summaries: Sequence[Summary], sites: Sequence[str]) -> Iterator[str]:
    """Signs that the sites do not record a column alike."""
    for name in summaries[0]:
        own = {site: each[name] for site, each in zip(sites, summaries, strict=True)}
        yield from (_of_categories if "levels" in own[sites[0]] else _of_numbers)(name, own)


def _of_categories(name: str, own: Mapping[str, Mapping[str, Any]]) -> Iterator[str]:
    named = {site: set(each["levels"]) for site, each in own.items() if each["levels"]}
    if not named:
        yield (
            f"No category of '{name}' is common enough at any site to be named, so the model cannot tell "
            "them apart. dataset.bounds can list them."
        )
    apart = [
        site for site in named if not any(named[site] & named[other] for other in named if other != site)
    ]
    if apart and len(named) > 1:
        yield (
            f"The categories of '{name}' at {listed(apart)} occur at no other site. If they mean the same, "
            "spell them alike."
        )


def _of_numbers(name: str, own: Mapping[str, Mapping[str, Any]]) -> Iterator[str]:
    if never := [site for site, each in own.items() if not each["count"]]:
        yield f"Column '{name}' is never recorded at {listed(never)}. A model can tell the site from the gap."
    known = {site: each for site, each in own.items() if each["count"] >= 20}
    spreads = {site: math.sqrt(each["squares"] / each["count"]) for site, each in known.items()}
    means, widest = [each["mean"] for each in known.values()], max(spreads.values(), default=0)
    if widest > 0.5 and (stuck := [site for site in known if not spreads[site]]):  # Yes/no has at most 0.5.
        yield (
            f"Column '{name}' has one value in every row at {listed(stuck)}, and varies elsewhere. If that "
            "value stands for 'never recorded', name it in dataset.missing."
        )
    elif widest and (np.ptp(means) > _APART * widest or _in_other_units(means, list(spreads.values()))):
        told = listed([f"{each['mean']:.3g} at {site}" for site, each in known.items()])
        yield f"The mean of '{name}' is {told}. Check that all sites record it in one unit."


def _in_other_units(means: Sequence[float], spreads: Sequence[float]) -> bool:
    """For a measure that lies well away from zero at each site, as a height does."""
    steady = all(mean > 2 * spread for mean, spread in zip(means, spreads, strict=True))
    return steady and max(means) > 2 * min(means)
