"""Classes, client rules and small batches on the fast paths, against autograd."""

import random

import numpy as np
import pytest
import torch
from flwr.server.strategy import FedAvg
from torch import nn
from torch.nn import functional

import fedsim
from fedsim.federation.rules import BoundRule
from fedsim.models.family import ModelSpec
from fedsim.models.neural.model import NeuralModel
from fedsim.models.neural.shap.expected_gradients import dense_layers
from fedsim.privacy.mechanism import Mechanism

SGD = {"lr": 0.05, "batch_size": 140, "momentum": 0.8, "weight_decay": 1e-2}
MECHANISMS = [None, Mechanism("gaussian", 0.3, 0.2)]
SEEN = []


@pytest.mark.parametrize("mechanism", MECHANISMS)
@pytest.mark.parametrize("known", ["classic", "looped", "wide_looped"], indirect=True)
def test_a_class_gives_autograds_weights(known, mechanism, assert_close):
    known.without_dropout()
    fast, plain = (known.trainer(mechanism, fast, **SGD) for fast in (True, False))
    assert_close(*(known.fit(each, (0, 1)).weights for each in (fast, plain)), 1e-5)
    if mechanism:
        assert_close(*map(known.gradient_sum, (fast, plain)), 1e-4)


class Shift(fedsim.ClientRule):
    def gradient_shift(self, turn):
        return {
            name: np.linspace(-0.1, 0.1, each.size).reshape(each.shape) for name, each in turn.start.items()
        }


class ShiftByHand(fedsim.ClientRule):
    def gradients(self, model, turn):
        for name, each in model.named_parameters():
            turn.state.setdefault(name, []).append(each.grad.numpy().copy())
            each.grad += torch.linspace(-0.1, 0.1, each.numel()).view_as(each)


@pytest.mark.parametrize("mechanism", MECHANISMS)
@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("known", ["ehms_mlp", "wide_mlp", "mnist_cnn"], indirect=True)
def test_a_shift_equals_editing_each_gradient(known, mechanism, fast, assert_close):
    if fast:  # Each path draws masks of its own.
        known.without_dropout()
    shift, by_hand = (
        BoundRule(rule, fedsim.Turn(0, 1, {}, known.weights, {})) for rule in (Shift(), ShiftByHand())
    )
    found = known.fit(known.trainer(mechanism, fast, **SGD), rule=shift, proximal_mu=0.5)
    expected = known.fit(known.trainer(mechanism, custom=True, **SGD), rule=by_hand, proximal_mu=0.5)
    assert_close(found.weights, expected.weights, 1e-5)
    assert_close(
        shift.turn.mean_gradient, {name: np.mean(each, axis=0) for name, each in by_hand.turn.state.items()}
    )


@pytest.mark.parametrize("mu", [0, 0.5])
@pytest.mark.parametrize(
    "settings",
    [{"lr": 0.05}, SGD, {"name": "adam", "lr": 1e-3, "weight_decay": 1e-2}],
    ids=["sgd", "momentum", "adam"],
)
@pytest.mark.parametrize(("known", "fast"), [("wide_looped", False), ("wide_mlp", True)], indirect=["known"])
def test_wide_layers_at_a_small_batch_equal_the_other_paths(known, fast, settings, mu, flat, monkeypatch):
    known.without_dropout()
    wide = known.trainer(**settings | {"batch_size": 11})
    monkeypatch.setattr("fedsim.models.neural.kernels.fused.MOST_ROWS", 0)
    other = known.trainer(fast=fast, **settings | {"batch_size": 11})
    assert (wide.path, other.path) == ("wide", "dense" if fast else "plain")
    found, expected = (known.fit(each, (0, 1), proximal_mu=mu) for each in (wide, other))
    moved = np.linalg.norm(flat(expected.weights) - flat(known.weights))
    assert np.linalg.norm(flat(found.weights) - flat(expected.weights)) < 1e-3 * moved
    assert (found.steps, found.loss) == (expected.steps, pytest.approx(expected.loss, rel=1e-4))


def with_forward(forward, **attributes):
    def start(self):
        nn.Module.__init__(self)
        self.a, self.b = nn.Linear(4, 4), nn.Linear(4, 3)
        vars(self).update(attributes)

    return type("Net", (nn.Module,), {"__init__": start, "forward": forward})


