"""What every conclusion has: a verdict, and the estimate that it rests on."""

import math
from dataclasses import dataclass
from enum import StrEnum

from fedsim.report.runs.groups import Group
from fedsim.report.words import number
from fedsim.stats.intervals import Estimate
from fedsim.tasks.metrics import Metric


class Answer(StrEnum):
    """A verdict. `UNDECIDED` has an interval too wide to tell, and `UNMEASURED` lacks what would judge it."""

    YES, NO = "yes", "no"
    OK, OFF = "ok", "off"
    BETTER, WORSE, SAME = "better", "worse", "same"
    BEYOND, WITHIN, MIXED = "beyond", "within", "mixed"
    REFUTED, CONSISTENT = "refuted", "consistent"
    UNDECIDED, UNMEASURED, UNDEFINED = "undecided", "unmeasured", "undefined"


@dataclass(frozen=True)
class Finding:
    """A verdict, and the estimate that it rests on."""

    verdict: Answer
    estimate: Estimate


@dataclass(frozen=True, kw_only=True)
class Conclusion(Finding):
    """One entry of findings.json: a finding on one of the registered questions, for one setting and subject.

    `text` stands by itself, and says what would settle an undecided one. `metric` names what the estimate
    measures. In a list of many, `brief` stands for the estimate, and `name` for a subject.
    """

    group: Group
    text: str
    metric: str
    subject: str | float | None = None
    features: tuple[str, ...] = ()
    name: str = ""
    brief: str = ""


def remedy(group: Group, estimate: Estimate, room: float) -> str:
    """Say how many test rows would shrink an interval to `room` on each side of its estimate."""
    times = ((estimate.high - estimate.low) / 2 / room) ** 2 if room > 0 else math.nan
    amount = f"About {max(2, math.ceil(times))} times as many" if times <= 100 else "Many more"
    hint = " (folds=5 tests every row)" if group.folds == 1 else ""
    seeds = ", or more seeds if they disagree," if len(group.runs) > 1 else ""
    return f"{amount} test rows{hint}{seeds} would settle it."


def margin_text(metric: Metric, margin: float) -> str:
    """Format the margin within which two models count as the same."""
    if metric.in_units:
        return f"{float(f'{margin:.2g}'):g}"
    return f"{100 * margin:g} point" if metric.percent else number(margin).rstrip("0")
