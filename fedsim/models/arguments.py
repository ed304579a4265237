"""Checks of the built-in models' arguments. They need no torch, so that a mistake is answered at once."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from fedsim.errors import SettingsError
from fedsim.validation import MOST_LAYERS, MOST_WEIGHTS, number, whole

MOST_COMPONENTS = 500


def widths(key: str, value: Any) -> None:
    """Check a list of hidden layers' widths."""
    if isinstance(value, str) or not isinstance(value, Sequence):
        raise SettingsError(f"{key} must be a list of layer widths, such as [64,32], not {value!r}.")
    if len(value) > MOST_LAYERS:
        raise SettingsError(f"{key} has {len(value):,} layers, which is above the limit of {MOST_LAYERS}.")
    for width in value:
        whole(f"Each width in {key}", width)
    check_size([1, *value, 1])


def check_size(widths: Sequence[int]) -> None:
    """Refuse a fully connected model with too many weights. `widths` includes inputs and outputs."""
    weights = sum((int(inputs) + 1) * int(outputs) for inputs, outputs in pairwise(widths))
    if weights > MOST_WEIGHTS:
        raise SettingsError(
            f"This model would have at least {weights:,} weights, which is above the limit of "
            f"{MOST_WEIGHTS:,}. Give model.hidden narrower layers."
        )


def channels(key: str, value: Any) -> None:
    """Check the number of scattering channels."""
    if value not in (17, 81):
        raise SettingsError(f"{key} must be 81, or 17 for the first order alone, not {value!r}.")


def between(key: str, value: Any, least: int, most: int) -> None:
    """Check that a value is a whole number from `least` to `most`."""
    if not least <= whole(key, value) <= most:
        raise SettingsError(f"{key} must be from {least} to {most}, not {value!r}.")


def pixel_spread(key: str, value: Any) -> None:
    """Check that the pixels' SD is a number other than 0."""
    if not number(key, value, -math.inf):
        raise SettingsError(f"{key} cannot be 0: x * model.std + model.mean must give the pixels.")
