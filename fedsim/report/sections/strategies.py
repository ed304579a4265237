"""Strategies side by side: paired differences from FedAvg, rounds to a given score, and bytes sent."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from matplotlib.figure import Figure as Canvas
from rich.filesize import decimal

from fedsim.report.findings.finding import Answer, compare_groups
from fedsim.report.findings.protocol import trained_the_same, why_pooled
from fedsim.report.findings.scores import judge_models
from fedsim.report.render import style
from fedsim.report.render.blocks import Block, Figure, Section, Shown, TableBlock, measured, signed, tabulate
from fedsim.report.runs.groups import Group
from fedsim.report.runs.scores import Scoreboard, compared_metrics
from fedsim.report.runs.series import Named
from fedsim.report.sections.captions import score_intervals
from fedsim.report.sections.curves import Curve, curves_figure
from fedsim.report.words import about, by_verdict, change
from fedsim.tasks.metrics import LOSS, Metric, checked_target, target_metric
from fedsim.wording import file_name

_MOST_FINDINGS = 4
_LEADS = {
    Answer.BETTER: "Better",
    Answer.WORSE: "Worse",
    Answer.SAME: "The same",
    Answer.UNDECIDED: "Undecided",
    Answer.UNMEASURED: "Not paired",
    Answer.UNDEFINED: "No verdict, since these settings cannot show an effect of",
}
_TARGET_SHARE = 0.95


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
            _differences_table(label, caption, named, board),
            Figure(
                file_name("strategy_differences", label),
                about(label, f"{caption} {score_intervals(groups)}"),
                partial(_draw_differences, named=named, colours=colours, board=board),
                (7.0, 0.8 + 0.3 * len(named)),
            ),
            _target_table(file_name("strategy_costs", label), label, "strategy", named, board),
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
        if trained_the_same(group, first):
            items.append((Answer.UNDEFINED, name))
            continue
        gap = judge_models(board[group], board[first], baseline)
        evidence = f" {change(gap.metric, gap.estimate)} in {gap.metric.label}"
        items.append(
            (
                gap.verdict,
                name + (", which shares no seed with it" if gap.verdict == Answer.UNMEASURED else evidence),
            )
        )
    allowance = ", allowing for their number" if len(others) > 1 else ""
    text = f"strategies against {baseline}{allowance}. {by_verdict(_LEADS, items, 4, ':')}"
    if any(verdict == Answer.UNDEFINED for verdict, _ in items):
        reason = why_pooled(first)
        text += f" Each such strategy trained the same model as {baseline}{f': {reason}' if reason else ''}."
    return text


def _differences_table(label: str, caption: str, named: Named, board: Scoreboard) -> TableBlock:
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


def _draw_differences(canvas: Canvas, named: Named, colours: Sequence[str], board: Scoreboard) -> None:
    """Draw each setting's difference in score from the first one, in a panel for each metric."""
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


def target_section(board: Scoreboard) -> Section:
    """Build the section on rounds to a target, for the settings that have a `target_score`."""
    by_target: dict[tuple[Metric, float], list[tuple[str, Group]]] = {}
    for group in board:
        if given := _given_target(group):
            by_target.setdefault(given, []).append((group.label or "federated", group))
    names = [f"rounds_to_target_{place + 1}" for place in range(len(by_target))]
    return Section(
        "Rounds to target",
        blocks=[
            _target_table(name if len(names) > 1 else "rounds_to_target", "", "setting", named, board)
            for name, named in zip(names, by_target.values(), strict=True)
        ],
    )


def set_target(groups: Sequence[Group], target_score: float) -> None:
    """Set `target_score` for this report alone. The stored runs keep their own."""
    for group in groups:
        metric = target_metric(group.metric, group.history().columns)
        group.settings["target_score"] = checked_target(metric, target_score)


def _given_target(group: Group) -> tuple[Metric, float] | None:
    """The metric and the score that the user set as a target, if any."""
    target = group.settings["target_score"]
    return None if target is None else (target_metric(group.metric, group.history().columns), float(target))


def _target(named: Named, board: Scoreboard) -> tuple[Metric, float, str]:
    """Choose the metric and the score to reach, with a sentence on where that comes from."""
    name, first = named[0]
    if given := _given_target(first):
        return *given, "The target is target_score."
    baseline = board[first]
    kept = all(baseline.main_metric.name in group.history() for _, group in named)
    metric = baseline.main_metric if kept else LOSS
    reached, guess = (
        metric.sign * value for value in (baseline.estimate(metric).mean, baseline.guess(metric))
    )
    target = min(reached, guess + _TARGET_SHARE * (reached - guess))
    target = target if metric.in_units else np.floor(1000 * target) / 1000
    source = (
        f"The target lies {_TARGET_SHARE:.0%} of the way from guessing to {name}'s final {metric.label}; "
        "target_score sets another."
    )
    return metric, metric.sign * target, source


def _bytes(count: float) -> Shown | float:
    """Show a number of bytes."""
    return Shown(count, decimal(round(count))) if math.isfinite(count) else math.nan


def _target_table(file: str, label: str, column: str, named: Named, board: Scoreboard) -> TableBlock:
    """Tabulate the rounds and bytes that these groups take to reach the target."""
    metric, target, source = _target(named, board)
    rows = []
    for name, group in named:
        history = group.history().sort_values("round")
        trainings = history.groupby(["seed", "fold"])
        sent = trainings["bytes_up"].cumsum() + trainings["bytes_down"].cumsum()
        firsts = (
            history.assign(sent=sent)[metric.sign * history[metric.name] >= metric.sign * target]
            .groupby(["seed", "fold"])
            .first()
        )
        rounds, mean = firsts["round"], firsts["round"].mean()
        spread = f" ({rounds.min()} to {rounds.max()})" if len(rounds) > 1 else ""
        rows.append(
            {
                column: name,
                f"target {metric.label}": target,
                "reached in": f"{len(firsts)} of {trainings.ngroups}",
                "rounds to target": Shown(mean, f"{mean:.1f}{spread}") if len(rounds) else math.nan,
                "bytes to target": _bytes(firsts["sent"].mean()),
                "bytes up": _bytes(trainings["bytes_up"].sum().mean()),
                "bytes down": _bytes(trainings["bytes_down"].sum().mean()),
            }
        )
    caption = (
        f"rounds and bytes for one training. {source} Rounds and bytes to target are means (and ranges) over "
        "the trainings that reached it; bytes up and down are for a whole training, over all clients."
    )
    return tabulate(file, about(label, caption), rows)
