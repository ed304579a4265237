"""The exchanges of a `StagedStep`, as bare Flower messages.

A training has thousands of them, and needs no strategy. Flower's fit instructions and results would cost
several times the clients' work.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from flwr.app import ConfigRecord, Context, Message, MessageType, RecordDict
from flwr.serverapp import Grid
from safetensors.numpy import load

from fedsim.errors import TrainingError
from fedsim.federation.client import ROUND, Client, ClientState
from fedsim.store.records import arrays_to_bytes
from fedsim.types import ArrayDict

STAGE = "fedsim.stage"
MOST_HELD_BYTES = 256_000_000


class Totals(NamedTuple):
    """One stage's sums over all clients, and the traffic that they took."""

    sums: ArrayDict
    bytes_up: int
    bytes_down: int


def stage_mod(client: Client) -> Any:
    """Make the mod that answers a stage with the client's sums. Only for sums that may leave unmasked."""

    def mod(message: Message, context: Context, call_next: Any) -> Message:
        content: Any = message.content
        if STAGE not in content:
            return call_next(message, context)
        asked = content[STAGE]
        arrays, _, _ = client.take_turn(load(asked["weights"]), {ROUND: asked["round"]}, ClientState())
        sums = arrays_to_bytes(dict(zip(client.program.sent, arrays, strict=True)))
        return Message(RecordDict({STAGE: ConfigRecord({"sums": sums})}), reply_to=message)

    return mod


def bare_totals(
    grid: Grid, clients: Sequence[int], weights: ArrayDict, totals: ArrayDict, server_round: int
) -> Totals:
    """Ask all clients for one stage's sums, and add them to `totals`, which are zeros in their shape.

    Large sums are asked of a few clients at a time, so that memory does not grow with their number.
    """
    packed, bytes_up, replied = arrays_to_bytes(weights), 0, 0
    content = RecordDict({STAGE: ConfigRecord({"weights": packed, "round": server_round})})
    at_once = max(1, MOST_HELD_BYTES // sum(array.nbytes for array in totals.values()))
    for first in range(0, len(clients), at_once):
        for sent in _stage_sums(grid, clients[first : first + at_once], content, server_round):
            for name, array in load(sent).items():
                totals[name] += array
            bytes_up, replied = bytes_up + len(sent), replied + 1
    require_all(replied, len(clients), server_round)
    return Totals(totals, bytes_up, len(packed) * len(clients))


def _stage_sums(grid: Grid, clients: Sequence[int], content: RecordDict, server_round: int) -> list[bytes]:
    replies: Any = grid.send_and_receive(
        Message(content, client, MessageType.TRAIN, group_id=str(server_round)) for client in clients
    )
    return [reply.content[STAGE]["sums"] for reply in replies if reply.has_content()]


def require_all(replied: int, asked: int, server_round: int) -> None:
    """Raise unless every client that was asked has replied."""
    if replied < asked:
        raise TrainingError(
            f"Not all {asked} clients replied in round {server_round}, and this model needs the sums of all."
        )
