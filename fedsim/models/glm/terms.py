"""A GLM's terms: their names, and the columns of the design matrix that they make from a model's inputs."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations, product
from typing import Any

import numpy as np

from fedsim.data.dataset import Encoder
from fedsim.data.encoding.glm_encoder import MISSING, GlmEncoder
from fedsim.data.encoding.table_encoder import OneHot, Scaled
from fedsim.data.formula import Factor, codings


@dataclass(frozen=True)
class Term:
    """What one coefficient is for: the product of some `inputs`, each in its column's own units.

    `group` is the formula's term that it belongs to, and `features` are the columns in it. A category is set
    against its `reference`, whose input is `reference_input`. `step` is a change of one SD in each number,
    and `unit` a round change near that.
    """

    name: str
    inputs: tuple[int, ...]
    group: str
    features: tuple[int, ...]
    reference: str = ""
    reference_input: int | None = None
    step: float = 1.0
    unit: float = 1.0
    is_indicator: bool = False
    in_spline: bool = False


@dataclass(frozen=True)
class Terms:
    """A GLM's terms, and its design matrix. `named` also has those that a natural spline aliases."""

    named: tuple[Term, ...]
    aliased: frozenset[str]
    units: np.ndarray
    """Each input's centre and scale."""

    @cached_property
    def fitted(self) -> list[Term]:
        """The terms that have a column."""
        return [term for term in self.named if term.name not in self.aliased]

    def __len__(self) -> int:
        return len(self.fitted)

    @cached_property
    def _places(self) -> dict[frozenset[int], int]:
        """Each product's place, counting the intercept as the first."""
        return {frozenset(): 0} | {frozenset(term.inputs): at + 1 for at, term in enumerate(self.fitted)}

    @cached_property
    def offsets(self) -> list[np.ndarray]:
        """For each term, what is added to its inputs before they are multiplied.

        Centred numbers make a product far less collinear with its factors. They give the same model only if
        the terms that the centring brings in are there already.
        """
        offsets = []
        for term in self.fitted:
            centres, scales = self.units[list(term.inputs)].T
            numbers = [place for place, centre in zip(term.inputs, centres, strict=True) if centre]
            lower = (frozenset(term.inputs) - set(dropped) for dropped in subsets(numbers))
            offsets.append(centres * 0 if all(map(self._places.__contains__, lower)) else centres / scales)
        return offsets

    @cached_property
    def products(self) -> list[int]:
        """The places of the interactions."""
        return [place for place, term in enumerate(self.fitted) if len(term.inputs) > 1]

    @cached_property
    def first_inputs(self) -> np.ndarray:
        return np.array([term.inputs[0] for term in self.fitted], np.int64)

    def factors(self, place: int, x: np.ndarray) -> np.ndarray:
        """Give the values that one term's column is the product of, (rows, factors)."""
        return np.asarray(x[:, list(self.fitted[place].inputs)] + self.offsets[place])

    def matrix(self, x: np.ndarray) -> np.ndarray:
        """Make the design matrix, (rows, terms), from model inputs."""
        matrix = x.take(self.first_inputs, axis=1)
        for place in self.products:
            matrix[:, place] = self.factors(place, x).prod(axis=1)
        return matrix

    @cached_property
    def to_own_units(self) -> np.ndarray:
        """The matrix that turns an intercept and the columns' slopes into the table's own units."""
        matrix = np.zeros((len(self) + 1,) * 2)
        matrix[0, 0] = 1
        for place, (term, offsets) in enumerate(zip(self.fitted, self.offsets, strict=True)):
            centres = {at: self.units[at, 0] for at in term.inputs if self.units[at, 0] and not offsets.any()}
            scale = self.units[list(term.inputs), 1].prod()
            for dropped in subsets(list(centres)):
                lower = self._places[frozenset(term.inputs) - set(dropped)]
                matrix[lower, place + 1] = math.prod(-centres[at] for at in dropped) / scale
        return matrix


def subsets(items: Sequence[int]) -> Iterator[tuple[int, ...]]:
    return (subset for size in range(len(items) + 1) for subset in combinations(items, size))


def terms_of(encoder: Encoder, features: Sequence[str] = ()) -> Terms:
    """List a GLM's terms. Where the rows are no table, each input is one."""
    if not isinstance(encoder, GlmEncoder):
        count = math.prod(encoder.input_shape)
        names = features if len(features) == count else [f"x{at}" for at in range(count)]
        terms = tuple(Term(name, (at,), name, (at,)) for at, name in enumerate(names))
        return Terms(terms, frozenset(), np.tile([0.0, 1.0], (count, 1)))
    formula = encoder.parsed
    if any(len(term) > 1 for term in formula.terms):
        coded = codings(formula, {factor: _is_category(encoder, factor) for factor in formula.factors})
    else:
        coded = [[[(factor, True)]] for (factor,) in formula.terms]
    named = []
    for factors, products in zip(formula.terms, coded, strict=True):
        group = ":".join(_factor_name(encoder, factor) for factor in factors)
        for coding in products:
            # As in formulaic and R, the first factor's columns change fastest.
            choices = [list(_factor_terms(encoder, factor, reduced)) for factor, reduced in coding[::-1]]
            named += [_product(parts[::-1], group) for parts in product(*choices)]
    if encoder.missing == "indicator":
        named += _markers(encoder)
    return Terms(tuple(named), _aliased(encoder, named), encoder.units)


