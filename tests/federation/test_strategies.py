import numpy as np
import pytest
import torch
from flwr.common import Code, FitRes, Status, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import SimpleClientManager
from flwr.server import strategy as legacy
from flwr.serverapp import strategy as modern

import fedsim
from fedsim import Optimizer, Plugin
from fedsim.errors import Unstorable
from fedsim.federation.flower.strategies import build_strategy
from fedsim.federation.flower.strategy_state import StateKeeper
from fedsim.store.records import read_record, write_record

SGD = Optimizer(name="sgd", lr=0.5, batch_size=None, momentum=0, weight_decay=0)


def reply(value, rows):
    return None, FitRes(Status(Code.OK, ""), ndarrays_to_parameters([np.array([value], float)]), rows, {})


def preset(name, *overrides):
    return Plugin.of(fedsim.compose([f"strategy={name}", *overrides]).strategy)


def two_steps(plugin):
    """From 1, with replies whose weighted mean is 4, and then 2."""
    strategy = build_strategy(plugin, {"w": np.ones(1)}, 5)
    strategy.initialize_parameters(None)
    rounds = [[(0, 1), (1, 1), (2, 1), (6, 1), (5.75, 4)], [(2, 1)] * 5]
    steps = [
        strategy.aggregate_fit(number, [reply(*each) for each in sent], [])[0]
        for number, sent in enumerate(rounds, 1)
    ]
    return [parameters_to_ndarrays(step)[0].item() for step in steps]


def test_the_averaging_rules_by_hand():
    assert two_steps(preset("fedavg")) == pytest.approx([4, 2])
    assert two_steps(preset("fedprox")) == pytest.approx([4, 2])
    assert two_steps(preset("median")) == pytest.approx([2, 2])
    assert two_steps(preset("trimmed_mean", "strategy.beta=0.2")) == pytest.approx([(1 + 2 + 5.75) / 3, 2])


def test_the_server_optimizers_by_hand():
    momentum = preset("fedavgm", "strategy.server_momentum=0.5", "strategy.server_learning_rate=1")
    assert two_steps(momentum) == pytest.approx([4, 4 - (0.5 * -3 + 2)])
    settings = {"eta": 0.1, "beta_1": 0.9, "beta_2": 0.99, "tau": 0.2}
    step = 0.1 * (0.1 * 3) / (np.sqrt(0.01 * 9) + 0.2)
    assert two_steps(Plugin(preset("fedyogi").target, **settings))[0] == pytest.approx(1 + step)
    flowers_correction = np.sqrt(1 - 0.99**2) / (1 - 0.9**2)
    assert two_steps(Plugin(preset("fedadam").target, **settings))[0] == pytest.approx(
        1 + step * flowers_correction
    )


