"""Checks of single settings. Each names the key, what it needs and what it got."""

import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

from fedsim.errors import SettingsError, suggestion


def whole(key: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise SettingsError(f"{key} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def number(key: str, value: Any, low: float = 0, high: float = math.inf, ends: str = "()") -> float:
    """A number in an interval; `ends` says which ends belong to it, as in "(]"."""
    if not isinstance(value, bool) and isinstance(value, Real):
        x = float(value)
        if low < x < high or (ends[0] == "[" and x == low) or (ends[1] == "]" and x == high):
            return x
    limits = f"of at least {low:g}" if ends[0] == "[" else f"above {low:g}"
    if math.isfinite(high):
        limits += f" and at most {high:g}" if ends[1] == "]" else f" and below {high:g}"
    kind = "finite number" if math.isinf(high) and ends[1] == ")" else "number"
    raise SettingsError(f"{key} must be a {kind} {limits}, not {value!r}.")


def choice(key: str, value: Any, options: Sequence[str]) -> str:
    if value not in options:
        raise SettingsError(f"{key} cannot be {value!r}. {suggestion(str(value), options)}")
    return str(value)


def flag(key: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise SettingsError(f"{key} must be true or false, not {value!r}.")
    return value
