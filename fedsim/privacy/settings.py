"""The `privacy` keys."""

import math
from dataclasses import dataclass
from typing import Annotated, Any

from annotated_types import Interval

from fedsim.errors import SettingsError
from fedsim.keys import AGREED, Agreed, Decides, Only, check_keys, key
from fedsim.validation import AUTO, NonNegativeInt, choice, is_auto, number, one_of, optional

ADAPTIVE = "adaptive"
_NOT_SEEDED = Only("secret", "the hub knows the seed, and could take the noise out")
_NEEDS_EPSILON = Agreed((None,), "an owner approves an ε. Give privacy.epsilon")
_NOT_CENTRAL = Agreed(
    ("local", "secagg"), "the hub would see every site's sums before any noise. Use local or secagg"
)
_NOT_BY_CLIENT = Agreed(("record",), "the hub knows each site by name and size. Use privacy.unit=record")
_NOT_EXACT = Agreed(
    ("private",), "scaling would leave without noise, and ε would be false. Give dataset.bounds"
)
_NO_AUDIT = Agreed((False,), "it trains on the rows without noise. Audit the study in simulation")
_Multiplier = Annotated[float, Interval(ge=1e-3, le=1e6)]


def _clip(name: str, value: Any) -> float | str:
    return choice(name, value, (AUTO, ADAPTIVE)) if isinstance(value, str) else number(name, value)


def _epsilon(name: str, value: Any) -> float:
    return math.inf if value in (math.inf, "inf") else number(name, value, 0.01, 1000, "[]")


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

    mechanism: str = key(AUTO, Decides.FEDERATED, AGREED, one_of("none", "gaussian", "laplace"))
    epsilon: float | None = key(None, Decides.NOISE, AGREED, optional(_epsilon))
    noise_multiplier: _Multiplier | None = key(None, Decides.NOISE, _NEEDS_EPSILON)
    delta: Annotated[float, Interval(ge=1e-12, lt=1)] = key(1e-5, Decides.NOISE, AGREED)
    clip: float | str = key(AUTO, Decides.FEDERATED, AGREED, _clip)
    quantile: Annotated[float, Interval(gt=0, lt=1)] = key(AUTO, Decides.FEDERATED, AGREED)
    unit: str = key("record", Decides.FEDERATED, _NOT_BY_CLIENT, one_of("record", "client"))
    neighbours: str = key("replace", Decides.FEDERATED, AGREED, one_of("replace", "zero_out"))
    trust: str = key("local", Decides.FEDERATED, _NOT_CENTRAL, one_of("local", "central", "secagg"))
    colluding: NonNegativeInt = key(0, Decides.NOISE, AGREED)
    half_weight: NonNegativeInt = key(AUTO, Decides.FEDERATED, AGREED)
    accounting: str = key("tight", Decides.NOISE, AGREED, one_of("tight", "basic"))
    preprocessing: str = key("private", Decides.FEDERATED, _NOT_EXACT, one_of("private", "exact"))
    noise_source: str = key(AUTO, Decides.NOISE, _NOT_SEEDED, one_of("secret", "seed"))
    audit: bool = key(False, Decides.FEDERATED, _NO_AUDIT)

    def __post_init__(self) -> None:
        check_keys(self, "privacy.")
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
