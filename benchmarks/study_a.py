"""The whole explainability study, from the start of the process to its end, beside a plain script."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from fedsim.data.location import data_folder

SETTINGS = "+experiment=ehms_nonuni patience=null rounds=30 central_epochs=50 explain.floors=false"


def timed(*arguments: object) -> tuple[float, str]:
    start = time.perf_counter()
    done = subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True, text=True)
    return time.perf_counter() - start, done.stdout


def fedsim_seconds(*more: str) -> float:
    with tempfile.TemporaryDirectory() as output:
        return timed("-m", "fedsim", *SETTINGS.split(), *more, f"output={output}")[0]


def measure(folds: int = 1, stride: int = 10) -> dict[str, list[float]]:
    """The whole peer takes about half an hour: `python benchmarks/study_a.py 5 1`.

    By default it runs one fold and explains a tenth of its rows, and its time is scaled up: the folds are
    equal work, and shap takes one row at a time.
    """
    fedsim_seconds("folds=1", "rounds=1", "central_epochs=1", "explain.rows=9")  # may download and compile
    before = fedsim_seconds()
    [table] = (data_folder() / "ehms").glob("*.csv")
    whole, printed = timed(Path(__file__).with_name("study_a_peer.py"), table, folds, stride)
    training, explaining = map(float, printed.split()[-2:])
    peer = whole - training - explaining + (training + explaining * stride) * 5 / folds
    return {"fedsim": [before, fedsim_seconds()], "pytorch and shap": [peer]}


if __name__ == "__main__":
    print(json.dumps(measure(*map(int, sys.argv[1:]))))
