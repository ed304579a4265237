"""The noise of real sites lies on a public grid."""

import math

import numpy as np
import pytest
from dp_accounting.pld import privacy_loss_distribution as losses
from scipy import stats

from fedsim import Privacy
from fedsim.privacy import discrete
from fedsim.privacy.calibration import calibrated
from fedsim.privacy.plan import PrivacyPlan, SideBudget

DRAWS = 400_000


def site_plan(**privacy):
    settings = Privacy(**{"mechanism": "gaussian", "epsilon": 1, "clip": 1, "half_weight": 0, **privacy})
    plan = PrivacyPlan(
        settings=settings, at_sites=True, unconfirmed=4, least_replies=4, side={"target": SideBudget(1, 0.2)}
    )
    return calibrated(plan, [(100, 10)])


def released(mechanism, count, at_sites=True, draws=DRAWS):
    """So many releases of a count, as bins of one histogram; and the grid's step for them."""
    plan = site_plan(mechanism=mechanism)
    release = PrivacyPlan(**vars(plan) | {"at_sites": at_sites}).side_release("target", 2**0.5, 2, 100)
    noise = release.client_noise
    values = release.at_client(np.full(draws, float(count)), 100, np.random.default_rng(0))
    return values, noise, discrete.grid_step(noise.scale, (2, 2**0.5)[noise.order - 1], draws, noise.order)


def impossible_for(count, values):
    """Those to which no floating-point noise takes this count: Mironov's test."""
    return np.sum(count + (values - count) != values)


@pytest.mark.parametrize(("mechanism", "law"), [("gaussian", stats.norm), ("laplace", stats.laplace)])
def test_no_released_count_is_impossible_for_its_neighbour(mechanism, law):
    values, noise, step = released(mechanism, 0, draws=DRAWS if mechanism == "gaussian" else DRAWS // 10)
    assert not impossible_for(1, values)
    # The neighbour is a whole number of steps away, and its noise can be any whole number of steps.
    assert not np.any(values % step) and 1 % step == 0
    assert np.mean(values / step % 2) == pytest.approx(0.5, abs=0.015)
    assert stats.kstest(values / noise.scale, law.cdf).pvalue > 1e-7


def test_floating_point_noise_fails_that_test():
    assert impossible_for(1, released("gaussian", 0, at_sites=False)[0]) > 1000


@pytest.mark.parametrize("order", [1, 2])
def test_rounding_adds_at_most_half_the_margin_to_the_sensitivity(order, monkeypatch):
    monkeypatch.setattr(discrete, "add_whole_noise", lambda steps, scale, order: steps)
    draws = np.random.default_rng(order)
    for size in (1, 7, 3000):
        sensitivity, scale = 10 ** draws.uniform(-6, 6), 10 ** draws.uniform(-3, 4)
        step = discrete.grid_step(scale * sensitivity, sensitivity, size, order)
        total = (draws.integers(-1000, 1000, size) + 0.4999) * step
        moved = total + sensitivity / size ** (1 / order)
        ours, theirs = (
            discrete.noised_on_grid(each, scale * sensitivity, sensitivity, order) for each in (total, moved)
        )
        assert np.linalg.norm(ours - theirs, order) <= sensitivity * (1 + discrete.MARGIN / 2)


def test_discrete_noise_spends_no_more_than_the_accountant_states(monkeypatch):
    """By dp-accounting's own account of discrete noise, on a grid that is coarse enough for it."""
    asked = []
    monkeypatch.setattr(discrete, "MARGIN", 2.0**-5)
    monkeypatch.setattr(discrete, "_FEWEST_STEPS_IN_SCALE", 2.0**8)
    monkeypatch.setattr(discrete, "add_whole_noise", lambda steps, scale, _: asked.append(scale) or steps)
    for order in (1, 2):
        discrete.noised_on_grid(np.zeros(1), 4.0, 1.0, order)
        widest = math.floor(1 / discrete.grid_step(4.0, 1.0, 1, order)) + 1
        if order == 1:
            stated = losses.from_laplace_mechanism(4.0)
            spent = losses.from_discrete_laplace_mechanism(1 / asked[-1], widest)
        else:
            stated = losses.from_gaussian_mechanism(4.0)
            spent = losses.from_discrete_gaussian_mechanism(asked[-1], widest)
        spent, stated = (each.self_compose(20).get_epsilon_for_delta(1e-5) for each in (spent, stated))
        assert 0.95 * stated < spent <= stated


def test_a_site_adds_the_whole_noise_until_it_has_confirmed_the_roster():
    plan = site_plan(trust="secagg")
    [add_noise] = plan.steps(100, 4)[0].transforms
    assert add_noise.mechanism.scale == 2 * plan.multiplier
    [share] = PrivacyPlan(**vars(plan) | {"unconfirmed": 0}).steps(100, 4)[0].transforms
    assert share.mechanism.scale == pytest.approx(2 * plan.multiplier / math.sqrt(3))
