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
    """The first site's that names a category."""
    return {
        name: {key: text for each in summaries[::-1] for key, text in each[name]["spellings"].items()}
        for name in summaries[0]
    }


def scaling_warnings(summaries: Sequence[ByColumn], sites: Sequence[str]) -> Iterator[str]:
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
    if never := [site for site, each in own.items() if not each["recorded"]]:
        yield f"Column '{name}' is never recorded at {listed(never)}. A model can tell the site from the gap."
    if far := [site for site, each in own.items() if each["recorded"] and not each["count"]]:
        yield (
            f"All values of '{name}' at {listed(far)} lie far from those of the other sites, and are cut "
            "off. Check that all sites record it in one unit."
        )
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
