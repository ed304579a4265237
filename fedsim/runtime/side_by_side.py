"""Running whole trainings side by side, with the bits that they give one after another.

Each has a thread, but only the one that holds the turn runs. It gives the turn up only while it waits for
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
class _Turn:
    lock: threading.Lock = field(default_factory=threading.Lock)
    abandoned: bool = False


_turn: ContextVar[_Turn | None] = ContextVar("turn", default=None)


def side_by_side(function: Callable[[Item], Result], items: Iterable[Item], at_once: int) -> list[Result]:
    """`map` in order. After an error or Ctrl-C, the others end at their next wait."""
    todo, turn = list(items), _Turn()
    if at_once == 1 or len(todo) < 2:
        return [function(item) for item in todo]

    def take_turns(item: Item) -> Result:
        _turn.set(turn)
        with turn.lock:
            if turn.abandoned:
                raise CancelledError
            return function(item)

    with uncollected(), ThreadPoolExecutor(at_once, thread_name_prefix="fedsim-turn") as pool:
        futures = [pool.submit(copy_context().run, take_turns, item) for item in todo]
        try:
            return [future.result() for future in futures]
        finally:
            turn.abandoned = True


def has_turn() -> bool:
    return _turn.get() is not None


@contextmanager
def turn_given_up() -> Iterator[None]:
    if (turn := _turn.get()) is None:
        yield
        return
    turn.lock.release()
    try:
        yield
    finally:
        turn.lock.acquire()
    if turn.abandoned:
        raise CancelledError
    gc.collect(1)  # The collector is off for as long as any training runs.


@contextmanager
def turn_kept() -> Iterator[None]:
    token = _turn.set(None)
    try:
        yield
    finally:
        _turn.reset(token)
