"""The section on privacy's cost: scores against ε, and the recommended range of ε."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas

from fedsim.privacy.statement import epsilon_text
from fedsim.report.findings.finding import Answer, compare_groups
from fedsim.report.findings.joining import better_alone
from fedsim.report.findings.privacy_cost import Advice, confounders, recommended_epsilon
from fedsim.report.render import style
from fedsim.report.render.blocks import Block, Figure, Section, TableBlock, Text, signed, tabulate
from fedsim.report.runs.groups import Group, labels
from fedsim.report.runs.scores import Scoreboard, compared_metrics, tabled_metrics
from fedsim.report.runs.series import EpsilonSeries, Panel
from fedsim.report.sections.captions import score_intervals
from fedsim.report.sections.curves import Curve, curves_figure, risk_figures, rounds_table
from fedsim.report.words import about, in_sentence, joined
from fedsim.stats.budgets import KEPT_SHARE
from fedsim.tasks.metrics import ACCURACY, BRIER, INTEGRATED_BRIER, SLOPE, Metric
from fedsim.wording import file_name, listed

# Table 4.4 of Tomé's thesis.
_THESIS = {
    "mnist": {"gaussian": "10 to 20", "laplace": "15 to 30"},
    "fashion_mnist": {"gaussian": "5 or more", "laplace": "1 or more"},
    "femnist": {"gaussian": "15 to 30", "laplace": "20 to 40"},
}
_CREDIT = (
    " The last column is from Table 4.4 of J. P. B. Tomé, Aprendizado Federado e Mecanismos de Privacidade "
    "Diferencial para preservar dados sensíveis em treinamento de modelos de Machine Learning (UFAL, 2024), "
    "for that thesis's own training settings."
)
_RULE = (
    f"The bar is the score that keeps {KEPT_SHARE:.0%} of what the reference without noise gains over "
    "guessing. The range starts at the smallest ε tried from which every final score clears the bar, and "
    "ends where no larger ε gains the margin of sameness. “Sure from” is the smallest of those ε whose whole "
    "interval clears it, allowing for their number. Only the values tried are judged, and on scores alone: "
    "whether an ε protects enough is your decision."
)
_TITLE = "Choosing ε"
_MOST_FINDINGS = 4
_ALONE = {
    Answer.WORSE: "the clients would do better alone, each with its own model and no noise",
    Answer.UNDECIDED: "the clients' own models score higher, though that may be chance",
}
_NO_RANGE = {
    Answer.UNMEASURED: "not known without a reference (add privacy.epsilon=inf)",
    Answer.UNDEFINED: "none (even without noise the model hardly beats guessing)",
    Answer.NO: "none of those tried",
}


def section(panels: Sequence[Panel], board: Scoreboard, in_grid: bool = False) -> Section:
    """Build the section on choosing ε. A grid has drawn its main score already, and draws no risks."""
    if not panels:
        return Section(_TITLE)
    groups = [group for panel in panels for group in panel.groups]
    deciding = {ACCURACY, BRIER, INTEGRATED_BRIER, *(board[group].main_metric for group in groups)}
    metrics = [metric for metric in compared_metrics(groups) if metric in deciding]
    if in_grid:
        metrics = [metric for metric in metrics if metric in (BRIER, INTEGRATED_BRIER)]
    blocks: list[Block] = [_epsilon_figure(panels, board, metric) for metric in metrics]
    blocks += [_ranges_table(panels, board), _cost_table(panels, board)]
    for panel in panels:
        named = list(zip(labels(panel.groups), panel.groups, strict=True))
        title = about(panel.label, "test scores by mechanism and ε.")
        blocks += [
            rounds_table(file_name("privacy_scores", panel.label), title, named, board),
            _panel_curves(panel, board),
        ]
        for series in [] if in_grid else panel.series:
            blocks += risk_figures(
                "privacy_risk_curves", joined(panel.label, series.label), _curves(panel, series), board
            )
    if notes := reference_notes(panels):
        blocks.insert(0, Text("The cost shown here is not that of clipping and noise alone.", tuple(notes)))
    findings = [_finding(panel, board) for panel in panels[:_MOST_FINDINGS]]
    if any(series.reference for panel in panels for series in panel.series):
        findings[-1] += f" A recommended ε keeps {KEPT_SHARE:.0%} of the gain over guessing."
    if len(panels) > _MOST_FINDINGS:
        findings.append(
            f"The recommended ε for the other {len(panels) - _MOST_FINDINGS} settings is tabled below."
        )
    return Section(_TITLE, findings, blocks, upfront=True, questions=("privacy_cost",))


def reference_notes(panels: Sequence[Panel]) -> list[str]:
    """Warn where a reference differs from its noisy runs by more than clipping and noise."""
    notes: dict[str, list[str]] = {}
    for panel in panels:
        for series in panel.series:
            if series.reference and (note := _reference_note(series, series.reference)):
                notes.setdefault(note, []).append(joined(panel.label, series.label))
    count = sum(len(panel.series) for panel in panels)
    return [
        note if len(places) == count else f"{note} (This holds for: {'; '.join(places)}.)"
        for note, places in notes.items()
    ]


def _reference_note(series: EpsilonSeries, reference: Group) -> str:
    """Say how the reference differs from the noisy runs besides the noise, if it does."""
    if not (reasons := confounders(series.groups, reference)):
        return ""
    remedy = "Set these keys yourself to hold them fixed."
    if reference.mechanism == "none":
        remedy = "Add privacy.epsilon=inf to the sweep for a fair reference."
    return f"The reference without noise differs from the noisy runs in {listed(reasons)}. {remedy}"


def _range_text(advice: Advice) -> str:
    """Word a recommended range of ε, or why there is none."""
    if (recommended := advice.range) is None:
        return _NO_RANGE[advice.verdict]
    low = epsilon_text(recommended.low)
    if recommended.high is None:
        return f"{low} or more"
    return low if recommended.high == recommended.low else f"{low} to {epsilon_text(recommended.high)}"


def _finding(panel: Panel, board: Scoreboard) -> str:
    """Word a panel's recommended ε for each series."""
    metric = board[panel.groups[0]].main_metric
    references = list(dict.fromkeys(series.reference for series in panel.series if series.reference))
    parts = []
    if len(references) == 1:
        parts.append(
            f"Without noise the model reaches {in_sentence(metric, board[references[0]].estimate(metric))}."
        )
    for series in panel.series[:_MOST_FINDINGS]:
        advice = recommended_epsilon(series, board)
        score = f"{in_sentence(advice.metric, advice.estimate)} at ε = {epsilon_text(advice.epsilon)}"
        parts.append(f"{series.label} noise: {score}; recommended ε: {_range_text(advice)}.")
        if advice.off:
            parts.append(
                f"It spoils the risks at ε = {listed([epsilon_text(epsilon) for epsilon in advice.off])}."
            )
        parts += [
            f"At ε = {listed([epsilon_text(epsilon) for epsilon in epsilons])} {_ALONE[verdict]}."
            for verdict, epsilons in better_alone(series.groups, board).items()
            if epsilons
        ]
        if advice.ranking_from and not (advice.range and advice.range.low == advice.ranking_from):
            parts.append(f"To rank rows only, ε = {epsilon_text(advice.ranking_from)} is enough.")
    return about(panel.label, " ".join(parts))


