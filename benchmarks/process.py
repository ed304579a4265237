"""Timing a new Python process. Needs a Unix, for the peak memory."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple


class Finished(NamedTuple):
    seconds: float
    megabytes: float
    printed: str


def python(*arguments: object, environment: dict[str, str] | None = None, status: int = 0) -> Finished:
    """Runs in this folder, and must end with `status`."""
    command = [sys.executable, *map(str, arguments)]
    # pip compiled the peers to bytecode. A clone gets its own by Python's default.
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""} | (environment or {})
    with tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        child = subprocess.Popen(command, stdout=log, stderr=log, cwd=Path(__file__).parent, env=environment)
        _, ending, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - start
        child.returncode = os.waitstatus_to_exitcode(ending)
        log.seek(0)
        printed = log.read()
    if child.returncode != status:
        raise RuntimeError(f"{' '.join(command)} ended with {child.returncode}:\n{printed}")
    return Finished(seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6, printed)


def command(settings: str, status: int = 0) -> Finished:
    """`python -m fedsim`, into a folder of its own."""
    with tempfile.TemporaryDirectory() as output:
        return python("-m", "fedsim", f"output={output}", *settings.split(), status=status)
