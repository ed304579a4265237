"""Recognising identifiers and codes, by a column's name and its number of different values."""

import re

import numpy as np

from fedsim.data.limits import MAX_LEVELS
from fedsim.data.tables.names import as_phrase, words_of

FEW_CODES = 20
_ID = re.compile(r"(?:^|[^a-z])(?:id|mrn|uuid|guid|ssn|cpf)(?:$|[^a-z])")
_OF_A_PERSON = re.compile(
    r"^[^a-z]*id[^a-z]*$|patient|paciente|subj|person|participant|respondent|record|study|case|member|"
    r"(?:^|[^a-z])(?:pat|pt|p|mrn|uuid|guid|ssn|cpf)(?:$|[^a-z])"
)
_NUMBERING = re.compile(r"(?:^|[^a-z])(?:number|num|no|nr|code|key|index|record)(?:$|[^a-z])")
_PERSON_ID = re.compile(
    r"(?:u|unique|anon|pseudo|hashed|bcr)?"
    r"(?:(?:patient|paciente|pat|pt|subject|subj|person|participant|respondent|member|individual)"
    r"(?:id|uid|identifier|number|nummer|num|no|nr|nbr|code|key|barcode|name)?"
    r"|(?:p|case|study|record|chart)(?:id|number|num|no|nr)|id(?:patient|paciente|subject|person)?"
    r"|mrn|empi|eid|seqn|ssn|cpf|nhs(?:number|no)|medicalrecord(?:number|no))"
)


def names_a_person(name: str) -> bool:
    """Tell whether a column's whole name is that of a person's id, such as "patient_nbr" or "USUBJID"."""
    return name.isascii() and bool(_PERSON_ID.fullmatch("".join(words_of(name))))


def is_named_id(name: str) -> bool:
    """Tell whether a column's name has a word such as "id" or "mrn"."""
    return bool(_ID.search(as_phrase(name)))


def is_text_identifier(name: str, distinct: int, rows: int) -> bool:
    """Tell whether a text column is an identifier, from its name and its number of distinct values.

    It is one if its values seldom repeat, or if it is named like one and has more than a list of codes would.
    """
    max_codes = FEW_CODES if _OF_A_PERSON.search(as_phrase(name)) else MAX_LEVELS
    seldom_repeats = distinct > max(FEW_CODES, rows / 2) or distinct == rows >= 10
    return seldom_repeats or ((is_named_id(name) or names_a_person(name)) and distinct > max_codes)


def is_number_identifier(name: str, distinct: np.ndarray, rows: int) -> bool:
    """Tell whether a numeric column is an identifier.

    It is one if it has whole numbers that are named like ids, or that lie close together and hardly repeat.
    """
    if (distinct != np.round(distinct)).any():
        return False
    unique = len(distinct) >= 0.95 * rows
    if is_named_id(name) and (unique or is_text_identifier(name, len(distinct), rows)):
        return True
    if names_a_person(name) and len(distinct) > FEW_CODES:
        return True
    span = distinct.max() - distinct.min() + 1
    dense = span <= (3 * rows if rows >= 100 else rows)
    return bool(rows >= 10 and unique and (dense or _NUMBERING.search(as_phrase(name))))


def are_codes(name: str, distinct: np.ndarray) -> bool:
    """Tell whether numbers are codes with no order: whole numbers under a name like "ward_id"."""
    return len(distinct) > 2 and is_named_id(name) and bool((distinct == np.round(distinct)).all())
