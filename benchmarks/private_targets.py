"""The figures of docs/results-privacy.md at a small ε: means over three seeds, with nothing tuned by hand.

    python benchmarks/private_targets.py [NAME ...] [KEY=VALUE ...]

Names choose among the studies below, and keys are added to each. The tables are read from FEDSIM_DATA:
stroke/death14.csv and heart/heart_disease_uci.csv. Scores are of the last round, and means over the folds.
"""

import sys
import tempfile
import time

import pandas as pd

import fedsim
from fedsim.data.cache import data_folder

SEEDS = (0, 1, 2)
STROKE = [
    f"dataset.path='{data_folder()}/stroke/death14.csv'",
    "dataset.target=ID14",
    "dataset.client_column=COUNTRY",
    "privacy.noise_source=seed",
]
HEART = [
    f"dataset.path='{data_folder()}/heart/heart_disease_uci.csv'",
    "dataset.target=num",
    "dataset.confirm=chol",
    "dataset.positive=[1,2,3,4]",
    "dataset.client_column=dataset",
    "privacy.noise_source=seed",
]
STUDIES = {
    "stroke-central": ["dataset=table", *STROKE, "privacy.epsilon=1", "privacy.trust=central"],
    "stroke-local": ["dataset=table", *STROKE, "privacy.epsilon=3"],
    "heart-local": ["dataset=table", *HEART, "privacy.epsilon=1"],
    "ehms-central": ["+experiment=ehms_dp_tuned"],
    "mnist-central": ["+experiment=mnist_dp_tuned"],
    "mnist-secagg": ["+experiment=mnist_dp_tuned", "privacy.trust=secagg"],
    "mnist-local": ["+experiment=mnist_dp_tuned", "privacy.trust=local"],
    "mnist-laplace": ["+experiment=mnist_dp_tuned", "privacy=laplace"],
    "fashion-central": ["+experiment=fashion_mnist_dp_tuned"],
    "femnist-central": ["+experiment=femnist_dp_tuned"],
}
ONLY_FEDERATED = ["central_epochs=0", "alone=false", "explain=none", "report=false"]


def measure(overrides: list[str], seed: int) -> dict[str, float]:
    started = time.process_time()
    with tempfile.TemporaryDirectory() as output:
        run = fedsim.run(fedsim.compose([*ONLY_FEDERATED, f"output={output}", f"seed={seed}", *overrides]))
        scores = run.scores.query("model == 'MF'").mean(numeric_only=True)
        found = scores.filter(["accuracy", "f1_macro", "auroc", "calibration_slope"]).to_dict()
        if "observed" in scores:
            found["risk_over_observed"] = scores["mean_predicted"] / scores["observed"]
        return found | {"spent": run.privacy["epsilon_spent"], "cpu_seconds": time.process_time() - started}


def main(arguments: list[str]) -> None:
    keys = [each for each in arguments if "=" in each]
    for name in [each for each in arguments if "=" not in each] or STUDIES:
        table = pd.DataFrame([measure([*STUDIES[name], *keys], seed) for seed in SEEDS], SEEDS)
        table.loc["mean"] = table.mean()
        print(name, *keys, "\n" + table.round(4).to_string(), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
