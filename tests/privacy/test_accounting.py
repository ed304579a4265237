import math

import numpy as np
import pytest
from scipy.stats import norm

from fedsim import Privacy
from fedsim.federation.sampling import Cohorts
from fedsim.privacy.accounting import Releases, epsilon_spent
from fedsim.privacy.calibration import calibrated
from fedsim.privacy.plan import Over, PrivacyPlan, SideBudget
from fedsim.privacy.steps import AddNoise

DELTA = 1e-5


def plan_for(clients=((600, 20),), batch_size=None, side=None, client_rate=1.0, **privacy):
    settings = Privacy(**{"mechanism": "gaussian", "clip": 1.0, **privacy})
    plan = PrivacyPlan(settings=settings, batch_size=batch_size, side=side or {}, client_rate=client_rate)
    return calibrated(plan, clients)


def gaussian_delta(mu, epsilon):
    """Balle and Wang 2018, theorem 8."""
    return norm.cdf(mu / 2 - epsilon / mu) - math.exp(epsilon + norm.logcdf(-mu / 2 - epsilon / mu))


@pytest.mark.parametrize(
    ("epsilon", "basic", "really", "tight", "laplace"),
    [
        (1, 108.561, 0.1295, 16.6839, 0.769),
        (5, 21.712, 0.7493, 3.9886, 4.319),
        (10, 10.856, 1.6066, 2.2356, 9.106),
        (20, 5.428, 3.5028, 1.2971, 19.106),
        (30, 3.619, 5.6040, 0.9603, 29.106),
    ],
)
def test_reference_values_for_twenty_turns(epsilon, basic, really, tight, laplace):
    thesis = plan_for(epsilon=epsilon, accounting="basic")
    assert thesis.multiplier == pytest.approx(basic, abs=1e-3)
    assert thesis.epsilon(600, 20) == pytest.approx(really, abs=1e-4)
    assert plan_for(epsilon=epsilon).multiplier == pytest.approx(tight, abs=1e-4)
    thesis = plan_for(epsilon=epsilon, accounting="basic", mechanism="laplace")
    assert thesis.multiplier == pytest.approx(20 / epsilon)
    assert thesis.epsilon(600, 20) == pytest.approx(laplace, abs=2e-3)


@pytest.mark.parametrize("mechanism", ["gaussian", "laplace"])
@pytest.mark.parametrize("batch_size", [None, 60])
@pytest.mark.parametrize("epsilon", [0.01, 3, 800, 1000])
def test_tight_spends_nearly_all_and_never_more(mechanism, batch_size, epsilon):
    plan = plan_for(epsilon=epsilon, mechanism=mechanism, batch_size=batch_size)
    assert 0.98 * epsilon <= plan.epsilon(600, 20) <= epsilon


@pytest.mark.parametrize("epsilon", [0.01, 1, 1000])
def test_gaussian_noise_meets_the_closed_form(epsilon):
    mu = math.sqrt(20) / plan_for(epsilon=epsilon).multiplier
    assert gaussian_delta(mu, epsilon) == pytest.approx(DELTA, rel=2e-3)
    assert gaussian_delta(mu, epsilon) <= DELTA * (1 + 1e-6)


def test_one_laplace_release_meets_the_closed_form():
    spent = epsilon_spent("laplace", (Releases(0.5, 1),), 0.01, True)
    assert spent == pytest.approx(2 + 2 * math.log(1 - 0.01), rel=1e-3)


def test_basic_adds_noise_where_its_formula_gives_too_little():
    plan = plan_for(clients=[(600, 1)], epsilon=20, accounting="basic")
    assert plan.multiplier > math.sqrt(2 * math.log(1.25 / DELTA)) / 20
    assert 19.9 < plan.epsilon(600, 1) <= 20


