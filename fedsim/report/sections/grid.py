"""The opening of a grid's page: scores and explanations by data set, partition, mechanism and ε."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas

from fedsim.privacy.statement import epsilon_text
from fedsim.report.findings.explanations import distances_between
from fedsim.report.render import style
from fedsim.report.render.blocks import Block, Figure, Section, Shown, TableBlock, measured, tabulate
from fedsim.report.runs.explanations import Explained
from fedsim.report.runs.groups import BUDGET, MECHANISMS, Group, labels
from fedsim.report.runs.scores import Scoreboard
from fedsim.report.runs.series import EpsilonSeries, by_data, contrasts, option_names
from fedsim.report.words import interval, joined
from fedsim.stats.intervals import Estimate

_AXES = ("dataset", "partition", *BUDGET)
_DODGE = 0.07


@dataclass(frozen=True)
class Row:
    """One series over ε, with its place on the other axes.

    `distances` are those of its explanations from its reference's, by ε. `from_first_partition` is that of
    its reference's from those of the first partition's.
    """

    series: EpsilonSeries
    data: str
    partition: str
    rest: str
    distances: dict[float, Estimate] = field(default_factory=dict)
    from_first_partition: dict[str, Estimate] = field(default_factory=dict)

    @property
    def mechanism(self) -> str:
        return self.series.groups[0].mechanism

    @property
    def heading(self) -> dict[str, Any]:
        """The cells that name the row."""
        return {
            "data set": self.data,
            "partition": self.partition,
            "mechanism": MECHANISMS[self.mechanism],
            "setting": self.rest,
        }

    @property
    def by_epsilon(self) -> dict[float, Group]:
        """Its settings by ε, with the reference at infinity."""
        groups = [*self.series.groups, *filter(None, [self.series.reference])]
        return {group.epsilon: group for group in groups}


def section(all_series: Sequence[EpsilonSeries], board: Scoreboard) -> Section:
    """Build the two tables and the figure that a grid's page opens with."""
    if not all_series:
        return Section("The grid")
    rows = _rows(all_series, list(board))
    blocks: list[Block] = [_scores_table(rows, board)]
    if any(row.distances for row in rows):
        blocks.append(_explanations_table(rows))
    return Section("The grid", blocks=[*blocks, _figure(rows, board)], opens_page=True)


def _rows(all_series: Sequence[EpsilonSeries], groups: Sequence[Group]) -> list[Row]:
    """Name each series, and measure how far its explanations move."""
    firsts = [series.groups[0] for series in all_series]
    partitions = option_names(firsts, "partition")
    data = {group: label or group.data_name for label, same in by_data(firsts) for group in same}
    across = {pair.group: pair for pair in contrasts([g for g in groups if not g.noisy], "partition")}
    rows = []
    for series, first in zip(all_series, firsts, strict=True):
        place = (data[first], partitions[first], first.mechanism)
        twins = [other for other in firsts if (data[other], partitions[other], other.mechanism) == place]
        row = Row(series, data[first], partitions[first], labels(twins, _AXES)[twins.index(first)])
        if reference := series.reference:
            for group in series.groups:
                if distance := _distance(group, reference):
                    row.distances[group.epsilon] = distance
            if (pair := across.get(reference)) and (distance := _distance(reference, pair.baseline)):
                row.from_first_partition[pair.baseline_name] = distance
        rows.append(row)
    return rows


def _distance(group: Group, other: Group) -> Estimate | None:
    """The distance between two federated models' explanations; None if they explain no row in common."""
    if not (group.has_explained_rows and other.has_explained_rows):
        return None
    setting = Explained(group)
    distances = distances_between(setting, Explained(other))
    return setting.mean_distance(list(distances.values())) if distances else None


def _column(epsilon: float, group: Group | None = None) -> str:
    """Name the column of one ε."""
    return "no privacy" if group and group.mechanism == "none" else f"ε = {epsilon_text(epsilon)}"


def _scores_table(rows: Sequence[Row], board: Scoreboard) -> TableBlock:
    """Tabulate the score that findings go by."""
    columns = sorted({(at, _column(at, group)) for row in rows for at, group in row.by_epsilon.items()})
    lines = []
    for row in rows:
        scored = board[row.series.groups[0]]
        metric = scored.main_metric
        line = row.heading | {"score": metric.label} | {name: math.nan for _, name in columns}
        for epsilon, group in row.by_epsilon.items():
            line[_column(epsilon, group)] = measured(board[group].scores()[metric])
        lines.append(line | {"guessing": scored.guess(metric)})
    return tabulate("grid_scores", "The federated model's test scores.", lines)


