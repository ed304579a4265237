"""Adding up real sites' masked replies: to a sum, and to a round of training."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from flwr.app import Message, MessageType
from flwr.common import Code, FitRes, Status, ndarrays_to_parameters
from flwr.serverapp import Grid

from fedsim.errors import LinkError
from fedsim.federation.flower.packing import MASKED, TURN, pack_instructions
from fedsim.privacy.masks import MasksRemain, total_of
from fedsim.store.records import from_bytes


def unmasked(replies: Sequence[bytes]) -> list[np.ndarray]:
    """Add up the masked arrays of all the sites that were asked."""
    try:
        return total_of([from_bytes(reply) for reply in replies])
    except MasksRemain:
        raise LinkError(
            "The sites' masks do not cancel, so their total cannot be read. That happens if they were not "
            "all asked the same, or if the strategy leaves some out. Write a new study, such as one with "
            "another seed, and set `participation` in the place of the strategy's own sampling."
        ) from None


def masked_exchange(grid: Grid, instructions: list, server_round: int) -> list:
    """Send a round's instructions, and return a result for each site: the total for the first, then zeros."""
    proxies = [proxy for proxy, _ in instructions]
    contents = pack_instructions([ins for _, ins in instructions])
    replies: Any = grid.send_and_receive(
        Message(content, proxy.node_id, MessageType.TRAIN, group_id=str(server_round))
        for proxy, content in zip(proxies, contents, strict=True)
    )
    total = unmasked([reply.content[TURN][MASKED] for reply in replies])
    zeros = ndarrays_to_parameters([np.zeros_like(array) for array in total])
    sent = [ndarrays_to_parameters(total), *[zeros] * (len(proxies) - 1)]
    return [
        (proxy, FitRes(Status(Code.OK, ""), parameters, 1, {}))
        for proxy, parameters in zip(proxies, sent, strict=True)
    ]
