"""The centred logistic model: its releases, its start, and the risks that it gives."""

import json
import math

import numpy as np
import pandas as pd
import pytest
from flwr.server.strategy import FedAvg
from scipy.special import expit
from scipy.stats import norm
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

import fedsim
from fedsim import Privacy
from fedsim.clients.centring import ROW_NORM, RowSums, centre_table
from fedsim.clients.local_data import LocalData
from fedsim.clients.protocol import Clients
from fedsim.federation.flower.engines import open_engine
from fedsim.study.run import prepare
from fedsim.tasks.classification import Classification
from fedsim.training.prepare import prepare_fold
from fedsim.training.simulated import SimulatedClients
from fedsim.types import FEDERATED, TRAIN, Rows


def patients(rows, intercept=-3.0):
    draws = np.random.default_rng(1)
    age, marker = draws.normal(size=(2, rows))
    ward, smoker = draws.choice(3, rows, p=[0.7, 0.2, 0.1]), draws.random(rows) < 0.2
    risk = expit(intercept + 0.8 * age - 0.5 * marker + 0.7 * ward + 0.6 * smoker)
    columns = {"age": 60 + 12 * age, "marker": 5 + marker, "ward": np.array([*"abc"])[ward], "smoker": smoker}
    site = draws.choice([*"pqrs"], rows, p=[0.6, 0.25, 0.1, 0.05])
    return pd.DataFrame({**columns, "site": site, "y": (draws.random(rows) < risk).astype(int)})


def table(frame):
    return fedsim.Table(frame, "y", client_column="site")


def total(columns, x, y, **asked):
    rows, sums = Rows(np.asarray(x, np.float32), np.asarray(y), np.arange(len(y))), RowSums(columns, **asked)
    return sums.run(
        LocalData(0, 0, 0, rows, rows, task=Classification(("a", "b", "c"))), None
    ), sums.sensitivity()


@pytest.mark.parametrize("asked", [{}, {"centre": np.full(9, 0.5, np.float32)}])
def test_one_row_moves_a_sum_up_to_its_bounds_and_no_further(asked):
    spike = np.eye(9)[0]
    extremes = [*(sign * 1e6 * row for sign in (1, -1) for row in (spike, np.ones(9))), np.full(9, 0.5)]
    extremes += [np.full(9, np.nan), np.full(9, np.inf), np.zeros(9)]
    others = np.random.default_rng(0).normal(size=(5, 9))
    found = [total(2, [row, *others], [y, 0, 1, 2, 0, 1], **asked) for row in extremes for y in (0, 2)]
    moves = np.array([first - second for first, _ in found for second, _ in found])
    l2, l1 = found[0][1]
    assert np.linalg.norm(moves, axis=1).max() == pytest.approx(l2, rel=1e-5)
    assert np.abs(moves).sum(axis=1).max() == pytest.approx(l1, rel=1e-5)


def test_without_noise_the_centring_is_that_of_the_rows():
    draws = np.random.default_rng(0)
    x, y = 0.2 + 0.3 * draws.normal(size=(500, 9)), draws.choice(3, 500)
    found = centre_table(9, lambda query: (total(9, x, y, centre=query.centre)[0], 0.0), 500)
    np.testing.assert_allclose(found.centre, x.mean(axis=0), atol=1e-6)
    np.testing.assert_allclose(found.shares, np.bincount(y) / 500)
    assert np.linalg.norm(x - x.mean(axis=0), axis=1).mean() * found.gain == pytest.approx(ROW_NORM, 1e-5)


@pytest.mark.parametrize(("trust", "adders"), [("central", 1), ("local", 4), ("secagg", 4 / 3)])
def test_the_releases_have_the_noise_that_epsilon_is_charged_for(quick, monkeypatch, trust, adders):
    frame = patients(300).assign(
        **{f"c{each}": np.resize([*"xyz"[: 2 + each % 2]], 300) for each in range(60)}
    )
    design = prepare(quick(dataset=table(frame), privacy=Privacy(epsilon=2, trust=trust), alone=False)).design
    errors, summing = [], Clients.sum

    def watched(clients, query, encoding=None):
        noised, stated = released = summing(clients, query, encoding)
        if isinstance(query, RowSums):
            exact = sum(query.run(each, None) for each in clients.local_data(query, encoding))
            errors.append((noised - exact, stated, query.sensitivity().l2))
        return released

    monkeypatch.setattr(Clients, "sum", watched)
    with open_engine("local", 1) as engine:
        prepare_fold(design, design.folds[0], SimulatedClients.of_fold(design, design.folds[0], engine))
    plan = design.plan
    assert len(errors) == plan.side_counts["centring"] == 2
    for error, stated, bound in errors:
        assert stated == pytest.approx(plan.side_multipliers["centring"] * bound * math.sqrt(adders))
        assert np.all(error != 0) and np.abs(error).max() < 5 * stated
    assert errors[0][0].std() == pytest.approx(errors[0][1], rel=0.06)

    # Balle and Wang's closed form, for all Gaussian releases that hold a training row.
    of_training = {
        kind: each for kind, each in plan.side_multipliers.items() if plan.side[kind].over.value != "test"
    }
    sides = sum(plan.side_counts[kind] / each**2 for kind, each in of_training.items())
    mu = math.sqrt(sides + design.experiment.rounds / plan.multiplier**2)
    assert 0.8e-5 < norm.cdf(mu / 2 - 2 / mu) - math.exp(2) * norm.cdf(-mu / 2 - 2 / mu) <= 1.001e-5


