"""Whole studies of numbers and of censored times, against what generated their rows."""

import json

import numpy as np
import pandas as pd
import pytest
from lifelines.utils import concordance_index
from sklearn.metrics import r2_score

import fedsim
from fedsim import Explain, Optimizer, Privacy
from fedsim.report.build import write_report
from fedsim.report.findings.questions import answers, as_json
from fedsim.report.runs.scores import scoreboard
from fedsim.study.run import prepare

ROWS = 2400
draws = np.random.default_rng(0)
X = pd.DataFrame(draws.normal(size=(ROWS, 3)), columns=["a", "b", "idle"])
SCORE = (0.8 * X.a - 0.5 * X.b).to_numpy()
FAILURE, END = draws.exponential(100 * np.exp(-SCORE)), draws.uniform(0, 300, ROWS)
SITES = np.where(np.arange(ROWS) < 40, "quiet", np.where(np.arange(ROWS) % 2, "east", "west"))
NUMBERS = X.assign(site=SITES, y=5000 + 400 * (SCORE + draws.normal(0, 0.7, ROWS)))
TIMES = X.assign(site=SITES, y=np.minimum(FAILURE, END).round(), died=(FAILURE < END) & (SITES != "quiet"))
TASKS = ["regression", "survival"]


def table(task, frame=None, **keys):
    given, keys = (NUMBERS, keys) if task == "regression" else (TIMES, {"event": "died", **keys})
    return fedsim.Table(given if frame is None else frame, target="y", client_column="site", **keys)


def verdicts(*runs):
    found = as_json(answers(scoreboard(runs)))
    return {(each["question"], each["subject"]): each for each in found}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    explain = Explain(rows=40, background=40, samples=80, floors=False)
    settings = {"folds": 2, "explain": explain, "report": False, "output": tmp_path_factory.mktemp("runs")}
    return {task: fedsim.run(fedsim.Experiment(dataset=table(task), **settings)) for task in TASKS}


def test_a_regression_stores_and_explains_values_in_the_targets_units(runs):
    run = runs["regression"]
    own = run.table("predictions").query("fold == 1 and model == 'MF'")
    assert list(run.scores.columns) == ["fold", "model", "rmse", "mae", "r2"]
    np.testing.assert_array_equal(own.label, NUMBERS.y[own.row_id])
    r2 = run.scores.query("fold == 1 and model == 'MF'").r2.item()
    assert r2 == pytest.approx(r2_score(own.label, own.prediction))
    assert r2 > r2_score(own.label, 5000 + 400 * SCORE[own.row_id]) - 0.01
    shap = run.table("shap").query("fold == 1 and scenario == 'MF_DT'")
    predicted = run.predict(X.iloc[shap.row_id], fold=1)
    np.testing.assert_allclose(shap.output, predicted, rtol=1e-5)
    np.testing.assert_allclose(np.stack(shap["values"]).sum(axis=1) + shap.base_value, predicted, atol=10)


def test_survival_finds_the_true_risks_and_hazard_ratios(runs):
    run = runs["survival"]
    own = run.table("predictions").query("fold == 1 and model == 'MF'")
    assert list(run.scores.columns) == ["fold", "model", "c_index", "integrated_brier"]
    np.testing.assert_array_equal(own[["label", "event"]], TIMES.loc[own.row_id, ["y", "died"]])
    expected = concordance_index(own.label, -own.prediction, own.event)
    assert run.scores.query("fold == 1 and model == 'MF'").c_index.item() == pytest.approx(expected)
    true = -np.expm1(-run.summary["horizon"] / 100 * np.exp(SCORE[own.row_id]))
    assert np.abs(own.prediction - true).mean() < 0.04
    shap = run.table("shap").query("scenario == 'MF_DT'")
    slopes = np.linalg.lstsq(X.iloc[shap.row_id].assign(one=1), shap.output)[0]
    np.testing.assert_allclose(slopes[:3], [0.8, -0.5, 0], atol=0.12)


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize(("name", "label"), [("MF", "MF"), ("alone1", "alone")])
def test_a_stored_model_predicts_what_was_stored(runs, task, name, label):
    own = runs[task].table("predictions").query("fold == 0 and model == @label and row_id < 40")
    np.testing.assert_allclose(runs[task].predict(X.iloc[own.row_id], 0, name), own.prediction, rtol=1e-4)


def test_one_report_holds_both_tasks_and_a_site_without_events(runs, tmp_path):
    write_report(list(runs.values()), tmp_path)
    found = json.loads((tmp_path / "findings.json").read_text())
    for question, verdict in {"useful": "yes", "federated_vs_central": "same"}.items():
        assert [each["verdict"] for each in found if each["question"] == question] == [verdict] * 2
    assert {each["metric"] for each in found if each["question"] == "useful"} == {"r2", "c_index"}
    [quiet] = [each for each in found if each["subject"] == "quiet" and each["metric"] == "c_index"]
    assert quiet["verdict"] == "undecided" and "no events" in quiet["text"]
    assert not any("nan" in each["text"] for each in found)
    for stem in ("predicted_observed", "kaplan_meier"):
        assert list((tmp_path / "figures").glob(f"{stem}*.png"))


