"""Does an audit contradict the ε that a run states?"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from decimal import ROUND_FLOOR
from typing import Any

from fedsim.privacy.audit import shown_epsilon
from fedsim.privacy.stages import epsilon_of_stage
from fedsim.privacy.statement import epsilon_text
from fedsim.report.findings.finding import Answer, Conclusion, Finding
from fedsim.report.runs.groups import Group, seed_of
from fedsim.report.runs.scores import Scoreboard
from fedsim.report.words import joined
from fedsim.results import Run
from fedsim.stats.intervals import Estimate

PATHS = {
    "fused": "the fused kernel",
    "dense": "the dense fast path",
    "cnn": "the convolutional fast path",
    "plain": "autograd",
    "together": "the path on which clients train together",
}
_PRECEDENCE = (Answer.REFUTED, Answer.CONSISTENT, Answer.UNDECIDED)


@dataclass(frozen=True)
class Audit(Finding):
    """One run's privacy audit, and its verdict.

    The estimate is the fit's. Without one, its ends are the lower bound from guesses and the stated ε.
    """

    label: str
    group: Group
    run: Run

    @property
    def fit(self) -> dict[str, Any]:
        return _fit(self.run)


def _fit(run: Run) -> dict[str, Any]:
    """The audit's fit of the noise; empty where none was tried, or the canaries moved nothing."""
    fit = run.privacy["audit"]["fit"] or {}
    return fit if "noise_ratio" in fit else {}


def audits(groups: Sequence[Group]) -> list[Audit]:
    """Judge every audited run against the ε that it states.

    Only an audit that would have objected to half the noise can be consistent.
    """
    results = []
    for group in groups:
        for run in (run for run in group.runs if run.privacy.get("epsilon_lower_bound") is not None):
            privacy, fit, stated = run.privacy, _fit(run), epsilon_of_stage(run.privacy)
            estimate, verdict = Estimate(math.nan, shown_epsilon(privacy), stated), Answer.UNDECIDED
            if fit:
                ends = fit["epsilon_low"], fit["epsilon_high"]
                estimate = Estimate(*map(float, (privacy["epsilon_estimate"], *ends)))
            if shown_epsilon(privacy) > stated:
                verdict = Answer.REFUTED
            elif fit and float(fit["epsilon_low_at_half_the_noise"]) > stated:
                verdict = Answer.CONSISTENT
            label = joined(group.label, f"seed {seed_of(run)}" if len(group.runs) > 1 else "")
            results.append(Audit(verdict, estimate, label, group, run))
    return results


def audit(board: Scoreboard) -> Iterator[Conclusion]:
    """Answer for each setting: by a refutation if any seed has one, and else by its sharpest audit."""
    for group in board:
        if audited := audits([group]):
            chosen = min(
                audited, key=lambda result: (_PRECEDENCE.index(result.verdict), -result.estimate.low)
            )
            brief = f"ε about {chosen.estimate.mean:.3g}" if chosen.fit else ""
            yield Conclusion(
                chosen.verdict,
                chosen.estimate,
                group=group,
                metric="epsilon",
                text=_text(chosen),
                brief=brief,
            )


def _text(result: Audit) -> str:
    """Word an audit's verdict and its evidence."""
    privacy, fit, stated = result.run.privacy, result.fit, epsilon_text(epsilon_of_stage(result.run.privacy))
    if math.isinf(epsilon_of_stage(result.run.privacy)):
        return "No ε is stated, so an audit has nothing to object to."
    least = epsilon_text(shown_epsilon(privacy), ROUND_FLOOR)
    text = f"Guessing canaries shows only that ε is at least {least}. "
    if fit:
        estimate, low, high = (f"{value:.3g}".replace("inf", "∞") for value in result.estimate)
        text = (
            f"Canaries sent through the code that trained the model ({PATHS.get(fit['path'], fit['path'])}) "
            f"met {fit['noise_ratio']:.2f} times the noise stated. A parametric fit puts ε at {estimate} "
            f"({low} to {high}), and {stated} is stated. "
        )
    if result.verdict == Answer.REFUTED:
        return f"{text if fit else ''}An audit shows that ε is at least {least}, which contradicts {stated}."
    if result.verdict == Answer.CONSISTENT:
        return text + "The audit would have objected to half the noise. It cannot prove the guarantee."
    if fit:
        remedy = "It needs more rounds or weights, or a model with no randomness of its own."
    elif privacy["audit"]["fit"]:
        remedy = "The canaries moved no weight: start from weights at which the model has a gradient."
    else:
        remedy = "Run the study again, for an audit that also tests the path that trained the model."
    return f"{text}The audit could not have objected to half the noise. {remedy}"
