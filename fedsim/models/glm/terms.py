"""A GLM's terms, as an analyst names them, and what each one is in a model's inputs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from fedsim.data.dataset import Encoder
from fedsim.data.encoding.table_encoder import OneHot, Part, Scaled, TableEncoder

MISSING, OTHER = "(missing)", "(other)"


@dataclass(frozen=True)
class Term:
    """What a coefficient is for: one unit more of a number, or a `level` in place of the `reference`.

    Levels are the encoder's keys.

    `feature` is its column's index, and `input_index` that of the input without which it cannot be estimated.
    A number's level is "", for its missing values. The level OTHER stands for categories that have no input.
    """

    name: str
    feature: int
    input_index: int
    level: str | None = None
    reference: str | None = None
    reference_name: str = ""


def _parts_with_starts(encoder: TableEncoder) -> Iterator[tuple[Part, int]]:
    """Give each part of the encoder with the index of its first input."""
    ends = np.cumsum([part.width for part in encoder.parts])
    return ((part, int(end) - part.width) for part, end in zip(encoder.parts, ends, strict=True))


def terms_of(
    encoder: Encoder, counts: np.ndarray, features: Sequence[str], spellings: Mapping[str, Mapping[str, str]]
) -> list[Term]:
    """List the terms of an encoder without privacy.

    `counts` are the number of rows, and then the sum of each input.

    A category's reference is its commonest known value, which keeps the other values' intervals narrow.
    """
    if not isinstance(encoder, TableEncoder):
        names = features if len(features) == len(counts) - 1 else [f"x{at}" for at in range(len(counts) - 1)]
        return [Term(name, at, at) for at, name in enumerate(names)]
    terms = []
    for feature, (part, start) in enumerate(_parts_with_starts(encoder)):
        column = part.column.name
        if isinstance(part, Scaled):
            terms.append(Term(column, feature, start))
            if part.flag:
                terms.append(Term(f"{column}={MISSING}", feature, start + 1, "", None, "its mean"))
            continue
        assert isinstance(part, OneHot)
        rows = np.rint(counts[1 + start :][: part.width])
        place = int(np.argmax(np.where(np.array(part.levels) == "", 0.5, rows)))
        reference, spelt = part.levels[place], {**spellings.get(column, {}), "": MISSING}
        levels = [(level, at) for at, level in enumerate(part.levels) if at != place]
        # The reference's input is spare, unless some rows have no input at all.
        if rows.sum() < round(counts[0]):
            levels.append((OTHER, place))
        against = (reference, spelt.get(reference, reference))
        terms += [
            Term(f"{column}={spelt.get(level, level)}", feature, start + at, level, *against)
            for level, at in levels
        ]
    return terms


def _inputs(part: Part, level: str | None) -> np.ndarray | None:
    """Encode one category; None if the part does not know it."""
    inputs = np.zeros((1, part.width))
    if level == OTHER:
        return inputs[0] if isinstance(part, OneHot) else None
    part.write(pd.Series([level], dtype=object), inputs)
    return inputs[0] if inputs.any() else None


def _change(part: Part, term: Term) -> np.ndarray | None:
    """Give how a term changes its part's inputs; None if the part cannot express it."""
    if isinstance(part, Scaled):
        if term.level is None:
            return np.eye(part.width)[0] / part.scale if part.limit else None
        return np.eye(2)[1] if part.flag else None
    level, reference = _inputs(part, term.level), _inputs(part, term.reference)
    return None if level is None or reference is None else level - reference


def contrasts(encoder: Encoder, terms: Sequence[Term]) -> tuple[np.ndarray, np.ndarray]:
    """Give the inputs of the intercept's row, and how each term changes them, (terms, inputs).

    That row has 0 for every number, and every category's reference. A term that this encoder cannot express
    is NaN.
    """
    width = int(np.prod(encoder.input_shape))
    if not isinstance(encoder, TableEncoder):
        return np.zeros(width), np.eye(width)[[term.input_index for term in terms]]
    placed, origin, changes = (
        list(_parts_with_starts(encoder)),
        np.zeros(width),
        np.zeros((len(terms), width)),
    )
    for part, start in placed:
        if isinstance(part, Scaled):
            origin[start] = -part.centre / part.scale
    for row, term in enumerate(terms):
        part, start = placed[term.feature]
        span, change = slice(start, start + part.width), _change(part, term)
        changes[row, span] = np.nan if change is None else change
        if term.reference is not None:
            reference = _inputs(part, term.reference)
            origin[span] = np.nan if reference is None else reference
    return (origin - (encoder.centre or 0)) * encoder.gain, changes * encoder.gain


def exact_inputs(encoder: Encoder, rows: pd.DataFrame) -> np.ndarray:
    """Encode rows in double precision: single precision would show in an estimate's sixth digit."""
    if not isinstance(encoder, TableEncoder):
        return encoder.encode(rows)
    inputs = np.zeros((len(rows), *encoder.input_shape))
    for part, start in _parts_with_starts(encoder):
        part.write(rows[part.column.name], inputs[:, start : start + part.width])
    return inputs
