"""The queries behind a table's scaling without privacy, and the warnings that their answers allow."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from fedsim.clients.local_data import LocalData
from fedsim.clients.query import Query, Scope, listed_query
from fedsim.data.encoding.table_fitting import ByColumn
from fedsim.wording import listed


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
        """Summarise each column, and add how this client spells each category."""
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
    """Tell of the columns that the model cannot use at some site, or at all."""
    for name in summaries[0]:
        by_site = {site: summary[name] for site, summary in zip(sites, summaries, strict=True)}
        if "levels" in by_site[sites[0]]:
            if not any(summary["levels"] for summary in by_site.values()):
                yield (
                    f"No category of '{name}' is common enough at any site to be named, so the model cannot "
                    "tell them apart. dataset.bounds can list them."
                )
            continue
        if never := [site for site, summary in by_site.items() if not summary["recorded"]]:
            yield f"Column '{name}' is never recorded at {listed(never)}, which a model can tell by the gap."
        if far := [site for site, summary in by_site.items() if summary["recorded"] and not summary["count"]]:
            yield f"All values of '{name}' at {listed(far)} lie far from the other sites', and are cut off."
