"""A server and its simulated clients, as a learner for the round loop."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from flwr.app import ConfigRecord, RecordDict
from flwr.server.strategy import Strategy

from fedsim.federation.client import Client, ClientState
from fedsim.federation.flower.client_app import STATE, TrainingNode, state_in, state_record
from fedsim.federation.flower.dp_wrappers import clipping_mods
from fedsim.federation.flower.grids import Engine
from fedsim.federation.flower.server import Server, ServerProgram
from fedsim.federation.flower.strategy_state import Captured, StateKeeper
from fedsim.federation.loop import Traffic
from fedsim.store.records import storable
from fedsim.types import ArrayDict


@storable
@dataclass(frozen=True)
class SimulationSnapshot:
    """A simulation's checkpoint: the strategy's and hooks' state, the clients' states and the clip."""

    objects: Captured
    clients: dict[int, dict[str, Any]]
    clip: float | None


class Simulation:
    """A server with simulated clients. It makes clients drop out, and keeps their states.

    A snapshot covers the strategy, an adaptive clip, the clients' states and the user's `hooks`.
    """

    def __init__(
        self,
        engine: Engine,
        clients: Sequence[Client],
        strategy: Strategy,
        program: ServerProgram,
        hooks: Mapping[str, object],
    ) -> None:
        mods = clipping_mods(strategy)
        self._grid = engine.connect([TrainingNode(client, mods) for client in clients])
        self._cohorts = program.cohorts
        self.server = Server(self._grid, strategy, program)
        named = {f"hook {name}": hook for name, hook in hooks.items()}
        self._keeper = StateKeeper(SimpleNamespace(strategy=self.server.strategy, **named))

    def begin(self, weights: ArrayDict) -> ArrayDict:
        return self.server.begin(weights)

    def advance(self, weights: ArrayDict, server_round: int) -> tuple[ArrayDict, Traffic]:
        """Draw the round's dropouts, and run the server's round."""
        self._grid.absent = self._cohorts.absent(server_round)
        return self.server.advance(weights, server_round)

    @property
    def train_loss(self) -> float | None:
        return self.server.train_loss

    @property
    def strategy_metrics(self) -> dict[str, float]:
        return self.server.strategy_metrics

    def client_states(self) -> list[ClientState]:
        """Return each client's state, which only a simulation can look at."""
        return [state_in(records) for records in self._grid.states]

    def snapshot(self) -> SimulationSnapshot:
        held = {
            client: state_in(records) for client, records in enumerate(self._grid.states) if STATE in records
        }
        states = {client: dict(state_record(state)) for client, state in held.items()}
        return SimulationSnapshot(self._keeper.capture(), states, self.server.clip)

    def restore(self, snapshot: SimulationSnapshot) -> None:
        self._keeper.restore(snapshot.objects)
        self.server.clip = snapshot.clip
        for client, state in snapshot.clients.items():
            self._grid.states[client] = RecordDict({STATE: ConfigRecord(state)})
