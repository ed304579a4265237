"""Every name of Flower's that is not in its public API. pyproject.toml holds Flower to the tested version."""

from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.common import Parameters
from flwr.compat.common import recorddict_compat as records
from flwr.server import LegacyContext
from flwr.server.compat.grid_client_proxy import GridClientProxy as GridClientProxy
from flwr.server.strategy import Strategy
from flwr.server.workflow import SecAggPlusWorkflow
from flwr.server.workflow.constant import MAIN_CONFIGS_RECORD, MAIN_PARAMS_RECORD, Key
from flwr.supercore import telemetry
from flwr.supercore.task_identity import TaskIdentity

from fedsim.federation.flower.packing import TURN

RUN_ID = 1
pack_fit, pack_evaluate = records.fitins_to_recorddict, records.evaluateins_to_recorddict
unpack_fit, unpack_evaluate = records.recorddict_to_fitres, records.recorddict_to_evaluateres


def silence_telemetry() -> None:
    """Turn Flower's telemetry off, also for a caller who imported Flower before fedsim."""
    telemetry.FLWR_TELEMETRY_ENABLED = "0"


@contextmanager
def task_identity() -> Iterator[None]:
    """Set a task identity for the block, since Flower makes a Message only inside a task."""
    names = ("_task_id", "_run_id", "_node_id")
    before = [getattr(TaskIdentity, name) for name in names]
    TaskIdentity.task_id = TaskIdentity.run_id = TaskIdentity.node_id = RUN_ID
    try:
        yield
    finally:
        for name, value in zip(names, before, strict=True):
            setattr(TaskIdentity, name, value)


def asks_to_train(message: Message) -> bool:
    """Say whether a message carries the model to train.

    Under SecAgg+ a round has several messages of the type "train", and only one holds the model.
    """
    return TURN in message.content or "fitins.parameters" in message.content


def workflow_context(strategy: Strategy, parameters: Parameters, server_round: int) -> LegacyContext:
    """Build the context that a workflow needs to run one round."""
    state = RecordDict(
        {
            MAIN_CONFIGS_RECORD: ConfigRecord({Key.CURRENT_ROUND: server_round}),
            MAIN_PARAMS_RECORD: records.parameters_to_arrayrecord(parameters, keep_input=True),
        }
    )
    return LegacyContext(Context(RUN_ID, 0, {}, state, {}), strategy=strategy)


@dataclass(frozen=True)
class MaskedRound:
    """A round of SecAgg+ before unmasking. Each client shares masks with `shares - 1` neighbours."""

    asked: Set[int]
    replied: Set[int]
    neighbours: Mapping[int, Set[int]]
    shares: int


class GuardedSecAgg(SecAggPlusWorkflow):
    """SecAgg+ that unmasks a round only if `may_unmask` allows it.

    The guard hangs on the names of two of Flower's stages. If either changes, this raises.
    """

    def __init__(self, may_unmask: Callable[[MaskedRound], bool], *arguments: Any, **options: Any) -> None:
        for stage in ("collect_masked_vectors_stage", "unmask_stage"):
            if not hasattr(SecAggPlusWorkflow, stage):
                raise _unguarded()
        super().__init__(*arguments, **options)
        self._may_unmask = may_unmask
        self._allowed = False

    def collect_masked_vectors_stage(self, grid: Any, context: Any, state: Any) -> bool:
        """Collect the masked vectors, and halt unless their sum may be unmasked."""
        if super().collect_masked_vectors_stage(grid, context, state):
            clients = (state.sampled_node_ids, state.active_node_ids, state.nid_to_neighbours)
            self._allowed = self._may_unmask(MaskedRound(*clients, state.num_shares))
        return self._allowed

    def unmask_stage(self, grid: Any, context: Any, state: Any) -> bool:
        self.require_allowed()
        return super().unmask_stage(grid, context, state)

    def require_allowed(self) -> None:
        """Raise unless the guard has allowed this round."""
        if not self._allowed:
            raise _unguarded()


def _unguarded() -> RuntimeError:
    return RuntimeError(
        "This version of Flower runs SecAgg+ in other stages than fedsim guards, so a sum with too little "
        "noise could be unmasked. Install the version of flwr that fedsim requires."
    )
