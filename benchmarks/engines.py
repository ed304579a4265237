"""fedsim's engine beside Flower on Ray, and beside pfl where that is installed.

Each measure gives wall-clock seconds by side. Every job is a new process, free to use all the cores.
"""

import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from fedsim.federation.ray_session import unprobing_home


def _job(side: str, clients: int, rounds: int) -> tuple[float, list[float]]:
    """The seconds of the whole process, and of each round after the first."""
    command = [sys.executable, Path(__file__).with_name("engine_jobs.py"), side, str(clients), str(rounds)]
    with tempfile.TemporaryDirectory() as home:
        environment = os.environ | (unprobing_home(Path(home)) if side == "flower" else {})
        start = time.perf_counter()
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        seconds = time.perf_counter() - start
    if done.returncode:
        raise RuntimeError(f"The {side} job failed:\n{done.stderr}")
    return seconds, json.loads(done.stdout.splitlines()[-1])


def measure_round(clients: int = 1000, repeats: int = 5) -> dict[str, list[float]]:
    """A round of many small clients. The first round, which pays for starting up, is left out."""
    sides = ["fedsim", "flower"] + ["pfl"] * bool(importlib.util.find_spec("pfl"))
    return {side: _job(side, clients, repeats + 1)[1] for side in sides}


def measure_small_job(clients: int = 10, rounds: int = 5, repeats: int = 3) -> dict[str, list[float]]:
    """From the start of Python to its end. Flower's job draws no report, so fedsim is timed both ways."""
    seconds: dict[str, list[float]] = {"fedsim": [], "fedsim_with_report": [], "flower": []}
    _job("fedsim", clients, 1)  # fills the cache of compiled kernels, as any earlier run would have
    for _ in range(repeats):
        for side, times in seconds.items():
            times.append(_job(side, clients, rounds)[0])
    return seconds


if __name__ == "__main__":
    print(json.dumps({"round": measure_round(), "small_job": measure_small_job()}, indent=2))
