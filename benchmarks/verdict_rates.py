"""How often each verdict on explanations is given in small real studies, and the power of a design.

    python benchmarks/verdict_rates.py rates [--studies 40]
    python benchmarks/verdict_rates.py power SCATTER FLOOR EFFECT [--folds 5]

Each study has a seed of its own, and so its own folds, clients and trainings; a planted effect gets a
quarter as many. `power` takes what a pilot gave: the SD of the excess over a fold's pairs of seeds, the
floor, and an excess that should be found.
"""

import argparse
import math
import tempfile

import numpy as np
import pandas as pd

import fedsim
from fedsim.stats.energy import shift_interval
from fedsim.stats.verdict import decide, margin_of

SMALL = {
    "model": fedsim.Plugin("mlp", hidden=[16]),
    "optimizer": fedsim.Optimizer(name="adam", lr=0.01, batch_size=32, weight_decay=1e-4, decay=1),
    "explain": fedsim.Explain(samples=50, background=50, rows=50, floors=True, seeds=3),
    "folds": 3,
    "rounds": 6,
    "local_epochs": 2,
    "central_epochs": 0,
    "patience": None,
    "report": False,
    "workers": 1,
}
CASES = {
    "breast_cancer, clients drawn alike": {"dataset": "breast_cancer", "partition": "uni", "clients": 4},
    "digits, clients drawn alike": {
        "dataset": "digits",
        "model": "mlp",
        "partition": "uni",
        "clients": 5,
        "rounds": 3,
    },
    "digits, two digits a client": {
        "dataset": "digits",
        "model": "mlp",
        "partition": "shards",
        "clients": 5,
        "rounds": 3,
    },
}


def rates(studies: int) -> None:
    print("| Studies | Subject | beyond | within | undecided | Interval above 0 |\n|---|---|---|---|---|---|")
    for case, settings in CASES.items():
        tables = []
        for seed in range(studies if settings["partition"] == "uni" else studies // 4):
            with tempfile.TemporaryDirectory() as output:
                run = fedsim.run(fedsim.Experiment(**SMALL | settings, seed=seed, output=output))
                tables += [run.table("controls"), run.table("verdicts").assign(subject="local")]
        for subject, own in pd.concat(tables).groupby("subject", sort=False):
            counts = [(own["verdict"] == word).sum() for word in ("beyond", "within", "undecided")]
            print(f"| {case}", subject, *counts, f"{(own['low'] > 0).sum()} |", sep=" | ", flush=True)


def power(scatter: float, floor: float, effect: float, folds: int) -> None:
    """Estimates are taken as normal, with the largest variance that the interval allows for."""
    normal, margin = np.random.default_rng(0).normal(size=20_000), margin_of(floor)

    def chance(word: str, shift: float, seeds: int) -> float:
        error = math.sqrt((scatter**2 / math.comb(seeds, 2) + 4 * shift * scatter / seeds) / folds)
        intervals = ((each, *shift_interval(each, scatter, seeds, folds)) for each in shift + error * normal)
        return float(np.mean([decide(*each, margin) == word for each in intervals]))

    print(f"| Seeds | `beyond`, if the excess is {effect} | `within`, if it is 0 |\n|---|---|---|")
    for seeds in range(3, 8):
        print(f"| {seeds} | {chance('beyond', effect, seeds):.0%} | {chance('within', 0, seeds):.0%} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(required=True)
    counting, planning = commands.add_parser("rates"), commands.add_parser("power")
    counting.add_argument("--studies", type=int, default=40)
    for name in ("scatter", "floor", "effect"):
        planning.add_argument(name, type=float)
    planning.add_argument("--folds", type=int, default=5)
    counting.set_defaults(command=rates)
    planning.set_defaults(command=power)
    options = vars(parser.parse_args())
    options.pop("command")(**options)


if __name__ == "__main__":
    main()
