"""Batching several callers' requests into one call, though each caller is written as if it were alone.

Each caller has a thread, but only one runs at a time, and in order. So they need not be safe in threads, and
what is served together does not depend on timing.
"""

import threading
from collections.abc import Callable, Sequence
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, field
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")
Serve = Callable[[list[Any]], list[Any]]


class _Abandoned(BaseException):
    """Unwinds a caller after another has failed."""


@dataclass
class _Caller:
    """One item's thread, with its pending request or its result."""

    woken: threading.Semaphore = field(default_factory=lambda: threading.Semaphore(0))
    paused: threading.Semaphore = field(default_factory=lambda: threading.Semaphore(0))
    serve: Serve | None = None
    value: Any = None
    error: BaseException | None = None
    done: bool = False

    def resume(self) -> None:
        """Wake the caller, and wait until it makes a request or ends."""
        self.woken.release()
        self.paused.acquire()


_caller: ContextVar[_Caller | None] = ContextVar("caller", default=None)


def is_batching() -> bool:
    """Say whether this code runs within `map_batched`."""
    return _caller.get() is not None


def call_batched(serve: Serve, request: Any) -> Any:
    """Wait for the other callers in `map_batched`, serve all requests at once, and return this one's."""
    caller = _caller.get()
    assert caller
    caller.serve, caller.value = serve, request
    caller.paused.release()
    caller.woken.acquire()
    if caller.error:
        raise caller.error
    return caller.value


def map_batched(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Run the function on each item, and batch their `call_batched` requests into one call."""

    def run(caller: _Caller, item: Item) -> None:
        _caller.set(caller)
        caller.woken.acquire()
        try:
            caller.value = None if caller.error else function(item)
        except BaseException as error:
            caller.error = error
        caller.done = True
        caller.paused.release()

    callers = [_Caller() for _ in items]
    for pair in zip(callers, items, strict=True):
        threading.Thread(target=copy_context().run, args=(run, *pair), daemon=True).start()
    try:
        while running := [caller for caller in callers if not caller.done]:
            for caller in running:
                caller.resume()
                if caller.error:
                    raise caller.error
            waiting = [caller for caller in running if not caller.done]
            for serve in dict.fromkeys(caller.serve for caller in waiting):
                assert serve
                batch = [caller for caller in waiting if caller.serve == serve]
                for caller, value in zip(batch, serve([caller.value for caller in batch]), strict=True):
                    caller.value = value
    finally:
        for caller in (caller for caller in callers if not caller.done):
            caller.error = _Abandoned()
            caller.woken.release()
    return [caller.value for caller in callers]
