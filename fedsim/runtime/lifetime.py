"""A command's process: how it collects garbage, and how it ends when it is told to or orphaned."""

import gc
import os
import shutil
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NoReturn

_ALLOCATIONS = 50_000
_temporary: set[Path] = set()


def _leave(number: int, frame: object) -> NoReturn:
    """Handle a signal by raising `SystemExit`."""
    signal.signal(number, signal.SIG_DFL)  # a second one does not wait
    raise SystemExit(128 + number)


@contextmanager
def tidy_when_terminated() -> Iterator[None]:
    """Make SIGTERM and SIGHUP unwind the stack, as Ctrl-C does. A handler of the caller's stays."""
    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    with ExitStack() as restore:
        for number in numbers if threading.current_thread() is threading.main_thread() else ():
            if signal.getsignal(number) == signal.SIG_DFL:
                restore.callback(signal.signal, number, signal.signal(number, _leave))
        yield


def end_with(parent: int) -> None:
    """Make this worker process end when its parent does, even if that is killed outright."""

    def clean_up_and_exit_when_orphaned() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        for folder in list(_temporary):
            shutil.rmtree(folder, ignore_errors=True)
        os._exit(1)

    if os.name == "posix":  # elsewhere a process keeps its parent's id
        threading.Thread(target=clean_up_and_exit_when_orphaned, daemon=True).start()


def remove_if_orphaned(folder: Path) -> None:
    """Mark a folder for `end_with` to delete when the parent dies."""
    _temporary.add(folder)


@contextmanager
def collected_seldom() -> Iterator[None]:
    """Run the garbage collector less often within the block."""
    before = gc.get_threshold()
    gc.set_threshold(before[0] and max(before[0], _ALLOCATIONS))  # 0 means that the caller turned it off
    try:
        yield
    finally:
        gc.set_threshold(*before)


@contextmanager
def uncollected() -> Iterator[None]:
    """Turn the garbage collector off within the block."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()
