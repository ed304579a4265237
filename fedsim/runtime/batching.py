"""Letting several callers' requests be served as one, though each caller is written for itself.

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
    woken: threading.Semaphore = field(default_factory=lambda: threading.Semaphore(0))
    paused: threading.Semaphore = field(default_factory=lambda: threading.Semaphore(0))
    serve: Serve | None = None
    value: Any = None
    error: BaseException | None = None
    done: bool = False

    def go_on(self) -> None:
        self.woken.release()
        self.paused.acquire()


_caller: ContextVar[_Caller | None] = ContextVar("caller", default=None)


def in_meeting() -> bool:
    return _caller.get() is not None


def served(serve: Serve, request: Any) -> Any:
    """Within `meet`: wait for the others, and get this request's part of `serve(all that came with it)`."""
    caller = _caller.get()
    assert caller
    caller.serve, caller.value = serve, request
    caller.paused.release()
    caller.woken.acquire()
    if caller.error:
        raise caller.error
    return caller.value


def map_batched(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """`map` in order."""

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
        while going := [each for each in callers if not each.done]:
            for caller in going:
                caller.go_on()
                if caller.error:
                    raise caller.error
            waiting = [each for each in going if not each.done]
            for serve in dict.fromkeys(each.serve for each in waiting):
                assert serve
                own = [each for each in waiting if each.serve == serve]
                for caller, value in zip(own, serve([each.value for each in own]), strict=True):
                    caller.value = value
    finally:
        for caller in (each for each in callers if not each.done):
            caller.error = _Abandoned()
            caller.woken.release()
    return [each.value for each in callers]
