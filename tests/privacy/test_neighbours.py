"""ε for a zeroed row, in place of a replaced one."""

import math

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import fedsim
from fedsim import Privacy
from fedsim.clients.centring import RowSums
from fedsim.clients.explanations import ImportanceShares
from fedsim.clients.local_data import LocalData
from fedsim.clients.private_scaling import NumberHistograms
from fedsim.explain.attributions import Attributions
from fedsim.explain.private_importance import L1_BOUND, L2_BOUND, importance_shares
from fedsim.privacy.calibration import calibrated
from fedsim.privacy.plan import PrivacyPlan, SideBudget
from fedsim.tasks.classification import Classification
from fedsim.types import Rows

DELTA = 1e-5
SIDES = {NumberHistograms: 2, ImportanceShares: 1}


def plan_for(batch_size=None, side_counts=None, **privacy):
    settings = Privacy(**{"mechanism": "gaussian", "clip": 1.0, "epsilon": 1, **privacy})
    side = {
        query.budget_key(): SideBudget(
            count, query.shares[settings.mechanism], query.zeroed[settings.mechanism]
        )
        for query, count in (side_counts or {}).items()
    }
    plan = PrivacyPlan(settings=settings, batch_size=batch_size, side=side)
    return calibrated(plan, [(600, 20)])


def gaussian_delta(mu, epsilon):
    return stats.norm.cdf(mu / 2 - epsilon / mu) - math.exp(epsilon) * stats.norm.cdf(-mu / 2 - epsilon / mu)


def test_replace_one_at_one_is_zero_out_at_less_than_half():
    assert plan_for().epsilon(600, 20, replaced=False) == pytest.approx(0.47, abs=0.005)


@pytest.mark.parametrize("neighbours", ["replace", "zero_out"])
def test_both_epsilons_meet_the_closed_form_for_the_noise_that_is_handed_out(neighbours):
    plan, columns = plan_for(side_counts=SIDES, neighbours=neighbours), 9
    sums = plan.steps(600, 4)[0].sgd.scale
    counts = plan.side_release("statistics", math.sqrt(2 * columns), 2 * columns, 1).client_noise.scale
    shares = plan.side_release("importance", L2_BOUND, L1_BOUND, 1).client_noise.scale
    # A replaced row takes a count from one bin and gives it to another. A zeroed one only takes it.
    for replaced, (gradient, bins) in ((True, (2, 2)), (False, (1, 1))):
        mu = math.sqrt(20 * gradient**2 / sums**2 + 2 * bins * columns / counts**2 + bins / shares**2)
        assert gaussian_delta(mu, plan.epsilon(600, 20, replaced=replaced)) == pytest.approx(DELTA, rel=1e-3)
    assert plan.epsilon(600, 20) == plan.epsilon(600, 20, replaced=neighbours == "replace")
    assert plan.epsilon(600, 20) == pytest.approx(1, rel=1e-4)


@pytest.mark.parametrize(("mechanism", "order"), [("gaussian", 2), ("laplace", 1)])
def test_under_zero_out_a_side_releases_noise_is_sized_for_the_worst_row(mechanism, order):
    plan = plan_for(side_counts=SIDES, neighbours="zero_out", mechanism=mechanism)
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(40, 5))).add_prefix("x").assign(y=[0, 1] * 20)
    dataset = fedsim.Table(table, target="y").load(0, None)
    histograms, row = NumberHistograms(list(dataset.features)), dataset.raw_rows(np.arange(1))
    counts = histograms.run(LocalData(0, 0, 0, row, row, table=dataset.preparation), None)
    one_cause = Attributions(np.eye(1, 5), np.zeros(1), np.zeros(1))
    rows = Rows(np.ones((1, 5)), np.zeros(1), np.zeros(1))
    shares = importance_shares(lambda *_: one_cause, rows, 1, np.asarray, np.random.default_rng(0))
    worst = {"statistics": (counts, histograms.sensitivity()), "importance": (shares, (L2_BOUND, L1_BOUND))}
    for kind, (added, bounds) in worst.items():
        scale = plan.side_release(kind, *bounds, 1).client_noise.scale
        assert scale == pytest.approx(plan.side_multipliers[kind] * np.linalg.norm(added.ravel(), order))


@pytest.mark.parametrize(("mechanism", "order"), [("gaussian", 2), ("laplace", 1)])
def test_under_zero_out_both_of_centrings_sums_have_the_noise_for_a_far_row(mechanism, order):
    plan = plan_for(side_counts={RowSums: 2}, neighbours="zero_out", mechanism=mechanism)
    row, used = Rows(np.full((1, 9), 1e3), np.ones(1, int), np.zeros(1)), []
    for sums in (RowSums(4), RowSums(4, np.zeros(9))):
        added = sums.run(LocalData(0, 0, 0, row, row, task=Classification(("a", "b", "c"))), None)
        scale = plan.side_release("centring", *sums.sensitivity(), 1).client_noise.scale
        used.append(plan.side_multipliers["centring"] * np.linalg.norm(added, order) / scale)
    assert max(used) == pytest.approx(1)


def test_zero_out_with_poisson_batches_agrees_with_opacus():
    from opacus.accountants import PRVAccountant

    plan, oracle = plan_for(batch_size=60, epsilon=3), PRVAccountant()
    oracle.history = [(plan.steps(600, 4)[0].sgd.scale, 0.1, 200)]
    assert plan.epsilon(600, 20, replaced=False) == pytest.approx(oracle.get_epsilon(DELTA), abs=0.02)


def test_zero_out_is_for_records_and_says_so(study):
    run = study(privacy=Privacy(epsilon=1, unit="client", neighbours="zero_out"), rounds=1)
    assert run.privacy["neighbouring"] == "replace-one"
    assert any("privacy.neighbours has no effect" in each for each in run.summary["notices"])
