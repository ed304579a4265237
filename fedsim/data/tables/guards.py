"""Recognising columns that would mislead a study: identifiers, and columns that a site never recorded."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from fedsim.data.limits import MAX_LEVELS

_CONSTANT_SITE_ROWS = 20
FEW_CODES = 20
_ID = re.compile(r"(?:^|[^a-z])(?:id|mrn|uuid|guid|ssn|cpf)(?:$|[^a-z])")
_OF_A_PERSON = re.compile(
    r"^[^a-z]*id[^a-z]*$|patient|paciente|subj|person|participant|respondent|record|study|case|member|"
    r"(?:^|[^a-z])(?:pat|pt|p|mrn|uuid|guid|ssn|cpf)(?:$|[^a-z])"
)
_NUMBERING = re.compile(r"(?:^|[^a-z])(?:number|num|no|nr|code|key|index|record)(?:$|[^a-z])")


def site_warnings(rows: pd.DataFrame, sites: np.ndarray, site_names: Sequence[str]) -> list[str]:
    """Warn of columns that a site never recorded, or filled with one value."""
    names = np.array(site_names, object)
    warnings = []
    for name in rows.columns:
        by_site = rows[name].groupby(sites)
        recorded = by_site.count().to_numpy()
        if (never := recorded == 0).any():
            warnings.append(
                f"Column '{name}' is never recorded at {_listed(names[never])}. A model can tell the site "
                "from the gap, and explanations of this column will differ between sites."
            )
        if rows[name].dtype.kind == "f":
            n_distinct = by_site.nunique().to_numpy()
            if (
                n_distinct.max() > 10
                and (constant := (n_distinct == 1) & (recorded >= _CONSTANT_SITE_ROWS)).any()
            ):
                warnings.append(
                    f"Column '{name}' has one value in every row at {_listed(names[constant])}, and varies "
                    "elsewhere. If that value stands for 'never recorded', empty those cells."
                )
    return warnings


def _listed(names: np.ndarray) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more sites" if len(names) > 5 else "")


def _words_of(name: str) -> str:
    """Lower a name's case, with a space between the words of camelCase."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()


def is_named_id(name: str) -> bool:
    """Tell whether a column's name has a word such as "id" or "mrn"."""
    return bool(_ID.search(_words_of(name)))


def is_text_identifier(name: str, distinct: int, rows: int) -> bool:
    """Tell whether a text column is an identifier, from its name and its number of distinct values.

    It is one if its values seldom repeat, or if it is named like one and has more than a list of codes would.
    """
    max_codes = FEW_CODES if _OF_A_PERSON.search(_words_of(name)) else MAX_LEVELS
    seldom_repeats = distinct > max(FEW_CODES, rows / 2) or distinct == rows >= 10
    return seldom_repeats or (is_named_id(name) and distinct > max_codes)


def is_number_identifier(name: str, distinct: np.ndarray, rows: int) -> bool:
    """Tell whether a numeric column is an identifier.

    It is one if it has whole numbers that are named like ids, or that lie close together and hardly repeat.
    """
    if (distinct != np.round(distinct)).any():
        return False
    unique = len(distinct) >= 0.95 * rows
    if is_named_id(name) and (unique or is_text_identifier(name, len(distinct), rows)):
        return True
    span = distinct.max() - distinct.min() + 1
    dense = span <= (3 * rows if rows >= 100 else rows)
    return bool(rows >= 10 and unique and (dense or _NUMBERING.search(_words_of(name))))


def are_codes(name: str, distinct: np.ndarray) -> bool:
    """Tell whether numbers are codes with no order: whole numbers under a name like "ward_id"."""
    return len(distinct) > 2 and is_named_id(name) and bool((distinct == np.round(distinct)).all())
