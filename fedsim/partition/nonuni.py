"""Sizes and class mixes drawn from Dirichlet distributions."""

from dataclasses import dataclass

import numpy as np

from fedsim import validation
from fedsim.errors import SettingsError
from fedsim.partition.counts import apportion, hand_out
from fedsim.types import TEST, TRAIN, VALIDATION

MIN_ROWS, MIN_CLASS_ROWS = 200, 20
_SHARES = {TRAIN: ("training", 1, 1), TEST: ("test", 5, 4)}  # the test minimums are a fifth and a quarter
_FITTING_STEPS = 200


@dataclass(frozen=True)
class NonUni:
    """Clients of unequal sizes and class mixes. A smaller alpha makes them more unequal.

    Each client gets at least `min_rows` training rows, and `min_class_rows` in each of two classes. Left at
    None, these are 200 and 20, scaled down where the data are too few. Nothing is drawn again: rows are
    moved until the minimums hold, so the time is bounded for any alpha.
    """

    alpha_size: float = 0.8
    alpha_class: float = 0.8
    separate_test_draw: bool = False
    min_rows: int | None = None
    min_class_rows: int | None = None

    def __post_init__(self) -> None:
        validation.number("partition.alpha_size", self.alpha_size)
        validation.number("partition.alpha_class", self.alpha_class)
        validation.flag("partition.separate_test_draw", self.separate_test_draw)
        if self.min_rows is not None:
            validation.whole("partition.min_rows", self.min_rows)
        if self.min_class_rows is not None:
            validation.whole("partition.min_class_rows", self.min_class_rows, least=0)

    def __call__(
        self,
        labels: np.ndarray,
        splits: np.ndarray,
        sites: np.ndarray | None,
        clients: int,
        generator: np.random.Generator,
    ) -> np.ndarray:
        """Draw each split's counts by client and class, and assign the rows."""
        totals = [np.bincount(labels[splits == split], minlength=labels.max() + 1) for split in range(3)]
        train = self._counts(TRAIN, totals[TRAIN], clients, None, generator)
        like = None if self.separate_test_draw else train
        test = self._counts(TEST, totals[TEST], clients, like, generator)
        held_out = apportion(train, totals[VALIDATION])
        owners = np.empty(len(labels), np.int64)
        for split, counts in ((TRAIN, train), (TEST, test), (VALIDATION, held_out)):
            owners[splits == split] = hand_out(labels[splits == split], counts, generator)
        return owners

    def _counts(
        self,
        split: int,
        totals: np.ndarray,
        clients: int,
        like: np.ndarray | None,
        generator: np.random.Generator,
    ) -> np.ndarray:
        """One split's rows by client and class, in the proportions of `like` or of a new draw."""
        if not totals.any():
            return np.zeros((clients, len(totals)), np.int64)
        least = self._least_rows(split, int(totals.sum()), clients)
        weights = self._draw(totals, clients, least, generator) if like is None else like
        floors = self._class_floors(split, totals, weights)
        counts = apportion(weights, totals)
        _lift_classes(counts, floors)
        _lift_sizes(counts, floors, np.maximum(least, floors.sum(axis=1)))
        return counts

    def _least_rows(self, split: int, rows: int, clients: int) -> int:
        """The fewest rows that a client may have in this split."""
        word, divisor, _ = _SHARES[split]
        if self.min_rows is None:
            # At most half of the rows are tied up, so that the sizes can still differ.
            return min(MIN_ROWS // divisor, max(rows // (2 * clients), 1), rows // clients)
        least = self.min_rows // divisor
        if least * clients > rows:
            raise SettingsError(
                f"partition.min_rows={self.min_rows} asks for {least} {word} rows at each of {clients} "
                f"clients, and there are {rows}. Use at most "
                f"partition.min_rows={max(rows // clients * divisor, 1)}, or fewer clients, or null to let "
                "it scale down."
            )
        return least

    def _draw(
        self, totals: np.ndarray, clients: int, least: int, generator: np.random.Generator
    ) -> np.ndarray:
        """Drawn sizes and mixes, fitted to the classes' totals by iterative proportional fitting."""
        [shares] = _dirichlet(self.alpha_size, clients, 1, generator)
        sizes = np.maximum(least + shares * (totals.sum() - least * clients), 1e-9)
        weights = _dirichlet(self.alpha_class, len(totals), clients, generator) + 1e-9
        for _ in range(_FITTING_STEPS):
            weights *= np.maximum(totals, 1e-9) / weights.sum(axis=0)
            weights *= (sizes / weights.sum(axis=1))[:, None]
        return weights

    def _class_floors(self, split: int, totals: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Each client's minimum in two classes: of those that have rows to spare, its own largest."""
        word, _, divisor = _SHARES[split]
        clients, classes = weights.shape
        if self.min_class_rows is None:
            takers = -(-2 * clients // max(np.count_nonzero(totals), 2))
            share = np.maximum(totals // (4 * takers), 1)
            share = np.minimum(share, max(totals.sum() // (8 * clients), int(totals.sum() >= 2 * clients)))
            class_minimums = np.minimum(share, MIN_CLASS_ROWS // divisor)
        else:
            class_minimums = np.full(classes, self.min_class_rows // divisor)
        floors = np.zeros(weights.shape, np.int64)
        if not class_minimums.any():
            return floors
        # A class serves a client once; `places` counts the clients that it can still serve.
        places = np.minimum(totals // class_minimums, clients)
        if self.min_class_rows is not None and places.sum() < 2 * clients:
            raise SettingsError(
                f"partition.min_class_rows={self.min_class_rows} asks for {class_minimums[0]} {word} rows in "
                f"each of two classes at each of {clients} clients, and the smallest class has "
                f"{totals.min()}. Use "
                f"partition.min_class_rows={totals.min() // clients * divisor}, or fewer clients, or null to "
                "let it scale down."
            )
        for client in range(clients):
            waiting = clients - client
            # Taking a place from a class that could serve all who wait costs the later clients nothing.
            spare = np.minimum(places, waiting).sum() - 2 * waiting
            urgent = (places >= waiting) & (spare < 2)
            chosen = np.lexsort((-weights[client], ~urgent, places == 0))[:2]
            chosen = chosen[places[chosen] > 0]
            floors[client, chosen] = class_minimums[chosen]
            places[chosen] -= 1
        return floors


def _dirichlet(alpha: float, parts: int, draws: int, generator: np.random.Generator) -> np.ndarray:
    return generator.dirichlet(np.full(parts, np.clip(alpha, 1e-9, 1e12)), draws)


def _lift_classes(counts: np.ndarray, floors: np.ndarray) -> None:
    """Move rows between clients, in place, until each has its minimum in each class.

    Each move fills a gap or empties a client's surplus, so the loops end.
    """
    for client, label in np.argwhere(counts < floors):
        while (gap := floors[client, label] - counts[client, label]) > 0:
            surplus = counts[:, label] - floors[:, label]
            _move(counts, label, int(surplus.argmax()), client, min(gap, surplus.max()))


def _lift_sizes(counts: np.ndarray, floors: np.ndarray, least: np.ndarray) -> None:
    """Move rows between clients, in place, until each has its `least` number of rows."""
    for client in np.flatnonzero(counts.sum(axis=1) < least).tolist():
        while (gap := least[client] - counts[client].sum()) > 0:
            surplus = counts.sum(axis=1) - least
            giver = int(surplus.argmax())
            if surplus[giver] <= 0:
                raise SettingsError(
                    "There are too few rows to meet partition.min_rows and partition.min_class_rows "
                    "together. Lower one of them, or use fewer clients."
                )
            free = counts[giver] - floors[giver]
            _move(counts, int(free.argmax()), giver, client, min(gap, surplus[giver], free.max()))


def _move(counts: np.ndarray, label: int, giver: int, taker: int, rows: int) -> None:
    counts[giver, label] -= rows
    counts[taker, label] += rows