def _ranges_table(panels: Sequence[Panel], board: Scoreboard) -> TableBlock:
    """Tabulate the recommended ε of every series."""
    rows: list[dict[str, Any]] = []
    for panel in panels:
        for series in panel.series:
            first = series.groups[0]
            advice = recommended_epsilon(series, board)
            sure = advice.range and advice.range.sure
            rows.append(
                {
                    "data set": panel.label or first.data_name,
                    "mechanism": series.label,
                    "ε tried": ", ".join(epsilon_text(group.epsilon) for group in series.groups),
                    "score": advice.metric.label,
                    "bar": advice.bar,
                    "recommended ε": _range_text(advice),
                    "risks spoilt at": ", ".join(map(epsilon_text, advice.off)),
                    "better alone at": ", ".join(
                        map(epsilon_text, better_alone(series.groups, board)[Answer.WORSE])
                    ),
                    "sure from": epsilon_text(sure) if sure else math.nan,
                    "the thesis recommends": _THESIS.get(first.settings["dataset"], {}).get(first.mechanism),
                }
            )
    credit = _CREDIT if any(row["the thesis recommends"] for row in rows) else ""
    return tabulate("recommended_epsilon", f"Recommended ε. {_RULE}{credit}", rows)


def _cost_table(panels: Sequence[Panel], board: Scoreboard) -> TableBlock | Text:
    """Tabulate each private model's scores less its reference's."""
    pairs = [
        (group, series.reference) for panel in panels for series in panel.series for group in series.groups
    ]
    rows = []
    for group, reference in pairs:
        if reference:
            metrics = [
                metric for metric in tabled_metrics([group]) if metric.guess or metric.name == SLOPE.name
            ]
            costs = {
                metric.label: signed(compare_groups(board[group], board[reference], metric))
                for metric in metrics
            }
            rows.append({"setting": group.label, "reference": reference.label, **costs})
    if not rows:
        return Text(
            "No run here is free of noise. Add privacy.epsilon=inf to the sweep to measure privacy's cost."
        )
    caption = "The private model less its reference, paired on the same seeds and test rows."
    return tabulate("privacy_cost", caption, rows, intervals=score_intervals([group for group, _ in pairs]))


