"""Splitters, which say for each fold which rows train and which test."""

from typing import Protocol

import numpy as np
import pandas as pd

from fedsim.data.dataset import Dataset
from fedsim.errors import SettingsError
from fedsim.runtime.seeds import Seed, generator
from fedsim.types import TEST, TRAIN, UNUSED, VALIDATION
from fedsim.validation import MOST_ROWS_IN_FOLDS

_SINGLE_SPLIT_PARTS = 5
STOPPING_SHARE = 0.1
"""Of the training rows, what `patience` holds out."""


class Splitter(Protocol):
    """A way to split a data set into folds."""

    @property
    def holds_clients_out(self) -> bool:
        """Whether a client may have test rows only. Such a client is scored, and never trains."""

    def __call__(self, dataset: Dataset, folds: int, draws: np.random.Generator, /) -> list[np.ndarray]:
        """For each fold, each row's split: TRAIN, TEST or UNUSED. No group has both of the first two."""


class RandomSplitter:
    """Stratified folds; or, for one fold, the publisher's split where there is one."""

    holds_clients_out = False

    def __call__(self, dataset: Dataset, folds: int, draws: np.random.Generator) -> list[np.ndarray]:
        """Split the rows into stratified folds. A single fold takes the data's own test rows, if any."""
        if folds == 1 and dataset.test is not None:
            return [_tested(dataset.test)]
        parts = _parts(folds)
        if sites := _real_sites(dataset, parts):
            places, seed = np.empty(len(dataset), int), _seed_of_sites(draws)
            for site, rows in enumerate(sites):
                places[rows] = _line_up_site(dataset, rows, site, seed)
            return [_tested(places % parts == fold) for fold in range(folds)]
        places, _ = _line_up(dataset, np.arange(len(dataset)), draws)
        units, word = places.max() + 1, dataset.unit_word
        if units < max(folds, 2):
            remedy = f"Use at most folds={units}." if units > 1 else "Choose another dataset.group_column."
            raise SettingsError(
                f"folds={folds} needs {max(folds, 2)} {word}, and there are {units}. {remedy}"
            )
        return [_tested(places % parts == fold) for fold in range(folds)]


class SiteSplitter:
    """Holds out whole sites.

    Each site is tested in one fold, and trains in the others. One fold tests a fifth of the sites.
    """

    holds_clients_out = True

    def __call__(self, dataset: Dataset, folds: int, draws: np.random.Generator) -> list[np.ndarray]:
        """Share the sites among folds of about equal size."""
        assert dataset.sites is not None
        parts = folds_of_sites(np.bincount(dataset.sites), folds, draws)
        return [_tested(parts[dataset.sites] == fold) for fold in range(folds)]


def folds_of_sites(sizes: np.ndarray, folds: int, draws: np.random.Generator) -> np.ndarray:
    """Give the fold that tests each site. With one fold, most sites get a number that no fold has."""
    if folds > len(sizes):
        raise SettingsError(
            f"With split=site, folds={folds} needs as many sites, and there are {len(sizes)}. Use at most "
            f"folds={len(sizes)}."
        )
    held = np.zeros(folds if folds > 1 else min(_SINGLE_SPLIT_PARTS, len(sizes)), int)
    names, parts = draws.permutation(len(held)), np.empty(len(sizes), int)
    # From the largest down, each site joins the part that has the fewest rows.
    for site in np.lexsort((draws.permutation(len(sizes)), -sizes)):
        parts[site] = names[held.argmin()]
        held[held.argmin()] += sizes[site]
    return parts


class TimeSplitter:
    """Trains on earlier rows, and tests on later ones.

    The later half is cut into one period a fold, which trains on all that came before it.

    One fold tests the last fifth. Rows of one time stay together, and a group that trains is not tested.
    """

    holds_clients_out = True

    def __call__(self, dataset: Dataset, folds: int, draws: np.random.Generator) -> list[np.ndarray]:
        """Make a fold for each period. A group that trains is not tested."""
        times = np.arange(len(dataset)) if dataset.times is None else dataset.times
        shares = (
            0.5 + np.arange(folds) / (2 * folds) if folds > 1 else np.array([1 - 1 / _SINGLE_SPLIT_PARTS])
        )
        periods = np.searchsorted(np.sort(times)[(shares * len(times)).astype(int)], times, side="right")
        splits = []
        for fold in range(folds):
            train, test = periods <= fold, periods == fold + 1
            if dataset.groups is not None:
                test &= ~np.isin(dataset.groups, dataset.groups[train])
            if not (train.any() and test.any()):
                raise SettingsError(
                    f"With split=time and folds={folds}, a fold has no "
                    f"{'test' if train.any() else 'training'} rows: there are too few different times, or no "
                    "group is new in its period. Use fewer folds, or a finer dataset.time_column."
                )
            splits.append(np.select([train, test], [TRAIN, TEST], UNUSED).astype(np.int8))
        return splits


SPLITTERS: dict[str, Splitter] = {"random": RandomSplitter(), "site": SiteSplitter(), "time": TimeSplitter()}


