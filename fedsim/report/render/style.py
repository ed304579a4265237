"""Colours that keep their meaning across figures, and helpers for drawing."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullLocator

from fedsim.report.words import MODELS
from fedsim.stats import comparisons
from fedsim.stats.intervals import Estimate
from fedsim.types import CENTRAL, FEDERATED, LOCAL_ONLY, ModelId

# Okabe and Ito's palette, which readers with the common kinds of colour blindness can tell apart.
BLUE, ORANGE, GREEN, VERMILION = "#0072B2", "#E69F00", "#009E73", "#D55E00"
SKY, PURPLE, BLACK, GREY = "#56B4E9", "#CC79A7", "#222222", "#8A8A8A"

COLOURS: dict[str | ModelId, str] = {
    **dict.fromkeys((CENTRAL, comparisons.CENTRAL_POOLED), BLUE),
    **dict.fromkeys((FEDERATED, comparisons.FEDERATED_POOLED, comparisons.CENTRAL_GAP), ORANGE),
    **dict.fromkeys((LOCAL_ONLY, comparisons.FEDERATED_LOCAL, comparisons.LOCAL_GAP), GREEN),
    **dict.fromkeys((comparisons.SEED_FLOOR, comparisons.FEDERATED_FLOOR), GREY),
    comparisons.BACKGROUND_FLOOR: SKY,
    comparisons.ESTIMATOR_FLOOR: BLACK,
    "none": BLACK,
    "gaussian": VERMILION,
    "laplace": PURPLE,
}
MARKERS = ("o", "s", "^", "D", "v", "P", "X", "*")
LINES = ("-", "--", ":", "-.")
# For lines with no meaning of their own (folds, strategies): the nine colours of Tol's "muted" scheme.
_MUTED = ("#332288", "#CC6677", "#44AA99", "#999933", "#882255", "#88CCEE", "#117733", "#AA4499", "#DDCC77")
_RISKS = (0.0001, 0.0005, 0.002, 0.01, 0.05, 0.2, 0.5, 1)

SETTINGS: dict[str, Any] = {
    # Both ship with matplotlib. Embedding DejaVu doubles a figure's time, so it only fills in rare letters.
    "font.family": ["STIXGeneral", "DejaVu Sans"],
    "mathtext.fontset": "stix",
    "font.size": 9.5,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#E6E6E6",
    "legend.frameon": False,
    "lines.linewidth": 1.4,
    "lines.markersize": 4,
    "pdf.fonttype": 42,  # Publishers refuse Type 3 fonts.
}


def categorical_colour(index: int) -> str:
    return _MUTED[index % len(_MUTED)]


def ordered_colours(count: int) -> list[str]:
    """Choose colours from dark to light, for curves that have an order."""
    return [to_hex(colormaps["viridis"](0.88 * index / max(count - 1, 1))) for index in range(count)]


def safe_text(text: object, width: int = 48) -> str:
    """Make a user's text fit for a figure: one short line, never mathematics, never hidden in a legend."""
    line = re.sub(r"[\s\x00-\x1f\x7f]+", " ", str(text))
    if len(line) > width:
        line = f"{line[: width // 2]}…{line[-((width - 1) // 2) :]}"
    return ("\u200b" if line.startswith("_") else "") + line.replace("$", r"\$")


def log_axis(axis: Axis, ticks: Iterable[float]) -> None:
    """Put plain ticks on an axis that already has a log scale."""
    places = sorted(set(ticks))
    room, last, names = (max(places, default=1) / min(places, default=1)) ** 0.06, 0.0, []
    for place in places:  # A label that would run into the one before it is left out.
        names.append(f"{place:g}" if place >= last * room else "")
        last = place if names[-1] else last
    axis.set_ticks(places, names)
    axis.set_minor_locator(NullLocator())


def panels_size(count: int, columns: int = 3, height: float = 2.5) -> tuple[float, float]:
    """The size of a figure with `count` panels and a legend below them."""
    return (7.0 if count > 1 else 5.0, height * math.ceil(count / columns) + 0.5)


