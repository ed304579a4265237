"""Draws the README's figure from stored MNIST runs: python docs/figures/accuracy_by_epsilon.py OUTPUTS..."""

import sys
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

import fedsim

CURVES = {
    ("scattering", "gaussian", "central"): ("fedsim tuned, noise at the server", "#0072B2", "s"),
    ("scattering", "gaussian", "local"): ("fedsim tuned, noise on each client", "#009E73", "D"),
    ("mnist_cnn", "gaussian", "local"): ("The thesis's method, Gaussian", "#D55E00", "o"),
    ("mnist_cnn", "laplace", "local"): ("The thesis's method, Laplace", "#CC79A7", "^"),
}

rows = []
for path in (path for folder in sys.argv[1:] for path in Path(folder).glob("mnist-*/summary.json")):
    run = fedsim.load(path.parent)
    privacy, model = run.privacy, run.summary["settings"]["model"]["name"]
    curve = (model, privacy["mechanism"], privacy["trust"])
    rows.append((curve, privacy["epsilon_requested"], 100 * run.scores.accuracy.item()))
table = pd.DataFrame(rows, columns=["curve", "epsilon", "accuracy"])

figure = Figure(figsize=(6.4, 3.8), layout="constrained")
axes = figure.subplots()
for curve, (label, colour, marker) in CURVES.items():
    by_epsilon = table[table.curve == curve].groupby("epsilon").accuracy.agg(["mean", "min", "max"])
    spread = [by_epsilon["mean"] - by_epsilon["min"], by_epsilon["max"] - by_epsilon["mean"]]
    axes.errorbar(by_epsilon.index, by_epsilon["mean"], spread, color=colour, marker=marker, label=label)
axes.set(
    xscale="log", xlabel="ε (one row, δ = 1e-5)", ylabel="MNIST test accuracy, last round (%)", ylim=(0, 101)
)
axes.set_xticks([1, 5, 10, 20, 30], [1, 5, 10, 20, 30])
axes.minorticks_off()
axes.spines[["top", "right"]].set_visible(False)
axes.grid(axis="y", alpha=0.3)
axes.legend(frameon=False, loc=(0.02, 0.5))
figure.savefig(Path(__file__).with_suffix(".png"), dpi=150)
