"""How the distances between explanations are distributed: over rows, clients and classes."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas
from matplotlib.ticker import MaxNLocator

from fedsim.report.render.blocks import Figure, TableBlock, tabulate
from fedsim.report.render.style import COLOURS, legend_below, with_bars
from fedsim.report.runs.explanations import REPEAT, Explained, gaps_in, matrix
from fedsim.report.sections.captions import interval_note
from fedsim.report.sections.explanations.marks import BAND_NOTE, Style, dots, floor_style, nth_line, title
from fedsim.report.words import joined
from fedsim.stats.agreement import TOPS
from fedsim.stats.comparisons import (
    ESTIMATOR_FLOOR,
    FEDERATED_LOCAL,
    FEDERATED_POOLED,
    FLOOR_OF,
    LOCAL_GAP,
    NAMES,
)

# An ECDF is drawn through these quantiles: no finer step can be seen, and thousands would bloat the PDF.
_LEVELS = np.linspace(0, 1, 201)
_FOLDS_NAMED = 10
_FRACTION_STEPS = 5
_PMFS = {
    "overlap": ("Features shared", "How many of a row's top ℓ features by size two explanations share."),
    "sign": ("Shared, and same sign", "How many of the shared top ℓ features also agree in sign."),
    "sign_fraction": (
        "Fraction with same sign",
        "What fraction of the shared top ℓ features agree in sign, rounded down to a fifth. Rows that share "
        "none are left out.",
    ),
}
# The mean over fewer rows than this would say too much about single ones.
_FEWEST_ROWS = 5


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
    """Make the figure of the cumulative distribution of cosine distances, for each gap."""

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
    """Make the figure of a top-features measure's distribution, for each number in `tops`."""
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


def _distances(setting: Explained, rows: pd.DataFrame, gaps: Sequence[str]) -> dict[str, Any]:
    """Make the cells for these rows' median distances and their floors."""
    medians = rows.groupby(["comparison", *REPEAT], observed=True)["cosine"].median().dropna()
    stored = set(medians.index.get_level_values("comparison"))
    entries: dict[str, Any] = {}
    for gap in gaps:
        if gap in stored:
            entries[NAMES[gap].capitalize()] = setting.mean_distance(medians[gap])
        if FLOOR_OF[gap] in stored:
            entries[NAMES[FLOOR_OF[gap]].capitalize()] = float(medians[FLOOR_OF[gap]].mean())
    return entries


def client_table(settings: Sequence[Explained]) -> list[TableBlock]:
    """Tabulate how far each client's explanations lie from the global ones."""
    rows = []
    for setting in (setting for setting in settings if setting.has(LOCAL_GAP)):
        measures = dict(list(setting.table("row_agreement").groupby("client")))
        local = dict(list(setting.table("shap", scenario=FEDERATED_LOCAL).groupby("client")))
        for client, name in setting.clients.items():
            row = {"Setting": setting.label, "Client": name, "Rows explained": 0}
            if client in local:
                count = math.ceil(len(local[client]) / len(setting.group.runs))
                row |= {"Rows explained": count, **_distances(setting, measures[client], [LOCAL_GAP])}
                if count >= _FEWEST_ROWS and not setting.image_shape:
                    importance = pd.Series(np.abs(matrix(local[client])).mean(axis=0), setting.features)
                    row["Its top features"] = ", ".join(importance[importance > 0].nlargest(3).index)
            rows.append(row)
    caption = (
        "Does each client see the same reasons? For every client, the largest first: the median cosine "
        "distance between its own explanations of its rows and the global ones, and its top features by "
        f"importance if it has {_FEWEST_ROWS} rows or more. The floor is for its rows assigned at random: "
        f"a client far smaller than the others can exceed it by its size alone. {interval_note(settings)}"
    )
    return [tabulate("distance_by_client", caption, rows)] if rows else []


def class_table(settings: Sequence[Explained]) -> list[TableBlock]:
    """Tabulate the distances by the class that is explained."""
    rows = []
    for setting in (setting for setting in settings if len(setting.classes) > 2 and setting.has(LOCAL_GAP)):
        classes = setting.table("shap", scenario=FEDERATED_POOLED)[[*REPEAT, "row_id", "explained_class"]]
        for code, class_rows in setting.table("row_agreement").merge(classes).groupby("explained_class"):
            place = {"Setting": setting.label, "Class": setting.classes[code]}
            rows.append(place | _distances(setting, class_rows, list(FLOOR_OF)))
    caption = f"The median cosine distance by the class that is explained. {interval_note(settings)}"
    return [tabulate("distance_by_class", caption, rows, collapsed=True)] if rows else []
