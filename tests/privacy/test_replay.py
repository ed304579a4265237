"""The audit's fit: it objects to planted faults on the path that trained the model, and to nothing else."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import fedsim
from fedsim import Optimizer, Plugin, Privacy
from fedsim.clients.local_data import LocalData
from fedsim.models.neural import per_example
from fedsim.models.neural.autograd import AutogradTrainer
from fedsim.models.neural.kernels.chunked import ChunkedTrainer
from fedsim.models.neural.kernels.convolutions import Convolutions
from fedsim.models.neural.kernels.fused import FusedTrainer
from fedsim.privacy.mechanism import Mechanism
from fedsim.privacy.noise_fit import CanaryScores, fit_noise
from fedsim.privacy.plan import PrivacyPlan
from fedsim.report.findings.audit import audit
from fedsim.report.runs.groups import group_runs
from fedsim.store.upgrade import upgraded_privacy

X = np.random.default_rng(0).normal(size=(120, 64))
TABLE, IMAGES = (fedsim.Arrays(x, X[:, 0] > 0) for x in (X, X.reshape(-1, 8, 8) % 1))
PATHS = {
    "fused": {"model": Plugin("mlp", hidden=[8], dropout=0.5)},
    "dense": {"model": Plugin("mlp", hidden=[257])},
    "cnn": {"model": "femnist_cnn", "dataset": IMAGES},
    "plain": {"model": "logistic", "fast": False},
}


def finding(run):
    [found] = audit(dict.fromkeys(group_runs([run])))
    return found


@pytest.fixture
def audited(study):
    def run(privacy=None, **settings):
        privacy = Privacy(
            **{"epsilon": 1, "clip": 1, "preprocessing": "exact", **(privacy or {})}, audit=True
        )
        return study(**{"dataset": TABLE, "model": "logistic", "rounds": 4, **settings}, privacy=privacy)

    return run


@pytest.fixture
def halve_the_noise(monkeypatch):
    true = Mechanism.noised
    return lambda: monkeypatch.setattr(
        Mechanism, "noised", lambda self, *rest: true(replace(self, scale=self.scale / 2), *rest)
    )


@pytest.mark.parametrize("path", PATHS)
def test_the_estimate_meets_a_true_epsilon_on_the_path_that_trained_the_model(audited, path):
    run = audited(**PATHS[path])
    assert run.summary["paths"]["federated"] == run.privacy["audit"]["fit"]["path"] == path
    assert run.privacy["epsilon_estimate"] == pytest.approx(1, rel=0.1)
    assert finding(run).verdict == "consistent" and "parametric" in finding(run).text


@pytest.mark.parametrize("epsilon", [1, 8])
@pytest.mark.parametrize(
    "privacy",
    [
        {"trust": "local"},
        {"trust": "central", "clip": "adaptive", "neighbours": "zero_out"},
        {"trust": "central", "mechanism": "laplace"},
        {"trust": "local", "unit": "client"},
        {"trust": "central", "unit": "client"},
    ],
    ids=lambda privacy: " ".join(privacy.values()),
)
def test_half_the_noise_is_refuted_even_with_four_clients_as_units(
    audited, halve_the_noise, epsilon, privacy
):
    halve_the_noise()
    run = audited({"epsilon": epsilon, **privacy}, optimizer=Optimizer(batch_size=12))
    assert run.summary["paths"]["federated"] == "fused"
    assert finding(run).verdict == "refuted"
    assert run.privacy["audit"]["fit"]["noise_ratio"] == pytest.approx(0.5, rel=0.2)
    assert any("Do not rely" in warning for warning in run.summary["warnings"])


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("fault", ["no noise", "no clipping"])
def test_a_fault_in_one_path_alone_is_refuted(audited, monkeypatch, path, fault):
    trainer = {"fused": FusedTrainer, "plain": AutogradTrainer}.get(path, ChunkedTrainer)
    if fault == "no noise":
        fit = trainer.fit

        def quiet(self, *given, **named):
            return fit(self.with_sgd(replace(self._sgd, scale=0.0)) if self._sgd else self, *given, **named)

        monkeypatch.setattr(trainer, "fit", quiet)
    else:
        owner, name = (per_example, "clipped_sum") if path == "plain" else (trainer, "_gradient")
        true = getattr(owner, name)
        monkeypatch.setattr(
            owner,
            name,
            lambda *given: true(*(Mechanism("none") if isinstance(x, Mechanism) else x for x in given)),
        )
    run = audited(**PATHS[path], rounds=2)
    assert run.summary["paths"]["federated"] == path
    assert finding(run).verdict == "refuted"


def test_convolutions_that_are_left_out_of_the_norm_are_refuted(audited, monkeypatch):
    true = Convolutions.backward
    monkeypatch.setattr(
        Convolutions, "backward", lambda self, above, order, powers: true(self, above, order, powers.copy())
    )
    assert finding(audited(**PATHS["cnn"], rounds=2)).verdict == "refuted"


def test_noise_that_is_used_again_or_spares_the_bias_is_refuted(audited, monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        patch.setattr(LocalData, "epochs", lambda self, first, count: [self.draws("epoch")] * count)
        assert finding(audited(output=tmp_path / "again")).verdict == "refuted"
    true = Mechanism.noised
    monkeypatch.setattr(
        Mechanism,
        "noised",
        lambda self, total, draws: true(self, total, draws) | {k: v for k, v in total.items() if "bias" in k},
    )
    assert finding(audited({"trust": "central"})).verdict == "refuted"


@pytest.mark.parametrize(("known", "verdict"), [(1, "consistent"), (0, "refuted")])
def test_under_secagg_the_adversary_subtracts_its_own_share(audited, monkeypatch, known, verdict):
    def share(plan):
        return replace(plan.whole, scale=plan.whole.scale / (plan.least_replies - known) ** 0.5)

    if not known:
        monkeypatch.setattr(PrivacyPlan, "_share", property(share))
    assert finding(audited({"trust": "secagg"}, model="mlp", clients=2, rounds=2)).verdict == verdict


def test_the_true_mechanism_is_refuted_in_at_most_a_tenth_of_runs(audited):
    runs = [audited({"epsilon": 8 if seed % 2 else 1}, seed=seed, clients=2) for seed in range(10)]
    assert [finding(run).verdict for run in runs].count("consistent") >= 9


@pytest.mark.parametrize("mechanism", ["gaussian", "laplace"])
def test_the_fits_limits_hold_with_few_scores_and_sampled_canaries(mechanism):
    draws, sizes, fits = np.random.default_rng(0), np.array([30, 1]), []
    noise = draws.normal if mechanism == "gaussian" else draws.laplace
    for _ in range(400):
        shifts = draws.binomial(200, 0.2, 3) / 40
        squares = [np.array([np.sum(noise(size=size) ** 2) for size in sizes]) / each**2 for each in shifts]
        fits.append(fit_noise([CanaryScores(each, sizes, 200, 0.2) for each in squares], mechanism))
    assert np.mean([not each.low < 1 < each.high for each in fits]) <= 0.02
    assert np.median([each.ratio for each in fits]) == pytest.approx(1, abs=0.04)


class Deaf(torch.nn.Linear):
    def __init__(self, n_features):
        super().__init__(n_features, 1)

    def forward(self, x):
        return 0 * super().forward(x)


@pytest.mark.parametrize(
    ("privacy", "settings", "reason"),
    [
        ({"trust": "central"}, {"dataset": fedsim.Arrays(X[:, :1], X[:, 0] > 0), "rounds": 1}, "more rounds"),
        ({}, {"model": Deaf}, "moved no weight"),
        ({"epsilon": "inf"}, {}, "nothing to object to"),
    ],
)
def test_an_audit_that_could_not_have_objected_is_undecided(audited, privacy, settings, reason):
    found = finding(audited(privacy, **settings))
    assert found.verdict == "undecided" and reason in found.text


@pytest.mark.parametrize(("lower", "verdict"), [(0.2, "undecided"), (1.2, "refuted")])
def test_a_run_from_before_the_fit_can_be_refuted_but_not_cleared(audited, lower, verdict):
    run = audited(rounds=1)
    del run.privacy["epsilon_estimate"], run.privacy["audit"]["fit"]
    run.privacy.update(upgraded_privacy(run.privacy), epsilon_lower_bound=lower)
    assert finding(run).verdict == verdict
