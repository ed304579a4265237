"""Fitting a GLM's encoder: its references, its splines' knots, and the filling of its gaps.

Without privacy all of it comes from exact sums over the clients, and with it from the parts' public scales.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.special import ndtri

from fedsim.clients.glm_sums import glm_of
from fedsim.clients.local_data import LocalData
from fedsim.clients.query import Scope, SumQuery, Takes, listed_query
from fedsim.data.encoding.glm_encoder import CONSTANT, OTHER, Block, GlmEncoder
from fedsim.data.encoding.table_encoder import OneHot, Scaled
from fedsim.data.encoding.table_fitting import ByColumn
from fedsim.data.formula import Factor, Spline, parse_formula
from fedsim.data.tables.cells import canonical
from fedsim.errors import TrainingError
from fedsim.models.glm import sums
from fedsim.models.glm.family import Glm
from fedsim.models.glm.terms import level_order
from fedsim.settings.families import family_of

Summing = Callable[[SumQuery, GlmEncoder | None], np.ndarray]
"""Gives a sum's total over all clients, whose rows an encoder may have to encode."""
_SDS_ON_GRID, _STEPS_IN_SD = 4, 5
_OUTER_SHARE = 0.05
_MOST_PREDICTORS, _FEWEST_PREDICTORS, _ALL_PREDICTORS = 60, 20, 1800
_RIDGE = 0.1


def _exact_glm(scope: Scope) -> Glm | None:
    """Give the study's GLM, if its encoder is fitted to a table without privacy."""
    if scope.private or not issubclass(scope.family, Glm) or scope.dataset.kind != "table":
        return None
    family = family_of(scope.experiment.model)
    return family if isinstance(family, Glm) else None


def _measured(formula: str) -> list[Factor]:
    """List what a formula needs the spread of: its computed factors, and the columns that get a curve."""
    parsed = parse_formula(formula)
    computed = [factor for factor in parsed.factors if factor.expression]
    return [*computed, *(Factor(name, (name,)) for name in parsed.curved)]


@listed_query
@dataclass(frozen=True)
class FactorSums(SumQuery):
    """Sum the values of what a formula computes, and their squares; or count them on a grid for each."""

    formula: str
    grids: list[np.ndarray] | None = None

    name = "formula"

    def run(self, local: LocalData, draws: np.random.Generator) -> np.ndarray:
        assert local.table is not None
        columns, parts = {canonical(column.name): column for column in local.table.columns}, []

        def numbers(name: str) -> np.ndarray:
            column = columns[canonical(name)]
            if column.kind in ("category", "yes/no") and factor.expression is None:
                return np.zeros(0)
            return column.numbers(local.frame[column.name], quiet=True)

        for place, factor in enumerate(_measured(self.formula)):
            known = np.isfinite([numbers(name) for name in factor.columns]).all(axis=0)
            values = factor.values(numbers) if factor.expression else numbers(factor.name)
            values = values[known & np.isfinite(values)]
            if self.grids is None:
                parts.append([len(values), values.sum(), values @ values])
            else:
                middles = (self.grids[place][1:] + self.grids[place][:-1]) / 2
                parts.append(
                    np.bincount(np.searchsorted(middles, values), minlength=len(middles) + 1).tolist()
                )
        return np.concatenate(parts, dtype=np.float64)

    @classmethod
    def allowance(cls, scope: Scope) -> int:
        glm = _exact_glm(scope)
        return 2 if glm and glm.formula and _measured(glm.formula) else 0

    @classmethod
    def disclosure(cls, scope: Scope) -> str:
        return (
            "for knots and curves, the sums and a histogram of each number in a spline, expression or "
            "interaction"
        )


