"""The server's side of the noised sums that the privacy budget pays for beside training."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fedsim.data.client_data import BoundedSum, ClientData, Question
from fedsim.federation.flower.grids import Engine
from fedsim.federation.flower.query_app import ask, connect_clients
from fedsim.federation.queries import NoisedSum
from fedsim.runtime.seeds import generator
from fedsim.training.design import Design, Fold
from fedsim.types import ArrayDict, Request


class Releaser:
    """Makes the releases of one kind that the plan has paid for in one fold, and no more."""

    def __init__(
        self,
        design: Design,
        fold: Fold,
        kind: str,
        summed: BoundedSum,
        engine: Engine,
        clients: Sequence[ClientData],
    ) -> None:
        self._members = fold.cohorts.members.tolist()
        self._query = NoisedSum(summed, kind, design.plan, float(fold.sizes[self._members].mean()))
        self._seed = design.noise_seed(design.experiment.seed, design.plan)
        answering = [
            replace(each, secret=self._seed, queries={kind: self._query}, records=fold.records(each.client))
            for each in clients
        ]
        self._grid = connect_clients(engine, answering)
        self._made = 0

    def release(self, request: Request, weights: ArrayDict) -> tuple[np.ndarray, float]:
        """The noised total over all clients that train, and its noise's SD."""
        kind = self._query.kind
        self._made += 1
        if self._made > self._query.plan.side_counts.get(kind, 0):
            raise RuntimeError(f"The privacy plan does not cover another release of {kind}.")
        purpose = f"{kind} {self._made}"
        replies = ask(self._grid, Question(kind, purpose, request, weights), self._members)
        return self._query.release(request).at_server(replies, generator(self._seed, purpose, request.fold))