def training_share(folds: int) -> float:
    """Give the share of the rows that train in each of so many random folds."""
    return 1 - 1 / _parts(folds) if folds else 1.0


def _parts(folds: int) -> int:
    """Count the equal parts of the rows, of which each fold tests one."""
    return folds if folds > 1 else _SINGLE_SPLIT_PARTS


def _tested(rows: np.ndarray) -> np.ndarray:
    """Make a split in which the marked rows are TEST, and all others TRAIN."""
    return np.where(rows, TEST, TRAIN).astype(np.int8)


def _require_room(rows: int, folds: int) -> None:
    """Refuse more folds than fit in memory, where each has a split and a client for every row."""
    if rows * folds > MOST_ROWS_IN_FOLDS:
        raise SettingsError(
            f"folds={folds} of {rows:,} rows is above the limit of {MOST_ROWS_IN_FOLDS:,} for folds x rows. "
            f"Use at most folds={MOST_ROWS_IN_FOLDS // rows}."
        )


def split_folds(
    dataset: Dataset, folds: int, validation: float, seed: int, splitter: Splitter = SPLITTERS["random"]
) -> list[np.ndarray]:
    """For each fold, the split of each row. The `validation` share comes from the training rows alone."""
    _require_room(len(dataset), folds)
    splits = splitter(dataset, folds, generator(seed, "folds"))
    if validation:
        for fold, split in enumerate(splits):
            draws = generator(seed, "validation", fold)
            split[_validation_rows(dataset, split, validation, draws)] = VALIDATION
    return splits


def split_own_rows(dataset: Dataset, site: int, folds: int, seed: int) -> list[np.ndarray]:
    """Split the rows of the real site with this number, just as a simulation of all sites' rows does."""
    _require_room(len(dataset), folds)
    places = _line_up_site(dataset, np.arange(len(dataset)), site, _seed_of_sites(generator(seed, "folds")))
    parts = _parts(folds)
    return [_tested(places % parts == fold) for fold in range(folds)]


def _real_sites(dataset: Dataset, parts: int) -> list[np.ndarray]:
    """Each site's rows, if the data are a table whose sites could each split their own. Else none."""
    if dataset.sites is None or dataset.kind != "table":
        return []
    sites = np.split(np.argsort(dataset.sites, kind="stable"), np.bincount(dataset.sites).cumsum()[:-1])
    units = np.arange(len(dataset)) if dataset.groups is None else dataset.groups
    return sites if all(len(np.unique(units[rows])) >= parts for rows in sites) else []


def _seed_of_sites(draws: np.random.Generator) -> int:
    """Draw the seed from which each site orders its own rows."""
    return int(draws.integers(2**62))


def _line_up_site(dataset: Dataset, rows: np.ndarray, site: int, seed: int) -> np.ndarray:
    """Give each row's place as `_line_up` does, but from nothing except one site's own rows.

    Each site starts one place later, so that no fold gets all the rows that are left over.
    """
    units = pd.factorize(rows if dataset.groups is None else dataset.groups[rows])[0]
    _, first, sizes = np.unique(units, return_index=True, return_counts=True)
    strata = dataset.task.strata(dataset.targets[rows])[first]
    order = np.lexsort((generator(seed, "a site's folds", site).permutation(len(first)), -sizes, strata))
    return np.asarray(np.argsort(order)[units] + site)


def split_by_position(records: int, folds: int, seed: Seed) -> list[np.ndarray]:
    """Split records into folds at random, without looking at any value."""
    _require_room(records, folds)
    parts = generator(seed, "folds").permutation(records) % _parts(folds)
    return [_tested(parts == fold) for fold in range(folds)]


def _line_up(dataset: Dataset, rows: np.ndarray, draws: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Order the groups (or rows) for stratified sampling. Give each row's place, and where each site begins.

    The order is by site, class and size, and is random otherwise, so every k-th place is a stratified sample.
    Unlike scikit-learn's splitters, this takes strata of any size and a million groups.
    """
    groups = rows if dataset.groups is None else dataset.groups[rows]
    _, first, unit, sizes = np.unique(groups, return_index=True, return_inverse=True, return_counts=True)
    sites = np.zeros(len(first), int) if dataset.sites is None else dataset.sites[rows[first]]
    order = np.lexsort((draws.permutation(len(first)), -sizes, dataset.strata[rows[first]], sites))
    return np.argsort(order)[unit], np.unique(sites[order], return_index=True)[1]


def _validation_rows(
    dataset: Dataset, split: np.ndarray, share: float, draws: np.random.Generator
) -> np.ndarray:
    """Choose a stratified `share` of the training rows to hold out for validation."""
    rows = np.flatnonzero(split == TRAIN)
    places, site_starts = _line_up(dataset, rows, draws)
    evenly_spaced = np.floor((places + 1) * share + 0.45) > np.floor(places * share + 0.45)
    # A site's first place stays in training, so that no site is left without.
    held = evenly_spaced & ~np.isin(places, site_starts)
    if not held.any():
        raise SettingsError(
            f"{len(rows)} training rows are too few to hold {100 * share:g}% out for validation or early "
            "stopping. Use patience=null, with validation=0 or a larger share."
        )
    return rows[held]
