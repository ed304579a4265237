"""The figures of regression and survival: predicted against observed, and Kaplan-Meier curves by risk."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas

from fedsim.analyses.scores.bootstrap import as_two_classes
from fedsim.analyses.scores.curves import calibration_bins
from fedsim.report.render import style
from fedsim.report.render.blocks import Block, Figure
from fedsim.report.render.tabulate import tabulate
from fedsim.report.runs.groups import seed_of
from fedsim.report.runs.outcome_curves import RiskGroup, ValueBin, risk_groups, value_bins
from fedsim.report.runs.scores import Scoreboard
from fedsim.report.sections.learning_curves import Curve
from fedsim.report.words import about
from fedsim.stats.intervals import Estimate
from fedsim.stats.resampling import Predictions, curve_times
from fedsim.wording import file_name

_COLOURS = {"low": style.SKY, "middle": style.GREY, "high": style.VERMILION, "all": style.BLACK}
_STEPS = 101
_AT_RISK = (0.25, 0.5, 0.75, 1)


def predicted_against_observed(
    name: str, label: str, curves: Sequence[Curve], board: Scoreboard
) -> list[Block]:
    """Build a regression's figure of observed against predicted values."""
    target, panels = curves[0].group.summary["target"], {}
    for curve in curves:
        rows = Predictions.joined(list(board[curve.group].predictions(curve.model).values()))
        if bins := value_bins(rows, len(curve.group.runs)):
            panels[curve] = bins
    caption = (
        f"predicted against observed “{target}”, in bins of equal size by prediction. Points are means, with "
        "95% intervals, and follow the diagonal where a model is calibrated. The band holds the middle 80% "
        "of a bin's rows: it shows how far one row's value may lie from its prediction."
    )
    draw, size = partial(_draw_values, panels=panels, target=target), style.panels_size(len(panels))
    name = file_name(name.replace("risk_curves", "predicted_observed"), label)
    return [Figure(name, about(label, caption), draw, size)] if panels else []


def _draw_values(canvas: Canvas, panels: dict[Curve, list[ValueBin]], target: str) -> None:
    reached = [
        end for bins in panels.values() for value_bin in bins for end in (value_bin.predicted, *value_bin[2:])
    ]
    least, most = min(reached), max(reached)
    room, shown = 0.05 * (most - least) or 1, style.safe_text(target, 24)
    layout = style.panels(canvas, len(panels), sharey=True)
    for at, (axes, (curve, bins)) in enumerate(zip(layout, panels.items(), strict=True)):
        predicted, observed, low, high = zip(*bins, strict=True)
        axes.axline((least, least), slope=1, color=style.GREY, linestyle=":", linewidth=1)
        axes.fill_between(predicted, low, high, color=curve.colour, alpha=0.15, linewidth=0.8)
        style.with_bars(axes, predicted, observed, color=curve.colour, marker="o", markersize=3)
        axes.set(xlim=(least - room, most + room), ylim=(least - room, most + room))
        axes.set(title=style.safe_text(curve.label), xlabel=f"predicted {shown}")
        axes.set_ylabel("" if at % 3 else f"observed {shown}")


