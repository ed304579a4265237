"""Rényi divergences of noised releases, and the ε that they amount to. lifetime.py keeps a budget in them."""

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from fedsim.privacy.accounting import Releases

ORDERS = 1 + 2.0 ** (np.arange(-16, 41) / 4)
"""From 1.06 to 1,025. Ledgers store a study's divergence at each, so they must not change."""
_TAIL_SDS, _POINTS_PER_SD, _MOST_POINTS = 12, 8, 100_000


def divergences(mechanism: str, releases: Iterable["Releases"]) -> np.ndarray:
    """Bound the Rényi divergence of all `releases` together at each of the `ORDERS`, for replacing a row."""
    of_one = _gaussian if mechanism == "gaussian" else _laplace
    total = np.zeros(len(ORDERS))
    for release in releases:
        if release.count:
            total += release.count * of_one(release.multiplier, release.rate)
    return total


def epsilon_offsets(delta: float) -> np.ndarray:
    """Compute what a divergence of each order is raised by, to give an ε (Canonne et al., 2020)."""
    if delta <= 0:
        return np.full(len(ORDERS), math.inf)
    return np.asarray(np.log1p(-1 / ORDERS) - np.log(delta * ORDERS) / (ORDERS - 1))


def _gaussian(multiplier: float, rate: float) -> np.ndarray:
    unsampled = ORDERS / (2 * multiplier**2)
    if rate == 1:
        return unsampled
    return np.minimum(unsampled, [_sampled_gaussian(order, 0.5 / multiplier, rate) for order in ORDERS])


def _sampled_gaussian(order: float, shift: float, rate: float) -> float:
    """Integrate the divergence between a Poisson sample's noised sums, if a row adds +`shift` or -`shift`.

    That is the pair by which dp-accounting counts the replacing of a row. Its Rényi accountant lacks it.
    """
    highest = 2 * order * shift + _TAIL_SDS
    step = 1 / (_POINTS_PER_SD * max(1, shift))
    if highest / step > _MOST_POINTS:  # With so little noise, sampling gains next to nothing.
        return math.inf
    x = np.arange(-_TAIL_SDS - shift, highest, step)
    raised, lowered = (
        np.logaddexp(math.log1p(-rate), math.log(rate) + moved * x - shift**2 / 2)
        for moved in (shift, -shift)
    )
    density = math.log(step) - (x**2 + math.log(2 * math.pi)) / 2
    log_moment = float(np.logaddexp.reduce(density + order * raised + (1 - order) * lowered))
    return max(0.0, log_moment / (order - 1))


def _laplace(multiplier: float, rate: float) -> np.ndarray:
    """Bound a release by randomised response with its pure ε, which no mechanism of that ε exceeds."""
    epsilon = 1 / multiplier + math.log(rate + (1 - rate) * math.exp(-1 / multiplier))
    moment = np.logaddexp(ORDERS * epsilon, (1 - ORDERS) * epsilon) - np.logaddexp(epsilon, 0)
    return np.asarray(moment / (ORDERS - 1))
