"""The one way to set A against B: the paired difference, its interval and the verdict."""

from dataclasses import dataclass

from fedsim.analyses.scores.score import Score, Scores
from fedsim.report.findings.finding import Answer, Finding
from fedsim.report.runs.scores import Scored
from fedsim.stats.intervals import Estimate
from fedsim.tasks.metrics import Metric
from fedsim.types import FEDERATED, ModelId


@dataclass(frozen=True)
class Comparison(Finding):
    """A against B. The estimate is A less B, and `sd` its SD over folds and seeds.

    `first` is A's score on the folds and seeds that both have, and `margin` the least gap that matters.
    """

    metric: Metric
    margin: float
    first: float
    sd: float

    @property
    def second(self) -> float:
        """B's score on the same folds and seeds."""
        return self.first - self.estimate.mean


def compare(
    first: Score, second: Score, margin: float = 0, tests: int = 1, inflation: float = 1
) -> Comparison:
    """Compare two scores on the same rows. `tests` and `inflation` widen the interval, as in `Score`."""
    difference, metric = first - second, first.metric
    estimate = difference.estimate(tests, inflation)
    verdict = judge_difference(estimate, metric.higher_is_better, margin).verdict
    return Comparison(verdict, estimate, metric, margin, first.paired_with(second).value, difference.sd)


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
