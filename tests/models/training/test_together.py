"""Clients that train together, on the CPU, against each by itself on the plain path."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import fedsim
from fedsim.models.neural import together
from fedsim.models.neural.build import weights_of
from fedsim.models.neural.model import NeuralModel
from fedsim.privacy.mechanism import Mechanism
from fedsim.privacy.steps import PrivateSgd
from fedsim.runtime.batching import call_batched, map_batched
from fedsim.study.run import prepare
from fedsim.tasks.classification import Classification
from fedsim.types import Rows

ADAM = {"name": "adam", "lr": 1e-3, "batch_size": 16, "weight_decay": 1e-2, "decay": 0.5}
MOMENTUM = {"lr": 0.05, "batch_size": 9, "momentum": 0.8, "weight_decay": 1e-2}
PARTS = (slice(0, 7), slice(7, 50), slice(50, 70))


def both(problem, mechanism, settings):
    optimizer = problem.optimizer(**settings)
    sgd = mechanism and PrivateSgd(**vars(mechanism), batch_size=optimizer.batch_size)
    joint = together.TogetherTrainer(problem.without_dropout().model, problem.task, optimizer, sgd, "cpu")
    return joint, problem.trainer(mechanism, fast=False, **settings)


@pytest.mark.parametrize(
    ("mechanism", "settings"),
    [
        (None, ADAM),
        (None, MOMENTUM),
        (Mechanism("gaussian", 0.3, 0.2), ADAM | {"name": "adamw", "weight_decay": 5.0}),
        (Mechanism("laplace", 2, 0.1), MOMENTUM),
    ],
)
@pytest.mark.parametrize("known", ["tanh_mlp", "classic", "looped"], indirect=True)
def test_two_turns_of_unequal_clients_equal_the_plain_path(known, mechanism, settings, flat, monkeypatch):
    monkeypatch.setattr(together, "_MOST_ROWS", 20)
    joint, plain = both(known, mechanism, settings)

    def train(trainer, client):
        options = {"rows": known.rows[PARTS[client]], "proximal_mu": client / 2}
        first = known.fit(trainer, [client], turn=client, **options)
        return known.fit(trainer, [5, 6 + client], weights=first.weights, state=first.state, **options)

    for client, found in enumerate(map_batched(lambda client: train(joint, client), range(3))):
        expected = train(plain, client)
        moved = np.linalg.norm(flat(expected.weights) - flat(known.weights))
        assert np.linalg.norm(flat(found.weights) - flat(expected.weights)) < 1e-3 * moved
        assert (found.steps, found.loss) == (expected.steps, pytest.approx(expected.loss, rel=1e-4))


@pytest.mark.parametrize("known", ["tanh_mlp", "classic"], indirect=True)
def test_clipped_sums_and_counts_equal_the_plain_path_and_drop_a_broken_row(known, assert_close):
    known.rows.x[9] = np.nan
    trainers = both(known, Mechanism("gaussian", 1.5), {})

    def summed(trainer, part):
        sgd = replace(trainer._sgd, tally=[])
        return known.gradient_sum(trainer.with_sgd(sgd), known.rows[part]), sum(sgd.tally)

    for part, (total, count) in zip(
        PARTS, map_batched(lambda part: summed(trainers[0], part), PARTS), strict=True
    ):
        expected, within = summed(trainers[1], part)
        assert_close(total, expected)
        assert count == within


class Centred(nn.Linear):
    def forward(self, x):
        return super().forward(x - x.mean(0))


def test_only_models_whose_rows_stay_apart_go_together(problem_of):
    def normed(**options):
        return lambda: nn.Sequential(nn.BatchNorm1d(4, **options), nn.Linear(4, 1))

    models = ["mlp", normed(), normed(track_running_stats=False), lambda: Centred(4, 1)]
    problems = [problem_of(each, (4,), 2) for each in models]
    assert [together.can_go_together(each.model, each.task, (4,)) for each in problems] == [
        True,
        False,
        False,
        False,
    ]


@pytest.mark.parametrize(
    "settings",
    [
        {"personal": "ditto", "stragglers": 0.5},
        {"privacy": fedsim.Privacy(epsilon=8, clip="adaptive")},
        {"privacy": fedsim.Privacy(epsilon=8, trust="central")},
    ],
)
def test_a_study_gives_the_plain_paths_model(study, settings, monkeypatch):
    settings = {"model": fedsim.Plugin("mlp", dropout=0), "partition": "nonuni", "alone": False, **settings}
    plain, sizes = study(**settings, fast=False), []

    def joint(self, optimizer, sgd=None, custom=False):
        return together.TogetherTrainer(self.module, self.spec.task, optimizer, sgd, "cpu")

    sums = together._Cohort.sums
    monkeypatch.setattr(NeuralModel, "trainer", joint)
    monkeypatch.setattr(
        together._Cohort, "sums", lambda self, flat, *rest: sizes.append(len(flat)) or sums(self, flat, *rest)
    )
    found = study(**settings)
    assert max(sizes) == 4
    torch.testing.assert_close(found.model().state_dict(), plain.model().state_dict(), atol=2e-4, rtol=0)


def test_an_error_in_a_meeting_is_raised_and_ends_every_caller():
    def caller(number):
        return 1 / call_batched(lambda requests: [each - 2 for each in requests], number)

    assert map_batched(caller, [1, 3, 4]) == [-1, 1, 0.5]
    with pytest.raises(ZeroDivisionError):
        map_batched(caller, [1, 2, 3])


def large_network():
    return nn.Sequential(
        nn.Flatten(), nn.Linear(64, 3000), nn.ReLU(), nn.Linear(3000, 3000), nn.ReLU(), nn.Linear(3000, 10)
    )


@pytest.mark.parametrize(
    ("settings", "device"),
    [
        ({}, "cpu"),
        ({"model": "glm"}, "cpu"),
        ({"dataset": "digits", "model": large_network, "rounds": 20}, "cuda"),
    ],
)
def test_auto_takes_a_gpu_only_for_work_that_gains_from_one(quick, monkeypatch, settings, device):
    monkeypatch.setattr("fedsim.runtime.process.resolve_device", lambda name: "cuda")
    monkeypatch.setattr("fedsim.study.validate_parts.check_parts", lambda design: ([], []))
    assert prepare(quick(**settings, device="auto")).identity.settings["device"] == device


def test_a_pass_is_sized_by_the_cards_memory_and_the_models_activations(monkeypatch):
    card = SimpleNamespace(total_memory=2**22)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    assert together._bytes_for_a_pass("cuda:0") == 2**19
    monkeypatch.setattr(together, "_BYTES_WITHOUT_A_CARD", 2**19)
    model = torch.nn.Sequential(torch.nn.Linear(2, 1000), torch.nn.Tanh(), torch.nn.Linear(1000, 1))
    cohort, sizes = together._Cohort(model, Classification(("no", "yes")), "cpu"), []
    cohort.module.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    rows = Rows(np.ones((1000, 2), np.float32), np.zeros(1000, np.int64), np.arange(1000))
    cohort.sums(cohort.stacked([weights_of(model)]), [SimpleNamespace(class_weights=None)], [rows], [None])
    assert 100 < max(sizes) <= 2**19 // 4000  # A row keeps 1,000 activations of 4 bytes.
