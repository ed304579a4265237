"""How many rounds and bytes a training takes to reach a score."""

import math
from collections.abc import Sequence

import numpy as np
from rich.filesize import decimal

from fedsim.report.render.blocks import Section, TableBlock
from fedsim.report.render.tabulate import Shown, tabulate
from fedsim.report.runs.groups import Group
from fedsim.report.runs.scores import Scoreboard
from fedsim.report.runs.series import Named
from fedsim.report.words import about
from fedsim.tasks.metrics import LOSS, Metric, checked_target, target_metric
from fedsim.wording import file_name

_TARGET_SHARE = 0.95


def section(board: Scoreboard) -> Section:
    """Build the section on rounds to a target, for the settings that have a `target_score`."""
    by_target: dict[tuple[Metric, float], list[tuple[str, Group]]] = {}
    for group in board:
        if given := _given_target(group):
            by_target.setdefault(given, []).append((group.label or "federated", group))
    names = [f"rounds_to_target_{place + 1}" for place in range(len(by_target))]
    return Section(
        "Rounds to target",
        blocks=[
            _table(name if len(names) > 1 else "rounds_to_target", "", "setting", named, board)
            for name, named in zip(names, by_target.values(), strict=True)
        ],
    )


def strategy_costs(label: str, named: Named, board: Scoreboard) -> TableBlock:
    """Tabulate each strategy's rounds and bytes to the target score."""
    return _table(file_name("strategy_costs", label), label, "strategy", named, board)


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


def _size(count: float) -> Shown | float:
    """Show a number of bytes."""
    return Shown(count, decimal(round(count))) if math.isfinite(count) else math.nan


def _table(file: str, label: str, column: str, named: Named, board: Scoreboard) -> TableBlock:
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
                "bytes to target": _size(firsts["sent"].mean()),
                "bytes up": _size(trainings["bytes_up"].sum().mean()),
                "bytes down": _size(trainings["bytes_down"].sum().mean()),
            }
        )
    caption = (
        f"rounds and bytes for one training. {source} Rounds and bytes to target are means (and ranges) over "
        "the trainings that reached it; bytes up and down are for a whole training, over all clients."
    )
    return tabulate(file, about(label, caption), rows)
