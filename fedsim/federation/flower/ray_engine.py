"""Runs the clients on Flower's simulation engine.

The simulation starts once for a whole run, and its nodes are only couriers: an envelope takes some clients'
messages and states to a worker, which runs each client's ClientApp and sends replies and states back. So any
number of trainings and hooks share one start of Ray, and the states stay where a checkpoint reaches them.
"""

import copy
import math
import pickle
import sys
import threading
import time
import traceback
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from functools import lru_cache
from pathlib import Path
from types import ModuleType
from typing import Any

from flwr.app import ConfigRecord, Context, Message, MessageType, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp

from fedsim.errors import SettingsError, TrainingError
from fedsim.federation.flower.compat import RUN_ID, task_identity
from fedsim.federation.flower.grids import ClientGrid, Node
from fedsim.federation.flower.ray_session import ray_session
from fedsim.runtime.process import repeatable_gpu

_COURIERS_A_WORKER = 2  # evens out clients of unequal size; each more costs a call to Ray
_POLL_SECONDS = 0.01


class RayEngine:
    """The engine that runs clients in Ray's workers, through one Flower simulation."""

    def __init__(self, address: str | None = None, workers: int = 1, device: str = "cpu") -> None:
        self.address, self.workers, self.device = address, workers, device
        self._courier = _Courier(on_gpu=device != "cpu")
        self._grid: Future[Grid] = Future()

    def __enter__(self) -> "RayEngine":
        """Start Ray and Flower's simulation, and wait until all couriers have joined."""
        with ExitStack() as stack:
            stack.enter_context(ray_session(self.address, self.workers))
            from flwr.simulation import run_simulation

            workers, resources = self._capacity()
            finished = threading.Event()
            server = ServerApp()

            @server.main()
            def lend_grid(grid: Grid, context: Context) -> None:
                self._grid.set_result(grid)
                finished.wait()

            client = ClientApp()
            client.query()(self._courier.answer)
            couriers = workers * _COURIERS_A_WORKER
            self._simulation = stack.enter_context(ThreadPoolExecutor(1)).submit(
                run_simulation, server, client, couriers, backend_config={"client_resources": resources}
            )
            stack.callback(finished.set)
            while not self._grid.done() or len(list(self._grid.result().get_node_ids())) < couriers:
                self._wait()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        self._courier.nodes = None
        self._stack.close()

    def _capacity(self) -> tuple[int, dict[str, Any]]:
        """Work out how many workers Flower will start, and what each reserves."""
        import ray

        machines = [node["Resources"] for node in ray.nodes() if node["Resources"].get("CPU", 0) >= 1]
        share = 0.0
        if self.address and self.device != "cpu":
            if self.device != "cuda":
                raise SettingsError(
                    f"A Ray cluster picks each worker's GPU: use device=cuda, not {self.device}."
                )
            machines = [machine for machine in machines if machine.get("GPU")]
            share = min(
                [
                    1.0,
                    *(
                        math.floor(100 * machine["GPU"] / machine["CPU"]) / 100 or 0.01
                        for machine in machines
                    ),
                ]
            )
        if not machines:
            raise SettingsError(f"The Ray cluster at {self.address} has no machine for device={self.device}.")
        return sum(int(machine["CPU"]) for machine in machines), {"num_cpus": 1, "num_gpus": share}

    def _wait(self) -> None:
        """Sleep briefly, or raise if the simulation has ended."""
        if self._simulation.done():
            self._simulation.result()
            raise TrainingError("Flower's simulation ended early. Run the same command again to resume.")
        time.sleep(_POLL_SECONDS)

    def connect(self, nodes: Sequence[Node]) -> ClientGrid:
        return _RayGrid(self, nodes)

    def carry(self, nodes: Any, parcels: list[bytes]) -> list[bytes]:
        """Send the parcels to the workers, and return their answers in order.

        `nodes` refers to the clients in Ray's store.
        """
        grid = self._grid.result()
        couriers = sorted(grid.get_node_ids())[: len(parcels)]
        step = len(couriers)
        self._courier.nodes = nodes
        envelopes = [
            Message(_wrapped(parcels[place::step]), courier, MessageType.QUERY)
            for place, courier in enumerate(couriers)
        ]
        sent = list(grid.push_messages(envelopes))
        waiting = {message_id: place for place, message_id in zip(range(step), sent, strict=True)}
        answers = [b""] * len(parcels)
        while waiting:
            self._wait()
            for reply in grid.pull_messages(list(waiting)):
                if reply.has_error():
                    raise TrainingError(
                        f"A Ray worker failed: {reply.error.reason}\nIf it ran out of memory, lower workers. "
                        "Each machine of a cluster needs this fedsim. Run the command again to resume."
                    )
                answers[waiting.pop(reply.metadata.reply_to_message_id) :: step] = _unwrapped(reply)
        return answers