def _plain_name(group: Group) -> str:
    """Name a group without noise."""
    return "no privacy" if group.mechanism == "none" else "ε = ∞"


def _curves(panel: Panel, series: EpsilonSeries) -> list[Curve]:
    """Make a curve for each ε of a series, and for its reference."""
    epsilons = sorted({group.epsilon for series in panel.series for group in series.groups})
    colours = dict(zip(epsilons, style.ordered_colours(len(epsilons)), strict=True))
    curves = [
        Curve(f"ε = {epsilon_text(group.epsilon)}", group, colours[group.epsilon]) for group in series.groups
    ]
    if reference := series.reference:
        curves.append(Curve(_plain_name(reference), reference, style.COLOURS["none"], line="--"))
    return curves


def _panel_curves(panel: Panel, board: Scoreboard) -> Figure:
    """Build a panel's learning curves."""
    rows = [(series.label, _curves(panel, series)) for series in panel.series]
    caption = about(panel.label, "test scores by round, with a curve for each ε.")
    return curves_figure(
        file_name("privacy_curves", panel.label), caption, rows, board[panel.groups[0]].main_metric
    )


def _epsilon_figure(panels: Sequence[Panel], board: Scoreboard, metric: Metric) -> Figure:
    """Build the figure of a metric against ε."""
    caption = f"The federated model's final test {metric.label} against ε; a smaller ε is more private. "
    caption += score_intervals([group for panel in panels for group in panel.groups])
    draw = partial(_draw_by_epsilon, panels=panels, board=board, metric=metric)
    return Figure(f"{metric.name}_by_epsilon", caption, draw, style.panels_size(len(panels), 2, 2.7))


def _draw_by_epsilon(canvas: Canvas, panels: Sequence[Panel], board: Scoreboard, metric: Metric) -> None:
    """Draw a metric against ε, with a curve for each series."""
    kinds = list(
        dict.fromkeys(
            (series.groups[0].mechanism, series.label) for panel in panels for series in panel.series
        )
    )
    for axes, panel in zip(style.panels(canvas, len(panels), 2), panels, strict=True):
        ticks = [float(epsilon_text(group.epsilon)) for group in panel.groups if group.noisy]
        axes.set(xscale="log", xlim=(min(ticks) / 1.25, max(ticks) * 1.25))
        for series in panel.series:
            kind = (series.groups[0].mechanism, series.label)
            variant = [other for other in kinds if other[0] == kind[0]].index(kind)
            style.with_bars(
                axes,
                [group.epsilon for group in series.groups],
                [board[group].estimate(metric) for group in series.groups],
                color=style.COLOURS[kind[0]],
                marker=style.MARKERS[kinds.index(kind) % len(style.MARKERS)],
                linestyle=style.LINES[variant % len(style.LINES)],
                label=style.safe_text(series.label, 70),
            )
        _draw_levels(axes, panel, board, metric)
        style.log_axis(axes.xaxis, ticks)
        axes.set(xlabel="ε", ylabel=f"test {metric.label}", title=style.safe_text(panel.label))
    style.legend_below(canvas)


def _draw_levels(axes: Axes, panel: Panel, board: Scoreboard, metric: Metric) -> None:
    """Draw the scores without noise, and that of guessing, as horizontal lines."""
    for at, (label, group) in enumerate(zip(labels(panel.plain), panel.plain, strict=True)):
        level = board[group].estimate(metric)
        name = style.safe_text(
            label if _plain_name(group) in label else joined(_plain_name(group), label), 70
        )
        dots = 1 if group.mechanism == "none" and len(panel.plain) == 1 else at
        dashes = (0, (6, 2) + (1, 2) * dots)
        axes.axhline(level.mean, color=style.COLOURS["none"], linestyle=dashes, linewidth=1, label=name)
        if level.has_interval:
            axes.axhspan(level.low, level.high, color=style.COLOURS["none"], alpha=0.07, linewidth=0)
    guess = board[panel.groups[0]].guess(metric)
    axes.axhline(guess, color=style.GREY, linestyle=":", linewidth=1, label="guessing")
