"""A study's noised sums as they are stored, and the scores of all sites, of each, and within sites."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from fedsim.analyses.scores.parts import Bins, Part
from fedsim.analyses.scores.private.bins import Law
from fedsim.analyses.scores.private.estimates import (
    CLEAR_SDS,
    Binned,
    NoisedSums,
    Pairs,
    added,
    common_slope,
    estimate,
)
from fedsim.analyses.scores.private.tallies import Tally, ValueTally, tally_from_json, tally_to_json
from fedsim.analyses.scores.score import BootstrapScore, Scores
from fedsim.analyses.scores.within_sites import mean_over_sites
from fedsim.data.subgroups import MISSING, OTHER
from fedsim.runtime.seeds import generator
from fedsim.stats.intervals import Z95, Estimate
from fedsim.tasks.metrics import AUROC, C_INDEX, SLOPE, Metric
from fedsim.types import FEDERATED

_ROWS_WORTH_THE_NOISE = 30
"""A site with fewer test rows for each SD of its noise adds more error to a total than it takes away."""
_MOST_LEFT_OUT = 0.1
_POINTS = 10


@dataclass(frozen=True)
class FoldSums:
    """One fold's releases: by client, and any `joint` one of all clients whose noise was added once."""

    fold: int
    tally: Tally
    law: Law
    by_client: Mapping[int, NoisedSums]
    joint: NoisedSums | None = None
    by_subgroup: Mapping[tuple[str, str], NoisedSums] = field(default_factory=dict)
    """By column and subgroup, over all clients."""

    @cached_property
    def left_out(self) -> list[int]:
        """List the smallest clients, with up to a tenth of the rows, whose noise would swamp a total."""
        if self.joint:
            return []
        by_size = sorted(self.by_client.items(), key=lambda pair: pair[1].records)
        records = np.cumsum([sums.records for _, sums in by_size])
        return [
            client
            for (client, sums), so_far in zip(by_size, records, strict=True)
            if sums.records < _ROWS_WORTH_THE_NOISE * sums.noise_sd and so_far <= _MOST_LEFT_OUT * records[-1]
        ]

    @cached_property
    def total(self) -> NoisedSums:
        """The sums of all clients. Where they were released twice, each counts by its precision."""
        summed = added([sums for client, sums in self.by_client.items() if client not in self.left_out])
        if not self.joint:
            return summed
        weight = summed.noise_sd**2 / (summed.noise_sd**2 + self.joint.noise_sd**2)
        return added([self.joint, summed], [weight, 1 - weight])

    def about(self) -> dict[str, Any]:
        """Its entry in summary.json."""
        return {"fold": self.fold, "law": list(self.law), "tally": tally_to_json(self.tally)}

    def table(self) -> pd.DataFrame:
        """Its lines of noised_sums.csv."""
        releases: list[tuple[tuple[Any, ...], NoisedSums]] = [
            *(((client, None, None), sums) for client, sums in self.by_client.items()),
            *([((None, None, None), self.joint)] if self.joint else []),
            *(((None, *subgroup), sums) for subgroup, sums in self.by_subgroup.items()),
        ]
        lines = [
            (self.fold, *whose, sums.records, name, cell, value, sums.noise[name])
            for whose, sums in releases
            for name, values in sums.values.items()
            for cell, value in enumerate(values)
        ]
        columns = [
            "fold",
            "client",
            "column",
            "subgroup",
            "records",
            "statistic",
            "cell",
            "value",
            "noise_sd",
        ]
        return pd.DataFrame(lines, columns=columns).astype({"client": "Int64"})

    @classmethod
    def read(cls, about: Mapping[str, Any], table: pd.DataFrame) -> "FoldSums":
        """Rebuild one fold from its entry in summary.json, and noised_sums.csv."""
        table = table[table["fold"] == about["fold"]]
        by_client = {int(client): _read_sums(lines) for client, lines in table.groupby("client")}
        of_all = table[table["client"].isna() & table["column"].isna()]
        by_subgroup = {
            (str(column), str(name)): _read_sums(lines)
            for (column, name), lines in table.groupby(["column", "subgroup"], sort=False)
        }
        tally, joint = tally_from_json(about["tally"]), _read_sums(of_all) if len(of_all) else None
        return cls(about["fold"], tally, Law(*about["law"]), by_client, joint, by_subgroup)


