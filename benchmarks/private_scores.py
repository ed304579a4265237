"""How far private scores lie from the truth on the stroke table, and how often their intervals hold it.

    python benchmarks/private_scores.py [--draws 200] [--outcome death survival pressure consciousness]

One GLM of nine columns is fitted without noise. Its scores on all 19,435 rows are the truth. In each draw
each of the 36 countries gets a fifth of its rows, drawn with replacement, as its test rows, and the study's
own queries, noise and estimator score them. It needs FEDSIM_DATA.
"""

import argparse
import os
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

import fedsim
from fedsim.analyses.scores.bootstrap import model_scores
from fedsim.analyses.scores.private.analysis import release_scores
from fedsim.analyses.scores.private.released import PrivateScores
from fedsim.analyses.scores.within_sites import RANKINGS, score_within_sites
from fedsim.federation.flower.grids import LocalEngine
from fedsim.stats.resampling import Predictions
from fedsim.store.jobs import Jobs
from fedsim.study.run import prepare
from fedsim.tasks.metrics import METRICS, SLOPE
from fedsim.training.prepare import prepare_fold
from fedsim.training.simulated import SimulatedClients
from fedsim.training.train import train_model
from fedsim.training.workspace import Workspace
from fedsim.types import CENTRAL, TEST, TRAIN

BUDGETS = ((3, "secagg"), (1, "secagg"), (3, "local"))
FEATURES = ("AGE", "SEX", "RCONSC", "RSBP", "RDELAY", "RSLEEP", "RVISINF", "RXASP", "STYPE")
OUTCOMES = {
    "death": ("death14.csv", {"target": "ID14"}),
    "survival": ("survival.csv", {"target": "TD", "event": "DIED", "horizon": 150}),
    "pressure": ("death14.csv", {"target": "RSBP", "confirm": "ID14", "bounds": {"RSBP": [70, 300]}}),
    "consciousness": ("death14.csv", {"target": "RCONSC", "confirm": "ID14"}),
}
SHOWN = ("auroc", "c_index", "accuracy", "r2", "rmse", "calibration_slope", "calibration", "bias", "brier")


def true_scores(encoded, weights):
    """Score the model on all rows, overall and within sites."""
    dataset, task = encoded.design.dataset, encoded.task
    [rows] = encoded.rows([np.arange(len(dataset))])
    columns = task.target_columns(rows.y) | task.prediction_columns(encoded.model.outputs(weights, rows.x))
    columns = {name: np.array(values) for name, values in columns.items()}
    predictions = Predictions.of_columns(rows.ids, columns, 0.5, task.to_json().get("horizon"))
    by_training = {(0, 0): replace(predictions, sites=dataset.sites)}
    overall = model_scores(by_training, METRICS.values())
    within = {
        metric: score_within_sites(by_training, metric) for metric in (*RANKINGS, SLOPE) if metric in overall
    }
    return {"all rows": overall, "within sites": within}


def trial(outcome, epsilon, trust, draws, folder):
    file, keys = OUTCOMES[outcome]
    keys = keys | {"features": [name for name in FEATURES if name != keys["target"]]}
    table = fedsim.Table(Path(os.environ["FEDSIM_DATA"]) / "stroke" / file, client_column="COUNTRY", **keys)
    privacy = fedsim.Privacy(epsilon=epsilon, trust=trust, noise_source="seed")
    settings = {"model": "glm", "folds": 1, "alone": False, "output": folder, "workers": 1}
    design = prepare(fedsim.Experiment(dataset=table, privacy=privacy, **settings)).design
    fold, engine = design.folds[0], LocalEngine()
    encoded = prepare_fold(design, fold, SimulatedClients.of_fold(design, fold, engine))[CENTRAL]
    weights = train_model(CENTRAL, encoded, Workspace(Jobs(folder / outcome), engine)).weights
    truth, tested = true_scores(encoded, weights), np.array([len(rows) for rows in fold.by_client(TEST)])
    by_site, source = (
        [np.flatnonzero(fold.owners == site) for site in range(len(tested))],
        np.random.default_rng(0),
    )
    for draw in range(draws):
        tests = [source.choice(rows, count) for rows, count in zip(by_site, tested, strict=True)]
        clients = SimulatedClients(
            design, replace(fold, index=draw), engine, design.plan, fold.by_client(TRAIN), tests
        )
        sums = replace(release_scores(clients, encoded, weights, tested), fold=draw)
        private = PrivateScores([sums], encoded.task.name, 0.5)
        for over, scores in {"all rows": private.overall, "within sites": private.within_sites}.items():
            for metric, true in truth[over].items():
                if metric.name in SHOWN and metric in scores:
                    mean, low, high = scores[metric].estimate()
                    line = {
                        "error": mean - true.value,
                        "held": low <= true.value <= high,
                        "width": high - low,
                    }
                    yield {"score": f"{metric.name}, {over}", "truth": true.value, **line}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=200)
    parser.add_argument("--outcome", nargs="+", choices=OUTCOMES, default=["death"])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for outcome in arguments.outcome:
            for epsilon, trust in BUDGETS:
                lines = pd.DataFrame(trial(outcome, epsilon, trust, arguments.draws, Path(folder)))
                summary = lines.groupby("score").agg(
                    draws=("error", "size"),
                    truth=("truth", "first"),
                    bias=("error", "mean"),
                    rmse=("error", lambda errors: np.sqrt(np.mean(errors**2))),
                    width=("width", "median"),
                    coverage=("held", "mean"),
                )
                print(f"\n{outcome}, ε = {epsilon}, privacy.trust={trust}\n{summary.round(4).to_string()}")


if __name__ == "__main__":
    main()
