"""Empirical checks of a guarantee: a lower bound on ε from canaries, and a membership attack."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy  # Its parts load on first use: scipy.stats takes most of a second.

CONFIDENCE = 0.95
_GUESS_SHARES = (0.1, 0.3, 1.0)
_FALSE_POSITIVE_RATES = (0.001, 0.01, 0.1)


@dataclass(frozen=True)
class Bound:
    """A lower bound on ε, and the guesses about canaries that show it."""

    epsilon: float
    guesses: int
    correct: int


def _p_value(canaries: int, guesses: int, correct: int, epsilon: float, delta: float) -> float:
    """Bound the chance of this many right guesses under (ε, δ)-DP (Steinke, Nasr and Jagielski 2023, §5)."""
    right = scipy.stats.binom(guesses, 1 / (1 + np.exp(-epsilon)))
    shortfalls = np.arange(1, correct + 1)
    near_misses = np.cumsum(right.pmf(correct - shortfalls)) / shortfalls
    return float(right.sf(correct - 1) + 2 * canaries * delta * near_misses.max(initial=0))


def epsilon_lower_bound(canaries: int, guesses: int, correct: int, delta: float, risk: float) -> float:
    """Find the largest ε that these guesses refute, with at most `risk` of refuting a true one."""

    def margin(epsilon: float) -> float:
        return _p_value(canaries, guesses, correct, epsilon, delta) - risk

    return 0.0 if margin(0) >= 0 else float(scipy.optimize.brentq(margin, 0, 40))


def best_bound(coins: np.ndarray, scores: np.ndarray, delta: float) -> Bound:
    """Find the best lower bound on ε from the canaries' scores.

    It guesses heads for the highest scores and tails for the lowest, and abstains in between.
    A few numbers of guesses are tried, and they share the risk.
    """
    ranked = coins[np.argsort(scores, kind="stable")]
    sides = sorted({max(1, int(len(coins) * share / 2)) for share in _GUESS_SHARES})
    bounds = []
    for side in sides:
        correct = int((~ranked[:side]).sum() + ranked[-side:].sum())
        epsilon = epsilon_lower_bound(len(coins), 2 * side, correct, delta, (1 - CONFIDENCE) / len(sides))
        bounds.append(Bound(epsilon, 2 * side, correct))
    return max(bounds, key=lambda bound: bound.epsilon)


def shown_epsilon(privacy: Mapping[str, Any]) -> float:
    """Return the highest lower bound on ε in an audited run's privacy.json: by guesses, or by the fit."""
    fit = privacy["audit"].get("fit") or {}
    return max(float(privacy["epsilon_lower_bound"]), float(fit.get("epsilon_low", 0)))


def membership_roc(
    member_scores: np.ndarray, other_scores: np.ndarray
) -> tuple[dict, np.ndarray, np.ndarray]:
    """Score the membership attack that calls a row a member if it scores high.

    Returns the headline figures, and the curve's false and true positive rates.
    """
    from sklearn.metrics import auc, roc_curve

    is_member = np.arange(len(member_scores) + len(other_scores)) < len(member_scores)
    fpr, tpr, _ = roc_curve(is_member, np.concatenate([member_scores, other_scores]), drop_intermediate=False)

    def reached(rates: np.ndarray) -> np.ndarray:
        return np.searchsorted(fpr, rates, side="right") - 1

    measurable = np.array([rate for rate in _FALSE_POSITIVE_RATES if rate * len(other_scores) >= 1])
    facts = {
        "auroc": float(auc(fpr, tpr)),
        "members": len(member_scores),
        "non_members": len(other_scores),
        "tpr_at": {
            f"{rate:g}": float(hit) for rate, hit in zip(measurable, tpr[reached(measurable)], strict=True)
        },
    }
    kept = np.unique(reached(np.geomspace(1 / len(other_scores), 1, 300)))
    return facts, fpr[kept], tpr[kept]
