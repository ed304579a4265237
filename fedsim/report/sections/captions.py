"""What a caption says of the intervals in its figure or table."""

from collections.abc import Sequence

from fedsim.report.runs.explanations import Explained
from fedsim.report.runs.groups import Group


def score_intervals(groups: Sequence[Group]) -> str:
    """Say what the intervals of these groups' scores cover."""
    if all(group.is_frozen for group in groups):
        noised = groups[0].at_sites and "private_scores" in groups[0].summary
        return "Intervals are 95%, for the chance of these rows" + (" and the noise." if noised else ".")
    if groups[0].at_sites and "private_scores" in groups[0].summary:
        return (
            "Intervals are 95%. They hold the noise in the scores, and leave out the randomness of training."
        )
    if groups[0].at_sites:
        return "Intervals are 95%, and leave out the randomness of training."
    kinds = {
        "folds": any(group.folds > 1 for group in groups),
        "seeds": any(len(group.runs) > 1 for group in groups),
    }
    over = " and ".join(kind for kind, several in kinds.items() if several)
    more = (
        f"widened where {over} differ by more than their rows explain"
        if over
        else "which leaves out the randomness of training"
    )
    return f"Intervals are 95%, from resampling the test rows, {more}."


def interval_note(settings: Sequence[Explained], whom: str = "") -> str:
    """Say what the intervals of these settings' explanations cover."""
    over = ["folds"] if any(setting.group.folds > 1 for setting in settings) else []
    over += ["seeds"] if any(len(setting.group.runs) > 1 for setting in settings) else []
    if not over:
        return f"One fold and one seed give {whom}no interval."
    return f"Intervals are 95%, over {' and '.join(over)}."


def series_intervals(settings: Sequence[Explained]) -> str:
    """Say what the intervals cover where distances stand beside scores."""
    scores = "A score's interval is from the sampling of its test rows."
    return f"{interval_note(settings, 'the distances ')} {scores}"