def test_the_neighbouring_relation_decides_epsilon():
    assert epsilon_spent("gaussian", (Releases(4, 100, 0.1),), DELTA, False) == pytest.approx(0.98, abs=0.01)
    assert epsilon_spent("gaussian", (Releases(2, 100, 0.1),), DELTA, True) == pytest.approx(1.99, abs=0.01)


def test_sampled_clients_agree_with_opacus():
    from opacus.accountants import PRVAccountant

    plan = plan_for(clients=[(50, 40)], epsilon=3, unit="client", trust="central", client_rate=0.2)
    oracle = PRVAccountant()
    oracle.history = [(plan.multiplier, 0.2, 40)]
    assert oracle.get_epsilon(DELTA) == pytest.approx(3, abs=0.02)


UNEQUAL = [(40, 3), (700, 9), (150, 9), (5000, 2), (90, 0)]


@pytest.mark.parametrize("mechanism", ["gaussian", "laplace"])
def test_under_local_trust_each_client_spends_its_whole_budget(mechanism):
    plan = plan_for(clients=UNEQUAL, epsilon=2, batch_size=50, mechanism=mechanism)
    *spent, idle = [plan.for_client(*client).epsilon(*client) for client in UNEQUAL]
    assert all(0.99 * 2 <= each <= 2 for each in spent)
    assert idle == 0
    with pytest.raises(ValueError, match="for_client"):
        plan.epsilon(5000, 2)


def test_each_clients_noise_meets_the_closed_form_for_its_own_turns():
    plan = plan_for(clients=UNEQUAL, epsilon=2)
    for rows, turns in UNEQUAL[:-1]:
        mu = math.sqrt(turns) / plan.for_client(rows, turns).multiplier
        assert gaussian_delta(mu, 2) <= DELTA * (1 + 1e-6) < gaussian_delta(mu, 0.99 * 2)


@pytest.mark.parametrize(
    "privacy",
    [{"epsilon": 2, "accounting": "basic"}, {"noise_multiplier": 3}, {"epsilon": 2, "trust": "central"}],
)
def test_elsewhere_all_clients_have_one_multiplier(privacy):
    plan = plan_for(clients=UNEQUAL, batch_size=50, **privacy)
    assert {plan.for_client(*client).multiplier for client in UNEQUAL} == {plan.multiplier}
    assert max(plan.epsilon(*client) for client in UNEQUAL) <= privacy.get("epsilon", math.inf)


def test_a_thousand_clients_take_few_calls_of_the_accountant():
    clients = [(rows, 5) for rows in range(1, 1001)]
    before = epsilon_spent.cache_info().misses
    assert len(plan_for(clients=clients, epsilon=1.5, batch_size=64).client_multipliers) == 16
    assert epsilon_spent.cache_info().misses - before < 3 * 16


@pytest.mark.parametrize("replies", [2, 4])
@pytest.mark.parametrize("unit", ["record", "client"])
def test_a_client_that_subtracts_its_own_share_still_faces_the_whole_noise(replies, unit):
    settings = Privacy(mechanism="gaussian", epsilon=1, clip=1, trust="secagg", unit=unit)
    plan = calibrated(PrivacyPlan(settings=settings, least_replies=replies), [(600, 20)])
    share = plan.steps(600, replies)[0].transforms[-1].mechanism.scale
    mu = 2 * math.sqrt(20) / (share * math.sqrt(replies - 1))
    assert gaussian_delta(mu, 1) == pytest.approx(DELTA, rel=2e-3)


def test_a_plan_that_only_clips_adds_no_noise_and_promises_nothing():
    plan = plan_for(epsilon=1, clip=0.3).clipping_only()
    sgd = plan.steps(600, 4)[0].sgd
    assert (sgd.clip, sgd.scale, plan.epsilon(600, 20)) == (0.3, 0, math.inf)


