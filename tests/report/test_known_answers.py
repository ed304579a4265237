"""Each finding on real trainings with two folds: where its effect is absent, and where it is planted."""

import html
import json

import numpy as np
import pytest
from scipy.special import expit
from sklearn.datasets import load_breast_cancer

import fedsim
from fedsim import Optimizer, Privacy
from fedsim.report.build import closing_summary, write_report
from fedsim.report.findings.joining import gains
from fedsim.report.findings.privacy_cost import recommended_epsilon
from fedsim.report.findings.questions import answers, as_json
from fedsim.report.runs.scores import scoreboard
from fedsim.report.runs.series import epsilon_series

ROWS = 8000
DRAWS = np.random.default_rng(0)
X = DRAWS.normal(size=(ROWS, 6))
LOG_ODDS = X[:, :3] @ (0.9, -0.6, 0.4) - 2.6
CHANCE = DRAWS.random(ROWS)
NOISE = DRAWS.normal(size=(ROWS, 120))
Y = (expit(LOG_ODDS) > CHANCE).astype(int)  # About one in ten, and hardly any risk above 0.5.


def descent(lr=2.0):
    return Optimizer(name="sgd", lr=lr, batch_size=None, momentum=0, weight_decay=0)


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    settings = {
        "dataset": fedsim.Arrays(X, Y),
        "model": "logistic",
        "optimizer": descent(),
        "clients": 2,
        "rounds": 40,
        "local_epochs": 1,
        "central_epochs": 0,
        "folds": 2,
        "patience": None,
        "explain": None,
        "report": False,
        "workers": 1,
        "output": tmp_path_factory.mktemp("known"),
    }
    return lambda **changes: fedsim.run(fedsim.Experiment(**settings | changes))


def found(question, *runs):
    """By subject."""
    entries = [each for each in as_json(answers(scoreboard(runs))) if each["question"] == question]
    assert all("settle it" in each["text"] for each in entries if each["verdict"] == "undecided")
    return {each["subject"]: each for each in entries}


def test_a_true_model_of_a_rare_outcome_is_useful_calibrated_and_as_good_as_the_central_one(train):
    run = train(central_epochs=40)
    useful, calibration, central = (
        found(each, run)[None] for each in ("useful", "calibration", "federated_vs_central")
    )
    assert (useful["verdict"], calibration["verdict"], central["verdict"]) == ("yes", "ok", "same")
    assert useful["estimate"] == pytest.approx(run.scores.query("model == 'MF'").auroc.mean())
    assert -0.01 <= central["low"] < central["high"] <= 0.01


@pytest.mark.parametrize(("metric", "share"), [("auto", 0.1), ("brier", 0.1), ("f1_macro", 0.5)])
def test_labels_drawn_at_random_are_not_called_useful(train, metric, share):
    run = train(dataset=fedsim.Arrays(X, share > CHANCE), metric=metric)
    assert found("useful", run)[None]["verdict"] == "no"


def test_class_weights_shift_the_risks_and_the_text_says_so(train):
    calibration = found("calibration", train(balance_classes=True))[None]
    assert (calibration["verdict"], calibration["metric"]) == ("off", "mean_predicted")
    assert "too high" in calibration["text"] and "Class weights" in calibration["text"]


def test_an_overfitted_model_has_extreme_risks_and_an_overfitted_baseline_is_named(train):
    x = np.hstack([X, NOISE])[:1000]
    settings = {"dataset": fedsim.Arrays(x, Y[:1000]), "central_epochs": 150}
    calibration = found("calibration", train(**settings))[None]
    assert (
        calibration["verdict"] == "off" and calibration["high"] < 0.8 and "too extreme" in calibration["text"]
    )
    assert (
        "central model overfits" in found("federated_vs_central", train(**settings, rounds=5))[None]["text"]
    )


