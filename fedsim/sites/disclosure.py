"""What leaves a site in a study, and what its ε covers, in the same words for its owner and the report."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from fedsim.analyses import listed  # noqa: F401 - an analysis may have queries of its own
from fedsim.clients.query import SumQuery, When, allowed_queries, scopes_of
from fedsim.models.glm.family import Glm
from fedsim.privacy.plan import PrivacyPlan
from fedsim.privacy.statement import epsilon_text, privacy_record
from fedsim.settings.families import family_class
from fedsim.sites import queries  # noqa: F401 - to import them lists them
from fedsim.training.design import Design
from fedsim.wording import counted

_EPSILONS = ("epsilon_spent", "epsilon_replace_one", "epsilon_zero_out", "delta")
_WHEN = {
    When.JOINING: "On joining",
    When.PREPARING: "Before training",
    When.TRAINING: "In training",
    When.ANALYSING: "After training",
    When.SCORING: "Of the test rows",
}
_UNLESS_WITHHELD = ", unless the site's policy withholds them or too few have one of the outcomes"
_NOTHING_ELSE = (
    "Nothing else. No score, count, mean or explanation leaves without noise, nor anything of the site's own "
    "model: they go into a report for its owner. Once the study is approved, no refusal or error depends on "
    "a value in the file."
)
_GLM_TELLS_OF_SITES = (
    "Masks do not hide all of a site in a GLM: some sums have a line for each site, such as for its "
    "intercept, and a hub can choose weights that leave only one site in a total."
)
_WITHOUT_NOISE = (
    "None of this has noise. No row is sent as such, nor the site's own model or the text of an error, but a "
    "hub can work out single rows and their outcomes from sums, weights and scores."
)


def what_leaves(design: Design) -> list[str]:
    """List all that a site sends, in the order in which it leaves."""
    records = design.dataset.unit_word
    before = (
        f"Before the study, in the description that the owner sends: the names and kinds of the file's "
        f"columns, its rounded number of {records}, the classes that enough {records} have, the "
        "common values of columns that hold a few codes, the units that cells state and, for survival, a "
        "rounded time of follow-up."
    )
    noised = design.plan.adds_noise
    only_masked = design.plan.settings.trust == "secagg" and not noised
    fits_glm = design.experiment.rounds and issubclass(family_class(design.experiment.model), Glm)
    return [
        before,
        *_answers(design, When.JOINING),
        *_answers(design, When.PREPARING),
        *_in_training(design),
        *([_GLM_TELLS_OF_SITES] if only_masked and fits_glm else []),
        *_answers(design, When.ANALYSING),
        *_answers(design, When.SCORING),
        _NOTHING_ELSE if noised else _WITHOUT_NOISE,
    ]


def _answers(design: Design, when: When) -> list[str]:
    """Say in one sentence what the site's answers hold in that part of the study, if anything."""
    allowed = allowed_queries(scopes_of(design.experiment, design.dataset))
    disclosures = {query: query.disclosure(scope) for query, scope in allowed if query.when == when}
    if not any(disclosures.values()):
        return []
    sums = [query for query in disclosures if issubclass(query, SumQuery)]
    plan, start = design.plan, _WHEN[when]
    if sums and plan.adds_noise:
        start += f", with {_own_noise(plan)}"
    elif when == When.SCORING:
        start += _UNLESS_WITHHELD
    text = f"{start}: {'; '.join(filter(None, disclosures.values()))}."
    if sums and plan.settings.trust == "secagg":
        text += " Sums leave under masks."
        scopes = dict(allowed)
        own = [disclosures[query] for query in sums if query.leaves_by_site(scopes[query])]
        if by_site := list(filter(None, own)):
            noise = ", and then have the whole noise" if plan.adds_noise else ""
            text += f" These may also leave unmasked, as the site's own{noise}: {'; '.join(by_site)}."
    return [text]


def _own_noise(plan: PrivacyPlan) -> str:
    if plan.settings.trust != "secagg":
        return "the site's whole noise"
    return "the site's share of the noise" + (
        ", or the whole if it has not confirmed the roster" if plan.unconfirmed else ""
    )


def _in_training(design: Design) -> list[str]:
    if design.plan.training_sums or not design.experiment.rounds:
        return _answers(design, When.TRAINING)
    return [_in_noised_training(design) if design.plan.adds_noise else _in_exact_training(design)]


def _in_noised_training(design: Design) -> str:
    if design.plan.pooled:
        return f"{_rounds(design)}: one masked sum of clipped gradients, with {_own_noise(design.plan)}."
    return f"{_rounds(design)}: the model's weights, after steps with clipping and the site's whole noise."


def _in_exact_training(design: Design) -> str:
    if not design.plan.enabled:
        sent = family_class(design.experiment.model).disclosure
    elif design.plan.pooled:
        sent = "one sum of the rows' gradients"
    else:
        sent = "the model's weights after training on the rows"
    text = f"{_rounds(design)}: {sent}."
    if design.plan.settings.trust == "secagg":
        text += " It is masked, so that with a confirmed roster the hub sees only the total of all sites."
    return text


def _rounds(design: Design) -> str:
    rounds = f"In each of up to {counted(design.experiment.rounds, 'round')}"
    trainings = len(scopes_of(design.experiment, design.dataset))
    return f"{rounds} of {trainings} trainings" if trainings > 1 else rounds


def privacy_at_sites(design: Design, ledger: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Make privacy.json. The hub sees every fold's model, so its ε and δ are of all folds together."""
    record = privacy_record(design.plan, ledger, None, list(_uncovered(design)))
    if (folds := len(design.folds)) > 1 and math.isfinite(record["epsilon_spent"] or math.inf):
        record |= {key: folds * record[key] for key in _EPSILONS}
        if record["epsilon_test_rows"]:
            record["epsilon_test_rows"] *= folds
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
    """Yield a sentence for each thing that ε does not cover at real sites."""
    yield (
        "What each owner declares before the study is public: that the site takes part, its columns and "
        "their kinds, its size, its classes, and its common codes and units. So is each file's notation, "
        "such as its decimal mark."
    )
    if design.dataset.task.name == "survival":
        yield "Unless dataset.horizon gives it, the horizon is a rounded time that the owners declared."
    yield "What stays at a site. Its owner's report and its own model have no noise, and must stay there."
    yield (
        "Other studies of the same rows. Each site's ledger counts those; it cannot know of a patient's "
        "others."
    )
    yield "How long a site takes to answer, and the rounding errors of its sums, which ε takes as exact."
