"""Work space that each thread keeps, since fresh memory costs a page fault for every 4 KB."""

import threading
from math import prod

import numpy as np

_CACHE_LINE = 16
_kept = threading.local()


def scratch(role: str, *shape: int) -> np.ndarray:
    """Lend a float32 array of arbitrary content, until this thread asks for `role` again.

    It starts on a cache line: vectors that straddle two load at half the speed.
    """
    size, memory = prod(shape), vars(_kept).get(role)
    if memory is None or len(memory) < size:
        memory = np.empty(size + _CACHE_LINE, np.float32)
        memory = vars(_kept)[role] = memory[-memory.ctypes.data // memory.itemsize % _CACHE_LINE :]
    return memory[:size].reshape(shape)


def zeroed_scratch(role: str, *shape: int) -> np.ndarray:
    """Lend an array as `scratch` does, filled with zeros."""
    array = scratch(role, *shape)
    array.fill(0)
    return array
