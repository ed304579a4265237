"""Timing a new Python process. Needs a Unix, for the peak memory."""

import json
import os
import resource
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil


class Finished(NamedTuple):
    seconds: float
    megabytes: float
    printed: str


def python(*arguments: object, environment: dict[str, str] | None = None, status: int = 0) -> Finished:
    """Runs in this folder, and must end with `status`."""
    command = [sys.executable, *map(str, arguments)]
    # pip compiled the peers to bytecode. A clone gets its own by Python's default.
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""} | (environment or {})
    # A child's peak memory starts at its parent's, so a small process in between starts and measures it.
    between = [sys.executable, __file__, *command]
    done = subprocess.run(between, capture_output=True, text=True, cwd=Path(__file__).parent, env=environment)
    ended, seconds, megabytes = json.loads(done.stdout)
    if ended != status:
        raise RuntimeError(f"{' '.join(command)} ended with {ended}:\n{done.stderr}")
    return Finished(seconds, megabytes, done.stderr)


def command(settings: str, status: int = 0) -> Finished:
    """`python -m fedsim`, into a folder of its own."""
    with tempfile.TemporaryDirectory() as output:
        return python("-m", "fedsim", f"output={output}", *settings.split(), status=status)


def watch_memory(totals: list[int]) -> None:
    """Note what all child processes hold together, twice a second. Pages that they share count twice."""
    while True:
        time.sleep(0.5)
        with suppress(psutil.Error):
            totals.append(sum(child.memory_info().rss for child in psutil.Process().children(recursive=True)))


if __name__ == "__main__":
    totals: list[int] = []
    threading.Thread(target=watch_memory, args=(totals,), daemon=True).start()
    start = time.perf_counter()
    ended = subprocess.call(sys.argv[1:], stdout=sys.stderr)
    seconds, largest = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    peak = max([largest * (1 if sys.platform == "darwin" else 1024), *totals])
    print(json.dumps([ended, seconds, peak / 1e6]))
