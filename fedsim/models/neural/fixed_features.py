"""Models whose first stage is not trained, so that it is computed once."""

import hashlib
import inspect
import os
import uuid
import zlib
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import nn

from fedsim.runtime.progress import notice
from fedsim.runtime.threads import spread

_CHUNK_ROWS = 1000


class FixedFeatures(nn.Module):
    """A trained head on fixed features.

    `head(fixed(x))`. The first module of `fixed` is the costly one: its `repr` must name its settings.
    """

    def __init__(self, fixed: nn.Sequential, head: nn.Module) -> None:
        super().__init__()
        self.fixed = fixed
        self.head = head

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.fixed(x))

    def precomputed(self) -> nn.Module:
        """Give the model for rows that are already features. Its weights have the same names."""
        return nn.Sequential(OrderedDict(head=self.head))


def fixed_features(
    model: FixedFeatures, x: np.ndarray, order: np.ndarray, cache_folder: Path | None, workers: int
) -> np.ndarray:
    """Compute the features of `x[order]`. Each chunk is cached by content, before normalisation."""
    costly, finish = model.fixed[0], model.fixed[1:]
    recipe = f"{costly!r} {torch.__version__} {x.shape[1:]}".encode()
    recipe += Path(inspect.getfile(type(costly))).read_bytes()
    with torch.no_grad():
        feature_shape = model.fixed(torch.zeros(1, *x.shape[1:])).shape[1:]
    features = np.empty((len(order), *feature_shape), np.float32)
    failures: list[OSError] = []

    @torch.no_grad()
    def fill(start: int) -> None:
        """Fill in the features of the rows that lie in the chunk at `start`."""
        places = np.flatnonzero((order >= start) & (order < start + _CHUNK_ROWS))
        if not len(places):
            return
        chunk = np.array(x[start : start + _CHUNK_ROWS], np.float32, order="C")
        key = recipe + chunk.tobytes()
        raw = cached_array(
            cache_folder, key, lambda: costly(torch.from_numpy(chunk)).contiguous().numpy(), failures
        )
        features[places] = finish(torch.from_numpy(raw)).numpy()[order[places] - start]

    spread(fill, range(0, len(x), _CHUNK_ROWS), workers)
    if failures:
        notice(
            f"Cannot cache the features in {cache_folder} ({failures[0].strerror}), so the next run will "
            "compute them again."
        )
    return features


def cached_array(
    folder: Path | None, key: bytes, make: Callable[[], np.ndarray], failures: list[OSError]
) -> np.ndarray:
    """Read the array cached for `key`, or make and cache it. A failure to write joins `failures`."""
    if folder is None:
        return make()
    path = folder / f"{hashlib.sha256(key).hexdigest()[:32]}.npy"
    array = _read(path)
    if array is None:
        array = make()
        try:
            _write(path, array)
        except OSError as error:
            failures.append(error)
    return array


def _checksum(array: np.ndarray) -> int:
    """Compute an array's CRC, which is fast enough for a cache of gigabytes."""
    return zlib.crc32(np.ascontiguousarray(array).data, zlib.crc32(f"{array.dtype}{array.shape}".encode()))


def _read(path: Path) -> np.ndarray | None:
    """Read a cached array and verify its checksum; None if the file is absent or damaged."""
    if not os.path.isfile(path):  # noqa: PTH113 - it never raises
        return None
    # A damaged header fails in many ways, since NumPy reads it as Python.
    with suppress(Exception), path.open("rb") as file:
        array = np.load(file, allow_pickle=False)
        if np.load(file, allow_pickle=False) == _checksum(array):
            return array
    notice(f"The cached features in {path} are damaged, or have no checksum. Computing them again.")
    return None


def _write(path: Path, array: np.ndarray) -> None:
    """Write an array and then its checksum to a file, atomically."""
    # Several processes may fill one cache at once, so each writes under a name of its own.
    partial = path.with_name(f".{uuid.uuid4().hex}.npy")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with partial.open("wb") as file:
            np.save(file, array)
            np.save(file, _checksum(array))
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