@pytest.mark.parametrize(("rounds", "epochs", "verdict"), [(1, 150, "worse"), (150, 1, "better")])
def test_two_folds_tell_a_model_that_hardly_trained(train, rounds, epochs, verdict):
    run = train(dataset="digits", model="mlp", optimizer=descent(0.1), rounds=rounds, central_epochs=epochs)
    gap = found("federated_vs_central", run)[None]
    assert (gap["verdict"], gap["metric"]) == (verdict, "accuracy") and abs(gap["estimate"]) > 0.5


def test_clients_drawn_alike_neither_gain_nor_lose(train):
    sites = found("joining", train(dataset=fedsim.Arrays(X[:, :3], Y), alone=True))
    assert [each["verdict"] for each in sites.values()] == ["same"] * 3 and "(all)" in sites
    assert not any("risks" in each["text"] for each in sites.values())


def test_each_site_is_told_what_was_planted_for_it(train):
    sizes = {"large": 6200, "contrary": 800, "sicker": 700, "small": 200, "few": 57, "healthy": 40, "tiny": 3}
    sites = np.repeat(list(sizes), list(sizes.values()))
    log_odds = np.where(sites == "contrary", -5.2 - LOG_ODDS, LOG_ODDS + 1.5 * (sites == "sicker"))
    log_odds[sites == "small"] = 4 * (LOG_ODDS[sites == "small"] + 2.6)  # Plain, but not from so few rows.
    y = (expit(log_odds) > CHANCE) & (sites != "healthy")
    x = np.hstack([X, NOISE])
    told = found("joining", train(dataset=fedsim.Arrays(x, y, sites), clients="auto", alone=True))
    assert list(told) == ["(all)", *sizes]
    verdicts = {name: told[name]["verdict"] for name in ("contrary", "small", "few", "healthy", "tiny")}
    assert list(verdicts.values()) == ["worse", "better", "undecided", "undecided", "undecided"]
    assert "too low" in told["sicker"]["text"] and "one class" in told["healthy"]["text"]


def test_small_sites_gain_together_where_none_is_shown_to(train):
    sites = np.arange(4000) % 20
    run = train(
        dataset=fedsim.Arrays(np.hstack([X, NOISE[:, :6]])[:4000], Y[:4000], sites),
        clients="auto",
        alone=True,
    )
    told = found("joining", run)
    together = told.pop("(all)")
    assert (
        together["verdict"] == "better" and sum(each["verdict"] == "undecided" for each in told.values()) > 15
    )
    [setting] = gains(scoreboard([run])).values()
    own, shrunken = (
        [each["estimate"] for each in told.values()],
        [each.mean for each in setting.shrunken.values()],
    )
    assert np.std(shrunken) < np.std(own) / 2 and np.mean(shrunken) == pytest.approx(
        together["estimate"], abs=0.02
    )


@pytest.mark.parametrize("metric", ["auto", "brier"])
def test_a_model_that_only_tells_the_sites_apart_is_not_useful(train, metric):
    sites = np.arange(ROWS) % 4
    x, y = X[:, 3:] + sites[:, None] - 1.5, expit(sites - 2.0) > CHANCE
    run = train(dataset=fedsim.Arrays(x, y, sites), clients="auto", metric=metric)
    assert run.scores.auroc.min() > 0.7 and found("useful", run)[None]["verdict"] == "no"
    calibration = found("calibration", run)[None]
    assert calibration["verdict"] == "off" and calibration["high"] < 0.3


def test_risks_that_are_right_overall_and_wrong_at_each_site_are_off(train):
    sites = np.where(np.arange(ROWS) % 2, "sicker", "healthier")
    y = expit(LOG_ODDS + np.where(sites == "sicker", 0.6, -0.6)) > CHANCE
    calibration = found("calibration", train(dataset=fedsim.Arrays(X, y, sites), clients="auto"))[None]
    assert calibration["verdict"] == "off" and 0.8 < calibration["estimate"] < 1.25
    assert "observed) at sicker" in calibration["text"] and "observed) at healthier" in calibration["text"]