def _read_sums(lines: pd.DataFrame) -> NoisedSums:
    by_name = {str(name): of_name for name, of_name in lines.groupby("statistic", sort=False)}
    return NoisedSums(
        {name: of_name["value"].to_numpy(float) for name, of_name in by_name.items()},
        {name: float(of_name["noise_sd"].iloc[0]) for name, of_name in by_name.items()},
        int(lines["records"].iloc[0]),
    )


@dataclass(frozen=True, eq=False)
class NoisedPart(Part):
    """A site's or a subgroup's private scores. Its `class_counts` are its other and its informative rows."""

    @property
    def informative(self) -> int:
        return int(self.class_counts[-1])

    @property
    def too_few(self) -> str:
        return "" if self.scores else "too few test rows for the noise"


@dataclass
class PrivateScores:
    """The federated model's scores from the noised sums of these `folds`, with their intervals."""

    folds: Sequence[FoldSums]
    task: str
    threshold: float
    _binned: dict[tuple[int, int], Binned] = field(default_factory=dict)

    def binned(self, client: int | None = None) -> dict[int, Binned]:
        """Work out, by fold, what the sums of one client give, or those of all."""
        by_fold, number = {}, 0 if client is None else client + 1
        for fold in self.folds:
            if sums := fold.total if client is None else fold.by_client.get(client):
                if (key := (fold.fold, number)) not in self._binned:
                    draws = generator(0, "private scores", *key)
                    self._binned[key] = estimate(fold.tally, fold.law, sums, self.threshold, draws)
                by_fold[fold.fold] = self._binned[key]
        return by_fold

    @cached_property
    def subgroups(self) -> dict[str, list[Part]]:
        """Score the subgroups that are large enough, by their column."""
        by_column: dict[str, list[Part]] = {}
        for number, (column, name) in enumerate(self.folds[0].by_subgroup):
            draws = generator(0, "private scores of subgroups", number)
            by_fold = {
                fold.fold: estimate(
                    fold.tally, fold.law, fold.by_subgroup[column, name], self.threshold, draws
                )
                for fold in self.folds
            }
            # These two are asked for in any case, and mostly hold nothing but noise.
            if (part := noised_part(name, self.task, by_fold)).scores or name not in (MISSING, OTHER):
                by_column.setdefault(column, []).append(part)
        return by_column

    @cached_property
    def clients(self) -> list[int]:
        return sorted({client for fold in self.folds for client in fold.by_client})

    @cached_property
    def overall(self) -> Scores:
        return _scores(self.binned())

    def part(self, name: str, client: int) -> NoisedPart:
        """Give one client's scores, if it is large enough for any."""
        return noised_part(name, self.task, self.binned(client))

    @cached_property
    def within_sites(self) -> Scores:
        """Average the scores of the sites that have any. A ranking is judged at all sites, however small."""
        by_site = [_scores(self.binned(client)) for client in self.clients]
        within = mean_over_sites([scores for scores in by_site if scores])
        ranking = C_INDEX if self.task == "survival" else AUROC
        if ranking in self.overall and (replicates := dict(self._ranked_within_sites())):
            guesses = {key: np.full(len(values), 0.5) for key, values in replicates.items()}
            units, events = self.overall[ranking].units, self.overall[ranking].events
            for metric, values in {ranking: replicates, ranking.guessing: guesses}.items():
                within[metric] = BootstrapScore(values, metric=metric, units=units, events=events)
        if isinstance(slope := within.get(SLOPE), BootstrapScore):
            within[SLOPE] = replace(slope, replicates=dict(self._slopes_within_sites()))
        return within

    def _slopes_within_sites(self) -> Iterator[tuple[tuple[int, int], np.ndarray]]:
        """Fit each fold's calibration slope over the sites that have scores."""
        for fold in self.folds:
            sites = [self.binned(client)[fold.fold] for client in fold.by_client]
            scored = [site for site in sites if SLOPE in site.scores]
            if scored and math.isfinite((slopes := common_slope(scored))[0]):
                yield (0, fold.fold), slopes

    def _ranked_within_sites(self) -> Iterator[tuple[tuple[int, int], np.ndarray]]:
        """Add up each fold's pairs within sites. A site counts by its rows, and less the more noise."""
        for fold in self.folds:
            weighted = [
                np.array(self.binned(client)[fold.fold].pairs) / (sums.records + 100 * sums.noise_sd**2)
                for client, sums in fold.by_client.items()
            ]
            pairs = Pairs(*np.sum(weighted, axis=0))
            if pairs.compared[0] > CLEAR_SDS * pairs.compared.std():
                values = pairs.concordance(
                    fold.tally.bins, generator(0, "private scores within sites", fold.fold)
                )
                yield (0, fold.fold), _in_range(AUROC, values)

    @property
    def cut_off(self) -> float:
        """Estimate the share of rows whose number or error was cut off; 0 unless the noise lets it show."""
        totals = [fold.total for fold in self.folds if isinstance(fold.tally, ValueTally)]
        count = sum(float(total.values["cut off"].sum()) for total in totals)
        noise_sd = math.hypot(*(total.noise["cut off"] for total in totals))
        return count / sum(total.records for total in totals) if count > 2 * noise_sd else 0.0


