"""The lifetime budget, against accountants that share no code with it."""

import math

import dp_accounting as dp
import numpy as np
import pytest
from dp_accounting.pld import privacy_loss_distribution as pld
from scipy import integrate, stats

from fedsim.privacy import renyi
from fedsim.privacy.accounting import Releases
from fedsim.privacy.calibration import calibrated
from fedsim.privacy.lifetime import Cost, Lifetime, study_cost
from fedsim.privacy.plan import Over, PrivacyPlan, SideBudget
from fedsim.privacy.settings import Privacy

UNUSED = Lifetime(10, 1e-4)


def gaussian_study(epsilon, delta=1e-5):
    release = Releases(dp.get_sigma_gaussian(epsilon, delta), 1)
    return Cost(epsilon, delta, renyi.divergences("gaussian", [release]))


def filled(lifetime, cost):
    while (charged := lifetime.after(cost)) is not None:
        lifetime = charged
    return lifetime


def exact_epsilon(mechanism, releases, delta):
    """Compose privacy loss distributions, which is exact up to their grid."""
    total = pld.identity(1e-3)
    for release in releases:
        options = {"sampling_prob": release.rate, "value_discretization_interval": 1e-3}
        if mechanism == "laplace":
            loss = pld.from_laplace_mechanism(release.multiplier, **options)
        else:
            replaced = dp.NeighboringRelation.REPLACE_ONE
            loss = pld.from_gaussian_mechanism(
                2 * release.multiplier, **options, neighboring_relation=replaced
            )
        total = total.compose(loss.self_compose(release.count))
    return total.get_epsilon_for_delta(delta)


@pytest.mark.parametrize(("epsilon", "studies"), [(1, 58), (2, 16), (3, 8), (5, 3), (10, 1)])
def test_the_default_budget_buys_what_the_manual_says_and_a_renyi_accountant_agrees(epsilon, studies):
    lifetime = filled(UNUSED, gaussian_study(epsilon))
    assert len(lifetime.charged) == studies
    accountant = dp.rdp.RdpAccountant()
    event = dp.GaussianDpEvent(dp.get_sigma_gaussian(epsilon, 1e-5))
    independent = accountant.compose(event, studies).get_epsilon(1e-4)
    assert independent <= 10 < accountant.compose(event).get_epsilon(1e-4)
    if studies > 1:
        assert lifetime.spent[:2] == pytest.approx((independent, 1e-4), rel=0.01)


@pytest.mark.parametrize(
    ("mechanism", "batch_size", "least_studies"),
    [("gaussian", None, 8), ("gaussian", 64, 7), ("gaussian", 4, 7), ("laplace", None, 5)],
)
def test_planned_studies_fill_the_budget_and_never_overdraw_it(mechanism, batch_size, least_studies):
    settings = Privacy(mechanism=mechanism, epsilon=3, clip=1.0)
    plan = PrivacyPlan(settings=settings, batch_size=batch_size, side={"sums": SideBudget(2, 0.2)})
    plan = calibrated(plan, [(1000, 20)])
    lifetime = filled(UNUSED, study_cost([(plan, 1000, 20)]))
    studies = len(lifetime.charged)
    releases = plan.releases(1000, 20, replaced=True)[Over.TRAINING]
    repeated = [Releases(release.multiplier, release.count * studies, release.rate) for release in releases]
    assert studies >= least_studies
    assert 0.85 * lifetime.spent.epsilon < exact_epsilon(mechanism, repeated, 1e-4) <= lifetime.spent.epsilon
    assert lifetime.spent.epsilon <= 10


@pytest.mark.parametrize(("multiplier", "rate"), [(0.4, 0.01), (1.0, 0.2), (3.0, 0.5)])
def test_a_sampled_release_has_the_divergence_that_quadrature_gives(multiplier, rate):
    def density(x, row):
        return (1 - rate) * stats.norm.pdf(x) + rate * stats.norm.pdf(x - row / (2 * multiplier))

    divergences = renyi.divergences("gaussian", [Releases(multiplier, 1, rate)])
    for place in (8, 20, 24):
        order = renyi.ORDERS[place]
        moment, _ = integrate.quad(
            lambda x, order=order: density(x, -1) * (density(x, 1) / density(x, -1)) ** order, -15, 25
        )
        assert divergences[place] == pytest.approx(math.log(moment) / (order - 1), rel=1e-4)


@pytest.mark.parametrize("over", list(Over))
def test_a_fold_costs_the_dearer_of_its_training_rows_and_its_test_rows(over):
    plan = PrivacyPlan(
        settings=Privacy(mechanism="gaussian", epsilon=3, clip=1.0),
        multiplier=4.0,
        side={"sums": SideBudget(3, 0.2, over=over), "scores": SideBudget(1, 1, over=Over.TEST)},
        side_multipliers={"sums": 2.0, "scores": 2.0},
    )
    rounds, sums, scores = 8 / 16, 3 / 4, 1 / 4
    precision = {Over.TRAINING: rounds + sums, Over.TEST: scores + sums, Over.ALL: rounds + sums}[over]
    cost = study_cost([(plan, 100, 8)] * 2)
    assert cost.divergences == pytest.approx(2 * renyi.ORDERS * precision / 2)
    assert cost[:2] == pytest.approx((2 * dp.get_epsilon_gaussian(precision**-0.5, 1e-5), 2e-5))


def test_any_sequence_that_is_admitted_stays_within_the_budget():
    draws = np.random.default_rng(0)
    for _ in range(30):
        lifetime = Lifetime(draws.uniform(1, 20), 10 ** draws.uniform(-5, -3))
        precision = 0.0
        for epsilon in draws.uniform(0.2, lifetime.epsilon, 12) * draws.choice([0.3, 1]):
            if (charged := lifetime.after(gaussian_study(epsilon))) is not None:
                assert charged.used > lifetime.used
                lifetime, precision = charged, precision + dp.get_sigma_gaussian(epsilon, 1e-5) ** -2
        spent = lifetime.spent
        assert dp.get_epsilon_gaussian(precision**-0.5, spent.delta) <= spent.epsilon * (1 + 1e-6)
        assert spent.epsilon <= lifetime.epsilon and spent.delta <= lifetime.delta * (1 + 1e-6)


def test_a_study_is_added_only_before_the_filter_has_begun():
    whole = Lifetime(3, 1e-5).after(gaussian_study(3))
    assert whole.charged[0].divergences is None and whole.used == 1
    assert whole.after(gaussian_study(0.01)) is None

    earlier = UNUSED.after(Cost(3, 1e-5))
    assert len(filled(earlier, gaussian_study(3)).charged) == 1 + 4
    assert UNUSED.after(gaussian_study(1)).after(Cost(3, 1e-5)) is None


@pytest.mark.parametrize(
    ("epsilon", "delta", "admits"), [(0, 1e-4, False), (10, 0, False), (math.inf, 0, True)]
)
def test_a_limit_of_zero_admits_nothing_and_an_infinite_one_all(epsilon, delta, admits):
    lifetime = Lifetime(epsilon, delta)
    assert lifetime.used == 0 and lifetime.spent[:2] == (0, 0)
    assert (lifetime.after(gaussian_study(1)) is not None) == admits
