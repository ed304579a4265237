"""Finding values that do not belong to a column's other values, however long its tail is."""

import numpy as np

_RATIO = 3
_FEWEST_NEAR, _TAIL = 4, 20
_CHANCE = 1e-4
_SHORTEST_TAIL = 0.05
_SPREAD_RATIO = 1.1
_SMALL_SHARE = 0.02


def far_values(values: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Mark the distinct, sorted `values` that a gap sets apart from the rest, as another unit does.

    Values that are too small show only on a log scale, where a few of them change little.
    """
    far = _beyond_a_gap(values, counts)
    if not far.any() and (positive := values > 0).any():
        far[positive] = _beyond_a_gap(np.log(values[positive]), counts[positive])
        if far.sum() <= _FEWEST_NEAR or counts[far].sum() < _SMALL_SHARE * counts.sum():
            far[:] = False
    return far


def _beyond_a_gap(values: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Mark the values beyond the first gap that the tail before it cannot explain, if they widen the SD.

    In a tail as heavy as a power law, the log gap before the j farthest values is exponential, with a mean of
    1/j times Hill's estimate. Lighter tails have smaller gaps, so a skewed column seldom fails the test.
    """
    none = np.zeros(len(values), bool)
    if len(values) <= _FEWEST_NEAR + 1:
        return none
    distances = np.abs(values - values[np.searchsorted(counts.cumsum(), counts.sum() / 2)])
    order = np.argsort(distances, kind="stable")[1:]
    logs, within = np.log(distances[order]), counts[order].cumsum()
    for last in np.flatnonzero(np.diff(logs) > np.log(_RATIO)):
        if last + 1 < _FEWEST_NEAR or within[last] < 0.4 * within[-1]:
            continue
        steps, beyond = min(_TAIL, within[last] // 2), within[-1] - within[last]
        tail = logs[np.searchsorted(within, within[last] - np.arange(steps + 1))]
        # Rounded values tie, which must not pass for a short tail.
        hill = max(np.mean(tail[:-1] - tail[-1]), (logs[last] - logs[last - 2]) / 2, _SHORTEST_TAIL)
        gap, far = beyond * (logs[last + 1] - logs[last]), distances > distances[order[last]]
        unlikely = (1 + gap / hill / steps) ** -float(steps) < _CHANCE / min(beyond, _TAIL) ** 2
        # Beyond any measurement's tail, where too few values are left for the test.
        if unlikely or logs[last + 1] - logs[last] > np.log(100):
            return (
                far
                if counted_sd(values, counts) > _SPREAD_RATIO * counted_sd(values[~far], counts[~far])
                else none
            )
    return none


def counted_sd(values: np.ndarray, counts: np.ndarray) -> float:
    """Compute the SD of distinct values that each occur so many times."""
    return float(np.average((values - np.average(values, weights=counts)) ** 2, weights=counts) ** 0.5)
