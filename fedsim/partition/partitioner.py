"""Run a partitioner, built in or the user's own, and check what it returns."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from fedsim.errors import SettingsError
from fedsim.partition.flower_datasets import FlowerPartitioner
from fedsim.types import TRAIN

_INTERFACE = (
    "A partitioner is called with (labels, splits, sites, clients, generator), and returns a client number "
    "for each row, or one array of row positions for each client."
)


def partition_rows(
    partitioner: Callable[..., object],
    name: str,
    labels: np.ndarray,
    splits: np.ndarray,
    sites: np.ndarray | None,
    groups: np.ndarray | None,
    clients: int,
    generator: np.random.Generator,
    holds_clients_out: bool = False,
    table: Any = None,
) -> np.ndarray:
    """Assign each row to a client. The partitioner sees a group's first row, and the others follow it.

    Only Flower Datasets' partitioners see `table`, and only they may leave rows out: those get the client -1.
    """
    if groups is None:
        seen = follows = np.arange(len(labels))
    else:
        _, seen, follows = np.unique(groups, return_index=True, return_inverse=True)
    training = splits[seen] == TRAIN
    if clients > training.sum():
        raise SettingsError(
            f"clients={clients} is too many: each client needs training rows, and there are only "
            f"{training.sum()} training {'rows' if groups is None else 'groups'}. "
            f"Use at most clients={training.sum()}."
        )
    arguments = (labels[seen], splits[seen], None if sites is None else sites[seen], clients, generator)
    try:
        inspect.signature(partitioner).bind(*arguments)
    except TypeError as error:
        raise SettingsError(f"The partition {name} has the wrong interface: {error}. {_INTERFACE}") from None
    if isinstance(partitioner, FlowerPartitioner):
        owners = replace(partitioner, table=None if table is None else table.iloc[seen])(*arguments)
    else:
        owners = _owners(partitioner(*arguments), name, len(seen), clients)
    idle = np.setdiff1d(np.arange(clients), owners if holds_clients_out else owners[training])
    if idle.size:
        raise SettingsError(
            f"The partition {name} leaves {idle.size} of {clients} clients with no training rows (the first "
            f"is client {idle[0]}). Use fewer clients, or give each client more rows."
        )
    return owners[follows]


def _owners(result: Any, name: str, rows: int, clients: int) -> np.ndarray:
    """Check what a partitioner returned, and turn it into each row's client."""
    try:
        by_client = len(result) > 0 and np.ndim(next(iter(result))) > 0
    except TypeError:
        raise SettingsError(f"The partition {name} returned {type(result).__name__}. {_INTERFACE}") from None
    if by_client:
        return _from_parts(
            [_integers(part, name, rows, "row positions") for part in result], name, rows, clients
        )
    owners = _integers(result, name, clients, "client numbers")
    if len(owners) != rows:
        raise SettingsError(
            f"The partition {name} returned {len(owners)} client numbers for {rows} rows. Validation and "
            f"test rows need a client too. {_INTERFACE}"
        )
    return owners


def _integers(values: Any, name: str, end: int, what: str) -> np.ndarray:
    """Check that `values` are a flat array of integers from 0 to below `end`."""
    array = np.asarray(values)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise SettingsError(
            f"The partition {name} returned {what} that are not a flat array of integers. {_INTERFACE}"
        )
    if array.size and not 0 <= array.min() <= array.max() < end:
        raise SettingsError(
            f"The partition {name} returned {what} from {array.min()} to {array.max()}; "
            f"they must lie from 0 to {end - 1}."
        )
    return array.astype(np.int64)


def _from_parts(parts: list[np.ndarray], name: str, rows: int, clients: int) -> np.ndarray:
    """Turn each client's row positions into each row's client. Every row must appear once."""
    if len(parts) != clients:
        raise SettingsError(f"The partition {name} returned {len(parts)} parts for {clients} clients.")
    positions = np.concatenate(parts)
    times = np.bincount(positions, minlength=rows)
    for wrong, fault in ((times > 1, "returned overlapping rows"), (times == 0, "left rows out")):
        if wrong.any():
            raise SettingsError(
                f"The partition {name} {fault} ({wrong.sum()}; the first is row {wrong.argmax()}). "
                "Every row, validation and test rows too, must go to exactly one client."
            )
    owners = np.empty(rows, np.int64)
    owners[positions] = np.repeat(np.arange(clients), [len(part) for part in parts])
    return owners
