from dataclasses import replace

import numpy as np
import pytest

from fedsim import Privacy
from fedsim.privacy.audit import best_bound, epsilon_lower_bound, membership_roc
from fedsim.privacy.mechanism import Mechanism


def test_without_delta_the_bound_is_clopper_pearson():
    from scipy.stats import beta

    low = beta.ppf(0.05, 75, 26)
    assert epsilon_lower_bound(100, 100, 75, 0, 0.05) == pytest.approx(np.log(low / (1 - low)), abs=1e-6)
    assert 0 < epsilon_lower_bound(1000, 100, 75, 1e-4, 0.05) < epsilon_lower_bound(1000, 100, 75, 0, 0.05)


def test_randomised_response_is_refuted_at_most_one_time_in_twenty():
    draws = np.random.default_rng(0)
    bounds = []
    for _ in range(100):
        coins = draws.random(400) < 0.5
        told = np.where(draws.random(400) < np.e / (1 + np.e), coins, ~coins)
        bounds.append(best_bound(coins, told + draws.random(400) / 2, 1e-5).epsilon)
    assert np.mean(np.array(bounds) > 1) <= 0.05
    assert np.median(bounds) > 0.6


def test_the_attack_reports_only_rates_that_it_can_measure():
    facts, fpr, tpr = membership_roc(np.arange(200.0) + 100, np.arange(200.0) + 0.5)
    assert facts["tpr_at"] == {"0.01": pytest.approx(0.51), "0.1": pytest.approx(0.6)}
    assert facts["auroc"] == pytest.approx(0.875, abs=0.005)
    assert (fpr[-1], tpr[-1]) == (1, 1)


def audited(study, **privacy):
    run = study(dataset="digits", model="logistic", rounds=5, privacy=Privacy(audit=True, **privacy))
    return run, run.privacy["epsilon_lower_bound"]


@pytest.mark.parametrize("trust", ["local", "central"])
@pytest.mark.parametrize("fault", [None, "no clipping", "a tenth of the noise"])
def test_the_audit_catches_planted_faults_and_clears_the_true_mechanism(study, monkeypatch, trust, fault):
    if fault == "no clipping":
        monkeypatch.setattr(Mechanism, "factors", lambda self, norms: np.ones_like(norms))
    elif fault:
        true = Mechanism.noised
        monkeypatch.setattr(
            Mechanism, "noised", lambda self, *rest: true(replace(self, scale=self.scale / 10), *rest)
        )
    run, bound = audited(study, epsilon=1, trust=trust)
    assert (bound > 1) == bool(fault)
    assert any("lower bound" in warning for warning in run.summary["warnings"]) == bool(fault)


def test_the_bound_shows_a_weak_guarantee_and_leaves_the_model_alone(study):
    run, bound = audited(study, epsilon=500)
    assert 1 < bound < 500
    assert {each["model"] for each in run.privacy["audit"]["membership"]} == {"private", "non-private"}
    plain = study(dataset="digits", model="logistic", rounds=5, privacy=Privacy(epsilon=500))
    assert run.history.equals(plain.history)


@pytest.mark.parametrize("trust", ["local", "central"])
def test_whole_clients_are_the_canaries_when_the_client_is_the_unit(study, trust):
    privacy = Privacy(epsilon=1000, unit="client", trust=trust, audit=True, clip=0.001)
    run = study(model="logistic", clients=60, rounds=1, privacy=privacy)
    assert run.privacy["audit"]["canaries"] == 60
    assert run.privacy["epsilon_lower_bound"] > 1