def compound_variables(encoder: GlmEncoder) -> dict[str, dict[str, Any]]:
    """Describe the formula's terms that are more than one column standing by itself, by their `group`.

    Each has its `columns`. A factor of an `interaction` has its coefficients only where the other factors are
    as `given`. A term is `shared` if one of its columns is in another factor too, as with age and its square.
    """
    formula, variables = encoder.parsed, {}
    interactions = [set(term) for term in formula.terms if len(term) > 1]
    uses = Counter(feature for factor in formula.factors for feature in set(encoder.features(factor)))
    for term in formula.terms:
        features = list(dict.fromkeys(feature for factor in term for feature in encoder.features(factor)))
        others = {factor for factors in interactions if factors > set(term) for factor in factors - set(term)}
        shared = any(uses[feature] > 1 for feature in features)
        if len(term) > 1 or others or shared or term[0].expression:
            variables[":".join(_factor_name(encoder, factor) for factor in term)] = {
                "columns": [encoder.parts[feature].column.name for feature in features],
                "interaction": len(term) > 1,
                "given": dict(sorted(_zero_of(encoder, factor) for factor in others)),
                "shared": shared,
            }
    return variables


def _zero_of(encoder: GlmEncoder, factor: Factor) -> tuple[str, str]:
    """Say where all of a factor's terms are 0, as a name and its value."""
    name = _factor_name(encoder, factor)
    if factor.spline and factor.is_of_one_column:
        return encoder.part(factor.columns[0]).column.name, f"{encoder.knots[factor.name][0]:g}"
    if factor.expression:
        return name, "its lowest knot" if factor.spline else "0"
    if _is_category(encoder, factor):
        return name, encoder.spelt(name, encoder.references[name])
    return name, "no" if encoder.part(factor.name).column.kind == "yes/no" else "0"


def _is_category(encoder: GlmEncoder, factor: Factor) -> bool:
    return not factor.expression and isinstance(encoder.part(factor.name), OneHot)


def _factor_name(encoder: GlmEncoder, factor: Factor) -> str:
    return factor.name if factor.expression else encoder.part(factor.name).column.name


def ordered_levels(encoder: GlmEncoder, part: OneHot) -> list[str]:
    """List a category's levels that can have a term, with its reference first."""
    reference = encoder.references[part.column.name]
    kept = (level for level in part.levels if level or encoder.missing == "indicator")
    return [reference, *sorted((level for level in kept if level != reference), key=level_order)]


def level_order(level: str) -> tuple[bool, float, str]:
    """Sort levels that are numbers by their size, and before all others."""
    is_number = level.removeprefix("-").replace(".", "", 1).isdecimal()
    return not is_number, float(level) if is_number else 0.0, level


def _factor_terms(encoder: GlmEncoder, factor: Factor, reduced: bool) -> Iterator[Term]:
    """Make a term of each of a factor's columns. `reduced` leaves a category's reference out."""
    features = tuple(encoder.features(factor))
    if factor.expression:
        for at in encoder.computed[factor].tolist():
            spline = factor.spline is not None
            yield Term(encoder.names[at], (at,), "", features, step=encoder.units[at, 1], in_spline=spline)
        return
    part, span = encoder.part(factor.name), encoder.span(factor.name).tolist()
    name = part.column.name
    if isinstance(part, OneHot):
        reference, *others = ordered_levels(encoder, part)
        against = encoder.spelt(name, reference) if reduced else ""
        its_input = span[part.levels.index(reference)] if reduced else None
        for level in others if reduced else (reference, *others):
            at = span[part.levels.index(level)]
            yield Term(encoder.names[at], (at,), "", features, against, its_input, is_indicator=True)
        return
    assert isinstance(part, Scaled)
    yes_no = part.column.kind == "yes/no"
    unit = 1.0 if yes_no or part.squash else 10.0 ** round(math.log10(part.scale) - 0.1)
    name = f"asinh({name})" if part.squash else name
    yield Term(name, (span[0],), "", features, step=part.scale, unit=unit, is_indicator=yes_no)


def _product(parts: Sequence[Term], group: str) -> Term:
    if len(parts) == 1:
        return replace(parts[0], group=group)
    return Term(
        ":".join(part.name for part in parts),
        tuple(part.inputs[0] for part in parts),
        group,
        tuple(sorted({feature for part in parts for feature in part.features})),
        ":".join(part.reference for part in parts if part.reference),
        step=math.prod(part.step for part in parts),
        unit=math.prod(part.unit for part in parts),
        is_indicator=all(part.is_indicator for part in parts),
        in_spline=any(part.in_spline for part in parts),
    )


def _markers(encoder: GlmEncoder) -> Iterator[Term]:
    """Make a term for each number's marker of gaps."""
    for feature, part in enumerate(encoder.parts):
        if isinstance(part, Scaled) and (at := encoder.marker(part.column.name)) is not None:
            name = f"{part.column.name}={MISSING}"
            yield Term(name, (at,), name, (feature,), "its mean", is_indicator=True)


def _aliased(encoder: GlmEncoder, terms: Sequence[Term]) -> frozenset[str]:
    """Find the terms that add nothing, since a natural spline's columns add up to 1."""
    natural = [span for factor, span in encoder.computed.items() if factor.spline and factor.spline.natural]
    firsts = {int(span[0]) for span in natural}
    there = {frozenset(), *(frozenset(term.inputs) for term in terms)}
    return frozenset(
        term.name
        for term in terms
        if any(frozenset(term.inputs) - {first} in there for first in firsts.intersection(term.inputs))
    )
