"""A turn's instruction and result as one record each, for clients whose mods need no other layout.

Flower's own layout makes four records and an object for each array, and parses each array's header anew. For
a small client that takes five times as long as its training.
"""

import io
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
from flwr.app import ConfigRecord, RecordDict
from flwr.common import Code, FitIns, FitRes, Parameters, Status, bytes_to_ndarray, ndarray_to_bytes
from flwr.server.strategy import FedAvg, Strategy

TURN, MASKED = "fedsim.turn", "fedsim.masked"
_TENSORS, _EXAMPLES = "fedsim.tensors", "fedsim.examples"
_FIRST_VERSION = b"\x93NUMPY\x01\x00"
_MOST_JOINED_BYTES = 2**17


@lru_cache(4096)
def _header(dtype: np.dtype, shape: tuple[int, ...]) -> bytes:
    """Make the .npy header for arrays of this type and shape."""
    whole = ndarray_to_bytes(blank := np.zeros(shape, dtype))
    return whole[: len(whole) - blank.nbytes]


@lru_cache(4096)
def _parsed_header(header: bytes) -> tuple[Any, ...]:
    """Parse a .npy header into shape, Fortran order and type."""
    return np.lib.format.read_array_header_1_0(io.BytesIO(header[len(_FIRST_VERSION) :]))


def to_tensor(array: np.ndarray) -> bytes:
    """Serialise an array as Flower's `ndarray_to_bytes` does, with a cached header."""
    array = np.asarray(array)
    return _header(array.dtype, array.shape) + array.tobytes()


def from_tensor(tensor: bytes) -> np.ndarray:
    """Read an array as Flower's `bytes_to_ndarray` does, with a cached header."""
    if not tensor.startswith(_FIRST_VERSION):
        return bytes_to_ndarray(tensor)
    start = 10 + int.from_bytes(tensor[8:10], "little")
    shape, by_column, dtype = _parsed_header(tensor[:start])
    return np.frombuffer(tensor, dtype, offset=start).reshape(shape, order="F" if by_column else "C").copy()


def pack_instructions(instructions: Sequence[FitIns]) -> list[RecordDict]:
    """Pack each instruction as one record. Consecutive identical instructions share theirs."""
    packed: list[RecordDict] = []
    for before, ins in zip([None, *instructions], instructions, strict=False):
        if before is ins:
            packed.append(packed[-1])
        else:
            packed.append(RecordDict({TURN: ConfigRecord({**ins.config, _TENSORS: ins.parameters.tensors})}))
    return packed


def unpack_instruction(content: Any) -> tuple[list[np.ndarray], dict[str, Any]]:
    """Read the arrays and the config of a packed instruction."""
    config = dict(content[TURN].items())
    return list(map(from_tensor, config.pop(_TENSORS))), config


def pack_result(arrays: Sequence[np.ndarray], examples: int, metrics: dict[str, Any]) -> RecordDict:
    """Pack a client's arrays, weight and metrics as one record."""
    return RecordDict(
        {TURN: ConfigRecord({**metrics, _TENSORS: list(map(to_tensor, arrays)), _EXAMPLES: examples})}
    )


def unpack_result(content: Any) -> FitRes:
    """Read a packed result as Flower's `FitRes`."""
    metrics = dict(content[TURN].items())
    parameters = Parameters(list(metrics.pop(_TENSORS)), "numpy.ndarray")
    return FitRes(Status(Code.OK, "Success"), parameters, metrics.pop(_EXAMPLES), metrics)


def aggregate_fit(
    strategy: Strategy, server_round: int, results: list, failures: list
) -> tuple[Parameters | None, dict[str, Any]]:
    """Let a strategy aggregate the results. Flower's own FedAvg gets a small model as one array.

    It averages number by number, so the result is the same, and it parses one header for each client.
    """
    is_plain_fedavg = type(strategy) is FedAvg and "aggregate_fit" not in vars(strategy)
    if not (is_plain_fedavg and results and _can_be_joined(results[0][1].parameters)):
        return strategy.aggregate_fit(server_round, results, failures)
    joined = [(proxy, replace(reply, parameters=_joined(reply.parameters))) for proxy, reply in results]
    mean, metrics = strategy.aggregate_fit(server_round, joined, failures)
    if mean is None:
        return None, metrics
    return _split(mean, like=results[0][1].parameters), metrics


def _can_be_joined(parameters: Parameters) -> bool:
    """Tell whether the arrays are small, and all of one type."""
    if sum(map(len, parameters.tensors)) > _MOST_JOINED_BYTES:
        return False
    return len({from_tensor(tensor).dtype for tensor in parameters.tensors}) == 1


def _joined(parameters: Parameters) -> Parameters:
    """Put all the arrays' numbers into one."""
    numbers = np.concatenate(list(map(from_tensor, parameters.tensors)), axis=None)
    return replace(parameters, tensors=[to_tensor(numbers)])


def _split(joined: Parameters, like: Parameters) -> Parameters:
    """Cut one array back into arrays with the shapes of `like`."""
    arrays = list(map(from_tensor, like.tensors))
    parts = np.split(from_tensor(joined.tensors[0]), np.cumsum([array.size for array in arrays])[:-1])
    tensors = [to_tensor(part.reshape(array.shape)) for part, array in zip(parts, arrays, strict=True)]
    return replace(joined, tensors=tensors)
