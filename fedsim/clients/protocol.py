"""The one way to reach a fold's clients, and the one place where a sum is noised, masked and counted.

`answer` is a client's side, in this process or at a real site. `Clients.sum` and `Clients.each` are the
server's.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fedsim.clients.local_data import LocalData
from fedsim.clients.query import Query, Released, SumQuery
from fedsim.privacy.plan import PrivacyPlan
from fedsim.privacy.steps import BudgetSpent, SideRelease
from fedsim.runtime.batching import Item, Result
from fedsim.runtime.seeds import Seed, generator, seeded_globals


@dataclass(frozen=True)
class Terms:
    """The privacy plan under which clients answer, and their mean number of training records.

    So many `clients` share a sum's noise, if the plan lets them. A sum that leaves `by_client` has the whole.
    """

    plan: PrivacyPlan
    mean_size: float
    clients: int = 1
    by_client: bool = False

    def release(self, query: SumQuery, number: int) -> SideRelease:
        """Size the noise for the `number`-th sum of its kind in a fold, or refuse what ε does not pay for."""
        bounds = query.sensitivity()
        if bounds is None or not 1 <= number <= self.plan.paid_for(query.budget_key()):
            raise BudgetSpent(f"the privacy budget does not cover sum {number} of {query.name}")
        release = self.plan.side_release(query.budget_key(), *bounds, self.mean_size)
        return release.by_client() if self.by_client else release


def answer(query: Query, local: LocalData, terms: Terms, number: int, purpose: str = "") -> Any:
    """Answer a query at one client. Under privacy a sum is bounded and noised here, whatever was asked.

    `purpose` and `number` key the client's random draws.
    """
    purpose = purpose or query.name
    draws = local.draws(purpose, number)
    with seeded_globals(local.draws(f"globals of {purpose}", number)) if query.runs_model else nullcontext():
        if not (isinstance(query, SumQuery) and terms.plan.enabled):
            return query.run(local, draws)
        release = terms.release(query, number)
        rows, _ = local.bounded_rows(purpose, number)
        total = query.run(replace(local, train=rows), draws)
    return release.at_client(total, local.size, local.draws(f"noise of {purpose}", number), terms.clients)


class Clients(ABC):
    """One fold's clients. A query that takes no raw rows needs the fold's `encoding`.

    The server's own noise comes from `secret`.
    """

    def __init__(self, terms: Terms, fold: int, secret: Seed) -> None:
        self.terms, self._fold, self._secret = terms, fold, secret
        self._sums = Counter[str]()

    def ask(self, query: Query, encoding: Any = None, number: int = 1, purpose: str = "") -> list[Any]:
        """Collect each client's answer, in the clients' order. Under an ε a site gives only public facts."""
        if isinstance(query, SumQuery):
            raise TypeError("A sum is asked for by `sum`, which counts it against the budget.")
        return self._answers(query, encoding, number, purpose)

    def sum(self, query: SumQuery, encoding: Any = None) -> Released:
        """Add up a sum over all clients that train: noised under privacy, else masked if the plan says so."""
        number = self._count(query)
        release = self.terms.release(query, number) if self.terms.plan.enabled else None
        total, clients = self._total(query, encoding, number)
        if release is None:
            return Released(total, 0.0)
        draws = generator(self._secret, f"server's noise of {query.name}", self._fold, number)
        return Released(release.at_server(total, draws), release.noise_sd(clients))

    def each(self, query: SumQuery, encoding: Any = None) -> list[Released]:
        """Collect each client's own sum, unmasked. Under any trust model each has the whole noise.

        It counts against the budget as one `sum` does.
        """
        if not query.by_client:
            raise TypeError(f"{type(query).__name__} does not set `by_client`, so it leaves only in a total.")
        number, terms = self._count(query), replace(self.terms, by_client=True)
        noise_sd = terms.release(query, number).noise_sd(1) if terms.plan.enabled else 0.0
        return [Released(own, noise_sd) for own in self._answers(query, encoding, number, "", by_client=True)]

    def _count(self, query: SumQuery) -> int:
        """Count a sum, and return its number among those that share its budget."""
        self._sums[query.budget_key()] += 1
        return self._sums[query.budget_key()]

    def map(self, work: Callable[[Item], Result], items: Sequence[Item], reply_values: int) -> list[Result]:
        """Do work that asks these clients, for independent items. At real sites they share round trips.

        `reply_values` is about how many numbers a client's largest answer has.
        """
        return [work(item) for item in items]

    def merged(self) -> "Clients":
        """Give clients whose exact answers add up to those of these clients. Real sites stay as they are."""
        return self

    @abstractmethod
    def _answers(
        self, query: Query, encoding: Any, number: int, purpose: str, by_client: bool = False
    ) -> list[Any]:
        """Have the clients `answer`: all of them, or for a sum those that train."""

    @abstractmethod
    def _total(self, query: SumQuery, encoding: Any, number: int) -> tuple[np.ndarray, int]:
        """Add up the clients' answers, under masks if the plan says so. It also tells how many there were."""
