"""The forest plot of all a GLM's terms."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas

from fedsim.report.render import style
from fedsim.report.render.blocks import Figure
from fedsim.report.runs.effects import Effects, Line
from fedsim.report.sections.effects.axis import effect_ticks
from fedsim.report.sections.effects.table import clearest, cut_short, estimate_cell
from fedsim.report.words import DASH, about, p_text
from fedsim.stats.intervals import Estimate
from fedsim.types import CENTRAL, FEDERATED
from fedsim.wording import file_name

_MOST_LINES, _LABEL_CHARACTERS = 120, 46
_WIDTH, _LETTER = 7.0, 0.058  # In inches.
Row = Line | str
"""A line, or the heading of a class or cause."""


def figure(effects: Effects) -> Figure:
    """Build the forest plot, with the references, and the terms that have no figure."""
    lines, rows = clearest(effects, _MOST_LINES), list[Row]()
    for output in dict.fromkeys(line.output for line in lines):
        rows += [effects.heading(output)] if output else []
        rows += [line for line in lines if line.output == output]
    beside = any(math.isfinite(line.exact.mean) for line in lines)
    caption = f"the {effects.measure} of each term"
    caption += ", with its 95% interval" if effects.facts["errors"] else ""
    caption += ", which includes the noise" if effects.has_noise else ""
    caption += ", on a log scale." if effects.is_ratio else "."
    caption += " Below each is the exact fit, which lies outside ε." if beside else ""
    caption += " An arrowhead marks what runs off the scale." + cut_short(effects, lines)
    height = (0.28 if beside else 0.19) * (len(rows) + 1) + (0.85 if beside else 0.6)
    draw = partial(_draw, effects=effects, rows=rows, beside=beside)
    label = effects.group.label
    return Figure(file_name("forest", label), about(label, caption), draw, (_WIDTH, height))


def _counts(line: Line, with_events: bool) -> str:
    """Word a line's events and rows, or its rows where the outcome has no events."""
    events, rows = (f"{count:,.0f}" if math.isfinite(count) else DASH for count in (line.events, line.rows))
    if math.isnan(line.rows) and not line.is_hidden:
        return ""
    return f"{events} / {rows}" if with_events else rows


def _figure_text(effects: Effects, line: Line) -> str:
    if line.kind == "spline":
        return "spline" if math.isnan(line.p_value) else f"spline, {p_text(line.p_value, 'p')}"
    return estimate_cell(effects, line).text


def _draw(canvas: Canvas, effects: Effects, rows: Sequence[Row], beside: bool) -> None:
    """Draw the labels and counts, the plot, and the estimates, side by side."""
    lines = {place: row for place, row in enumerate(rows) if isinstance(row, Line)}
    labels = {place: style.safe_text(line.name, _LABEL_CHARACTERS) for place, line in lines.items()}
    with_events = "events" in effects.facts
    counts = {place: _counts(line, with_events) for place, line in lines.items()}
    figures = {place: _figure_text(effects, line) for place, line in lines.items()}
    if any(counts.values()):
        who = "rows" if effects.group.settings.get("dataset.group_column") else "patients"
        counts[-1] = f"events / {who}" if with_events else who
    figures[-1] = effects.measure
    widths = [_LETTER * max(map(len, column.values())) for column in (labels, counts, figures)]
    sides = [widths[0] + widths[1] + 0.1, widths[2] + 0.1]
    ratios = [sides[0], max(_WIDTH - sum(sides), 1.5), sides[1]]
    left, plot, right = canvas.subplots(1, 3, width_ratios=ratios)
    for axes, column, side in ((left, labels, 0), (left, counts, 1), (right, figures, 0)):
        for place, text in column.items():
            _write(axes, side, place, text, fontstyle="italic" if place < 0 else "normal")
    for place, row in enumerate(rows):
        if isinstance(row, str):
            _write(left, 0, place, style.safe_text(row, _LABEL_CHARACTERS), fontweight="bold")
    for axes in (left, plot, right):
        axes.set_ylim(len(rows) - 0.4, -1.4)
    left.set_axis_off()
    right.set_axis_off()
    _draw_marks(plot, effects, lines, beside)
    if beside:
        style.legend_below(canvas)


def _write(axes: Axes, side: int, place: int, text: str, **font: Any) -> None:
    """Write at the left (0) or the right (1) of a row."""
    at, align = axes.get_yaxis_transform(), ("left", "right")[side]
    axes.text(side, place, text, transform=at, ha=align, va="center", size=8.5, in_layout=False, **font)


def _draw_marks(axes: Axes, effects: Effects, lines: dict[int, Line], beside: bool) -> None:
    estimates = [value for line in lines.values() for value in (line.estimate, line.exact)]
    axes.set_xlim(*_limits([estimate for estimate in estimates if math.isfinite(estimate.mean)]))
    axes.vlines(0, -0.6, max(lines) + 0.6, color=style.GREY, linewidth=0.8)
    federated = style.model_style(FEDERATED) | {"label": "private"}
    exact = style.model_style(CENTRAL) | {"label": "exact", "markersize": 3}
    for place, line in lines.items():
        if line.kind == "reference":
            axes.plot(0, place, "o", color=style.GREY, markerfacecolor="white")
        draw_estimate(axes, place - 0.16 * beside, line.estimate, federated)
        draw_estimate(axes, place + 0.16, line.exact, exact)
    axes.spines["left"].set_visible(False)
    axes.set(yticks=[], xlabel=effects.measure)
    axes.tick_params(labelsize=8.5)
    effect_ticks(axes.xaxis, effects.is_ratio, 6)


def _limits(estimates: Sequence[Estimate]) -> tuple[float, float]:
    """Choose a range that holds no effect and every estimate, and that no one wide interval stretches."""
    values = np.array(estimates)
    low, high = min(values[:, 0].min(), 0), max(values[:, 0].max(), 0)
    widths = np.nan_to_num(values[:, 2] - values[:, 1])
    reach = max(0.5 * (high - low), float(np.median(widths)))
    low = max(float(np.nanmin(values, initial=0)), low - reach)
    high = min(float(np.nanmax(values, initial=0)), high + reach)
    margin = 0.06 * (high - low) or 0.1
    return low - margin, high + margin


def draw_estimate(axes: Axes, place: float, estimate: Estimate, look: dict[str, Any]) -> None:
    """Draw an estimate with its interval, and an arrowhead where it leaves the axes' limits."""
    if math.isnan(estimate.mean):
        return
    low, high = axes.get_xlim()
    axes.hlines(place, max(estimate.low, low), min(estimate.high, high), color=look["color"], linewidth=1)
    if low <= estimate.mean <= high:
        axes.plot(estimate.mean, place, linestyle="", **look)
    for edge, marker, beyond in (
        (low, "<", np.nanmin(estimate) < low),
        (high, ">", np.nanmax(estimate) > high),
    ):
        if beyond:
            axes.plot(edge, place, marker, color=look["color"], markersize=3, fillstyle="none", clip_on=False)
