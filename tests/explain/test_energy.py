from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from fedsim.stats.agreement import gini_correlation, rank_intervals
from fedsim.stats.energy import energy_verdict, shift_interval


def pairs_of(control, model):
    """From (folds, seeds, features), with half the squared distance, as cosine distance is."""
    one, other = np.transpose(list(combinations(range(control.shape[1]), 2)))

    def apart(a, b):
        return ((a[:, one] - b[:, other]) ** 2).sum(axis=-1).ravel() / 2

    return pd.DataFrame(
        {
            "second": np.tile(other, len(control)),
            "distance": (apart(control, model) + apart(model, control)) / 2,
            "control_floor": apart(control, control),
            "model_floor": apart(model, model),
        }
    )


def studies(subject, shift=0.0, scatter=1.0, features=3, folds=5, seeds=3, count=400):
    """The two models of a seed share a part of their error. The true shift is `shift`."""
    draws = np.random.default_rng(0)
    for _ in range(count):
        start, own, twin = draws.normal(size=(3, folds, seeds, features)) * np.sqrt(0.1 / features)
        model = start + scatter * twin + np.sqrt(2 * shift / features)
        yield energy_verdict(subject, pairs_of(start + own, model))


@pytest.mark.parametrize(("features", "folds", "seeds"), [(1, 5, 3), (10, 1, 5)])
@pytest.mark.parametrize("shift", [0, 0.05, 0.4])
def test_the_interval_holds_the_true_shift(shift, features, folds, seeds):
    found = pd.DataFrame(studies("federation", shift, 1, features, folds, seeds))
    assert found["effect"].mean() == pytest.approx(shift, abs=3 * found["effect"].sem())
    assert (found["low"] > shift).mean() < 0.075 and (found["high"] < shift).mean() < 0.075
    assert (found["verdict"] == "beyond").mean() > 0.9 or shift < 0.4


def test_noise_is_charged_with_the_scatter_that_it_adds():
    found = pd.DataFrame(studies("noise", scatter=3, count=200))
    assert found["effect"].mean() == pytest.approx(0.1 * (3**2 - 1) / 2, abs=3 * found["effect"].sem())
    assert (found["verdict"] == "beyond").mean() > 0.8
    assert (pd.DataFrame(studies("noise"))["low"] > 0).mean() < 0.075


def test_the_interval_ends_where_the_t_test_would_reject():
    low, high = shift_interval(0.3, 0.1, seeds=4, folds=2)
    for end, level in ((low, 0.975), (high, 0.95)):
        error = np.sqrt((0.1**2 / 6 + 4 * end * 0.1 / 4) / 2)
        assert abs(0.3 - end) / error == pytest.approx(stats.t.ppf(level, 2 * 3))


def table(excess):
    return pd.DataFrame(
        {"second": [1, 2, 2] * (len(excess) // 3), "control_floor": 0.2, "model_floor": 0.2}
    ).assign(distance=0.2 + np.array(excess))


def test_within_takes_evidence_and_an_open_case_names_the_fewest_seeds():
    assert energy_verdict("averaging", table([-0.002, 0, 0.002])).verdict == "within"
    small, tiny = (
        energy_verdict("averaging", table(size * np.array([0.9, 1, 1.1]))) for size in (0.02, 0.005)
    )
    assert tiny.low > 0 and (small.verdict, tiny.verdict) == ("beyond", "within")
    found = energy_verdict("averaging", table([-0.1, 0, 0.1]))
    highs = [shift_interval(0, 0.1, found.seeds_needed + more, 1)[1] for more in (-1, 0)]
    assert found.verdict == "undecided" and highs[1] < found.margin <= highs[0]


def test_a_fold_without_distances_is_left_out():
    whole = energy_verdict("averaging", table([0.3, 0.31, 0.32]))
    assert energy_verdict("averaging", table([0.3, 0.31, 0.32, 0, np.nan, 0])) == whole
    assert np.isnan(energy_verdict("averaging", table([np.nan] * 3)).effect)


def test_rank_intervals_hold_the_true_ranks_and_part_what_is_far_apart():
    draws, true = np.random.default_rng(0), np.array([9, 5.02, 5.01, 5, 1])
    found = [
        rank_intervals(pd.DataFrame(true + draws.normal(size=(8, 5)) / 2, columns=list("abcde")), ["a", "c"])
        for _ in range(100)
    ]
    assert all(each.loc["a", ["rank", "best", "worst"]].tolist() == [1, 1, 1] for each in found)
    assert np.mean([each.loc["c", ["best", "worst"]].tolist() == [2, 4] for each in found]) > 0.9


def test_a_direction_is_any_monotone_effect_and_is_not_lost_among_values_near_zero():
    x = np.linspace(-1, 1, 201)
    assert gini_correlation(x, -np.exp(5 * x)) == pytest.approx(-1)
    assert gini_correlation(x, x**2) == pytest.approx(0, abs=1e-9)
    rare = np.where(x > 0.9, 5, np.random.default_rng(0).normal(size=201) / 1000)
    assert gini_correlation(x, rare) > 0.99 and stats.spearmanr(x, rare).statistic < 0.3
    assert np.isnan([gini_correlation(0 * x, x), gini_correlation(x * np.nan, x)]).all()
