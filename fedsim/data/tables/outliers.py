"""Finding the few extreme values that would decide a column's scale, in arrays and built-in data sets."""

from collections.abc import Mapping

import numpy as np

_WIDTHS = 3
_SPREAD_RATIO = 2
_MIN_ROWS = 10


def outliers(known: np.ndarray) -> np.ndarray:
    """Mark the values that lie beyond the middle 98% by over three times its range.

    None is marked unless together they at least double the SD. `known` holds no NaN.
    """
    none = np.zeros(len(known), bool)
    if len(known) < _MIN_ROWS:
        return none
    tail = max(2 if len(known) >= 50 else 1, len(known) // 100)
    low, high = np.partition(known, [tail, -tail - 1])[[tail, -tail - 1]]
    far = (known < low - _WIDTHS * (high - low)) | (known > high + _WIDTHS * (high - low))
    return far if high > low and far.any() and known.std() > _SPREAD_RATIO * known[~far].std() else none


def outlier_warnings(columns: Mapping[str, np.ndarray], cut_off: bool = True) -> list[str]:
    """Warn of the columns' outliers, and say whether they are cut off."""
    examples = []
    for name, numbers in columns.items():
        known = numbers[~np.isnan(numbers)]
        if (far := outliers(known)).any():
            rest = known[~far]
            farthest = known[np.abs(known - rest.mean()).argmax()]
            others = f" and {far.sum() - 1:,} more" if far.sum() > 1 else ""
            examples.append(
                f"'{name}' has {farthest:.7g}{others}, beside {rest.min():.4g} to {rest.max():.4g}"
            )
    if not examples:
        return []
    treatment = (
        "They are left out of the scaling and cut off, except by model=glm without privacy, whose fit they "
        "can decide. If they are errors, fix them."
        if cut_off
        else "They are left as they are, as in the published study, so they set those columns' scale."
    )
    more = f"; and so have {len(examples) - 5} more columns" if len(examples) > 5 else ""
    return [f"A few values lie far from all others: {'; '.join(examples[:5])}{more}. {treatment}"]
