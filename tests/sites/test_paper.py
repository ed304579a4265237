"""A statistician's GLM at real sites: the same as on the pooled table, and under ε with intervals."""

import json

import numpy as np
import pandas as pd
import pytest

import fedsim
from fedsim.sites.hub.study import checked_study
from fedsim.sites.hub.widths import planned_widths
from fedsim.sites.messages import FlowerMessage, SiteRequest
from fedsim.sites.site.answers import open_site
from fedsim.store.records import from_bytes, to_bytes

FORMULA = "model.formula=cr(age, df=3) + C(pain, Treatment('mild')) * smoker + pressure"
QUICK = ("model=glm", "explain=none", "alone=false")


@pytest.fixture
def sites(consortium):
    return consortium()


def federated(run):
    return run.table("coefficients").query("model == 'MF'").set_index("term")


@pytest.mark.parametrize(
    "keys", [("dataset.target=ill", "folds=0"), ("dataset.target=months", "dataset.event=died", "folds=1")]
)
def test_a_formula_with_imputation_gives_what_the_pooled_table_does(sites, keys, tmp_path):
    pooled = pd.concat([frame.assign(site=name) for name, frame in sites.frames.items()], ignore_index=True)
    pooled.to_csv(tmp_path / "pooled.csv", index=False)
    words = [
        "dataset=table",
        f"dataset.path={tmp_path / 'pooled.csv'}",
        "dataset.client_column=site",
        "report=false",
    ]
    words += ["dataset.horizon=40"] * (len(keys) > 2)
    simulated = fedsim.run(fedsim.compose([*words, *keys, *QUICK, FORMULA, f"output={tmp_path}"]))
    others = "dataset.drop=[grade,stay,ill]" if len(keys) > 2 else "dataset.drop=[grade,stay,months,died]"
    run = sites.run(*keys, *QUICK, FORMULA, others, *words[4:])
    columns = ["estimate", "standard_error", "low", "rows", "events"]
    pd.testing.assert_frame_equal(federated(run)[columns], federated(simulated)[columns], rtol=1e-6)
    assert run.summary["coefficients"]["imputations"] == 2 and "(site)=west" in federated(run).index
    copy = fedsim.load(fedsim.share(run, tmp_path / "copy"))
    assert federated(copy).estimate["pressure"] == pytest.approx(federated(run).estimate["pressure"])
    own, west = fedsim.load(sites.folders["west"].results(run.summary["study"])), sites.frames["west"]
    np.testing.assert_allclose(own.predict(west), simulated.predict(west, site="west"), rtol=1e-6)


def test_under_epsilon_the_hub_gets_intervals_and_no_round_of_training(sites):
    words = (
        "dataset.target=ill",
        "dataset.drop=[grade,stay,months,died]",
        "model.formula=age + pain",
        "folds=0",
    )
    study_file = sites.approved(*words, *QUICK, "privacy.epsilon=8", "dataset.bounds={age:[20,100]}")
    assert sorted(study_file.table["bounds"]["pain"]) == ["mild", "none at all", "severe"]
    plan = "\n".join(planned_widths(checked_study(study_file).design, [240, 160, 120], 0.4))
    assert "for 3 terms" in plan and "times as wide" in plan and "gradient 59%" in plan
    run = sites.carry_out(study_file, report=True)
    assert "none was tested" in (run.folder / "findings.txt").read_text("utf-8")
    age = federated(run).loc["age"]
    assert 0 < age.low < 0.08 + 3 * age.standard_error and 7.9 < run.privacy["epsilon_spent"] <= 8
    with open_site(sites.folders["north"]) as north:
        request = SiteRequest(study_file.digest, 0, [1, 1], message=FlowerMessage("train", b""))
        assert from_bytes(north.answer(to_bytes(request))).code == "out_of_plan"


def test_sites_score_a_published_equation(sites, tmp_path):
    paper = {"formula": "age", "link": "logit", "coefficients": {"intercept": -5, "age": 0.08}}
    (tmp_path / "paper.json").write_text(json.dumps(paper))
    words = ["dataset.target=ill", f"start={tmp_path / 'paper.json'}", "rounds=0", "explain=none"]
    run = sites.run(*words, report=True)
    assert "The equation beats guessing" in (run.folder / "findings.txt").read_text("utf-8")
    assert "Validation of a frozen equation" in (run.folder / "report.html").read_text("utf-8")
    assert len(fedsim.load(fedsim.share(run, tmp_path / "copy")).scores)
    pooled = pd.concat(sites.frames.values())
    brier = np.mean((1 / (1 + np.exp(5 - 0.08 * pooled.age)) - pooled.ill) ** 2)
    assert run.scores.brier[0] == pytest.approx(brier, abs=1e-3)
