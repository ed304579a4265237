"""What a strategy may ask of its clients: other weights, another rate, other epochs."""

import pytest
import torch
from flwr.server.strategy import FedAvg

import fedsim
from fedsim import Optimizer, Plugin, Privacy
from fedsim.clients.local_data import LocalData


def ruled(rule):
    return type("Ruled", (FedAvg,), {"client_rule": rule})


def configured(**config):
    return Plugin(FedAvg, on_fit_config_fn=lambda server_round: config)


class Reflect(fedsim.ClientRule):
    """Starts from half the global weights, and sends the end's mirror image."""

    def begin(self, model, turn):
        for parameter in model.parameters():
            parameter.data *= 0.5

    def finish(self, model, turn):
        for name, parameter in model.named_parameters():
            parameter.data = 2 * torch.from_numpy(turn.start[name]) - parameter.data
        return {}


def test_a_rules_edits_count(plain):
    run, weights = plain.run(strategy=ruled(Reflect())), plain.flat(plain.model())
    for _ in range(3):
        ends = [plain.flat(plain.trained(plain.of(weights / 2), rows)) for rows in plain.rows.values()]
        weights = 2 * weights - plain.mean(ends)
    torch.testing.assert_close(plain.weights(run), weights, atol=1e-5, rtol=1e-5)


def test_freezing_in_begin_is_not_ignored(study):
    class Freeze(fedsim.ClientRule):
        def begin(self, model, turn):
            next(model.parameters()).requires_grad_(False)

    with pytest.raises(fedsim.FedsimError, match="changes which parameters train"):
        study(strategy=ruled(Freeze()))


@pytest.mark.parametrize(
    "set_hook",
    [
        lambda model: model[0].register_forward_hook(lambda *given: None),
        lambda model: model.register_full_backward_hook(lambda *given: None),
        lambda model: model[0].weight.register_hook(lambda gradient: 0 * gradient),
    ],
)
def test_a_hook_set_in_begin_is_not_ignored(study, set_hook):
    class Hooking(fedsim.ClientRule):
        def begin(self, model, turn):
            set_hook(model)

    with pytest.raises(fedsim.FedsimError, match="sets a hook, which would never run"):
        study(strategy=ruled(Hooking()))


def test_the_audit_takes_a_rule_that_names_a_layer(study):
    class Shrink(fedsim.ClientRule):
        def begin(self, model, turn):
            model[0].weight.data = torch.from_numpy(0.9 * turn.start["0.weight"])

    run = study(strategy=ruled(Shrink()), model="logistic", privacy=Privacy(epsilon=2, audit=True))
    assert run.privacy["epsilon_estimate"] == pytest.approx(2, rel=0.5)


class Reporting(FedAvg):
    def aggregate_fit(self, server_round, results, failures):
        parameters, _ = super().aggregate_fit(server_round, results, failures)
        return parameters, {"square": server_round**2, "remark": "no number"}

    def aggregate_evaluate(self, server_round, results, failures):
        return 0.5, {"replies": len(results)}

    def evaluate(self, server_round, parameters):
        return -server_round, {"late": server_round > 1}


def test_a_strategys_own_numbers_are_in_the_history(study):
    heard = []
    history = study(strategy=Reporting, on_round=heard.append).history
    assert history.filter(like="strategy_").to_dict("list") == {
        "strategy_fit_square": [1, 4, 9],
        "strategy_server_loss": [-1, -2, -3],
        "strategy_server_late": [0, 1, 1],
        "strategy_evaluate_loss": [0.5] * 3,
        "strategy_evaluate_replies": [4] * 3,
    }
    assert [row["strategy_fit_square"] for row in heard] == [1, 4, 9]


def test_so_are_those_of_a_message_strategy(study):
    history = study(strategy="flwr.serverapp.strategy.FedAvg").history
    assert history["strategy_fit_train_loss"].tolist() == pytest.approx(history["train_loss"].tolist())


@pytest.mark.parametrize(
    ("fast", "config"),
    [
        (True, {"lr": 0.03, "local_epochs": 3}),
        (False, {"lr": 0.03, "local-epochs": 3}),
        (True, {"learning_rate": 0.03, "epochs": 3, "batch_size": 32}),
    ],
)
def test_lr_and_epochs_in_the_config_equal_the_settings(study, fast, config):
    asked = study(strategy=configured(**config), local_epochs=1, model="mlp", fast=fast)
    given = study(optimizer=Optimizer(lr=0.03), local_epochs=3, model="mlp", fast=fast)
    torch.testing.assert_close(asked.model().state_dict(), given.model().state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("config", "privacy", "message"),
    [
        ({"local_epochs": 3}, Privacy(epsilon=1), "pays for 2 a turn"),
        ({"lr": 0.1}, Privacy(epsilon=1, trust="central"), "sets lr, but these clients take no steps"),
        ({"lr": "fast"}, Privacy(), "lr in the strategy's config must be"),
        ({"local_epochs": 0}, Privacy(), "local_epochs in the strategy's config must be"),
        ({"batch-size": 7}, Privacy(), "Give it as optimizer.batch_size=7"),
        ({"lr": 0.1, "learning_rate": 0.2}, Privacy(), "gives one setting twice"),
    ],
)
def test_a_config_that_cannot_be_heeded_is_refused(study, config, privacy, message):
    with pytest.raises(fedsim.FedsimError, match=message):
        study(strategy=configured(**config), local_epochs=2, privacy=privacy)


def test_shorter_private_turns_never_draw_the_same_noise(study, monkeypatch):
    drawn, epochs = [], LocalData.epochs

    def noted(data, first, count):
        drawn.extend((data.client, epoch) for epoch in range(first, first + count))
        return epochs(data, first, count)

    monkeypatch.setattr(LocalData, "epochs", noted)
    falling = Plugin(FedAvg, on_fit_config_fn=lambda server_round: {"local_epochs": 4 - server_round})
    study(strategy=falling, local_epochs=3, privacy=Privacy(epsilon=3))
    assert len(set(drawn)) == len(drawn) == 4 * (3 + 2 + 1)


def test_shorter_turns_do_not_mislead_an_adaptive_clip(study):
    settings = {"privacy": Privacy(noise_multiplier=1e-3, clip="adaptive"), "model": "logistic", "rounds": 8}
    short = study(strategy=configured(local_epochs=1), local_epochs=4, **settings)
    whole = study(local_epochs=1, **settings)
    assert short.history["clip"].tolist() == pytest.approx(whole.history["clip"].tolist(), rel=0.1)
