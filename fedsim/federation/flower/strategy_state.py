"""The state of strategies and hooks as plain data, so that a checkpoint needs no pickle."""

import functools
import inspect
import logging
import random
import sys
from collections import deque
from dataclasses import dataclass
from pathlib import PurePath
from types import ModuleType
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord
from flwr.common import Parameters

from fedsim.errors import Unstorable
from fedsim.federation.flower.message_api import from_record, to_record
from fedsim.store.records import storable
from fedsim.types import ArrayDict

_PLAIN = (type(None), bool, int, float, str)


def _numpy_generator(state: dict[str, Any]) -> np.random.Generator:
    rebuilt = np.random.Generator(np.random.PCG64())
    rebuilt.bit_generator.state = state
    return rebuilt


def _python_generator(state: tuple) -> random.Random:
    rebuilt = random.Random()
    rebuilt.setstate(state)
    return rebuilt


def _tensor(array: np.ndarray) -> Any:
    import torch

    return torch.from_numpy(array)


def _is_tensor(value: object) -> bool:
    """Say whether a value is a torch tensor, without importing torch for a study that needs none."""
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def _is_module(value: object) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].nn.Module)


# For each type: how to take it apart into simpler ones, and how to put it together again.
_FORMS: dict[type, tuple[Any, Any]] = {
    tuple: (list, tuple),
    set: (list, set),
    dict: (lambda value: [list(item) for item in value.items()], dict),
    deque: (lambda value: [list(value), value.maxlen], lambda parts: deque(*parts)),
    bytes: (lambda value: np.frombuffer(value, np.uint8), np.ndarray.tobytes),
    Parameters: (lambda value: [value.tensors, value.tensor_type], lambda parts: Parameters(*parts)),
    ArrayRecord: (from_record, to_record),
    ConfigRecord: (dict, ConfigRecord),
    np.random.Generator: (lambda value: value.bit_generator.state, _numpy_generator),
    random.Random: (random.Random.getstate, _python_generator),
}
_REBUILD = {kind.__name__: rebuild for kind, (_, rebuild) in _FORMS.items()} | {"Tensor": _tensor}


def _enclosed(value: object) -> list[object]:
    """List the values that a function carries with it, through any functions among them."""
    if isinstance(value, functools.partial):
        parts = [value.func, *value.args, *value.keywords.values()]
    elif inspect.isfunction(value):
        parts = [cell.cell_contents for cell in value.__closure__ or ()]
    else:
        return [value]
    return [inner for part in parts if part is not value for inner in _enclosed(part)]


def _is_constant(value: object) -> bool:
    """Say whether a value holds nothing that can change in place.

    Constants are not stored, so the key behind the noise is in no checkpoint.
    """
    fixed = (*_PLAIN, bytes, type, PurePath, logging.Logger, ModuleType)
    return all(isinstance(part, fixed) or inspect.isbuiltin(part) for part in _enclosed(value))


def _is_holder(value: object) -> bool:
    """Say whether a value is an object whose state is captured attribute by attribute."""
    is_container = type(value) in _FORMS or isinstance(value, dict | list) or _is_tensor(value)
    return hasattr(value, "__dict__") and not (
        is_container
        or inspect.isroutine(value)
        or isinstance(value, functools.partial)
        or _is_constant(value)
    )


@storable
@dataclass(frozen=True)
class Captured:
    """An object's attributes: an outline, and the arrays that it refers to by number."""

    arrays: ArrayDict
    outline: dict[str, Any]


class StateKeeper:
    """Captures an object's attributes, and restores them into a newly built one.

    Objects and functions are never made from stored data: they must be there when it is built.
    """

    def __init__(self, owner: object) -> None:
        self._owner = owner
        self._initial_values: dict[str, object] = {}
        self._closed_over: dict[str, list[object]] = {}
        self._note(owner, "")

    def _note(self, holder: object, path: str) -> None:
        """Remember the attributes that an object was built with, recursively."""
        for name, value in vars(holder).items():
            is_new = all(value is not known for known in self._initial_values.values())
            self._initial_values[f"{path}.{name}"] = value
            self._closed_over[f"{path}.{name}"] = _enclosed(value)
            if is_new and _is_holder(value):
                self._note(value, f"{path}.{name}")

    def _is_as_built(self, value: object, place: str) -> bool:
        """Say whether a value is a constant that a newly built object would have too."""
        return _is_constant(value) and _enclosed(value) == self._closed_over[place]

    def capture(self) -> Captured:
        """Copy the object's state into plain data, or raise `Unstorable`."""
        arrays: ArrayDict = {}
        seen: dict[int, tuple[int, object]] = {}  # holds each value, so that its id is not reused

        def attributes(holder: object, path: str) -> dict[str, Any]:
            """Outline an object's attributes, without the constants that it was built with."""
            stored = {}
            for name, value in vars(holder).items():
                place = f"{path}.{name}"
                unchanged = place in self._initial_values and self._initial_values[place] is value
                if unchanged and _is_holder(value) and not _is_module(value):
                    if id(value) not in holders:
                        holders.add(id(value))
                        stored[name] = {"attributes": attributes(value, place)}
                elif type(value) in _PLAIN or not (unchanged and self._is_as_built(value, place)):
                    stored[name] = data(value, place)
            return stored

        def data(value: Any, place: str) -> Any:
            """Outline one value, and put its arrays aside."""
            kind = type(value)
            if kind in _PLAIN:
                return value
            if id(value) in seen:
                return {"same as": seen[id(value)][0]}
            number = len(seen)
            seen[id(value)] = (number, value)
            if kind is list:
                return {"number": number, "list": [data(item, place) for item in value]}
            if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biuf":
                arrays[str(number)] = np.asarray(value)
                return {"number": number, "scalar": kind is not np.ndarray}
            if _is_tensor(value) and kind.__name__ == "Tensor" and value.is_cpu and not value.requires_grad:
                return {"number": number, "form": "Tensor", "parts": data(value.numpy(), place)}
            foreign_generator = (
                kind is np.random.Generator and type(value.bit_generator) is not np.random.PCG64
            )
            if kind not in _FORMS or foreign_generator:
                raise Unstorable(f"{place.lstrip('.')} holds a {kind.__name__}")
            return {"number": number, "form": kind.__name__, "parts": data(_FORMS[kind][0](value), place)}

        holders = {id(self._owner)}
        try:
            return Captured(arrays, attributes(self._owner, ""))
        except RecursionError:
            raise Unstorable("its state refers to itself") from None

    def restore(self, captured: Captured) -> None:
        """Set the object's attributes from a captured state."""
        built: dict[int, Any] = {}

        def value_of(stored: Any) -> Any:
            """Rebuild one value from its outline."""
            if not isinstance(stored, dict):
                return stored
            if "same as" in stored:
                return built[stored["same as"]]
            if "list" in stored:
                value: Any = [value_of(item) for item in stored["list"]]
            elif "form" in stored:
                value = _REBUILD[stored["form"]](value_of(stored["parts"]))
            else:
                array = captured.arrays[str(stored["number"])]
                value = array[()] if stored["scalar"] else array.copy()
            built[stored["number"]] = value
            return value

        def fill(holder: object, attributes: dict[str, Any]) -> None:
            for name, stored in attributes.items():
                if isinstance(stored, dict) and "attributes" in stored:
                    fill(vars(holder)[name], stored["attributes"])
                else:
                    vars(holder)[name] = value_of(stored)

        fill(self._owner, captured.outline)
