"""The whole explainability study, from the start of the process to its end, beside a plain script."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from fedsim.data.location import data_folder

SETTINGS = "+experiment=ehms_nonuni patience=null rounds=30 central_epochs=50 explain.floors=false"


def seconds(*arguments: object) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)
    return time.perf_counter() - start


def fedsim_seconds() -> float:
    with tempfile.TemporaryDirectory() as output:
        return seconds("-m", "fedsim", *SETTINGS.split(), f"output={output}")


def measure() -> dict[str, list[float]]:
    """The peer takes many minutes, so it runs once, between fedsim's runs."""
    fedsim_seconds()  # may download and compile
    before = fedsim_seconds()
    [table] = (data_folder() / "ehms").glob("*.csv")
    peer = seconds(Path(__file__).with_name("study_a_peer.py"), table)
    return {"fedsim": [before, fedsim_seconds()], "pytorch and shap": [peer]}


if __name__ == "__main__":
    print(json.dumps(measure()))
