"""Is the federated model useful, and how does it compare with another model?"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from fedsim.analyses.scores.score import Scores
from fedsim.report.findings.calibration import Calibration, overall, risks
from fedsim.report.findings.finding import (
    Answer,
    Comparison,
    Conclusion,
    Finding,
    compare,
    compare_groups,
    judge_difference,
    margin_text,
    remedy,
    too_few_seeds,
)
from fedsim.report.runs.groups import Group, seed_of
from fedsim.report.runs.scores import LOSS_MARGIN, Scoreboard, Scored, risk_metric
from fedsim.report.words import change, in_sentence, level, number, percent
from fedsim.stats.intervals import Estimate
from fedsim.tasks.metrics import ACCURACY, LOSS, MAE, RMSE, Metric
from fedsim.types import CENTRAL, FEDERATED, ModelId
from fedsim.wording import listed

USELESS_SHARE = 0.1
"""A model that is not shown to beat guessing is useless if it surely gets less of the way to perfect."""
_CLAUSES = {
    Answer.BETTER: "is better than {other}",
    Answer.WORSE: "is worse than {other}",
    Answer.SAME: "is as good as {other}, to within {margin}",
    Answer.UNDECIDED: "is not shown to be better than, worse than or the same as {other}",
}


def useful(board: Scoreboard) -> Iterator[Conclusion]:
    """Answer for each setting whether the federated model beats guessing."""
    for group, scored in board.items():
        if scored.has(FEDERATED):
            metric = scored.main_metric
            scores = scored.against_guess_within_sites() if scored.has_sites else scored.scores()
            estimate, (verdict, text) = scores[metric].estimate(), _against_guessing(scored, scores)
            brief = f"{metric.label} {level(metric, estimate.mean)}"
            yield Conclusion(verdict, estimate, group=group, metric=metric.name, text=text, brief=brief)


def _against_guessing(scored: Scored, scores: Scores) -> tuple[Answer, str]:
    """Judge the federated model against guessing by these scores, and word the verdict."""
    metric, group, model = scored.main_metric, scored.group, scored.group.model_name
    score, guess = scores[metric], scores[metric.guessing].value
    overall = in_sentence(metric, scored.estimate(metric))
    if scored.has_sites and math.isnan(score.value):
        return Answer.UNDECIDED, (
            f"Over all sites the {model} has {overall}, but it may only tell the sites apart: too "
            "few test rows can be compared within a site. More of each outcome at each site would settle it."
        )
    # Each fold tests on the others' training rows, so with nothing to learn their luck is shared.
    gap = compare(score, scores[metric.guessing], tests=scored.settings, inflation=min(group.folds, 2))
    gain, to_perfect = gap.joint.times(metric.sign), abs(bool(metric.higher_is_better) - guess)
    little, guessing = USELESS_SHARE * to_perfect, f"where guessing gets {level(metric, guess)}"
    judged = in_sentence(metric, score.estimate())
    evidence = f"{judged}{' within sites' if scored.has_sites else ''}, {guessing}."
    if judged != overall:
        evidence += f" Over all sites together it has {overall}."
    evidence += _in_plain_terms(scored)
    if gain.low > 0:
        return Answer.YES, f"The {model} beats guessing: {evidence}"
    # A model that blows up does so by wildly different amounts, which no interval bounds.
    if gain.mean < -to_perfect:
        return Answer.NO, f"The {model} is far worse than guessing: {evidence}"
    if gain.high < 0:
        return Answer.NO, f"The {model} is worse than guessing: {evidence}"
    if gain.high < little:
        return Answer.NO, f"The {model} gains little or nothing over guessing: {evidence}"
    if gap.seeds:
        by_seed = listed([level(metric, value) for value in score.by_seed], 5)
        return Answer.UNDECIDED, (
            f"{gap.seeds} seeds are too few to tell whether the {model} beats guessing: their "
            f"{metric.label} is {by_seed}, {guessing}. More seeds would settle it."
        )
    strict = ""
    if gap.estimate.times(metric.sign).low > 0:
        strict = " The verdict is stricter than this interval: it allows for shared rows and other settings."
    settle = remedy(group, gain, max(gain.mean, little - gain.mean))
    return (
        Answer.UNDECIDED,
        f"The {model} is not shown to be better than guessing: {evidence}{strict} {settle}",
    )


def _in_plain_terms(scored: Scored) -> str:
    """Add a score that a reader knows, such as accuracy, beside that of guessing."""
    if scored.group.at_sites and scored.private:  # With its noise, a second score would need its interval.
        return ""
    if scored.group.task == "survival":
        brier = risk_metric(scored.group)
        ours, guess = (level(brier, value) for value in (scored.estimate(brier).mean, scored.guess(brier)))
        whom = scored.guessed_for(brier)
        sentence = f" Its {brier.label} is {ours}, and that of one Kaplan-Meier curve for {whom} {guess}."
        return sentence if scored.main_metric is not brier else ""
    if scored.group.task == "regression":
        error = RMSE if scored.main_metric is MAE else MAE
        ours, guess = (level(error, value) for value in (scored.estimate(error).mean, scored.guess(error)))
        return f" Its {error.label} is {ours}, and that of one value for {scored.guessed_for(error)} {guess}."
    if scored.main_metric is ACCURACY:
        return ""
    threshold = (
        f" at a threshold of {scored.group.settings['threshold']:g}" if len(scored.group.classes) == 2 else ""
    )
    whose = "the" if (whom := scored.guessed_for(ACCURACY)) == "all rows" else f"{whom}'s"
    return (
        f" Its accuracy{threshold} is {percent(Estimate(scored.estimate(ACCURACY).mean))}, and {whose} "
        f"commonest class holds {scored.guess(ACCURACY):.1%} of the rows."
    )


@dataclass(frozen=True)
class Judgement(Finding):
    """A verdict on two models, from one or two comparisons. `clause` words it, and `notes` are sentences."""

    metric: Metric
    clause: str
    notes: str

    def conclusion(self, group: Group, opening: str, subject: str | float | None = None) -> Conclusion:
        """Make the entry of findings.json, whose text starts with `opening`."""
        return Conclusion(
            self.verdict,
            self.estimate,
            group=group,
            subject=subject,
            metric=self.metric.name,
            text=f"{opening} {self.clause}.{self.notes}",
            brief=f"{self.metric.label} {change(self.metric, Estimate(self.estimate.mean))}",
        )


def verdict_clause(comparison: Comparison, other: str) -> str:
    """Word a verdict, as in "is better than the central one"."""
    margin = margin_text(comparison.metric, comparison.margin)
    return _CLAUSES[comparison.verdict].format(other=other, margin=margin)


def evidence_text(comparison: Comparison) -> str:
    """Give both scores and their difference, as in "AUROC 0.810 against 0.790, a difference of ..."."""
    metric = comparison.metric
    return (
        f"{metric.label} {level(metric, comparison.first)} against {level(metric, comparison.second)}, a "
        f"difference of {change(metric, comparison.estimate)}"
    )


def comparison_remedy(group: Group, comparison: Comparison) -> str:
    """Say what would settle an undecided comparison."""
    if comparison.seeds:
        return too_few_seeds(comparison.seeds)
    size = abs(comparison.estimate.mean)
    settle = remedy(group, comparison.joint, max(size, comparison.margin - size))
    alone = judge_difference(comparison.estimate, comparison.metric.higher_is_better, comparison.margin)
    if alone.verdict == Answer.UNDECIDED:
        return settle
    return f"That interval alone would decide it, but the verdict allows for the other comparisons. {settle}"


def _compare_for_verdict(
    scored: Scored, other: Scored, metric: Metric, model: ModelId, comparisons: int = 0
) -> Comparison:
    """Compare two models, allowing for the number of comparisons and of metrics that verdicts go by."""
    metrics = 2 if scored.group.by_risks else 1
    return compare_groups(scored, other, metric, model, (comparisons or scored.settings) * metrics)


def judge_models(
    scored: Scored, other: Scored, name: str, model: ModelId = FEDERATED, comparisons: int = 0
) -> Judgement:
    """Judge the federated model against a model of `other`, which the sentence calls `name`.

    The verdict allows for so many `comparisons`; by default, one for each setting.
    """
    metric, group = scored.main_metric, scored.group
    comparison = _compare_for_verdict(scored, other, metric, model, comparisons)
    if math.isnan(comparison.estimate.mean):
        clause = (
            f"cannot be compared with {name}: they share no seed and fold in which {metric.label} is defined"
        )
        notes = " The same seeds and folds, each with rows of every kind, would settle it."
        return Judgement(Answer.UNMEASURED, comparison.estimate, metric, clause, notes)
    evidence = evidence_text(comparison)
    clause = f"{verdict_clause(comparison, name)}: {evidence}"
    notes = f" {comparison_remedy(group, comparison)}" if comparison.verdict == Answer.UNDECIDED else ""
    ranking = Judgement(comparison.verdict, comparison.estimate, metric, clause, notes)
    if not group.by_risks:
        return ranking
    brier = _compare_for_verdict(scored, other, risk_metric(group), model, comparisons)
    return _with_risks(ranking, evidence, brier, scored, other, name, model)


def worse_risks(scored: Scored, other: Scored, model: ModelId) -> bool:
    """Whether its Brier score is clearly worse: by more than the margin, or with only its own risks off."""
    brier = _compare_for_verdict(scored, other, risk_metric(scored.group), model)
    return _clearly_worse(brier, overall(scored), overall(other, model))


def _clearly_worse(brier: Comparison, ours: Calibration, theirs: Calibration) -> bool:
    gap = brier.joint
    only_ours_is_off = ours.verdict == Answer.OFF and theirs.verdict != Answer.OFF
    return gap.low > 0 and (gap.mean > brier.margin or only_ours_is_off)


def _with_risks(
    ranking: Judgement,
    evidence: str,
    comparison: Comparison,
    scored: Scored,
    other: Scored,
    name: str,
    model: ModelId,
) -> Judgement:
    """Let calibration worsen or unsettle the verdict on discrimination. It never improves it."""
    metric, gap = comparison.metric, comparison.estimate
    ours, theirs = overall(scored), overall(other, model)
    brier = f"the {metric.label} differs by {change(metric, gap)}, where less is better"
    our_faults = f" Its {risks(scored.group)} are {ours.faults}." if ours.verdict == Answer.OFF else ""
    if ranking.verdict != Answer.WORSE and _clearly_worse(comparison, ours, theirs):
        if ranking.verdict == Answer.BETTER:
            clause = f"ranks rows better than {name} ({evidence}), but gives worse risks: {brier}"
            notes = f"{our_faults} metric={ranking.metric.name} or metric={metric.name} would settle it."
            return Judgement(Answer.UNDECIDED, ranking.estimate, ranking.metric, clause, notes)
        return Judgement(
            Answer.WORSE,
            gap,
            metric,
            f"gives worse risks than {name}: {brier}",
            f"{our_faults} It has {evidence}.",
        )
    if ranking.verdict == Answer.SAME and not comparison.joint.high <= comparison.margin:
        clause = f"ranks rows as well as {name} ({evidence}), but may give worse risks: {brier}"
        notes = f"{our_faults} {comparison_remedy(scored.group, comparison)}"
        return Judgement(Answer.UNDECIDED, gap, metric, clause, notes)
    others = f" The risks of {name} are {theirs.faults}." if theirs.verdict == Answer.OFF else ""
    return Judgement(
        ranking.verdict, ranking.estimate, ranking.metric, ranking.clause, our_faults + others + ranking.notes
    )


def federated_vs_central(board: Scoreboard) -> Iterator[Conclusion]:
    """Answer for each setting how the federated model compares with the central one."""
    for group, scored in board.items():
        if scored.has(CENTRAL):
            private = group.mechanism != "none"
            name = "the central one without privacy" if private else "the central one"
            judgement = judge_models(scored, scored, name, CENTRAL)
            if judgement.verdict != Answer.WORSE:
                judgement = replace(judgement, notes=judgement.notes + _overfitting(scored))
            opening = "The private federated model" if private else "The federated model"
            yield _of_two_models(judgement, group).conclusion(group, opening)


def _of_two_models(judgement: Judgement, group: Group) -> Judgement:
    """Qualify a verdict where the central model is of another kind, which may itself be the cause."""
    ours = group.settings["model"]
    if (theirs := group.settings["central_model.name"]) == ours:
        return judgement
    notes = f"{judgement.notes} The federated model is {ours}, and the central one {theirs}."
    if judgement.verdict != Answer.BETTER:
        return replace(judgement, notes=notes)
    notes += (
        f" The lead may be that of the model alone: model={ours} gives it to both, which would settle it."
    )
    clause = judgement.clause.replace("is better than", "scores above")
    return replace(judgement, verdict=Answer.UNDECIDED, clause=clause, notes=notes)


def _overfitting(scored: Scored) -> str:
    """Warn if the central model was trained past its best, which flatters federation."""
    best = scored.group.history(CENTRAL).groupby(["seed", "fold"])[LOSS.name].min().mean()
    if scored.group.classes:
        kept, margin = scored.scores(CENTRAL)[LOSS].value, scored.margin(LOSS)
    else:
        kept, margin = _kept_loss(scored.group), LOSS_MARGIN * best
    note = (
        f" The central model overfits, which flatters federation: its test loss rose from {number(best)} to "
        f"{number(kept)}. Lower central_epochs, or set patience."
    )
    return note if kept - best > 2 * margin else ""


def _kept_loss(group: Group) -> float:
    """The central model's mean test loss, in the rounds that were kept."""
    losses = group.history(CENTRAL).set_index(["seed", "fold", "round"])[LOSS.name]
    kept = [
        (seed_of(run), *fold_and_round)
        for run in group.runs
        for fold_and_round in enumerate(run.summary["kept_rounds"][CENTRAL.name])
    ]
    return float(losses.reindex(kept).mean())
