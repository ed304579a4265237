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


@pytest.mark.parametrize(("fast", "key"), [(True, "local_epochs"), (False, "local-epochs")])
def test_lr_and_epochs_in_the_config_equal_the_settings(study, fast, key):
    asked = study(strategy=configured(lr=0.03, **{key: 3}), local_epochs=1, model="mlp", fast=fast)
    given = study(optimizer=Optimizer(lr=0.03), local_epochs=3, model="mlp", fast=fast)
    torch.testing.assert_close(asked.model().state_dict(), given.model().state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("config", "privacy", "message"),
    [
        ({"local_epochs": 3}, Privacy(epsilon=1), "pays for 2 a turn"),
        ({"lr": 0.1}, Privacy(epsilon=1, trust="central"), "sets lr, but these clients take no steps"),
        ({"lr": "fast"}, Privacy(), "lr in the strategy's config must be"),
        ({"local_epochs": 0}, Privacy(), "local_epochs in the strategy's config must be"),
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
