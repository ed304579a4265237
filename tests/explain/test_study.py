from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import fedsim
from fedsim import Arrays, Experiment, Explain, Privacy
from fedsim.stats.agreement import median_distance

SMALL = Explain(samples=64, background=64, floors=False)


def table(features=4, classes=2):
    x = np.random.default_rng(0).normal(size=(400, features))
    return Arrays(x, np.digitize(x[:, 0], np.linspace(-0.4, 0.4, classes - 1)))


def run(folder, explain=SMALL, **settings):
    defaults = {
        "dataset": table(),
        "clients": 3,
        "folds": 2,
        "rounds": 4,
        "central_epochs": 4,
        "alone": False,
    }
    return fedsim.run(Experiment(explain=explain, report=False, output=folder, **defaults | settings))


def values(found, scenario):
    rows = found.table("shap").query("scenario == @scenario")
    return rows, np.stack(rows["values"])


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    x = np.random.default_rng(0).normal(size=(400, 4))
    sites = np.digitize(x[:, 0] + x[:, 1], [-0.7, 0.7])
    dataset = Arrays(x, (x[:, 0] + x[:, 1] > 0).astype(int), sites=sites)
    settings = {"dataset": dataset, "partition": "natural", "workers": 1}
    everything = replace(SMALL, floors=True, every=2, mend=True)
    return run(tmp_path_factory.mktemp("whole"), everything, **settings), settings


def test_every_row_is_explained_in_every_scenario(whole):
    for scenario in ("MC_DT", "MF_DT", "MF_DL"):
        rows, found = values(whole[0], scenario)
        assert sorted(rows["row_id"]) == list(range(400))
        residuals = found.sum(axis=1) + rows["base_value"] - rows["output"]
        assert residuals.abs().median() < 0.05 * rows["output"].std()


def test_a_clients_base_value_is_its_own_mean_output(whole):
    by_client = values(whole[0], "MF_DL")[0].groupby(["fold", "client"])[["base_value", "output"]]
    complete = by_client.mean()[by_client.size() <= SMALL.background]
    assert len(complete)
    np.testing.assert_allclose(complete["base_value"], complete["output"], atol=1e-5)


def test_clients_that_differ_are_found_and_mended(whole):
    verdict = whole[0].table("verdicts").set_index("comparison").loc["MF_DL:MF_DT"]
    assert verdict["verdict"] == "beyond"
    gaps = whole[0].table("gap_features").query("comparison == 'MF_DL:MF_DT'")
    assert set(gaps["feature"][:2]) == set(whole[0].summary["features"][:2])
    closed = whole[0].table("mending").groupby("background")["closed"].mean()
    assert closed["own"] == 0 and min(closed["moments"], closed["kmeans"]) > 0.7


def test_drift_ends_at_the_final_explanation(whole):
    drift = whole[0].table("drift").query("metric == 'cosine' and comparison == 'MF_DT:final'")
    by_round = drift.groupby("round")["median"].mean()
    assert by_round[4] < 0.01 and by_round[4] < by_round[2]


def test_floors_drift_mending_and_workers_change_no_result(whole, tmp_path, threaded):
    plain = run(tmp_path, **whole[1] | {"workers": 2})
    for name in ("shap", "predictions"):
        pd.testing.assert_frame_equal(plain.table(name), whole[0].table(name), check_exact=True)
    assert not plain.summary["timings"].get("floors") and plain.table("verdicts") is None


def test_runs_explain_the_same_rows_and_classes_whatever_the_model_and_privacy(tmp_path):
    shared = {"dataset": table(classes=3), "folds": 1, "central_epochs": 0}
    first = run(tmp_path, replace(SMALL, rows=9), model="logistic", clients=20, **shared)
    private = replace(SMALL, rows=9, private_importance=True)
    second = run(tmp_path, private, privacy=Privacy(epsilon=20), partition="nonuni", **shared)
    columns = ["scenario", "row_id", "explained_class"]
    pd.testing.assert_frame_equal(first.table("shap")[columns], second.table("shap")[columns])
    released = second.table("importance").query("source == 'private'")
    assert released["noise_sd"].min() > 0 and released["importance"].sum() == pytest.approx(1, abs=0.5)


class Flat(nn.Linear):
    def __init__(self, n_features, level=0.0):
        super().__init__(n_features, 1)
        self.level = level

    def forward(self, x):
        return 0 * super().forward(x) + (self.level if x.requires_grad else 0) * x[:, :1]


@pytest.mark.parametrize(
    ("settings", "warning"),
    [
        ({"dataset": table(features=1)}, "gives the label away"),
        ({"model": Flat}, "all attributions are zero"),
        ({"model": fedsim.Plugin(Flat, level=torch.inf)}, "not finite"),
    ],
)
def test_what_cannot_be_told_is_said(tmp_path, settings, warning):
    found = run(tmp_path, replace(SMALL, floors=True, mend=True, every=1), folds=1, rounds=1, **settings)
    verdicts = found.table("verdicts")
    assert verdicts["verdict"].tolist() == ["undecided"] * 2
    assert verdicts["note"].str.contains("cannot be told").all()
    assert found.agreement.notna().all(axis=None)
    warnings = " ".join(found.summary["warnings"])
    assert warning in warnings
    assert ("attributions are zero" in warnings or "not finite" in warnings) == ("model" in settings)


def test_the_default_estimator_meets_its_targets_on_ehms(real_data, tmp_path):
    settings = {"dataset": "ehms", "folds": 1, "rounds": 5, "central_epochs": 0}
    found = run(tmp_path, Explain(rows=200, floors=True, seeds=2, faithfulness=False), **settings)
    cosine = found.agreement.query("metric == 'cosine'").set_index("comparison")["median"]
    assert cosine["floor:estimator"] < 0.01
    assert found.summary["explanations"]["median_residual_share"] < 0.05
    assert median_distance(values(found, "MF_DL")[1], values(found, "MF_DT")[1]) == pytest.approx(
        cosine["MF_DL:MF_DT"]
    )


def test_the_categories_that_raise_and_lower_the_output_are_named_unless_they_are_rare(tmp_path):
    draws = np.random.default_rng(0)
    ward = draws.choice(["cardiac", "general", "maternity", "isolation"], 600, p=[0.33, 0.33, 0.32, 0.02])
    risk = pd.Series(ward).map({"cardiac": 0.75, "general": 0.5, "maternity": 0.1, "isolation": 1})
    frame = pd.DataFrame({"ward": ward, "age": draws.normal(size=600), "died": draws.random(600) < risk})
    found = run(tmp_path, dataset=fedsim.Table(frame, target="died"), model="logistic", rounds=10)
    row = found.table("directions").set_index("feature").loc["ward"]
    assert (row["highest"], row["lowest"]) == ("ward = cardiac", "ward = maternity")
