"""Whether a model's explanations lie further from its control's than seeds put either from its own kind.

The effect is an energy statistic over all pairs of seeds. Given the data, each fold's trainings are
independent, so they all count as replicates. docs/explanations.md derives the intervals.
"""

import math
from collections.abc import Callable
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from fedsim.stats.verdict import FEWEST_SEEDS, LEVEL, Verdict, decide, margin_of, one_sided_p
from fedsim.validation import MOST_SEEDS

_SCATTERING = ("noise", "attack")
Interval = Callable[[int], tuple[float, float]]
"""The effect's interval with so many seeds a fold, if the estimates held."""


class Effect(NamedTuple):
    """How far a distance between explanations exceeds its floor, with an interval and a verdict.

    `effect` is `distance` less `floor`. `seeds_needed` would settle an open case if the estimates held.
    """

    verdict: str = "undecided"
    distance: float = math.nan
    floor: float = math.nan
    effect: float = math.nan
    low: float = math.nan
    high: float = math.nan
    margin: float = math.nan
    seeds_needed: int | None = None


def floor_of(subject: str, control: Any, model: Any) -> Any:
    """Give the floor, from the distances between seeds of the control and of the model.

    The scatter that noise or an attack adds is no floor.
    """
    return control if subject in _SCATTERING else (control + model) / 2


def energy_verdict(subject: str, pairs: pd.DataFrame) -> Effect:
    """Judge a model's explanations against its control's, from a subject's rows of control_pairs.csv.

    A fold with a distance that is not defined is left out.
    """
    columns = ["distance", "control_floor", "model_floor"]
    seeds = int(pairs["second"].max()) + 1
    by_fold = pairs[columns].to_numpy(float).reshape(-1, math.comb(seeds, 2), len(columns))
    distance, *floors = by_fold[np.isfinite(by_fold).all(axis=(1, 2))].transpose(2, 0, 1)
    if not len(distance):
        return Effect()
    interval_of = _jackknife if subject in _SCATTERING else _score_interval
    return _judged(distance, floor_of(subject, *floors), seeds, interval_of)


def seed_verdict(crossed: np.ndarray, floors: np.ndarray, seeds: int) -> Verdict:
    """Judge the federated model against the central one, from distances of shape (folds, pairs of seeds).

    The floor is the central model's alone, as for noise: the federated model may hold noise or an attack.
    """
    judged = _judged(crossed, floors, seeds, _jackknife)
    p_value = math.nan
    if seeds >= FEWEST_SEEDS:
        error = math.sqrt(_variance_of_one_seed(crossed - floors, seeds) / seeds)
        p_value = one_sided_p(judged.effect, error, len(crossed) * (seeds - 1))
    return Verdict(
        verdict=judged.verdict,
        distance=judged.distance,
        floor_distance=judged.floor,
        effect=judged.effect,
        low=judged.low,
        high=judged.high,
        margin=judged.margin,
        p_value=p_value,
        replicates=seeds,
        more_needed=None if judged.seeds_needed is None else judged.seeds_needed - seeds,
    )


def _judged(
    distance: np.ndarray, floor: np.ndarray, seeds: int, interval_of: Callable[[np.ndarray, int], Interval]
) -> Effect:
    """Estimate the excess of distances over their floors, by fold and pair of seeds, and give its verdict."""
    excess, margin = distance - floor, margin_of(floor.mean())
    estimate = Effect("undecided", distance.mean(), floor.mean(), excess.mean(), margin=margin)
    if seeds < FEWEST_SEEDS:
        return estimate._replace(seeds_needed=FEWEST_SEEDS)
    interval = interval_of(excess, seeds)
    counts = range(seeds, MOST_SEEDS + 1)
    verdicts = ((count, decide(estimate.effect, *interval(count), margin)) for count in counts)
    count, verdict = next((pair for pair in verdicts if pair[1] != "undecided"), (None, "undecided"))
    low, high = interval(seeds)
    estimate = estimate._replace(low=low, high=high)
    return estimate._replace(verdict=verdict) if count == seeds else estimate._replace(seeds_needed=count)


def _score_interval(excess: np.ndarray, seeds: int) -> Interval:
    """Give the effect's interval by `shift_interval`, as a function of the number of seeds."""
    scatter = math.sqrt(excess.var(axis=1, ddof=1).mean())
    # No shift is negative, so further seeds would bring a negative estimate to 0.
    effect, expected = excess.mean(), max(excess.mean(), 0)
    return lambda count: shift_interval(effect if count == seeds else expected, scatter, count, len(excess))


def shift_interval(effect: float, scatter: float, seeds: int, folds: int) -> tuple[float, float]:
    """Give a score interval for the true shift: the values under which `effect` is no surprise.

    `scatter` is the SD of the excess over a fold's pairs.

    With no shift the pairs are uncorrelated. With one, those that share a seed have a covariance of at most
    shift * scatter, so the variance grows linearly, as in Wilson's interval for a share.
    A shift is a squared length, which chance raises whichever way it errs, so the lower end takes both tails.
    """

    def half_width_and_offset(level: float) -> tuple[float, float]:
        quantile = float(stdtrit(folds * (seeds - 1), level))
        at_zero = quantile * scatter / math.sqrt(math.comb(seeds, 2) * folds)
        return at_zero, 2 * quantile**2 * scatter / (seeds * folds)

    def end(sign: int, at_zero: float, offset: float) -> float:
        return max(effect + offset + sign * math.sqrt(max(at_zero**2 + offset * (offset + 2 * effect), 0)), 0)

    at_zero, offset = half_width_and_offset(1 - (1 - LEVEL) / 4)
    low = end(-1, at_zero, offset) if effect > at_zero else effect - at_zero
    return low, end(1, *half_width_and_offset((1 + LEVEL) / 2))


def _variance_of_one_seed(excess: np.ndarray, seeds: int) -> float:
    """The effect's variance times `seeds`, by a jackknife that leaves out one seed of one fold at a time."""
    pairs = np.array(list(combinations(range(seeds), 2)))
    without = np.stack([excess[:, (pairs != seed).all(axis=1)].mean(axis=1) for seed in range(seeds)])
    return float(seeds * (seeds - 1) * without.var(axis=0).mean() / len(excess))


def _jackknife(excess: np.ndarray, seeds: int) -> Interval:
    """A t interval from the jackknife's variance."""
    of_one_seed, folds = _variance_of_one_seed(excess, seeds), len(excess)

    def interval(count: int) -> tuple[float, float]:
        reach = stdtrit(folds * (count - 1), (1 + LEVEL) / 2) * math.sqrt(of_one_seed / count)
        return excess.mean() - reach, excess.mean() + reach

    return interval
