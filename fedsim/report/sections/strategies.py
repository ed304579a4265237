"""Strategies side by side: paired differences from FedAvg, rounds to a given score, and bytes sent."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from matplotlib.figure import Figure as Canvas

from fedsim.report.findings.comparison import compare_groups
from fedsim.report.findings.finding import Answer
from fedsim.report.findings.scores import judge_models
from fedsim.report.render import style
from fedsim.report.render.blocks import Block, Figure, Section, TableBlock
from fedsim.report.render.tabulate import measured, signed, tabulate
from fedsim.report.runs.scores import Scoreboard, compared_metrics
from fedsim.report.runs.series import Named
from fedsim.report.sections.captions import score_intervals
from fedsim.report.sections.learning_curves import Curve, curves_figure
from fedsim.report.sections.rounds_to_target import strategy_costs
from fedsim.report.words import about, by_verdict, change
from fedsim.wording import file_name

_MOST_FINDINGS = 4
_LEADS = {
    Answer.BETTER: "Better",
    Answer.WORSE: "Worse",
    Answer.SAME: "The same",
    Answer.UNDECIDED: "Undecided",
    Answer.UNMEASURED: "Not paired",
}


def section(sets: Sequence[tuple[str, Named]], board: Scoreboard) -> Section:
    """Build the section that compares strategies with their baseline."""
    order = list(dict.fromkeys(name for _, named in sets for name, _ in named))
    blocks: list[Block] = []
    for label, named in sets:
        baseline, groups = named[0][0], [group for _, group in named]
        caption = f"each strategy less {baseline}, paired on the same seeds and test rows."
        colours = [style.categorical_colour(order.index(name)) for name, _ in named]
        curves = [
            Curve(name, group, colour, line=style.LINES[order.index(name) % len(style.LINES)])
            for (name, group), colour in zip(named, colours, strict=True)
        ]
        blocks += [
            _differences(label, caption, named, board),
            Figure(
                file_name("strategy_differences", label),
                about(label, f"{caption} {score_intervals(groups)}"),
                partial(_draw, named=named, colours=colours, board=board),
                (7.0, 0.8 + 0.3 * len(named)),
            ),
            strategy_costs(label, named, board),
            curves_figure(
                file_name("strategy_curves", label),
                about(label, "test scores by round."),
                [("", curves)],
                board[groups[0]].main_metric,
            ),
        ]
    findings = [about(label, _finding(named, board)) for label, named in sets[:_MOST_FINDINGS]]
    return Section("Strategies", findings, blocks, upfront=True)


def _finding(named: Named, board: Scoreboard) -> str:
    """Word each strategy's verdict against the baseline."""
    (baseline, first), *others = named
    items = []
    for name, group in others:
        gap = judge_models(board[group], board[first], baseline)
        evidence = f" {change(gap.metric, gap.estimate)} in {gap.metric.label}"
        items.append(
            (
                gap.verdict,
                name + (", which shares no seed with it" if gap.verdict == Answer.UNMEASURED else evidence),
            )
        )
    allowance = ", allowing for their number" if len(others) > 1 else ""
    return f"strategies against {baseline}{allowance}. {by_verdict(_LEADS, items, 4, ':')}"


def _differences(label: str, caption: str, named: Named, board: Scoreboard) -> TableBlock:
    """Tabulate each strategy's scores, and their differences from the baseline's."""
    baseline = board[named[0][1]]
    rows: list[dict[str, Any]] = []
    for name, group in named:
        scored = board[group]
        row: dict[str, Any] = {"strategy": name}
        for metric in compared_metrics(group for _, group in named):
            row[metric.label] = measured(scored.scores()[metric])
            row[f"difference in {metric.label}"] = (
                math.nan if scored is baseline else signed(compare_groups(scored, baseline, metric))
            )
        pairs = group.scores().index.intersection(baseline.group.scores().index)
        rows.append({**row, "pairs": len(pairs)})
    return tabulate(
        file_name("strategy_differences", label),
        about(label, caption),
        rows,
        intervals=score_intervals([group for _, group in named]),
    )


def _draw(canvas: Canvas, named: Named, colours: Sequence[str], board: Scoreboard) -> None:
    metrics = compared_metrics(group for _, group in named)
    layout = style.panels(canvas, len(metrics), sharey=True)
    for axes, metric in zip(layout, metrics, strict=True):
        axes.axvline(0, color=style.GREY, linewidth=1)
        for place, (_, group) in enumerate(named[1:]):
            gap = compare_groups(board[group], board[named[0][1]], metric).estimate
            style.with_bars(axes, [place], [gap], across=True, color=colours[place + 1], marker="o")
        axes.set_xlabel(style.safe_text(f"{metric.label} less {named[0][0]}'s"))
        axes.locator_params(axis="x", nbins=5)
    style.name_rows(layout, [style.safe_text(name) for name, _ in named[1:]])
