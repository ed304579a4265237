"""The few far values that would decide a column's scale."""

from collections.abc import Mapping

import numpy as np

_WIDTHS = 3
_SPREAD_RATIO = 2
_FEWEST_ROWS = 10


def outliers(known: np.ndarray) -> np.ndarray:
    """Those over three times the range of the middle 98% beyond it, if they at least double the SD."""
    none, tail = np.zeros(len(known), bool), max(1 + (len(known) >= 50), len(known) // 100)
    if len(known) < _FEWEST_ROWS:
        return none
    low, high = np.partition(known, [tail, -tail - 1])[[tail, -tail - 1]]
    far = (known < low - _WIDTHS * (high - low)) | (known > high + _WIDTHS * (high - low))
    return far if high > low and far.any() and known.std() > _SPREAD_RATIO * known[~far].std() else none


def outlier_warnings(columns: Mapping[str, np.ndarray], cut_off: bool = True) -> list[str]:
    found = []
    for name, numbers in columns.items():
        known = numbers[~np.isnan(numbers)]
        if (far := outliers(known)).any():
            rest = known[~far]
            farthest = known[np.abs(known - rest.mean()).argmax()]
            others = f" and {far.sum() - 1:,} more" * int(far.sum() > 1)
            found.append(f"'{name}' has {farthest:.7g}{others}, beside {rest.min():.4g} to {rest.max():.4g}")
    if not found:
        return []
    fate = (
        "They are left out of the scaling and cut off, except by model=glm without privacy, whose fit they "
        "can decide. If they are errors, mend them, or name them in dataset.missing."
        if cut_off
        else "They are left as they are, as in the published study, so they set those columns' scale."
    )
    more = f"; and so have {len(found) - 5} more columns" * (len(found) > 5)
    return [f"A few values lie far from all others: {'; '.join(found[:5])}{more}. {fate}"]
