"""An axis of effects. Ratios are drawn as their logarithms, with plain ticks."""

import math

import numpy as np
from matplotlib.axis import Axis
from matplotlib.ticker import MaxNLocator

_STEPS = ((1, 1.5, 2, 3, 5, 7), (1, 2, 5), (1, 3), (1,))
_LARGEST_LOG = 600


def ratio_ticks(low: float, high: float, most: int) -> list[float]:
    """Choose about `most` round ratios, at the most, whose logarithms lie from `low` to `high`."""
    low, high = max(low, -_LARGEST_LOG), min(high, _LARGEST_LOG)
    if high - low < 1.2:  # So short a stretch of a log scale is nearly linear.
        ticks = MaxNLocator(most, steps=[1, 2, 5, 10]).tick_values(math.exp(low), math.exp(high))
        return [float(f"{tick:.12g}") for tick in ticks if tick > 0 and low <= math.log(tick) <= high]
    powers = range(math.floor(low / math.log(10)), math.ceil(high / math.log(10)) + 1)
    for steps in _STEPS:
        ratios = [float(f"{step}e{power}") for power in powers for step in steps]
        ratios = [ratio for ratio in ratios if low <= math.log(ratio) <= high]
        if len(ratios) <= most:
            return ratios
    stride = math.ceil(len(ratios) / most)
    return [ratio for ratio in ratios if round(math.log10(ratio)) % stride == 0]


def effect_ticks(axis: Axis, is_ratio: bool, most: int) -> None:
    """Put ticks on an axis whose limits are set."""
    if not is_ratio:
        axis.set_major_locator(MaxNLocator(most, steps=[1, 2, 5, 10]))
        return
    low, high = axis.get_view_interval()
    ratios = ratio_ticks(low, high, most)
    axis.set_ticks(np.log(ratios), [f"{ratio:,.10g}" for ratio in ratios])
