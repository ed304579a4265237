"""Engines run ClientApps and hand the round loop a Grid. This one runs them in this process."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn, Protocol

from flwr.app import ConfigRecord, Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid

from fedsim.federation.flower.compat import RUN_ID, asks_to_train
from fedsim.federation.flower.packing import TURN
from fedsim.runtime.batching import map_batched
from fedsim.runtime.threads import spread

DROPPED, REFUSED = 101, 102
"""Error codes of the only two failures that a round survives."""
IN_PROCESS = "fedsim.in_process"
"""In a context's `run_config`: its state is never sent anywhere, so it may hold objects."""
_MOST_BATCHED_CLIENTS = 100


class Node(Protocol):
    """One client's program and data. Its place in the list of nodes is its client number and its node id.

    The nodes of one list are all safe in threads, or none is.
    """

    @property
    def gains_from_threads(self) -> bool:
        """Whether it may run beside others, and has enough work free of the GIL for that to pay."""

    @property
    def batches_steps(self) -> bool:
        """Whether its trainer can batch several clients' steps into one call, within `map_batched`."""

    def app(self) -> ClientApp: ...


class SynchronousGrid(Grid):
    """A Grid with only the two calls that strategies and workflows need."""

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def _unsupported(self, *arguments: Any, **options: Any) -> NoReturn:
        raise NotImplementedError("fedsim's Grid offers get_node_ids and send_and_receive only.")

    set_run = push_messages = pull_messages = _unsupported
    run = property(_unsupported)


class ClientGrid(SynchronousGrid):
    """A Grid of simulated clients. Replies come in the clients' order, and a client that raises ends the run.

    `states` holds each client's `context.state`, where a checkpoint reaches it. Clients in `absent` fail to
    answer a request to train.
    """

    def __init__(self, nodes: Sequence[Node]) -> None:
        self.nodes = nodes
        self.states = [RecordDict() for _ in nodes]
        self.absent: frozenset[int] = frozenset()

    @abstractmethod
    def deliver(self, messages: list[Message]) -> list[Message]:
        """Run the clients on the messages, update `states`, and return the replies in order."""

    def get_node_ids(self) -> list[int]:
        return list(range(len(self.nodes)))

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> list[Message]:
        """Deliver the messages, and answer with an error for each client that drops out."""
        delivered, lost = [], []
        for message in sorted(messages, key=lambda message: message.metadata.dst_node_id):
            if message.metadata.dst_node_id in self.absent and asks_to_train(message):
                lost.append(Message(Error(DROPPED, "dropped out"), reply_to=message))
            else:
                delivered.append(message)
        replies = self.deliver(delivered)
        for reply in replies:
            if reply.has_error() and reply.error.code != REFUSED:
                raise RuntimeError(f"Client {reply.metadata.src_node_id} failed: {reply.error.reason}")
        return sorted(replies + lost, key=lambda reply: reply.metadata.src_node_id)


class Engine(Protocol):
    """Runs simulated clients. It is opened once for a run, and `connect` may be called many times."""

    def connect(self, nodes: Sequence[Node]) -> ClientGrid: ...


class LocalGrid(ClientGrid):
    """Runs the clients in this process: one by one, in threads, or batched on a GPU."""

    def __init__(self, nodes: Sequence[Node], workers: int) -> None:
        super().__init__(nodes)
        self._apps = [node.app() for node in nodes]
        self._workers = workers if any(node.gains_from_threads for node in nodes) else 1
        self._batched = any(node.batches_steps for node in nodes)

    def deliver(self, messages: list[Message]) -> list[Message]:
        if self._batched:
            parts = (
                messages[at : at + _MOST_BATCHED_CLIENTS]
                for at in range(0, len(messages), _MOST_BATCHED_CLIENTS)
            )
            return [reply for part in parts for reply in map_batched(self._call, part)]
        return spread(self._call, messages, self._workers)

    def _call(self, message: Message) -> Message:
        """Run one client's ClientApp on a message."""
        client = message.metadata.dst_node_id
        # Messages can share their content, and mods edit its ConfigRecords. Arrays are immutable bytes.
        if TURN not in message.content:
            message.content = RecordDict(
                {
                    name: ConfigRecord(dict(record)) if isinstance(record, ConfigRecord) else record
                    for name, record in message.content.items()
                }
            )
        context = Context(RUN_ID, client, {"partition-id": client}, self.states[client], {IN_PROCESS: True})
        try:
            return self._apps[client](message, context)
        except Exception as error:
            error.add_note(f"Raised on client {client}, in round {message.metadata.group_id}.")
            raise


class LocalEngine:
    """The engine that runs clients in this process."""

    def __init__(self, workers: int = 1) -> None:
        self.workers = workers

    def connect(self, nodes: Sequence[Node]) -> ClientGrid:
        return LocalGrid(nodes, self.workers)
