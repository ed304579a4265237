"""The defaults for a table against scikit-learn's logistic regression, on the same folds and clients.

    python benchmarks/table_defaults.py [NAME ...] [KEY=VALUE ...]

Names choose among the tables below, and keys are added to each study. The real tables are read from
FEDSIM_DATA. Scores are over the test rows of all folds; the local-only models' are over each client's own.
"""

import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit, logit
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.dummy import DummyClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import fedsim
from fedsim.data.cache import data_folder

DATA = data_folder()
CODES = ["admission_type_id", "discharge_disposition_id", "admission_source_id", "diag_1", "diag_2", "diag_3"]


def interaction() -> fedsim.Arrays:
    draws = np.random.default_rng(0)
    x = draws.normal(size=(3000, 10))
    return fedsim.Arrays(x, draws.random(len(x)) < expit(1.5 * x[:, 0] * x[:, 1] + x[:, 2] - 0.5 * x[:, 3]))


TABLES = {
    "heart": fedsim.Table(
        DATA / "heart/heart_disease_uci.csv", "num", [1, 2, 3, 4], client_column="dataset", confirm="chol"
    ),
    "stroke": fedsim.Table(DATA / "stroke/death14.csv", "ID14", client_column="COUNTRY"),
    "diabetes": fedsim.Table(
        DATA / "diabetes/diabetic_data.csv", "readmitted", "<30", group_column="patient_nbr", categories=CODES
    ),
    "interaction": interaction(),
    # The recipe was chosen on these three, among others.
    "breast_cancer": fedsim.Plugin("breast_cancer").call("dataset"),
    "brca": fedsim.Table(DATA / "brca/brca.csv", "E", drop=["T", "pid"], client_column="region"),
    "patients": fedsim.Table(
        Path(__file__).parents[1] / "examples/synthetic_patients.csv", "outcome", client_column="hospital"
    ),
}


def logistic_risks(rows: pd.DataFrame, split: pd.DataFrame) -> pd.Series:
    """By row id, for the test rows of `split`, from its training rows."""
    train, test = (split[split["split"] == name] for name in ("train", "test"))
    numbers = make_pipeline(SimpleImputer(add_indicator=True, keep_empty_features=True), StandardScaler())
    categories = OneHotEncoder(handle_unknown="ignore", max_categories=100)
    columns = make_column_transformer(
        (numbers, make_column_selector(dtype_include="number")), remainder=categories
    )
    # scikit-learn refuses one class, so such a site predicts its base rate.
    fit = LogisticRegression(max_iter=1000) if train["label"].nunique() > 1 else DummyClassifier()
    model = make_pipeline(columns, fit).fit(rows.loc[train.index], train["label"])
    return pd.Series(model.predict_proba(rows.loc[test.index]) @ model.classes_, test.index)


def scores(labels: pd.Series, risks: pd.Series) -> dict[str, float]:
    labels, risks = labels[risks.index], risks.clip(1e-4, 1 - 1e-4)
    line = LogisticRegression(C=np.inf).fit(logit(risks).to_frame(), labels)
    return {
        "auroc": roc_auc_score(labels, risks),
        "slope": line.coef_.item(),
        "risk_over_observed": risks.mean() / labels.mean(),
        "loss": log_loss(labels, risks),
    }


def compare(run: fedsim.Run, source: fedsim.Table | fedsim.Arrays) -> pd.DataFrame:
    dataset = source.load(0, None)
    rows = dataset.rows.set_axis(dataset.ids)
    assignments = run.table("assignments").set_index("row_id")
    risks = {
        model: each.set_index("row_id")["probabilities"].str[1].astype(float)
        for model, each in run.table("predictions").groupby("model")
    }
    for name, keys in (("logistic", ["fold"]), ("logistic alone", ["fold", "client"])):
        splits = [split for _, split in assignments.groupby(keys) if (split["split"] == "test").any()]
        risks[name] = pd.concat([logistic_risks(rows, split) for split in splits])
    labels = assignments.query("fold == 0")["label"]
    return pd.DataFrame({model: scores(labels, each) for model, each in risks.items()}).T


def main(arguments: list[str]) -> None:
    keys = [each for each in arguments if "=" in each]
    experiment = fedsim.compose(["alone=true", "explain=none", "report=false", *keys])
    for name in [each for each in arguments if "=" not in each] or TABLES:
        with tempfile.TemporaryDirectory() as output:
            started = time.process_time()
            run = fedsim.run(replace(experiment, dataset=TABLES[name], output=output))
            print(name, *keys, f"({time.process_time() - started:.0f} s of CPU)")
            print(compare(run, TABLES[name]).round(3).to_string(), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
