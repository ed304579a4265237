"""The questions that stop a study before training: its table's, and one that only its privacy plan raises."""

from collections.abc import Iterator

from fedsim.clients.private_scaling import NumberHistograms, stands_out
from fedsim.clients.query import SumQuery
from fedsim.clients.target import TargetHistogram
from fedsim.data.dataset import Dataset
from fedsim.data.doubts import OpenQuestions, Question
from fedsim.data.tables.cells import as_list, as_text, canonical
from fedsim.privacy.plan import PrivacyPlan
from fedsim.training.design import Fold

_IN_FEW_OCTAVES = 0.6
"""The share of a widely spread column's values that its fullest octaves hold."""


def require_no_questions(dataset: Dataset, plan: PrivacyPlan | None = None, fold: Fold | None = None) -> None:
    """Raise all open questions at once. A private study gives its `plan` and its first `fold`."""
    private = plan is not None and plan.enabled
    questions = [question for question in dataset.questions if private or not question.private]
    if plan is not None and fold is not None:
        questions += target_range_questions(dataset, plan, fold)
    if questions:
        raise OpenQuestions(questions, dataset.given or {})


def target_range_questions(dataset: Dataset, plan: PrivacyPlan, fold: Fold) -> Iterator[Question]:
    """Ask for the target's bounds, where the model would be useless without them."""
    if dataset.given is None or not hides_target(plan, fold):
        return
    name = dataset.task.to_json()["target"]
    if canonical(name) not in {
        canonical(as_text(column)) for column in as_list(dataset.given.get("confirm"))
    }:
        yield Question(
            name,
            f"At this ε, noise hides even the magnitude of '{name}', so the model may be off by any factor.",
            f"Give its range from knowledge, and not from the rows: dataset.bounds={{{name}:[LOW,HIGH]}}",
        )


def hides_target(plan: PrivacyPlan, fold: Fold) -> bool:
    """Say whether the noise would drown the histogram that finds the target's magnitude."""
    return _drowns(TargetHistogram(), plan, fold)


def hides_ranges(columns: list[str], plan: PrivacyPlan, fold: Fold) -> bool:
    """Say whether the noise would drown the histograms that find these columns' ranges."""
    return _drowns(NumberHistograms(columns), plan, fold)


def _drowns(histogram: SumQuery, plan: PrivacyPlan, fold: Fold) -> bool:
    from fedsim.training.prepare import count_noise  # It imports Flower, for which a mistake need not wait.

    # Public bounds spare the first of its two releases, which is the one that finds the magnitude.
    if plan.side_counts.get(histogram.budget_key(), 0) < 2:
        return False
    rows = fold.sizes[fold.cohorts.members].sum()
    return not stands_out(_IN_FEW_OCTAVES * rows, count_noise(histogram, plan, fold))
