"""The queries behind a table's scaling without privacy, and the warnings that their answers allow."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedsim.clients.local_data import LocalData
from fedsim.clients.query import Query, Scope, listed_query
from fedsim.data.encoding.table_fitting import ByColumn
from fedsim.wording import listed

_APART = 5


@listed_query
@dataclass(frozen=True)
class ColumnRanges(Query):
    """Give a rounded range of each number, which leaves out its highest and lowest values."""

    name = "ranges"

    def run(self, local: LocalData, draws: np.random.Generator) -> ByColumn:
        assert local.table is not None
        return local.table.ranges(local.frame, local.least)

    @classmethod
    def allowance(cls, scope: Scope) -> int:
        return 1 if scope.family.cuts_outliers and not scope.private else 0

    @classmethod
    def disclosure(cls, scope: Scope) -> str:
        return "to find outliers, two round numbers between which nearly all values of each number lie"


@listed_query
@dataclass(frozen=True)
class ColumnSummaries(Query):
    """Summarise each column, without the values that lie far beyond its `usual` range."""

    usual: ByColumn

    name = "scaling"

    def run(self, local: LocalData, draws: np.random.Generator) -> ByColumn:
        assert local.table is not None
        summaries = local.table.summaries(local.frame, self.usual, local.groups, local.least)
        for name, summary in summaries.items():
            spellings = local.spellings.get(name, {})
            summary["spellings"] = {key: spellings.get(key, key) for key in summary.get("levels", ())}
        return summaries

    @classmethod
    def allowance(cls, scope: Scope) -> int:
        return 0 if scope.private else 1

    @classmethod
    def disclosure(cls, scope: Scope) -> str:
        return (
            "for scaling, each number's count, mean and sum of squares, whether a column has gaps, and the "
            "names and counts of the categories that enough rows have"
        )


def pooled_spellings(summaries: Sequence[ByColumn]) -> dict[str, dict[str, str]]:
    """Choose each category's spelling: that of the first site that names it."""
    return {
        name: {key: text for summary in summaries[::-1] for key, text in summary[name]["spellings"].items()}
        for name in summaries[0]
    }


def scaling_warnings(summaries: Sequence[ByColumn], sites: Sequence[str]) -> Iterator[str]:
    """Warn of columns that the sites seem to record in different ways."""
    for name in summaries[0]:
        by_site = {site: summary[name] for site, summary in zip(sites, summaries, strict=True)}
        yield from (_category_warnings if "levels" in by_site[sites[0]] else _number_warnings)(name, by_site)


def _category_warnings(name: str, by_site: Mapping[str, Mapping[str, Any]]) -> Iterator[str]:
    """Warn of a column whose categories are all rare, or have nothing in common between sites."""
    named = {site: set(summary["levels"]) for site, summary in by_site.items() if summary["levels"]}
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
            "spell them the same way."
        )


def _number_warnings(name: str, by_site: Mapping[str, Mapping[str, Any]]) -> Iterator[str]:
    """Warn of a numeric column that is missing, constant or in another unit at some site."""
    if never := [site for site, summary in by_site.items() if not summary["recorded"]]:
        yield f"Column '{name}' is never recorded at {listed(never)}. A model can tell the site from the gap."
    if far := [site for site, summary in by_site.items() if summary["recorded"] and not summary["count"]]:
        yield (
            f"All values of '{name}' at {listed(far)} lie far from those of the other sites, and are cut "
            "off. Check that all sites record it in one unit."
        )
    known = {site: summary for site, summary in by_site.items() if summary["count"] >= 20}
    spreads = {site: math.sqrt(summary["squares"] / summary["count"]) for site, summary in known.items()}
    means, widest = [summary["mean"] for summary in known.values()], max(spreads.values(), default=0)
    if widest > 0.5 and (stuck := [site for site in known if not spreads[site]]):  # Yes/no has at most 0.5.
        yield (
            f"Column '{name}' has one value in every row at {listed(stuck)}, and varies elsewhere. If that "
            "value stands for 'never recorded', name it in dataset.missing."
        )
    elif widest and (np.ptp(means) > _APART * widest or _in_other_units(means, list(spreads.values()))):
        site_means = listed([f"{summary['mean']:.3g} at {site}" for site, summary in known.items()])
        yield f"The mean of '{name}' is {site_means}. Check that all sites record it in one unit."


def _in_other_units(means: Sequence[float], spreads: Sequence[float]) -> bool:
    """Say whether the sites' means differ by a factor of over two, as between units.

    It judges only a measure that lies well away from zero at each site, as a height does.
    """
    steady = all(mean > 2 * spread for mean, spread in zip(means, spreads, strict=True))
    return steady and max(means) > 2 * min(means)