def _explanations_table(rows: Sequence[Row]) -> TableBlock:
    """Tabulate how far noise, and the partition, move the explanations."""
    epsilons = sorted({epsilon for row in rows for epsilon in row.distances})
    others = dict.fromkeys(name for row in rows for name in row.from_first_partition)

    def cell(distance: Estimate | None) -> Shown | float:
        return Shown(distance, interval(distance)) if distance else math.nan

    lines = [
        row.heading
        | {_column(epsilon): cell(row.distances.get(epsilon)) for epsilon in epsilons}
        | {f"from {name}, without noise": cell(row.from_first_partition.get(name)) for name in others}
        for row in rows
    ]
    caption = (
        "The median cosine distance of its explanations from those without noise: 0 is alike, 1 unrelated."
    )
    return tabulate("grid_explanations", caption, lines)


def _figure(rows: Sequence[Row], board: Scoreboard) -> Figure:
    """Build the figure of scores and distances against ε, with a panel of each for each data set."""
    data = list(dict.fromkeys(row.data for row in rows))
    measures = 2 if any(row.distances for row in rows) else 1
    stacked = measures * len(data) > 4
    caption = "The tables' figures against ε, with their 95% intervals. A smaller ε is more private."
    draw = partial(_draw, rows=rows, board=board, data=data, measures=measures, stacked=stacked)
    return Figure("grid", caption, draw, (7.0, 0.6 + 1.9 * (measures if stacked else 1)))


def _draw(
    canvas: Canvas, rows: Sequence[Row], board: Scoreboard, data: list[str], measures: int, stacked: bool
) -> None:
    shape = (measures, len(data)) if stacked else (1, measures * len(data))
    layout = canvas.subplots(*shape, squeeze=False).reshape(measures, len(data))
    epsilons = sorted({epsilon for row in rows for epsilon in row.by_epsilon})
    looks = _looks(rows)
    for name, column in zip(data, layout.T, strict=True):
        shown = [row for row in rows if row.data == name]
        scored = board[shown[0].series.groups[0]]
        metric = scored.main_metric
        for at, row in enumerate(shown):
            shift = _DODGE * (at - (len(shown) - 1) / 2)
            scores = {epsilon: board[group].estimate(metric) for epsilon, group in row.by_epsilon.items()}
            for axes, curve in zip(column, (scores, row.distances), strict=False):
                if curve:
                    places = [epsilons.index(epsilon) + shift for epsilon in curve]
                    style.with_bars(axes, places, list(curve.values()), **looks[_kind(row)])
        column[0].axhline(scored.guess(metric), color=style.GREY, ls=":", lw=1, label="guessing")
        for axes, measure in zip(column, (metric.label, "distance"), strict=False):
            axes.set_title(f"{style.safe_text(name, 18)}: {measure}", fontsize=9)
            axes.set_xticks(range(len(epsilons)), [epsilon_text(epsilon) for epsilon in epsilons])
            axes.set(xlabel="ε", xlim=(-0.4, len(epsilons) - 0.6))
            axes.grid()
    # A score in the target's units has no scale in common with another table's.
    if not any(board[row.series.groups[0]].main_metric.in_units for row in rows):
        _share_scale(layout[0])
    if measures > 1:
        _share_scale(layout[1], from_zero=True)
    style.legend_below(canvas)


def _kind(row: Row) -> tuple[str, str]:
    """What sets a row's curve apart within its data set: its mechanism, and the rest."""
    return row.mechanism, joined(row.partition, row.rest)


def _looks(rows: Sequence[Row]) -> dict[tuple[str, str], dict[str, Any]]:
    """Give each mechanism its colour, and each partition its line and marker."""
    variants = list(dict.fromkeys(_kind(row)[1] for row in rows))
    return {
        (mechanism, variant): {
            "color": style.COLOURS[mechanism],
            "linestyle": style.LINES[variants.index(variant) % len(style.LINES)],
            "marker": style.MARKERS[variants.index(variant) % len(style.MARKERS)],
            "label": style.safe_text(joined(MECHANISMS[mechanism], variant)),
        }
        for mechanism, variant in map(_kind, rows)
    }


def _share_scale(panels: Sequence[Axes], from_zero: bool = False) -> None:
    """Give panels one vertical scale, which only the first one labels."""
    low, high = min(axes.get_ylim()[0] for axes in panels), max(axes.get_ylim()[1] for axes in panels)
    for axes in panels:
        axes.set_ylim(0 if from_zero else low, high)
        axes.tick_params(labelleft=axes is panels[0])
