"""Noise on a public grid, from OpenDP's exact samplers, for what leaves a real site.

The low bits of a value plus floating-point noise depend on the value (Mironov, 2012). Here the value is
rounded to a grid first, and the noise is a whole number of steps, so that every point of the grid is possible
whatever the value. OpenDP draws from the operating system's randomness, which nobody can replay.

The accountant counts continuous noise. Its ε holds since the scale is raised by `MARGIN`. Half of that pays
for the rounding, which can add a step to each coordinate's change. The other half is at least eight steps of
noise, where four make a discrete Gaussian a rounding of the continuous one (Peikert, 2010).

With this many steps in their scale, the sites' shares add up to one discrete Gaussian, to far below the
rounding of any δ (Kairouz, Liu and Steinke, 2021).
"""

import math

import numpy as np

from fedsim.errors import SettingsError

MARGIN = 2.0**-12
_FEWEST_STEPS_IN_SCALE = 2.0**16
_MOST_STEPS = 2.0**62
_WIDEST_SHARE = 2.0**32


def require_exact_shares(sensitivity: float) -> None:
    """Refuse a sum whose shares would each be rounded or cut off, which could show more than their total."""
    if not 1 / _WIDEST_SHARE <= sensitivity <= _WIDEST_SHARE:
        raise SettingsError(
            f"Under privacy.trust=secagg one row may move a sum by {1 / _WIDEST_SHARE:.0e} to "
            f"{_WIDEST_SHARE:.0e}, and not by {sensitivity:g}. Choose a privacy.clip within that."
        )


def grid_step(scale: float, sensitivity: float, size: int, order: int) -> float:
    """Choose the grid's spacing for a sum of `size` numbers: a power of two that depends on no row."""
    for_rounding = MARGIN / 2 * sensitivity / size ** (1 / order)
    return 2.0 ** math.floor(math.log2(min(for_rounding, scale / _FEWEST_STEPS_IN_SCALE, 1)))


def noised_on_grid(values: np.ndarray, scale: float, sensitivity: float, order: int) -> np.ndarray:
    """Round a flat sum to the grid, and add discrete Laplace noise (`order` 1) or Gaussian noise (2)."""
    step = grid_step(scale, sensitivity, len(values), order)
    steps = np.rint(np.nan_to_num(values / step)).clip(-_MOST_STEPS, _MOST_STEPS).astype(np.int64)
    return add_whole_noise(steps, scale * (1 + MARGIN) / step, order) * step


def add_whole_noise(steps: np.ndarray, scale: float, order: int) -> np.ndarray:
    """Add noise of this scale to whole numbers, with OpenDP."""
    from opendp import domains, measurements, metrics, mod  # Only a real site needs it.

    mod.enable_features("contrib")
    vectors = domains.vector_domain(domains.atom_domain(T="i64"))
    if order == 1:
        sampler = measurements.make_laplace(vectors, metrics.l1_distance(T="i64"), scale)
    else:
        sampler = measurements.make_gaussian(vectors, metrics.l2_distance(T="i64"), scale)
    return np.array(sampler(steps), np.int64)
