"""One figure of every distance beside its floors, with its verdict."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas

from fedsim.report.findings.explanations import gap_finding
from fedsim.report.findings.finding import Answer
from fedsim.report.render.blocks import Figure
from fedsim.report.render.style import COLOURS, legend_below, name_rows, safe_text, with_bars
from fedsim.report.runs.explanations import Explained, gaps_in
from fedsim.report.sections.captions import interval_note
from fedsim.report.sections.explanations.marks import BAND_NOTE, DISTANCE, Style, dots, floor_style, title
from fedsim.stats.comparisons import CENTRAL_GAP, ESTIMATOR_FLOOR, FLOOR_OF, NAMES
from fedsim.stats.intervals import Estimate

_SHORT = {Answer.UNMEASURED: "no floor", Answer.UNDEFINED: "cannot be told", Answer.MIXED: "seeds disagree"}
_BAND_HEIGHT = 0.7


def overview_figure(settings: Sequence[Explained]) -> list[Figure]:
    """Build the figure of every distance beside its floors, with its verdict."""
    gaps = gaps_in(settings)
    if not gaps:
        return []

    def draw(canvas: Canvas) -> None:
        line = canvas.subplots(1, len(gaps), sharey=True, squeeze=False)[0]
        for axes, gap in zip(line, gaps, strict=True):
            for at, setting in enumerate(settings):
                _marks(axes, setting, gap, at)
                verdict = gap_finding(setting, gap).verdict
                place = {"transform": axes.get_yaxis_transform(), "va": "center", "fontsize": "small"}
                axes.text(1.03, at, _SHORT.get(verdict, verdict), **place)
            axes.use_sticky_edges = False
            axes.set(xlabel=DISTANCE, xlim=(0, None))
            axes.tick_params("y", length=0)
            axes.grid(axis="x")
            title(axes, NAMES[gap])
        name_rows(line, [safe_text(setting.label, 36) for setting in settings], 0.6)
        legend_below(canvas)

    if any(len(setting.table("verdicts")) for setting in settings):
        caption = (
            "The reported models' distances beside their floors; a mark for each seed. Its line is the "
            f"verdict's interval, to be held against the black tick at the floor's mean. {BAND_NOTE}"
        )
    else:
        caption = f"The distances, with no floors to judge them by. {interval_note(settings)}"
    return [Figure("distances", caption, draw, (7.0, 1.6 + 0.24 * len(settings)))]


def _marks(axes: Axes, setting: Explained, gap: str, at: int) -> None:
    """Draw one setting's distance and floors."""
    for floor in filter(setting.has, (FLOOR_OF[gap], ESTIMATOR_FLOOR)):
        low, high = setting.medians(floor).agg(["min", "max"])
        axes.barh(at, high - low, _BAND_HEIGHT, low, **floor_style(floor))
    style = dots(COLOURS[gap], NAMES[gap])
    judged = setting.table("verdicts", comparison=gap)
    judged = judged.dropna(subset="distance") if len(judged) else judged
    if judged.empty:
        with_bars(axes, [at], [setting.distance(gap)], True, **style)
        return
    edges = at + _BAND_HEIGHT * np.linspace(-0.5, 0.5, len(judged) + 1)
    axes.vlines(judged["floor_distance"], edges[:-1], edges[1:], color="black", linewidth=1)
    estimates = [
        Estimate(row["distance"], row["floor_distance"] + row["low"], row["floor_distance"] + row["high"])
        for row in judged.to_dict("records")
    ]
    with_bars(axes, (edges[:-1] + edges[1:]) / 2, estimates, True, **style)
    if gap == CENTRAL_GAP:
        hollow: Style = {"marker": "D", "markerfacecolor": "white", "label": "from the same first weights"}
        axes.plot(setting.distance(gap).mean, at, **style | hollow)
