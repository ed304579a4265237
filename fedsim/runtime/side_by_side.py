"""Running whole trainings side by side, with the bits that they give one after another.

Each has a thread, but only the one that holds the lock runs. It releases the lock only while it waits for
work that is safe in threads. So all else may go on using the global generators, as if it were alone.
"""

import gc
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, field
from typing import TypeVar

from fedsim.runtime.lifetime import uncollected

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass
class _SharedLock:
    """The lock that the trainings share, and whether they are to stop."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    abandoned: bool = False


_shared_lock: ContextVar[_SharedLock | None] = ContextVar("shared_lock", default=None)


def side_by_side(function: Callable[[Item], Result], items: Iterable[Item], at_once: int) -> list[Result]:
    """Run the function on up to `at_once` items at a time, and return the results in order.

    After an error or Ctrl-C, the others end at their next wait.
    """
    todo, shared = list(items), _SharedLock()
    if at_once == 1 or len(todo) < 2:
        return [function(item) for item in todo]

    def run_locked(item: Item) -> Result:
        _shared_lock.set(shared)
        with shared.lock:
            if shared.abandoned:
                raise CancelledError
            return function(item)

    with uncollected(), ThreadPoolExecutor(at_once, thread_name_prefix="fedsim-training") as pool:
        futures = [pool.submit(copy_context().run, run_locked, item) for item in todo]
        try:
            return [future.result() for future in futures]
        finally:
            shared.abandoned = True


def holds_lock() -> bool:
    """Say whether this code runs within `side_by_side`, and may release its lock."""
    return _shared_lock.get() is not None


@contextmanager
def lock_released() -> Iterator[None]:
    """Let another training run during the block, which must be safe in threads."""
    if (shared := _shared_lock.get()) is None:
        yield
        return
    shared.lock.release()
    try:
        yield
    finally:
        shared.lock.acquire()
    if shared.abandoned:
        raise CancelledError
    gc.collect(1)  # The collector is off for as long as any training runs.


@contextmanager
def lock_kept() -> Iterator[None]:
    """Keep the lock through the block, even where code inside it would release it."""
    token = _shared_lock.set(None)
    try:
        yield
    finally:
        _shared_lock.reset(token)
