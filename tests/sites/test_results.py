"""What a study at sites finds, against the same rows pooled."""

import json
import os

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from lifelines.utils import concordance_index
from sklearn import metrics
from statsmodels.discrete.conditional_models import ConditionalLogit

import fedsim
from fedsim.analyses.scores.bootstrap import model_scores
from fedsim.errors import StoreError
from fedsim.report.runs.groups import group_runs
from fedsim.report.runs.scores import ScoredAtSites
from fedsim.stats.resampling import Predictions
from fedsim.store.records import read_weights
from fedsim.tasks.metrics import AUROC, BRIER, METRICS, R2, RMSE, SLOPE, VALUE_SLOPE
from fedsim.types import FEDERATED, LOCAL_ONLY

QUICK = ("folds=1", "explain=none", "alone=false")
POOLED = ("model=glm", "model.site_effect=none", "model.missing=complete")
LISTED = "+dataset.bounds={pain:[mild,severe,none at all]}"


def weights_of(run):
    return read_weights(run.folder / "models" / "fold0-MF.safetensors")


def assert_same_bits(ours, theirs):
    assert ours.keys() == theirs.keys()
    for name in ours:
        np.testing.assert_array_equal(ours[name], theirs[name])


@pytest.mark.parametrize(
    "words", ["model=mlp", "model=trees model.depth=2", "model=glm privacy.trust=secagg"]
)
def test_a_site_that_restarts_before_every_request_gives_the_same_bits(consortium, keys, hospitals, words):
    settings = (*keys("ill"), *QUICK, "rounds=2", *words.split())
    steady, forgetful = (
        consortium(hospitals((90, 80))).run(*settings, forgetful=each) for each in (False, True)
    )
    assert_same_bits(weights_of(steady), weights_of(forgetful))


@pytest.mark.parametrize(("target", "trust"), [("ill", "local"), ("stay", "secagg")])
def test_the_glm_equals_statsmodels_on_the_pooled_rows(consortium, keys, hospitals, target, trust):
    frames = {name: frame.drop(columns="pressure") for name, frame in hospitals().items()}
    run = consortium(frames).run(
        *keys(target), *QUICK, "model=glm", "model.site_effect=none", f"privacy.trust={trust}"
    )
    table, pooled = run.table("coefficients").set_index("term"), pd.concat(frames.values())
    reference = pooled["pain"].mode()[0]
    formula = f"{target} ~ age + smoker + C(pain, Treatment('{reference}'))"
    fit = (smf.logit if target == "ill" else smf.ols)(formula, pooled.reset_index()).fit(disp=0)
    names = fit.params.index.str.replace(r"C\(pain.*T\.(.*)\]", r"pain=\1", regex=True)
    names = names.str.replace("[T.yes]", "").str.lower()
    assert set(table.index) == set(names) and set(table["model"]) == {"MF"}
    np.testing.assert_allclose(table.loc[names, "estimate"], fit.params, rtol=1e-6)
    np.testing.assert_allclose(table.loc[names, "standard_error"], fit.bse, rtol=1e-6)


def test_many_small_sites_give_the_conditional_fit(consortium, keys, hospitals):
    rows = pd.concat(hospitals().values(), ignore_index=True)[:88].drop(columns=["pressure", "pain"])
    frames = {f"site{number}": rows[number::4] for number in range(4)}
    run = consortium(frames).run(*keys("ill"), "folds=0", "model.formula=age", "privacy.trust=secagg")
    expected = ConditionalLogit(rows["ill"], rows[["age"]], groups=rows.index % 4).fit(method="newton")
    line = run.table("coefficients").set_index("term").loc["age"]
    np.testing.assert_allclose([line.estimate, line.standard_error], [*expected.params, *expected.bse], 1e-4)


def test_the_heart_hospitals_as_four_files_give_the_pooled_fit(consortium, real_data, study):
    path = real_data / "heart" / "heart_disease_uci.csv"
    frames = dict(list(pd.read_csv(path, dtype=str, keep_default_na=False).groupby("dataset")))
    keys = ("dataset.target=num", "dataset.positive=[1,2,3,4]", "dataset.missing={chol:[0],trestbps:[0]}")
    ours = consortium(frames).run(*keys, "model=glm", "model.missing=indicator", *QUICK)
    table = fedsim.Table(
        path, "num", [1, 2, 3, 4], client_column="dataset", missing={"chol": 0, "trestbps": 0}
    )
    pooled = study(dataset=table, model=fedsim.Plugin("glm", missing="indicator"), rounds=20, alone=False)
    pooled = pooled.table("coefficients")
    columns = ["term", "estimate", "standard_error", "reference"]
    pd.testing.assert_frame_equal(ours.table("coefficients")[columns], pooled[columns], rtol=1e-6)


