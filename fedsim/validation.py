"""Checks of settings, by pydantic. Each error names the key, what it needs and what it got.

pydantic is imported at the first check, so that --help does not wait for it.
"""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from functools import cache, partial
from numbers import Integral, Real
from typing import Annotated, Any

from annotated_types import Ge, Interval

from fedsim.errors import SettingsError, suggestion

# docs/scaling.md states these limits.
MOST_RUNS = 10_000
MOST_ROUNDS = 100_000
MOST_FOLDS = 1_000
MOST_ROWS_IN_FOLDS = 100_000_000
MOST_LAYERS = 100
MOST_WEIGHTS = 100_000_000
MOST_TREE_BINS = 20_000_000
MOST_SAMPLES = 1_000_000
MOST_SEEDS = 100

AUTO: Any = "auto"
"""Leaves a setting to the recipe that suits the data set, the model and the privacy settings."""

PositiveInt = Annotated[int, Ge(1)]
NonNegativeInt = Annotated[int, Ge(0)]
Check = Callable[[str, Any], Any]
"""Takes a key and its value, and returns the value's normal form or raises `SettingsError`."""

_BOUNDS = {"gt": "above", "ge": "of at least", "lt": "and below", "le": "and at most"}


def is_auto(value: object) -> bool:
    return isinstance(value, str) and value == AUTO


def validate(settings: Any, prefix: str, **checks: Check) -> None:
    """Check each field of a frozen dataclass against its annotation, or by its entry in `checks`.

    It stores the normal forms, so that 1 and 1.0 are one setting. "auto" passes where it is the default.
    """
    for field in fields(settings):
        value = getattr(settings, field.name)
        if not (is_auto(value) and is_auto(field.default)):
            check = checks.get(field.name, partial(checked, annotation=field.type))
            object.__setattr__(settings, field.name, check(prefix + field.name, value))


def checked(key: str, value: Any, annotation: Any) -> Any:
    """Check a value strictly against a type annotation, and return its normal form."""
    adapter = _adapter(annotation)
    try:
        return adapter.validate_python(_as_python(value), strict=True)
    except ValueError:  # pydantic's ValidationError
        raise SettingsError(f"{key} {_describe_fault(value, adapter.core_schema)}") from None


@cache
def _adapter(annotation: Any) -> Any:
    from pydantic import TypeAdapter

    return TypeAdapter(annotation)


def _as_python(value: Any) -> Any:
    """Turn NumPy's integers into Python's, and a list into a tuple."""
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) and not isinstance(value, bool) else value
    if hasattr(value, "__float__"):  # pydantic would take NumPy's True, or a tensor, for a float.
        return object()
    return tuple(value) if isinstance(value, list) else value


def _describe_fault(value: Any, schema: Mapping[str, Any]) -> str:
    """Say what a pydantic schema needs, as the rest of a sentence that starts with the key."""
    match schema["type"]:
        case "nullable":
            return _describe_fault(value, schema["schema"])
        case "int" if isinstance(value, Integral) and int(value) > schema.get("le", math.inf):
            return f"is {int(value):,}, which is above the limit of {schema['le']:,}. Lower it."
        case "int":
            needed = f"a whole number of at least {schema['ge']}"
        case "float":
            limits = {bound: schema[bound] for bound in _BOUNDS if schema.get(bound, math.inf) < math.inf}
            needed = "a finite number" if schema.get("lt") == math.inf else "a number"
            needed += "".join(f" {_BOUNDS[bound]} {limit:g}" for bound, limit in limits.items())
        case "bool":
            needed = "true or false"
        case "tuple":
            needed = 'a list of names, such as ["a", "b"]'
        case _:
            needed = f"a fedsim.{schema['cls'].__name__}(...)"
    return f"must be {needed}, not {value!r}."


def whole(key: str, value: Any, least: int = 1, most: int | None = None) -> int:
    """Check a whole number from `least` to `most`."""
    return checked(key, value, Annotated[int, Interval(ge=least, le=most)])


def number(key: str, value: Any, low: float = 0, high: float = math.inf, ends: str = "()") -> float:
    """Check a number in an interval. `ends` says which ends belong to it, as in "(]"."""
    bounds = {"ge" if ends[0] == "[" else "gt": low, "le" if ends[1] == "]" else "lt": high}
    return checked(key, value, Annotated[float, Interval(**bounds)])


def flag(key: str, value: Any) -> bool:
    return checked(key, value, bool)


def choice(key: str, value: Any, options: Sequence[str]) -> str:
    """Check that a value is one of the options, and suggest the nearest if it is not."""
    if value not in options:
        raise SettingsError(f"{key} cannot be {value!r}. {suggestion(str(value), options)}")
    return str(value)


def path(key: str, value: Any) -> str:
    """Check a path, and return it as text."""
    if not isinstance(value, str | os.PathLike):
        raise SettingsError(f"{key} must be a path, not {value!r}.")
    return str(os.fspath(value))


def optional(check: Check) -> Check:
    return lambda key, value: None if value is None else check(key, value)


def one_of(*options: str) -> Check:
    return partial(choice, options=options)


def check_sweep_size(runs: float, what: str = "This sweep") -> None:
    if runs > MOST_RUNS:
        raise SettingsError(f"{what} has more than the limit of {MOST_RUNS:,} runs. Split it into several.")
