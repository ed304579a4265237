"""Numbers, lists and names as text. A missing value is a dash, never "nan"."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pandas as pd

from fedsim.stats.intervals import Estimate
from fedsim.tasks.metrics import BRIER, INTEGRATED_BRIER, Metric
from fedsim.types import CENTRAL, FEDERATED, LOCAL_ONLY
from fedsim.wording import listed

DASH = "–"
MODELS = {LOCAL_ONLY: "alone", FEDERATED: "federated", CENTRAL: "central"}


def number(value: float, signed: bool = False) -> str:
    """Format a number with three decimals, or three significant digits if it is very small or large."""
    if math.isnan(value):
        return DASH
    if math.isinf(value):
        return "∞" if value > 0 else "-∞"
    form = (
        ".3f" if value == 0 or 0.0005 <= abs(value) < 1000 else ".0f" if 1000 <= abs(value) < 1e6 else ".3g"
    )
    return f"{value:{'+' if signed else ''}{form}}"


def entry(value: Any) -> str:
    """Format any value for a table's cell."""
    if isinstance(value, float):
        return number(value)
    return DASH if value is None or value is pd.NA else str(value)


def amount(value: float, signed: bool = False) -> str:
    """Format a number in the target's units, which may all be small."""
    return format(value, "+.3g" if signed else ".3g") if 0 < abs(value) < 0.01 else number(value, signed)


def _clear_of_zero(texts: list[str], values: Iterable[float]) -> list[str]:
    """Add digits to an interval that leaves out 0, so that it does not seem to reach it."""
    _, low, high = values
    if low > 0 or high < 0:
        for place, end in ((1, low), (2, high)):
            if not texts[place].strip("+-0."):
                texts[place] = f"{end:+.1g}"
    return texts


def _texts(estimate: Estimate, signed: bool, in_units: bool) -> list[str]:
    """Format an estimate's value and both ends."""
    texts = [
        amount(value, signed) if in_units else number(round(value, 3) + 0.0, signed) for value in estimate
    ]
    return _clear_of_zero(texts, estimate) if signed else texts


def interval(estimate: Estimate, signed: bool = False, in_units: bool = False) -> str:
    """Format an estimate for a table: 0.912 [0.901, 0.923]."""
    mean, low, high = _texts(estimate, signed, in_units)
    return f"{mean} [{low}, {high}]" if estimate.has_interval else mean


def in_brackets(estimate: Estimate) -> str:
    """Format an estimate to follow a name: (0.52, from 0.48 to 0.56)."""
    mean, low, high = map(amount, estimate)
    return f"({mean}, from {low} to {high})"


def percent(estimate: Estimate) -> str:
    """Format a share for a sentence: 91.2% (90.1 to 92.3)."""
    spread = f" ({100 * estimate.low:.1f} to {100 * estimate.high:.1f})" if estimate.has_interval else ""
    return f"{100 * estimate.mean:.1f}%{spread}"


def points(difference: Estimate) -> str:
    """Format a difference of shares for a sentence: +1.2 points (-0.3 to +2.7)."""
    values = [100 * value for value in difference]
    mean, low, high = _clear_of_zero([f"{round(value, 1) + 0.0:+.1f}" for value in values], values)
    return f"{mean} points" + (f" ({low} to {high})" if difference.has_interval else "")


def change(metric: Metric, difference: Estimate) -> str:
    """Format a difference in a metric for a sentence: +0.012 (-0.003 to +0.027), or in points."""
    if metric.percent:
        return points(difference)
    if abs(difference.mean) >= 1000:
        mean, low, high = (number(value, signed=True) for value in difference)
        return f"{mean} ({low} to {high})" if difference.has_interval else mean
    digits = 4 if metric in (BRIER, INTEGRATED_BRIER) else 3  # A rare outcome's differ by very little.
    texts = [
        DASH if math.isnan(value) else f"{round(value, digits) + 0.0:+.{digits}f}" for value in difference
    ]
    mean, low, high = _texts(difference, True, True) if metric.in_units else _clear_of_zero(texts, difference)
    return f"{mean} ({low} to {high})" if difference.has_interval else mean


def level(metric: Metric, value: float) -> str:
    """Format one value of a metric."""
    return f"{value:.1%}" if metric.percent else amount(value) if metric.in_units else number(value)


def in_sentence(metric: Metric, estimate: Estimate) -> str:
    """Format a metric with its estimate: accuracy 91.2% (90.1 to 92.3)."""
    if metric.percent:
        return f"{metric.label} {percent(estimate)}"
    mean, low, high = _texts(estimate, False, metric.in_units)
    return f"{metric.label} {mean} ({low} to {high})" if estimate.has_interval else f"{metric.label} {mean}"


def p_text(p_value: float, name: str = "") -> str:
    """Format a p-value as a paper does: 0.032 or < 0.001, and with a `name`, p = 0.032 or p < 0.001."""
    if p_value < 0.001:
        return f"{name} < 0.001".lstrip()
    return f"{name} = {number(p_value)}" if name else number(p_value)


def joined(*labels: str) -> str:
    """Join the labels that are not empty, with commas."""
    return ", ".join(filter(None, labels))


def about(label: str, sentence: str) -> str:
    """Start a sentence with the label of its setting, if there is one."""
    return f"{label}: {sentence}" if label else capitalised(sentence)


def capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]


def by_verdict(leads: Mapping[Any, str], items: Sequence[tuple[Any, str]], most: int, mark: str = "") -> str:
    """Write a sentence for each verdict that some items have, in the order of `leads`."""
    having = {
        lead: [item for item_verdict, item in items if item_verdict == verdict]
        for verdict, lead in leads.items()
    }
    return " ".join(f"{lead}{mark} {listed(names, most)}." for lead, names in having.items() if names)


def notes_once(pairs: Iterable[tuple[str, str]], labels: int) -> list[str]:
    """List the notes of (note, label) pairs once each, naming the labels of one that not all have."""
    places: dict[str, dict[str, None]] = {}
    for note, label in pairs:
        places.setdefault(note, {})[f"“{label}”"] = None
    return [
        note if len(having) == labels else f"{note} (In {listed(list(having), 3)}.)"
        for note, having in places.items()
    ]
