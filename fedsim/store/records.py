"""Typed records and weights as safetensors, so that reading them back runs no code."""

import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import fields
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load, save

from fedsim.errors import StoreError
from fedsim.runtime.progress import notice
from fedsim.store.checksums import fault
from fedsim.store.files import write_bytes
from fedsim.types import ArrayDict

Kind = TypeVar("Kind", bound=type)
_KINDS: dict[str, Any] = {}
_BLANK = b"0" * 64
_CHECKSUM = re.compile(rb'"sha256":"([0-9a-f]{64})"')


def storable(kind: Kind) -> Kind:
    """Let a dataclass be part of a record. No other class is ever made from stored data."""
    _KINDS[kind.__name__] = kind
    return kind


def arrays_to_bytes(arrays: ArrayDict, metadata: dict[str, str] | None = None) -> bytes:
    """Serialise named arrays as safetensors."""
    # safetensors writes an array's memory as it lies, whatever its strides.
    return save({name: np.asarray(array, order="C") for name, array in arrays.items()}, metadata)


def to_bytes(record: Any, metadata: dict[str, str] | None = None) -> bytes:
    """Serialise a record: storable dataclasses, dicts, lists, arrays, bytes and plain values."""
    arrays: ArrayDict = {}

    def packed(value: Any) -> Any:
        """Outline one value as JSON data, and put its arrays aside."""
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, np.ndarray | bytes):
            key, is_bytes = str(len(arrays)), isinstance(value, bytes)
            arrays[key] = np.frombuffer(value, np.uint8) if is_bytes else np.asarray(value)
            return ["bytes" if is_bytes else "array", key]
        if isinstance(value, list):
            return ["list", [packed(item) for item in value]]
        if isinstance(value, dict):
            return ["dict", [[key, packed(item)] for key, item in value.items()]]
        if type(value).__name__ not in _KINDS:
            raise TypeError(f"A record cannot hold a {type(value).__name__}.")
        return [type(value).__name__, [packed(getattr(value, field.name)) for field in fields(value)]]

    outline = json.dumps(packed(record)).encode()
    return arrays_to_bytes({**arrays, "outline": np.frombuffer(outline, np.uint8)}, metadata)


def from_bytes(content: bytes) -> Any:
    """Rebuild a record that `to_bytes` serialised."""
    arrays = load(content)

    def unpacked(stored: Any) -> Any:
        """Rebuild one value from its outline."""
        if not isinstance(stored, list):
            return stored
        kind, parts = stored
        if kind in ("array", "bytes"):
            return arrays[parts] if kind == "array" else arrays[parts].tobytes()
        if kind == "dict":
            return {key: unpacked(item) for key, item in parts}
        return list(map(unpacked, parts)) if kind == "list" else _KINDS[kind](*map(unpacked, parts))

    return unpacked(json.loads(arrays["outline"].tobytes()))


def write_record(path: Path, record: Any) -> None:
    """Write a record, with its checksum in the header. That is taken with zeros in its own place."""
    content = to_bytes(record, {"sha256": _BLANK.decode()})
    write_bytes(path, content.replace(_BLANK, hashlib.sha256(content).hexdigest().encode(), 1))


def read_record(path: Path) -> Any:
    """Read a record, and refuse one that does not match its checksum."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise StoreError(f"Cannot read {path}: {error.strerror}.") from error
    stated = _CHECKSUM.search(content)
    if not stated or hashlib.sha256(content.replace(stated[1], _BLANK, 1)).hexdigest() != stated[1].decode():
        raise StoreError(f"{path} is damaged.")
    return from_bytes(content)


def recall(path: Path) -> Any:
    """Read the record of work that can be redone. None if it is missing, or damaged and so set aside."""
    if not path.exists():
        return None
    try:
        return read_record(path)
    except StoreError as error:
        notice(f"{error} It is set aside, and its work is done again.")
        with suppress(OSError):  # Then it cannot be written either, which has its own message.
            path.replace(path.with_suffix(".damaged"))
        return None


def write_weights(path: Path, weights: ArrayDict, **notes: Any) -> None:
    """Write weights as safetensors, with their order in the header.

    Of the `notes` there, `frozen` is a digest from `write_frozen`.
    """
    header = {"order": list(weights)} | {key: note for key, note in notes.items() if note}
    write_bytes(path, arrays_to_bytes(weights, {"fedsim": json.dumps(header)}))


def write_frozen(folder: Path, weights: ArrayDict) -> str:
    """Write the weights that all models in a folder share, and return their digest."""
    content = arrays_to_bytes(weights)
    digest = hashlib.sha256(content).hexdigest()
    write_bytes(_frozen_file(folder, digest), content)
    return digest


def _frozen_file(folder: Path, digest: str) -> Path:
    return folder / f"frozen-{digest[:12]}.safetensors"


def read_weights(path: Path) -> ArrayDict:
    """Read weights from any safetensors file. One from `write_weights` brings its frozen part."""
    header = read_header(path)
    with _reading(path):
        with safe_open(path, "np") as file:
            weights = {
                name: _widened(path, name)
                if file.get_slice(name).get_dtype().startswith(("BF16", "F8"))
                else file.get_tensor(name)
                for name in header.get("order", file.keys())
            }
        if "frozen" not in header:
            return weights
        shared = _frozen_file(path.parent, header["frozen"])
        if problem := fault(shared, header["frozen"]):
            raise StoreError(
                f"The frozen part of {path} is in {shared.name} beside it, which {problem}. Copy that file "
                "too, from the run's folder."
            )
        return load(shared.read_bytes()) | weights


def read_header(path: Path) -> dict[str, Any]:
    """Read what `write_weights` noted. Any other safetensors file has nothing."""
    with _reading(path), safe_open(path, "np") as file:
        return dict(json.loads((file.metadata() or {}).get("fedsim", "{}")))


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError, ValueError, TypeError) as error:
        raise StoreError(f"Cannot read {path} as a safetensors file: {error}") from error


def _widened(path: Path, name: str) -> np.ndarray:
    """Read a bfloat16 or float8 tensor as float32, which holds both exactly. NumPy has neither."""
    with safe_open(path, "pt") as file:
        return np.asarray(file.get_tensor(name).float().numpy())