def private(train, epsilon, clip=8, **changes):
    return train(privacy=Privacy(epsilon=epsilon, clip=clip, preprocessing="exact"), **changes)


@pytest.mark.parametrize("metric", ["auto", "brier"])
def test_privacy_costs_much_with_much_noise_and_nothing_with_little(train, metric):
    runs = [private(train, epsilon, metric=metric) for epsilon in (0.05, 50, "inf")]
    costs = found("privacy_cost", *runs)
    assert {epsilon: each["verdict"] for epsilon, each in costs.items()} == {0.05: "worse", 50: "same"}
    assert "risks are" in costs[0.05]["text"] and "risks are" not in costs[50]["text"]
    board = scoreboard(runs)
    assert recommended_epsilon(*epsilon_series(list(board)), board).range.low == 50


def test_clipping_that_keeps_the_ranking_but_spoils_the_risks_is_a_cost(train):
    runs = [private(train, 50, clip=0.5), private(train, "inf", clip="auto")]
    cost = found("privacy_cost", *runs)[50]
    assert (cost["verdict"], cost["metric"]) == ("worse", "brier") and "too low" in cost["text"]
    board = scoreboard(runs)
    advice = recommended_epsilon(*epsilon_series(list(board)), board)
    assert (advice.range, advice.ranking_from) == (None, 50)


def test_privacys_cost_is_undecided_without_a_reference_that_differs_in_privacy_alone(train):
    noisy = train(privacy=Privacy(epsilon=0.05))  # Its scaling is private too, unlike the other run's.
    for runs in ([noisy], [noisy, train()]):
        cost = found("privacy_cost", *runs)[0.05]
        assert cost["verdict"] == "undecided" and "privacy.epsilon=0.05,inf" in cost["text"]


def test_the_file_the_page_and_the_closing_summary_tell_the_same_findings(train, tmp_path):
    runs = [private(train, epsilon, metric="auto") for epsilon in (50, "inf")]
    page = html.unescape(write_report(runs, tmp_path).read_text("utf-8"))
    entries, summary = json.loads((tmp_path / "findings.json").read_text("utf-8")), closing_summary(tmp_path)
    assert [(each["question"], each["subject"], each["setting"]) for each in entries] == [
        *(
            (question, None, setting)
            for question in ("useful", "calibration")
            for setting in ("ε = 50", "ε = ∞")
        ),
        ("privacy_cost", 50, "ε = 50"),
    ]
    assert entries[0]["runs"] == [runs[0].folder.name]
    for each in entries:
        assert (
            each["low"] < each["estimate"] < each["high"] and each["text"] in page and each["text"] in summary
        )
    assert " $\\pm$ " in (tmp_path / "tables/scores.tex").read_text("utf-8")


def test_on_the_stroke_trial_the_model_is_useful_and_harms_no_large_country(study, real_data):
    table = fedsim.Table(real_data / "stroke/death14.csv", target="ID14", client_column="COUNTRY")
    run = study(dataset=table, folds=2, rounds="auto")
    assert found("useful", run)[None]["verdict"] == "yes"
    verdicts = {name: each["verdict"] for name, each in found("joining", run).items()}
    assert verdicts.pop("(all)") == "better"
    assert len(verdicts) == 36 and "worse" not in verdicts.values()


def test_a_lead_that_may_be_another_models_is_not_credited_to_federation(study):
    table = fedsim.Arrays(*load_breast_cancer(return_X_y=True))
    run = study(dataset=table, privacy=fedsim.Privacy(epsilon=30), rounds="auto", central_epochs=1, folds=2)
    [found] = [
        each for each in as_json(answers(scoreboard([run]))) if each["question"] == "federated_vs_central"
    ]
    assert found["low"] > 0 and found["verdict"] == "undecided"
    assert "is centred_logistic, and the central one near_linear" in found["text"]
