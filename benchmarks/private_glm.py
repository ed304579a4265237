"""The private GLM's intervals: their width over that without noise, and how often they hold the truth.

    python benchmarks/private_glm.py [DRAWS] [NAME ...]

Each draw resamples every site's rows, and fits them as `folds=0 explain=none` does. The truth is the exact
fit to the whole table. Names choose among CASES; the stroke table is in FEDSIM_DATA.
"""

import os
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit

import fedsim
from fedsim.federation.flower.grids import LocalEngine
from fedsim.models.glm.coefficients import Specification
from fedsim.sites.hub.widths import planned_ratio
from fedsim.study.run import prepare
from fedsim.training.glm import PrivateLearner, glm_model
from fedsim.training.prepare import prepare_privately
from fedsim.training.simulated import SimulatedClients
from fedsim.types import FEDERATED

STROKE = Path(os.environ["FEDSIM_DATA"]) / "stroke"
TEN = "AGE + RSBP + RDELAY + SEX + C(RCONSC, Treatment('F')) + RSLEEP + RVISINF + RCT + RXASP"
BOUNDS = {
    "AGE": [16, 100],
    "RSBP": [70, 300],
    "RDELAY": [0, 48],
    "SEX": ["F", "M"],
    "RCONSC": ["F", "D", "U"],
}


def stroke(target: str = "ID14", **bounds: list) -> fedsim.Table:
    if target == "TD":
        frame, keys = (
            pd.read_csv(STROKE / "survival.csv"),
            {"event": "DIED", "horizon": 180, "confirm": ["TD"]},
        )
    else:
        frame, keys = pd.read_csv(STROKE / "death14.csv"), {}
    frame["RARE"] = np.random.default_rng(0).random(len(frame)) < np.where(frame.RCONSC == "F", 0.007, 0.02)
    return fedsim.Table(frame, target, client_column="COUNTRY", bounds=BOUNDS | bounds, **keys)


def confounded(sites: int, rows: int) -> fedsim.Table:
    """Sites that treat more patients have more deaths, and the treatment's odds ratio is 0.65."""
    draws, site = np.random.default_rng(0), np.repeat(np.arange(sites), rows)
    severity, age = np.linspace(-1, 1, sites)[site], draws.normal(60, 10, len(site))
    treated = draws.random(len(site)) < 0.5 + 0.4 * severity
    died = draws.random(len(site)) < expit(-1.8 + 1.3 * severity + np.log(0.65) * treated)
    frame = pd.DataFrame({"site": site, "treated": treated, "age": age, "died": died})
    return fedsim.Table(frame, "died", client_column="site", bounds={"age": [20, 100]})


CASES = {
    "once3": (stroke, TEN, 3, "secagg"),
    "once1": (stroke, TEN, 1, "secagg"),
    "local3": (stroke, TEN, 3, "local"),
    "rare": (stroke, f"{TEN} + RARE", 3, "secagg"),
    "spline": (
        stroke,
        TEN.replace("AGE", "cr(AGE, knots=[65, 78], lower_bound=50, upper_bound=88)"),
        3,
        "secagg",
    ),
    "linear": (lambda: stroke("RSBP"), TEN.replace(" RSBP +", ""), 3, "secagg"),
    "hazard": (lambda: stroke("TD", TD=[0, 200]), TEN, 3, "secagg"),
    "simpson": (lambda: confounded(4, 3000), "treated + age", 3, "local"),
    "simpson1": (lambda: confounded(4, 3000), "treated + age", 1, "secagg"),
    "small_sites": (lambda: confounded(60, 100), "treated + age", 1, "secagg"),
}


def measure(name: str, draws: int, output: str) -> None:
    table, formula, epsilon, trust = CASES[name]
    model = fedsim.Plugin("glm", formula=formula, missing="complete")
    exact = fedsim.Experiment(
        dataset=table(), model=model, folds=0, explain=None, alone=False, report=False, output=output
    )
    truth = fedsim.run(exact).table("coefficients").query("model == 'MF' and role in ('term', 'spline')")
    truth = truth.set_index("term")
    privacy = fedsim.Privacy(epsilon=epsilon, trust=trust, noise_source="seed")
    design, lines = prepare(replace(exact, privacy=privacy)).design, []
    dataset, fold = design.dataset, design.folds[0]
    for draw in range(draws):
        drawn, generator = np.arange(len(dataset)), np.random.default_rng(draw)
        for site in np.unique(dataset.sites):
            drawn[dataset.sites == site] = generator.choice(
                drawn[dataset.sites == site], np.sum(dataset.sites == site)
            )
        resampled = replace(dataset, rows=dataset.rows.iloc[drawn], targets=dataset.targets[drawn])
        resolved = replace(design.resolved, experiment=replace(design.experiment, seed=draw))
        own = replace(design, dataset=resampled, resolved=resolved)
        clients = SimulatedClients.of_fold(own, fold, LocalEngine())
        learner = PrivateLearner(encoded := prepare_privately(own, fold, clients), clients)
        learner.advance(learner.begin({}), own.experiment.rounds)
        lines.append(Specification(glm_model(encoded), dataset.features).table(learner.fitted.fit, FEDERATED))
    exact_fit = truth[["estimate", "standard_error"]].add_suffix("_exact")
    fits = pd.concat(lines).join(exact_fit, on="term", how="inner")
    by_term = fits.assign(
        width=fits.standard_error / fits.standard_error_exact,
        coverage=(fits.low <= fits.estimate_exact) & (fits.estimate_exact <= fits.high),
        bias=(fits.estimate - fits.estimate_exact) / fits.standard_error,
    ).groupby("term", sort=False)
    summary = by_term.agg(width=("width", "median"), coverage=("coverage", "mean"), bias=("bias", "mean"))
    print(summary.assign(shown=by_term.size() / draws).round(2))
    rate = dataset.targets.reshape(len(dataset), -1)[:, -1].mean()
    planned = planned_ratio(design, len(truth), None if dataset.task.name == "regression" else rate)
    print(
        f"{name}: ε = {epsilon}, {trust}: median width {summary.width.median():.2f} (planned "
        f"{planned:.2f}), mean coverage {summary.coverage.mean():.3f}, least {summary.coverage.min():.2f}\n",
        flush=True,
    )


if __name__ == "__main__":
    count = next((int(word) for word in sys.argv[1:] if word.isdecimal()), 200)
    with tempfile.TemporaryDirectory() as folder:
        for case in [word for word in sys.argv[1:] if not word.isdecimal()] or CASES:
            measure(case, count, folder)
