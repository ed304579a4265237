"""A client that trains, as a Flower ClientApp."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from flwr.app import ConfigRecord, Context, Error, Message, MessageType, RecordDict
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.common import NDArrays
from safetensors.numpy import load

from fedsim.federation.client import BUFFERS, Client, ClientState
from fedsim.federation.flower.grids import IN_PROCESS, REFUSED
from fedsim.federation.flower.packing import MASKED, TURN, pack_result, unpack_instruction
from fedsim.federation.flower.stages import stage_mod
from fedsim.federation.rules import is_built_in
from fedsim.privacy.steps import BudgetSpent
from fedsim.store.records import from_bytes, to_bytes
from fedsim.types import ArrayDict, Scalar

STATE = "fedsim.state"
THREADED_WORK = 3_000_000
"""Rows x epochs x weights. A smaller turn is mostly Flower's Python, which a second thread only slows."""


@dataclass(frozen=True)
class TrainingNode:
    """A client that trains, as an engine runs it. `mods` are those that the strategy relies on.

    A real site has a `mask` for its message, in the place of SecAgg+.
    """

    client: Client
    mods: Sequence[Any] = ()
    mask: Callable[[NDArrays], bytes] | None = None

    @property
    def gains_from_threads(self) -> bool:
        """Whether its turn is thread-safe, and large enough to be faster in a thread."""
        program = self.client.program
        safe = (
            program.trainer.thread_safe
            and (program.rule is None or is_built_in(program.rule))
            and not program.privacy.masked
        )
        weights = sum(array.size for array in program.layout.start.values())
        return safe and len(self.client.data.train) * program.local_epochs * weights >= THREADED_WORK

    @property
    def batches_steps(self) -> bool:
        """Whether its GPU steps can be batched with other clients'.

        Under secure aggregation they cannot: that mod holds the global generators through the turn.
        """
        program = self.client.program
        return getattr(program.trainer, "batches_steps", False) and not program.privacy.masked

    def app(self) -> ClientApp:
        """Build the ClientApp, with the mods that its protocol needs."""
        mods: list[Any] = [_ledger_mod, _refusal_mod, *self.mods]
        if self.mask:
            mods.append(self._masked_turn)
        elif self.client.program.privacy.masked:
            from fedsim.federation.flower.secagg import seeded_secagg_mod

            mods.append(seeded_secagg_mod(self.client.data))
        elif self.client.program.staged:
            mods.append(stage_mod(self.client))
        elif not self.mods:
            mods.append(self._packed_turn)

        def client_fn(context: Context) -> Any:
            return _FlowerClient(self.client, context).to_client()

        return ClientApp(client_fn, mods)

    def _packed_turn(self, message: Message, context: Context, call_next: Any) -> Message:
        """Answer a packed instruction directly, without Flower's slower record layout.

        Only for a client that neither masks nor clips its reply in a mod.
        """
        if TURN not in message.content:
            return call_next(message, context)
        result = _FlowerClient(self.client, context).fit(*unpack_instruction(message.content))
        return Message(pack_result(*result), reply_to=message)

    def _masked_turn(self, message: Message, context: Context, call_next: Any) -> Message:
        """Answer a packed instruction with masked arrays, and nothing else with anything."""
        if self.mask is None or TURN not in message.content:
            raise BudgetSpent("this client's messages leave only under masks")
        arrays, _, _ = _FlowerClient(self.client, context).fit(*unpack_instruction(message.content))
        return Message(RecordDict({TURN: ConfigRecord({MASKED: self.mask(arrays)})}), reply_to=message)


class _UnserialisedState(ConfigRecord):
    """A state that is serialised only for a checkpoint, which spares a small client a sixth of its turn."""

    def __init__(self, state: ClientState) -> None:
        super().__init__()
        self.state = state


def state_in(records: Any) -> ClientState:
    """Read a client's state from its context's records."""
    record = records.get(STATE)
    if isinstance(record, _UnserialisedState):
        return record.state
    return ClientState() if record is None else from_bytes(record["record"])


def state_record(state: ClientState) -> ConfigRecord:
    """Serialise a client's state as a record."""
    return ConfigRecord({"record": to_bytes(state)})


def _ledger_mod(message: Message, context: Context, call_next: Any) -> Message:
    """Answer a query for the number of turns taken.

    No strategy can send this type of message, which matters since the sampling of clients may be secret.
    """
    if message.metadata.message_type != MessageType.QUERY:
        return call_next(message, context)
    return Message(
        RecordDict({"ledger": ConfigRecord({"turns": state_in(context.state).turns})}), reply_to=message
    )


def _refusal_mod(message: Message, context: Context, call_next: Any) -> Message:
    """Turn a client's `BudgetSpent` into an error reply, which the round survives."""
    try:
        return call_next(message, context)
    except BudgetSpent as refusal:
        return Message(Error(REFUSED, f"client {context.node_id}: {refusal}"), reply_to=message)


class _FlowerClient(NumPyClient):
    """A `Client` as Flower's NumPyClient.

    It is rebuilt for each message, so the client's state lives in `context.state`.
    """

    def __init__(self, client: Client, context: Context) -> None:
        self._client = client
        self._records: Any = context.state
        # A user's rule could keep a hold on the arrays in its state.
        self._holds = IN_PROCESS in context.run_config and client.program.rule is None

    def _weights(self, parameters: NDArrays, config: dict[str, Any]) -> ArrayDict:
        """Assemble the model's weights from the parameters and the config's buffers."""
        buffers = load(config[BUFFERS]) if BUFFERS in config else {}
        return self._client.program.layout.assembled(parameters, buffers)

    def fit(self, parameters: NDArrays, config: dict[str, Any]) -> tuple[NDArrays, int, dict[str, Scalar]]:
        """Take a turn, and keep the client's state."""
        state = state_in(self._records)
        reply = self._client.take_turn(self._weights(parameters, config), config, state)
        if not isinstance(self._records.get(STATE), _UnserialisedState):
            self._records[STATE] = _UnserialisedState(state) if self._holds else state_record(state)
        return reply

    def evaluate(self, parameters: NDArrays, config: dict[str, Any]) -> tuple[float, int, dict[str, Any]]:
        scores = self._client.scores(self._weights(parameters, config))
        return scores["loss"], len(self._client.data.train), scores