@pytest.mark.parametrize(("task", "model"), [("regression", "auto"), ("survival", "glm")])
def test_a_model_of_the_true_form_is_calibrated(study, task, model):
    run = study(dataset=table(task), model=model, alone=False, folds=2, rounds="auto")
    assert verdicts(run)["calibration", None]["verdict"] == "ok"


@pytest.mark.parametrize("task", TASKS)
def test_findings_see_no_signal_a_stunted_model_and_a_site_that_differs(study, task):
    frame, settings = NUMBERS if task == "regression" else TIMES, {"folds": 2, "rounds": 15}
    shuffled = frame.assign(a=X.a.to_numpy()[::-1], b=X.b.to_numpy()[::-1])
    assert (
        verdicts(study(dataset=table(task, shuffled), alone=False, **settings))["useful", None]["verdict"]
        == "no"
    )

    stunted = study(
        dataset=table(task), alone=False, model="logistic", optimizer=Optimizer(weight_decay=5.0), **settings
    )
    assert verdicts(stunted)["calibration", None]["verdict"] == "off"

    opposed = frame.assign(a=np.where(SITES == "east", -X.a, X.a))
    found = verdicts(study(dataset=table(task, opposed), **settings))
    assert found["joining", "east"]["verdict"] == "worse"


@pytest.mark.parametrize("task", TASKS)
def test_privacy_pays_for_the_target_and_its_cost_is_found(study, task):
    settings = {"dataset": table(task, confirm="y"), "alone": False, "folds": 5, "rounds": "auto"}
    harsh, mild, free = (study(privacy=Privacy(epsilon=each), **settings) for each in (0.05, 30, np.inf))
    assert mild.privacy["side_releases"]["target"]["count"] == 2 and mild.privacy["epsilon_spent"] <= 30
    found = verdicts(harsh, mild, free)
    assert [found["privacy_cost", each]["verdict"] for each in (0.05, 30)] == ["worse", "same"]
    assert any("dataset.bounds" in each for each in harsh.summary["warnings"])
    assert not any("dataset.bounds" in each for each in mild.summary["warnings"])


@pytest.mark.parametrize("task", TASKS)
def test_one_wild_target_moves_a_private_model_no_more_than_any_row(study, task):
    frame, keys = NUMBERS if task == "regression" else TIMES, {"horizon": 100} if task == "survival" else {}
    settings = {"privacy": Privacy(epsilon=3, trust="central"), "alone": False, "rounds": 10}
    keys["confirm"] = "y"

    def trained(value):
        run = study(
            dataset=table(task, frame.assign(y=frame.y.mask(frame.index == row, value)), **keys), **settings
        )
        assert run.table("assignments").split[row] == "train"
        return run.predict(X[:50])

    splits = study(dataset=table(task, **keys), **settings).table("assignments").split
    row = frame.y[splits == "train"].idxmax()
    usual = trained(frame.y[row])
    np.testing.assert_allclose(trained(1e12), usual, atol=0.05 * usual.std())


@pytest.mark.parametrize("epsilon", [3, np.inf])
def test_a_private_regression_learns_within_public_bounds(study, epsilon):
    dataset = table("regression", bounds={"y": [3000, 7000]})
    run = study(dataset=dataset, privacy=Privacy(epsilon=epsilon), alone=False, rounds="auto")
    assert run.scores["r2"].iloc[0] == pytest.approx(0.89 / (0.89 + 0.7**2), abs=0.08)


def test_public_bounds_spare_a_release_and_keys_for_classes_are_refused(quick):
    private = quick(dataset=table("regression", bounds={"y": [3000, 7000]}), privacy=Privacy(epsilon=1))
    assert prepare(private).design.plan.side_counts["target"] == 1
    for keys in ({"metric": "auroc"}, {"threshold": 0.2}, {"balance_classes": True}):
        with pytest.raises(fedsim.FedsimError, match="read for regression"):
            prepare(quick(dataset=table("regression"), **keys))


@pytest.mark.parametrize("task", TASKS)
def test_the_audit_bears_out_epsilon(study, task):
    arrays = (
        fedsim.Arrays(X, NUMBERS.y) if task == "regression" else fedsim.Arrays(X, TIMES.y, event=TIMES.died)
    )
    run = study(dataset=arrays, privacy=Privacy(epsilon=2, audit=True))
    assert run.privacy["audit"]["fit"]["noise_ratio"] == pytest.approx(1, abs=0.35)
    assert run.privacy["epsilon_lower_bound"] < 2
