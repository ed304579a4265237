"""The defaults for a table, against scikit-learn's logistic regression on the same folds."""

import shutil

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import fedsim

OVERFITS = "validation loss keeps rising"


@pytest.fixture
def defaults(tmp_path):
    return lambda dataset, **settings: fedsim.run(
        fedsim.Experiment(dataset=dataset, explain=None, report=False, output=tmp_path, **settings)
    )


def drawn(log_odds, rows, columns, shares=(0.25,) * 4, test_rows=6000):
    """Many test rows, so that the scores speak of the training alone."""
    draws = np.random.default_rng(1)
    x = draws.normal(size=(rows + test_rows, columns))
    y = draws.random(len(x)) < expit(log_odds(x))
    return x, y, draws.choice(len(shares), len(x), p=shares), np.arange(len(x)) >= rows


def risks_of(run, model):
    rows = run.table("predictions").query("model == @model").sort_values("row_id")
    return np.stack(rows["probabilities"])[:, 1]


def logistic(x, y, train, test):
    model = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000)).fit(x[train], y[train])
    return model.predict_proba(x[test])[:, 1]


def slope(y, risks):
    return LogisticRegression(C=np.inf).fit(logit(risks.astype(float))[:, None], y).coef_.item()


def test_a_planted_interaction_is_found(defaults):
    x, y, sites, test = drawn(lambda x: 1.5 * x[:, 0] * x[:, 1] + x[:, 2], 2000, 10)
    run = defaults(fedsim.Arrays(x, y, sites=sites, test=test))
    linear = roc_auc_score(y[test], logistic(x, y, ~test, test))
    assert run.summary["paths"] == {"central": "fused", "federated": "fused"}
    for model in ("MC", "MF"):
        assert roc_auc_score(y[test], risks_of(run, model)) > linear + 0.05


def test_on_a_noisy_linear_table_all_three_kinds_of_model_keep_up_with_logistic_regression(defaults):
    x, y, sites, test = drawn(lambda x: x[:, :6].sum(axis=1) / 2 - 1.5, 3000, 20, (0.6, 0.3, 0.07, 0.03))
    run = defaults(fedsim.Arrays(x, y, sites=sites, test=test), alone=True)
    linear = roc_auc_score(y[test], logistic(x, y, ~test, test))
    for model in ("MC", "MF"):
        assert roc_auc_score(y[test], risks_of(run, model)) > linear - 0.01
        assert 0.85 < slope(y[test], risks_of(run, model)) < 1.15
    for site in range(4):
        own, theirs = test & (sites == site), sites == site
        alone, linear = risks_of(run, "alone")[theirs[test]], logistic(x, y, ~test & theirs, own)
        assert roc_auc_score(y[own], alone) > roc_auc_score(y[own], linear) - 0.02
        assert log_loss(y[own], alone) < log_loss(y[own], linear) + 0.02


def test_on_the_heart_table_the_defaults_keep_up_with_logistic_regression(defaults, real_data):
    frame = pd.read_csv(real_data / "heart/heart_disease_uci.csv")
    run = defaults(
        fedsim.Table(frame, "num", [1, 2, 3, 4], client_column="dataset", confirm="chol"), alone=False
    )
    x = pd.get_dummies(frame.drop(columns=["id", "dataset", "num"]), dummy_na=True)
    x = np.hstack([x.fillna(x.mean()), x.isna()]).astype(float)
    y, linear = (frame["num"] > 0).to_numpy(), np.empty(len(x))
    for _, fold in run.table("assignments").groupby("fold"):
        test = (fold["split"] == "test").to_numpy()
        linear[test] = logistic(x, y, ~test, test)
    for model in ("MC", "MF"):
        assert roc_auc_score(y, risks_of(run, model)) > roc_auc_score(y, linear) - 0.01
        assert 0.85 < slope(y, risks_of(run, model)) < 1.15


@pytest.mark.parametrize(
    ("columns", "settings"),
    [
        (3, {}),
        (300, {}),
        (3, {"fast": False}),
        (3, {"privacy": fedsim.Privacy(epsilon=np.inf, trust="central")}),
    ],
    ids=["fused", "dense", "plain", "server step"],
)
def test_a_strong_penalty_leaves_the_base_rate_on_every_path(defaults, columns, settings):
    x, y, sites, test = drawn(lambda x: np.full(len(x), -2.5), 200, columns, (1.0,), test_rows=20)
    optimizer = fedsim.Optimizer(name="sgd", lr=0.3, momentum=0.8, weight_decay=1)
    settings = {
        **settings,
        "optimizer": optimizer,
        "rounds": 80,
        "central_epochs": 0,
        "model": "near_linear",
    }
    run = defaults(fedsim.Arrays(x, y, sites=sites, test=test), **settings)
    np.testing.assert_allclose(risks_of(run, "MF"), y[~test].mean(), atol=0.002)