def test_the_start_knows_the_rows_only_through_the_releases(quick, monkeypatch):
    released, release = [], Clients.sum

    def start(frame, answer):
        monkeypatch.setattr(Clients, "sum", answer)
        design = prepare(quick(dataset=table(frame), privacy=Privacy(epsilon=3), alone=False)).design
        with open_engine("local", 1) as engine:
            encoded = prepare_fold(
                design, design.folds[0], SimulatedClients.of_fold(design, design.folds[0], engine)
            )[FEDERATED]
        assert len(design.folds[0].positions(TRAIN)) == 1600
        return encoded.encoder, encoded.loss_weight, encoded.start(encoded.model, 0)["0.bias"].tolist()

    first = start(
        patients(2000), lambda *asked, **more: released.append(release(*asked, **more)) or released[-1]
    )
    assert start(patients(2000, 0.0).eval("age = age * 3"), lambda *asked, **more: released.pop(0)) == first
    assert not released and first[2][0] == pytest.approx(np.log(0.1 / 0.9), abs=0.6)


@pytest.mark.parametrize(
    "privacy", [Privacy(epsilon=1, trust="central"), Privacy(epsilon=3), Privacy(epsilon=math.inf)]
)
def test_risks_of_a_rare_outcome_are_calibrated_with_no_tuning(study, privacy):
    frame = patients(12_000)
    run = study(dataset=table(frame), privacy=privacy, rounds="auto", alone=False)
    test = run.table("assignments").query("split == 'test'")["row_id"]
    risk, y = run.predict(frame.iloc[test])[:, 1], frame["y"].iloc[test]
    x = pd.get_dummies(frame.drop(columns=["site", "y"])).astype(float)
    x = (x - x.mean()) / x.std()
    best = LogisticRegression().fit(x.drop(test), frame["y"].drop(test)).predict_proba(x.iloc[test])[:, 1]
    slope = LogisticRegression(C=1e6).fit(np.log(risk / (1 - risk))[:, None], y).coef_.item()
    assert 0.85 < risk.mean() / y.mean() < 1.15 and 0.8 < slope < 1.25
    assert roc_auc_score(y, risk) > roc_auc_score(y, best) - 0.015
    in_training = {kind for kind, paid in run.privacy["side_releases"].items() if paid["rows"] == "training"}
    assert in_training == ({"statistics", "centring"} if privacy.noisy else set())


def test_baselines_keep_the_model_that_they_have_without_privacy(study):
    frame = patients(400, 0.0)
    plain, private = (
        study(dataset=table(frame), central_epochs=2, privacy=privacy)
        for privacy in (Privacy(), Privacy(epsilon=3))
    )
    for name in ("MC", "alone1"):
        np.testing.assert_array_equal(private.predict(frame, name=name), plain.predict(frame, name=name))
    stored = {
        name: json.loads((private.folder / "models" / f"fold0-{name}.json").read_text())["model"]
        for name in ("MC", "MF")
    }
    assert stored == {"MC": plain.summary["settings"]["model"]["name"], "MF": "centred_logistic"}
    predictions = private.table("predictions").query("model == 'MF'")
    again = private.predict(frame.iloc[predictions["row_id"]])
    np.testing.assert_allclose(again, np.stack(predictions["probabilities"]), atol=1e-5)


def test_a_start_from_a_plain_run_keeps_the_usual_model(study):
    plain = study(
        rounds=1, dataset=fedsim.Arrays(np.random.default_rng(0).normal(size=(80, 30)), np.arange(80) % 2)
    )
    private = study(start=plain.folder / "models" / "fold0-MF.safetensors", privacy=Privacy(epsilon=3))
    assert private.summary["settings"]["model"]["name"] == plain.summary["settings"]["model"]["name"]


def test_a_models_arguments_keep_the_usual_model(quick):
    design = prepare(quick(model=fedsim.Plugin("auto", hidden=[4]), privacy=Privacy(epsilon=3))).design
    assert design.experiment.model.target == "mlp" and "centring" not in design.plan.side_counts


def test_a_small_client_counts_for_less_under_local_noise(study):
    asked = []

    class Watching(FedAvg):
        def aggregate_fit(self, server_round, results, failures):
            asked.append(sorted(fit.num_examples for _, fit in results))
            return super().aggregate_fit(server_round, results, failures)

    settings = {"dataset": table(patients(500, 0.0)), "strategy": Watching, "rounds": 1, "alone": False}
    run = study(**settings, privacy=Privacy(epsilon=3, half_weight=100))
    sizes = np.sort([each["rows"] for each in run.privacy["ledger"]])
    np.testing.assert_allclose(asked[-1], sizes**2 / (sizes + 100), atol=1)
    study(**settings, model="logistic", privacy=Privacy(epsilon=3))
    assert asked[-1] == sizes.tolist()
    central = study(**settings, privacy=Privacy(epsilon=3, half_weight=100, trust="central"))
    assert any("half_weight has no effect" in each for each in central.summary["notices"])
