"""Score settings on held-out training rows, as the recipes were chosen. No test row is loaded into a run.

    python benchmarks/tuning.py +experiment=ehms_dp_tuned optimizer.lr=0.02,0.04 rounds=100,200

The test rows of the single split (the publisher's, or a fifth at seed 0) are removed, and a fifth of the
rest is held out in their place. Commas make a grid, and each line is the mean over the values of `seed`.
"""

import itertools
import re
import sys
import tempfile
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

import fedsim
from fedsim.data.dataset import Dataset
from fedsim.data.splitters import split_folds
from fedsim.types import TEST


@dataclass(frozen=True)
class HeldOut:
    source: object

    def load(self, seed: int, clients: int | None) -> Dataset:
        whole = fedsim.Plugin.of(self.source).call("dataset").load(seed, clients)
        kept = np.flatnonzero(split_folds(whole, 1, 0, 0)[0] != TEST)
        by_row = {name: getattr(whole, name) for name in ("targets", "ids", "sites", "groups")}
        parts = {name: None if values is None else values[kept] for name, values in by_row.items()}
        return replace(whole, rows=whole.take(kept), test=None, **parts)


def held_out_scores(overrides: list[str]) -> pd.DataFrame:
    experiment = fedsim.compose(
        ["folds=1", "central_epochs=0", "explain=none", "alone=false", "report=false", *overrides]
    )
    with tempfile.TemporaryDirectory() as output:
        run = fedsim.run(replace(experiment, dataset=HeldOut(experiment.dataset), output=output))
        return run.scores.query("model == 'MF'")


def main(arguments: list[str]) -> None:
    choices = {
        key: [f"{key}={value}" for value in re.split(r",(?![^\[]*\])", values)]
        for key, _, values in (argument.partition("=") for argument in arguments)
    }
    seeds = choices.pop("seed", ["seed=0"])
    for overrides in itertools.product(*choices.values()):
        scores = pd.concat([held_out_scores([*overrides, seed]) for seed in seeds])
        varied = [word for word, options in zip(overrides, choices.values(), strict=True) if len(options) > 1]
        means = scores.filter(["accuracy", "f1_macro", "loss", "auroc", "calibration_slope"]).mean()
        print(" ".join(varied), *(f"{name} {mean:.3f}" for name, mean in means.items()), sep="  ", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
