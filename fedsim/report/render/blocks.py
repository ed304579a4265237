"""The parts of a report: text, tables, figures and sections. Their text is plain; each format escapes it."""

from collections.abc import Callable
from dataclasses import dataclass, field

import pandas as pd
from matplotlib.figure import Figure as Canvas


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
    """

    title: str
    findings: list[str] = field(default_factory=list)
    blocks: list[Block] = field(default_factory=list)
    upfront: bool = False
    questions: tuple[str, ...] = ()
