"""The federated GLM against statsmodels, scikit-learn and shap on the pooled rows."""

import numpy as np
import pandas as pd
import pytest
import shap
import statsmodels.api as sm
import torch
from flwr.server.strategy import FedAvg, FedAvgM, FedMedian
from scipy import sparse
from scipy.special import expit, softmax
from sklearn.linear_model import LogisticRegression

import fedsim
from fedsim import Explain, Optimizer, Plugin, Privacy, Table
from fedsim.models.glm import sums
from fedsim.models.glm.newton import NewtonStep
from fedsim.settings.plugins import BUILT_IN
from fedsim.study.run import prepare
from fedsim.tasks.classification import Classification
from fedsim.types import Rows

ML = Plugin("glm", l2=0, site_effect="none")
N = 600


def patients():
    draws = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "age": draws.normal(60, 12, N),
            "platelets": draws.normal(250_000, 50_000, N),
            "smoker": draws.integers(0, 2, N),
            "ward": draws.choice(["Acute", "ICU", "Surgical"], N, p=(0.3, 0.5, 0.2)),
            "site": np.repeat(["north", "south", "west"], N // 3),
            "patient": np.arange(N) // 4,
        }
    )
    score = (frame.age - 60) / 15 + 0.7 * frame.smoker - 0.6 * (frame.ward == "Acute")
    score += draws.normal(0, 0.7, N // 4)[frame.patient]
    frame["died"] = (draws.random(N) < expit(score - 1)).astype(int)
    frame["grade"] = np.array(["a", "b", "c"])[
        (score + draws.logistic(size=N)).clip(-1, 1).round().astype(int) + 1
    ]
    frame["stay"] = 8 + 2 * score + draws.normal(0, 3, N)
    frame["days"] = np.ceil(draws.exponential(100 * np.exp(-score / 2)))
    frame["event"] = (draws.random(N) < 0.7).astype(int)
    return frame


FRAME = patients()
FEATURES = ["age", "platelets", "smoker", "ward"]


def table(target="died", frame=FRAME, more=(), **keys):
    named = [keys[key] for key in ("client_column", "group_column", "event") if key in keys]
    return Table(frame[[*FEATURES, *more, target, *named]], target=target, **keys)


def design(frame=FRAME):
    wards = {f"ward={name}": frame.ward == name for name in ("Acute", "Surgical")}
    return frame[FEATURES[:3]].assign(**wards, intercept=1).astype(float)


def lines(run, model="MF", client=None):
    found = run.table("coefficients").query("model == @model")
    return (found if client is None else found[found.client == client]).set_index("term")


def assert_equal_fits(found, expected):
    assert set(found.index) == set(expected.params.index)
    found = found.loc[expected.params.index]
    np.testing.assert_allclose(found.estimate, expected.params, rtol=1e-7)
    np.testing.assert_allclose(found.standard_error, expected.bse, rtol=1e-7)


def logit(y=FRAME.died, x=None, **options):
    return sm.Logit(y, design() if x is None else x).fit(disp=0, tol=1e-12, **options)


@pytest.fixture
def glm(study):
    return lambda dataset, **more: study(
        **{"model": ML, "rounds": "auto", "alone": False, **more}, dataset=dataset
    )


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    experiment = fedsim.Experiment(
        dataset=table(client_column="site"),
        model=Plugin("glm", site_effect="none"),
        folds=1,
        explain=Explain(floors=False),
        output=tmp_path_factory.mktemp("glm"),
    )
    return fedsim.run(experiment)


@pytest.mark.parametrize("partition", sorted(BUILT_IN["partition"]))
def test_estimates_and_errors_equal_statsmodels_under_every_partitioner(glm, partition):
    found, expected = lines(glm(table(client_column="site"), partition=partition)), logit()
    assert_equal_fits(found, expected)
    np.testing.assert_allclose(
        found.loc[expected.params.index, ["low", "high"]], expected.conf_int(), rtol=1e-6
    )
    assert found.reference["ward=Acute"] == "ICU"


def test_the_central_fit_and_each_sites_own_equal_statsmodels(whole):
    assert_equal_fits(lines(whole, "MC"), logit())
    for client, name in enumerate(whole.summary["client_names"]):
        own = FRAME[FRAME.site == name]
        assert_equal_fits(lines(whole, "alone", client), logit(own.died, design(own)))


def test_a_folds_model_is_scikit_learns_ridge_and_its_shap_values_are_exact(whole):
    split = whole.table("assignments").set_index("row_id").split.to_numpy()
    numbers = FRAME[FEATURES[:3]]
    scaled = (numbers - numbers[split == "train"].mean()) / numbers[split == "train"].std(ddof=0)
    inputs = scaled.join(pd.get_dummies(FRAME.ward)).assign(site=0).to_numpy(float)
    x = inputs[:, [0, 1, 2, 3, 5]]  # Without the reference.
    expected = LogisticRegression(C=1, tol=1e-12, solver="newton-cholesky")
    expected.fit(x[split == "train"], FRAME.died[split == "train"])
    for name in ("MC", "MF"):
        np.testing.assert_allclose(whole.predict(FRAME, 0, name), expected.predict_proba(x), atol=1e-6)
    logits = whole.model()(torch.tensor(inputs, dtype=torch.float32)).detach()[:, 0]
    np.testing.assert_allclose(logits, expected.decision_function(x), atol=1e-5)
    test = x[split == "test"]
    values = shap.LinearExplainer(expected, shap.maskers.Independent(test, len(test))).shap_values(test)
    found = np.stack(whole.table("shap").query("scenario == 'MF_DT'")["values"])
    np.testing.assert_allclose(found, np.add.reduceat(values, range(4), axis=1), atol=1e-5)
    assert whole.history.query("model == 'MF'")["round"].max() < 8


def test_the_report_gives_odds_ratios_and_a_forest_plot(whole):
    shown = pd.read_csv(whole.folder / "tables" / "coefficients.csv").set_index("term")
    per_unit = {
        "age, per 10": ("age", 10),
        "platelets, per 100,000": ("platelets", 100_000),
        "smoker: yes": ("smoker", 1),
        "ward: Acute": ("ward=Acute", 1),
        "ward: Surgical": ("ward=Surgical", 1),
    }
    intervals = logit().conf_int()
    expected = np.exp([unit * intervals.loc[term] for term, unit in per_unit.values()])
    np.testing.assert_allclose(shown.loc[[*per_unit], ["odds ratio low", "odds ratio high"]], expected, 1e-6)
    assert (whole.folder / "figures" / "forest.png").is_file()


def test_multinomial_errors_are_cluster_robust_where_rows_are_grouped(glm):
    found = lines(glm(table("grade", group_column="patient")))
    model = sm.MNLogit(FRAME.grade, design())
    expected = model.fit(disp=0, tol=1e-12, cov_type="cluster", cov_kwds={"groups": FRAME.patient})
    for place, name in enumerate("bc"):
        own = found[found["class"] == name].loc[expected.params.index]
        np.testing.assert_allclose(own.estimate, expected.params[place], rtol=1e-7)
        np.testing.assert_allclose(own.standard_error, expected.bse[place], rtol=1e-7)


@pytest.mark.parametrize("grouped", [False, True])
def test_a_linear_model_equals_least_squares(glm, grouped):
    found = lines(glm(table("stay", **{"group_column": "patient"} if grouped else {})))
    robust = {"cov_type": "cluster", "cov_kwds": {"groups": FRAME.patient}} if grouped else {}
    expected = sm.OLS(FRAME.stay, design()).fit(use_t=True, **robust)
    assert_equal_fits(found, expected)
    np.testing.assert_allclose(found.p_value[expected.params.index], expected.pvalues, rtol=1e-5)


def test_a_hazard_model_equals_poisson_regression_on_person_periods(glm):
    found = lines(glm(table("days", event="event"), partition="shards"))
    parts, x = [], design().drop(columns="intercept")
    for name in found.index[found.index.str.startswith("intercept")]:
        start, end = map(float, name.removeprefix("intercept (").removesuffix(")").split(" to "))
        failed = (FRAME.days <= end) & (FRAME.event == 1)
        seen = ((FRAME.days - start) / (end - start)).clip(0, 1)
        parts.append(x.assign(**{name: 1}, failed=failed * 1, seen=seen)[FRAME.days > start])
    periods = pd.concat(parts, ignore_index=True).fillna(0)
    model = sm.GLM(
        periods.pop("failed"), periods.drop(columns="seen"), sm.families.Poisson(), exposure=periods.seen
    )
    assert_equal_fits(found, model.fit(tol=1e-13))


def test_secure_aggregation_changes_no_estimate(glm, monkeypatch):
    from fedsim.federation.flower.server import Server

    send, kinds = Server._send, []
    monkeypatch.setattr(Server, "_send", lambda self, *more: kinds.append(more[2]) or send(self, *more))
    run = glm(table(group_column="patient"), privacy=Privacy(trust="secagg"), clients=3)
    assert_equal_fits(lines(run), logit(cov_type="cluster", cov_kwds={"groups": FRAME.patient}))
    assert not kinds, "no sum may travel unmasked"
    assert "secure aggregation" in run.privacy["statement"][1] and not run.summary["notices"]


def test_with_indicators_missing_values_have_a_term(glm):
    frame = FRAME.assign(age=FRAME.age.mask(FRAME.index % 7 == 0), ward=FRAME.ward.mask(FRAME.index % 9 == 0))
    gaps = {"age=(missing)": frame.age.isna(), "ward=(missing)": frame.ward.isna()}
    x = design(frame).fillna(frame.age.mean()).assign(**gaps).astype(float)
    run = glm(table(frame=frame), model=Plugin("glm", missing="indicator"))
    assert_equal_fits(lines(run), logit(x=x))


def test_a_collinear_column_is_named_and_left_out(glm):
    run = glm(table(frame=FRAME.assign(score=2 * FRAME.age + FRAME.smoker), more=["score"]))
    assert_equal_fits(lines(run), logit())
    assert any(
        "collinear: 'score' follows from 'age' and 'smoker'." in each for each in run.summary["warnings"]
    )


def test_a_separated_category_is_named_and_the_other_estimates_hold(glm):
    rare = (FRAME.died == 0) & (FRAME.index % 40 == 0)
    run = glm(table(frame=FRAME.assign(ward=FRAME.ward.mask(rare, "Day care"))))
    assert_equal_fits(lines(run), logit(FRAME.died[~rare], design()[~rare]))
    assert any("Separation: the estimates of 'ward=Day care' are" in each for each in run.summary["warnings"])


@pytest.mark.parametrize("l2", [0, None])
def test_complete_separation_gets_a_message_and_finite_scores(glm, l2):
    run = glm(
        table(frame=FRAME.assign(died=(FRAME.age + 9 * FRAME.smoker > 66) * 1)), model=Plugin("glm", l2=l2)
    )
    assert any("Complete separation" in each for each in run.summary["warnings"])
    assert np.isfinite(run.scores.loss).all() and run.scores.auroc.min() > 0.99
    found = lines(run)
    assert len(found) == (0 if l2 == 0 else 6)
    assert np.isfinite(found.estimate.astype(float)).all() and found.standard_error.isna().all()


def test_a_site_has_no_line_for_what_its_rows_cannot_tell(glm):
    frame = FRAME.assign(
        died=FRAME.died.mask(FRAME.site == "north", 0),
        smoker=FRAME.smoker.mask(FRAME.site == "south", 1),
        ward=FRAME.ward.mask((FRAME.site == "west") & (FRAME.ward == "ICU"), "Acute"),
    )
    frame.loc[frame.site != "west", "ward"] = frame.ward.mask(frame.index % 2 == 0, "ICU")
    run = glm(table(frame=frame, client_column="site"), alone=True)
    assert_equal_fits(lines(run), logit(frame.died, design(frame)))
    north, south, west = (set(lines(run, "alone", client).index) for client in range(3))
    assert north == set() and west == {"age", "platelets", "smoker"}
    assert south == {"age", "platelets", "ward=Acute", "ward=Surgical"}


def test_a_penalty_gives_no_errors_and_too_few_rounds_get_a_warning(glm):
    run = glm(table(), model=Plugin("glm", l2=50), rounds=2)
    found = lines(run)
    assert found.standard_error.isna().all() and 0.5 < found.estimate["age"] / logit().params["age"] < 0.8
    assert any("not converged" in each for each in run.summary["warnings"])


def test_class_weights_do_not_depend_on_the_partition(glm):
    run = glm(table(), partition="shards", balance_classes=True, central_epochs="auto")
    np.testing.assert_allclose(run.predict(FRAME, 0), run.predict(FRAME, name="MC"), atol=1e-6)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"optimizer": Optimizer(lr=0.1)}, "optimizer.lr=0.1 cannot apply"),
        ({"local_epochs": 2}, "local_epochs=2 cannot apply"),
        ({"participation": 0.5}, "sums of all clients"),
        ({"dropout": 0.1}, "sums of all clients"),
        ({"strategy": FedMedian}, "trains on sums"),
        ({"strategy": Plugin(FedAvgM, server_momentum=0.9)}, "trains on sums"),
        ({"strategy": Plugin(FedAvg, fraction_fit=0.5)}, "trains on sums"),
        ({"model": Plugin("glm", l2=-1)}, "model.l2"),
    ],
)
def test_what_cannot_apply_is_refused(quick, settings, message):
    with pytest.raises(fedsim.FedsimError, match=message):
        prepare(quick(**{"model": "glm", "dataset": table(), **settings}))


