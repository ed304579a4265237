"""Held-out sites and subgroups at real sites, against the same rows pooled."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import fedsim
from fedsim.report.findings.breakdown import RATIO, breakdowns
from fedsim.report.runs.scores import scoreboard
from fedsim.store.records import from_bytes

QUICK = ("model=glm", "explain=none")
SUBGROUPS = ("dataset.subgroups=[Smoker,pain,age]", "+dataset.bounds={age:[20,100]}")


def by(run):
    [scored] = scoreboard([run]).values()
    return {breakdown.by: breakdown for breakdown in breakdowns(scored)}


def test_each_site_is_scored_by_the_model_of_the_others_as_in_a_simulation(
    consortium, keys, hospitals, study
):
    frames = {name: frame.drop(columns="pressure") for name, frame in hospitals().items()}
    sites = consortium(frames)
    run = sites.run(*keys("ill"), "model=glm", "split=site", "explain.rows=30", report=True)
    pooled = pd.concat(frame.assign(site=name) for name, frame in frames.items())
    table = fedsim.Table(pooled, "ill", client_column="site", drop=["grade", "stay", "months", "died"])
    simulated = study(dataset=table, model="glm", split="site", folds="auto", rounds="auto")
    ours, theirs = (each.table("client_scores").sort_values("client") for each in (run, simulated))
    np.testing.assert_allclose(ours[["auroc", "brier"]], theirs[["auroc", "brier"]], atol=1e-5)
    for label, spread in by(simulated)["site"].pooled.items():
        assert by(run)["site"].pooled[label].mean.mean == pytest.approx(spread.mean.mean, rel=0.02)
    assert "sites that took no part" in (run.folder / "findings.txt").read_text("utf-8")
    assert run.table("site_importance").client.nunique() == 3


@pytest.mark.parametrize(("words", "folds"), [("folds=3 privacy.trust=secagg", 3), ("model=mlp", 1)])
def test_under_an_epsilon_a_held_out_site_sends_only_its_noised_scores(
    consortium, keys, hospitals, seeded_noise, words, folds
):
    sites = consortium(hospitals((500, 400, 400)))
    private = ("split=site", "privacy.epsilon=3", "rounds=4", "dataset.confirm=[pressure]")
    run = sites.run(*keys("ill"), *QUICK, *private, *words.split())
    scored = run.table("private_scores").query("metric == 'auroc'").dropna().set_index("client")
    assert len(scored) == folds
    for site, rows in enumerate(sites.frames.values()):
        for fold in range(folds):
            asked = [from_bytes(request) for to, request, _ in sites.heard if to == site]
            steps = {request.step for request in asked if request.fold == fold}
            if "site scores" in steps:
                assert steps <= {"join", "prepare", "model", "predictions", "site scores", "scores"}
                truth = roc_auc_score(rows.ill, run.predict(rows, fold)[:, 1])
                assert scored.estimate[site] == pytest.approx(truth, abs=0.07)
                assert scored.records[site] == len(rows)


def test_a_frozen_equation_is_scored_within_epsilon_on_all_rows(
    consortium, hospitals, seeded_noise, tmp_path
):
    paper = {"formula": "age", "link": "logit", "coefficients": {"intercept": -6, "age": 0.08}}
    (tmp_path / "paper.json").write_text(json.dumps(paper))
    sites = consortium(hospitals((900, 700, 600)))
    run = sites.run(
        "dataset.target=ill", f"start={tmp_path / 'paper.json'}", "rounds=0", "privacy.epsilon=3", report=True
    )
    rows, private = pd.concat(sites.frames.values()), run.table("private_scores").query("metric == 'auroc'")
    assert private.records.tolist() == [2200, 900, 700, 600] and 2.99 < run.privacy["epsilon_spent"] <= 3
    assert private.low.iloc[0] < roc_auc_score(rows.ill, rows.age) < private.high.iloc[0]
    ratio = rows.ill.mean() / np.mean(1 / (1 + np.exp(6 - 0.08 * rows.age)))
    assert by(run)["site"].pooled[RATIO].mean.mean == pytest.approx(ratio, rel=0.1)
    assert "too low" in (run.folder / "findings.txt").read_text("utf-8")


def test_subgroups_have_the_pooled_rows_scores_and_a_small_one_hides_behind_another(
    consortium, keys, hospitals
):
    frames = hospitals((1500, 1000))
    frames["south"].loc[8:10, "pain"] = None
    sites = consortium(frames)
    run = sites.run(*keys("ill"), *QUICK, *SUBGROUPS, "folds=1", "alone=false", report=True)
    rows = pd.concat(sites.tested().values())
    stored = run.table("subgroup_scores").set_index(["column", "value"])
    for key, own in {("smoker", "yes"): "smoker == 'yes'", ("smoker", "no"): "smoker == 'no'"}.items():
        part = rows.query(own)
        assert stored.rows[key] == len(part)
        assert stored.auroc[key] == pytest.approx(
            roc_auc_score(part.ill, run.predict(part, 0)[:, 1]), abs=0.01
        )
    assert {"40 to under 60", "60 to under 80"} <= set(stored.loc["age"].index)
    assert 0 < sites.tested()["south"].pain.isna().sum() < 3
    sent = run.table("site_subgroup_scores").query("column == 'pain'").groupby("client").subgroup.nunique()
    assert sent.tolist() == [3, 2]
    assert "By “smoker”" in (run.folder / "findings.txt").read_text("utf-8")


def test_under_an_epsilon_a_fault_in_one_subgroup_is_found(consortium, keys, hospitals, seeded_noise):
    frames, draws = hospitals((4000, 3000)), np.random.default_rng(0)
    for frame in frames.values():
        frame["ill"] = frame.ill.mask(frame.smoker == "yes", draws.integers(0, 2, len(frame)))
    words = ("dataset.subgroups=[smoker]", "privacy.epsilon=3", "privacy.trust=secagg", "alone=false")
    run = consortium(frames).run(
        *keys("ill"), *QUICK, *words, "rounds=8", "dataset.confirm=[pressure]", report=True
    )
    sentence = by(run)["smoker"].sentence
    assert "(yes) to" in sentence and "They differ" in sentence
    assert json.loads((run.folder / "findings.json").read_text())[0]["verdict"] == "yes"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("dataset.subgroups=[age]", "Give dataset.bounds for it"),
        ("dataset.subgroups=[grade]", "none of the study's features"),
        ("split=site folds=4", "at most folds=3"),
        ("split=site privacy.trust=secagg", "could not hide them"),
        ("split=time", "only simulations have it"),
    ],
)
def test_what_sites_cannot_divide_so_is_refused(consortium, keys, words, message):
    with pytest.raises(fedsim.FedsimError, match=message):
        consortium().approved(*keys("ill"), *QUICK, *words.split())
