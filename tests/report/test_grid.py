"""A grid's page and findings, on real trainings in which each effect is planted or absent."""

import json
import math
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import fedsim
from fedsim import Explain, Plugin, Privacy
from fedsim.report.build import write_report
from fedsim.report.findings.questions import answers, as_json
from fedsim.report.runs.scores import scoreboard

TWO_DIGITS = Plugin("shards")


def by_lot(labels, splits, sites, clients, generator):
    return generator.permutation(len(labels)) % clients


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    base = fedsim.Experiment(
        dataset="digits",
        clients=5,
        folds=3,
        central_epochs=0,
        explain=None,
        report=False,
        output=tmp_path_factory.mktemp("runs"),
    )

    def run(epsilon, mechanism="gaussian", trust="local", **settings):
        privacy = Privacy(epsilon=epsilon, mechanism=mechanism, trust=trust)
        return fedsim.run(replace(base, privacy=privacy, **settings))

    return run


def found(runs, question):
    return [entry for entry in as_json(answers(scoreboard(runs))) if entry["question"] == question]


@pytest.fixture(scope="module")
def grid(train):
    explain = Explain(rows=10, background=20, samples=20, floors=False)
    return [
        train(epsilon, mechanism, partition=partition, explain=explain)
        for partition in ("uni", TWO_DIGITS)
        for mechanism, epsilon in (("gaussian", 10), ("laplace", 10), ("gaussian", math.inf))
    ]


def test_two_digits_a_client_do_harm_with_noise_and_without(grid):
    gaussian = [run for run in grid if run.summary["settings"]["privacy"]["mechanism"] == "gaussian"]
    entries = found(gaussian, "partition")
    assert [(entry["subject"], entry["verdict"]) for entry in entries] == [("shards", "worse")] * 2


def test_clients_drawn_alike_on_both_sides_do_none(train):
    runs = [
        train(epsilon, partition=partition) for partition in ("uni", by_lot) for epsilon in (10, math.inf)
    ]
    entries = found(runs, "partition") + found(runs, "privacy_by_partition")
    assert len(entries) == 3 and {entry["verdict"] for entry in entries} <= {"same", "undecided"}
    assert max(abs(entry["estimate"]) for entry in entries) < 0.02


def test_laplace_is_worse_where_noise_matters_and_not_where_it_does_not(grid, train):
    entries = found(grid, "mechanism")
    assert [(entry["subject"], entry["verdict"]) for entry in entries] == [("laplace", "worse")] * 2
    faint = [
        train(1000, mechanism, dataset="breast_cancer", trust="central")
        for mechanism in ("gaussian", "laplace")
    ]
    [entry] = found(faint, "mechanism")
    assert entry["verdict"] in ("same", "undecided") and abs(entry["estimate"]) < 0.01


def test_the_cost_of_privacy_is_set_against_its_cost_under_the_first_partition(grid):
    _, laplace = found(grid, "privacy_by_partition")
    _, uni_laplace, uni_plain, _, shards_laplace, shards_plain = (
        run.scores["accuracy"].mean() for run in grid
    )
    assert laplace["estimate"] == pytest.approx((shards_laplace - shards_plain) - (uni_laplace - uni_plain))
    assert laplace["verdict"] == "worse" and "costs more under" in laplace["text"]


def test_noise_that_leaves_only_guessing_costs_less_where_there_is_less_to_lose(train):
    drowned = [train(0.1, "laplace", partition=partition) for partition in ("uni", TWO_DIGITS)]
    plain = [train(math.inf, partition=partition) for partition in ("uni", TWO_DIGITS)]
    [entry] = found(drowned + plain, "privacy_by_partition")
    assert entry["verdict"] == "better" and "already worse without noise" in entry["text"]


@pytest.mark.parametrize("protocol", [{"local_epochs": 1}, {"trust": "central", "rounds": 3}])
def test_one_step_a_round_gets_no_verdict_on_the_partition(train, protocol):
    runs = [train(math.inf, partition=partition, **protocol) for partition in ("uni", TWO_DIGITS)]
    np.testing.assert_allclose(runs[0].scores["loss"], runs[1].scores["loss"], rtol=1e-4)
    [entry] = found(runs, "partition")
    assert entry["verdict"] == "undecided" and "cannot show an effect of the partition" in entry["text"]


def test_strategies_that_one_step_makes_equal_are_said_to_be(train, tmp_path):
    fedprox = Plugin("flwr.server.strategy.FedProx", proximal_mu=0.1)
    runs = [train(8, local_epochs=1), train(8, local_epochs=1, strategy=fedprox)]
    assert "cannot show" in write_report(runs, tmp_path).read_text("utf-8")


def test_the_page_opens_with_the_runs_own_scores(grid, tmp_path):
    page = write_report(grid, tmp_path).read_text("utf-8")
    places = [
        page.index(mark) for mark in ("grid_scores", "grid_explanations", "figures/grid.png", 'id="findings"')
    ]
    assert places == sorted(places)
    table = pd.read_csv(tmp_path / "tables" / "grid_scores.csv")
    assert table["mechanism"].tolist() == ["Gaussian", "Laplace"] * 2
    expected = [run.scores["accuracy"].mean() for run in grid]
    assert table["ε = 10"].tolist() == pytest.approx([expected[place] for place in (0, 1, 3, 4)])
    assert table["ε = ∞"].tolist() == pytest.approx([expected[place] for place in (2, 2, 5, 5)])
    assert len((tmp_path / "findings.txt").read_text("utf-8").split()) < 450
    questions = {entry["question"] for entry in json.loads((tmp_path / "findings.json").read_text("utf-8"))}
    assert {"partition", "mechanism", "privacy_by_partition"} <= questions


def test_two_seeds_that_differ_are_called_too_few(train):
    rates = iter([1.0, 0.0])  # Under the second seed nothing is learnt.
    strategy = Plugin(
        "flwr.server.strategy.FedAvg", on_fit_config_fn=lambda server_round: {"lr": next(rates)}
    )
    runs = [train(math.inf, folds=1, rounds=1, seed=seed, strategy=strategy) for seed in (0, 1)]
    [entry] = found(runs, "useful")
    assert entry["verdict"] == "undecided" and "2 seeds are too few" in entry["text"]
    assert all(f"{run.scores['accuracy'].iloc[0]:.1%}" in entry["text"] for run in runs)


def test_a_model_that_blew_up_is_far_worse_than_guessing(train):
    x = np.random.default_rng(0).normal(size=(300, 3))
    settings = {"dataset": fedsim.Arrays(x, x[:, 0], bounds={"y": [-4, 4]}), "model": "mlp", "folds": 2}
    wild, plain = (train(epsilon, "laplace", **settings) for epsilon in (0.1, math.inf))
    assert wild.scores["r2"].max() < -1000
    [entry] = found([wild], "useful")
    assert entry["verdict"] == "no" and "far worse than guessing" in entry["text"]
    [entry] = found([wild, plain], "privacy_cost")
    assert entry["verdict"] == "worse" and f"against {plain.scores['r2'].mean():.3f}" in entry["text"]
