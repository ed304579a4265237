import copy

import numpy as np
import pytest
import torch
from torch import nn

from fedsim.errors import SettingsError
from fedsim.models.family import ModelSpec
from fedsim.models.neural.build import weights_of
from fedsim.models.neural.inference import module_outputs
from fedsim.models.neural.model import warm_up
from fedsim.models.optimizers import GradientStep
from fedsim.privacy.mechanism import Mechanism
from fedsim.runtime.process import resolve_device

OPTIMIZERS = [
    {"name": "adam", "lr": 0.01, "weight_decay": 0.1},
    {"name": "adamw", "lr": 0.01, "weight_decay": 2.0},
    {"name": "sgd", "lr": 0.1},
    {"name": "sgd", "lr": 0.1, "momentum": 0.9, "weight_decay": 0.1},
]


def torch_optimizer(model, name, **settings):
    kinds = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW, "sgd": torch.optim.SGD}
    return kinds[name](model.parameters(), **settings)


def with_batch_norm():
    model = nn.Sequential(
        nn.Linear(5, 4, bias=False), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 1), nn.Flatten(0)
    )
    model[3].bias.requires_grad = False
    return model


@pytest.mark.parametrize("settings", OPTIMIZERS)
def test_apply_gradient_equals_torch(problem_of, settings, assert_close):
    problem = problem_of("mlp", (5,), 3)
    model, weights, state = problem.model, problem.weights, {}
    reference = torch_optimizer(model, **settings)
    generator = np.random.default_rng(0)
    for turn in range(6):
        gradient = {name: generator.normal(size=each.shape).astype("f4") for name, each in weights.items()}
        weights, state = GradientStep(problem.optimizer(**settings, decay=0.9))(
            weights, gradient, state, turn
        )
        for name, parameter in model.named_parameters():
            parameter.grad = torch.tensor(gradient[name])
        reference.param_groups[0]["lr"] = settings["lr"] * 0.9**turn
        reference.step()
    assert_close(weights, weights_of(model), 1e-6)


@pytest.mark.parametrize("settings", OPTIMIZERS)
def test_the_plain_path_equals_a_torch_loop(problem_of, settings, assert_close):
    problem = problem_of(with_batch_norm, (5,), 2)
    fit = problem.fit(problem.trainer(**settings), range(4), proximal_mu=3.0)
    model, losses = problem.model, []
    reference = torch_optimizer(model, **settings)
    anchors = [each.detach().clone() for each in model.parameters()]
    for _ in range(4):
        reference.zero_grad()
        loss = problem.losses(model).mean()
        pull = sum(
            ((each - anchor) ** 2).sum() for each, anchor in zip(model.parameters(), anchors, strict=True)
        )
        (loss + 3.0 / 2 * pull).backward()
        reference.step()
        losses.append(loss.item())
    assert_close(fit.weights, weights_of(model), 1e-5)
    assert (fit.steps, fit.loss) == (4, pytest.approx(np.mean(losses)))


def test_batch_norm_takes_a_last_batch_of_one_row(problem_of):
    problem = problem_of(with_batch_norm, (5,), 2, rows=17)
    fit = problem.fit(problem.trainer(lr=0.1, batch_size=8), range(2))
    assert (fit.steps, fit.weights["1.num_batches_tracked"]) == (6, 4)
    assert np.isfinite(fit.loss)


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("mechanism", [None, Mechanism("gaussian", 1, 0.1)])
def test_two_calls_have_the_bits_of_one_and_change_nothing_else(known, fast, mechanism):
    known.rows = known.rows[:30]
    trainer = known.trainer(mechanism, fast, name="adam", lr=0.01, batch_size=16)
    globals_before = torch.get_rng_state(), np.random.get_state()[1]
    whole, first = known.fit(trainer, [0, 1]), known.fit(trainer, [0])
    kept = copy.deepcopy(first)
    second = known.fit(trainer, [1], weights=first.weights, state=first.state)
    np.testing.assert_equal((second.weights, second.state), (whole.weights, whole.state))
    np.testing.assert_equal(tuple(first), tuple(kept))
    np.testing.assert_equal(
        (torch.get_rng_state().numpy(), np.random.get_state()[1]),
        (globals_before[0].numpy(), globals_before[1]),
    )


