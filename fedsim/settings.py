"""The frozen groups of settings inside an Experiment."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from fedsim.checks import choice, flag, number, whole
from fedsim.errors import SettingsError

AUTO: Any = "auto"
"""Leaves a setting to the recipe that suits the data set, the model and the privacy settings."""

Check = Callable[[str, Any], Any]


def is_auto(value: object) -> bool:
    return isinstance(value, str) and value == AUTO


def optional(check: Check) -> Check:
    return lambda key, value: None if value is None else check(key, value)


def one_of(*options: str) -> Check:
    return partial(choice, options=options)


def validate(settings: Any, prefix: str, **checks: Check) -> None:
    """Check a frozen dataclass's fields and store their normal form, so that 1 and 1.0 are one setting."""
    for name, check in checks.items():
        value = getattr(settings, name)
        if not (is_auto(value) and is_auto(getattr(type(settings), name))):
            object.__setattr__(settings, name, check(prefix + name, value))


@dataclass(frozen=True, kw_only=True)
class Optimizer:
    """How weights are stepped. `batch_size=None` takes all rows; each earlier turn scales `lr` by `decay`."""

    name: str = AUTO
    lr: float = AUTO
    batch_size: int | None = AUTO
    momentum: float = AUTO
    weight_decay: float = AUTO
    decay: float = AUTO

    def __post_init__(self) -> None:
        validate(
            self,
            "optimizer.",
            name=one_of("adam", "sgd"),
            lr=number,
            batch_size=optional(whole),
            momentum=partial(number, high=1, ends="[)"),
            weight_decay=partial(number, ends="[)"),
            decay=partial(number, high=1, ends="(]"),
        )


def _epsilon(key: str, value: Any) -> float:
    return math.inf if value in (math.inf, "inf") else number(key, value, 0.01, 1000, "[]")


@dataclass(frozen=True, kw_only=True)
class Privacy:
    """Differential privacy for the federated model. `epsilon` covers all rounds together.

    With no `mechanism` there is no privacy, until `epsilon` or `noise_multiplier` is given: that means
    Gaussian noise. `noise_multiplier` takes the place of `epsilon`.
    """

    mechanism: str = AUTO
    epsilon: float | None = None
    noise_multiplier: float | None = None
    delta: float = 1e-5
    clip: float = AUTO
    unit: str = "record"
    trust: str = "local"
    colluding: int = 0
    accounting: str = "tight"
    preprocessing: str = "private"
    audit: bool = False

    def __post_init__(self) -> None:
        validate(
            self,
            "privacy.",
            mechanism=one_of("none", "gaussian", "laplace"),
            epsilon=optional(_epsilon),
            noise_multiplier=optional(partial(number, low=1e-3, high=1e6, ends="[]")),
            delta=partial(number, low=1e-12, high=1, ends="[)"),
            clip=number,
            unit=one_of("record", "client"),
            trust=one_of("local", "central", "secagg"),
            colluding=partial(whole, least=0),
            accounting=one_of("tight", "basic"),
            preprocessing=one_of("private", "exact"),
            audit=flag,
        )
        if self.mechanism == "laplace" and self.trust == "secagg":
            raise SettingsError(
                "privacy.trust=secagg needs privacy=gaussian: the clients' shares of Laplace noise do not "
                "add up to Laplace noise. Use privacy.trust=central or local with privacy=laplace."
            )

    @property
    def enabled(self) -> bool:
        if is_auto(self.mechanism):
            return self.epsilon is not None or self.noise_multiplier is not None
        return self.mechanism != "none"

    @property
    def noisy(self) -> bool:
        """False without privacy, and at ε = inf, where the protocol runs with no clipping and no noise."""
        return self.enabled and (self.noise_multiplier is not None or self.epsilon != math.inf)


@dataclass(frozen=True, kw_only=True)
class Explain:
    """Which SHAP explanations a run computes; docs/reference.md describes each key."""

    method: str = "expected_gradients"
    samples: int = AUTO
    background: int = AUTO
    rows: int | None = AUTO
    floors: bool = AUTO
    seeds: int = 3
    every: int | None = None
    mend: bool = False
    private_importance: bool = False
    show_rows: bool = AUTO

    def __post_init__(self) -> None:
        validate(
            self,
            "explain.",
            method=one_of("expected_gradients", "gradient", "kernel", "permutation"),
            samples=whole,
            background=whole,
            rows=optional(whole),
            floors=flag,
            seeds=partial(whole, least=2),
            every=optional(whole),
            mend=flag,
            private_importance=flag,
            show_rows=flag,
        )
