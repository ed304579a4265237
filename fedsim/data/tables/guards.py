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
    names = np.array(site_names, object)
    found = []
    for name in rows.columns:
        by_site = rows[name].groupby(sites)
        recorded = by_site.count().to_numpy()
        if (never := recorded == 0).any():
            found.append(
                f"Column '{name}' is never recorded at {_listed(names[never])}. A model can tell the site "
                "from the gap, and explanations of this column will differ between sites."
            )
        if rows[name].dtype.kind == "f":
            kinds = by_site.nunique().to_numpy()
            if kinds.max() > 10 and (stuck := (kinds == 1) & (recorded >= _CONSTANT_SITE_ROWS)).any():
                found.append(
                    f"Column '{name}' has one value in every row at {_listed(names[stuck])}, and varies "
                    "elsewhere. If that value stands for 'never recorded', empty those cells."
                )
    return found


def _listed(names: np.ndarray) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more sites" if len(names) > 5 else "")


def _words_of(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()


def is_named_id(name: str) -> bool:
    return bool(_ID.search(_words_of(name)))


def names_identify(name: str, distinct: int, rows: int) -> bool:
    """Values that seldom repeat; or under a name like "id", more than a list of codes has."""
    most_codes = FEW_CODES if _OF_A_PERSON.search(_words_of(name)) else MAX_LEVELS
    seldom_repeats = distinct > max(FEW_CODES, rows / 2) or distinct == rows >= 10
    return seldom_repeats or (is_named_id(name) and distinct > most_codes)


def numbers_identify(name: str, distinct: np.ndarray, rows: int) -> bool:
    """Whole numbers that are named like ids, or that nearly never repeat although they lie close together."""
    if (distinct != np.round(distinct)).any():
        return False
    unique = len(distinct) >= 0.95 * rows
    if is_named_id(name) and (unique or names_identify(name, len(distinct), rows)):
        return True
    span = distinct.max() - distinct.min() + 1
    dense = span <= (3 * rows if rows >= 100 else rows)
    return bool(rows >= 10 and unique and (dense or _NUMBERING.search(_words_of(name))))


def are_codes(name: str, distinct: np.ndarray) -> bool:
    """Whole numbers under a name like "ward_id" have no order."""
    return len(distinct) > 2 and is_named_id(name) and bool((distinct == np.round(distinct)).all())