def test_statistics_and_importance_are_paid_from_the_same_budget():
    plan = plan_for(epsilon=2, side={"statistics": SideBudget(2, 0.42), "importance": SideBudget(1, 0.3)})
    sides = plan.side_multipliers
    mu = math.sqrt(20 / plan.multiplier**2 + 2 / sides["statistics"] ** 2 + 1 / sides["importance"] ** 2)
    assert gaussian_delta(mu, 2) == pytest.approx(DELTA, rel=2e-3)
    assert plan.side_release("statistics", l2=3, l1=7, mean_rows=9).client_noise.scale == pytest.approx(
        3 * sides["statistics"]
    )


@pytest.mark.parametrize(
    ("unit", "trust", "sensitivity"),
    [("record", "local", 2), ("record", "central", 2), ("client", "local", 2), ("client", "central", 1)],
)
def test_noise_is_added_in_exactly_one_place(unit, trust, sensitivity):
    plan = plan_for(noise_multiplier=3, clip=0.5, unit=unit, trust=trust)
    client, server = plan.steps(most_rows=600, expected_replies=4)
    noising = [each.mechanism for each in client.transforms if isinstance(each, AddNoise)]
    places = (client.sgd, *noising, server.mean and server.mean.mechanism)
    scales = [place.scale for place in places if place and place.scale]
    assert scales == [3 * 0.5 * sensitivity]


@pytest.mark.parametrize("seed", range(5))
def test_cohorts_keep_their_size_and_their_budgets(seed):
    draws = np.random.default_rng(seed)
    clients, share, dropout = int(draws.integers(2, 40)), draws.uniform(0.1, 1), draws.uniform(0, 0.6)
    for sampling in ("turn", "random"):
        cohorts = Cohorts(clients=clients, participation=share, sampling=sampling, dropout=dropout, seed=seed)
        lost = []
        for server_round in range(1, 301):
            asked, absent = cohorts.asked(server_round), cohorts.absent(server_round)
            assert len(set(asked)) == cohorts.size
            assert absent <= set(asked)
            assert len(asked) - len(absent) >= cohorts.least_replies
            lost.append(len(absent))
        assert np.mean(lost) == pytest.approx(dropout * cohorts.size, abs=0.1)
        assert cohorts.budgets(300).sum() == 300 * cohorts.size


def test_a_fifth_in_turn_gives_each_client_twenty_turns():
    assert set(Cohorts(clients=100, participation=0.2).budgets(100)) == {20}


@pytest.mark.parametrize("rate", [1.0, 0.1])
def test_laplace_noise_too_faint_for_the_accountant_gets_the_sum_of_the_releases(rate):
    spent = epsilon_spent("laplace", (Releases(0.001, 60, rate),), 1e-5, True)
    assert spent == pytest.approx(60 * (1000 + math.log(rate)))


@pytest.mark.parametrize("mechanism", ["gaussian", "laplace"])
def test_test_rows_have_an_epsilon_of_their_own_and_a_sum_over_all_rows_is_charged_to_both(mechanism):
    table = {"table": SideBudget(1, 0.4, over=Over.ALL)}
    tests = {"scores": SideBudget(1, 3, over=Over.TEST), "range": SideBudget(2, 1, over=Over.TEST)}
    plan, untested = (plan_for(epsilon=2, mechanism=mechanism, side=side) for side in (table | tests, table))
    assert plan.multiplier == untested.multiplier > plan_for(epsilon=2, mechanism=mechanism).multiplier
    power = 2 if mechanism == "gaussian" else 1
    costs = {kind: plan.side_counts[kind] / each**power for kind, each in plan.side_multipliers.items()}
    assert costs["scores"] == pytest.approx(3**power * costs["range"])
    if mechanism == "gaussian":
        assert gaussian_delta(math.sqrt(sum(costs.values())), 2) == pytest.approx(DELTA, rel=1e-3)
    else:
        assert sum(costs.values()) == pytest.approx(2, rel=1e-4)
    assert 1.99 < min(plan.epsilons(600, 20).values()) <= plan.epsilon(600, 20) <= 2