def zeros(n_features):
    model = torch.nn.Linear(n_features, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    return model


@pytest.mark.parametrize("name", ["fedprox", "modern fedprox", "scaffold"])
def test_the_client_rules_by_hand(study, name):
    rows = {}

    def keep(model, own, request, generator):
        rows[own.client] = (own.train.x.astype(float), own.train.y)

    strategy = {
        "fedprox": Plugin(legacy.FedProx, proximal_mu=0.7),
        "modern fedprox": Plugin(modern.FedProx, proximal_mu=0.7),
        "scaffold": fedsim.Scaffold,
    }[name]
    run = study(
        strategy=strategy, model=zeros, optimizer=SGD, local_epochs=3, partition="nonuni", hooks=[keep]
    )

    sizes = [len(y) for _, y in rows.values()]
    server, controls = np.zeros(30), np.zeros((4, 30))
    for _ in range(3):
        control, ends = np.average(controls, axis=0, weights=sizes), []
        for client, (x, y) in rows.items():
            w = server.copy()
            for _ in range(3):
                gradient = x.T @ (1 / (1 + np.exp(-x @ w)) - y) / len(y)
                w -= 0.5 * (
                    gradient + (control - controls[client] if name == "scaffold" else 0.7 * (w - server))
                )
            controls[client] += (server - w) / (3 * 0.5) - control  # the paper's option II
            ends.append(w)
        server = np.average(ends, axis=0, weights=sizes)
    np.testing.assert_allclose(run.model(factory=zeros).weight.detach().numpy()[0], server, atol=1e-5)


@pytest.mark.parametrize(
    "strategy",
    [
        legacy.FaultTolerantFedAvg,
        legacy.Krum,
        legacy.QFedAvg,
        Plugin(legacy.FedAdagrad, eta=0.02),
        legacy.FedAvg(fraction_fit=0.5),
        modern.FedAvg,
        modern.FedMedian,
        modern.MultiKrum,
        Plugin(modern.FedAdam, eta=0.02),
        Plugin(modern.FedAvgM, server_momentum=0.5),
        Plugin(modern.QFedAvg, client_learning_rate=0.5),
    ],
    ids=lambda strategy: Plugin.of(strategy).name,
)
def test_flowers_strategies_run_unchanged(study, strategy):
    run = study(strategy=strategy, model=zeros, optimizer=SGD, rounds=5, dropout=0.1, clients=6)
    assert run.scores.accuracy.item() > 0.88


def test_both_of_flowers_interfaces_give_the_same_model(study):
    first, second = (study(strategy=each.FedAvg, partition="nonuni") for each in (legacy, modern))
    torch.testing.assert_close(first.model().state_dict(), second.model().state_dict())


def test_a_server_optimizer_does_not_step_buffers(study):
    def model(n_features):
        return torch.nn.Sequential(torch.nn.BatchNorm1d(n_features), torch.nn.Linear(n_features, 1))

    averaged, stepped = (
        study(model=model, strategy=strategy, rounds=2).model(factory=model)[0]
        for strategy in (legacy.FedAvg, Plugin(legacy.FedAdam, eta=1.0))
    )
    assert averaged.num_batches_tracked == stepped.num_batches_tracked > 0
    torch.testing.assert_close(averaged.running_var, stepped.running_var)
    assert not torch.allclose(averaged.running_var, torch.ones(30))
    assert not torch.allclose(averaged.weight, stepped.weight, atol=0.1)


def test_a_strategy_gets_federated_evaluation_when_it_uses_it(study):
    seen = []

    class Curious(legacy.FedAvg):
        def aggregate_evaluate(self, server_round, results, failures):
            seen.append((server_round, sum(result.num_examples for _, result in results)))
            return None, {}

    run = study(strategy=Curious, rounds=2)
    training_rows = (run.table("assignments").split == "train").sum()
    assert seen == [(1, training_rows), (2, training_rows), (1, 569), (2, 569)]


class WrongShapes(legacy.FedAvg):
    def aggregate_fit(self, server_round, results, failures):
        return ndarrays_to_parameters([np.zeros(3)]), {}


@pytest.mark.parametrize(
    ("strategy", "message"),
    [
        (Plugin(legacy.FedAvg, min_fit_clients=9), "waits for more clients than the 4"),
        (Plugin(modern.FedAvg, min_available_nodes=9), "waits for more clients than the 4"),
        (Plugin(modern.FedAvg, fraction_train=0.0), "No round changed"),
        (Plugin(legacy.FedAvg, fraction=1), "no argument 'fraction'. Did you mean 'fraction_fit'"),
        (legacy.FedProx, "FedProx cannot be built.*proximal_mu"),
        (legacy.Strategy, "lacks these methods"),
        ("argparse.Namespace", "Namespace is not a Flower strategy"),
        ("no_such_module.Rule", "Cannot import the strategy no_such_module.Rule"),
        ("flwr.server.strategy.FedAverage", "Did you mean 'FedAvg'"),
        (WrongShapes, r"shapes \[\(3,\)\]"),
    ],
)
def test_a_strategy_that_cannot_work_gets_a_message(study, strategy, message):
    with pytest.raises(fedsim.FedsimError, match=message):
        study(strategy=strategy)


def test_the_wrapper_works_by_itself_and_weighs_clients_equally():
    wrapper = fedsim.CentralPrivacy(
        legacy.FedAvg(min_fit_clients=0, min_available_clients=0),
        noise_multiplier=0,
        clip=1,
        clients_per_round=4,
    )
    wrapper.configure_fit(1, ndarrays_to_parameters([np.array([10.0])]), SimpleClientManager())
    mean, _ = wrapper.aggregate_fit(1, [reply(500, 70), reply(10, 10), reply(10, 10), reply(9.5, 10)], [])
    assert parameters_to_ndarrays(mean)[0].item() == pytest.approx(10 + (1 - 0.5) / 4)


class Remembers:
    def __init__(self):
        self.inner = legacy.FedAvg(on_fit_config_fn=lambda server_round: {})
        self.draws = np.random.default_rng(0)
        self.log = {}


def test_a_strategys_state_survives_as_plain_data(tmp_path):
    used, fresh = Remembers(), Remembers()
    memory = StateKeeper(used)
    used.draws.random()
    used.inner.fraction_fit = 0.3
    used.log[(1, "a")] = [np.float32(2), b"\0", {3}, torch.ones(2), float("inf"), np.eye(2).T[::-1]]
    used.alias = used.log
    write_record(tmp_path / "state", memory.capture())
    StateKeeper(fresh).restore(read_record(tmp_path / "state"))
    assert repr(fresh.log) == repr(used.log)
    assert fresh.alias is fresh.log
    assert (fresh.inner.fraction_fit, fresh.draws.random()) == (0.3, used.draws.random())


@pytest.mark.parametrize("value", [object(), torch.nn.Linear(1, 1), lambda: 1, np.array([None])])
def test_state_that_needs_code_to_rebuild_is_not_stored(value):
    strategy = Remembers()
    memory = StateKeeper(strategy)
    strategy.inner.extra = value
    with pytest.raises(Unstorable, match=r"inner\.extra"):
        memory.capture()


def test_a_number_that_a_function_changes_in_its_closure_is_not_lost_in_silence():
    mu = 1.0

    def halve(server_round):
        nonlocal mu
        mu /= 2

    memory = StateKeeper(legacy.FedAvg(on_fit_config_fn=halve))
    memory.capture()
    halve(1)
    with pytest.raises(Unstorable, match="on_fit_config_fn"):
        memory.capture()


def test_no_state_passes_from_one_fold_to_the_next(study):
    inner = legacy.FedAvgM(server_momentum=0.5)
    options = {"noise_multiplier": 0, "clip": 100, "clients_per_round": 4, "seed": 0}
    by_argument = study(strategy=Plugin(fedsim.CentralPrivacy, strategy=inner, **options), folds=2)
    made_anew = study(
        strategy=lambda: fedsim.CentralPrivacy(legacy.FedAvgM(server_momentum=0.5), **options), folds=2
    )
    assert by_argument.history.equals(made_anew.history)
    with pytest.raises(fedsim.FedsimError, match="the same FedAvgM each time"):
        study(strategy=lambda: fedsim.CentralPrivacy(inner, **options))
