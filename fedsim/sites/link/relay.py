"""A round's Flower messages as bytes, so that the simulator's server and client run unchanged over a link.

Inside these bytes a site's node id is its number in the study.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from flwr.app import Array, Context, Message, MessageType, RecordDict
from flwr.common.serde import recorddict_from_proto, recorddict_to_proto
from flwr.proto.recorddict_pb2 import RecordDict as ProtoRecordDict
from safetensors import SafetensorError
from safetensors.numpy import load

from fedsim.federation.flower.compat import RUN_ID
from fedsim.federation.flower.grids import ClientGrid, Node
from fedsim.federation.flower.packing import from_tensor
from fedsim.privacy.steps import BudgetSpent
from fedsim.sites.messages import FlowerMessage

Exchange = Callable[[list[int], Mapping[int, FlowerMessage]], Mapping[int, bytes]]
"""Gets the round with the exchange's number in it, and each site's message."""


def _to_bytes(content: RecordDict) -> bytes:
    return bytes(recorddict_to_proto(content).SerializeToString(deterministic=True))


def _from_bytes(content: bytes) -> RecordDict:
    return recorddict_from_proto(ProtoRecordDict.FromString(content))


def message_values(content: bytes) -> dict[str, Any]:
    """Decode a Flower message into dicts, lists, arrays and plain values, by which two can be compared."""

    def plain(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {name: plain(value[name]) for name in sorted(value)}
        if isinstance(value, list):
            return [plain(item) for item in value]
        if isinstance(value, Array):
            return value.numpy()
        if not isinstance(value, bytes):
            return value
        if value.startswith(np.lib.format.MAGIC_PREFIX):
            return from_tensor(value)
        try:
            return plain(load(value))
        except SafetensorError:
            return value

    return dict(plain(_from_bytes(content)))


class RelayGrid(ClientGrid):
    """The hub's grid. It has no `states`: each site keeps its own."""

    def __init__(self, sites: int, exchange: Exchange) -> None:
        super().__init__(())
        self._sites, self._exchange, self._made = sites, exchange, Counter[int]()

    def get_node_ids(self) -> list[int]:
        return list(range(self._sites))

    def deliver(self, messages: list[Message]) -> list[Message]:
        """Send the sites their messages as bytes, and return their replies."""
        if not messages:
            return []
        server_round = int(messages[0].metadata.group_id)
        self._made[server_round] += 1
        sent = {
            message.metadata.dst_node_id: FlowerMessage(
                message.metadata.message_type, _to_bytes(message.content)
            )
            for message in messages
        }
        replies = self._exchange([server_round, self._made[server_round]], sent)
        return [
            Message(_from_bytes(replies[message.metadata.dst_node_id]), reply_to=message)
            for message in messages
        ]


class RelayEngine:
    """An engine whose clients are real sites. It is given no nodes: each site makes its own."""

    def __init__(self, sites: int, exchange: Exchange) -> None:
        self._sites, self._exchange = sites, exchange

    def connect(self, nodes: Sequence[Node]) -> ClientGrid:
        return RelayGrid(self._sites, self._exchange)


def answer_message(
    node: Node, client: int, server_round: int, state: bytes, kind: str, content: bytes
) -> tuple[bytes, bytes]:
    """Run a site's client on one Flower message, and return its reply and its new state.

    The state is empty at first.
    """
    if kind not in (MessageType.TRAIN, MessageType.QUERY):
        raise BudgetSpent("a site does not score weights while they train")
    context = Context(RUN_ID, client, {}, _from_bytes(state), {})
    reply = node.app()(Message(_from_bytes(content), client, kind, group_id=str(server_round)), context)
    if reply.has_error():
        raise BudgetSpent(reply.error.reason)
    return _to_bytes(reply.content), _to_bytes(context.state)
