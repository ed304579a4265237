"""A fixed number of labels for each client, as in NIID-Bench (Li et al., 2022), where it is "#C = k"."""

from dataclasses import dataclass

import numpy as np

from fedsim import validation
from fedsim.errors import SettingsError
from fedsim.partition.counts import apportion, assigned
from fedsim.types import TRAIN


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
