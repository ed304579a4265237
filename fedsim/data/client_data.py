"""What one client holds: its rows, its source of randomness, and the queries that it answers."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from fedsim.privacy.groups import Records
from fedsim.runtime.seeds import Seed, generator, seeded_globals
from fedsim.types import ArrayDict, Request, Rows


@dataclass(frozen=True)
class Question:
    """All that the server sends to have a query answered. `purpose` keys the client's random draws."""

    query: str
    purpose: str
    request: Request
    weights: ArrayDict = field(default_factory=dict)


class Query(Protocol):
    """Code that a client has installed. It holds no rows: it is given the client's, and arrays come back."""

    def __call__(
        self, data: "ClientData", question: Question, draws: np.random.Generator, /
    ) -> ArrayDict: ...


class BoundedSum(Protocol):
    """A sum over a client's training rows, which privacy can release with noise."""

    def total(self, data: "ClientData", question: Question, /) -> np.ndarray: ...

    def bounds(self, request: Request, /) -> tuple[float, float]:
        """In L2 and in L1: on one row's norm, and on the change from replacing one row.

        It raises `BudgetSpent` for a request that it cannot bound, or on which `total` could fail for some
        rows and not for others.
        """


@dataclass(frozen=True)
class ClientData:
    """One client's rows in one fold. Before there is an encoder, their `x` are the raw rows.

    All its batches and noise come from `secret`: a key, or the seed where no guarantee rests on them.
    `records` are set where record-level privacy protects something else than exactly the training rows.
    """

    client: int
    fold: int
    secret: Seed
    train: Rows
    test: Rows
    queries: Mapping[str, Query] = field(default_factory=dict)
    records: Records | None = None

    @property
    def size(self) -> int:
        """The number of its training records, which it may tell."""
        return len(self.train) if self.records is None else self.records.count

    def draws(self, purpose: str, *steps: int) -> np.random.Generator:
        """The generator for one purpose, in one round or epoch."""
        return generator(self.secret, purpose, self.fold, *steps, self.client)

    def bounded_rows(self, purpose: str, server_round: int, cap: int = 1) -> tuple[Rows, np.ndarray | None]:
        """Draw the training rows behind one release or turn: at most one of each record.

        Where it has `records`, it also tells whether each gave a row.
        """
        if self.records is None:
            return self.train, None
        positions, filled = self.records.draw(self.draws(f"rows of {purpose}", server_round), cap)
        return self.train[positions], filled

    def epochs(self, first: int, count: int) -> list[np.random.Generator]:
        """Keyed by the epoch, not the round: a single client then draws just what central training draws."""
        return [self.draws("epoch", epoch) for epoch in range(first, first + count)]

    def answer(self, question: Question) -> ArrayDict:
        purpose, server_round = question.purpose, question.request.round
        with seeded_globals(self.draws(f"globals of {purpose}", server_round)):
            return self.queries[question.query](self, question, self.draws(f"hook {purpose}", server_round))