class _RayGrid(ClientGrid):
    """Runs the clients on Ray, and sends each one's state there and back with its message."""

    def __init__(self, engine: RayEngine, nodes: Sequence[Node]) -> None:
        super().__init__(nodes)
        self._engine = engine
        self._stored = _store(nodes)

    def deliver(self, messages: list[Message]) -> list[Message]:
        if not messages:
            return []
        clients = [message.metadata.dst_node_id for message in messages]
        if len(set(clients)) < len(clients):  # a client's second message must see the state of its first
            return [reply for message in messages for reply in self.deliver([message])]
        parcels = [pickle.dumps((message, self.states[message.metadata.dst_node_id])) for message in messages]
        replies = []
        for client, answer in zip(clients, self._engine.carry(self._stored, parcels), strict=True):
            result = pickle.loads(answer)
            if isinstance(result, Exception):
                raise result
            reply, self.states[client] = result
            replies.append(reply)
        return replies


class _Courier:
    """The Flower node that runs clients in a worker.

    Flower pickles the ClientApp for each message, so `nodes` reaches the worker as it is at that time.
    """

    nodes: Any = None

    def __init__(self, on_gpu: bool) -> None:
        self.on_gpu = on_gpu

    def answer(self, envelope: Message, context: Context) -> Message:
        """Run the client of each parcel in the envelope."""
        # A worker inherits none of torch's flags.
        with task_identity(), repeatable_gpu() if self.on_gpu else nullcontext():
            answers = [_run_client(_fetch(self.nodes), parcel) for parcel in _unwrapped(envelope)]
            return Message(_wrapped(answers), reply_to=envelope)


def _wrapped(parcels: list[bytes]) -> RecordDict:
    return RecordDict({"parcels": ConfigRecord({"parcels": parcels})})


def _unwrapped(envelope: Message) -> Any:
    return envelope.content.config_records["parcels"]["parcels"]


def _run_client(nodes: Sequence[Node], parcel: bytes) -> bytes:
    """Run one client in a worker, and pickle its reply and state, or its error."""
    message, state = pickle.loads(parcel)
    client = message.metadata.dst_node_id
    context = Context(RUN_ID, client, {"partition-id": client}, state, {})
    try:
        # Arrays in Ray's store are read-only, which torch warns of.
        return pickle.dumps((copy.deepcopy(nodes[client]).app()(message, context), context.state))
    except Exception as error:
        where = f"Raised on client {client}, in round {message.metadata.group_id}."
        return _pickled_error(error, f"{where}\n{traceback.format_exc()}")


def _pickled_error(error: Exception, note: str) -> bytes:
    """Pickle an error with a note, or a RuntimeError in its place.

    A traceback does not survive pickling, and some exceptions do not either.
    """
    from ray import cloudpickle

    try:
        copied = pickle.loads(cloudpickle.dumps(error))
    except Exception:
        copied = RuntimeError(f"{type(error).__name__}: {error}")
    copied.add_note(note)
    return bytes(cloudpickle.dumps(copied))


@lru_cache(maxsize=4)  # a training and the hooks that watch it
def _fetch(stored: Any) -> Sequence[Node]:
    """Get the clients from Ray's store."""
    import ray

    nodes: Sequence[Node] = ray.get(stored)
    return nodes


def _store(nodes: Sequence[Node]) -> Any:
    """Put the clients in Ray's store. Code from the working folder goes with them, for other machines."""
    import ray

    with ExitStack() as stack:
        for module in _working_modules():
            ray.cloudpickle.register_pickle_by_value(module)
            stack.callback(ray.cloudpickle.unregister_pickle_by_value, module)
        try:
            return ray.put(list(nodes))
        except TypeError as error:
            raise SettingsError(
                "engine=ray must send your model, hooks and client rule to other processes, and one of them "
                f"holds something that cannot be sent, such as an open file. Use engine=local. {error}"
            ) from None


def _working_modules() -> list[ModuleType]:
    """List the modules that were imported from the working folder, other than fedsim."""
    here = Path.cwd()
    return [
        module
        for name, module in list(sys.modules.items())
        if getattr(module, "__name__", None) == name
        and name.partition(".")[0] != "fedsim"
        and str(vars(module).get("__file__")).startswith(str(here.joinpath(*name.split("."))))
    ]
