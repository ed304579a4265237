"""A GLM's inputs from a table: its columns, the splines and expressions of its formula, and the site."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fedsim.data.encoding.table_encoder import OneHot, Part, Scaled, TableEncoder
from fedsim.data.formula import Factor, Formula, parse_formula
from fedsim.data.tables.cells import Values, canonical, key_of

SITE = "(site)"
"""The column of a data set's rows that names each row's site, for a model that takes it."""
MISSING, OTHER = "(missing)", "(other)"
"""OTHER is the level of the categories that are too rare to be named."""
CONSTANT = "(constant)"
SWEEPS = 3
"""Where a row has several gaps, each is filled from the others so many times."""


class Block(NamedTuple):
    """The inputs that are unknown together, where any of the `markers` is set.

    A block with `levels` takes one of those values, (levels, inputs), and any other is continuous.
    """

    name: str
    inputs: np.ndarray
    markers: np.ndarray
    levels: np.ndarray | None = None

    @property
    def is_category(self) -> bool:
        return self.levels is not None and self.levels.shape[0] == self.levels.shape[1]

    def gaps(self, x: np.ndarray) -> np.ndarray:
        """Mark the rows in which it is unknown."""
        return np.asarray(x[:, self.markers].any(axis=1))


@dataclass(frozen=True)
class GlmEncoder(TableEncoder):
    """Gives the parts' inputs, then those of the formula's computed factors, and last the site's number.

    By a factor's name, `knots` has a spline's, with its two bounds, and `scales` an expression's centre and
    scale. By column, `shares` has each level's share of the rows, `spellings` how the table spells a key, and
    `ranges` the values over which an effect is drawn.
    `sites` has each site's training rows; any other site has the number -1.

    `filling` predicts the inputs that have gaps from other inputs. It has coefficients by their names.
    """

    formula: str = ""
    missing: str = "impute"
    site_intercepts: bool = False
    sites: Mapping[str, float] = field(default_factory=dict)
    knots: Mapping[str, tuple[float, ...]] = field(default_factory=dict)
    scales: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    references: Mapping[str, str] = field(default_factory=dict)
    shares: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    spellings: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    filling: Mapping[str, Mapping[str, float]] = field(default_factory=dict)

    @cached_property
    def parsed(self) -> Formula:
        """The formula. Without one, each column is a term."""
        if self.formula:
            return parse_formula(self.formula)
        return Formula(tuple((Factor(part.column.name, (part.column.name,)),) for part in self.parts))

    @cached_property
    def _places(self) -> dict[str, int]:
        names = [part.column.name for part in self.parts]
        return {canonical(name): at for at, name in enumerate(names)} | {n: at for at, n in enumerate(names)}

    def feature(self, column: str) -> int:
        """Find a column among the parts, however a formula spells it."""
        return self._places[column if column in self._places else canonical(column)]

    def part(self, column: str) -> Part:
        return self.parts[self.feature(column)]

    @cached_property
    def _spans(self) -> list[np.ndarray]:
        """Each part's inputs."""
        return [start + np.arange(part.width) for part, start in zip(self.parts, self._starts, strict=True)]

    @cached_property
    def computed(self) -> dict[Factor, np.ndarray]:
        """The inputs of each spline and expression."""
        start, spans = sum(part.width for part in self.parts), {}
        for factor in (factor for factor in self.parsed.factors if factor.expression):
            width = factor.spline.width(self.knots[factor.name]) if factor.spline else 1
            spans[factor], start = start + np.arange(width), start + width
        return spans

    def span(self, column: str) -> np.ndarray:
        return self._spans[self.feature(column)]

    @cached_property
    def names(self) -> list[str]:
        """The name of each input but the site's."""
        names = []
        for part in self.parts:
            name = part.column.name
            if isinstance(part, OneHot):
                names += [f"{name}={self.spelt(name, level)}" for level in part.levels]
            else:
                names += [name, f"{name}={MISSING}"][: part.width]
        for factor, span in self.computed.items():
            names += [f"{factor.name}[{at + 1}]" if factor.spline else factor.name for at in range(len(span))]
        return names

    def spelt(self, column: str, level: str) -> str:
        return self.spellings.get(column, {}).get(level, level) if level else MISSING

    @cached_property
    def units(self) -> np.ndarray:
        """Each input's centre and scale, (inputs, 2): its own value is `centre + scale * input`."""
        units = np.tile([0.0, 1.0], (len(self.names), 1))
        for part, span in zip(self.parts, self._spans, strict=True):
            if isinstance(part, Scaled):
                units[span[0]] = part.centre, part.scale
        for factor, span in self.computed.items():
            if not factor.spline:
                units[span] = self.scales[factor.name]
        return units

    @cached_property
    def input_shape(self) -> tuple[int, ...]:  # type: ignore[override]
        return (len(self.names) + bool(self.sites),)

    def marker(self, column: str) -> int | None:
        """Find the input that marks a column's gaps, if training saw any."""
        part, span = self.part(column), self.span(column)
        if isinstance(part, OneHot):
            return int(span[part.levels.index("")]) if "" in part.levels else None
        return int(span[1]) if len(span) > 1 else None

    @cached_property
    def blocks(self) -> list[Block]:
        """The blocks of inputs that have gaps: one for a column, and one for an expression of several."""
        blocks = []
        for part, span in zip(self.parts, self._spans, strict=True):
            name = part.column.name
            if (marker := self.marker(name)) is None:
                continue
            own = [
                span
                for factor, span in self.computed.items()
                if self.features(factor) == [self.feature(name)]
            ]
            inputs, levels = np.concatenate([span[span != marker], *own]), None
            if isinstance(part, OneHot):
                levels = np.eye(len(inputs))
            elif isinstance(part, Scaled) and part.column.kind == "yes/no" and not own:
                levels = (np.arange(2)[:, None] - part.centre) / part.scale
            blocks += [Block(name, inputs, np.array([marker]), levels)] if len(inputs) else []
        for factor, span in self.computed.items():
            markers = [marker for name in factor.columns if (marker := self.marker(name)) is not None]
            if markers and len(self.features(factor)) > 1:
                blocks.append(Block(factor.name, span, np.array(markers)))
        return blocks

    def features(self, factor: Factor) -> list[int]:
        return sorted({self.feature(name) for name in factor.columns})

    @cached_property
    def _markers(self) -> list[int]:
        return [marker for block in self.blocks for marker in block.markers]

    def incomplete(self, x: np.ndarray) -> np.ndarray:
        """Mark the rows that have a gap."""
        return np.asarray(x[:, self._markers].any(axis=1))

    def numbers(self, column: str, cells: pd.Series) -> np.ndarray:
        """Read a column in its own units, as its input has it: with the centre in gaps, and within bounds."""
        part = self.part(column)
        assert isinstance(part, Scaled)
        x, reach = part.column.numbers(cells, quiet=True), part.limit * part.scale
        return np.where(np.isnan(x), part.centre, x).clip(part.centre - reach, part.centre + reach)

    def encode(self, rows: Any) -> np.ndarray:
        # A spline's coefficients can be large and cancel, which single precision would show in a risk.
        return self.exact(rows).astype(np.float64 if self.formula else np.float32, copy=False)

    def exact(self, rows: Any) -> np.ndarray:
        """Encode rows in double precision. Gaps are filled, unless their markers are terms of the model."""
        columns = self.columns(rows)
        x = self._blank_inputs(len(columns[0]), np.float64)
        for part, cells, span in zip(self.parts, columns, self._spans, strict=True):
            inputs = x[:, span[0] : span[-1] + 1]
            part.write(cells, inputs)
            if isinstance(part, OneHot):
                self._write_unknown(part, inputs)
        for factor, span in self.computed.items():
            x[:, span] = self.factor_inputs(
                factor, factor.values(lambda name: self.numbers(name, columns[self.feature(name)]))
            )
        for block in self.blocks if self.computed else ():  # The centre may lie where an expression has none.
            unknown = np.ix_(block.gaps(x), block.inputs)
            x[unknown] = np.nan_to_num(x[unknown])
        if self.sites:
            x[:, -1] = self._site_numbers(rows)
        if self.filling:
            self._fill(x)
        return x

    def factor_inputs(self, factor: Factor, values: np.ndarray) -> np.ndarray:
        """Turn the values of a factor's expression into its inputs. Those that are not finite give NaN."""
        finite = np.isfinite(values)
        with np.errstate(all="ignore"):
            if factor.spline:  # With a row more, since formulaic fails on none.
                inputs = factor.spline.basis(
                    np.append(np.where(finite, values, 0), 0), self.knots[factor.name]
                )[:-1]
            else:
                centre, scale = self.scales[factor.name]
                inputs = (values[:, None] - centre) / scale
        return np.where(finite[:, None] & np.isfinite(inputs), inputs, np.nan)

    def compute_again(self, column: str, x: np.ndarray, rows: np.ndarray) -> None:
        """Bring these rows' computed inputs in line with a column's new input, where they have a value."""

        def numbers(name: str) -> np.ndarray:
            centre, scale = self.units[place := self.span(name)[0]]
            return np.asarray(centre + scale * x[rows, place]).round(9)

        for factor, span in self.computed.items():
            if self.feature(column) in self.features(factor):
                inputs = self.factor_inputs(factor, factor.values(numbers))
                x[np.ix_(rows, span)] = np.where(np.isnan(inputs), x[np.ix_(rows, span)], inputs)

    def may_predict(self, block: Block) -> np.ndarray:
        """Mark the inputs that a block's gaps may be filled from: no marker, and none of its own columns."""
        allowed = np.ones(len(self.names), bool)
        own = set((np.searchsorted(self._starts, block.markers, side="right") - 1).tolist())
        for feature in own:
            allowed[self._spans[feature]] = False
        for factor, span in self.computed.items():
            allowed[span] = own.isdisjoint(self.features(factor))
        allowed[self._markers] = False
        return allowed

    def _write_unknown(self, part: OneHot, inputs: np.ndarray) -> None:
        """Give a category that has no input the level OTHER, or else the training rows' mix of levels."""
        unknown = np.asarray(~inputs.any(axis=1))
        if OTHER in part.levels:
            inputs[unknown, part.levels.index(OTHER)] = 1
            unknown[:] = False
        if "" in part.levels and self.missing == "complete":
            inputs[unknown, part.levels.index("")] = 1
        if "" in part.levels and self.missing != "indicator":
            unknown |= inputs[:, part.levels.index("")] != 0
        shares = self.shares.get(part.column.name, {})
        inputs[unknown] += [shares.get(level, 0.0) if level else 0.0 for level in part.levels]

    def _site_numbers(self, rows: Any) -> np.ndarray | int:
        if not isinstance(rows, pd.DataFrame) or SITE not in rows:
            return -1
        numbers = {key_of(name): place for place, name in enumerate(self.sites)}
        numbers |= {name: place for place, name in enumerate(self.sites)}
        values = Values(rows[SITE])
        known = [numbers.get(text, numbers.get(key_of(text), -1)) for text in values.spellings]
        return np.array(known, np.int64)[values.codes]

    @cached_property
    def regressions(self) -> list[tuple[Block, np.ndarray, np.ndarray]]:
        """The `filling` as arrays: for each block its predictors, and coefficients with a constant first."""
        places, regressions = {name: place for place, name in enumerate(self.names)}, []
        for block in (block for block in self.blocks if self.names[block.inputs[0]] in self.filling):
            equations = [self.filling[self.names[place]] for place in block.inputs]
            predictors = [name for name in equations[0] if name != CONSTANT]
            coefficients = [[equation[name] for equation in equations] for name in (CONSTANT, *predictors)]
            regressions.append(
                (block, np.array([places[name] for name in predictors], int), np.array(coefficients))
            )
        return regressions

    @property
    def noised_means(self) -> np.ndarray:
        """Each input's mean under privacy, where the filling has no predictor. The site's is left at 0."""
        means = [self.filling.get(name, {}).get(CONSTANT, 0.0) for name in self.names]
        return np.pad(means, (0, self.input_shape[0] - len(means)))

    def _fill(self, x: np.ndarray) -> None:
        """Put into each gap what the other columns predict for it."""
        gaps = [np.flatnonzero(block.gaps(x)) for block, _, _ in self.regressions]
        for _ in range(SWEEPS if len(gaps) > 1 else 1):
            for rows, (block, predictors, coefficients) in zip(gaps, self.regressions, strict=True):
                predicted = coefficients[0] + x[np.ix_(rows, predictors)] @ coefficients[1:]
                x[np.ix_(rows, block.inputs)] = within_levels(block, predicted)

    def to_columns(self, values: np.ndarray) -> np.ndarray:
        """Sum values by column. An expression of several columns gives each an equal part."""
        by_column = super().to_columns(values[:, : self._spans[-1][-1] + 1])
        for factor, span in self.computed.items():
            features = self.features(factor)
            total = values[:, span].sum(axis=1, keepdims=True).astype(by_column.dtype)
            by_column[:, features] += total / len(features)
        return by_column

    def to_json(self) -> dict[str, Any]:
        added = [entry.name for entry in fields(self)[len(fields(TableEncoder)) :]]
        return super().to_json() | {"kind": "glm"} | {name: getattr(self, name) for name in added}


def within_levels(block: Block, predicted: np.ndarray) -> np.ndarray:
    """Turn a linear prediction of a category, or of a yes/no, into a mix of its levels."""
    if block.levels is None:
        return predicted
    kept = predicted.clip(block.levels.min(axis=0), block.levels.max(axis=0))
    return kept / np.maximum(kept.sum(axis=1, keepdims=True), 1e-9) if block.is_category else kept
