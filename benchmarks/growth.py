"""How time and peak memory grow with the rounds and with the clients. Needs a Unix, for the peak memory."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import fedsim

BASE = "dataset=digits folds=1 central_epochs=0 explain=none local_epochs=1 privacy.epsilon=4"
CASES = ["clients=10 rounds=30", "clients=10 rounds=300", "clients=100 rounds=30"]


def measure(case: str) -> tuple[float, float]:
    """The seconds of federated training, and the peak megabytes of the whole process."""
    with tempfile.TemporaryDirectory() as output:
        command = [sys.executable, "-m", "fedsim", *BASE.split(), *case.split(), f"output={output}"]
        child = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        _, _, usage = os.wait4(child.pid, 0)
        [folder] = Path(output).iterdir()
        seconds = fedsim.load(folder).summary["timings"]["federated"]
    return seconds, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


if __name__ == "__main__":
    measure("rounds=1")  # may compile
    for case in CASES:
        print("{}: {:.1f} s, {:.0f} MB".format(case, *measure(case)), flush=True)
