"""How the three measures are distributed over the rows: the ECDF of distance, and the PMFs of agreement."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas
from matplotlib.ticker import MaxNLocator

from fedsim.report.render.blocks import Figure
from fedsim.report.render.style import COLOURS, legend_below, with_bars
from fedsim.report.runs.explanations import Explained, gaps_in
from fedsim.report.sections.captions import interval_note
from fedsim.report.sections.explanations.marks import BAND_NOTE, Style, dots, floor_style, nth_line, title
from fedsim.report.words import joined
from fedsim.stats.agreement import TOPS
from fedsim.stats.comparisons import ESTIMATOR_FLOOR, FLOOR_OF, NAMES

# An ECDF is drawn through these quantiles: no finer step can be seen, and thousands would bloat the PDF.
_LEVELS = np.linspace(0, 1, 201)
_FOLDS_NAMED = 10
_FRACTION_STEPS = 5
_PMFS = {
    "overlap": ("Features shared", "How many of a row's top ℓ features by |SHAP| two explanations share."),
    "sign": ("Shared, and same sign", "How many of the shared top ℓ features also agree in sign."),
    "sign_fraction": (
        "Fraction with same sign",
        "What fraction of the shared top ℓ features agree in sign, rounded down to a fifth. Rows that share "
        "none are left out.",
    ),
}


def distribution_figures(settings: Sequence[Explained]) -> list[Figure]:
    """Build the figures of how distance and agreement are distributed over the rows."""
    gaps = gaps_in(settings)
    if not gaps:
        return []
    features = len(settings[0].features)
    # Once the top ℓ are all the features, a larger ℓ shows nothing new.
    tops = [top for at, top in enumerate(TOPS) if at == 0 or TOPS[at - 1] < features]
    floors = any(setting.has(ESTIMATOR_FLOOR) for setting in settings)
    notes = interval_note(settings) + (f" {BAND_NOTE}" if floors else "")
    if tops[-1] >= features:
        notes += f" With {features} features in all, the top {tops[-1]} are all that have a value."
    agreement = [_pmf_figure(settings, measure, tops, notes) for measure in _PMFS]
    return [_ecdf_figure(settings, gaps, floors), *agreement]


def _grid(canvas: Canvas, settings: Sequence[Explained], columns: Sequence, label: str, sharex: Any) -> list:
    """Add a row of panels for each setting, and return them as (axes, setting, column)."""
    layout = canvas.subplots(len(settings), len(columns), sharex=sharex, sharey=True, squeeze=False)
    for axes in layout[:, 0]:
        axes.set_ylabel("Share of rows")
    for axes in layout[-1]:
        axes.set_xlabel(label)
    return [(axes, settings[line], columns[at]) for (line, at), axes in np.ndenumerate(layout)]


def _by_repeat(setting: Explained, comparison: str, metric: str) -> dict[tuple[int, int], np.ndarray]:
    """Collect the rows' values of one measure, by seed and fold."""
    values = setting.table("row_agreement")[metric].to_numpy(dtype=float)
    by_repeat = {
        key[1:]: values[places] for key, places in setting.row_places.items() if key[0] == comparison
    }
    return {key: rows[~np.isnan(rows)] for key, rows in by_repeat.items() if not np.isnan(rows).all()}


def _ecdf_figure(settings: Sequence[Explained], gaps: Sequence[str], floors: bool) -> Figure:
    def draw(canvas: Canvas) -> None:
        for axes, setting, gap in _grid(canvas, settings, gaps, "Cosine distance", True):
            _ecdf(axes, setting, gap)
            title(axes, setting.label, NAMES[gap], width=44)
        canvas.axes[0].set_ylim(0, 1.01)
        legend_below(canvas)

    caption = (
        "The cumulative distribution (ECDF) of the cosine distance between two explanations of the same row, "
        "a curve for each fold. The further left a curve, the closer the explanations. Its federated and "
        "central models start from the same weights, which those of the seed floor do not."
    )
    size = (7.0 if len(gaps) > 1 else 4.5, 0.9 + 2.1 * len(settings))
    return Figure("cosine_ecdf", caption + (f" {BAND_NOTE}" if floors else ""), draw, size)


def _ecdf(axes: Axes, setting: Explained, gap: str) -> None:
    """Draw each fold's cumulative distribution of the distance, with the floors' bands."""

    def curves(comparison: str) -> dict[tuple[int, int], np.ndarray]:
        by_repeat = _by_repeat(setting, comparison, "cosine")
        return {key: np.quantile(rows, _LEVELS, method="inverted_cdf") for key, rows in by_repeat.items()}

    for (_, fold), curve in curves(gap).items():
        named = setting.group.folds <= _FOLDS_NAMED
        style = nth_line(fold) | {"label": f"Fold {fold}"} if named else {"color": COLOURS[gap]}
        axes.step(curve, _LEVELS, where="pre", linewidth=1, **style)
    for floor in (FLOOR_OF[gap], ESTIMATOR_FLOOR):
        if floor_curves := list(curves(floor).values()):
            axes.fill_betweenx(
                _LEVELS, np.min(floor_curves, axis=0), np.max(floor_curves, axis=0), **floor_style(floor)
            )
    axes.grid()


def pmfs(setting: Explained, comparison: str, measure: str, top: int) -> pd.DataFrame:
    """The share of rows at each value of a measure (columns), for each seed and fold (rows)."""
    fraction = measure == "sign_fraction"
    steps = _FRACTION_STEPS if fraction else min(top, len(setting.features))
    scale = steps if fraction else 1
    shares = [
        np.bincount(np.floor(rows * scale + 1e-4).astype(int), minlength=steps + 1) / len(rows)
        for rows in _by_repeat(setting, comparison, f"{measure}@{top}").values()
    ]
    return pd.DataFrame(shares, columns=np.arange(steps + 1) / scale)


def _pmf_figure(settings: Sequence[Explained], measure: str, tops: Sequence[int], notes: str) -> Figure:
    label, caption = _PMFS[measure]

    def draw(canvas: Canvas) -> None:
        for axes, setting, top in _grid(canvas, settings, tops, label, "col"):
            for side, gap in zip((-1, 1), FLOOR_OF, strict=True):
                _pmf(axes, setting, gap, measure, top, side)
            title(axes, joined(setting.label, f"ℓ = {top}"), width=32)
            axes.grid(axis="y")
            axes.xaxis.set_major_locator(MaxNLocator(6, integer=measure != "sign_fraction"))
        legend_below(canvas)

    size = (7.0 if len(tops) > 1 else 4.5, 0.8 + 1.7 * len(settings))
    return Figure(f"{measure}_pmf", f"{caption} {notes}", draw, size)


def _pmf(axes: Axes, setting: Explained, gap: str, measure: str, top: int, side: int) -> None:
    """Draw the share of rows at each value of a measure, with its floor's band."""
    shares = pmfs(setting, gap, measure, top)
    if shares.empty:
        return
    values = shares.columns.to_numpy(dtype=float)
    floor = pmfs(setting, FLOOR_OF[gap], measure, top)
    if len(floor):
        edges = (np.arange(len(values) + 1) - 0.5) * values[1]
        axes.stairs(floor.max(), edges, baseline=floor.min(), fill=True, **floor_style(FLOOR_OF[gap]))
    estimates = [setting.estimate(shares[value]).within(0, 1) for value in shares]
    style: Style = dots(COLOURS[gap], NAMES[gap]) | {"marker": "o" if side < 0 else "s", "markersize": 3}
    with_bars(axes, values + 0.12 * side * values[1], estimates, **style)