def _in_range(metric: Metric, values: np.ndarray) -> np.ndarray:
    """Shift replicates whose value the noise took outside the metric's range."""
    return np.asarray(values + np.clip(values[0], *metric.range) - values[0])


def _scores(by_fold: Mapping[int, Binned]) -> Scores:
    """Join the folds' replicates into scores. A score that gets no interval is not given."""
    scored = {fold: binned for fold, binned in by_fold.items() if binned.scores}
    scores = Scores()
    for metric in dict.fromkeys(metric for binned in scored.values() for metric in binned.scores):
        defined = {
            fold: binned
            for fold, binned in scored.items()
            if metric in binned.scores and math.isfinite(binned.scores[metric][0])
        }
        score = BootstrapScore(
            {(0, fold): _in_range(metric, binned.scores[metric]) for fold, binned in defined.items()},
            metric=metric,
            units=sum(binned.records for binned in defined.values()),
            events=sum(binned.events for binned in defined.values()),
        )
        if math.isfinite(score.variance):
            scores[metric] = score
    return scores


def noised_part(name: str, task: str, by_fold: Mapping[int, Binned]) -> NoisedPart:
    """Make the scores of one part of the test rows from its releases."""
    records, scores = sum(binned.records for binned in by_fold.values()), _scores(by_fold)
    events = int(np.clip(sum(binned.events for binned in by_fold.values()), 0, records))
    counts, curve = np.array([records - events, events]), calibration_points(list(by_fold.values()))
    if not scores:
        return NoisedPart(name, counts, {}, {}, task)
    return NoisedPart(name, counts, {FEDERATED: scores}, {FEDERATED: curve}, task)


def with_interval(replicates: np.ndarray) -> Estimate:
    """Give the first replicate, with a normal interval from the others' quartiles, which no outlier moves."""
    low, high = np.nanquantile(replicates[1:], [0.25, 0.75])
    value, half_width = float(replicates[0]), Z95 * float(high - low) / 1.349
    return Estimate(value, value - half_width, value + half_width)


def calibration_points(folds: Sequence[Binned]) -> Bins:
    """Give the mean prediction and the mean outcome in up to ten groups of the bins that are not empty."""
    kept = [binned.rows[0] > max(CLEAR_SDS * binned.rows_noise, 5) for binned in folds]
    if sum(map(np.count_nonzero, kept)) < 2:
        return []
    rows, predicted, observed = (
        np.hstack([getattr(binned, name)[:, bins] for binned, bins in zip(folds, kept, strict=True)])
        for name in ("rows", "predicted", "observed")
    )
    groups = np.array_split(np.argsort(predicted[0]), min(_POINTS, predicted.shape[1]))
    return [
        (
            float(np.average(predicted[0, bins], weights=rows[0, bins])),
            with_interval(observed[:, bins].sum(axis=1) / rows[:, bins].sum(axis=1)),
        )
        for bins in groups
    ]
