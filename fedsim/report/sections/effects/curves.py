"""The curves of the effects of splines, expressions and interactions."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import pandas as pd
from matplotlib.figure import Figure as Canvas

from fedsim.report.render import style
from fedsim.report.render.blocks import Figure
from fedsim.report.runs.effects import Effects
from fedsim.report.sections.effects.axis import effect_ticks
from fedsim.types import FEDERATED

_MOST_PANELS = 12


def figure(effects: Effects) -> Iterator[Figure]:
    """Build the figure with a panel for each number that has more than one slope, if any has."""
    if not (panels := list(effects.curves.groupby(["output", "variable"], sort=False))):
        return
    caption = f"The {effects.measure} of each value against the one that is circled"
    if effects.facts["errors"]:
        caption += ", with pointwise 95% bands" + (" that include the noise" if effects.has_noise else "")
    caption += ". The other columns stay at their mean or reference."
    if effects.curves["given"].any():
        caption += (
            " Curves in one panel each have their own reference: compare their shapes, not their heights."
        )
    if len(panels) > _MOST_PANELS:
        caption += f" These are {_MOST_PANELS} of {len(panels)}; effects.csv has all."
    panels = panels[:_MOST_PANELS]
    draw = partial(_draw, effects=effects, panels=panels)
    yield Figure("effect_curves", caption, draw, style.panels_size(len(panels), 3, 2.2))


def _draw(canvas: Canvas, effects: Effects, panels: Sequence[tuple[Any, pd.DataFrame]]) -> None:
    for axes, ((output, variable), points) in zip(style.panels(canvas, len(panels)), panels, strict=True):
        axes.axhline(0, color=style.GREY, linewidth=0.8)
        for place, (given, curve) in enumerate(points.groupby("given", sort=False)):
            colour = style.categorical_colour(place) if given else style.COLOURS[FEDERATED]
            axes.plot(curve["x"], curve["estimate"], color=colour, label=style.safe_text(given, 24))
            axes.fill_between(curve["x"], curve["low"], curve["high"], color=colour, alpha=0.18, lw=0)
        axes.plot(points["reference_x"].iloc[0], 0, "o", color=style.BLACK, markerfacecolor="white")
        axes.set(xlabel=style.safe_text(variable, 30), ylabel=effects.measure)
        axes.set_title(style.safe_text(effects.heading(output), 30))
        effect_ticks(axes.yaxis, effects.is_ratio, 7)
        if points["given"].any():
            axes.legend(fontsize=7.5)
