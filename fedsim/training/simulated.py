"""A simulation's clients, which lie in this process or on Ray."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from fedsim.clients.local_data import LocalData
from fedsim.clients.protocol import Clients, Terms, answer
from fedsim.clients.query import Query, SumQuery, Takes, rows_of
from fedsim.data.encoding.scaling import FEWEST_VALUES
from fedsim.federation.flower.grids import Engine, LocalEngine
from fedsim.federation.flower.query_app import QueryNode, collect_answers, masked_total
from fedsim.privacy.plan import WITHOUT_PRIVACY, Over, PrivacyPlan
from fedsim.training.design import Design, Fold
from fedsim.training.encode import EncodedFold, local_data
from fedsim.types import TEST, TRAIN


class SimulatedClients(Clients):
    """A fold's simulated clients, each with the rows at its `train` and `test` positions.

    One with no training row is in no sum.
    """

    def __init__(
        self,
        design: Design,
        fold: Fold,
        engine: Engine,
        plan: PrivacyPlan,
        train: Sequence[np.ndarray],
        test: Sequence[np.ndarray],
    ) -> None:
        mean_size = float(fold.sizes[fold.cohorts.members].mean())
        super().__init__(Terms(plan, mean_size), fold.index, design.noise_seed(design.experiment.seed, plan))
        self._design, self._design_fold, self._engine = design, fold, engine
        self._train, self._test = train, test
        self._cached: tuple[Any, ...] = (None, None, [])

    @classmethod
    def of_fold(cls, design: Design, fold: Fold, engine: Engine) -> "SimulatedClients":
        """Make a fold's clients, under the study's privacy plan."""
        return cls(design, fold, engine, design.plan, fold.by_client(TRAIN), fold.by_client(TEST))

    @classmethod
    def of_one(cls, design: Design, fold: Fold, client: int | None) -> "SimulatedClients":
        """Make a federation of one, without privacy: one client by itself, or one that holds all rows."""
        train, test = ([fold.positions(split, client)] for split in (TRAIN, TEST))
        return cls(design, fold, LocalEngine(), WITHOUT_PRIVACY, train, test)

    def merged(self) -> "SimulatedClients":
        """Merge into one client, or into a table's sites, which then answer as real ones would.

        That is faster, and gives the same bits for any partition.
        """
        design, fold, train = self._design, self._design_fold, self._design_fold.positions(TRAIN)
        if design.dataset.sites is None or design.dataset.kind != "table":
            return self.of_one(design, fold, None)
        sites = design.dataset.sites[train]
        by_site = [train[sites == site] for site in np.unique(sites)]
        if min(map(len, by_site)) < FEWEST_VALUES:
            return self.of_one(design, fold, None)
        return SimulatedClients(
            design, fold, LocalEngine(), WITHOUT_PRIVACY, by_site, [train[:0]] * len(by_site)
        )

    def local_data(self, query: Query, encoding: EncodedFold | None) -> list[LocalData]:
        """Return each client's rows as the query takes them. Only a sum's draws come from the secret."""
        is_sum, over = isinstance(query, SumQuery), rows_of(query)
        if self._cached[0] is not encoding or self._cached[1] != (query.takes, is_sum, over):
            seed = self._secret if is_sum else self._design.experiment.seed
            parts = dict(enumerate(zip(self._rows(over), self._test, strict=True)))
            held = local_data(self._design, self._design_fold, encoding, query.takes, parts, seed)
            if is_sum and self.terms.plan.enabled:
                records = self._design_fold.records
                held = [replace(local, records=records(local.client, over)) for local in held]
            self._cached = (encoding, (query.takes, is_sum, over), held)
        return list(self._cached[2])

    def _rows(self, over: Over) -> Sequence[np.ndarray]:
        """List, for each client, the positions of the rows that a sum is over."""
        if over == Over.ALL:
            return [np.union1d(train, test) for train, test in zip(self._train, self._test, strict=True)]
        return self._test if over == Over.TEST else self._train

    def _asked(self, query: Query) -> list[int]:
        """List the clients that have rows for this query."""
        reads_tests = query.takes == Takes.ENCODED and not isinstance(query, SumQuery)
        return [client for client, rows in enumerate(self._rows(rows_of(query))) if reads_tests or len(rows)]

    def _answers(
        self, query: Query, encoding: EncodedFold | None, number: int, purpose: str, by_client: bool = False
    ) -> list[Any]:
        held, asked = self.local_data(query, encoding), self._asked(query)
        terms = replace(self.terms, clients=len(asked), by_client=by_client)
        answering = partial(answer, query, terms=terms, number=number, purpose=purpose)
        if isinstance(self._engine, LocalEngine):  # In one process nothing need be turned into bytes.
            return [_at_client(answering, held[client], number) for client in asked]
        grid = self._engine.connect([QueryNode(answering, local) for local in held])
        return collect_answers(grid, asked, number)

    def _total(self, query: SumQuery, encoding: EncodedFold | None, number: int) -> tuple[np.ndarray, int]:
        asked = self._asked(query)
        # Noised shares are added up as they are: the masks that real sites put on them cancel exactly.
        if not self.terms.plan.masks_exact_sums:
            return np.sum(self._answers(query, encoding, number, ""), axis=0), len(asked)
        answering = partial(answer, query, terms=self.terms, number=number)
        nodes = [QueryNode(answering, local, masked=True) for local in self.local_data(query, encoding)]
        colluding = self.terms.plan.settings.colluding
        return masked_total(self._engine.connect(nodes), asked, number, colluding), len(asked)


def _at_client(answering: partial, local: LocalData, number: int) -> Any:
    """Answer a query in this process, and name the client in any error."""
    try:
        return answering(local)
    except Exception as error:
        error.add_note(f"Raised on client {local.client}, in round {number}.")
        raise
