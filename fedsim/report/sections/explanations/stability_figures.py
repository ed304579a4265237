"""Figures of explanations and scores against ε, or against the class mix."""

from collections.abc import Sequence
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas

from fedsim.report.findings.stability import ALPHA, DistanceSeries
from fedsim.report.render import style
from fedsim.report.render.blocks import Figure
from fedsim.report.runs.explanations import Explained, gaps_in
from fedsim.report.runs.groups import MECHANISMS
from fedsim.report.runs.scores import compared_metrics
from fedsim.report.sections.captions import interval_note, series_intervals
from fedsim.report.sections.explanations import marks
from fedsim.report.words import capitalised
from fedsim.stats.comparisons import FLOOR_OF, NAMES
from fedsim.tasks.metrics import Metric
from fedsim.types import FEDERATED


class Sweep(NamedTuple):
    """The words for what a series varies: in file names, in sentences, on an axis, and for its reference."""

    name: str
    symbol: str
    axis_label: str
    reference: str


PRIVACY = Sweep("privacy", "ε", "ε (smaller is more private)", "without noise")
MIX = Sweep("heterogeneity", "α", "α (smaller is less even)", "at the most even class mix")


def series_figure(
    references: Sequence[Explained], all_series: Sequence[DistanceSeries], sweep: Sweep
) -> Figure:
    """Build the figure of distances and scores against ε or α."""
    metrics = compared_metrics(step.setting.group for series in all_series for step in series.steps)

    def draw(canvas: Canvas) -> None:
        several = len(references) > 1
        if several:
            columns = canvas.subplots(1 + len(metrics), len(references), sharex="col", sharey="row").T
        else:
            columns = canvas.subplots(1, 1 + len(metrics), squeeze=False)
        for column, reference in zip(columns, references, strict=True):
            _column(
                column, [series for series in all_series if series.reference is reference], sweep, metrics
            )
            if several:
                marks.title(column[0], f"Against {reference.label}", width=34)
                for axes in column:
                    axes.label_outer()
        columns[0, 0].set_ylim(bottom=0)
        style.legend_below(canvas)

    caption = (
        f"How far the federated model's explanations lie from those {sweep.reference}, for the same seed, "
        f"beside its scores. {series_intervals(references)} {marks.BAND_NOTE}"
    )
    return Figure(f"explanations_by_{sweep.name}", caption, draw, (7.0, 5.8 if len(references) > 1 else 2.7))


def _column(
    column: Sequence[Axes], all_series: Sequence[DistanceSeries], sweep: Sweep, metrics: Sequence[Metric]
) -> None:
    """Draw the series of one reference: their distances, and then each metric."""
    reference = all_series[0].reference
    mechanisms = [series.steps[0].setting.group.mechanism for series in all_series]
    for at, (series, mechanism) in enumerate(zip(all_series, mechanisms, strict=True)):
        look: marks.Style = {
            "color": style.COLOURS[FEDERATED],
            "label": "federated model",
            "marker": style.MARKERS[at % len(style.MARKERS)],
        }
        if sweep is PRIVACY:
            name = (
                MECHANISMS[mechanism] if mechanisms.count(mechanism) == 1 else style.safe_text(series.label)
            )
            line = style.LINES[mechanisms[:at].count(mechanism) % len(style.LINES)]
            look |= {"color": style.COLOURS[mechanism], "label": name, "linestyle": line}
        curves = [[step.distance for step in series.steps]]
        curves += [[step.setting.scored.estimate(metric) for step in series.steps] for metric in metrics]
        for axes, curve in zip(column, curves, strict=True):
            style.with_bars(axes, [step.value for step in series.steps], curve, **look)
    marks.floor_band(column[0], reference, reference.seed_floor)
    for axes, metric in zip(column[1:], metrics, strict=True):
        axes.axhline(
            reference.scored.estimate(metric).mean, color="black", ls=":", lw=1, label=sweep.reference
        )
    for axes, name in zip(
        column, [marks.DISTANCE, *(capitalised(metric.label) for metric in metrics)], strict=True
    ):
        axes.set(xscale="log", xlabel=sweep.axis_label, ylabel=name)
        style.log_axis(
            axes.xaxis, (float(f"{step.value:.3g}") for series in all_series for step in series.steps)
        )
        axes.grid()


def gaps_figure(all_series: Sequence[DistanceSeries]) -> Figure:
    """Build the figure of both gaps against α, with their floors."""

    def draw(canvas: Canvas) -> None:
        for axes, series in zip(style.panels(canvas, len(all_series), sharey=True), all_series, strict=True):
            settings = [series.reference, *(step.setting for step in series.steps)]
            alphas = [setting.group.settings[ALPHA] for setting in settings]
            for gap, marker in zip(gaps_in(settings), style.MARKERS, strict=False):
                look: marks.Style = {"color": style.COLOURS[gap], "marker": marker, "label": NAMES[gap]}
                style.with_bars(axes, alphas, [setting.distance(gap) for setting in settings], **look)
                floors = [setting.medians(FLOOR_OF[gap]) for setting in settings]
                if any(map(len, floors)):
                    low, high = [floor.min() for floor in floors], [floor.max() for floor in floors]
                    axes.fill_between(alphas, low, high, **marks.floor_style(FLOOR_OF[gap]))
            axes.set(xscale="log", xlabel=MIX.axis_label, ylabel=marks.DISTANCE)
            style.log_axis(axes.xaxis, alphas)
            axes.grid()
            marks.title(axes, series.label, width=32)
        canvas.axes[0].set_ylim(bottom=0)
        style.legend_below(canvas)

    note = interval_note([series.reference for series in all_series])
    caption = f"Both gaps against the clients' class mix, each with its floor. {note} {marks.BAND_NOTE}"
    return Figure("gaps_by_heterogeneity", caption, draw, style.panels_size(len(all_series)))
