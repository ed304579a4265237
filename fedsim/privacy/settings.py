"""The `privacy` keys."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

from fedsim.errors import SettingsError
from fedsim.validation import AUTO, choice, flag, is_auto, number, one_of, optional, validate, whole

ADAPTIVE = "adaptive"


def _clip(key: str, value: Any) -> float | str:
    return choice(key, value, (AUTO, ADAPTIVE)) if isinstance(value, str) else number(key, value)


def _epsilon(key: str, value: Any) -> float:
    return math.inf if value in (math.inf, "inf") else number(key, value, 0.01, 1000, "[]")


@dataclass(frozen=True, kw_only=True)
class Privacy:
    """Differential privacy for the federated model, for `Experiment(privacy=...)`.

    The central and the local-only models are never private. `Run.privacy` states the guarantee that a run
    gave, and what it does not cover.

    Parameters
    ----------
    mechanism : {"none", "gaussian", "laplace"}, default="auto"
        The noise. Gaussian clips in L2 and Laplace in L1. "auto" is "gaussian" if `epsilon` or
        `noise_multiplier` is given, else "none", under which the other arguments have no effect.
    epsilon : float or None, default=None
        The budget for all rounds together, from 0.01 to 1,000; 10 if only a mechanism is chosen. `math.inf`
        runs the private protocol with no clipping and no noise.
    noise_multiplier : float or None, default=None
        Noise scale over sensitivity. It takes the place of `epsilon`.
    delta : float, default=1e-5
        The δ of (ε, δ). Keep it below one over the number of training rows.
    clip : float or "adaptive", default="auto"
        Bound on the norm of one example's gradient, or with `unit="client"` of one client's update.
        "adaptive" follows a quantile of those norms from round to round, and is paid for from ε.
    quantile : float, default="auto"
        The share of norms that an adaptive clip leaves whole, above 0 and below 1. "auto" is 0.95 for
        records and 0.5 for clients.
    unit : {"record", "client"}, default="record"
        What is protected: one row, or one group where the data set has groups; or a whole client.
    neighbours : {"replace", "zero_out"}, default="replace"
        What ε hides with `unit="record"`: replacing a row with any other, or with one that adds nothing.
        Most papers state the second, which needs about half the noise. A run states both.
    trust : {"local", "central", "secagg"}, default="local"
        Who adds the noise: each client, the server, or the clients in shares under secure aggregation
        (Gaussian only).
    colluding : int, default=0
        Under "secagg", the number of clients that may side with the server.
    half_weight : int, default="auto"
        Under "local" with `unit="record"`, a client of n rows has the weight n² / (n + `half_weight`), since
        a small one sends mostly noise. 0 weighs by size.
    accounting : {"tight", "basic"}, default="tight"
        How the releases add up to ε. "basic" splits ε evenly among the steps, and so needs more noise.
    preprocessing : {"private", "exact"}, default="private"
        "private" takes the features' scaling from public constants, or pays for it from ε. "exact" fits it
        on the rows, outside ε.
    noise_source : {"secret", "seed"}, default="auto"
        Where the noise comes from. "secret" takes a key that fedsim makes once, in your configuration folder.
        "seed" repeats on any machine, and so protects nothing. "auto" is "secret" for your own data, and
        "seed" for the built-in data sets.
    audit : bool, default=False
        Also test ε by experiment: a parametric estimate from the code that trained the model, and a lower
        bound.

    Examples
    --------
    >>> import fedsim
    >>> experiment = fedsim.Experiment(privacy=fedsim.Privacy(epsilon=1, trust="central"))
    >>> experiment.privacy.epsilon, experiment.privacy.delta, experiment.privacy.unit
    (1.0, 1e-05, 'record')
    """

    mechanism: str = AUTO
    epsilon: float | None = None
    noise_multiplier: float | None = None
    delta: float = 1e-5
    clip: float | str = AUTO
    quantile: float = AUTO
    unit: str = "record"
    neighbours: str = "replace"
    trust: str = "local"
    colluding: int = 0
    half_weight: int = AUTO
    accounting: str = "tight"
    preprocessing: str = "private"
    noise_source: str = AUTO
    audit: bool = False

    def __post_init__(self) -> None:
        validate(
            self,
            "privacy.",
            mechanism=one_of("none", "gaussian", "laplace"),
            epsilon=optional(_epsilon),
            noise_multiplier=optional(partial(number, low=1e-3, high=1e6, ends="[]")),
            delta=partial(number, low=1e-12, high=1, ends="[)"),
            clip=_clip,
            quantile=partial(number, high=1),
            unit=one_of("record", "client"),
            neighbours=one_of("replace", "zero_out"),
            trust=one_of("local", "central", "secagg"),
            colluding=partial(whole, least=0),
            half_weight=partial(whole, least=0),
            accounting=one_of("tight", "basic"),
            preprocessing=one_of("private", "exact"),
            noise_source=one_of("secret", "seed"),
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

    @property
    def needs_secret(self) -> bool:
        return self.noisy and self.noise_source == "secret"
