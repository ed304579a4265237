"""A round through Flower's SecAgg+: the server sees masked messages and their sum."""

from functools import partial
from typing import Any

import networkx
from flwr.app import Context, Message
from flwr.client.mod import secaggplus_mod
from flwr.common import Parameters
from flwr.server.strategy import FedAvg
from flwr.serverapp import Grid
from scipy.stats import hypergeom

from fedsim.clients.local_data import LocalData
from fedsim.federation.flower.compat import GuardedSecAgg, MaskedRound, workflow_context
from fedsim.privacy.steps import SecureSum
from fedsim.runtime.seeds import seeded_globals

_MODULUS = 2**32
_HALT_CHANCE = 0.01


def key_sharing(cohort: int, least_replies: int, colluding: int) -> tuple[int, int]:
    """Choose how many clients hold a share of each key, and how many shares rebuild it.

    The colluders must hold too few shares, and must not cut the ring of neighbours in two. Beyond that, take
    as few neighbours as seldom lose a key to dropouts, since the cost grows with their square.
    """
    threshold = min(colluding + 2, cohort)
    for shares in range(2 * colluding + 3, cohort, 2):
        lost = hypergeom(cohort, cohort - least_replies, shares).sf(shares - threshold - 1)
        if shares >= 5 and cohort * lost < _HALT_CHANCE:
            return shares, threshold
    return cohort, threshold


def seeded_secagg_mod(data: LocalData) -> Any:
    """Wrap Flower's SecAgg+ mod so that its stochastic rounding repeats.

    It rounds with NumPy's global generator. Its masks cancel, and need no seed.
    """

    def mod(message: Message, context: Context, call_next: Any) -> Message:
        with seeded_globals(data.draws("rounding", int(message.metadata.group_id))):
            return secaggplus_mod(message, context, call_next)

    return mod


def _may_unmask(terms: SecureSum, masked: MaskedRound) -> bool:
    """Say whether a round's sum holds enough noise, and is the only sum that could be read."""
    replied = masked.replied
    if len(replied) < terms.least_replies:
        return False
    absent = len(masked.asked) - len(replied)
    if masked.shares >= len(masked.asked) or absent + terms.colluding < masked.shares - 1:
        return True
    # Masks cancel within each connected part, and a part's sum holds too little noise.
    ring = networkx.Graph((a, b) for a in replied for b in masked.neighbours[a] & replied if a != b)
    if len(ring) < len(replied) or not networkx.is_connected(ring):
        return False
    return not terms.colluding or networkx.node_connectivity(ring) > terms.colluding


class _Relay(FedAvg):
    """Gives the workflow instructions that are already made, and keeps what it unmasks."""

    def __init__(self, instructions: list) -> None:
        super().__init__()
        self.instructions = instructions
        self.results: list = []

    def configure_fit(self, server_round: int, parameters: Parameters, client_manager: Any) -> list:
        return self.instructions

    def aggregate_fit(self, server_round: int, results: list, failures: list) -> tuple[None, dict]:
        self.results = results
        return None, {}


def secure_exchange(grid: Grid, instructions: list, server_round: int, terms: SecureSum) -> list:
    """Run one round of SecAgg+, and return replies that each hold the mean of what was sent.

    There are none if the round may not be released.
    """
    cohort = len(instructions)
    if cohort < max(2, terms.least_replies):
        return []
    shares, threshold = key_sharing(cohort, terms.least_replies, terms.colluding)
    workflow = GuardedSecAgg(
        partial(_may_unmask, terms),
        1.0 if shares == cohort else shares,
        threshold,
        max_weight=1,
        clipping_range=terms.limit,
        quantization_range=_MODULUS >> max(2, cohort.bit_length()),
        modulus_range=_MODULUS,
    )
    relay = _Relay(instructions)
    workflow(grid, workflow_context(relay, instructions[0][1].parameters, server_round))
    if relay.results:
        workflow.require_allowed()
    return relay.results
