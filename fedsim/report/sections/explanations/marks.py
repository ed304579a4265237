"""Floor bands and titles, drawn alike in all figures of explanations."""

from typing import Any

from matplotlib.axes import Axes

from fedsim.report.render.style import COLOURS, LINES, categorical_colour, safe_text
from fedsim.report.runs.explanations import Explained
from fedsim.stats.comparisons import NAMES

Style = dict[str, Any]

DISTANCE = "Median cosine distance"
BAND_NOTE = "A band spans a floor's least and greatest value over the folds."


def dots(colour: str, label: str | None = None) -> Style:
    """The style of unconnected points."""
    return {"color": colour, "marker": "o", "linestyle": "", "label": label}


def nth_line(index: int) -> Style:
    """The style of a curve whose colour has no meaning of its own."""
    return {"color": categorical_colour(index), "linestyle": LINES[index % len(LINES)]}


def floor_style(floor: str) -> Style:
    """The style of a floor's band. Its edge keeps it visible where it has no width."""
    colours = {"facecolor": (COLOURS[floor], 0.3), "edgecolor": (COLOURS[floor], 0.6)}
    return {**colours, "linewidth": 0.7, "label": NAMES[floor], "zorder": 1}


def floor_band(axes: Axes, setting: Explained, floor: str) -> None:
    """Shade a floor's range over the folds."""
    medians = setting.medians(floor)
    if len(medians):
        axes.axhspan(medians.min(), medians.max(), **floor_style(floor))


def title(axes: Axes, *lines: str, width: int = 36) -> None:
    """Set a panel's title from the lines that are not empty."""
    axes.set_title("\n".join(safe_text(line, width) for line in lines if line))
