"""The section on the patients: Table 1 by outcome and by site, and Kaplan-Meier curves."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure as Canvas

from fedsim.analyses.table_one.exact import ALL_ROWS
from fedsim.analyses.table_one.variables import OTHER
from fedsim.data.tables.cells import DATE_ORIGIN
from fedsim.report.render import style
from fedsim.report.render.blocks import Block, Figure, Section, TableBlock, Text
from fedsim.report.runs.groups import Group
from fedsim.report.runs.series import apart_by
from fedsim.report.words import DASH, about
from fedsim.stats.suppression import SMALLEST_CELL
from fedsim.wording import file_name, listed

_MOST_SETTINGS, _MOST_OPEN_COLUMNS, _MOST_CURVES = 4, 8, 6
_INDENT = "\u00a0" * 3
_HIDDEN = (
    f"A dash stands for a figure of fewer than {SMALLEST_CELL} patients, or for one from which such a figure "
    "could be worked out."
)
_NOISED = (
    "All figures have noise, within ε, and the brackets are 95% intervals for the exact ones. A dash stands "
    "where the noise is too large for a figure, or where a number needs dataset.bounds."
)


def section(groups: Sequence[Group]) -> Section:
    """Build the section from the first run of each data set: its exact table, and each private one."""
    having = [group for group in groups if "table_one" in group.summary]
    keys = ["dataset", "privacy.mechanism", "privacy.epsilon", "privacy.noise_multiplier", "privacy.trust"]
    settings, blocks = apart_by(having, keys), list[Block]()
    for label, (first, *_) in settings[:_MOST_SETTINGS]:
        blocks += [*_tables(label, first), *_curves(label, first)]
    if settings[_MOST_SETTINGS:]:
        blocks.append(Text("The other settings' tables are in their runs' own reports."))
    return Section("The patients", [], blocks)


def _tables(label: str, group: Group) -> Iterator[Block]:
    """Build Table 1 by outcome, then by site, and in a private simulation beside the exact one."""
    run, facts = group.runs[0], group.summary["table_one"]
    by_site, by_outcome = run.table("table_one"), run.table("table_one_by_outcome")
    if by_site is None:
        return
    everyone, notes = by_site[by_site["client"].isna()], _notes(group)
    columns = {"all": everyone}
    if by_outcome is not None:
        outcome = everyone["variable"].iloc[1]  # Its lines come first, after the number of rows.
        columns |= {f"{outcome}: {name}": part for name, part in by_outcome.groupby("outcome", sort=False)}
        columns["all"] = everyone[everyone["variable"].isin(by_outcome["variable"])]
    subject = "the patients' characteristics" + (", by outcome" if len(columns) > 1 else "")
    yield _table(file_name("table_one", label), about(label, f"{subject}. {notes}"), columns, group)
    if facts["withheld"]:
        yield Text(
            f"A site kept back its small counts of {listed([repr(name) for name in facts['withheld']], 12)}, "
            "so those lines are incomplete. They are whole if every owner allows small groups."
        )
    names = group.summary["client_names"]
    sites = {f"site {names[int(client)]}": part for client, part in by_site.groupby("client")}
    if any(_size(part) for part in sites.values()):
        caption = f"the patients' characteristics, by site. {notes}"
        if small := [name for name, part in sites.items() if not _size(part)]:
            caption += f" Left out, so that no small site can be worked out: {listed(small, 8)}."
        columns = {"all": everyone} | {name: part for name, part in sites.items() if name not in small}
        yield _table(file_name("table_one_by_site", label), about(label, caption), columns, group)
    if "exact" in everyone:
        exact = everyone.drop(columns=["value", "low", "high"]).rename(columns={"exact": "value"})
        caption = "the private table beside the exact one, which lies outside ε and has no value cut off."
        columns = {"private": everyone, "exact": exact}
        yield _table(file_name("table_one_exact", label), about(label, caption), columns, group)


def _notes(group: Group) -> str:
    """Say what the entries are."""
    notes = ["Numbers are mean (SD), and categories n (% of the column)."]
    notes.append(_NOISED if group.summary["table_one"]["noised"] else _HIDDEN)
    if group.noisy and group.runs[0].privacy.get("record") == "group":
        notes.append("Each patient counts by one row, drawn at random.")
    return " ".join(notes)


def _size(column: pd.DataFrame) -> str:
    """Word a column's number of rows; empty if it is hidden."""
    rows = column.loc[column["variable"] == ALL_ROWS, "value"].item()
    return f"{rows:,.0f}" if math.isfinite(rows) else ""


