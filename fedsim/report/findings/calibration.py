"""Do a model's risks, or its predicted values, match what happened?"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from fedsim.analyses.scores.bootstrap import CALIBRATION, VALUE_CALIBRATION
from fedsim.analyses.scores.parts import FEWEST_EVENTS
from fedsim.analyses.scores.score import Scores
from fedsim.report.findings.finding import Answer, Conclusion, remedy
from fedsim.report.runs.groups import Group
from fedsim.report.runs.scores import Scoreboard, Scored
from fedsim.report.words import amount, capitalised, in_sentence, number
from fedsim.stats.intervals import Estimate, proportion
from fedsim.tasks.metrics import BIAS, MEAN_RISK, SLOPE, VALUE_SD
from fedsim.types import FEDERATED, ModelId
from fedsim.wording import counted, listed

SLOPES = (0.8, 1.25)
LEVEL_MARGIN = 0.2
"""The mean risk may miss the observed share p by this times p (1 - p): about as much in odds."""
BIAS_MARGIN = 0.1
"""The mean prediction may miss the observed mean by so many SDs of the target."""
_SLOPE_MEANS = " A slope of 1 means that high and low {} lie as far apart as the outcomes do."


class Calibration(NamedTuple):
    """Two verdicts: on the level of the risks, and on their spread. `excess` is mean risk less observed.

    `margin` is the excess that is accepted. Numbers, unlike risks, are `in_units`.
    """

    on_level: Answer
    on_slope: Answer
    observed: float
    excess: Estimate
    slope: Estimate
    margin: float
    in_units: bool

    @property
    def verdict(self) -> Answer:
        both = {self.on_level, self.on_slope}
        return Answer.OFF if Answer.OFF in both else Answer.OK if both == {Answer.OK} else Answer.UNDECIDED

    @property
    def overfits(self) -> bool:
        return self.on_slope == Answer.OFF and self.slope.mean < 1

    @property
    def level_text(self) -> str:
        """Describe the mean prediction beside the mean observed outcome."""
        if self.in_units:
            predicted, observed = amount(self.observed + self.excess.mean), amount(self.observed)
            return f"a mean of {predicted} predicted, {observed} observed"
        return f"{self.observed + self.excess.mean:.1%} predicted, {self.observed:.1%} observed"

    @property
    def faults(self) -> str:
        """Say what is off, as in "too high (...) and too extreme (...)"."""
        level = f"too {'high' if self.excess.mean > 0 else 'low'} ({self.level_text})"
        slope = self.slope.mean
        spread = (
            f"{'too cautious' if slope > 1 else 'too extreme' if slope > 0 else 'misleading'} (slope "
            f"{slope:.2f})"
        )
        parts = {level: self.on_level, spread: self.on_slope}
        return " and ".join(part for part, verdict in parts.items() if verdict == Answer.OFF)


def _judged(estimate: Estimate, widened: Estimate, ideal: float, least: float, most: float) -> Answer:
    """Judge one part of calibration: `ok` inside its limits, `off` if clearly not ideal and outside."""
    if estimate.inside(least, most):
        return Answer.OK
    return Answer.OFF if widened.excludes(ideal) and not least <= estimate.mean <= most else Answer.UNDECIDED


def calibration_of(scores: Scores, tests: int = 1) -> Calibration:
    """Judge the level and the slope of a model's predictions.

    `tests` counts the models or sites that are judged together. Each can be off in two ways.
    """
    in_units = BIAS in scores
    slope, _, mean, excess = (scores[metric] for metric in (VALUE_CALIBRATION if in_units else CALIBRATION))
    observed, gap = mean.value, excess.estimate()
    margin = BIAS_MARGIN * scores[VALUE_SD].value if in_units else LEVEL_MARGIN * observed * (1 - observed)
    if excess.events < FEWEST_EVENTS and in_units:
        on_level = on_slope = Answer.UNDECIDED
    elif excess.events < FEWEST_EVENTS:  # Too few to resample, or to fit a slope.
        bound = proportion(observed, excess.units, 2 * tests).times(-1).shifted(observed + excess.value)
        on_level, on_slope = _judged(bound, bound, 0, -margin, margin), Answer.UNDECIDED
    else:
        on_level = _judged(gap, excess.estimate(2 * tests), 0, -margin, margin)
        on_slope = _judged(slope.estimate(), slope.estimate(2 * tests), 1, *SLOPES)
    return Calibration(on_level, on_slope, observed, gap, slope.estimate(), margin, in_units)


def overall(scored: Scored, model: ModelId = FEDERATED) -> Calibration:
    """Judge a model's calibration on all test rows. Where they have sites, the slope is that within them."""
    scores = scored.scores(model)
    if _has_slope_within_sites(scored, model):
        scores = Scores(scores | {scored.slope_metric: scored.slope_within_sites(model)})
    return calibration_of(scores, scored.settings)