def survival_by_risk(name: str, label: str, curves: Sequence[Curve], board: Scoreboard) -> list[Block]:
    """Build the Kaplan-Meier figure and table, in thirds by predicted risk."""
    summary, panels = curves[0].group.summary, {}
    for curve in curves:
        seed, predictions = seed_of(curve.group.runs[0]), board[curve.group].predictions(curve.model)
        if groups := risk_groups([rows for key, rows in predictions.items() if key[0] == seed]):
            panels[curve] = groups
    if not panels:
        return []
    horizon = summary["horizon"]
    first = " of the first seed" if len(curves[0].group.runs) > 1 else ""
    caption = (
        f"the share of test rows{first} still without “{summary['event']}”, in thirds by predicted risk. "
        "Solid lines are Kaplan-Meier estimates, with 95% bands, and dashed ones the mean predictions. A "
        f"model that ranks well sets the thirds apart. The last panel has the risk by {horizon:g}, in bins "
        "of equal size, allowing for censoring: a calibrated model follows the diagonal."
    )
    draw = partial(_draw_survival, panels=panels, board=board)
    columns = 2 if len(panels) == 3 else 3
    size = (7.0, style.panels_size(len(panels) + 1, columns)[1])
    rows = [_line(curve, group, horizon) for curve, groups in panels.items() for group in groups]
    table = (
        f"the thirds by predicted risk: the risk by {horizon:g}, and the rows still followed at each time."
    )
    name = name.replace("risk_curves", "{}")
    return [
        Figure(file_name(name.format("kaplan_meier"), label), about(label, caption), draw, size),
        tabulate(file_name(name.format("risk_groups"), label), about(label, table), rows, collapsed=True),
    ]


def _line(curve: Curve, group: RiskGroup, horizon: float) -> dict[str, Any]:
    """Make the table's row for one risk group."""
    times, (risk, high, low) = horizon * np.array(_AT_RISK), 1 - group.survival(np.array([horizon]))[:, 0]
    return {
        "model": curve.label,
        "risk": group.name,
        "rows": len(group.rows.labels),
        "predicted": float(group.rows.predicted.mean()),
        "observed": Estimate(risk, low, high),
        **{f"at {time:g}": int(count) for time, count in zip(times, group.at_risk(times), strict=True)},
    }


def _draw_survival(canvas: Canvas, panels: dict[Curve, list[RiskGroup]], board: Scoreboard) -> None:
    *layout, calibration = style.panels(canvas, len(panels) + 1, 2 if len(panels) == 3 else 3)
    most = 0.0
    for axes, (curve, groups) in zip(layout, panels.items(), strict=True):
        summary = curve.group.summary
        for group in groups:
            _draw_group(axes, group)
        axes.set(title=style.safe_text(curve.label), xlabel=style.safe_text(summary["target"], 30))
        axes.set(ylabel=f"without {style.safe_text(summary['event'], 22)}", xlim=(0, summary["horizon"]))
        axes.yaxis.set_major_formatter(lambda value, _: f"{100 * value:g}%")
        rows = Predictions.joined(list(as_two_classes(board[curve.group].predictions(curve.model)).values()))
        if bins := calibration_bins(rows, len(curve.group.runs)):
            predicted, observed = zip(*bins, strict=True)
            look: dict[str, Any] = {"color": curve.colour, "linestyle": curve.line, "linewidth": 0.9}
            label = style.safe_text(curve.label)
            style.with_bars(calibration, predicted, observed, marker="o", markersize=2.5, label=label, **look)
            most = max(most, *predicted, *(share.high for share in observed))
    lowest = max(0, min(axes.get_ylim()[0] for axes in layout))
    for axes in layout:
        axes.set_ylim(lowest, 1 + 0.02 * (1 - lowest))
    style.risk_axes(calibration, most or 1, rare=False)
    calibration.set(title="Calibration", xlabel="predicted risk", ylabel="observed")
    style.legend_below(canvas)


def _draw_group(axes: Axes, group: RiskGroup) -> None:
    """Draw one risk group's observed and predicted survival."""
    horizon, colour = group.rows.horizon, _COLOURS[group.name]
    times = np.linspace(0, horizon, _STEPS)
    share, low, high = group.survival(times)
    label = "all rows" if group.name == "all" else f"{group.name} risk"
    axes.step(times, share, where="post", color=colour, label=label)
    axes.fill_between(times, low, high, step="post", color=colour, alpha=0.15, linewidth=0)
    predicted = 1 - np.asarray(group.rows.risks).mean(axis=0)
    axes.plot([0, *curve_times(horizon)], [1, *predicted], color=colour, linestyle="--", linewidth=1)