def _table(name: str, caption: str, columns: Mapping[str, pd.DataFrame], group: Group) -> TableBlock:
    """Lay out some columns as a paper does. The first has all the lines."""
    kinds = {line["column"]: line["read_as"] for line in group.summary["data"]["reading"]}
    bounds = group.summary["table_one"].get("bounds", {})
    cells = [_by_line(column) for column in columns.values()]
    first, rows = next(iter(columns.values())).fillna({"level": ""}), []
    for variable, lines in first[first["variable"] != ALL_ROWS].groupby("variable", sort=False):
        variable, kind = str(variable), kinds.get(variable)
        counts = lines[lines["statistic"] == "count"]
        levels = [
            line["level"] for line in counts.to_dict("records") if line["level"] != OTHER or _occurs(line)
        ]
        if counts.empty:
            sd = cells[0][variable, "", "sd"]["value"]
            word = _as_date if kind == "date" else partial(_as_number, digits=_digits(sd))
            cut = " and ".join(
                _as_date(end) if kind == "date" else f"{end:g}" for end in bounds.get(variable, ())
            )
            title = f"{variable}, cut off at {cut}" if cut else variable
            rows.append([title, *(_mean_and_sd(column, variable, word) for column in cells)])
        elif kind == "yes/no":
            rows.append(
                [f"{variable}: {levels[1]}", *(_count(column, variable, levels[1]) for column in cells)]
            )
        else:
            rows.append([variable, *[""] * len(cells)])
            rows += [
                [_INDENT + level, *(_count(column, variable, level) for column in cells)] for level in levels
            ]
        gaps = [column.get((variable, "", "missing"), {"value": 0}) for column in cells]
        if _occurs(gaps[0]):
            rows.append([f"{_INDENT}missing", *(_figure(gap, "{:,.0f}".format) for gap in gaps)])
    sign = {name: "≈" if "low" in column else "=" for name, column in columns.items()}
    header = [f"{name} (n {sign[name]} {_size(column) or DASH})" for name, column in columns.items()]
    frame = pd.DataFrame(rows, columns=["characteristic", *header])
    return TableBlock(name, caption, frame, collapsed=len(columns) > _MOST_OPEN_COLUMNS)


Cells = Mapping[tuple[str, str, str], Mapping[str, float]]
"""By variable, level and statistic, the `value` and any `low` and `high`."""


def _by_line(column: pd.DataFrame) -> Cells:
    lines = column.fillna({"level": ""}).to_dict("records")
    return {(line["variable"], line["level"], line["statistic"]): line for line in lines}  # type: ignore[misc]


def _occurs(count: Mapping[Any, float]) -> bool:
    """Say whether a count of gaps or other categories gets a line: not if 0, or if noise explains it."""
    return count.get("low", count["value"]) != 0


def _figure(cell: Mapping[str, float], word: Any, unit: str = "") -> str:
    """Word a figure, with its interval if it has noise."""
    if not math.isfinite(cell["value"]):
        return DASH
    interval = f" [{word(cell['low'])}, {word(cell['high'])}]" if "low" in cell else ""
    return f"{word(cell['value'])}{unit}{interval}"


def _count(column: Cells, variable: str, level: str) -> str:
    if (variable, level, "count") not in column:
        return DASH
    count, percent = (column[variable, level, statistic] for statistic in ("count", "percent"))
    if not math.isfinite(percent["value"]):
        return DASH
    return f"{count['value']:,.0f} ({_figure(percent, '{:.1f}'.format, '%')})"


def _mean_and_sd(column: Cells, variable: str, word: Any) -> str:
    mean, sd = (column[variable, "", statistic] for statistic in ("mean", "sd"))
    if not math.isfinite(mean["value"]):
        return DASH
    spread = _figure(sd, "{:,.0f}".format, " days") if word is _as_date else _figure(sd, word)
    return f"{_figure(mean, word)} ({spread})"


