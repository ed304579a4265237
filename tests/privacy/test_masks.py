"""Pairwise masks show the exact total of all sites, and nothing of fewer."""

import itertools
from fractions import Fraction

import numpy as np
import pytest
from scipy import stats

from fedsim.errors import TrainingError
from fedsim.privacy.masks import Masks, MasksRemain, total_of


def masks_of(site, sites, context=b"request"):
    secrets = {peer: bytes(sorted([site, peer])) * 16 for peer in range(sites) if peer != site}
    return Masks(site, secrets, context)


@pytest.mark.parametrize("sites", [2, 3, 7])
def test_the_total_is_that_of_exact_arithmetic(sites):
    draws = np.random.default_rng(sites)
    numbers = draws.integers(-(2**30), 2**30, (sites, 300)) * 2.0 ** draws.integers(-64, 28, 300)
    numbers[:, :4] = [0, -1, 1 - 2.0**-53, -(2.0**-64)]
    numbers[:2, 4] = 2.0**58, -(2.0**58)
    sent = [masks_of(site, sites).hide([own.reshape(3, 100), own[0]]) for site, own in enumerate(numbers)]
    total, scalar = total_of(sent)
    assert total.shape == (3, 100) and scalar.shape == () and scalar == 0
    assert total.ravel().tolist() == [float(sum(map(Fraction, column))) for column in numbers.T]


def test_fewer_sites_or_another_context_give_uniform_noise():
    zeros = [np.zeros(5000)]
    sent = [masks_of(site, 4).hide(zeros) for site in range(4)]
    parts = [part for size in (1, 2, 3) for part in itertools.combinations(sent, size)]
    for part in [*parts, [*sent[:3], masks_of(3, 4, b"another").hide(zeros)]]:
        with pytest.raises(MasksRemain):
            total_of(part)
        words = np.sum([reply["words"] for reply in part], axis=0)
        assert stats.chisquare(np.bincount(words.view(np.uint8).ravel(), minlength=256)).pvalue > 1e-4


@pytest.mark.parametrize("number", [np.nan, np.inf, -(2.0**62)])
def test_a_number_that_could_wrap_around_is_refused(number):
    with pytest.raises(TrainingError, match="too large"):
        masks_of(0, 3).hide([np.array([number])])