@pytest.mark.parametrize(("rows", "columns", "classes"), [(12, 1, 2), (40, 400, 2), (90, 5, 20)])
def test_odd_tables_with_a_site_of_two_rows_are_accepted(defaults, rows, columns, classes):
    draws = np.random.default_rng(0)
    x = draws.normal(size=(rows, 1)) + 0.1 * draws.normal(size=(rows, columns))
    data = fedsim.Arrays(x, np.arange(rows) % classes, sites=np.arange(rows) < 2)
    run = defaults(data, alone=True, folds=2)
    assert set(run.table("client_scores")["model"]) == {"MC", "MF", "alone"}
    assert np.isfinite(run.table("client_scores")["loss"]).all()


def test_a_local_only_model_gets_the_penalty_of_its_own_rows_unless_one_is_given(defaults):
    x, y, sites, test = drawn(lambda x: x[:, 0], 500, 4, (0.9, 0.1), test_rows=50)
    data = fedsim.Arrays(x, y, sites=sites, test=test)
    auto = defaults(data, alone=True)

    def with_penalty(penalty):
        return defaults(data, alone=True, optimizer=fedsim.Optimizer(weight_decay=penalty))

    pooled = with_penalty(auto.summary["settings"]["optimizer"]["weight_decay"])
    own = with_penalty(float(f"{min(0.1, 5 / (sites[~test] == 1).sum()):.2g}"))
    small = sites[test] == 1
    assert np.array_equal(risks_of(pooled, "MF"), risks_of(auto, "MF"))
    assert np.array_equal(risks_of(own, "alone")[small], risks_of(auto, "alone")[small])
    assert not np.allclose(risks_of(pooled, "alone")[small], risks_of(auto, "alone")[small], atol=0.01)


def test_widths_or_an_mlps_start_weights_bring_the_mlp(study):
    narrow = study(model=fedsim.Plugin("auto", hidden=[8]))
    assert narrow.summary["settings"]["model"]["name"] == "mlp"
    assert narrow.model()[0].out_features == 8
    for name in ("mlp", "near_linear"):
        resumed = study(start=study(model=name).folder / "models/fold0-MF.safetensors")
        assert resumed.summary["settings"]["model"]["name"] == name


@pytest.mark.parametrize("privacy", [fedsim.Privacy(), fedsim.Privacy(epsilon=3)])
def test_start_weights_bring_their_runs_model_and_not_one_of_the_same_shapes(study, privacy):
    # These tensors have the names and shapes of near_linear's, whose activation is tanh.
    first = study(model=fedsim.Plugin("mlp", hidden=[32], dropout=0), rounds=1, privacy=privacy)
    second = study(start=first.folder / "models/fold0-MF.safetensors", privacy=privacy, rounds=1)
    assert second.summary["settings"]["model"] == first.summary["settings"]["model"]


@pytest.mark.parametrize("beside", [None, "[1, 2", '{"model": "os.system", "arguments": {}}'])
def test_weights_with_no_record_of_their_model_need_its_name(study, tmp_path, beside):
    weights = study(model="mlp", rounds=1).folder / "models/fold0-MF.safetensors"
    start = shutil.copy(weights, tmp_path / "mine.safetensors")
    if beside:
        (tmp_path / "mine.json").write_text(beside)
    with pytest.raises(fedsim.FedsimError, match=r"model=near_linear cannot start from .*Name the model"):
        study(start=start, output=tmp_path / "refused")
    assert not list(tmp_path.glob("refused/*/summary.json"))
    assert study(start=start, model="mlp", rounds=1).summary["settings"]["model"]["name"] == "mlp"


def test_a_start_that_does_not_fit_names_the_model_that_it_needs(study):
    first = study(model=fedsim.Plugin("mlp", hidden=[8, 4]), rounds=1)
    with pytest.raises(fedsim.FedsimError, match=r"trained with model=mlp model\.hidden=\[8,4\] "):
        study(start=first.folder / "models/fold0-MF.safetensors", model="logistic")


def test_a_validation_loss_that_keeps_rising_gets_a_warning_with_its_remedy(defaults):
    x, y, *_ = drawn(lambda x: x[:, 0], 1000, 20, test_rows=0)
    held_out = {"patience": 60, "folds": 1, "rounds": 40, "central_epochs": 40}
    wide = defaults(fedsim.Arrays(x, y), model=fedsim.Plugin("mlp", hidden=[128, 128]), **held_out)
    central, federated = (each for each in wide.summary["warnings"] if OVERFITS in each)
    assert "central model" in central and "central_epochs" in central and "weight_decay" in federated
    losses = wide.table("history").query("model == 'MC'")["validation_loss"]
    assert losses.iloc[-1] > 1.05 * losses.min()


def test_a_model_with_rows_enough_gets_no_such_warning(defaults):
    x, y, *_ = drawn(lambda x: x[:, 0], 4000, 5, test_rows=0)
    run = defaults(fedsim.Arrays(x, y), patience=1000, folds=1)
    assert run.table("history")["validation_loss"].notna().sum() == 40 + 80
    assert not any(OVERFITS in each for each in run.summary["warnings"])
