"""Spreading work over threads. Callers cut the work the same way for any number of workers."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar

from fedsim.runtime.lifetime import uncollected

Item = TypeVar("Item")
Result = TypeVar("Result")


@cache
def _pool(workers: int) -> ThreadPoolExecutor:
    # Long-lived threads keep their allocator arenas and oneDNN's per-thread kernel cache.
    return ThreadPoolExecutor(workers, thread_name_prefix="fedsim")


def spread(function: Callable[[Item], Result], items: Iterable[Item], workers: int) -> list[Result]:
    """Run the function on each item in `workers` threads, and return the results in order.

    `function` must not use a global generator, nor call `spread` with several workers.
    """
    todo = list(items)
    if workers == 1 or len(todo) < 2:
        return [function(item) for item in todo]
    # On Python 3.11, a collection can switch threads inside ast.parse, which then fails (CPython gh-106905).
    # numpy parses the header of each array that Flower reads.
    with uncollected():
        return list(_pool(workers).map(function, todo))


def usable_cores() -> int:
    """Count the cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
