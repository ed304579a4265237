"""The controls, on real trainings in which each cause is absent or planted."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest
from flwr.common import parameters_to_ndarrays
from flwr.server.strategy import FedAvg
from sklearn.datasets import load_digits

import fedsim
from fedsim import Arrays, Experiment, Explain, Optimizer, Plugin, Privacy
from fedsim.analyses.explanations import scenarios
from fedsim.federation.pace import Pace, PacedTrainer, pace_of
from fedsim.federation.sampling import Cohorts
from fedsim.report.findings.controls import conclusions
from fedsim.report.runs.explanations import Explained
from fedsim.report.runs.groups import group_runs
from fedsim.study.run import prepare, run_study
from fedsim.training import controls
from fedsim.training.controls import iid_owners
from fedsim.types import FEDERATED, MATCHED, Rows

X = np.random.default_rng(0).normal(size=(480, 6))
Y = (X[:, 0] + 0.7 * X[:, 1] - 0.4 * X[:, 2] + np.random.default_rng(1).normal(size=480) / 2 > 0).astype(int)
# The second feature is noise in the first. Only a long training learns to take it out.
TANGLED = np.column_stack([X[:, 0] + 2 * X[:, 1], X[:, 1], X[:, 2]]), (X[:, 0] > 0).astype(int)


def sgd(lr, batch_size):
    return Optimizer(name="sgd", lr=lr, batch_size=batch_size, momentum=0, weight_decay=0, decay=1)


SMALL = {
    "dataset": Arrays(X, Y),
    "model": "logistic",
    "optimizer": sgd(0.5, 20),
    "clients": 4,
    "folds": 2,
    "rounds": 4,
    "local_epochs": 2,
    "central_epochs": 2,
    "patience": None,
    "alone": False,
    "explain": Explain(samples=40, background=40, rows=40, floors=True, seeds=3, faithfulness=False),
    "report": False,
    "workers": 1,
}


@pytest.fixture
def study(tmp_path):
    return lambda **settings: fedsim.run(Experiment(**SMALL | settings, output=tmp_path))


def findings(run):
    return {each.subject: each for each in conclusions(Explained(group_runs([run])[0]))}


def verdicts(run):
    return {subject: each.verdict for subject, each in findings(run).items()}


def test_nothing_is_blamed_where_clients_are_alike_and_steps_are_equal(study):
    run = study(
        rounds=6,
        central_epochs=3,
        explain=Explain(samples=120, background=120, rows=40, floors=True, faithfulness=False),
    )
    assert verdicts(run) == dict.fromkeys(
        ["federation", "schedule", "averaging", "heterogeneity", "local"], "within"
    )
    assert set(run.scores["model"]) == set(run.history["model"]) == {"MC", "MF"}
    assert set(run.table("controls")["verdict"]) == set(run.table("verdicts")["verdict"]) == {"within"}
    correlation = run.table("directions")["correlation"]
    assert (correlation[:3] * [1, 1, -1] > 0.8).all()


def test_with_one_client_the_gap_to_the_central_model_is_the_schedules(study):
    run = study(dataset=Arrays(*TANGLED), clients=1, folds=3, central_epochs=1, rounds=3, local_epochs=20)
    found = findings(run)
    assert (found["federation"].verdict, found["schedule"].verdict) == ("within", "beyond")
    assert "x1" in found["schedule"].features and not found["federation"].features


def test_clients_with_two_rows_each_give_other_reasons_than_the_central_model(study):
    run = study(
        dataset=Arrays(*(each[:80] for each in TANGLED)),
        optimizer=sgd(2, None),
        clients=20,
        local_epochs=100,
        rounds=1,
        central_epochs=100,
    )
    found = run.table("verdicts").set_index("comparison").loc["MF_DT:MC_DT"]
    assert (found["verdict"], found["replicates"]) == ("beyond", 3)
    assert found["p_value"] < 0.05


def test_two_digits_a_client_change_the_explanations(study):
    digits = load_digits()
    run = study(
        dataset=Arrays(digits.data[:600], digits.target[:600]),
        partition="shards",
        clients=5,
        local_epochs=10,
        rounds=2,
        central_epochs=0,
    )
    found = verdicts(run)
    assert [found[each] for each in ("federation", "heterogeneity", "local")] == ["beyond"] * 3
    assert "schedule" not in found


def test_averaging_models_that_each_fit_a_few_rows_is_not_central_training(study):
    """Two rows a client: each moves along its rows, where pooled training undoes a correlation."""
    run = study(
        dataset=Arrays(*(each[:80] for each in TANGLED)),
        optimizer=sgd(2, None),
        clients=20,
        local_epochs=100,
        rounds=1,
        central_epochs=0,
    )
    assert verdicts(run)["averaging"] == "beyond"


def private(study, lr, rounds, **privacy):
    settings = {"optimizer": sgd(lr, None), "rounds": rounds, "central_epochs": 0, "clients": 2}
    protocol = Privacy(trust="central", preprocessing="exact", **privacy)
    return study(dataset=Arrays(*TANGLED), privacy=protocol, **settings)


def test_noise_is_told_from_clipping(study):
    run = private(study, 8, 5, clip=30, noise_multiplier=5)
    found = verdicts(run)
    assert [found[each] for each in ("clipping", "noise")] == ["within", "beyond"]
    federation = findings(run)["federation"]
    assert federation.verdict == "undecided" and "This protocol cannot show" in federation.text
    assert any("controls" in line and "not private" in line for line in run.privacy["not_covered"])


def test_clipping_is_told_from_noise(study):
    found = verdicts(private(study, 8, 15, clip=0.05, noise_multiplier=0.01))
    assert [found[each] for each in ("clipping", "noise")] == ["beyond", "within"]


@pytest.fixture
def trained(monkeypatch):
    """The controls of each fold, as the pipeline trains them."""
    kept, train = [], controls.train_controls
    monkeypatch.setattr(scenarios, "train_controls", lambda *given: kept.append(train(*given)) or kept[-1])
    return kept


def weights(run, name="MF"):
    return {key: each.numpy() for key, each in run.model(0, name).state_dict().items()}


FEW = {
    "folds": 1,
    "central_epochs": 0,
    "explain": Explain(samples=4, background=4, rows=4, floors=True, seeds=2, faithfulness=False),
}


def test_the_matched_control_of_one_client_is_that_federation_to_the_bit(study, trained):
    strategy = Plugin("flwr.server.strategy.FedAvgM", server_momentum=0.5)
    run = study(**FEW, clients=1, strategy=strategy, rounds=12, patience=1)
    assert run.summary["kept_rounds"][FEDERATED.name][0] < 12
    np.testing.assert_equal(trained[0].weights[MATCHED][0], weights(run))


def test_the_unclipped_control_is_the_run_at_infinite_epsilon(study, trained):
    study(**FEW, privacy=Privacy(epsilon=1, clip=0.1))
    reference = study(**FEW | {"explain": None}, privacy=Privacy(epsilon="inf"))
    np.testing.assert_equal(trained[0].weights[controls.UNCLIPPED][0], weights(reference))


def test_runs_that_differ_only_in_epsilon_share_their_controls_and_nothing_noised(tmp_path):
    def at(epsilon, shared):
        settings = SMALL | FEW | {"privacy": Privacy(epsilon=epsilon, clip=1), "rounds": 2}
        run = run_study(
            prepare(Experiment(**settings, output=tmp_path / f"with-{shared}")), shared=tmp_path / shared
        ).stored()
        return run.table("control_pairs"), sorted((tmp_path / shared).iterdir())

    (_, first), (pairs, second) = at(1, "sweep"), at(5, "sweep")
    assert first and first == second
    pd.testing.assert_frame_equal(pairs, at(5, "alone")[0], check_exact=True)


class NeedsCompany(FedAvg):
    def aggregate_fit(self, server_round, results, failures):
        assert len(results) > 1, "too few"
        return super().aggregate_fit(server_round, results, failures)


def test_a_strategy_that_needs_several_clients_gets_a_control_without_it(study):
    run = study(**FEW, strategy=NeedsCompany)
    assert "matched control trains without it" in " ".join(run.summary["warnings"])
    plain = study(**FEW)
    pd.testing.assert_frame_equal(run.table("control_pairs"), plain.table("control_pairs"))
    assert "needs explain.seeds=3" in findings(run)["federation"].text


class Bounded(FedAvg):
    def aggregate_fit(self, server_round, results, failures):
        assert all(np.abs(parameters_to_ndarrays(fit.parameters)[0]).max() < 10 for _, fit in results)
        return super().aggregate_fit(server_round, results, failures)


def test_a_control_that_fails_costs_only_its_own_findings(study):
    privacy = Privacy(noise_multiplier=1, clip=1e-4)
    run = study(**FEW, strategy=Bounded, optimizer=sgd(1000, None), privacy=privacy)
    assert "unclipped control could not be trained" in " ".join(run.summary["warnings"])
    assert set(run.table("controls")["subject"]) == {"noise"}
    assert "could not be trained" in findings(run)["clipping"].text


def test_the_pace_is_the_weighted_mean_of_the_steps_of_those_who_train():
    sizes = np.array([10, 30, 60, 100])
    assert pace_of(Cohorts(clients=4), sizes, True, 3, 2, 20).steps == 2 * (10 + 60 + 180 + 500) / 200
    assert pace_of(Cohorts(clients=4), sizes, False, 3, 2, 20).steps == 2 * (1 + 2 + 3 + 5) / 4
    halves = pace_of(Cohorts(clients=4, participation=0.5), sizes, True, 2, 1, 20)
    assert halves == ((70 / 40 + 680 / 160) / 2, 20, 0.5)
    assert pace_of(Cohorts(clients=4), sizes, True, 3, 7, None).steps == 7


@pytest.mark.parametrize("steps", [2, 3.25, 12.5, 20])
def test_a_paced_trainer_takes_the_federations_steps(steps):
    class Counting:
        path, thread_safe = "", True

        def fit(self, weights, state, rows, epochs, **options):
            return len(epochs) * -(-len(rows) // 20)

    trainer, rows = PacedTrainer(Counting(), Pace(steps, 20, 1)), Rows(X[:190], Y[:190], np.arange(190))
    taken = [trainer.fit({}, {}, rows, np.random.default_rng(0).spawn(2), turn=turn) for turn in range(8)]
    assert sum(taken) == 8 * steps


@pytest.mark.parametrize("seed", range(5))
def test_clients_drawn_alike_keep_their_sizes_and_groups_stay_whole(seed):
    draws, sizes = np.random.default_rng(seed), np.array([1, 0, 2, 60, 37])
    owners = iid_owners(sizes, np.arange(100), draws)
    assert np.bincount(owners).tolist() == sizes.tolist() and (np.diff(owners) < 0).any()
    groups = draws.integers(30, size=100)
    owners, largest = iid_owners(sizes, groups, draws), max(Counter(groups).values())
    assert pd.Series(owners).groupby(groups).nunique().max() == 1
    assert set(owners) == {0, 2, 3, 4} and np.abs(np.bincount(owners) - sizes).max() <= 2 * largest