def _digits(sd: float) -> int:
    """Choose the decimals that give an SD about three digits."""
    return int(np.clip(1 - math.floor(math.log10(sd / 10**0.7)), 0, 12)) if sd > 0 else 1


def _as_number(value: float, digits: int) -> str:
    return f"{round(value, digits) + 0.0:,.{digits}f}"


def _as_date(days: float) -> str:
    return str(DATE_ORIGIN + np.timedelta64(round(days), "D"))


def _curves(label: str, group: Group) -> Iterator[Block]:
    """Build a figure of all rows' curve, and one for each column of subgroups."""
    summary, table = group.summary, group.runs[0].table("kaplan_meier")
    if table is None:
        return
    competing, noised = summary.get("causes", 1) > 1, summary["table_one"]["noised"]
    subject = f"the share still without “{summary['event']}” (Kaplan-Meier)"
    if competing:
        subject = (
            f"the cumulative incidence of “{summary['event']}” beside its competing events (Aalen-Johansen)"
        )
    bands = (
        "noise within ε, also in the numbers at risk, and 95% bands that include it"
        if noised
        else "95% bands"
    )
    for variable, lines in table.fillna({"level": "all"}).groupby("variable", sort=False):
        curves = {str(level): curve for level, curve in lines.groupby("level", sort=False)}
        split = "" if variable == ALL_ROWS else str(variable)
        caption = f"{subject}, by “{split}”," if split else f"{subject},"
        caption += f" with {bands}. A curve is drawn only while enough rows are at risk."
        if len(curves) > _MOST_CURVES:
            largest = sorted(curves, key=lambda level: -curves[level]["at_risk"].iloc[0])[:_MOST_CURVES]
            curves = {level: curve for level, curve in curves.items() if level in largest}
            caption += f" Only the {_MOST_CURVES} largest subgroups are drawn."
        if "exact" in table:
            caption += " Circles mark the exact curve, which lies outside ε."
        draw = partial(
            _draw_curves, curves=curves, summary=summary, stepped="bounds" not in summary["table_one"]
        )
        name = file_name("kaplan_meier", split, label)
        yield Figure(name, about(label, caption), draw, (5.5, 3.3 + 0.15 * len(curves)))


def _draw_curves(
    canvas: Canvas, curves: Mapping[str, pd.DataFrame], summary: Mapping[str, Any], stepped: bool
) -> None:
    """Draw curves with their bands, above the numbers at risk. A coarse grid's are not `stepped`."""
    axes, competing = canvas.subplots(), summary.get("causes", 1) > 1
    times, at_risk = style.round_times(summary["horizon"]), []
    if not stepped:  # The numbers at risk are known only on the grid.
        grid = np.unique(np.concatenate([curve["time"] for curve in curves.values()]))
        times = grid[:-1:2] if len(grid) > 7 else grid
    for place, (level, curve) in enumerate(curves.items()):
        shown = curve.filter(["risk", "low", "high", "exact"])
        shown, colour = shown if competing else 1 - shown, style.categorical_colour(place)
        step: Any = "post" if stepped else None
        line: dict[str, Any] = {"color": colour, "drawstyle": "steps-post" if stepped else "default"}
        axes.plot(curve["time"], shown["risk"], label=style.safe_text(level, 24), **line)
        axes.fill_between(
            curve["time"], shown["low"], shown["high"], step=step, color=colour, alpha=0.18, lw=0
        )
        if "exact" in shown:
            axes.plot(curve["time"], shown["exact"], "o", color=colour, markerfacecolor="white")
        at_risk.append((level, colour, np.interp(times, curve["time"], curve["at_risk"], right=np.nan)))
    axes.set(xlabel=style.safe_text(summary["target"], 30), xlim=(0, summary["horizon"]))
    axes.set(ylabel="cumulative incidence" if competing else "without the event")
    axes.set_ylim(0 if competing else None, None if competing else 1)
    style.percent_axis(axes.yaxis)
    style.numbers_at_risk(axes, times, at_risk)
    if len(curves) > 1:
        axes.legend(
            title=style.safe_text(curve["variable"].iloc[0]), loc="upper left" if competing else "lower left"
        )
