"""The parts of a report: text, tables, figures and sections. Their text is plain; each format escapes it."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import ROUND_CEILING
from typing import Any, NamedTuple

import pandas as pd
from matplotlib.figure import Figure as Canvas

from fedsim.analyses.scores.score import Score
from fedsim.privacy.statement import epsilon_text
from fedsim.report.findings.finding import Comparison
from fedsim.report.words import amount, entry, interval
from fedsim.stats.intervals import Estimate

MEAN_AND_SD = "Mean ± SD over folds and seeds."


@dataclass(frozen=True)
class Text:
    """A paragraph, and the bullet points that follow it."""

    text: str
    points: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class TableBlock:
    """A table of the report.

    `frame` is shown without its index. Floats are rounded for the eye, and a missing value is a dash.

    `numbers`, if given, goes to the CSV file in its place: unrounded, one value an entry.
    A `collapsed` table stays closed on the page until the reader opens it. `for_paper`, if given, goes to
    the LaTeX file.
    """

    name: str
    caption: str
    frame: pd.DataFrame
    numbers: pd.DataFrame | None = None
    collapsed: bool = False
    for_paper: "TableBlock | None" = None


@dataclass(frozen=True, eq=False)
class Figure:
    """A figure of the report.

    `draw` fills an empty matplotlib figure of `size` inches, which has the constrained layout.
    """

    name: str
    caption: str
    draw: Callable[[Canvas], None]
    size: tuple[float, float] = (7.0, 3.2)


Block = Text | TableBlock | Figure


@dataclass(frozen=True)
class Section:
    """A titled part of the page.

    `findings` are sentences that open the section, and its `blocks` follow.

    The findings of an `upfront` section also stand on the page's first screen and in the closing summary,
    after the answers to the questions. `questions` names those of which it gives the detail.

    The blocks of a section that `opens_page` stand above the findings, and its tables in the summary too.
    One that `leads` stands there whole. The closing summary then starts with its findings, and with the lines
    of text that are `printed` in place of its blocks.
    """

    title: str
    findings: list[str] = field(default_factory=list)
    blocks: list[Block] = field(default_factory=list)
    upfront: bool = False
    questions: tuple[str, ...] = ()
    opens_page: bool = False
    leads: bool = False
    printed: list[str] = field(default_factory=list)


class Shown(NamedTuple):
    """A number with a wording of its own. A mean over folds and seeds has their `sd`."""

    value: Any
    text: str
    sd: float = math.nan


def signed(difference: Estimate | Comparison, in_units: bool = False) -> Shown:
    """Show a difference with its sign and its interval."""
    if isinstance(difference, Estimate):
        return Shown(difference, interval(difference, True, in_units))
    return signed(difference.estimate, difference.metric.in_units)._replace(sd=difference.sd)


def measured(score: Score, with_sd: bool = False) -> Shown:
    """Show a score with its interval and, `with_sd`, its SD too."""
    estimate = score.estimate()
    mean, bracket, bounds = interval(estimate, in_units=score.metric.in_units).partition(" [")
    sd = ""
    if with_sd and math.isfinite(score.sd):
        sd = f" ± {amount(score.sd)}" if score.metric.in_units else f" ± {score.sd:.3f}"
    return Shown(estimate, mean + sd + bracket + bounds, score.sd)


def tabulate(
    name: str, caption: str, rows: Sequence[Mapping[str, Any]], collapsed: bool = False, intervals: str = ""
) -> TableBlock:
    """Build a table from rows, as text for the page and as numbers for the CSV file.

    An Estimate takes one entry on the page and three in the CSV file. Empty columns are dropped.

    `intervals` is the caption's sentence on them. Where entries have an SD, LaTeX gives it in their place.
    """
    kept = {key for row in rows for key in row if row[key] not in (None, "")}
    order = list(dict.fromkeys(key for row in rows for key in row if key in kept))

    def frame(wording: Callable[[Any], str]) -> pd.DataFrame:
        return pd.DataFrame([[wording(row.get(key)) for key in order] for row in rows], columns=order)

    numbers = pd.DataFrame(
        [dict(column for key in order for column in _numbers(key, row.get(key))) for row in rows]
    )
    paper = None
    if any(_has_sd(value) for row in rows for value in row.values()):
        paper = TableBlock(name, f"{caption} {MEAN_AND_SD}", frame(_mean_and_sd))
    return TableBlock(name, f"{caption} {intervals}".strip(), frame(_words), numbers, collapsed, paper)


def _has_sd(value: Any) -> bool:
    return isinstance(value, Shown) and math.isfinite(value.sd)


def _mean_and_sd(value: Any) -> str:
    """Format a cell for LaTeX, with its SD in place of its interval."""
    mean = _words(value).split()[0] if isinstance(getattr(value, "value", value), Estimate) else _words(value)
    return f"{mean} ± {value.sd:.3f}" if _has_sd(value) else mean


def _words(value: Any) -> str:
    """Format a cell for the page."""
    if isinstance(value, Shown):
        return value.text
    return interval(value) if isinstance(value, Estimate) else entry(value)


def _numbers(key: str, value: Any) -> list[tuple[str, Any]]:
    """Split a cell into its columns of the CSV file."""
    sd = [(f"SD of {key}", value.sd)] if _has_sd(value) else []
    value = value.value if isinstance(value, Shown) else value
    if isinstance(value, Estimate):
        return [(key, value.mean), (f"{key} low", value.low), (f"{key} high", value.high), *sd]
    return [(key, value)]


def bound(value: Any, rounding: str = ROUND_CEILING) -> Shown:
    """Show a privacy parameter, rounded in the safe direction."""
    return Shown(float(value), epsilon_text(float(value), rounding))
