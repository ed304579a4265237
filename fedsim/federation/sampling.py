"""Which clients are asked in each round, and which of them fail to reply."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedsim.runtime.seeds import generator


@dataclass(frozen=True, kw_only=True)
class Cohorts:
    """The clients of each round, fixed by the seed.

    `sampling` is "turn" (round robin), "random" or "poisson" (a coin for each client).
    Clients in `held_out` have no training rows, and are never asked. The coins come from `secret` where it is
    set, since a guarantee rests on nobody knowing them.
    """

    clients: int
    participation: float = 1.0
    sampling: str = "turn"
    dropout: float = 0.0
    seed: int = 0
    fold: int = 0
    held_out: tuple[int, ...] = ()
    secret: bytes | None = None

    @cached_property
    def members(self) -> np.ndarray:
        """The clients that have training rows."""
        return np.setdiff1d(np.arange(self.clients), self.held_out)

    @property
    def size(self) -> int:
        """The number of clients asked in a round."""
        return max(1, round(len(self.members) * self.participation))

    @property
    def expected_replies(self) -> float:
        """The mean number of clients that reply in a round."""
        asked = len(self.members) * self.participation if self.sampling == "poisson" else self.size
        return asked * (1 - self.dropout)

    @property
    def least_replies(self) -> int:
        """The number of replies in a round with the most dropouts."""
        return self.size - math.ceil(round(self.size * self.dropout, 9))

    def asked(self, server_round: int) -> list[int]:
        """List the clients that are sampled for a round."""
        seed = self.secret if self.sampling == "poisson" and self.secret else self.seed
        count, draws = len(self.members), generator(seed, "cohort", self.fold, server_round)
        if self.sampling == "turn":
            places = ((server_round - 1) * self.size + np.arange(self.size)) % count
        elif self.sampling == "poisson":
            places = np.flatnonzero(draws.random(count) < self.participation)
        else:
            places = draws.choice(count, self.size, replace=False)
        return sorted(self.members[places].tolist())

    def absent(self, server_round: int) -> frozenset[int]:
        """Draw the clients that drop out of a round."""
        if not self.dropout:
            return frozenset()
        draws = generator(self.seed, "dropout", self.fold, server_round)
        return self.some_of_round(server_round, self.dropout, draws)

    def some_of_round(self, server_round: int, share: float, draws: np.random.Generator) -> frozenset[int]:
        """Draw a share of those asked, rounded up or down at random."""
        if self.sampling == "poisson":
            # Amplification needs one client's fate to say nothing of another's.
            return frozenset(np.flatnonzero(draws.random(self.clients) < share).tolist())
        count = int(round(self.size * share, 9) + draws.random())
        return frozenset(draws.choice(self.asked(server_round), count, replace=False).tolist())

    def budgets(self, rounds: int) -> np.ndarray:
        """Count the turns that each client's budget must cover. Secret draws are paid for in every round."""
        if self.sampling == "poisson" or self.size == len(self.members):
            return np.bincount(self.members, minlength=self.clients) * rounds
        asked = np.concatenate([self.asked(server_round) for server_round in range(1, rounds + 1)])
        return np.bincount(asked, minlength=self.clients)
