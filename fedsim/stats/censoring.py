"""Statistics of right-censored times. `events` say how each time ended: `CENSORED`, `EVENT` or `COMPETING`.

Where an event and the end of follow-up fall on one time, the event counts as the earlier.
"""

import numpy as np

from fedsim.stats.intervals import Z95

CENSORED, EVENT, COMPETING = range(3)
_FEWEST_IN_STRATUM = 50


def life_table(times: np.ndarray, events: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Give the distinct times, and (3, times) counts of the censored rows, events and competing ones."""
    distinct, place = np.unique(times, return_inverse=True)
    cells = events.astype(np.int64) * len(distinct) + place
    return distinct, np.bincount(cells, minlength=3 * len(distinct)).reshape(3, -1)


def still_at_risk(counts: np.ndarray) -> np.ndarray:
    """Count the rows that reach each time of a life table, (..., 3, times)."""
    return np.asarray(counts.sum(axis=-2)[..., ::-1].cumsum(axis=-1)[..., ::-1])


def aalen_johansen(
    at_risk: np.ndarray, events: np.ndarray, competing: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Estimate the event's cumulative incidence after each time, and its variance by the delta method.

    Without competing events these are 1 less Kaplan and Meier's estimate, and Greenwood's variance. Time is
    the last axis, and `at_risk` is positive.
    """
    ended, survivors = events + competing, at_risk - events - competing
    spared = np.cumprod(survivors / at_risk, axis=-1)
    before = np.concatenate([np.ones_like(spared[..., :1]), spared[..., :-1]], axis=-1)
    steps = before * events / at_risk
    risk = steps.cumsum(axis=-1)

    def summed(terms: np.ndarray, power: int = 0) -> np.ndarray:
        return np.asarray((terms * risk**power).cumsum(axis=-1))

    greenwood = np.divide(ended, at_risk * survivors, out=np.zeros_like(risk), where=survivors > 0)
    variance = (
        risk**2 * summed(greenwood)
        - 2 * risk * summed(greenwood, 1)
        + summed(greenwood, 2)
        + summed(steps * before * (at_risk - events) / at_risk**2)
        - 2 * (risk * summed(steps / at_risk) - summed(steps / at_risk, 1))
    )
    return risk, np.maximum(variance, 0)


def cumulative_incidence(
    times: np.ndarray, events: np.ndarray, at: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Estimate the share of rows with the event by each time in `at`, and its variance."""
    distinct, counts = life_table(times, events)
    risk, variance = aalen_johansen(still_at_risk(counts), counts[EVENT], counts[COMPETING])
    passed = np.searchsorted(distinct, at, "right")
    return np.append(0, risk.round(14))[passed], np.append(0, variance)[passed]


def incidence_band(
    risk: np.ndarray, variance: np.ndarray, at_risk: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Give a cumulative incidence's 95% interval, on the scale of log(-log(1 - risk)).

    With no event yet, or no survivor, that scale has no width, and the rule of three stands in.
    """
    with np.errstate(all="ignore"):
        power = np.exp(Z95 * np.sqrt(variance) / ((risk - 1) * np.log1p(-risk)))
        low, high = 1 - (1 - risk) ** (1 / power), 1 - (1 - risk) ** power
    unseen, at_ends = np.minimum(3 / np.maximum(at_risk, 1), 1), [risk == 0, risk == 1]
    return np.select(at_ends, [0, 1 - unseen], low), np.select(at_ends, [unseen, 1], high)


def censoring_weights(
    times: np.ndarray, events: np.ndarray, at: np.ndarray, sites: np.ndarray | None = None, fewest: int = 1
) -> np.ndarray:
    """Give inverse probability of censoring weights, (rows, at): 0 where a row's state is not known.

    Follow-up differs between `sites`, so each has its own weights, with a mean of 1; the small ones share
    theirs. They are NaN where censoring left under `fewest` of a site's rows at risk by that time.
    """
    if sites is None:
        return _weights_of_stratum(times, events, at, fewest)
    _, strata, sizes = np.unique(sites, return_inverse=True, return_counts=True)
    strata = np.where(sizes[strata] < _FEWEST_IN_STRATUM, -1, strata)
    weights = np.empty((len(times), len(at)))
    for stratum in np.unique(strata):
        rows = strata == stratum
        weights[rows] = _weights_of_stratum(times[rows], events[rows], at, fewest)
    return weights


def _weights_of_stratum(times: np.ndarray, events: np.ndarray, at: np.ndarray, fewest: int) -> np.ndarray:
    """Give the censoring weights of rows that share one distribution of follow-up."""
    distinct, counts = life_table(times, events)
    at_risk = still_at_risk(counts)
    left = at_risk - counts[EVENT:].sum(axis=0)
    followed = np.append(1, np.cumprod(np.append(at_risk[1:], 0) / np.maximum(left, 1) + (left == 0)))
    at_row_time, at_asked_time = (followed[np.searchsorted(distinct, moments)] for moments in (times, at))
    seen = events != CENSORED
    # Follow-up that ends at that very time has shown the row to be free of the event until then.
    ended = (times[:, None] < at) | ((times[:, None] == at) & seen[:, None])
    usable = at_asked_time > 0
    if fewest > 1:
        usable &= (at_asked_time == 1) | ((~ended).sum(axis=0) >= fewest)
    weights = np.where(ended, (seen / at_row_time)[:, None], 1 / np.where(usable, at_asked_time, 1))
    return np.where(usable, weights, np.nan)


def concordant_pairs(
    times: np.ndarray, events: np.ndarray, risks: np.ndarray, both_rows: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Count each row's concordant pairs and comparable pairs, for the C-index.

    A pair is concordant if the earlier event has the higher risk. A tie counts half. A row with a competing
    event never has the event, so it outlasts all that do (Wolbers et al., 2009).

    A pair counts for the row with the earlier event, and with `both_rows` for the other too.
    """
    times = np.where(events == COMPETING, np.inf, times)
    moments = 2 * np.unique(times, return_inverse=True)[1] + (events != EVENT)
    ranks, failed = np.unique(risks, return_inverse=True)[1], events == EVENT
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
