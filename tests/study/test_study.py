from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import metrics
from sklearn.datasets import load_breast_cancer

import fedsim
from fedsim import Explain, Optimizer, Plugin, Privacy
from fedsim.study.run import prepare

X, Y = load_breast_cancer(return_X_y=True)


def same_weights(first, second):
    return all(torch.equal(a, b) for a, b in zip(first.parameters(), second.parameters(), strict=True))


@pytest.mark.parametrize("fast", [True, False])
def test_one_client_with_fedavg_is_central_training(study, fast):
    run = study(clients=1, rounds=3, local_epochs=2, central_epochs=6, balance_classes=True, fast=fast)
    assert same_weights(run.model(name="MC"), run.model(name="MF"))


@pytest.mark.parametrize("privacy", [Privacy(), Privacy(epsilon=3)], ids=["plain", "private"])
def test_the_seed_decides_the_result_and_nothing_else_does(study, tmp_path, privacy, threaded):
    settings = {"partition": "nonuni", "participation": 0.75, "central_epochs": 2, "privacy": privacy}
    first = study(**settings, workers=1)
    torch.manual_seed(5)
    np.random.seed(5)

    def meddles(model, rows, request, generator):
        torch.rand(3), np.random.rand(3)
        for parameter in model.parameters():
            parameter.data.zero_()
        return {}

    watched = Explain(every=1, samples=10, rows=10, floors=False)
    second = study(**settings, workers=3, output=tmp_path / "again", hooks=[meddles], explain=watched)
    assert first.history.equals(second.history)
    assert same_weights(first.model(), second.model())
    assert not same_weights(first.model(), study(**settings, seed=1).model())


def test_every_row_is_dealt_once_and_tested_once(study):
    dealt = study(folds=3, partition="nonuni", patience=2).table("assignments")
    assert all(rows.row_id.is_unique and len(rows) == len(Y) for _, rows in dealt.groupby("fold"))
    assert sorted(dealt.query("split == 'test'").row_id) == sorted(dealt.row_id.unique())
    assert dealt.groupby(["fold", "split"]).client.nunique().eq(4).all()


@pytest.mark.parametrize("stop_on", ["validation", "test"])
def test_no_test_row_reaches_scaling_training_or_stopping(study, stop_on):
    settings = {"patience": 2, "rounds": 8, "central_epochs": 8, "alone": True, "stop_on": stop_on}
    first = study(dataset=fedsim.Arrays(X, Y), **settings)
    spoiled = X.copy()
    spoiled[(first.table("assignments").split == "test").to_numpy()] *= -100
    second = study(dataset=fedsim.Arrays(spoiled, Y), **settings)
    unchanged = [
        same_weights(first.model(name=name), second.model(name=name)) for name in ("MC", "MF", "alone2")
    ]
    assert all(unchanged) == (stop_on == "validation")
    assert np.array_equal(first.predict(X, 0), second.predict(X, 0)) == unchanged[1]


def test_stored_scores_follow_from_stored_predictions_and_models(study):
    run = study(dataset=fedsim.Arrays(X, Y), folds=2, central_epochs=2, alone=True, partition="nonuni")
    predictions = run.table("predictions").merge(run.table("assignments")[["fold", "row_id", "client"]])
    for table, keys in (
        (run.scores, ["fold", "model"]),
        (run.table("client_scores"), ["fold", "model", "client"]),
    ):
        for _, score in table.iterrows():
            rows = predictions[(predictions[keys] == score[keys]).all(axis=1)]
            probabilities = np.stack(rows.probabilities)
            guesses = probabilities.argmax(1)
            assert score.accuracy == pytest.approx(metrics.accuracy_score(rows.label, guesses))
            assert score.f1_macro == pytest.approx(metrics.f1_score(rows.label, guesses, average="macro"))
            assert score.loss == pytest.approx(
                metrics.log_loss(rows.label, probabilities, labels=[0, 1]), abs=1e-4
            )
    rows = predictions.query("fold == 1 and model == 'MF'")
    positions = np.searchsorted(np.unique(predictions.row_id), rows.row_id)
    np.testing.assert_allclose(
        fedsim.load(run.folder).predict(X[positions], fold=1), np.stack(rows.probabilities), atol=1e-5
    )


