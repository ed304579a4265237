"""Faithfulness on EHMS with unequal clients: what it costs, and its result by ε. It needs EHMS.

python benchmarks/faithfulness.py cost [KEY=VALUE...]
python benchmarks/faithfulness.py epsilon FOLDER [KEY=VALUE...]
"""

import sys
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import pandas as pd

import fedsim
from fedsim.analyses.explanations import scenarios

PRESET = ["+experiment=ehms_nonuni", "workers=1", "report=false"]
SWEEP = ["explain.floors=false", "explain.faithfulness=true", "explain.rows=200", "central_epochs=0"]
EPSILONS = ("0.1", "1", "10", "inf")


def cost(*keys: str) -> None:
    """Print the CPU seconds that faithfulness adds to the preset, within one run."""
    add_faithfulness, seconds = scenarios.add_faithfulness, []

    def timed(*arguments):
        start = time.process_time()
        add_faithfulness(*arguments)
        seconds.append(time.process_time() - start)

    with tempfile.TemporaryDirectory() as output, patch.object(scenarios, "add_faithfulness", timed):
        short = ["rounds=1", "central_epochs=1", "folds=1", "explain.floors=false", "explain.rows=5"]
        fedsim.run(fedsim.compose([*PRESET, *short, f"output={output}"]))  # It imports, and may compile.
        start = time.process_time()
        fedsim.run(fedsim.compose([*PRESET, *keys, f"output={output}"]))
        rest = time.process_time() - start - sum(seconds)
    print(f"Faithfulness adds {sum(seconds):.1f} s to {rest:.1f} s: {sum(seconds) / rest:.0%}.")


def epsilon(folder: str, *keys: str) -> None:
    """Sweep ε, and print the report's tables."""
    words = [*PRESET, *SWEEP, *keys, f"output={folder}"]
    runs = [fedsim.run(fedsim.compose([*words, f"privacy.epsilon={value}"])) for value in EPSILONS]
    fedsim.write_report(runs, Path(folder, "report"), workers=1)
    for name in ("faithfulness", "faithfulness_by_epsilon"):
        print(pd.read_csv(Path(folder, f"report/tables/{name}.csv")).round(3).to_string(index=False))


if __name__ == "__main__":
    {"cost": cost, "epsilon": epsilon}[sys.argv[1]](*sys.argv[2:])