@listed_query
@dataclass(frozen=True)
class LevelCounts(SumQuery):
    """Count, for each column, the rows that have each of its `levels`, and those that have any other."""

    levels: dict[str, list[str]]

    name = "levels"

    def run(self, local: LocalData, draws: np.random.Generator) -> np.ndarray:
        assert local.table is not None
        columns, counts = {column.name: column for column in local.table.columns}, []
        for name, levels in self.levels.items():
            codes, keys = columns[name].categories(local.frame[name])
            rows = Counter(keys[codes][keys[codes] != ""].tolist())
            counts += [rows.pop(level, 0) for level in levels]
            counts.append(rows.total())
        return np.array(counts, np.float64)

    @classmethod
    def allowance(cls, scope: Scope) -> int:
        return 1 if _exact_glm(scope) else 0

    @classmethod
    def disclosure(cls, scope: Scope) -> str:
        return "the number of rows in each category that some site has named, and in all others together"


@listed_query
@dataclass(frozen=True)
class InputSums(SumQuery):
    """Sum the products of all inputs; or for each block with gaps, of its `inputs` where it is known."""

    inputs: list[np.ndarray] | None = None

    name, takes = "filling", Takes.EXACT_INPUTS

    def run(self, local: LocalData, draws: np.random.Generator) -> np.ndarray:
        encoder, x = glm_of(local).table, local.train.x
        assert encoder is not None
        if self.inputs is None:
            return _gram(x[:, : len(encoder.names)]).ravel()
        by_block = zip(encoder.blocks, self.inputs, strict=True)
        return np.concatenate(
            [_gram(x[np.ix_(~block.gaps(x), inputs)]).ravel() for block, inputs in by_block]
        )

    @classmethod
    def allowance(cls, scope: Scope) -> int:
        glm = _exact_glm(scope)
        return 2 if glm and glm.gaps(private=False) != "indicator" else 0

    @classmethod
    def disclosure(cls, scope: Scope) -> str:
        return "to fill any gaps, the sums of products of the inputs"


def _gram(x: np.ndarray) -> np.ndarray:
    return sums.cross_products(sums.design_matrix(x), np.ones(len(x)), np.zeros(0), 0)["gram"]


def _level_counts(
    plain: GlmEncoder, summaries: Sequence[ByColumn], summing: Summing
) -> dict[str, dict[str, float]]:
    """Count each category's rows. A summary lacks those that are rare at its site, so then all are asked."""
    levels = {
        part.column.name: [level for level in part.levels if level]
        for part in plain.parts
        if isinstance(part, OneHot)
    }
    if any(party[name]["unnamed"] for party in summaries for name in levels):
        counts = iter(summing(LevelCounts(levels), None).round().tolist())
        return {name: {level: next(counts) for level in (*own, OTHER)} for name, own in levels.items()}
    by_column = {}
    for name, own in levels.items():
        named = sum((Counter(party[name]["levels"]) for party in summaries), Counter[str]())
        listed = {level: float(named.pop(level, 0)) for level in own}
        by_column[name] = listed | {OTHER: float(named.total())}
    return by_column


def exact_encoder(plain: GlmEncoder, summaries: Sequence[ByColumn], summing: Summing) -> GlmEncoder:
    """Finish an encoder that has only its parts and its settings, from the clients' exact answers."""
    parts, shares = [], {}
    counts_by_column = _level_counts(plain, summaries, summing)
    for part in plain.parts:
        if isinstance(part, OneHot):
            counts = counts_by_column[part.column.name]
            part = replace(part, levels=(*part.levels, OTHER)) if counts.get(OTHER) else part
            rows = sum(counts.values())
            shares[part.column.name] = {level: count / rows for level, count in counts.items() if count}
        parts.append(part)
    encoder = _with_references(replace(plain, parts=tuple(parts), shares=shares))
    if encoder.formula and (factors := _measured(encoder.formula)):
        count, total, squares = summing(FactorSums(encoder.formula), None).reshape(-1, 3).T
        means = total / np.maximum(count, 1)
        spreads = np.sqrt(np.maximum(squares / np.maximum(count, 1) - means**2, 0))
        spreads = np.where(spreads > 1e-7 * np.abs(means), spreads, 1)
        grids = list(map(_round_grid, means, spreads))
        counted = np.split(
            summing(FactorSums(encoder.formula, grids), None), np.cumsum(list(map(len, grids)))
        )
        encoder = _with_spreads(encoder, factors, means, spreads, grids, counted[:-1])
    return _with_filling(encoder, summing) if encoder.blocks and encoder.missing != "indicator" else encoder