def panels(figure: Figure, count: int, columns: int = 3, *, sharey: bool = False) -> list[Axes]:
    """Add `count` panels to a figure, in rows of `columns`."""
    columns = min(columns, count)
    layout = figure.add_gridspec(math.ceil(count / columns), columns)
    first = figure.add_subplot(layout[0])
    shared = first if sharey else None
    return [first, *(figure.add_subplot(layout[at], sharey=shared) for at in range(1, count))]


def name_rows(layout: Iterable[Axes], names: Sequence[str], margin: float = 0.5) -> None:
    """Name the rows 0, 1, ... of panels that share their vertical axis, from the top down, on the left."""
    first, *others = layout
    first.set_yticks(range(len(names)), names)
    first.set_ylim(len(names) - 1 + margin, -margin)
    for axes in others:
        axes.tick_params(labelleft=False)


def legend_below(figure: Figure) -> None:
    """Add one legend below all panels, with each label once."""
    entries: dict[str, Any] = {}
    for axes in figure.axes:
        handles, labels = axes.get_legend_handles_labels()
        entries.update(zip(labels, handles, strict=True))
    if entries:
        fitting = int(figure.get_figwidth() / (0.55 + 0.06 * max(map(len, entries))))
        columns = max(1, min(len(entries), fitting))
        figure.legend(list(entries.values()), list(entries), loc="outside lower center", ncols=columns)


def with_bars(
    axes: Axes, places: Any, estimates: Sequence[Estimate], across: bool = False, **style: Any
) -> None:
    """Plot estimates as points with their intervals. `across` puts the values on the horizontal axis."""
    means, lows, highs = zip(*estimates, strict=True)
    (axes.hlines if across else axes.vlines)(places, lows, highs, color=style["color"], linewidth=1)
    axes.plot(*((means, places) if across else (places, means)), **style)


def percent_axis(axis: Axis) -> None:
    """Label an axis of shares in percent."""
    axis.set_major_formatter(lambda value, _: f"{100 * value:g}%")


def risk_axes(axes: Axes, most: float, rare: bool) -> None:
    """Set up axes of observed against predicted risk. A `rare` outcome gets square-root scales."""
    most = min(1.0, max(1.08 * most, 1e-3))
    axes.plot([0, most], [0, most], color=GREY, linestyle=":", linewidth=1)
    for axis, scale in ((axes.xaxis, axes.set_xscale), (axes.yaxis, axes.set_yscale)):
        if rare:
            scale("function", functions=(lambda x: np.sqrt(np.maximum(x, 0)), np.square))
            axis.set_ticks([0, *[tick for tick in _RISKS if most / 100 < tick <= most]])
        else:
            axis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
        percent_axis(axis)
    axes.set(xlim=(0, most), ylim=(0, most))


def round_times(last: float) -> np.ndarray:
    """Choose a few round times from 0 up to `last`, for the ticks of a survival curve."""
    times = np.asarray(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]).tick_values(0, last))
    return times[(times >= 0) & (times <= last * (1 + 1e-9))]


def numbers_at_risk(axes: Axes, times: np.ndarray, lines: Sequence[tuple[str, str, Iterable[float]]]) -> None:
    """Put ticks at these times, and below them a line of counts for each name and colour."""
    axes.set_xticks(times)
    below: dict[str, Any] = {"textcoords": "offset points", "va": "top", "fontsize": 8}
    axes.annotate("number at risk", (0, 0), (-14, -31), "axes fraction", fontstyle="italic", **below)
    for line, (name, colour, counts) in enumerate(lines):
        height = -42 - 10 * line
        axes.annotate(
            safe_text(name, 14), (0, 0), (-16, height), "axes fraction", ha="right", color=colour, **below
        )
        for time, count in zip(times, counts, strict=True):
            text = f"{count:,.0f}" if math.isfinite(count) else "–"
            axes.annotate(
                text,
                (time, 0),
                (0, height),
                ("data", "axes fraction"),
                ha="center",
                annotation_clip=False,
                **below,
            )


def model_style(model: ModelId) -> dict[str, Any]:
    """The colour, marker and label that a model has in every figure."""
    marker = {FEDERATED: "o", CENTRAL: "s", LOCAL_ONLY: "^"}[model]
    return {"color": COLOURS[model], "marker": marker, "label": MODELS[model]}
