"""What goes into a copy, before it is written."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from fedsim.report.findings.questions import Answered
from fedsim.report.render.blocks import Section


@dataclass
class Contents:
    """A copy's files, and the parts of its page that cannot be drawn from those files."""

    summary: dict[str, Any]
    privacy: dict[str, Any]
    original_tables: list[str]
    """The files that the copy names as withheld, unless it has them."""
    headline: str
    """What the copy holds, for its first screen."""
    notes: list[str]
    """What was withheld, and why."""
    tables: dict[str, pd.DataFrame] = field(default_factory=dict)
    answered: list[Answered] = field(default_factory=list)
    sections: list[Section] = field(default_factory=list)


def only_columns(table: pd.DataFrame, allowed: Iterable[str]) -> pd.DataFrame:
    """Keep the allowed columns, in the table's own order."""
    return table.loc[:, table.columns.isin(list(allowed))].reset_index(drop=True)
