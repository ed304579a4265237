"""Helper processes, for work that holds the GIL: a study's folds, and a report's figures.

The caller works through a list from its start, and the helpers from its end. A helper takes an item only
once its imports are done, and whatever it fails at is left to the caller. So the caller never waits for a
helper to start, and every error is raised in the caller's own process.
"""

import importlib
import io
import os
import pickle
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from typing import Any, TypeVar

import cloudpickle

from fedsim.runtime.children import ONE_THREAD, start_module
from fedsim.runtime.lifetime import collected_seldom, end_with
from fedsim.runtime.threads import usable_cores

Result = TypeVar("Result")

MOST_HELPERS = 2
"""Each holds its own torch and its own copy of the data."""
_MOST_BYTES = 100_000_000


class _BoundedBuffer(io.BytesIO):
    """Stops the pickling of work that is too large to copy."""

    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > _MOST_BYTES:
            raise pickle.PicklingError("too large for a helper")
        return super().write(data)


class _Helper:
    """One process, and the thread that hands it work and waits for the answers."""

    def __init__(self) -> None:
        self._process: Any = start_module(__name__, ONE_THREAD, stderr=subprocess.DEVNULL)
        self.thread = ThreadPoolExecutor(1, thread_name_prefix="fedsim-helper")

    def ask(self, *request: object) -> Any:
        """Send a request to `_serve`, and return its answer. It is None after any failure."""
        with suppress(OSError, EOFError, pickle.UnpicklingError):
            pickle.dump(request, self._process.stdin)
            self._process.stdin.flush()
            return pickle.load(self._process.stdout)
        return None

    def work(self, function: bytes, modules: Sequence[str], left: deque[tuple[int, Future]]) -> None:
        """Take items from the end of `left`, until none is free."""
        if not (self.ask("import", modules) and left and self.ask("load", function)):
            return
        with suppress(IndexError):
            while True:
                index, future = left.pop()
                if future.set_running_or_notify_cancel():
                    answer = None
                    try:
                        answer = self.ask("call", index)
                    finally:
                        future.set_result(answer)

    def close(self) -> None:
        self._process.kill()
        self.thread.shutdown(cancel_futures=True)
        with suppress(OSError), self._process:  # Leaving it closes the pipes, and waits.
            pass


_helpers: ContextVar[Sequence[_Helper]] = ContextVar("helpers", default=())


@contextmanager
def helpers_started(workers: int | None, modules: Sequence[str]) -> Iterator[None]:
    """Keep helpers on the spare cores for the block. They import `modules` while the caller goes on.

    Within another such block, that one's helpers serve.
    """
    if _helpers.get():
        yield
        return
    spare_cores = min(workers or usable_cores(), usable_cores()) - 1
    with ExitStack() as stack:
        helpers = []
        for _ in range(min(spare_cores, MOST_HELPERS) if modules else 0):
            helpers.append(helper := _Helper())
            stack.callback(helper.close)
        stack.callback(_helpers.reset, _helpers.set(helpers))
        import_in_helpers(modules)
        yield


def import_in_helpers(modules: Sequence[str]) -> None:
    """Have the helpers import modules that later work will need, as soon as they are free."""
    for helper in _helpers.get():
        helper.thread.submit(helper.ask, "import", modules)


def from_helpers(
    function: Callable[[int], Result], count: int, modules: Sequence[str] = ()
) -> Iterator[Result | None]:
    """Yield `function(index)` for each index in turn if a helper has it, and None if it falls to the caller.

    A helper imports `modules` before it takes an item. A function that is large, or cannot be pickled, falls
    to the caller whole.
    """
    futures: list[Future[Result | None]] = [Future() for _ in range(count)]
    left = deque(enumerate(futures))
    if (helpers := _helpers.get()) and count > 1:
        with suppress(pickle.PicklingError, TypeError):
            cloudpickle.dump(function, pickled := _BoundedBuffer())
            for helper in helpers:
                helper.thread.submit(helper.work, pickled.getvalue(), modules, left)
    try:
        for future in futures:
            yield None if future.cancel() else future.result()
    finally:
        left.clear()


def _serve() -> None:
    """Answer the parent's requests until it ends."""
    end_with(os.getppid())
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Nothing that is printed may mix with the answers.
    function: Any = None
    while True:
        (action, argument), answer = pickle.load(sys.stdin.buffer), None
        with suppress(Exception):
            if action == "import":
                answer = all(importlib.import_module(name) for name in argument)
            elif action == "load":
                function, answer = pickle.loads(argument), True
            else:
                answer = function(argument)
        pickle.dump(answer, answers)
        answers.flush()


if __name__ == "__main__":
    with collected_seldom():
        _serve()
