"""What does privacy cost, which ε keeps the model useful, and is the reference a fair one?"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from fedsim.privacy.statement import epsilon_text
from fedsim.report.findings.calibration import overall, risks
from fedsim.report.findings.finding import Answer, Conclusion, Finding
from fedsim.report.findings.scores import Judgement, judge_models, worse_risks
from fedsim.report.runs.groups import BUDGET, Group, value_text
from fedsim.report.runs.scores import Scoreboard, Scored, trained
from fedsim.report.runs.series import EpsilonSeries, differences, epsilon_series
from fedsim.report.words import change, in_sentence
from fedsim.stats.budgets import Range, recommended_range, usefulness_bar
from fedsim.stats.intervals import Estimate
from fedsim.tasks.metrics import Metric
from fedsim.types import FEDERATED
from fedsim.wording import listed

_NOISE_ONLY = (
    *BUDGET,
    "privacy.clip",
    "privacy.delta",
    "privacy.accounting",
    "privacy.audit",
    "privacy.colluding",
)
NOT_FEDERATED = ("explain", "central_", "alone", "hooks", "table_one")
"""The starts of the keys that do not bear on the federated model."""


@dataclass(frozen=True)
class Advice(Finding):
    """Whether a `range` of ε clears the `bar`; undefined where the reference is no better than guessing.

    The estimate is the score at `epsilon`: the range's start, or else the largest ε tried. At the values
    of ε that are `off`, privacy spoils the risks, and they are not recommended. `ranking_from` is
    where the range would start without that rule.
    """

    metric: Metric
    epsilon: float
    bar: float | None
    range: Range | None
    off: list[float]
    ranking_from: float | None


def recommended_epsilon(series: EpsilonSeries, board: Scoreboard) -> Advice:
    """Find the range of ε that keeps most of the reference's gain over guessing."""
    metric = board[series.reference or series.groups[0]].main_metric
    epsilons = [group.epsilon for group in series.groups]
    scores = [board[group].scores()[metric].estimate(len(epsilons)) for group in series.groups]
    verdict, bar, recommended, unbarred, off = Answer.UNMEASURED, None, None, None, []
    if series.reference:
        reference, sign = board[series.reference], metric.sign
        margin = reference.margin(metric)
        if series.reference.by_risks:
            spoilt = (group for group in series.groups if worse_risks(board[group], reference, FEDERATED))
            off = [group.epsilon for group in spoilt if overall(board[group]).verdict == Answer.OFF]
        bar = usefulness_bar(sign * reference.estimate(metric).mean, sign * reference.guess(metric), margin)
        if bar is not None:
            oriented = [score.times(sign) for score in scores]
            recommended, unbarred = (
                recommended_range(epsilons, oriented, bar, margin, barred) for barred in (off, ())
            )
            bar *= sign
        verdict = Answer.UNDEFINED if bar is None else Answer.YES if recommended else Answer.NO
    at = epsilons.index(recommended.low) if recommended else -1
    estimate = board[series.groups[at]].estimate(metric)
    return Advice(
        verdict, estimate, metric, epsilons[at], bar, recommended, off, unbarred.low if unbarred else None
    )


def privacy_cost(board: Scoreboard) -> Iterator[Conclusion]:
    """Answer for each noisy setting how it compares with its reference without noise."""
    # At real sites each further ε would spend the budgets again, so there is never a reference.
    for series in epsilon_series([group for group in trained(board) if not group.at_sites]):
        for group in series.groups:
            opening = f"At ε = {epsilon_text(group.epsilon)} the model"
            cost = _cost(board[group], board[series.reference] if series.reference else None)
            yield cost.conclusion(group, opening, group.epsilon)


def _cost(scored: Scored, reference: Scored | None) -> Judgement:
    """Judge a noisy model against its reference, unless the two differ in more than privacy."""
    group, metric, calibration = scored.group, scored.main_metric, overall(scored)
    off = f" Its {risks(group)} are {calibration.faults}." if calibration.verdict == Answer.OFF else ""
    settle = f" A sweep would settle it: -m privacy.epsilon={epsilon_text(group.epsilon)},inf."
    if reference is None:
        clause = (
            f"reaches {in_sentence(metric, scored.estimate(metric))}, but no run here differs from it in "
            "privacy alone"
        )
        return Judgement(Answer.UNDECIDED, Estimate(math.nan), metric, clause, off + settle)
    plain = reference.group.mechanism == "none"
    name = "the one without privacy" if plain else "the one without clipping and noise"
    cost = judge_models(scored, reference, name)
    notes = cost.notes if group.by_risks else cost.notes + off
    if others := listed(confounders([group], reference.group)):
        if plain:
            clause = (
                f"differs from {name} by {change(cost.metric, cost.estimate)} in {cost.metric.label}, but "
                f"that run also differs in {others}"
            )
            return replace(cost, verdict=Answer.UNDECIDED, clause=clause, notes=off + settle)
        notes += f" That includes what the default settings change with ε: {others}."
    if cost.verdict == Answer.BETTER:
        notes += " No cost shows, but the reference is poorly tuned: better settings for it would settle it."
    return replace(cost, notes=notes)


def confounders(noisy: Sequence[Group], reference: Group) -> list[str]:
    """List what a reference differs in from its noisy runs, besides clipping and noise."""
    keys = {
        key: dict.fromkeys(value_text(member.settings.get(key)) for member in noisy)
        for group in noisy
        for key in differences(group, reference)
        if key not in _NOISE_ONLY and not key.startswith(NOT_FEDERATED)
    }
    settings, plain = noisy[0].settings, reference.mechanism == "none"
    by_record, local = plain and settings["privacy.unit"] == "record", settings["privacy.trust"] == "local"
    scaling = reference.summary["data"]["kind"] == "table" and settings["privacy.preprocessing"] == "private"
    reasons = []
    if by_record and not local:
        reasons.append("its protocol (local training, not one gradient a round)")
    if by_record and local and settings["optimizer.batch_size"] is not None:
        reasons.append("its batches (shuffled, not Poisson-sampled)")
    for key, values in keys.items():
        without = value_text(reference.settings.get(key))
        reasons.append(f"{key} ({without} without noise; {', '.join(values)} with it)")
    if plain and scaling:
        reasons.append("its scaling (fitted exactly on the training rows)")
    return reasons
