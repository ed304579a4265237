"""Finding a site that records a number in another unit, from a few figures of each site.

A change of unit shifts the logarithms of the values and keeps their spread, whatever the column's skew or its
share of zeros. Sites whose patients differ seldom lie as far apart.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fedsim.data.doubts import Question
from fedsim.data.tables.names import words_of
from fedsim.stats.censoring import EVENT
from fedsim.wording import listed

FEWEST_VALUES = 10
_CONSTANT_ROWS = 20
_SAMPLE_ROWS = 20_000
_LEAST_FACTOR, _CLEAR_FACTOR, _RATE_FACTOR = 1.7, 5, 4
_LEAST_SPREADS, _SPREADS, _NO_OVERLAP = 1.2, 2.5, 8
_BINNED_SPREADS, _BINNED_FACTOR = 3.5, 2.15
_FACTORS = {
    2.2046: "pounds and kilograms",
    2.54: "centimetres and inches",
    7: "days and weeks",
    10: "mg/L and mg/dL",
    12: "months and years",
    18.016: "glucose in mg/dL and mmol/L",
    30.4375: "days and months",
    38.67: "cholesterol in mg/dL and mmol/L",
    88.42: "creatinine in µmol/L and mg/dL",
    100: "centimetres and metres",
    365.25: "days and years",
    1000: "grams and kilograms",
}
_TIME_FACTORS = (7, 12, 30.4375, 365.25)
_TIME_WORDS = frozenset({"age", "time", "duration", "stay", "los", "days", "weeks", "months", "years"})


@dataclass(frozen=True)
class Magnitude:
    """The size of one site's values: the mean and SD of log |x| over those that are not 0.

    `error` is the standard error of that mean. `top_share` is the share of the commonest value, and
    `event_rate` the events per unit of a survival time.
    """

    rows: int
    log_mean: float = math.nan
    log_sd: float = math.nan
    error: float = math.inf
    top_share: float = 0.0
    event_rate: float = math.nan

    @classmethod
    def of(cls, numbers: np.ndarray, events: np.ndarray | None = None) -> "Magnitude":
        """Measure a site's numbers, or its survival times with their `events`."""
        known = numbers[~np.isnan(numbers)]
        sample = known[:: len(known) // _SAMPLE_ROWS + 1]
        if len(known) < FEWEST_VALUES:
            return cls(0)
        top_share = np.unique(sample, return_counts=True)[1].max() / len(sample)
        logs = np.log(np.abs(sample[sample != 0]))
        if len(logs) < FEWEST_VALUES:
            return cls(len(known), top_share=float(top_share))
        n_events = 0 if events is None else np.sum(events == EVENT)
        rate = n_events / known.sum() if n_events >= 5 else math.nan
        figures = logs.mean(), logs.std(), logs.std() / math.sqrt(len(logs)), top_share, rate
        return cls(len(known), *map(float, figures))


def unit_questions(
    name: str, by_site: Mapping[str, Magnitude], is_time: bool = False, binned: bool = False
) -> Iterator[Question]:
    """Ask about the sites whose values seem to have another unit than those of the largest site.

    Figures that are `binned` come from noised histograms.
    """
    measured = {site: own for site, own in by_site.items() if math.isfinite(own.error)}
    if len(measured) < 2:
        return
    largest = max(measured, key=lambda site: measured[site].rows)
    usual = measured[largest]
    differs = _other_time_unit if is_time else _other_unit_in_bins if binned else _other_unit
    if not (odd := {site: own for site, own in measured.items() if differs(own, usual)}):
        return
    sizes = [f"{math.exp(own.log_mean):.3g} at {site}" for site, own in (odd | {largest: usual}).items()]
    seen = f"A typical value of '{name}' is {listed(sizes)}."
    guesses = {site: _conversion(own, usual, _likely_factors(name, is_time)) for site, own in odd.items()}
    if all(guesses.values()):
        conversions = {site: guess[1] for site, guess in guesses.items() if guess}
        units = next(guess[0] for guess in guesses.values() if guess)
        yield Question(name, seen, f"If the units differ as {units} do", {"convert": {name: conversions}})
    else:
        key = f"dataset.convert={{{name}:{{{next(iter(odd))}:[FACTOR,OFFSET]}}}}"
        yield Question(name, seen, f"If the units differ, convert them: {key}")


def constant_questions(name: str, by_site: Mapping[str, Magnitude]) -> Iterator[Question]:
    """Ask about the sites at which a measurement has one value in every row."""
    large = {site: own for site, own in by_site.items() if own.rows >= _CONSTANT_ROWS}
    stuck = [site for site, own in large.items() if own.top_share == 1]
    if stuck and any(own.top_share < 0.2 for own in large.values()):
        seen = f"'{name}' has one value in every row at {listed(stuck)}, and varies elsewhere."
        yield Question(name, seen, "If that value stands for 'never recorded', name it in dataset.missing")


def _least_shift(own: Magnitude, usual: Magnitude) -> float:
    """The distance between two sites' log means, less what chance could add."""
    return abs(own.log_mean - usual.log_mean) - 2.5 * math.hypot(own.error, usual.error)


def _other_unit(own: Magnitude, usual: Magnitude) -> bool:
    """Tell whether two sites' values have one shape and lie far apart, or do not overlap at all."""
    shift, (narrow, wide) = _least_shift(own, usual), sorted((own.log_sd, usual.log_sd))
    if not narrow or shift < math.log(_LEAST_FACTOR):
        return False
    same_shape = wide < 2 * narrow and shift > _LEAST_SPREADS * wide
    return shift > _NO_OVERLAP * wide or (
        same_shape and shift > min(_SPREADS * wide, math.log(_CLEAR_FACTOR))
    )


def _other_unit_in_bins(own: Magnitude, usual: Magnitude) -> bool:
    """Coarse bins do not show whether two sites' values have one shape, so a wide gap will do."""
    apart = _least_shift(own, usual) > _BINNED_SPREADS * max(own.log_sd, usual.log_sd)
    return _other_unit(own, usual) or (
        apart and abs(own.log_mean - usual.log_mean) > math.log(_BINNED_FACTOR)
    )


def _other_time_unit(own: Magnitude, usual: Magnitude) -> bool:
    """A longer follow-up makes the times longer. Only another unit also makes the events that much rarer."""
    rates = math.log(own.event_rate / usual.event_rate) * math.copysign(1, usual.log_mean - own.log_mean)
    if math.isnan(rates):
        return _least_shift(own, usual) > math.log(_CLEAR_FACTOR)
    return _least_shift(own, usual) > math.log(_RATE_FACTOR) and rates > math.log(_RATE_FACTOR)


def _likely_factors(name: str, is_time: bool) -> Sequence[float]:
    """List the factors that may be offered. Those of time would fit any other pair of units by chance."""
    if is_time or _TIME_WORDS.intersection(words_of(name)):
        return _TIME_FACTORS
    return [factor for factor in _FACTORS if factor not in _TIME_FACTORS]


def _conversion(own: Magnitude, usual: Magnitude, factors: Sequence[float]) -> tuple[str, list[float]] | None:
    """Name a common pair of units that would explain the shift, with its factor and offset."""
    ours, theirs = math.exp(own.log_mean), math.exp(usual.log_mean)
    if 34 < min(ours, theirs) < 41 and 93 < max(ours, theirs) < 106 and usual.log_sd < 0.06:
        return "°F and °C", [0.555556, -17.7778] if ours > theirs else [1.8, 32]
    shift = abs(own.log_mean - usual.log_mean)
    factor = min(factors, key=lambda factor: abs(math.log(factor) - shift))
    if abs(math.log(factor) - shift) > min(0.05 + 2.5 * math.hypot(own.error, usual.error), 0.3):
        return None
    return _FACTORS[factor], [float(f"{factor if ours < theirs else 1 / factor:.6g}"), 0]
