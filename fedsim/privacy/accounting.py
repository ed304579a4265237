"""From noise to ε and back, on dp-accounting."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import dp_accounting as dp
import scipy  # Its parts load on first use: scipy.optimize would cost every site 20 MB.

# The privacy loss is discretised, pessimistically, in steps of this share of ε.
_RESOLUTION = 2e-4
# With less noise the accountant overflows, so the releases' ε are added up.
_LEAST_LAPLACE_MULTIPLIER = 0.002

DeltaAt = Callable[[float], Any]
"""The δ that goes with an ε."""


@dataclass(frozen=True)
class Releases:
    """`count` noised sums, each of a secret Poisson sample; `multiplier` is noise over sensitivity."""

    multiplier: float
    count: int
    rate: float = 1.0


@lru_cache(maxsize=4096)
def epsilon_spent(mechanism: str, releases: tuple[Releases, ...], delta: float, replace_one: bool) -> float:
    """Compute an upper bound on the ε of all `releases` together, tight to about 0.1%."""
    releases = tuple(release for release in releases if release.count)
    if not releases:
        return 0.0
    if any(release.multiplier == 0 for release in releases):
        return math.inf
    if mechanism == "gaussian":
        precision = sum(release.count / release.multiplier**2 for release in releases)
        bound = float(dp.get_epsilon_gaussian(precision**-0.5, delta))
        if all(release.rate == 1 for release in releases):
            return bound
    else:
        bound = sum(
            release.count * _sampled_pure_epsilon(1 / release.multiplier, release.rate)
            for release in releases
        )
        if any(release.multiplier < _LEAST_LAPLACE_MULTIPLIER for release in releases):
            return bound
    while bound > 0:
        step = min(bound * _RESOLUTION, 1)
        delta_at = _composed(mechanism, releases, replace_one, step)
        coarse, bound = bound, _refine(delta_at, delta, bound)
        if bound > coarse / 3:
            break
    return bound


def _sampled_pure_epsilon(epsilon: float, rate: float) -> float:
    """Amplify a pure ε by Poisson sampling at this rate."""
    return epsilon + math.log(rate + (1 - rate) * math.exp(-epsilon))


def _composed(mechanism: str, releases: tuple[Releases, ...], replace_one: bool, step: float) -> DeltaAt:
    """Compose the releases in a PLD accountant, and return its δ as a function of ε."""
    # Under REPLACE_ONE the accountant wants noise over C, not over 2C. It has no Laplace there; its default
    # relation, with noise over 2C, bounds that case.
    paired = replace_one and mechanism == "gaussian"
    relation = dp.NeighboringRelation.REPLACE_ONE if paired else dp.NeighboringRelation.ADD_OR_REMOVE_ONE
    accountant = dp.pld.PLDAccountant(relation, value_discretization_interval=step)
    for release in releases:
        noise = release.multiplier * (2 if paired else 1)
        event = dp.GaussianDpEvent(noise) if mechanism == "gaussian" else dp.LaplaceDpEvent(noise)
        accountant.compose(
            event if release.rate == 1 else dp.PoissonSampledDpEvent(release.rate, event), release.count
        )
    return accountant.get_delta


def _refine(delta_at: DeltaAt, delta: float, bound: float) -> float:
    """Tighten a bound on ε with the privacy loss distribution."""

    # get_epsilon overflows near ε = 700, and get_delta does not.
    def excess(epsilon: float) -> float:
        return float(delta_at(epsilon)) - delta

    if not excess(bound) < 0:
        return bound
    if excess(0) <= 0:
        return 0.0
    tolerance = bound * 1e-8
    return min(bound, float(scipy.optimize.brentq(excess, 0, bound, xtol=tolerance)) + 2 * tolerance)


def least_multiplier(spend: Callable[[float], float], epsilon: float, guess: float) -> float:
    """Find the least noise multiplier for which `spend` stays within `epsilon`."""

    def excess(log_multiplier: float) -> float:
        return spend(math.exp(log_multiplier)) / epsilon - 1

    step = math.log(1.5)
    low = high = math.log(guess)
    while excess(high) > 0:
        low, high = high, high + step
    while excess(low) <= 0:
        low, high = low - step, low
    root = float(scipy.optimize.brentq(excess, low, high, xtol=1e-6))
    nudge = 1e-7
    while excess(root) > 0:
        root, nudge = root + nudge, nudge * 10
    return math.exp(root)


def nearly_least_multiplier(spend: Callable[[float], float], epsilon: float, guess: float) -> float:
    """Find a noise multiplier that spends 99.5% to 100% of `epsilon`.

    From a close `guess` it takes a tenth of the full search.
    """
    multiplier, power = guess, 1.0  # ε falls as about this power of the multiplier.
    spent = spend(multiplier)
    for _ in range(5):
        if 0.995 * epsilon <= spent <= epsilon:
            return multiplier
        if not spent:
            break
        factor = min(max((spent / (0.9985 * epsilon)) ** (1 / power), 0.5), 2)
        before, multiplier = spent, multiplier * factor
        spent = spend(multiplier)
        power = max(math.log(before / spent) / math.log(factor), 0.1) if spent else power
    return least_multiplier(spend, epsilon, multiplier)


def rough_multiplier(mechanism: str, epsilon: float, delta: float, count: int, rate: float) -> float:
    """Guess the noise multiplier, to start the search. It is exact for Gaussian noise without sampling."""
    gaussian = float(dp.get_sigma_gaussian(epsilon, delta)) * math.sqrt(count)
    return (gaussian if mechanism == "gaussian" else min(gaussian, count / epsilon)) * math.sqrt(rate)


def basic_multiplier(mechanism: str, epsilon: float, delta: float, count: int) -> float:
    """Size the noise by basic composition, Tomé's rule: ε / count and δ / count for each release.

    For Gaussian noise it can be too little.
    """
    spread = math.sqrt(2 * math.log(1.25 * count / delta)) if mechanism == "gaussian" else 1
    return spread * count / epsilon
