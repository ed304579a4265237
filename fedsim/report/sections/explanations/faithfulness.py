"""The section on whether explanations are faithful: their curves, their scores, and both by ε."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure as Canvas

from fedsim.explain.faithfulness import CURVES
from fedsim.report.findings.faithfulness import (
    MARGIN,
    SHARE_MARGIN,
    against_chance,
    mean_score,
    privacy_effect,
    row_scores,
    trainings,
)
from fedsim.report.render import style
from fedsim.report.render.blocks import Block, Figure, Section, TableBlock, Text, signed, tabulate
from fedsim.report.runs.explanations import Explained
from fedsim.report.runs.series import EpsilonSeries, epsilon_series
from fedsim.report.sections.explanations.marks import Style, title
from fedsim.report.words import about
from fedsim.stats.comparisons import FEDERATED_POOLED, PERSONAL_LOCAL, SCENARIOS, WITHOUT_NOISE
from fedsim.wording import file_name

_MOST_CURVES = 3
_MOST_SERIES = 9
_MODELS = SCENARIOS | {PERSONAL_LOCAL: "personal", WITHOUT_NOISE: "control at ε = ∞"}
_ORDERS: dict[str, Style] = {
    "explanation": {"color": style.ORANGE, "marker": "o", "label": "the explanation's order"},
    "occlusion": {"color": style.BLUE, "linestyle": "--", "label": "each feature tested alone"},
    "random": {"color": style.GREY, "linestyle": ":", "label": "a random order"},
}
_INTERVALS = "Intervals are 95%, over rows and, where there are several, trainings."
_METHOD = Text(
    "An explanation is faithful if the features that it ranks first are those that move the model's output. "
    "That says nothing of whether the model is right. Features are ranked by the size of their values.",
    (
        "Deletion replaces them, in that order, with the values of background rows. Insertion puts them "
        "back into the background. Each score is the area gained over a random order, so 0 is chance. "
        f"The verdict is yes if their mean reaches {MARGIN} and its interval lies above 0, and no if the "
        f"interval lies below {MARGIN}.",
        "Occlusion orders the features by testing each alone, or each of 64 blocks if there are more. It "
        "shows what a good order gains on this model.",
        "Randomisation is how far the ranking moves when the trained weights are drawn at random: one less "
        "the rank correlation. At 0 the explanation ignores the model.",
    ),
)


def faithfulness_section(settings: Sequence[Explained]) -> list[Section]:
    """Build the section, for the settings whose explanations were tested."""
    settings = [setting for setting in settings if len(setting.table("faithfulness"))]
    if not settings:
        return []
    blocks: list[Block] = [_METHOD]
    if len(settings) <= _MOST_CURVES:
        blocks += map(_curves, settings)
    blocks += [_scores(settings), *_by_epsilon(settings)]
    questions = ("faithfulness", "privacy_faithfulness")
    return [Section("Are the explanations faithful?", [], blocks, questions=questions)]


def _curves(setting: Explained) -> Figure:
    """Build the figure of the federated model's deletion and insertion curves."""
    stored = setting.table("faithfulness_curves", scenario=FEDERATED_POOLED)
    means = stored.groupby(["curve", "order", "share"])["value"].mean()
    labels = {"deletion": ("deleted", "Change in the output"), "insertion": ("inserted", "Output regained")}

    def draw(canvas: Canvas) -> None:
        for axes, curve in zip(canvas.subplots(1, len(CURVES), sharey=True), CURVES, strict=True):
            for order, look in _ORDERS.items():
                axes.plot(means[curve, order], **look)
            verb, measure = labels[curve]
            axes.set(
                title=curve.title(), xlabel=f"Share of the features {verb}", ylabel=measure, ylim=(0, 1.03)
            )
        style.legend_below(canvas)

    caption = (
        "the federated model's output as features are deleted or inserted, in shares of each row's largest "
        "change, as a mean over rows. A faithful order rises early. The table has the areas' intervals."
    )
    name = file_name("faithfulness_curves", setting.label)
    return Figure(name, about(setting.label, caption), draw, (7.0, 2.9))


def _scores(settings: Sequence[Explained]) -> TableBlock:
    """Tabulate each scenario's scores and verdict."""
    table = []
    for setting in settings:
        for scenario, name in _MODELS.items():
            if len(rows := row_scores(setting, scenario)):
                gains = {key.title(): signed(mean_score(rows, key)) for key in (*CURVES, "occlusion")}
                table.append(
                    {"Setting": setting.label, "Explanation": name, "Trainings": trainings(rows), **gains}
                    | {"Randomisation": mean_score(rows, "randomisation")}
                    | {"Better than chance": against_chance(rows).verdict.value}
                )
    caption = (
        f"The explanations' gains over a random order, and their distance under random weights. {_INTERVALS}"
    )
    return tabulate("faithfulness", caption, table)


def _by_epsilon(settings: Sequence[Explained]) -> list[Block]:
    """Build the figure and the table of faithfulness by ε."""
    effects = {setting: privacy_effect(setting, settings) for setting in settings if setting.group.noisy}
    table = [
        {"Setting": setting.label, "ε": f"{setting.group.epsilon:g}", "Share reached": effect.share}
        | {"At ε = ∞": effect.share_without_noise, "Change": signed(effect.estimate)}
        | {"Verdict": effect.verdict.value}
        for setting, effect in effects.items()
        if not effect.obstacle
    ]
    caption = (
        "The share of occlusion's gain that the federated explanations reach, with noise and without. "
        "Noise can spread a model over more features, which lowers the gain of any order: a share allows for "
        f"that. It is the same if the change lies within ±{SHARE_MARGIN}. {_INTERVALS}"
    )
    swept = [
        series
        for series in epsilon_series([setting.group for setting in settings])
        if series.reference or len(series.groups) > 1
    ]
    figures = [_epsilon_figure(swept[:_MOST_SERIES], settings)] if swept else []
    return [*figures, *([tabulate("faithfulness_by_epsilon", caption, table)] if table else [])]


def _epsilon_figure(all_series: Sequence[EpsilonSeries], settings: Sequence[Explained]) -> Figure:
    """Build the figure of the gains by ε, with a panel for each series."""
    scores = {setting.group: row_scores(setting) for setting in settings}

    def draw(canvas: Canvas) -> None:
        for axes, series in zip(style.panels(canvas, len(all_series), sharey=True), all_series, strict=True):
            groups = [*series.groups, *filter(None, [series.reference])]
            for order, column, shift in (("explanation", "gain", -0.03), ("occlusion", "occlusion", 0.03)):
                gains = [mean_score(scores[group], column) for group in groups]
                style.with_bars(axes, np.arange(len(groups)) + shift, gains, **_ORDERS[order])
            axes.axhline(0, **_ORDERS["random"])
            axes.set_xticks(
                range(len(groups)), [f"{group.epsilon:g}".replace("inf", "∞") for group in groups]
            )
            axes.set(xlabel="ε (smaller is more private)", ylabel="Gain over a random order")
            title(axes, series.label)
        style.legend_below(canvas)

    caption = f"The mean of the deletion and insertion scores of the federated model, by ε. {_INTERVALS}"
    return Figure("faithfulness_by_epsilon", caption, draw, style.panels_size(len(all_series)))
