"""The one rule for whether a distance between explanations lies beyond its floor, and its use on clients.

Every distance is a median cosine distance over rows. Rows are thus never counted as evidence: only the
replicates of what varies are. energy.py judges models, and docs/explanations.md gives the reasoning.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import stdtr, stdtrit

from fedsim.validation import MOST_SEEDS

LEVEL = 0.9
"""Of the interval. Each end is a one-sided test at 5%."""
RESOLUTION = 0.01
"""A gap in cosine distance below this is of no account, however small the floor."""
MARGIN = 0.25
"""A gap below this share of the floor counts as within it."""
FEWEST_SEEDS = 3
PARTITIONS_PER_SEED = 3
_LOG_OFFSET = 1e-4

METHOD = (
    "Distances are median cosine distances over a sample of rows, and rows are not counted as independent "
    "evidence. For models, each pair of seeds in each fold gives one difference: the distance between one "
    "seed's federated and the other's central model, less that between their two central models. For "
    "clients, the distance is averaged over folds, and set against random partitions of the same test rows "
    f"into clients of the same sizes. A gap is beyond its floor if it reaches {RESOLUTION} and its "
    f"{LEVEL:.0%} interval lies above 0, which happens by chance in up to {(1 - LEVEL) / 2:.0%} of studies. "
    f"Otherwise it is within the floor if the interval lies below {MARGIN:.0%} of the floor (at least "
    f"{RESOLUTION}), and else undecided. A verdict speaks of this data set and these partitions."
)


@dataclass(frozen=True)
class Verdict:
    """Whether a distance between explanations lies beyond its floor, with the evidence.

    `effect` is `distance` less `floor_distance`, and lies between `low` and `high`.
    """

    verdict: str
    distance: float
    floor_distance: float
    effect: float
    low: float
    high: float
    margin: float
    p_value: float
    replicates: int
    more_needed: int | None
    """Further seeds that would settle an open case if the estimates held; None if no number would."""


def decide(effect: float, low: float, high: float, margin: float) -> str:
    """Give the verdict on an effect, from its interval.

    The luck of one partition is a real shift too, but a tiny one: RESOLUTION keeps it from counting. The
    estimate has to reach it, and not the interval's end, which less evidence would only raise.
    """
    if low > 0 and effect >= RESOLUTION:
        return "beyond"
    if high < margin:
        return "within"
    return "undecided"


def margin_of(floor: float) -> float:
    """The largest effect that counts as within this floor."""
    return max(RESOLUTION, MARGIN * floor)


def one_sided_p(effect: float, error: float, freedom: int) -> float:
    """The p-value of a t test for an effect above 0."""
    return float(stdtr(freedom, -effect / error)) if error else float(effect <= 0)


def partition_verdict(distance: float, floors: np.ndarray) -> Verdict:
    """Judge the real clients' distance against those of random partitions of their rows.

    The real clients are one partition, however often their backgrounds are redrawn, so the interval is
    that of a prediction. Distances are skewed; their logarithms are close to normal.
    """
    logs = np.log(floors + _LOG_OFFSET)
    centre, spread = logs.mean(), logs.std(ddof=1)
    count, floor = len(floors), floors.mean()
    effect, margin = distance - floor, margin_of(floor)

    def interval(partitions: int) -> tuple[float, float]:
        half_width = stdtrit(partitions - 1, (1 + LEVEL) / 2) * spread * np.sqrt(1 + 1 / partitions)
        highest, lowest = np.exp([centre + half_width, centre - half_width]) - _LOG_OFFSET
        return distance - highest, distance - max(lowest, 0)

    def verdict_with(more_seeds: int) -> str:
        return decide(effect, *interval(count + more_seeds * PARTITIONS_PER_SEED), margin)

    verdict, more_needed = verdict_with(0), None
    if verdict == "undecided":
        allowed = range(1, MOST_SEEDS - count // PARTITIONS_PER_SEED + 1)
        more_needed = next((more for more in allowed if verdict_with(more) != "undecided"), None)
    p_value = one_sided_p(np.log(distance + _LOG_OFFSET) - centre, spread * np.sqrt(1 + 1 / count), count - 1)
    return Verdict(verdict, distance, floor, effect, *interval(count), margin, p_value, count, more_needed)


def gap_shares(gap: np.ndarray, floor: np.ndarray) -> np.ndarray:
    """Each feature's share of what the gap has over its floor, from both distances' parts by feature."""
    excess = np.maximum(gap - floor, 0)
    return excess / excess.sum() if excess.any() else excess
