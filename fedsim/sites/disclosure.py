"""What leaves a site in a study, and what its ε covers, in the same words for its owner and the report."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from fedsim.privacy.statement import epsilon_text, privacy_record
from fedsim.settings.summed import learns_from_sums
from fedsim.training.design import Design
from fedsim.wording import counted

_EPSILONS = ("epsilon_spent", "epsilon_replace_one", "epsilon_zero_out", "delta")
_SIDE_RELEASES = {
    "statistics": "of the numeric columns that have no declared bounds",
    "target": "of the target",
    "groups": "of the groups' numbers of rows",
    "centring": "of the scaled rows and of their classes",
}


def what_leaves(design: Design) -> list[str]:
    """List all that a site sends, in the order in which it leaves."""
    records = "rows" if design.dataset.groups is None else "groups"
    before = (
        f"Before the study, in the description that the owner sends: the names and kinds of the file's "
        f"columns, its rounded number of {records}, the classes that enough {records} have and, for "
        "survival, a rounded time of follow-up."
    )
    if design.plan.multiplier:
        return [before, *_with_noise(design, records)]
    return [before, *_without_noise(design)]


def _with_noise(design: Design, records: str) -> Iterator[str]:
    plan = design.plan
    yield (
        f"On joining: the file's number of {records}, with or without an outcome, and what follows from it: "
        "how many of them train, and the size of the noise."
    )
    if plan.side_counts:
        sums = [f"{count} {_SIDE_RELEASES[kind]}" for kind, count in plan.side_counts.items()]
        yield f"Before training, histograms or sums with the site's whole noise: {'; '.join(sums)}."
    if plan.pooled:
        yield (
            f"{_rounds(design)}: one sum of clipped gradients, with the site's whole noise. It is also "
            "masked, but ε does not count on that."
        )
    else:
        yield f"{_rounds(design)}: the model's weights, after steps with clipping and the site's whole noise."
    yield (
        "Nothing else. No score, count, mean or explanation leaves, nor anything of the site's own model: "
        "they go into a report for its owner. Once the study is approved, no refusal or error depends on a "
        "value in the file."
    )


def _without_noise(design: Design) -> Iterator[str]:
    yield (
        "On joining: the numbers of usable rows, training rows and test rows, and whether several have a "
        "class that no site names."
    )
    yield _for_exact_scaling(design)
    yield _in_exact_training(design)
    yield (
        "Unless the site's policy withholds them, or too few of its test rows have one of the outcomes: the "
        "scores of the federated model and of its own on the test rows, with their variances, and the "
        "numbers of test rows by outcome and by fixed bins of predicted risk."
    )
    if design.experiment.explain:
        yield (
            "On the same terms: the mean and variance of each input over the test rows, the mean size of "
            "each column's SHAP values, and mean distances between explanations."
        )
    yield (
        "None of this has noise. No row is sent as such, nor the site's own model or the text of an error, "
        "but a hub can work out single rows and their outcomes from sums, weights and scores."
    )


def _for_exact_scaling(design: Design) -> str:
    if design.plan.enabled:
        releases = sum(design.plan.side_counts.values())
        return f"For scaling: {counted(releases, 'histogram or sum', 'histograms or sums')} over the rows."
    text = (
        "For scaling: each number's count, mean and sum of squares, whether a column has gaps, and the names "
        "and counts of the categories that enough rows have."
    )
    if design.dataset.task.name == "regression":
        return f"{text} The target's sum and sum of squares."
    if design.dataset.task.name == "survival":
        return f"{text} The numbers of events and of censored rows at each time, to two digits."
    return f"{text} The number of rows in each class, where the model needs it."


def _in_exact_training(design: Design) -> str:
    experiment, when = design.experiment, _rounds(design)
    if learns_from_sums(experiment) and experiment.model.target == "glm":
        text = (
            f"{when}, and of one more fit to all rows: the sum of the rows' losses, gradients and Hessians."
        )
    elif learns_from_sums(experiment):
        text = (
            f"{when}: the count and summed gradients of the rows in each bin of each column and each node of "
            "a tree. A bin can hold one row, and shows its value to two digits."
        )
    elif design.plan.pooled:
        text = f"{when}: one sum of the rows' gradients."
    else:
        text = f"{when}: the model's weights after training on the rows, and their mean loss."
    if design.plan.settings.trust == "secagg":
        text += " It is masked, so that a hub which follows the protocol sees only the total of all sites."
    return text


def _rounds(design: Design) -> str:
    rounds = f"In each of up to {counted(design.experiment.rounds, 'round')}"
    return f"{rounds} of {len(design.folds)} folds" if len(design.folds) > 1 else rounds


def privacy_at_sites(design: Design, ledger: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Make privacy.json. The hub sees every fold's model, so its ε and δ are of all folds together."""
    record = privacy_record(design.plan, ledger, None, list(_uncovered(design)))
    if (folds := len(design.folds)) > 1 and math.isfinite(record["epsilon_spent"] or math.inf):
        record |= {key: folds * record[key] for key in _EPSILONS}
        if group := record["group"]:
            record["group"] = group | {key: folds * group[key] for key in ("epsilon", "delta")}
        record["statement"].insert(
            0,
            f"The hub saw the models of all {folds} folds, which together spent at most ε = "
            f"{epsilon_text(record['epsilon_spent'])} and δ = {record['delta']:g}. What follows is of one "
            "fold.",
        )
    return record


def _uncovered(design: Design) -> Iterator[str]:
    yield (
        "What each owner declares before the study is public: that the site takes part, its columns and "
        "their kinds, its size and its classes. So is each file's notation, such as its decimal mark."
    )
    if design.dataset.task.name == "survival":
        yield "Unless dataset.horizon gives it, the horizon is a rounded time that the owners declared."
    yield "What stays at a site. Its owner's report and its own model have no noise, and must stay there."
    yield (
        "Other studies of the same rows. Each site's ledger adds those up; it cannot know of a patient's "
        "others."
    )
    yield "How long a site takes to answer, and the rounding errors of its sums, which ε takes as exact."