class Rule:
    """Triples the losses, pulls the weight to zero, and silences the bias."""

    def correction(self):
        return None

    def losses(self, losses, outputs, labels):
        return 3 * losses

    def batch_penalty(self, *batch):
        return None

    def penalty(self, model):
        return (model[0].weight ** 2).sum() / 8

    def gradients(self, model):
        model[0].bias.grad.zero_()


@pytest.mark.parametrize(("mechanism", "loss_factor"), [(None, 3), (Mechanism("gaussian", 1, 2), 1)])
def test_a_rule_changes_the_step_but_never_sees_private_losses(
    problem_of, mechanism, loss_factor, assert_close
):
    problem = problem_of("logistic", (5,), 3)
    trainer = problem.trainer(mechanism, custom=True)
    start = problem.weights["0.weight"]
    gradient = start - problem.fit(trainer).weights["0.weight"]
    expected = problem.weights | {"0.weight": start - loss_factor * gradient - start / 4}
    assert_close(problem.fit(trainer, rule=Rule()).weights, expected)


def test_a_row_that_is_not_finite_shows_in_the_loss_and_the_probabilities(on_each_path):
    problem, fast = on_each_path
    problem.rows.x[3].flat[0] = np.nan
    trainer = problem.trainer(fast=fast)
    task, outputs = problem.task, trainer.outputs(problem.weights, problem.rows.x, 1)
    assert np.isnan(problem.fit(trainer).loss)
    assert not task.usable(outputs)
    assert np.isfinite(task.log_likelihoods(outputs, problem.rows.y)).all()
    assert np.flatnonzero(np.ptp(task.predict(outputs), axis=1) == 0).tolist() == [3]
    assert task.predict(trainer.outputs(problem.weights, problem.rows.x[:0], 1)).shape == (
        0,
        len(task.classes),
    )


def test_inference_hands_the_model_back_as_it_came(problem_of):
    problem = problem_of("mlp", (5,), 2)
    found = problem.task.predict(module_outputs(problem.model, problem.rows.x))
    assert all(each.training for each in problem.model.modules())
    expected = problem.model.eval()(torch.tensor(problem.rows.x)).sigmoid().detach()
    np.testing.assert_allclose(found, np.hstack([1 - expected, expected]), atol=1e-6)


def test_warm_up_is_repeatable_and_moves_every_weight(problem_of):
    problem = problem_of("mlp", (1, 4, 4), 3)
    spec = ModelSpec(problem.task, (1, 4, 4))
    first, again = (warm_up(problem.model, problem.weights, spec, 1, np.random.default_rng(0)) for _ in "12")
    np.testing.assert_equal(first, again)
    assert all(np.abs(first[name] - array).max() > 1e-3 for name, array in problem.weights.items())


def test_a_missing_device_gets_a_message(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert resolve_device("auto") == "cpu"
    with pytest.raises(SettingsError, match="Use device=cpu"):
        resolve_device("cuda")


def test_a_gpu_can_be_named_by_its_number(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert [resolve_device(name) for name in ("auto", "cuda", "cuda:1")] == ["cuda", "cuda", "cuda:1"]
    with pytest.raises(SettingsError, match="the last GPU here is cuda:1"):
        resolve_device("cuda:2")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("mechanism", [None, Mechanism("laplace", 1, 0.1)])
def test_a_gpu_agrees_with_the_cpu(known, mechanism, assert_close):
    settings = {"lr": 0.1, "momentum": 0.5, "batch_size": 64}
    known.without_dropout()
    cpu, gpu = (known.fit(known.trainer(mechanism, device=each, **settings)) for each in ("cpu", "cuda"))
    assert_close(gpu.weights, cpu.weights, 1e-2)
