"""Each test here guards against one way to state an ε that is false."""

import io
import math

import numpy as np
import pandas as pd
import pytest
import torch
from flwr.common import FitIns, GetPropertiesIns, parameters_to_ndarrays
from flwr.server import strategy as flower
from flwr.serverapp import strategy as modern
from scipy import stats

import fedsim
from fedsim import Optimizer, Plugin, Privacy
from fedsim.privacy.mechanism import Mechanism
from fedsim.study.run import prepare

FEATURES, ROWS = 2000, 100


def zeros(n_features):
    model = torch.nn.Linear(n_features, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    return model


def unequal(labels, splits, sites, clients, generator):
    """Sizes near 70, 10, 10 and 10 in a hundred."""
    return np.maximum(np.arange(len(labels)) % 10 - 6, 0)


def weights(run):
    return run.model(factory=zeros).weight.detach().numpy().ravel().astype(float)


@pytest.fixture
def one_step(study):
    """One round of SGD at rate 1 from zero weights. Constant inputs give no gradient: only noise is left."""

    def run(privacy, x=None, batch_size=None, scale=True, **settings):
        x = np.zeros((ROWS, FEATURES)) if x is None else x
        defaults = {"rounds": 1, "local_epochs": 1, "model": zeros, "partition": unequal}
        return study(
            dataset=fedsim.Arrays(x, np.arange(ROWS) % 2, scale=scale),
            optimizer=Optimizer(name="sgd", lr=1, batch_size=batch_size, momentum=0, weight_decay=0),
            privacy=Privacy(**{"noise_multiplier": 2, "clip": 0.5, "preprocessing": "exact", **privacy}),
            **{**defaults, **settings},
        )

    return run


@pytest.mark.parametrize("mechanism", ["gaussian", "laplace"])
def test_central_noise_has_the_stated_size_and_shape(one_step, mechanism):
    noise = weights(one_step({"mechanism": mechanism, "trust": "central"})) * 80 / (2 * 2 * 0.5)
    right, wrong = (stats.norm, stats.laplace) if mechanism == "gaussian" else (stats.laplace, stats.norm)
    assert stats.kstest(noise, right.cdf).pvalue > 0.001
    assert stats.kstest(noise / noise.std() * wrong.std(), wrong.cdf).pvalue < 0.001


@pytest.mark.parametrize(
    ("privacy", "settings", "expected_sd"),
    [
        ({"trust": "local"}, {}, 2 * math.sqrt(4) / 80),
        ({"trust": "local"}, {"local_epochs": 9}, 2 * math.sqrt(4 * 9) / 80),
        ({"trust": "central"}, {"local_epochs": 9}, 2 / 80),
        ({"trust": "local", "neighbours": "zero_out"}, {}, math.sqrt(4) / 80),
        ({"trust": "central", "neighbours": "zero_out"}, {}, 1 / 80),
        ({"trust": "secagg", "neighbours": "zero_out"}, {}, math.sqrt(4 / 3) / 80),
        ({"trust": "central"}, {"rounds": 4}, 2 * math.sqrt(4) / 80),
        ({"trust": "secagg"}, {}, 2 * math.sqrt(4 / 3) / 80),
        ({"trust": "secagg", "colluding": 2}, {}, 2 * math.sqrt(4 / 2) / 80),
        ({"trust": "secagg"}, {"dropout": 0.25, "partition": "uni"}, 2 * math.sqrt(3 / 2) / 60),
        ({"trust": "central"}, {"dropout": 0.25, "partition": "uni"}, 2 / 60),
        ({"trust": "local"}, {"dropout": 0.25, "partition": "uni"}, 2 * math.sqrt(3) / 60),
        ({"trust": "local", "unit": "client"}, {}, 2 / math.sqrt(4)),
        ({"trust": "central", "unit": "client"}, {}, 1 / 4),
        ({"trust": "secagg", "unit": "client"}, {}, 2 * math.sqrt(4 / 3) / 4),
    ],
)
def test_the_noise_that_reaches_the_weights(one_step, privacy, settings, expected_sd):
    assert weights(one_step(privacy, **settings)).std() == pytest.approx(expected_sd, rel=0.06)


@pytest.mark.parametrize("fast", [True, False])
def test_each_client_adds_the_noise_that_its_line_of_the_ledger_states(one_step, fast):
    sent = {}

    class Spy(flower.FedAvg):
        def aggregate_fit(self, server_round, results, failures):
            sent.update({int(each.cid): parameters_to_ndarrays(got.parameters)[0] for each, got in results})
            return super().aggregate_fit(server_round, results, failures)

    run = one_step({"noise_multiplier": None, "epsilon": 2}, batch_size=12, strategy=Spy, fast=fast)
    ledger = run.privacy["ledger"]
    assert ledger[0]["noise_multiplier"] < 0.6 * run.privacy["noise_multiplier"]
    for entry in ledger:
        steps = math.ceil(entry["rows"] / 12)
        expected = entry["noise_multiplier"] * 2 * 0.5 * math.sqrt(steps) / (entry["rows"] / steps)
        assert sent[entry["client"]].std() == pytest.approx(expected, rel=0.06)
        assert 0.99 * 2 <= entry["epsilon"] <= 2


def test_a_round_that_draws_no_client_still_gets_its_noise(one_step):
    run = one_step({"trust": "central", "unit": "client"}, participation=0.01)
    assert run.history.clients.tolist() == [0]
    assert weights(run).std() == pytest.approx(1 / 0.04, rel=0.06)


def test_a_strategy_cannot_tell_which_clients_were_drawn(study):
    offered = []

    class Spy(modern.FedAdam):
        def configure_train(self, server_round, arrays, config, grid):
            offered.append(len(grid.get_node_ids()))
            return super().configure_train(server_round, arrays, config, grid)

    privacy = Privacy(epsilon=1, unit="client", trust="central")
    run = study(strategy=Spy, privacy=privacy, participation=0.25, rounds=8)
    assert 0 in set(run.history.clients)
    assert offered == [4] * 8


def test_a_strategy_cannot_ask_a_client_for_its_turns(study):
    answers = []

    class Spy(flower.FedAvg):
        def configure_fit(self, server_round, parameters, client_manager):
            for proxy in client_manager.all().values():
                answers.append(proxy.get_properties(GetPropertiesIns({}), None, server_round).properties)
            return super().configure_fit(server_round, parameters, client_manager)

    study(strategy=Spy, privacy=Privacy(epsilon=1, unit="client", trust="central"), participation=0.5)
    assert answers == [{}] * 12


@pytest.mark.parametrize("mechanism", ["gaussian", "laplace"])
@pytest.mark.parametrize("trust", ["local", "central"])
@pytest.mark.parametrize("unit", ["record", "client"])
def test_sensitivity_on_neighbouring_data_sets(one_step, mechanism, trust, unit):
    """Both runs draw the same noise, so their weights differ by what the changed rows did."""
    x = np.random.default_rng(0).normal(size=(ROWS, 30))
    privacy = {"mechanism": mechanism, "trust": trust, "unit": unit, "clip": 0.01}
    first = one_step(privacy, x, scale=False)
    largest = first.table("assignments").query("split == 'train' and client == 0").row_id.to_numpy()
    changed = np.searchsorted(np.sort(first.table("assignments").row_id), largest)[
        : 1 if unit == "record" else None
    ]
    other = x.copy()
    other[changed] *= -50
    moved = np.linalg.norm(
        weights(one_step(privacy, other, scale=False)) - weights(first), 1 if mechanism == "laplace" else 2
    )
    bound = 2 * 0.01 / (80 if unit == "record" else 4)
    assert 0.9 * bound < moved <= bound * 1.001


def test_the_inner_strategy_and_its_state_see_only_the_noised_mean(one_step):
    seen = []

    class Spy(flower.FedAvgM):
        def aggregate_fit(self, server_round, results, failures):
            seen.append(
                [(parameters_to_ndarrays(reply.parameters)[0], reply.metrics) for _, reply in results]
            )
            answer = super().aggregate_fit(server_round, results, failures)
            seen.append(self.momentum_vector[0])
            return answer

    run = one_step({"trust": "central"}, strategy=Plugin(Spy, server_momentum=0.9))
    [[(mean, metrics)], momentum] = seen
    assert metrics == {}
    assert mean.std() == pytest.approx(2 / 80, rel=0.06)
    np.testing.assert_allclose(momentum, -mean)
    assert any("noised mean" in warning for warning in run.summary["warnings"])


@pytest.mark.parametrize("unit", ["record", "client"])
def test_no_training_metric_leaves_a_private_client(study, unit):
    seen = []

    class Spy(flower.FedAvg):
        def aggregate_fit(self, server_round, results, failures):
            seen.extend(reply.metrics for _, reply in results)
            return super().aggregate_fit(server_round, results, failures)

    study(strategy=Spy, rounds=1, privacy=Privacy(epsilon=1, unit=unit))
    assert seen == [{}] * 4
    study(strategy=Spy, rounds=1)
    assert set(seen[-1]) == {"train_loss"}


class Reweighs(flower.FedAvg):
    class Rule(fedsim.ClientRule):
        def losses(self, losses, outputs, labels, turn):
            return losses / losses.mean()

    client_rule = Rule()


class SeesRows(flower.FedAvg):
    class Rule(fedsim.ClientRule):
        def batch_penalty(self, batch, turn):
            return batch.features.mean()

    client_rule = Rule()


def with_batch_norm(n_features):
    return torch.nn.Sequential(torch.nn.BatchNorm1d(n_features), torch.nn.Linear(n_features, 1))


@pytest.mark.parametrize(
    ("settings", "privacy", "reason"),
    [
        ({"strategy": flower.FedMedian}, {"trust": "central"}, "needs each client's update"),
        ({"strategy": flower.Krum}, {"trust": "secagg"}, "needs each client's update"),
        ({"strategy": "flwr.serverapp.strategy.FedTrimmedAvg"}, {"trust": "central"}, "needs each client's"),
        ({"strategy": flower.QFedAvg}, {}, "clients' losses"),
        ({"strategy": fedsim.Scaffold}, {"unit": "client"}, "release without noise"),
        ({"strategy": fedsim.Scaffold}, {"trust": "central"}, "one gradient sum"),
        ({"strategy": Reweighs}, {}, "make ε false"),
        ({"strategy": SeesRows}, {}, "sees a batch's rows"),
        ({"model": with_batch_norm}, {}, "GroupNorm"),
        ({"model": with_batch_norm}, {"unit": "client"}, "GroupNorm"),
        ({}, {"trust": "secagg", "colluding": 4}, "no honest client"),
        ({"clients": 1}, {"trust": "secagg"}, "among the others"),
    ],
)
def test_what_would_make_epsilon_false_is_refused_before_training(quick, settings, privacy, reason):
    with pytest.raises(fedsim.FedsimError, match=reason):
        prepare(quick(privacy=Privacy(epsilon=1, **privacy), **settings))


@pytest.mark.parametrize(
    "strategy", [fedsim.Scaffold, flower.FedMedian, Plugin(flower.FedProx, proximal_mu=0.1)]
)
def test_local_noise_composes_with_any_rule_that_only_processes_it(study, strategy):
    run = study(strategy=strategy, rounds=10, privacy=Privacy(epsilon=8))
    assert run.scores.accuracy.item() > 0.85
    assert 0.98 * 8 <= run.privacy["epsilon_spent"] <= 8


class Keeper(torch.nn.Module):
    """It keeps its batch, as a model does that offers its features to a rule."""

    def __init__(self, n_features):
        super().__init__()
        self.layer, self.batch = torch.nn.Linear(n_features, 1), None

    def forward(self, x):
        self.batch = x.detach()
        return self.layer(x)


class SharedKeeper(Keeper):
    batches = []  # noqa: RUF012

    def forward(self, x):
        self.batches.append(x.detach())
        return self.layer(x)


class Peek(fedsim.ClientRule):
    """It tells the largest number of rows in a batch that it could reach, by attribute or by hook."""

    def gradients(self, model, turn):
        def note(rows):
            turn.state["rows"] = np.maximum(turn.state.get("rows", 0), len(rows))

        note([] if model.batch is None else model.batch)
        model.layer.register_forward_pre_hook(lambda layer, inputs: note(inputs[0]))

    def finish(self, model, turn):
        return {"rows": int(turn.state["rows"])}


def test_a_rule_sees_a_model_that_has_met_no_rows(study):
    class Listening(flower.FedAvg):
        client_rule = Peek()

        def aggregate_fit(self, server_round, results, failures):
            print("largest batch:", max(fit.metrics["rows"] for _, fit in results), file=heard)
            return super().aggregate_fit(server_round, results, failures)

    settings = {"model": Keeper, "strategy": Listening, "optimizer": Optimizer(batch_size=40), "rounds": 1}
    heard = io.StringIO()
    study(**settings)
    run = study(**settings, privacy=Privacy(epsilon=8))
    # Without privacy a final model trains too. Every model has met three made-up rows, when it was built.
    assert heard.getvalue().splitlines() == ["largest batch: 40"] * 2 + ["largest batch: 3"]
    unwatched = study(**settings | {"strategy": flower.FedAvg}, privacy=Privacy(epsilon=8), fast=False)
    ours, theirs = (each.model(factory=Keeper).layer.weight for each in (run, unwatched))
    assert torch.equal(ours, theirs)
    with pytest.raises(fedsim.FedsimError, match=r"'SharedKeeper\.batches', which all copies"):
        study(**settings | {"model": SharedKeeper}, privacy=Privacy(epsilon=8))


def test_privacy_turns_patience_off_with_a_notice(study):
    run = study(patience=1, rounds=6, privacy=Privacy(epsilon=1))
    assert run.history["round"].tolist() == [1, 2, 3, 4, 5, 6]
    assert "validation" not in set(run.table("assignments").split)
    assert any("patience" in notice for notice in run.summary["notices"])


def test_a_private_model_is_not_scaled_by_its_rows_for_free(study):
    def encoders(privacy, folds):
        run = study(model="mlp", privacy=privacy, folds=folds, rounds=1)
        return [(run.folder / "models" / f"fold{fold}-MF.json").read_text() for fold in range(folds)], run

    (first, second), _ = encoders(Privacy(epsilon=1), 2)
    assert first == second
    (first, second), run = encoders(Privacy(epsilon=1, preprocessing="exact"), 2)
    assert first != second
    assert any("preprocessing=exact" in sentence for sentence in run.privacy["not_covered"])


def test_a_table_pays_for_its_statistics_and_states_its_largest_group(study):
    draws = np.random.default_rng(0)
    table = pd.DataFrame({"age": draws.normal(60, 9, 600), "patient": np.arange(600) // 3})
    table["ill"] = table.age > 60
    dataset = fedsim.Table(table, target="ill", group_column="patient", confirm="age")
    run = study(dataset=dataset, privacy=Privacy(epsilon=2))
    assert run.privacy["side_releases"]["statistics"]["count"] >= 1
    assert 0.98 * 2 <= run.privacy["epsilon_spent"] <= 2
    assert run.privacy["group"]["rows"] == 3


def test_a_private_table_run_can_start_from_another(study):
    table = pd.DataFrame(
        {"dose": np.arange(200) % 17, "ward": ["a", "b"] * 100, "ill": np.arange(200) % 3 > 0}
    )
    settings = {"dataset": fedsim.Table(table, target="ill"), "privacy": Privacy(epsilon=2), "rounds": 1}
    start = study(**settings, alone=False).folder / "models" / "fold0-MF.safetensors"
    assert any(
        "start weights" in each for each in study(**settings, alone=False, start=start).privacy["not_covered"]
    )
    with pytest.raises(fedsim.FedsimError, match="alone=false"):
        study(**settings, start=start)


def test_sampling_clients_does_not_amplify_a_records_guarantee(study):
    settings = {"clients": 10, "participation": 0.2, "sampling": "random", "rounds": 15, "model": "logistic"}
    record = study(privacy=Privacy(epsilon=1, trust="central"), **settings).privacy
    most = max(entry["turns"] for entry in record["ledger"])
    assert record["noise_multiplier"] == pytest.approx(16.6839 * math.sqrt(most / 20), rel=1e-4)
    client = study(privacy=Privacy(epsilon=1, trust="central", unit="client"), **settings).privacy
    assert (client["neighbouring"], client["client_sampling_rate"]) == ("add-remove", 0.2)
    assert {entry["turns"] for entry in client["ledger"]} == {15}


def test_a_client_refuses_turns_beyond_its_budget(study):
    class Greedy(flower.FedAvg):
        known = ()

        def configure_fit(self, server_round, parameters, client_manager):
            self.known = {*self.known, *client_manager.all().values()}
            return [(proxy, FitIns(parameters, {})) for proxy in self.known]

    run = study(strategy=Greedy, participation=0.5, rounds=6, privacy=Privacy(epsilon=1))
    assert [entry["turns"] for entry in run.privacy["ledger"]] == [3, 3, 3, 3]
    assert run.privacy["epsilon_spent"] <= 1
    assert any("refused" in warning for warning in run.summary["warnings"])


def test_the_ledger_charges_only_the_turns_that_were_taken(study):
    run = study(dropout=0.25, rounds=8, privacy=Privacy(epsilon=2))
    ledger = pd.DataFrame(run.privacy["ledger"])
    assert ledger.turns.sum() == run.history.clients.sum() == 8 * 3
    assert ledger.sort_values("turns").epsilon.is_monotonic_increasing
    assert run.privacy["epsilon_spent"] == ledger.epsilon.max() <= 2


@pytest.mark.parametrize("trust", ["local", "central", "secagg"])
def test_without_clipping_and_noise_privacy_is_plain_training(study, trust):
    settings = {
        "model": Plugin("mlp", dropout=0.0),
        "optimizer": Optimizer(name="sgd", lr=0.2, batch_size=None, momentum=0, weight_decay=0),
        "partition": unequal,
        "local_epochs": 1,
    }
    rounding = 5e-5 if trust == "secagg" else 2e-6  # SecAgg+ sends integers
    plain = study(**settings).model().state_dict()
    private = study(privacy=Privacy(epsilon=math.inf, trust=trust, preprocessing="exact"), **settings)
    torch.testing.assert_close(private.model().state_dict(), plain, atol=rounding, rtol=1e-4)
    assert private.privacy["epsilon_spent"] == "inf"


def test_a_model_that_noise_destroys_is_a_result(study):
    run = study(model="mlp", optimizer=Optimizer(name="sgd", lr=1e20), privacy=Privacy(epsilon=0.01))
    assert np.isfinite(run.scores[["accuracy", "f1_macro"]]).all(axis=None)
    assert any("not finite" in warning for warning in run.summary["warnings"])


def test_an_update_that_is_zero_or_not_finite_is_clipped_to_zero():
    for value in (0, np.nan, np.inf):
        assert Mechanism("gaussian", 1).clipped({"w": np.full(3, value, np.float32)})["w"].tolist() == [
            0,
            0,
            0,
        ]
