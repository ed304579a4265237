"""A Rényi filter: a budget that holds however each study was chosen from the results of the earlier ones.

Rényi divergences of one order add up, also when each study is chosen adaptively (Feldman and Zrnic, 2021).
That order must be fixed beforehand, so it follows from the budget's ε and δ alone.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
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
    each = (release.count * of_one(release.multiplier, release.rate) for release in releases if release.count)
    return np.asarray(sum(each, np.zeros(len(ORDERS))))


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
    ours, theirs = (
        np.logaddexp(math.log1p(-rate), math.log(rate) + moved * x - shift**2 / 2)
        for moved in (shift, -shift)
    )
    density = math.log(step) - (x**2 + math.log(2 * math.pi)) / 2
    return max(0.0, float(np.logaddexp.reduce(density + order * ours + (1 - order) * theirs)) / (order - 1))


def _laplace(multiplier: float, rate: float) -> np.ndarray:
    """Bound a release by randomised response with its pure ε, which no mechanism of that ε exceeds."""
    epsilon = 1 / multiplier + math.log(rate + (1 - rate) * math.exp(-1 / multiplier))
    moment = np.logaddexp(ORDERS * epsilon, (1 - ORDERS) * epsilon) - np.logaddexp(epsilon, 0)
    return np.asarray(moment / (ORDERS - 1))


@dataclass(frozen=True)
class RenyiFilter:
    """The budget of (`epsilon`, `delta`), at the order at which it buys most Gaussian releases."""

    epsilon: float
    delta: float

    @cached_property
    def _offsets(self) -> np.ndarray:
        """What turns a divergence of each order into an ε (Canonne, Kamath and Steinke, 2020)."""
        if self.delta <= 0:
            return np.full(len(ORDERS), math.inf)
        return np.asarray(np.log1p(-1 / ORDERS) - np.log(self.delta * ORDERS) / (ORDERS - 1))

    @cached_property
    def _place(self) -> int:
        return int(np.argmax((self.epsilon - self._offsets) / ORDERS))

    @property
    def order(self) -> float:
        return float(ORDERS[self._place])

    def epsilon_of(self, spent: np.ndarray) -> float:
        """Compute the ε, at this δ, of studies whose `divergences` add up to these."""
        return max(0.0, float(spent[self._place] + self._offsets[self._place]))

    def room(self, spent: np.ndarray, study: np.ndarray) -> int:
        """Count how many more studies with these `divergences` the budget buys."""
        return math.floor(max(0.0, self.epsilon - self.epsilon_of(spent)) / max(study[self._place], 1e-12))