@pytest.mark.parametrize(
    ("metric", "column", "best"), [("f1_macro", "f1", max), ("auto", "loss", min), ("brier", "brier", min)]
)
def test_early_stopping_keeps_the_best_round_and_hooks_see_it(study, metric, column, best):
    finals = []

    def note(model, rows, request, generator):
        if request.final:
            finals.append((request.round, model))
        return {"rows": len(rows.train)}

    run = study(
        metric=metric,
        patience=2,
        rounds=60,
        participation=0.5,
        hooks={"sizes": note},
        optimizer=Optimizer(lr=0.03),
    )
    [kept] = run.summary["kept_rounds"]["MF"]
    history = run.history.set_index("round")
    assert len(history) == kept + 2 < 60
    assert history[f"validation_{column}"][kept] == best(history[f"validation_{column}"])
    assert history.validation_f1.notna().all()
    assert run.scores.loss.item() == pytest.approx(history.loss[kept])
    assert [server_round for server_round, _ in finals] == [kept] * 4
    assert all(same_weights(model, run.model()) for _, model in finals)
    stored = run.table("hooks")
    assert len(stored) == 4 * len(history)
    assert stored[stored.final]["values"].sum().item() == (run.table("assignments").split == "train").sum()


@pytest.mark.parametrize(
    ("central_epochs", "where"), [(0, "on client 0 in round 1"), (2, "of the central model")]
)
def test_a_loss_that_turns_nan_stops_the_run(study, central_epochs, where):
    with pytest.raises(fedsim.FedsimError, match=f"diverged.*{where}"):
        study(optimizer=Optimizer(name="sgd", lr=1e30), central_epochs=central_epochs)


def test_a_start_from_stored_weights(study):
    trained = study(rounds=8)
    path = trained.folder / "models" / "fold0-MF.safetensors"
    resumed = study(start=path, rounds=1, optimizer=Optimizer(lr=1e-9))
    assert resumed.scores.loss.item() == pytest.approx(trained.scores.loss.item(), rel=1e-4)
    with pytest.raises(fedsim.FedsimError, match="do not fit the model"):
        study(start=path, model="logistic")
    assert not same_weights(study(rounds=1, warmup=1).model(), study(rounds=1).model())


def test_privacy_does_not_change_what_the_federation_is_compared_with(study):
    plain, private = (
        study(central_epochs=3, alone=True, privacy=each) for each in (Privacy(), Privacy(epsilon=1))
    )
    assert all(same_weights(plain.model(name=name), private.model(name=name)) for name in ("MC", "alone1"))


def test_settings_without_effect_are_not_part_of_the_id(quick, tmp_path):
    def identity(**settings):
        return prepare(quick(**settings)).id

    same = [
        {"report": False, "workers": 1, "output": tmp_path / "elsewhere"},
        {"privacy": Privacy(mechanism="none", epsilon=3, trust="central")},
        {
            "partition": Plugin("uni", alpha_class=0.1),
            "sampling": "random",
            "stop_on": "test",
            "participation": 1,
        },
    ]
    assert {identity(**settings) for settings in same} == {identity()}
    assert identity(privacy=Privacy(mechanism="laplace", epsilon=np.inf)) == identity(
        privacy=Privacy(epsilon=np.inf)
    )
    changed = X.copy()
    changed[0, 0] += 1
    different = [
        {},
        {"seed": 1},
        {"privacy": Privacy(epsilon=3)},
        {"model": Plugin("mlp", hidden=[8])},
        {"strategy": Plugin("flwr.server.strategy.FedAvg", fraction_fit=0.5)},
        {"dataset": fedsim.Arrays(X, Y)},
        {"dataset": fedsim.Arrays(changed, Y)},
    ]
    assert len({identity(**settings) for settings in different}) == len(different)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"clients": 5000}, "clients=5000"),
        ({"rounds": "many"}, "rounds must be a whole number"),
        ({"dataset": "ehsm"}, "Did you mean 'ehms'"),
        ({"dataset": pd.DataFrame({"a": [1]})}, "fedsim.Table"),
        ({"hooks": [lambda model: {}]}, "wrong interface"),
        ({"partition": "argparse.Namespace"}, "Namespace has the wrong interface"),
        ({"start": "nowhere.safetensors"}, "Cannot read start=nowhere"),
        ({"output": __file__ + "/runs"}, "Cannot write to the output folder"),
        ({"explain": Explain(private_importance=True)}, "privacy.epsilon"),
    ],
)
def test_a_mistake_is_named_before_anything_is_stored(quick, tmp_path, settings, message):
    with pytest.raises(fedsim.FedsimError, match=message):
        prepare(quick(**settings))
    assert not (tmp_path / "outputs").exists()


@pytest.mark.parametrize(
    "settings", [{"epsilon": 0}, {"epsilon": 1001}, {"epsilon": np.nan}, {"delta": 1}, {"clip": -1}]
)
def test_privacy_settings_out_of_range(settings):
    with pytest.raises(fedsim.FedsimError, match=f"privacy.{next(iter(settings))} must be"):
        Privacy(**settings)


def test_the_default_private_settings_learn_digits(quick):
    experiment = fedsim.compose(
        ["dataset=digits", "clients=10", "privacy.epsilon=4", "privacy.trust=central"]
    )
    run = fedsim.run(replace(experiment, explain=None, central_epochs=0, report=False, output=quick().output))
    assert run.scores.accuracy.mean() >= 0.7
