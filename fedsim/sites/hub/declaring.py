"""The values and units that a study declares for its columns, from those that the sites describe."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from fedsim.data.doubts import Question
from fedsim.data.tables.cells import as_list, as_text, canonical, key_of
from fedsim.data.tables.class_checks import count_questions, unknown_questions
from fedsim.data.tables.columns import is_range
from fedsim.data.tables.notation import singular
from fedsim.data.tables.roles import levels_of, target_column
from fedsim.data.tables.site_codes import could_be_recoded, outcome_codes, recode_question, usual_site
from fedsim.sites.description import Description
from fedsim.wording import listed


@dataclass
class Declared:
    """By column, its `values` and `units`. `differences` are what a site's `check` is likely to ask."""

    values: dict[str, list[str]] = field(default_factory=dict)
    units: dict[str, str] = field(default_factory=dict)
    differences: list[Question] = field(default_factory=list)


def declare(sites: Sequence[Description], columns: Mapping[str, str], table: Mapping[str, Any]) -> Declared:
    """Take each column's values and unit from the largest site, unless the study's `table` keys give them."""
    declared, bounds = Declared(units=dict(table.get("units", {}))), table.get("bounds", {})
    sites = sorted(sites, key=lambda site: -site.rows)
    # Without dataset.positive, each site's events have said for themselves which is which.
    event = {table["event"]: "event"} if "event" in table and "positive" in table else {}
    for name, kind in {**columns, **event}.items():
        # Where the study has categories, a site's yes and no are words, and not 1 and 0.
        alike = [site for site in sites if (kind, _of(site.columns, name)) != ("category", "yes/no")]
        by_site = {site.site: own for site in alike if (own := _of(site.values, name))}
        if by_site and (name not in bounds or is_range(bounds[name])):
            positive = as_list(table["positive"]) if name in event else None
            declared.values[name], question = _agreed(name, by_site, kind in ("number", "yes/no"), positive)
            declared.differences += filter(None, [question])
    for name in (*columns, table["target"]):
        if stated := {site.site: unit for site in sites if (unit := _of(site.units, name))}:
            unit = declared.units.setdefault(name, next(iter(stated.values())))
            if odd := [
                f"{own} at {site}"
                for site, own in stated.items()
                if singular(own) != singular(canonical(unit))
            ]:
                seen = f"The study takes '{name}' in {unit}, and it is in {listed(odd)}."
                remedy = f"If they differ, convert it: dataset.convert={{{name}:{{SITE:[FACTOR,OFFSET]}}}}"
                declared.differences.append(Question(name, seen, remedy))
    return declared


def class_questions(
    sites: Sequence[Description], target: str, declared: bool, positive: Sequence[Any]
) -> Iterator[Question]:
    """Ask about the classes that the sites name, since the study's own follow from them.

    Where a key has `declared` that the target holds classes, they are not taken for a count.
    """
    named = {site.site: site.target_values for site in sorted(sites, key=lambda site: -site.rows)}
    by_site = {
        site: list(outcome_codes(pd.Series(values)).categories) for site, values in named.items() if values
    }
    if by_site and (question := _agreed(target, by_site, False, positive)[1]):
        yield question
    elif by_site and not declared:
        numbers = levels_of(pd.Series([value for values in named.values() for value in values])).numbers
        yield from count_questions(target, numbers, None)


def unknown_class_questions(
    sites: Sequence[Description], target: str, positive: Sequence[Any]
) -> Iterator[Question]:
    """Ask about the classes that say that the outcome is not known, unless they are named as `positive`."""
    named = [key_of(as_text(value)) for value in positive]
    if values := [value for site in sites for value in site.target_values if key_of(value) not in named]:
        column = target_column(target, pd.Series(values), (), False)
        yield from unknown_questions(
            column, np.ones(len(column.names), bool), "negative" if named else "a class"
        )


def _of(by_column: Mapping[str, Any], name: str) -> Any:
    return next((value for column, value in by_column.items() if canonical(column) == canonical(name)), None)


def _agreed(
    name: str, by_site: Mapping[str, list[str]], are_numbers: bool, positive: Sequence[Any] | None
) -> tuple[list[str], Question | None]:
    """Join the values of the sites that code a column as the usual one does, and ask about the others."""
    first = usual_site(by_site, None if positive is None else list(map(as_text, positive)))
    usual = by_site[first]
    odd = {site: own for site, own in by_site.items() if could_be_recoded(own, usual, are_numbers)}
    values = sorted({value for site, own in by_site.items() if site not in odd for value in own})
    return values, recode_question(name, odd, usual, f"at {first}") if odd else None
