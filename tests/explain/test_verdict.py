from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from fedsim.analyses.explanations.floors import random_partition
from fedsim.stats.agreement import cosine_distance
from fedsim.stats.energy import energy_verdict, seed_verdict
from fedsim.stats.verdict import gap_shares, partition_verdict


def rate(verdicts, word="beyond"):
    return np.mean([each.verdict == word for each in verdicts])


def by_pair(by_seed):
    """For one fold, the mean of each two seeds' values."""
    return np.array([[(one + other) / 2 for one, other in combinations(by_seed, 2)]])


def model_studies(seeds, shift, studies, folds=1):
    rng = np.random.default_rng(0)
    one, other = np.transpose(list(combinations(range(seeds), 2)))

    def apart(first, second):
        return np.stack([cosine_distance(a[one], b[other]) for a, b in zip(first, second, strict=True)])

    for _ in range(studies):
        start, own, twin = 0.3 * rng.normal(size=(3, folds, seeds, 20))
        central, federated = 1 + start + own, 1 + start + twin + shift * (-1) ** np.arange(20)
        crossed = (apart(federated, central) + apart(central, federated)) / 2
        yield seed_verdict(crossed, apart(central, central), seeds)


def client_studies(factor, studies):
    draws = np.random.default_rng(0).chisquare(30, (studies, 10)) / 300
    return (partition_verdict(factor * each[0], each[1:]) for each in draws)


def test_false_alarms_come_at_about_the_stated_rate():
    assert 0.03 < rate(model_studies(3, 0, 1500)) < 0.07
    assert rate(model_studies(3, 0, 500, folds=5)) < 0.07
    assert 0.025 < rate(client_studies(1, 1500)) < 0.07


def test_planted_differences_are_found():
    for studies in (list(model_studies(4, 1.2, 200)), list(client_studies(3, 200))):
        assert rate(studies) > 0.9
        assert rate(studies, "within") == 0


def test_the_interval_is_a_t_interval_where_each_seed_adds_its_own_part():
    by_seed = np.array([0.1, 0.15, 0.22, 0.2])
    found = seed_verdict(0.2 + by_pair(by_seed), np.full((1, 6), 0.2), 4)
    assert (found.low, found.high) == pytest.approx(stats.ttest_1samp(by_seed, 0).confidence_interval(0.9))
    assert found.p_value == pytest.approx(stats.ttest_1samp(by_seed, 0, alternative="greater").pvalue)


def test_the_reported_models_get_the_verdict_that_the_same_distances_get_as_a_control():
    crossed, floors = np.random.default_rng(0).normal([[[0.25]], [[0.2]]], 0.03, (2, 5, 3))
    pairs = {"second": [1, 2, 2] * 5, "distance": crossed.ravel(), "control_floor": floors.ravel()}
    ours, theirs = (
        seed_verdict(crossed, floors, 3),
        energy_verdict("noise", pd.DataFrame(pairs).assign(model_floor=1)),
    )
    assert (ours.verdict, ours.low, ours.high) == (theirs.verdict, theirs.low, theirs.high)


def test_a_wide_interval_does_not_make_a_tiny_effect_count():
    floors = 0.03 * np.exp(0.09 * stats.zscore(np.arange(9), ddof=1))
    of_clients = partition_verdict(floors.mean() + 0.008, floors)
    of_models = seed_verdict(0.03 + by_pair([0.006, 0.008, 0.01]), np.full((1, 3), 0.03), 3)
    for found in (of_clients, of_models):
        assert 0 < found.low < found.effect < 0.01 < found.high
        assert found.verdict == "undecided"


def test_within_takes_evidence():
    floors, noise = np.full((1, 3), 0.2), by_pair([-1, 0, 1])
    assert seed_verdict(floors + 0.01 * noise, floors, 3).verdict == "within"
    assert seed_verdict(floors + 0.1 * noise, floors, 3).verdict == "undecided"


def test_the_seeds_asked_for_are_the_fewest_that_settle_it():
    def verdict(count):
        noise = by_pair(stats.zscore(np.arange(count), ddof=1))
        return seed_verdict(0.3 + 0.15 * noise, np.full_like(noise, 0.2), count)

    needed = 3 + verdict(3).more_needed
    assert [verdict(count).verdict for count in (needed - 1, needed)] == ["undecided", "beyond"]


def test_two_seeds_decide_nothing():
    found = seed_verdict(np.array([[0.9]]), np.array([[0.1]]), 2)
    assert (found.verdict, found.more_needed) == ("undecided", 1)


def test_only_the_excess_over_the_floor_is_shared_out():
    assert gap_shares(np.array([0.5, 0.2, 0.4]), np.array([0.6, 0.1, 0.1])) == pytest.approx([0, 0.25, 0.75])


def test_a_random_partition_keeps_sizes_and_groups():
    groups = np.arange(40) // 2
    clients = groups // 7
    assigned = random_partition(clients, groups, np.random.default_rng(0))
    assert (assigned[::2] == assigned[1::2]).all() and (assigned != clients).any()
    assert np.bincount(assigned).tolist() == [14, 14, 12]
