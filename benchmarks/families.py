"""The figures of docs/glm.md, docs/trees.md and docs/outcomes.md, on the real tables in FEDSIM_DATA.

    python benchmarks/families.py [NAME ...] [KEY=VALUE ...]

Names choose among the parts in PARTS, and keys are added to each study. Scores are means over the folds.
"""

import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pandas as pd
from process import command
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import roc_auc_score
from table_defaults import CODES, DATA, TABLES

import fedsim
from fedsim.models.trees.family import Trees
from fedsim.report.runs.scores import scoreboard, tabled_metrics

NAMES = [each for each in sys.argv[1:] if "=" not in each]
KEYS = [each for each in sys.argv[1:] if "=" in each]
FEDERATED_ONLY = ["central_epochs=0", "alone=false", "explain=none", "report=false"]
CLASSES = {"ehms": fedsim.Plugin("ehms").call("dataset"), **{k: TABLES[k] for k in ("stroke", "diabetes")}}
OUTCOMES = {
    "stroke": fedsim.Table(DATA / "stroke/survival.csv", "TD", event="DIED", client_column="COUNTRY"),
    "brca": fedsim.Table(DATA / "brca/brca.csv", "T", event="E", drop=["pid"], client_column="region"),
    "length of stay": fedsim.Table(
        DATA / "diabetes/diabetic_data.csv",
        "time_in_hospital",
        task="regression",
        drop=["readmitted"],
        group_column="patient_nbr",
        categories=CODES,
    ),
}


@contextmanager
def study(dataset: object, *keys: str) -> Iterator[fedsim.Run]:
    with tempfile.TemporaryDirectory() as output:
        experiment = fedsim.compose([*FEDERATED_ONLY, f"output={output}", *keys, *KEYS])
        yield fedsim.run(replace(experiment, dataset=dataset))


def scores(run: fedsim.Run) -> str:
    """The first scores of the federated model, each with the report's interval."""
    [scored] = scoreboard([run]).values()
    shown = ("f1_macro", "auroc", "calibration_slope", "r2", "rmse", "c_index", "integrated_brier")
    found = {
        each.name: scored.estimate(each) for each in tabled_metrics([scored.group]) if each.name in shown
    }
    return ", ".join(f"{name} {m:.3f} ({low:.3f} to {high:.3f})" for name, (m, low, high) in found.items())


def boosting(source: object, run: fedsim.Run, one_hot: bool = True) -> tuple[float, float]:
    """scikit-learn's AUROC on the run's folds, and its seconds for a fold. One-hot inputs are fedsim's."""
    dataset, found = source.load(0, None), []
    for _, split in run.table("assignments").groupby("fold"):
        train, test = (np.flatnonzero(split["split"] == name) for name in ("train", "test"))
        x, y = dataset.fit_encoder(train).encode(dataset.take(slice(None))), dataset.targets
        x = x if one_hot else dataset.preparation.display(dataset.rows)
        few = [0 < len(getattr(dtype, "categories", ())) < 255 for dtype in dataset.rows.dtypes]
        model = HistGradientBoostingClassifier(
            categorical_features=None if one_hot else few,
            learning_rate=Trees.rate,
            max_depth=Trees.depth,
            max_leaf_nodes=None,
            min_samples_leaf=Trees.min_leaf,
            l2_regularization=Trees.l2,
            max_iter=run.summary["settings"]["rounds"],
            early_stopping=False,
        )
        rows, started = x[train], time.perf_counter()
        model.fit(rows, y[train])
        seconds = time.perf_counter() - started
        found.append((roc_auc_score(y[test], model.predict_proba(x[test])[:, 1]), seconds))
    return tuple(np.mean(found, axis=0))


def trees() -> None:
    for name, source in CLASSES.items():
        with study(source, "model=trees", "model.min_gain=0") as run:
            print(name, "min_gain=0:", scores(run), f"\n  scikit-learn: {boosting(source, run)[0]:.3f}")
        with study(source, "model=trees", "model.min_gain=9") as run:
            print(name, "min_gain=9:", scores(run), flush=True)


def speed() -> None:
    """Run it on an idle machine."""
    with study(TABLES["diabetes"], "model=trees", "folds=1", "model.min_gain=0") as run:
        print(f"diabetes, four clients: {run.summary['timings']['federated']:.1f} s")
        for one_hot in (True, False):
            print(f"  scikit-learn, {one_hot=}: {boosting(TABLES['diabetes'], run, one_hot)[1]:.1f} s")
    table = f"dataset=table dataset.path={DATA}/"
    columns = f"dataset.group_column=patient_nbr dataset.categories=[{','.join(CODES)}]"
    done = command(
        f"{table}diabetes/diabetic_data.csv dataset.target=readmitted dataset.positive='<30' {columns} "
        f"model=trees folds=1 {' '.join(FEDERATED_ONLY)}"
    )
    print(f"diabetes, the whole command: {done.seconds:.0f} s, {done.megabytes:.0f} MB", flush=True)


def default_studies() -> None:
    """Run it on an idle machine."""
    for model in ("glm", "trees", "auto"):
        done = command(
            f"dataset=table dataset.path={DATA}/stroke/death14.csv dataset.target=ID14 "
            f"dataset.client_column=COUNTRY model={model}"
        )
        print(f"stroke, default study, {model}: {done.seconds:.0f} s, {done.megabytes:.0f} MB", flush=True)


def outcomes() -> None:
    for name, source in OUTCOMES.items():
        for model in ("glm", "trees", "auto"):
            with study(source, f"model={model}") as run:
                print(f"{name}, {model}:", scores(run), flush=True)


def flamby() -> None:
    rows = pd.read_csv(DATA / "brca/brca.csv").merge(pd.read_csv(DATA / "brca/flamby_split.csv"), on="pid")
    x = rows.drop(columns=["pid", "T", "E", "region", "split"])
    source = fedsim.Arrays(x, rows["T"], event=rows["E"], sites=rows["region"], test=rows["split"] == "test")
    for model in ("glm", "trees", "auto"):
        with study(source, f"model={model}", "folds=1") as run:
            print(f"FLamby's split, {model}:", scores(run), flush=True)


def later_rows() -> None:
    for model in ("glm", "trees"):
        for split in ("random", "time"):
            with study(CLASSES["ehms"], f"model={model}", f"split={split}") as run:
                print(f"ehms, {model}, split={split}:", scores(run), flush=True)


def private() -> None:
    for name in ("ehms", "stroke"):
        for model in ("centred_logistic", "trees"):
            keys = [
                f"model={model}",
                "privacy.epsilon=1",
                "privacy.trust=central",
                "privacy.noise_source=seed",
            ]
            with study(CLASSES[name], *keys) as run:
                print(f"{name}, {model}, ε = 1:", scores(run), flush=True)


PARTS = {
    each.__name__: each for each in (trees, outcomes, flamby, later_rows, private, speed, default_studies)
}

if __name__ == "__main__":
    for part in NAMES or PARTS:
        PARTS[part]()