@pytest.fixture(scope="module")
def large(consortium, keys, hospitals):
    sites = consortium(hospitals((1500, 1000, 700)))
    return sites, sites.run(*keys("ill"), *POOLED, "folds=1", report=True)


def test_scores_equal_scikit_learns_at_each_site_and_overall(large):
    sites, run = large

    def scores(rows):
        risks = run.predict(rows, 0)[:, 1]
        return {
            "accuracy": metrics.accuracy_score(rows.ill, risks > 0.5),
            "f1_macro": metrics.f1_score(rows.ill, risks > 0.5, average="macro"),
            "loss": metrics.log_loss(rows.ill, risks),
            "brier": metrics.brier_score_loss(rows.ill, risks),
            "mean_predicted": risks.mean(),
            "auroc": metrics.roc_auc_score(rows.ill, risks),
        }

    own = run.table("client_scores").query("model == 'MF'").set_index("client")
    for client, rows in enumerate(sites.tested().values()):
        assert own.loc[client, list(scores(rows))].to_dict() == pytest.approx(scores(rows), abs=1e-6)
    pooled = scores(pd.concat(sites.tested().values()))
    assert run.scores.auroc.item() == pytest.approx(pooled.pop("auroc"), abs=2e-3)
    assert run.scores.loc[0, list(pooled)].to_dict() == pytest.approx(pooled, abs=1e-6)


def test_the_overall_auroc_holds_where_all_risks_lie_in_a_few_bins(consortium, keys, hospitals):
    sites = consortium(hospitals((900, 700)))
    run = sites.run(*keys("ill"), *QUICK, *POOLED, "model.l2=20000")
    rows = pd.concat(sites.tested().values())
    assert run.table("risk_bins").low.nunique() <= 2
    assert run.scores.auroc.item() == pytest.approx(
        metrics.roc_auc_score(rows.ill, run.predict(rows, 0)[:, 1]), abs=0.03
    )


def assert_like(ours, theirs):
    assert ours.mean == pytest.approx(theirs.mean, abs=(theirs.high - theirs.low) / 20)
    assert ours.high - ours.low == pytest.approx(theirs.high - theirs.low, rel=0.2)


def test_intervals_are_as_wide_as_those_from_the_rows(large):
    sites, run = large
    scored = ScoredAtSites(group_runs([run])[0])

    def from_rows(rows, name="MF", source=run):
        logs = np.log(source.predict(rows, 0, name))
        return model_scores(
            {(0, 0): Predictions.of(np.arange(len(rows)), rows.ill.to_numpy(), logs)}, METRICS.values()
        )

    pooled = from_rows(pd.concat(sites.tested().values()))
    for metric in (AUROC, BRIER, SLOPE):
        assert_like(scored.estimate(metric), pooled[metric].estimate())
    [copy] = (sites.folders["north"].path / "models").iterdir()
    rows = sites.tested()["north"]
    federated, alone = from_rows(rows), from_rows(rows, "alone0", fedsim.load(copy))
    for metric in (AUROC, BRIER):
        assert_like(scored.sites[0].scores[FEDERATED][metric].estimate(), federated[metric].estimate())
        assert_like(scored.sites[0].scores[LOCAL_ONLY][metric].estimate(), alone[metric].estimate())
        at_site = scored.sites[0].scores
        gain = at_site[FEDERATED][metric] - at_site[LOCAL_ONLY][metric]
        assert_like(gain.estimate(), (federated[metric] - alone[metric]).estimate())


def test_importance_equals_the_linear_models_closed_form(large):
    sites, run = large
    about = json.loads((run.folder / "models" / "fold0-MF.json").read_text())["encoder"]["parts"][0]
    slope, tested = weights_of(run)["0.weight"][0, 0] / about["scale"], sites.tested()
    centre = pd.concat(tested.values()).age.mean()
    found = run.table("site_importance").query("model == 'MF' and feature == 'age'")["mean"]
    np.testing.assert_allclose(
        found, [abs(slope * (rows.age - centre)).mean() for rows in tested.values()], rtol=6e-3
    )


def test_the_report_answers_from_aggregates(large, tmp_path):
    _, run = large
    found = {
        (each["question"], each["subject"]): each["verdict"]
        for each in json.loads((run.folder / "findings.json").read_text())
    }
    assert found.pop(("useful", None)) == "yes" and found.pop(("calibration", None)) != "off"
    assert {subject for _, subject in found} == {"north", "south", "west", "(all)"}
    assert "worse" not in found.values()
    page = (run.folder / "report.html").read_text()
    for words in ("What left each site", "What only a simulation", "odds ratio", "most important columns"):
        assert words in page
    assert not list(run.folder.rglob("*.parquet"))
    assert fedsim.write_report([run], tmp_path).read_text() == page