def _has_slope_within_sites(scored: Scored, model: ModelId = FEDERATED) -> bool:
    return scored.has_sites and scored.slope_within_sites(model).estimate().has_interval


def _levels_off(scored: Scored) -> dict[str, Calibration]:
    """Find the real sites at which the level of the predictions is clearly off. Overall those can cancel."""
    by_site = scored.by_real_site if scored.has_sites else {}
    tests = scored.settings * max(
        1, sum(scores[MEAN_RISK].events >= FEWEST_EVENTS or BIAS in scores for scores in by_site.values())
    )
    judged = {name: calibration_of(scores, tests) for name, scores in by_site.items()}
    return {
        name: at_site._replace(on_slope=Answer.UNDECIDED)
        for name, at_site in judged.items()
        if at_site.on_level == Answer.OFF
    }


def _where_off(scored: Scored, off_at: dict[str, Calibration]) -> str:
    """Word how the level is off at these sites."""
    faults = [
        f"{at_site.faults} at {f'site {name}' if name.isdecimal() else name}"
        for name, at_site in off_at.items()
        if scored.quotable is None or name in scored.quotable
    ]
    if unnamed := len(off_at) - len(faults):
        faults.append(f"off at {counted(unnamed, 'site')} that cannot be shown here")
    return listed(faults, 4)


def risks(group: Group) -> str:
    """Name what this group's calibration is about, for a sentence."""
    if group.task == "survival":
        return f"risks by {group.summary['target']} = {group.summary['horizon']:g}"
    if group.task == "regression":
        return "predictions"
    return "risks" if len(group.classes) == 2 else "probabilities for the classes that it predicts"


def weights_note(group: Group) -> str:
    """Say that class weights shift the risks, where the training had them.

    Under privacy only the built-in data sets have class weights, which are public constants.
    """
    public = group.mechanism == "none" or group.settings["dataset"] in ("ehms", "breast_cancer")
    note = " Class weights shift them on purpose; balance_classes=false gives unshifted ones."
    return note if group.settings["balance_classes"] and public else ""


def calibration(board: Scoreboard) -> Iterator[Conclusion]:
    """Answer for each setting whether the federated model's risks match what happened."""
    for group, scored in board.items():
        if not scored.has(FEDERATED):
            continue
        checked, off_at = overall(scored), _levels_off(scored)
        slope = in_sentence(SLOPE, checked.slope) + (
            " within sites" if _has_slope_within_sites(scored) else ""
        )
        evidence = f"{checked.level_text}, and {slope}, where 1 is ideal"
        if math.isnan(checked.observed):
            text = (
                "cannot be checked: too few test rows were followed so long. An earlier dataset.horizon "
                "would settle it."
            )
        elif checked.verdict == Answer.OFF:
            meaning = _SLOPE_MEANS.format("predictions" if checked.in_units else "risks")
            text = f"are {checked.faults}."
            if checked.on_slope == Answer.OFF:
                text += f" They have {slope}.{meaning}" if scored.has_sites else meaning
        elif off_at:
            text = f"are {_where_off(scored, off_at)}. Over all sites they have {evidence}."
        elif checked.verdict == Answer.OK:
            text = f"match what happened: {evidence}, and {SLOPES[0]} to {SLOPES[1]} is accepted."
        elif checked.slope.has_interval:
            text = f"may or may not match what happened: {evidence}. {_remedy(group, checked)}"
        else:
            text = (
                f"have no calibration slope, as they hardly vary or are never wrong: {checked.level_text}. "
                "More test rows, or a model that learns more, would settle it."
            )
        by_level = checked.on_level == Answer.OFF and checked.on_slope != Answer.OFF
        level = checked.excess.shifted(checked.observed)
        yield Conclusion(
            Answer.OFF if off_at else checked.verdict,
            (level if checked.in_units else level.within(0, 1)) if by_level else checked.slope,
            group=group,
            metric=(MEAN_RISK if by_level else SLOPE).name,
            text=capitalised(f"the {group.model_name}'s {risks(group)} {text}{weights_note(group)}"),
            brief=checked.level_text if by_level else f"slope {number(checked.slope.mean)}",
        )


def _remedy(group: Group, checked: Calibration) -> str:
    """Say what would settle an undecided calibration."""
    if checked.on_slope == Answer.OK:
        margin, miss = checked.margin, abs(checked.excess.mean)
        return remedy(group, checked.excess, margin - miss if miss < margin else miss)
    room = min(checked.slope.mean - SLOPES[0], SLOPES[1] - checked.slope.mean)
    return remedy(group, checked.slope, room if room > 0 else abs(checked.slope.mean - 1))
