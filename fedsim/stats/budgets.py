"""The rules that turn scores at several values of ε into advice.

ε ascends in every argument, and more of a score is better. `margin` is the least difference that matters.
"""

import math
from collections.abc import Container, Sequence
from typing import NamedTuple

from fedsim.stats.intervals import Estimate

KEPT_SHARE = 0.9


class Range(NamedTuple):
    """A recommended range of ε, and the least ε that is `sure` to be useful.

    `high` is None if the score still rises at the largest ε; `sure`, if no interval clears the bar.
    """

    low: float
    high: float | None
    sure: float | None


def usefulness_bar(reference: float, guess: float, margin: float) -> float | None:
    """The score that keeps KEPT_SHARE of the reference's gain over guessing; None if it gained nothing."""
    return guess + KEPT_SHARE * (reference - guess) if reference - guess >= 2 * margin else None


def _holds_from(flags: Sequence[bool]) -> int:
    """The first place from which every flag is set; the length if the last is not."""
    return max((place + 1 for place, flag in enumerate(flags) if not flag), default=0)


def recommended_range(
    epsilons: Sequence[float],
    scores: Sequence[Estimate],
    bar: float,
    margin: float,
    barred: Container[float] = (),
) -> Range | None:
    """Find the range from the ε whose scores stay above `bar` to that past which they gain under `margin`.

    A `barred` ε does not clear it, whatever its score.
    """
    means, last = [score.mean for score in scores], len(scores) - 1
    first = _holds_from(
        [mean >= bar and epsilon not in barred for epsilon, mean in zip(epsilons, means, strict=True)]
    )
    if first > last:
        return None
    high = next((epsilons[at] for at in range(first, last) if max(means[at:]) - means[at] < margin), None)
    sure = next((epsilons[at] for at in range(first, last + 1) if scores[at].low >= bar), None)
    return Range(epsilons[first], high, sure)


def break_even(epsilons: Sequence[float], gains: Sequence[Estimate]) -> tuple[float, float]:
    """Find the smallest ε from which every gain is positive, and the smallest of those whose interval is too.

    NaN stands for no such ε.
    """
    ahead = range(_holds_from([gain.mean > 0 for gain in gains]), len(gains))
    return (
        next((epsilons[at] for at in ahead), math.nan),
        next((epsilons[at] for at in ahead if gains[at].low > 0), math.nan),
    )
