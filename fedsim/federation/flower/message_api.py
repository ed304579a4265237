"""Flower's Message API: its strategies (flwr.serverapp.strategy) against NumPyClients, and its arrays."""

import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Error, Message, MessageType, MetricRecord, RecordDict
from flwr.common import EvaluateIns, FitIns, Parameters, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server.strategy import Strategy
from flwr.serverapp.strategy import Strategy as MessageStrategy

from fedsim.errors import SettingsError
from fedsim.federation.flower.grids import DROPPED, SynchronousGrid
from fedsim.types import ArrayDict

_POLLS, _POLL_SECONDS = 4, 2.5
_NORM_BIT = "norm_bit"
"""What Flower's adaptiveclipping_mod adds to a reply."""


class _CohortGrid(SynchronousGrid):
    """Shows a strategy this round's clients, and ends its wait for more, which would last for ever."""

    def __init__(self, nodes: list[int]) -> None:
        self._nodes = nodes
        self._polls = 0
        self._since = time.monotonic()

    def get_node_ids(self) -> list[int]:
        self._polls += 1
        if self._polls >= _POLLS and time.monotonic() - self._since > _POLL_SECONDS:
            raise too_few_clients(len(self._nodes))
        return list(self._nodes)

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> list[Message]:
        raise SettingsError(
            "The strategy sends messages of its own. fedsim's clients answer only those that configure_train "
            "and configure_evaluate return; use a ClientRule or a hook for more."
        )


def too_few_clients(available: int) -> SettingsError:
    """Make the error for a strategy that waits for more clients than a round has."""
    return SettingsError(
        f"The strategy waits for more clients than the {available} in a round. Lower its minimums, or raise "
        "clients or participation."
    )


class MessageBridge(Strategy):
    """Gives a Message API strategy the interface of flwr.server.strategy. `names` label the arrays."""

    def __init__(self, strategy: MessageStrategy, names: Sequence[str] | None = None) -> None:
        self.strategy = strategy
        self.names = names
        self.train_config = ConfigRecord()
        self.evaluate_config = ConfigRecord()

    def initialize_parameters(self, client_manager: Any) -> None:
        return None

    def evaluate(self, server_round: int, parameters: Parameters) -> None:
        return None

    def configure_fit(self, server_round: int, parameters: Parameters, client_manager: Any) -> list:
        arguments = (server_round, self._record(parameters), self.train_config)
        return self._instructions(self.strategy.configure_train, arguments, client_manager, FitIns)

    def configure_evaluate(self, server_round: int, parameters: Parameters, client_manager: Any) -> list:
        arguments = (server_round, self._record(parameters), self.evaluate_config)
        return self._instructions(self.strategy.configure_evaluate, arguments, client_manager, EvaluateIns)

    def aggregate_fit(
        self, server_round: int, results: list, failures: list
    ) -> tuple[Parameters | None, dict]:
        """Turn results and failures into Messages, and call the strategy's `aggregate_train`."""
        key = getattr(self.strategy, "arrayrecord_key", "arrays")
        replies = [
            self._reply(proxy, result, result.metrics, {key: self._record(result.parameters)})
            for proxy, result in results
        ]
        for failure in failures:
            asked = Message(RecordDict(), getattr(failure, "client", 0), MessageType.TRAIN)
            replies.append(Message(Error(DROPPED, str(failure)), reply_to=asked))
        arrays, metrics = self.strategy.aggregate_train(server_round, replies)
        return None if arrays is None else self._parameters(arrays), dict(metrics or {})

    def aggregate_evaluate(self, server_round: int, results: list, failures: list) -> tuple[None, dict]:
        replies = [self._reply(proxy, result, result.metrics, {}) for proxy, result in results]
        return None, dict(self.strategy.aggregate_evaluate(server_round, replies) or {})

    def _record(self, parameters: Parameters) -> ArrayRecord:
        arrays = parameters_to_ndarrays(parameters)
        return to_record(dict(zip(self.names, arrays, strict=True))) if self.names else ArrayRecord(arrays)

    def _parameters(self, record: ArrayRecord) -> Parameters:
        in_order = self.names if self.names and set(self.names) == set(record) else list(record)
        return ndarrays_to_parameters([record[name].numpy() for name in in_order])

    def _instructions(self, configure: Any, arguments: tuple, client_manager: Any, kind: type) -> list:
        """Call a `configure_*` method, and turn its Messages into legacy instructions."""
        proxies = {int(cid): proxy for cid, proxy in client_manager.all().items()}
        instructions = []
        for message in configure(*arguments, _CohortGrid(list(proxies))):
            content, node = message.content, message.metadata.dst_node_id
            if len(content.array_records) != 1 or node not in proxies:
                raise SettingsError(
                    f"The strategy {type(self.strategy).__name__} must send each message to a node of this "
                    "round, with one ArrayRecord. Other arrays can travel as bytes in its ConfigRecord."
                )
            [arrays] = content.array_records.values()
            config = {
                key: value for record in content.config_records.values() for key, value in record.items()
            }
            instructions.append((proxies[node], kind(self._parameters(arrays), config)))
        return instructions

    def _reply(self, proxy: Any, result: Any, metrics: dict[str, Any], records: dict[str, Any]) -> Message:
        """Turn a legacy result into the Message that the strategy expects."""
        numbers = {key: value for key, value in metrics.items() if type(value) in (int, float)}
        if _NORM_BIT in metrics:  # A MetricRecord holds no bool.
            numbers[_NORM_BIT] = int(metrics[_NORM_BIT])
        others = {key: value for key, value in metrics.items() if key not in numbers}
        weight = {getattr(self.strategy, "weighted_by_key", "num-examples"): result.num_examples}
        content = RecordDict({**records, "metrics": MetricRecord({**numbers, **weight})})
        if others:
            content["extras"] = ConfigRecord(others)
        kind = MessageType.TRAIN if records else MessageType.EVALUATE
        return Message(content, reply_to=Message(RecordDict(), int(proxy.cid), kind))


def to_record(arrays: Mapping[str, np.ndarray]) -> ArrayRecord:
    return ArrayRecord({name: Array(np.asarray(array)) for name, array in arrays.items()})


def from_record(record: ArrayRecord) -> ArrayDict:
    return {name: array.numpy() for name, array in record.items()}
