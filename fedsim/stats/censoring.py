"""Statistics of right-censored times. `events` say how each time ended: `CENSORED`, `EVENT` or `COMPETING`.

Where an event and the end of follow-up fall on one time, the event counts as the earlier.
"""

import numpy as np

CENSORED, EVENT, COMPETING = range(3)


def life_table(times: np.ndarray, events: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The distinct times, and at each the rows still at risk and the events."""
    distinct, place, counts = np.unique(times, return_inverse=True, return_counts=True)
    return distinct, counts[::-1].cumsum()[::-1], np.bincount(place, events)


def kaplan_meier(times: np.ndarray, events: np.ndarray, at: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The share without an event up to each time in `at`, and Greenwood's variance of its logarithm."""
    distinct, at_risk, failed = life_table(times, events)
    passed = np.searchsorted(distinct, at, "right")
    with np.errstate(divide="ignore"):
        variances = np.append(0, np.cumsum(failed / (at_risk * (at_risk - failed))))
    return np.append(1, np.cumprod(1 - failed / at_risk))[passed], variances[passed]


def censoring_weights(times: np.ndarray, events: np.ndarray, at: np.ndarray) -> np.ndarray:
    """Give inverse probability of censoring weights, (rows, at): 0 where a row's state is not known.

    A column is NaN where follow-up ended for all rows before its time. The others have a mean of 1.
    """
    distinct, at_risk, failed = life_table(times, events)
    left = at_risk - failed
    followed = np.append(1, np.cumprod(np.append(at_risk[1:], 0) / np.maximum(left, 1) + (left == 0)))
    at_row_time, at_asked_time = (
        followed[np.searchsorted(distinct, times)],
        followed[np.searchsorted(distinct, at)],
    )
    # Follow-up that ends at that very time has shown the row to be free of the event until then.
    ended = (times[:, None] < at) | ((times[:, None] == at) & (events[:, None] == 1))
    return np.where(
        ended, (events / at_row_time)[:, None], 1 / np.where(at_asked_time > 0, at_asked_time, 1)
    ) * np.where(at_asked_time > 0, 1, np.nan)


def concordant_pairs(
    times: np.ndarray, events: np.ndarray, risks: np.ndarray, both_rows: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Count each row's concordant pairs and comparable pairs, for the C-index.

    A pair is concordant if the earlier event has the higher risk. A tie counts half.

    A pair counts for the row with the earlier event, and with `both_rows` for the other too.
    """
    moments = 2 * np.unique(times, return_inverse=True)[1] + (events == 0)
    ranks, failed = np.unique(risks, return_inverse=True)[1], events == 1
    concordant, pairs = np.zeros(len(times)), np.zeros(len(times))
    concordant[failed], pairs[failed] = _dominated(-moments, ranks, -moments[failed], ranks[failed])
    if both_rows:
        higher, earlier = _dominated(moments[failed], -ranks[failed], moments, -ranks)
        concordant, pairs = concordant + higher, pairs + earlier
    return concordant, pairs


def _dominated(
    x: np.ndarray, y: np.ndarray, asked_x: np.ndarray, asked_y: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For each point asked, count the points with a lower x and y, and those with a lower x.

    An equal y counts half.

    The points with a lower x are a prefix, cut into sorted runs of 1, 2, 4, ... as in a Fenwick tree.
    """
    order = np.argsort(x)
    prefix, halves = np.searchsorted(x[order], asked_x), np.zeros(len(asked_x))
    span = 2 * max(np.abs(y).max(initial=0), np.abs(asked_y).max(initial=0)) + 1
    for level in range(len(x).bit_length()):
        runs = np.sort((np.arange(len(x)) >> level) * span + y[order])
        using = np.flatnonzero(prefix >> level & 1)
        run = (prefix[using] >> level) - 1
        keys = run * span + asked_y[using]
        halves[using] += (
            np.searchsorted(runs, keys) + np.searchsorted(runs, keys, "right") - (2 * run << level)
        )
    return halves / 2, prefix