def frozen_start(self, x):
    with torch.no_grad():
        x = self.a(x)
    return self.b(x.relu())


def counting(self, x):
    self.calls += 1
    return self.b(self.a(x).relu() if self.calls < 100 else self.a(x).tanh())


@pytest.mark.parametrize(
    ("model", "why"),
    [
        (with_forward(lambda self, x: self.b(x + self.a(x).relu())), "it uses add"),
        (with_forward(lambda self, x: self.b(functional.gelu(self.a(x)))), "it uses gelu"),
        (with_forward(lambda self, x: self.b(self.a(x).relu().detach())), "it uses detach"),
        (with_forward(lambda self, x: self.b(self.a(x).relu().data)), "the kernels lack"),
        (with_forward(lambda self, x: self.b(self.a(self.a(x).relu()).relu())), "some weights twice"),
        (with_forward(lambda self, x: self.b(x)), "does not use"),
        (with_forward(lambda self, x: self.b(self.a(x))), "the kernels lack Linear"),
        (
            with_forward(lambda self, x: self.b(functional.dropout(self.a(x).relu()))),
            "the same in every call",
        ),
        (
            with_forward(lambda self, x: self.b(self.a(x).relu() if len(x) < 9 else self.a(x).tanh())),
            "the same in",
        ),
        (with_forward(lambda self, x: self.b(self.a(x).relu() if x.sum() > -1e9 else x)), "it uses sum"),
        (with_forward(lambda self, x: self.b(self.a(x).relu() if random.random() < 2 else x)), "'random'"),
        (with_forward(lambda self, x: self.b(self.a(SEEN.append(1) or x).relu())), "'SEEN'"),
        (with_forward(counting, calls=0), "the same in every call"),
        (with_forward(frozen_start), "set_grad_enabled"),
    ],
)
def test_a_class_that_does_more_than_a_chain_of_layers_is_declined_with_the_reason(problem_of, model, why):
    problem = problem_of(model, (4,), 3)
    assert why in NeuralModel(problem.model, ModelSpec(problem.task, (4,))).why_slow
    assert problem.trainer().path == "plain"


def test_a_last_log_softmax_changes_no_weight(problem_of, assert_close):
    problem = problem_of(
        with_forward(lambda self, x: functional.log_softmax(self.b(self.a(x).relu()), dim=1)), (4,), 3
    )
    assert problem.trainer().path == "fused" and dense_layers(problem.model, (4,)) is None
    assert_close(*(problem.fit(problem.trainer(fast=fast, **SGD)).weights for fast in (True, False)), 1e-5)


def test_a_class_gets_the_shap_kernel_and_its_values(problem_of):
    problem = problem_of(with_forward(lambda self, x: self.b(self.a(x).relu())), (4,), 3)
    same = nn.Sequential(problem.model.a, nn.ReLU(), problem.model.b)
    assert len(dense_layers(problem.model, (4,))) == 2
    found, expected = (
        fedsim.shap_values(each, problem.rows.x[:5], problem.rows.x).values for each in (problem.model, same)
    )
    np.testing.assert_array_equal(found, expected)


class Lasso(FedAvg):
    client_rule = type("Rule", (fedsim.ClientRule,), {"penalty": lambda self, model, turn: None})()


def gelu_network(n_features):
    return nn.Sequential(nn.Linear(n_features, 4), nn.GELU(), nn.Linear(4, 1))


@pytest.mark.parametrize(
    ("settings", "path", "why"),
    [
        ({"strategy": fedsim.Scaffold}, "fused", None),
        ({"strategy": Lasso}, "plain", "the client rule of Lasso"),
        ({"model": gelu_network}, "plain", "GELU"),
        ({"model": gelu_network, "fast": False}, "plain", None),
    ],
)
def test_a_study_says_in_one_line_why_it_takes_the_slow_path(study, capsys, settings, path, why):
    assert study(rounds=1, folds=2, **settings).summary["paths"]["federated"] == path
    lines = [line for line in capsys.readouterr().err.splitlines() if "slow path" in line]
    assert [why in line for line in lines] == [True] * bool(why)