@pytest.mark.parametrize("classes", [2, 3])
def test_sparse_rows_give_the_same_sums(classes):
    draws, task = np.random.default_rng(1), Classification(tuple("abc"[:classes]))
    x = draws.normal(size=(40, 5)) * (draws.random((40, 5)) < 0.4)
    y, ids, outputs = draws.integers(0, classes, 40), np.arange(40) // 3, task.outputs[0]
    weights = {sums.SLOPES: draws.normal(size=(outputs, 5)), sums.INTERCEPTS: draws.normal(size=outputs)}
    for kind in (sums.derivatives, sums.moments, sums.cluster_scores):
        dense, thin = (kind(task, weights, Rows(each, y, ids)) for each in (x, sparse.csr_array(x)))
        for name, like in sums.sums_like(kind, weights).items():
            assert thin[name].shape == like.shape
            np.testing.assert_allclose(thin[name], dense[name], atol=1e-12)


def test_a_step_that_overshoots_is_halved():
    x, task = np.linspace(-2, 2, 60)[:, None], Classification(("a", "b", "c"))
    y = np.random.default_rng(2).multinomial(1, softmax(x * (-1, 0, 1), axis=1)).argmax(axis=1)
    weights, state = {sums.SLOPES: np.array([[9.0], [0], [-9]]), sums.INTERCEPTS: np.zeros(3)}, {}
    for _ in range(40):
        weights, state = NewtonStep(0)(weights, sums.derivatives(task, weights, Rows(x, y, y)), state)
    expected = sm.MNLogit(y, sm.add_constant(x)).fit(disp=0).predict()
    np.testing.assert_allclose(softmax(sums.linear(weights, x), axis=1), expected, atol=1e-8)
