"""Global importance as a sum to which no row can add more than a known amount."""

import math
from collections.abc import Callable

import numpy as np

from fedsim.explain.attributions import Explainer, sample
from fedsim.types import Rows

# A row adds shares that are not negative and sum to 1, or nothing. Two such vectors are at most this far
# apart, and neither is longer.
L1_BOUND = 2.0
L2_BOUND = math.sqrt(2)
IMPORTANCE_SAMPLES = 16
"""The draws of expected gradients for each row."""


def rows_used(size: int, share: float) -> int:
    """How many of `size` rows make up this `share`, rounded up."""
    return math.ceil(size * share)


def importance_shares(
    explainer: Explainer,
    rows: Rows,
    share: float,
    to_columns: Callable[[np.ndarray], np.ndarray],
    generator: np.random.Generator,
    centre: np.ndarray | float = 0.0,
) -> np.ndarray:
    """The sum, over `share` of the rows, of each row's |SHAP| scaled to add up to 1.

    The background is the `centre` of the scaled inputs, which is as public as the scaling. A background of
    private rows would let one row change every other row's values. Which rows are used depends on their
    places only, and a row's draws on that row only.
    """
    used = rows[sample(len(rows), rows_used(len(rows), share), generator)]
    estimate = explainer(used, (np.zeros_like(used.x[:1]) + centre).astype(used.x.dtype), generator)
    values = estimate.values.astype(np.float64)
    values[~estimate.finite] = 0
    sizes = np.abs(to_columns(values)).astype(np.float64)
    totals = sizes.sum(axis=1, keepdims=True)
    usable = np.isfinite(totals) & (totals > 0)
    return np.divide(sizes, totals, out=np.zeros_like(sizes), where=usable).sum(axis=0)
