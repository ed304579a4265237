"""The studies' headline figures, as far as a test can afford them."""

import numpy as np
import pytest

import fedsim


@pytest.fixture
def run_with(real_data, tmp_path):
    return lambda *overrides: fedsim.run(fedsim.compose([*overrides, "report=false", f"output={tmp_path}"]))


@pytest.mark.parametrize("preset", ["ehms_uni", "ehms_nonuni"])
def test_both_ehms_models_learn(run_with, preset):
    means = run_with(f"+experiment={preset}", "explain=none").scores.groupby("model").mean()
    assert list(means.index) == ["MC", "MF"]
    assert (means.accuracy >= 0.87).all()
    assert (means.f1_macro >= 0.735).all()


def test_ehms_explanations_are_steady_and_add_up(run_with):
    run = run_with("+experiment=ehms_nonuni", "folds=1", "explain.rows=300", "explain.seeds=2")
    floors = run.agreement.query("metric == 'cosine'").set_index("comparison")["median"]
    assert floors["floor:estimator"] < 0.01
    for _, rows in run.table("shap").groupby("scenario"):
        residuals = np.stack(rows["values"]).sum(axis=1) + rows.base_value - rows.output
        assert residuals.abs().median() < 0.05 * rows.output.std()


def test_ehms_at_epsilon_one(run_with):
    assert run_with("+experiment=ehms_dp_tuned", "folds=1").scores.f1_macro.item() >= 0.75


def test_ehms_shows_a_trade_off_by_default(run_with):
    settings = ("+experiment=ehms_nonuni", "explain=none", "central_epochs=0", "folds=2")
    strict, usual, loose = (
        run_with(*settings, f"privacy.epsilon={each}").scores.f1_macro.mean() for each in (0.05, 1, "inf")
    )
    assert loose > max(0.7, strict + 0.03) and usual > 0.66


def test_four_hospitals_learn_together(run_with, real_data):
    table = [f"dataset.path={real_data}/heart/heart_disease_uci.csv", "dataset.client_column=dataset"]
    table.append("dataset.missing={chol:[0]}")
    run = run_with(
        "dataset=table", *table, "dataset.target=num", "dataset.positive=[1,2,3,4]", "explain=none"
    )
    assert run.scores.query("model == 'MF'").accuracy.mean() >= 0.78
    assert run.table("client_scores").query("model == 'alone'").client.nunique() == 4


def test_the_thesis_protocol_takes_a_fifth_of_the_clients_in_turn(run_with):
    run = run_with("+experiment=mnist_dp", "rounds=5")
    assert run.history.clients.tolist() == [20] * 5
    assert {(entry["rows"], entry["turns"]) for entry in run.privacy["ledger"]} == {(600, 1)}
    assert run.history.loss.iloc[-1] < run.history.loss.iloc[0]
