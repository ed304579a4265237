"""Test scores round by round: learning curves, and their extremes as a table."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas
from matplotlib.ticker import MaxNLocator

from fedsim.report.render.blocks import Figure, TableBlock
from fedsim.report.render.style import legend_below, panels, safe_text
from fedsim.report.render.tabulate import Shown, measured, tabulate
from fedsim.report.runs.groups import Group
from fedsim.report.runs.scores import Scoreboard, plain_metric
from fedsim.report.sections.captions import score_intervals
from fedsim.report.words import number
from fedsim.tasks.metrics import LOSS, Metric
from fedsim.types import CENTRAL, FEDERATED, ModelId

_LOG_ABOVE_RATIO = 50


class Curve(NamedTuple):
    """One model of one group, and how its curve looks."""

    label: str
    group: Group
    colour: str
    model: ModelId = FEDERATED
    line: str = "-"


def curves_figure(
    name: str, caption: str, rows: Sequence[tuple[str, Sequence[Curve]]], metric: Metric
) -> Figure:
    """Build a figure of learning curves, with a titled row of panels for each set of curves."""
    curves = [curve for _, row in rows for curve in row]
    if any(curve.group.folds * len(curve.group.runs) > 1 for curve in curves):
        caption += (
            " Lines are means over folds and seeds, and bands run from the lowest of them to the highest."
        )
    else:
        caption += " Each line is one training, so it has no interval."
    if any(curve.group.settings["patience"] for curve in curves):
        caption += " The mean ends where the first training stopped; thin lines follow those that went on."
    kept = all(metric.name in curve.group.history() for curve in curves)
    metrics = [plain_metric(curve.group) for curve in curves]
    if kept:
        metrics.append(metric)
    metrics = list(dict.fromkeys([*metrics, LOSS]))
    size = (7.0, 2.2 * len(rows) + 0.4 + 0.06 * len({curve.label for curve in curves}))
    return Figure(name, caption, partial(_draw, rows=rows, metrics=metrics), size)


def _draw(canvas: Canvas, rows: Sequence[tuple[str, Sequence[Curve]]], metrics: Sequence[Metric]) -> None:
    layout = iter(panels(canvas, len(rows) * len(metrics), len(metrics)))
    for title, curves in rows:
        central = any(curve.model == CENTRAL for curve in curves)
        for metric in metrics:
            axes = next(layout)
            drawn = np.concatenate([_draw_curve(axes, curve, metric) for curve in curves])
            _fit(axes, drawn[np.isfinite(drawn)], metric)
            axes.set(xlabel="round (central: epoch)" if central else "round", ylabel=f"test {metric.label}")
            axes.set_title(safe_text(title, 90 // len(metrics)))
            axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
            axes.grid(axis="y")
    legend_below(canvas)


def _draw_curve(axes: Axes, curve: Curve, metric: Metric) -> np.ndarray:
    """Draw one learning curve with its band, and return the values drawn."""
    history = curve.group.history(curve.model)
    if metric.name not in history:
        return np.zeros(0)
    table = history.pivot(index="round", columns=["seed", "fold"], values=metric.name)
    rounds, values = table.index.to_numpy(), table.to_numpy(dtype=float)
    values = np.where(np.isfinite(values), values, np.nan)
    mean = values.mean(axis=1)
    style: dict[str, Any] = {"color": curve.colour, "linestyle": curve.line}
    axes.plot(rounds, mean, label=safe_text(curve.label, 70), marker="o" if len(rounds) < 6 else "", **style)
    if values.shape[1] > 1:
        axes.fill_between(
            rounds, values.min(axis=1), values.max(axis=1), color=curve.colour, alpha=0.13, linewidth=0
        )
    if np.isnan(mean[-1]):
        start = max(int(np.isnan(mean).argmax()) - 1, 0)
        axes.plot(rounds[start:], values[start:], linewidth=0.5, alpha=0.7, **style)
    return values.ravel()


def _fit(axes: Axes, values: np.ndarray, metric: Metric) -> None:
    """Scale to the scores. A loss that spans orders of magnitude gets a log scale."""
    if not len(values):
        return
    low, high, (least, most) = float(values.min()), float(values.max()), metric.range
    if math.isinf(most) and low > 0 and high > _LOG_ABOVE_RATIO * low:
        axes.set(yscale="log", ylim=(low / 1.3, high * 1.3))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.minorticks_off()
    else:
        margin = max(0.08 * (high - low), 0.005 * max(high, 1))
        axes.set_ylim(max(low - margin, least - 0.005), min(high + margin, most + 0.005))


def rounds_table(name: str, title: str, named: Sequence[tuple[str, Group]], board: Scoreboard) -> TableBlock:
    """Tabulate the final scores beside their extremes over rounds."""
    rows = []
    for label, group in named:
        trainings = group.history().groupby(["seed", "fold"])
        metric = plain_metric(group)
        score, loss = trainings[metric.name], trainings[LOSS.name]
        best = score.max()
        timings = [run.summary["timings"].get("federated", np.nan) for run in group.runs]
        seconds = np.mean(timings) / group.folds
        rows.append(
            {
                "setting": label,
                f"final {metric.label}": measured(board[group].scores()[metric]),
                f"best {metric.label}": Shown(best.mean(), number(best.mean()), best.std()),
                **{f"{how} {metric.label}": score.agg(how).mean() for how in ("min", "mean")},
                **{f"{how} loss": loss.agg(how).mean() for how in ("max", "min", "mean")},
                "seconds": Shown(seconds, f"{seconds:.1f}") if np.isfinite(seconds) else None,
            }
        )
    caption = (
        f"{title} Extremes and means are over rounds, and then averaged over folds and seeds; seconds are "
        "for one training. Quote the final score, which is that of the model kept: picking the best round "
        "peeks at the test rows."
    )
    groups = [group for _, group in named]
    return tabulate(name, caption, rows, all(group.by_risks for group in groups), score_intervals(groups))