def public_encoder(plain: GlmEncoder) -> GlmEncoder:
    """Finish such an encoder from no row: each number is taken as normal, at its part's centre and scale.

    No value is cut off, since each row's weight bounds its effect.
    """
    parts = tuple(
        replace(part, limit=Scaled.limit, flag=True) if isinstance(part, Scaled) else part
        for part in plain.parts
    )
    encoder = _with_references(replace(plain, parts=parts))
    factors = [factor for factor in encoder.parsed.factors if factor.expression]
    normal, samples = ndtri((np.arange(2000) + 0.5) / 2000), dict[str, np.ndarray]()
    for name in encoder.parsed.curved:
        if not isinstance(part := encoder.part(name), Scaled):
            continue
        if part.squash and any(name in factor.columns for factor in factors):
            raise TrainingError(
                f"At this ε, noise hides the magnitude of '{name}', which model.formula computes with. Give "
                "its range in dataset.bounds."
            )
        values = 1.0 * (normal > 0) if part.column.kind == "yes/no" else part.centre + part.scale * normal
        samples[canonical(name)] = np.random.default_rng(len(samples)).permutation(values)
    computed = [factor.values(lambda name: samples[canonical(name)]) for factor in factors]
    computed = [values[np.isfinite(values)] if np.isfinite(values).any() else normal for values in computed]
    means, spreads = [values.mean() for values in computed], [values.std() or 1.0 for values in computed]
    grids = list(map(_round_grid, means, spreads))
    counted = [
        np.bincount(np.abs(values[:, None] - grid).argmin(axis=1), minlength=len(grid))
        for values, grid in zip(computed, grids, strict=True)
    ]
    return _with_spreads(encoder, factors, means, spreads, grids, counted)


def _with_references(encoder: GlmEncoder) -> GlmEncoder:
    """Choose each category's reference: the formula's, else with a formula the first, else the commonest."""
    named = {encoder.feature(f.name): f.reference for f in encoder.parsed.factors if f.reference is not None}
    references = {}
    for feature, part in enumerate(encoder.parts):
        if isinstance(part, OneHot):
            levels = sorted((level for level in part.levels if level not in ("", OTHER)), key=level_order)
            shares = {} if encoder.formula else encoder.shares.get(part.column.name, {})
            usual = max(levels, key=lambda level: shares.get(level, 0), default=part.levels[-1])
            references[part.column.name] = named[feature] if named.get(feature) in levels else usual
    return replace(encoder, references=references)


def _round_grid(mean: float, spread: float) -> np.ndarray:
    """Lay round numbers over a variable's range, so that its knots are round too."""
    power = math.floor(math.log10(spread / _STEPS_IN_SD))
    low, high = ((mean + sign * _SDS_ON_GRID * spread) / 10.0**power for sign in (-1, 1))
    return np.array([float(f"{step}e{power}") for step in range(math.floor(low), math.ceil(high) + 1)])


def _with_spreads(
    encoder: GlmEncoder,
    factors: Sequence[Factor],
    means: Any,
    spreads: Any,
    grids: Sequence[np.ndarray],
    counts: Sequence[np.ndarray],
) -> GlmEncoder:
    """Fix each spline's knots, each expression's scale, and the range of each column's curve."""
    knots, scales, ranges = {}, {}, {}
    for factor, mean, spread, grid, counted in zip(factors, means, spreads, grids, counts, strict=True):
        if factor.spline:
            knots[factor.name] = _knots(factor.spline, grid, counted)
        elif factor.expression:
            scales[factor.name] = float(mean), float(spread)
        elif counted.any():
            low, high = _quantiles(grid, counted, np.array([0.02, 0.98]))
            ranges[encoder.part(factor.name).column.name] = low, high
    return replace(encoder, knots=knots, scales=scales, ranges=ranges)