def test_a_site_with_few_rows_is_shown_to_gain(consortium, hospitals):
    frames, draws = hospitals((3000, 100)), np.random.default_rng(1)
    for name, frame in frames.items():
        x = pd.DataFrame(draws.normal(size=(len(frame), 80)).round(2)).add_prefix("x")
        frames[name] = x.assign(ill=(x.sum(axis=1) + draws.logistic(size=len(x)) > 0) * 1)
    run = consortium(frames).run("dataset.target=ill", "model=glm", "explain=none", report=True)
    found = {
        each["subject"]: each["verdict"] for each in json.loads((run.folder / "findings.json").read_text())
    }
    assert (found["north"], found["south"]) == ("same", "better")


def test_each_site_has_the_final_model_and_the_hub_none_of_theirs(large, tmp_path):
    sites, run = large
    for name, folder in sites.folders.items():
        [copy] = map(fedsim.load, (folder.path / "models").iterdir())
        np.testing.assert_array_equal(copy.predict(sites.file(name)), run.predict(sites.frames[name]))
    assert (
        sorted(each.stem for each in (run.folder / "models").iterdir())
        == ["fold0-MF"] * 2 + ["foldall-MF"] * 2
    )
    with pytest.raises(StoreError, match="a site's copy"):
        fedsim.write_report([copy], tmp_path)


def test_a_numbers_overall_scores_are_those_of_the_pooled_rows(consortium, keys, hospitals):
    sites = consortium(hospitals((900, 700, 600)))
    run = sites.run(*keys("stay"), *POOLED, "folds=1", report=True)
    rows = pd.concat(sites.tested().values())
    predictions = Predictions(np.arange(len(rows)), rows.stay.to_numpy(), predicted := run.predict(rows, 0))
    expected = [
        each(rows.stay, predicted)
        for each in (metrics.root_mean_squared_error, metrics.mean_absolute_error, metrics.r2_score)
    ]
    np.testing.assert_allclose(run.scores.loc[0, ["rmse", "mae", "r2"]].astype(float), expected, rtol=1e-6)
    scored, pooled = (
        ScoredAtSites(group_runs([run])[0]),
        model_scores({(0, 0): predictions}, METRICS.values()),
    )
    for metric in (RMSE, R2, VALUE_SLOPE):
        assert_like(scored.estimate(metric), pooled[metric].estimate())


def test_survival_is_scored_within_each_site(consortium, keys):
    sites = consortium()
    run = sites.run(*keys("months"), "folds=1", "rounds=10", report=True)
    tested = list(sites.tested().values())
    own = [concordance_index(rows.months, -run.predict(rows, 0), rows.died) for rows in tested]
    np.testing.assert_allclose(run.table("client_scores").query("model == 'MF'").c_index, own, atol=1e-6)
    assert run.scores.c_index.item() == pytest.approx(
        np.average(own, weights=[rows.died.sum() for rows in tested])
    )


@pytest.mark.parametrize(
    ("target", "words"),
    [
        ("ill", "model=glm dataset.confirm=[pressure]"),
        ("grade", "model=trees privacy.trust=secagg"),
        ("stay", "privacy=laplace"),
        ("months", "model=mlp privacy.clip=adaptive privacy.trust=secagg"),
    ],
)
def test_private_studies_of_every_task_learn_and_spend_what_they_state(
    consortium, keys, hospitals, seeded_noise, target, words
):
    sites = consortium(hospitals((1500, 1200)))
    draw = sites.draw_report
    sites.draw_report = lambda module, folder: f"{os.sep}north{os.sep}" in folder and draw(module, folder)
    run = sites.run(
        *keys(target),
        LISTED,
        "privacy.epsilon=8",
        "rounds=10",
        "explain.rows=30",
        *words.split(),
        report=True,
    )
    [findings] = sites.folders["north"].path.glob("models/*/findings.json")
    assert json.loads(findings.read_text())[0]["verdict"] == "yes"
    assert 7.5 < run.privacy["epsilon_spent"] <= 8 and run.summary["settings"]["folds"] == 1
    for name, entry in zip(sites.folders, run.privacy["ledger"], strict=True):
        assert sites.spent(name) == pytest.approx(entry["epsilon"])
    assert "seed" not in " ".join(run.privacy["not_covered"])
    if "glm" in words:
        terms = run.table("coefficients").set_index("term").estimate
        assert terms["age"] > 0 and terms["pain=severe"] > 0.3
