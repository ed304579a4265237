"""The built-in partitioners, but for `nonuni`: by equal shares, by site, and by label."""

from dataclasses import dataclass

import numpy as np

from fedsim import validation
from fedsim.errors import SettingsError
from fedsim.partition.counts import apportion, assigned, by_label, follow_training
from fedsim.types import TRAIN


class Uni:
    """In each split, clients differ by at most one row, in all and in each class."""

    def __call__(
        self,
        labels: np.ndarray,
        splits: np.ndarray,
        sites: np.ndarray | None,
        clients: int,
        generator: np.random.Generator,
    ) -> np.ndarray:
        """Deal each split's rows out to the clients, class by class."""
        owners = np.empty(len(labels), np.int64)
        for split in np.unique(splits):
            rows = np.flatnonzero(splits == split)
            owners[rows[by_label(labels[rows], generator)]] = np.arange(len(rows)) % clients
        return owners


class Natural:
    """One client for each site that the data name."""

    def __call__(
        self,
        labels: np.ndarray,
        splits: np.ndarray,
        sites: np.ndarray | None,
        clients: int,
        generator: np.random.Generator,
    ) -> np.ndarray:
        """Give each row to the client of its site."""
        if sites is None:
            raise SettingsError(
                "partition=natural needs data that say where each row comes from: femnist, or a table with "
                "dataset.client_column. For other data use partition=uni, nonuni or shards."
            )
        count = int(sites.max()) + 1
        if clients != count:
            raise SettingsError(
                f"partition=natural makes one client of each site, and the data have {count} sites, so "
                f"clients={clients} cannot be met. Use clients={count}, or another partition."
            )
        return sites


@dataclass(frozen=True)
class Shards:
    """Each client draws `per_client` equal shards. Its other rows follow its training rows' classes."""

    per_client: int = 2

    def __post_init__(self) -> None:
        validation.whole("partition.per_client", self.per_client)

    def __call__(
        self,
        labels: np.ndarray,
        splits: np.ndarray,
        sites: np.ndarray | None,
        clients: int,
        generator: np.random.Generator,
    ) -> np.ndarray:
        """Sort the training rows by label, cut them into shards, and deal the shards out."""
        rows = np.flatnonzero(splits == TRAIN)
        shards = clients * self.per_client
        if shards > len(rows):
            raise SettingsError(
                f"{clients} clients with partition.per_client={self.per_client} need {shards} shards, and "
                f"there are only {len(rows)} training rows. Use at most "
                f"partition.per_client={len(rows) // clients}, or fewer clients."
            )
        owners = np.empty(len(labels), np.int64)
        shard_owners = generator.permutation(shards) % clients
        shard_of_row = np.arange(len(rows)) * shards // len(rows)
        owners[rows[by_label(labels[rows], generator)]] = shard_owners[shard_of_row]
        return follow_training(owners, labels, splits, clients, generator)


@dataclass(frozen=True)
class Labels:
    """Client i holds label i, counted round, and draws its other labels. A label's holders share equally."""

    per_client: int = 2

    def __post_init__(self) -> None:
        validation.whole("partition.per_client", self.per_client)

    def __call__(
        self,
        labels: np.ndarray,
        splits: np.ndarray,
        sites: np.ndarray | None,
        clients: int,
        generator: np.random.Generator,
    ) -> np.ndarray:
        """Draw each client's labels, and share each label's rows among the clients that drew it."""
        totals = np.bincount(labels[splits == TRAIN])
        present = np.flatnonzero(totals)
        classes = len(present)
        if self.per_client > classes:
            raise SettingsError(
                f"partition.per_client={self.per_client} is more than the {classes} labels of the training "
                f"rows. Use at most partition.per_client={classes}."
            )
        if clients * self.per_client < classes:
            raise SettingsError(
                f"{clients} clients with partition.per_client={self.per_client} cannot hold all {classes} "
                f"labels. Use at least partition.per_client={-(-classes // clients)}, or more clients."
            )
        holds = np.zeros((clients, len(totals)))
        holds[np.arange(clients)[:, None], present[self._draw(classes, clients, generator)]] = 1
        counts = apportion(holds, totals)
        if (short := np.flatnonzero((counts < holds).any(axis=0))).size:
            raise SettingsError(
                f"Label {short[0]} has {totals[short[0]]} training rows, too few for the "
                f"{holds[:, short[0]].sum():.0f} clients that drew it. Lower partition.per_client, or use "
                "fewer clients."
            )
        return assigned(counts, labels, splits, generator)

    def _draw(self, classes: int, clients: int, generator: np.random.Generator) -> np.ndarray:
        """Each client's labels, (clients, per_client)."""
        steps = [[0, *generator.permutation(classes - 1)[: self.per_client - 1] + 1] for _ in range(clients)]
        held = (np.arange(clients)[:, None] + np.array(steps)) % classes
        # With fewer clients than labels, one that nobody drew takes the place of one that two hold.
        for label in np.setdiff1d(np.arange(classes), held):
            shared = np.argwhere(np.bincount(held.ravel())[held[:, 1:]] > 1)
            client, place = shared[generator.choice(len(shared))]
            held[client, place + 1] = label
        return held


_CLASS_DRAWS = 100_000


@dataclass(frozen=True)
class Dirichlet:
    """Each class in turn is shared by a draw from Dirichlet(`alpha`), among the clients that are still below
    the mean size. The whole draw is repeated until each client has `min_rows`."""

    alpha: float = 0.5
    min_rows: int = 10

    def __post_init__(self) -> None:
        validation.number("partition.alpha", self.alpha)
        validation.whole("partition.min_rows", self.min_rows)

    def __call__(
        self,
        labels: np.ndarray,
        splits: np.ndarray,
        sites: np.ndarray | None,
        clients: int,
        generator: np.random.Generator,
    ) -> np.ndarray:
        """Draw the clients' class counts until each client has `min_rows`, and assign the rows."""
        totals = np.bincount(labels[splits == TRAIN])
        if clients * self.min_rows > totals.sum():
            raise SettingsError(
                f"{totals.sum()} training rows cannot give {clients} clients {self.min_rows} rows each. Use "
                f"at most partition.min_rows={totals.sum() // clients}, or fewer clients."
            )
        tries = max(100, _CLASS_DRAWS // len(totals))
        for _ in range(tries):
            counts = self._draw(totals, clients, generator)
            if counts.sum(axis=1).min() >= self.min_rows:
                return assigned(counts, labels, splits, generator)
        raise SettingsError(
            f"None of {tries:,} draws at partition.alpha={self.alpha:g} gave each of {clients} clients "
            f"{self.min_rows} training rows. Raise partition.alpha, lower partition.min_rows, use fewer "
            "clients, or take partition=nonuni, which moves rows until its minimums hold."
        )

    def _draw(self, totals: np.ndarray, clients: int, generator: np.random.Generator) -> np.ndarray:
        """Draw training counts by client and class. A client that has its even share gets no more."""
        counts, sizes = np.zeros((clients, len(totals)), np.int64), np.zeros(clients, np.int64)
        for label in np.flatnonzero(totals):
            # Some of a Dirichlet draw's shares, scaled to 1, are a Dirichlet draw again.
            below = np.flatnonzero(sizes < totals.sum() / clients)
            ends = (generator.dirichlet([self.alpha] * len(below)).cumsum() * totals[label]).astype(np.int64)
            ends[-1] = totals[label]
            ends[1:] -= ends[:-1].copy()
            counts[below, label] = ends
            sizes[below] += ends
        return counts
