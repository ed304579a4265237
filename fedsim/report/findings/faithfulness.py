"""Are the explanations better than chance, and does privacy make them less faithful or only less stable?"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from fedsim.privacy.statement import epsilon_text
from fedsim.report.findings.controls import effects
from fedsim.report.findings.finding import Answer, Conclusion, Finding, judge_difference
from fedsim.report.runs.explanations import REPEAT, Explained
from fedsim.report.runs.scores import Scoreboard, trained
from fedsim.report.runs.series import reference_for
from fedsim.report.words import interval, number
from fedsim.stats.comparisons import FEDERATED_POOLED, WITHOUT_NOISE
from fedsim.stats.intervals import Estimate, crossed_mean

MARGIN = 0.05
"""A smaller gain over a random order is of no account."""
SHARE_MARGIN = 0.1
"""Nor is a smaller change in the share of occlusion's gain that an explainer reaches."""
_LEAST_RANDOMISATION = 0.1
_FEWEST_TRAININGS = 3
_RANGES = {"randomisation": (0, 2), "change": (-math.inf, math.inf)}
"""Of the scores that are no gain, which lies from -1 to 1."""
_UNDECIDED = "not shown to be less, more or equally faithful"
_TRAINING = [*REPEAT, "replicate"]


def tested(board: Scoreboard) -> list[Explained]:
    """List the settings whose explanations were tested."""
    groups = (group for group in board if group.has_explained_rows)
    return [Explained(group) for group in groups if "faithfulness_rows.parquet" in group.summary["tables"]]


def row_scores(setting: Explained, scenario: str = FEDERATED_POOLED) -> pd.DataFrame:
    """Read a scenario's scores by training and row. `gain` is the mean of deletion and insertion."""
    rows = setting.table("faithfulness_rows", scenario=scenario)
    return rows.assign(gain=(rows["deletion"] + rows["insertion"]) / 2)


def trainings(rows: pd.DataFrame) -> int:
    return rows.groupby(_TRAINING).ngroups


def mean_score(rows: pd.DataFrame, column: str) -> Estimate:
    """Average one score over the rows and trainings that have it."""
    rows = rows.dropna(subset=column)
    mean = crossed_mean(rows[column], rows["group"], rows.groupby(_TRAINING).ngroup())
    return mean.within(*_RANGES.get(column, (-1, 1)))


def against_chance(rows: pd.DataFrame) -> Finding:
    """Judge whether an explanation's order gains more than a random one."""
    gain = mean_score(rows, "gain")
    if gain.low > 0 and gain.mean >= MARGIN:
        return Finding(Answer.YES, gain)
    return Finding(Answer.NO if gain.high < MARGIN else Answer.UNDECIDED, gain)


def faithfulness(board: Scoreboard) -> Iterator[Conclusion]:
    """Answer for each setting whether the federated model's explanations are better than chance."""
    for setting in tested(board):
        rows = row_scores(setting)
        finding = against_chance(rows)
        yield Conclusion(
            finding.verdict,
            finding.estimate,
            group=setting.group,
            metric="gain_over_random_order",
            text=_chance_text(finding, rows),
            brief=number(finding.estimate.mean, signed=True),
        )


def _chance_text(finding: Finding, rows: pd.DataFrame) -> str:
    """Word whether explanations beat chance, and whether they depend on the model."""
    if math.isnan(finding.estimate.mean):
        return "The model's output is constant or not finite, so it has nothing to explain."
    lead = {
        Answer.YES: "The federated model's explanations are better than chance",
        Answer.NO: f"The federated model's explanations are no better than chance, to within {MARGIN}",
        Answer.UNDECIDED: "Whether the federated model's explanations are better than chance cannot be told",
    }[finding.verdict]
    text = (
        f"{lead}: deleting and inserting features in their order gains {interval(finding.estimate, True)} "
        "over a random order. An order from testing each feature alone gains "
        f"{interval(mean_score(rows, 'occlusion'), True)}."
    )
    if finding.verdict == Answer.UNDECIDED:
        text += " More explained rows (explain.rows) or folds would settle it."
    if mean_score(rows, "randomisation").high < _LEAST_RANDOMISATION:
        text += " But a model with random weights gets nearly the same ranking: they ignore the model."
    return text


