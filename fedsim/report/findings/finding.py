"""Verdicts, and the one way to set A against B: the paired difference, its interval and the verdict."""

import math
from dataclasses import dataclass
from enum import StrEnum

from fedsim.analyses.scores.score import Score, Scores
from fedsim.report.runs.groups import Group
from fedsim.report.runs.scores import Scored
from fedsim.report.words import number
from fedsim.stats.intervals import Estimate
from fedsim.tasks.metrics import Metric
from fedsim.types import FEDERATED, ModelId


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
    measures. In a list of many, `brief` stands for the estimate, and `name` for a subject. `obstacle` says
    why the protocol cannot show the effect, if it cannot.
    """

    group: Group
    text: str
    metric: str
    subject: str | float | None = None
    features: tuple[str, ...] = ()
    name: str = ""
    brief: str = ""
    obstacle: str = ""


def remedy(group: Group, estimate: Estimate, room: float) -> str:
    """Say how many test rows would shrink an interval to `room` on each side of its estimate."""
    times = ((estimate.high - estimate.low) / 2 / room) ** 2 if room > 0 else math.nan
    amount = f"About {max(2, math.ceil(times))} times as many" if times <= 100 else "Many more"
    hint = " (folds=5 tests every row)" if group.folds == 1 else ""
    if group.at_sites and group.noisy and group.owner is None:
        return f"{amount} test rows, or a larger ε, would settle it."
    seeds = ""
    if len(group.runs) > 1:
        seeds = ", or more seeds if they disagree,"
    elif group.noisy:
        seeds = ", or more seeds if the noise sets the trainings apart,"
    return f"{amount} test rows{hint}{seeds} would settle it."


def too_few_seeds(seeds: int) -> str:
    """Say that the seeds, and not the test rows, leave a question open."""
    return (
        f"{seeds} seeds are too few, as they differ by more than the test rows explain. More would settle it."
    )


def margin_text(metric: Metric, margin: float) -> str:
    """Format the margin within which two models count as the same."""
    if metric.in_units:
        return f"{float(f'{margin:.2g}'):g}"
    return f"{100 * margin:g} point" if metric.percent else number(margin).rstrip("0")


@dataclass(frozen=True)
class Comparison(Finding):
    """A against B. The estimate is A less B, and `sd` its SD over folds and seeds.

    `first` and `second` are their scores on the folds and seeds that both have, and `margin` is the least gap
    that matters.

    The estimate has its usual 95% interval, which is the one to show. The verdict goes by `joint`, which is
    widened to hold together with those of the other comparisons. `seeds` is their number, where they limit
    the interval, and else 0.
    """

    metric: Metric
    margin: float
    first: float
    second: float
    sd: float
    joint: Estimate
    seeds: int = 0


def compare(
    first: Score, second: Score, margin: float = 0, tests: int = 1, inflation: float = 1
) -> Comparison:
    """Compare two scores on the same rows. `tests` and `inflation` make the verdict stricter."""
    difference, metric = first - second, first.metric
    joint = difference.estimate(tests, inflation)
    ours, theirs = first.paired_with(second).value, second.paired_with(first).value
    verdict = judge_difference(joint, metric.higher_is_better, margin).verdict
    if verdict == Answer.UNDECIDED and _has_blown_up(metric, ours, theirs, tests):
        verdict = Answer.WORSE
    return Comparison(
        verdict=verdict,
        estimate=difference.estimate(),
        metric=metric,
        margin=margin,
        first=ours,
        second=theirs,
        sd=difference.sd,
        joint=joint,
        seeds=len(difference.by_seed) if difference.limited_by_seeds else 0,
    )


def _has_blown_up(metric: Metric, ours: float, theirs: float, tests: int) -> bool:
    """Say whether our error, in a metric that has no worst value, is too many times theirs to be chance.

    Models that blow up do so by wildly different amounts, so their interval spans 0. But by Markov's
    inequality an error is 40 times its expectation in at most one case of 40.
    """
    low, high = metric.range
    best, worst = (high, low) if metric.higher_is_better else (low, high)
    if metric.higher_is_better is None or math.isfinite(worst) or not math.isfinite(best):
        return False
    return abs(ours - best) > 40 * tests * abs(theirs - best) > 0


def compare_groups(
    scored: Scored, other: Scored, metric: Metric, other_model: ModelId = FEDERATED, tests: int = 1
) -> Comparison:
    """Compare one group's federated model with a model of another group, or of the same one."""
    same_rows = scored.group.folds == other.group.folds
    theirs = other.scores(other_model) if same_rows else Scores()
    return compare(scored.scores()[metric], theirs[metric], scored.margin(metric), tests)


def judge_difference(
    difference: Estimate, higher_is_better: bool | None, margin: float | None = None
) -> Finding:
    """Say `same` if the interval lies within the margin; else `better` or `worse` if it leaves out 0."""
    if margin is not None and difference.inside(-margin, margin):
        return Finding(Answer.SAME, difference)
    if higher_is_better is None or not difference.excludes(0):
        return Finding(Answer.UNDECIDED, difference)
    return Finding(Answer.BETTER if (difference.low > 0) == higher_is_better else Answer.WORSE, difference)
