"""A site's lifetime budget, which holds however each study was chosen from the results of the earlier ones.

It is a Rényi filter (Feldman and Zrnic, 2021): the studies' divergences of one order add up, and may reach
what amounts to the lifetime ε and δ. That order must be fixed beforehand, so it follows from those two alone.

Until the filter has its first study, a study may instead be *added*: its ε and δ are taken off the lifetime
ones, and the filter gets the rest (Rogers et al., 2016). That is how the studies of an earlier release count,
and one that is too large for the filter. To allow it later too would cost a second δ.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from fedsim.privacy import renyi
from fedsim.privacy.plan import PrivacyPlan

_ROUNDING = 1 + 1e-9


class Cost(NamedTuple):
    """A study's ε and δ, and its Rényi divergences if the filter can count it. Without noise, ε is inf."""

    epsilon: float
    delta: float
    divergences: np.ndarray | None = None


def study_cost(folds: Iterable[tuple[PrivacyPlan, int, int]]) -> Cost:
    """Compute a client's cost for replacing one record, from each fold's plan, training records and turns.

    In a fold a record trains or is tested, so the fold costs the larger of the two.
    """
    epsilon, delta, divergences = 0.0, 0.0, np.zeros(len(renyi.ORDERS))
    for plan, rows, turns in folds:
        epsilon += plan.epsilon(rows, turns, replaced=True)
        delta += plan.settings.delta
        parts = plan.releases(rows, turns, replaced=True).values()
        divergences += np.max([renyi.divergences(plan.settings.mechanism, part) for part in parts], axis=0)
    return Cost(epsilon, delta, divergences)


def _sum_of(costs: Sequence[Cost]) -> Cost:
    return Cost(sum(cost.epsilon for cost in costs), sum(cost.delta for cost in costs))


@dataclass(frozen=True)
class Lifetime:
    """A budget of (`epsilon`, `delta`), and the studies with noise that were `charged` to it.

    Those that have divergences are in the filter, and the others were added.
    """

    epsilon: float
    delta: float
    charged: Sequence[Cost] = ()

    @property
    def _added(self) -> Cost:
        return _sum_of([cost for cost in self.charged if cost.divergences is None])

    @property
    def _filtered(self) -> np.ndarray:
        filtered = (cost.divergences for cost in self.charged if cost.divergences is not None)
        return np.asarray(sum(filtered, np.zeros(len(renyi.ORDERS))))

    @property
    def used(self) -> float:
        """The share of the budget that is used. Above 1, it is overdrawn."""
        if math.isinf(self.epsilon):
            return 0.0
        added, filtered = self._added, self._filtered
        if added.epsilon > self.epsilon * _ROUNDING or added.delta > self.delta * _ROUNDING:
            return math.inf
        added_share = min(1.0, added.epsilon / self.epsilon) if added.epsilon else 0.0
        if not filtered.any():
            return added_share
        capacities = self.epsilon - added.epsilon - renyi.epsilon_offsets(self.delta - added.delta)
        order = np.argmax(capacities / renyi.ORDERS)  # That which buys most Gaussian releases.
        if capacities[order] <= 0:
            return math.inf
        return added_share + (1 - added_share) * float(filtered[order] / capacities[order])

    @property
    def spent(self) -> Cost:
        """The ε and δ of the charged studies together: their sums, or less by composing them."""
        epsilon, delta, _ = _sum_of(self.charged)
        offsets = renyi.epsilon_offsets(self.delta - self._added.delta)
        composed = self._added.epsilon + max(0.0, float(np.min(self._filtered + offsets)))
        is_tighter = len(self.charged) > 1 and composed < epsilon
        if is_tighter or (delta > self.delta * _ROUNDING and math.isfinite(composed)):
            return Cost(composed, self.delta)
        return Cost(epsilon, delta)

    def after(self, cost: Cost) -> "Lifetime | None":
        """Return the budget with one more study as its last charge, or None if there is no room for that."""
        ways = [] if cost.divergences is None else [cost]
        if not self._filtered.any():
            ways.append(cost._replace(divergences=None))
        budgets = (replace(self, charged=[*self.charged, way]) for way in ways)
        return next((budget for budget in budgets if budget.used <= 1), None)