@dataclass(frozen=True)
class PrivacyEffect(Finding):
    """The change, from ε = ∞, in the share of occlusion's gain that the explanations reach.

    `obstacle` says why there is no verdict.
    """

    share: float = math.nan
    share_without_noise: float = math.nan
    obstacle: str = ""


def privacy_effect(setting: Explained, settings: Sequence[Explained]) -> PrivacyEffect:
    """Compare a noisy setting with the same at ε = ∞, on the same rows.

    Noise also spreads a model's reliance over more features, which lowers the gain of any order. So each
    side's gain is taken as a share of what occlusion gains on the same models.
    """
    plain = _without_noise(setting, settings)
    both = row_scores(setting).merge(plain, on=[*_TRAINING, "row_id", "group"], suffixes=("", "_plain"))
    if both.empty:
        remedy = "A sweep with privacy.epsilon=inf, or explain.floors=true, would settle it."
        return _unjudged(f"no model here differs from it in privacy alone. {remedy}")
    both = both.dropna(subset=["gain", "gain_plain"])
    if not both[["occlusion", "occlusion_plain"]].mean().ge(MARGIN).all():
        return _unjudged("on these models no order of the features gains much over a random one.")
    ours, theirs = (_shares(both[f"gain{side}"], both[f"occlusion{side}"]) for side in ("", "_plain"))
    change = mean_score(both.assign(change=ours - theirs), "change")
    if trainings(both) < _FEWEST_TRAININGS:
        return _unjudged("so few trainings do not show how they vary. More folds or seeds would settle it.")
    verdict = judge_difference(change, True, SHARE_MARGIN).verdict
    return PrivacyEffect(verdict, change, ours.mean(), theirs.mean())


def _unjudged(obstacle: str) -> PrivacyEffect:
    return PrivacyEffect(Answer.UNDECIDED, Estimate(math.nan), obstacle=obstacle)


def _without_noise(setting: Explained, settings: Sequence[Explained]) -> pd.DataFrame:
    """Read the scores at ε = ∞: of a sweep's run, or else of the setting's own control."""
    by_group = {other.group: other for other in settings}
    reference = reference_for(setting.group, list(by_group))
    if reference and reference.mechanism != "none":
        return row_scores(by_group[reference])
    control = row_scores(setting, WITHOUT_NOISE)
    return control[:0] if setting.group.faults else control  # The control lacks those too.


def _shares(gains: pd.Series, of_occlusion: pd.Series) -> np.ndarray:
    """Linearise the ratio of two means: the results' mean is that ratio, and their variance its own."""
    ratio = gains.mean() / of_occlusion.mean()
    return np.asarray(ratio + (gains - ratio * of_occlusion) / of_occlusion.mean())


def privacy_faithfulness(board: Scoreboard) -> Iterator[Conclusion]:
    """Answer for each noisy setting whether privacy makes its explanations less faithful."""
    settings = tested(trained(board))
    for setting in (setting for setting in settings if setting.group.noisy):
        effect = privacy_effect(setting, settings)
        yield Conclusion(
            effect.verdict,
            effect.estimate,
            group=setting.group,
            subject=setting.group.epsilon,
            metric="share_of_occlusions_gain",
            text=_privacy_text(setting, effect),
            brief="" if effect.obstacle else number(effect.estimate.mean, signed=True),
        )


def _privacy_text(setting: Explained, effect: PrivacyEffect) -> str:
    """Word what privacy does to faithfulness, and beside that to stability."""
    at = f"At ε = {epsilon_text(setting.group.epsilon)}"
    if effect.obstacle:
        return f"{at} this cannot be told, since {effect.obstacle}"
    noise = effects(setting).get("noise")
    unstable = noise is not None and noise.verdict == Answer.BEYOND
    lead = {
        Answer.WORSE: "less faithful, and less stable too" if unstable else "less faithful",
        Answer.BETTER: "more faithful, though less stable" if unstable else "more faithful",
        Answer.SAME: "only less stable, and no less faithful" if unstable else "no less faithful",
        Answer.UNDECIDED: f"less stable, but {_UNDECIDED}" if unstable else _UNDECIDED,
    }[effect.verdict]
    text = (
        f"{at} the explanations are {lead}: they reach {effect.share:.0%} of what testing each feature alone "
        f"gains, and {effect.share_without_noise:.0%} at ε = ∞ (a change of "
        f"{interval(effect.estimate, True)})."
    )
    if effect.verdict == Answer.UNDECIDED:
        text += " More explained rows, folds or seeds would settle it."
    return text