def _quantiles(grid: np.ndarray, counts: np.ndarray, shares: np.ndarray) -> list[float]:
    return list(grid[np.searchsorted(counts.round().cumsum(), shares * counts.round().sum())].tolist())


def _knots(spline: Spline, grid: np.ndarray, counts: np.ndarray) -> tuple[float, ...]:
    """Place the knots that a spline leaves open, at quantiles. Where many rows tie, there are fewer."""
    outer = (_OUTER_SHARE, 1 - _OUTER_SHARE)
    first = _OUTER_SHARE if spline.natural else 0.0
    shares = np.linspace(first, 1 - first, spline.inner_count + 2)[1:-1]
    lower, upper = _quantiles(grid, counts, np.array(outer))
    inner = spline.inner if spline.inner is not None else sorted({*_quantiles(grid, counts, shares)})
    if spline.inner is None:
        lower = lower if spline.lower is None else spline.lower
        upper = upper if spline.upper is None else spline.upper
        inner = [knot for knot in inner if lower < knot < upper]
    step = grid[1] - grid[0]
    lower = min([lower, *(knot - step for knot in inner)]) if spline.lower is None else spline.lower
    upper = max([upper, *(knot + step for knot in (lower, *inner))]) if spline.upper is None else spline.upper
    lower = min(lower, upper - step)
    if spline.natural and not inner:
        inner = [(lower + upper) / 2]
    return tuple(float(f"{knot:.12g}") for knot in (lower, *inner, upper))


def _with_filling(encoder: GlmEncoder, summing: Summing) -> GlmEncoder:
    """Regress each block that has gaps on the inputs that tell most about it, over the rows that have it."""
    gram = summing(InputSums(), encoder).reshape(len(encoder.names) + 1, -1)
    covariance = gram[1:, 1:] - np.outer(gram[0, 1:], gram[0, 1:]) / gram[0, 0]
    spreads = np.sqrt(np.maximum(np.diag(covariance), 0))
    varies = spreads > 1e-6
    strengths = np.abs(
        covariance / np.where(varies, spreads, np.inf) / np.where(varies, spreads, np.inf)[:, None]
    )
    most = int(np.clip(_ALL_PREDICTORS // len(encoder.blocks), _FEWEST_PREDICTORS, _MOST_PREDICTORS))
    chosen = []
    for block in encoder.blocks:
        candidates = np.flatnonzero(encoder.may_predict(block) & varies)
        ranked = np.argsort(-strengths[np.ix_(candidates, block.inputs)].max(axis=1).round(9), kind="stable")
        chosen.append(np.concatenate([np.sort(candidates[ranked[:most]]), block.inputs]))
    sizes = np.cumsum([(len(inputs) + 1) ** 2 for inputs in chosen])
    filling: dict[str, Mapping[str, float]] = {}
    for block, inputs, own in zip(
        encoder.blocks, chosen, np.split(summing(InputSums(chosen), encoder), sizes), strict=False
    ):
        filling |= _regression(encoder, block, inputs[: -len(block.inputs)], own.reshape(len(inputs) + 1, -1))
    return replace(encoder, filling=filling)


def _regression(
    encoder: GlmEncoder, block: Block, predictors: np.ndarray, gram: np.ndarray
) -> dict[str, dict[str, float]]:
    """Solve a block's regression from the Gram matrix of a constant, the predictors and its inputs."""
    size = len(predictors) + 1
    penalties = np.diag([1e-9, *[_RIDGE] * len(predictors)])
    coefficients = np.linalg.solve(gram[:size, :size] + penalties, gram[:size, size:])
    names = [CONSTANT, *(encoder.names[place] for place in predictors)]
    return {
        encoder.names[place]: dict(zip(names, column.tolist(), strict=True))
        for place, column in zip(block.inputs, coefficients.T, strict=True)
    }
