"""Queries as Flower messages: for clients in other processes, and for sums that must be masked."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from flwr.app import ConfigRecord, Context, Message, MessageType, RecordDict
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.common import FitIns, NDArrays, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.serverapp import Grid

from fedsim.clients.local_data import LocalData
from fedsim.federation.flower import compat
from fedsim.federation.flower.stages import require_all
from fedsim.privacy.digits import LARGEST_DIGIT, from_digits, to_digits
from fedsim.privacy.steps import SecureSum
from fedsim.runtime.seeds import generator, seeded_globals
from fedsim.store.records import from_bytes, to_bytes


@dataclass(frozen=True)
class QueryNode:
    """A client that has one `answer` to give, from its `local` data. A `masked` one is an exact sum."""

    answer: Callable[[LocalData], Any]
    local: LocalData
    masked: bool = False

    gains_from_threads = batches_steps = False

    def app(self) -> ClientApp:
        """Build the ClientApp that sends the answer, through SecAgg+ if it is masked."""
        if self.masked:
            from fedsim.federation.flower.secagg import seeded_secagg_mod

            return ClientApp(lambda context: _Digits(self).to_client(), [seeded_secagg_mod(self.local)])
        app = ClientApp()
        app.query()(self._reply)
        return app

    def _reply(self, message: Message, context: Context) -> Message:
        answer = ConfigRecord({"record": to_bytes(self.answer(self.local))})
        return Message(RecordDict({"answer": answer}), reply_to=message)


class _Digits(NumPyClient):
    """Sends a sum through SecAgg+, in whole digits. It poses as training, since SecAgg+ masks only that."""

    def __init__(self, node: QueryNode) -> None:
        self._node = node

    def fit(self, parameters: NDArrays, config: dict[str, Any]) -> tuple[NDArrays, int, dict[str, Any]]:
        local = self._node.local
        return [to_digits(self._node.answer(local), local.client)], 1, {}


def collect_answers(grid: Grid, clients: Sequence[int], number: int) -> list[Any]:
    """Collect the answers of these `QueryNode`s, in their order."""
    asked = (Message(RecordDict(), client, MessageType.QUERY, group_id=str(number)) for client in clients)
    replies: Any = grid.send_and_receive(asked)
    return [from_bytes(reply.content["answer"]["record"]) for reply in replies]


def masked_total(grid: Grid, clients: Sequence[int], number: int, colluding: int) -> np.ndarray:
    """Add up the sums of these masked `QueryNode`s, of which the server sees only the total."""
    from fedsim.federation.flower.secagg import secure_exchange

    request = FitIns(ndarrays_to_parameters([np.zeros(1)]), {})
    instructions = [(compat.GridClientProxy(client, grid, compat.RUN_ID), request) for client in clients]
    with seeded_globals(generator(0, "ring of masks", number)):  # A resumed hub must ask just the same.
        results = secure_exchange(
            grid, instructions, number, SecureSum(len(clients), colluding, LARGEST_DIGIT)
        )
    require_all(len(results), len(clients), number)
    [mean] = parameters_to_ndarrays(results[0][1].parameters)
    return from_digits(mean * len(results))
