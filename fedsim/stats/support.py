"""How many patients an estimate rests on. `units` has each row's group, or its own id."""

import numpy as np
import pandas as pd


def count_units(units: np.ndarray) -> int:
    """Count the different units."""
    return len(pd.unique(units))


def units_off_the_mode(values: np.ndarray, units: np.ndarray) -> int:
    """Count the units that stand apart from the commonest value. NaN is no value.

    Of a yes/no column these are the units of its rarer answer. Where a few units with many rows make a value
    the commonest, the value that most units have counts as the commonest.
    """
    value_codes, unit_codes = pd.factorize(values)[0], pd.factorize(units)[0]
    known = value_codes >= 0
    if not known.any():
        return 0
    # Each unit's values once.
    value_codes, unit_codes = np.divmod(pd.unique((value_codes * len(units) + unit_codes)[known]), len(units))
    return count_units(unit_codes[value_codes != np.bincount(value_codes).argmax()])
