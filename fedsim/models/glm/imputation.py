"""Multiple imputation by chained equations, from sums over rows.

Each column with gaps has a regression on other inputs, the outcome and the site: a linear one for a number, a
logistic one for a yes/no, and for a category a logistic one for each level against those after it. A request
carries all regressions, and a client draws its gaps anew from them, so it keeps nothing between requests.

A column that the model takes only as log(crp), say, is imputed as that. Drawn on its own skewed scale it
would lose much of its tie to the outcome, and leave confounding in.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import expit, logit

from fedsim.data.encoding.glm_encoder import SWEEPS, GlmEncoder
from fedsim.data.encoding.table_encoder import OneHot
from fedsim.models.glm import sums
from fedsim.store.records import storable
from fedsim.tasks.regression import Regression
from fedsim.tasks.survival import Survival
from fedsim.tasks.task import Task
from fedsim.types import ArrayDict, Rows

MOST_IMPUTATIONS, FIRST_CYCLES, LATER_CYCLES = 20, 8, 2
_CHAINS = 5
"""The draws come from so many chains, which part after the first cycles. Each cycle is a round trip."""
_MOST_LEVELS = 12
"""The rarer levels of a category are imputed from the outcome and the site alone."""
_SITE_PENALTY = 1.0
"""Sites' intercepts are drawn to their mean, so that a site which never records a column has one too."""


@storable
@dataclass(frozen=True)
class Conditional:
    """The regression of one input, at `place`, of a `column` with gaps.

    Its `slopes` are for a constant, the `predictors` and the outcome. `spread` is the residuals' SD, and None
    for a logistic regression.
    """

    column: str
    place: int
    predictors: np.ndarray
    slopes: np.ndarray
    sites: np.ndarray
    spread: float | None

    def design(self, x: np.ndarray, outcome: np.ndarray) -> np.ndarray:
        return np.concatenate([x.take(self.predictors, axis=1), outcome], axis=1)

    def linear(self, design: np.ndarray, sites: np.ndarray) -> np.ndarray:
        return np.asarray(self.slopes[0] + design @ self.slopes[1:] + self._intercepts[sites])

    @cached_property
    def _intercepts(self) -> np.ndarray:
        """Each site's, and last a 0 for the rows of no site."""
        return np.append(self.sites, 0)


@storable
@dataclass(frozen=True)
class Imputation:
    """One way to fill all gaps. Its `number` keys the draws."""

    number: int
    conditionals: list[Conditional]

    def by_column(self) -> dict[str, list[Conditional]]:
        grouped: dict[str, list[Conditional]] = {}
        for conditional in self.conditionals:
            grouped.setdefault(conditional.column, []).append(conditional)
        return grouped


def outcome_inputs(task: Task, y: np.ndarray) -> np.ndarray:
    """Turn targets into predictors. For survival, the event and the cumulative hazard (White and Royston)."""
    if isinstance(task, Survival):
        return np.hstack([y[:, 1:] == np.arange(1, task.causes + 1), task.cumulative_hazards(y)])
    if isinstance(task, Regression):
        return (y[:, None] - task.centre) / (task.scale or 1.0)
    return np.asarray(1.0 * (y[:, None] == np.arange(1, task.model_arguments["n_classes"])))


def _sites(encoder: GlmEncoder, x: np.ndarray) -> np.ndarray:
    return x[:, -1].astype(np.int64) if encoder.sites else np.full(len(x), -1)


def _levels(encoder: GlmEncoder, column: str) -> np.ndarray:
    """Give a category's inputs, the commonest first, without the marker of gaps."""
    part, shares = encoder.part(column), encoder.shares.get(column, {})
    assert isinstance(part, OneHot)
    known = [at for at, level in enumerate(part.levels) if level]
    return np.asarray(encoder.span(column)[sorted(known, key=lambda at: -shares.get(part.levels[at], 0))])


def completed(
    encoder: GlmEncoder,
    task: Task,
    rows: Rows,
    imputation: Imputation,
    site_draws: Callable[[int], np.random.Generator],
) -> np.ndarray:
    """Draw the gaps of some rows, and return all their inputs.

    Each site has a generator of its own, so that a simulation draws what real sites would.
    """
    x, outcome, sites = rows.x.copy(), outcome_inputs(task, rows.y), _sites(encoder, rows.x)
    generators = {site: site_draws(site) for site in np.unique(sites).tolist()}

    by_column = imputation.by_column()
    fillers = [
        _filler(encoder, conditionals, gaps, outcome[gaps], sites[gaps], generators)
        for column, conditionals in by_column.items()
        if len(gaps := np.flatnonzero(x[:, encoder.marker(column)]))
    ]
    for _ in range(SWEEPS if len(by_column) > 1 else 1):
        for fill in fillers:
            fill(x)
    return x


def _filler(
    encoder: GlmEncoder,
    conditionals: list[Conditional],
    gaps: np.ndarray,
    outcome: np.ndarray,
    sites: np.ndarray,
    generators: dict[int, np.random.Generator],
) -> Callable[[np.ndarray], None]:
    """Make the function that draws one column's `gaps` anew, in rows with this `outcome` and `sites`."""
    first, column = conditionals[0], conditionals[0].column
    by_site = [(draws, np.flatnonzero(sites == site)) for site, draws in generators.items()]
    levels = _levels(encoder, column) if isinstance(encoder.part(column), OneHot) else None
    has_expressions = bool(encoder.computed) and first.place in encoder.span(column)

    def draw(kind: str) -> np.ndarray:
        values = np.empty(len(gaps))
        for draws, at_site in by_site:
            values[at_site] = getattr(draws, kind)(size=len(at_site))
        return values

    def fill(x: np.ndarray) -> None:
        with_gap = x[gaps]
        linear = [own.linear(own.design(with_gap, outcome), sites) for own in conditionals]
        if first.spread is not None:
            x[gaps, first.place] = linear[0] + first.spread * draw("normal")
        elif levels is not None:
            passed = np.cumprod(expit(-np.column_stack(linear)), axis=1)
            chosen = (draw("random")[:, None] < passed).sum(axis=1)
            x[gaps[:, None], levels] = chosen[:, None] == np.arange(len(levels))
        else:
            centre, scale = encoder.units[first.place]
            x[gaps, first.place] = ((draw("random") < expit(linear[0])) - centre) / scale
        if has_expressions:
            encoder.compute_again(column, x, gaps)

    return fill


def _one_triangle(products: ArrayDict) -> ArrayDict:
    """Keep each pair's cross product once. These sums are most of what a site sends for a GLM."""
    return products | {"gram": products["gram"][np.tri(len(products["gram"]), dtype=bool)]}


def _both_triangles(products: ArrayDict, size: int) -> ArrayDict:
    gram, lower = np.empty((size, size)), np.tri(size, dtype=bool)
    gram[lower] = gram.T[lower] = products["gram"]
    return products | {"gram": gram}


def regression_sums(encoder: GlmEncoder, task: Task, rows: Rows, imputation: Imputation) -> np.ndarray:
    """Sum each regression's cross products, over the completed rows in which its column is known.

    A logistic regression's are those of one step of reweighted least squares.
    """
    x, outcome, sites, parts = rows.x, outcome_inputs(task, rows.y), _sites(encoder, rows.x), []
    for column, conditionals in imputation.by_column().items():
        known = np.flatnonzero(x[:, encoder.marker(column)] == 0)
        for conditional in conditionals:
            design, response = conditional.design(x[known], outcome[known]), x[known, conditional.place]
            weights, remaining = np.ones(len(known)), known
            if conditional.spread is None:
                centre, scale = encoder.units[conditional.place]
                is_yes, linear = centre + scale * response > 0.5, conditional.linear(design, sites[known])
                weights = np.maximum(expit(linear) * expit(-linear), 1e-6)
                response, remaining = linear + (is_yes - expit(linear)) / weights, known[~is_yes]
            columns = np.column_stack([design, response])
            products = sums.cross_products(columns, weights, sites[known], len(encoder.sites))
            parts.append(sums.packed(_one_triangle(products)))
            known = remaining
    return np.concatenate(parts)


def _first_guess(encoder: GlmEncoder, task: Task) -> Imputation:
    """Make the regressions that know only each column's mean. Their predictors are those of the filling."""
    outcomes, conditionals = outcome_inputs(task, task.made_up_targets(1)).shape[1], []
    expressions = {
        part.column.name: factor
        for part in encoder.parts
        if encoder.formula
        and part.column.kind != "yes/no"
        and (factor := encoder.parsed.only_expression(part.column.name))
    }
    never_drawn = [encoder.span(column)[0] for column in expressions]
    for block, predictors, _ in encoder.regressions:
        if block.name not in (part.column.name for part in encoder.parts):
            continue  # An expression of several columns follows from them.
        part, place = encoder.part(block.name), int(block.inputs[0])
        predictors = np.setdiff1d(predictors, never_drawn)
        if factor := expressions.get(block.name):
            place = int(encoder.computed[factor][0])
            chances = {place: encoder.units[place, 0] if factor.is_comparison else np.nan}
        elif isinstance(part, OneHot):
            places = _levels(encoder, block.name)
            shares = np.maximum(sorted(encoder.shares[block.name].values(), reverse=True), 1e-4)
            shares = np.pad(shares, (0, len(places)), constant_values=1e-4)[: len(places)]
            chances = dict(zip(places[:-1].tolist(), shares / shares[::-1].cumsum()[::-1], strict=False))
        else:
            chances = {place: encoder.units[place, 0] if part.column.kind == "yes/no" else np.nan}
        for rank, (place, chance) in enumerate(chances.items()):
            used = predictors if rank < _MOST_LEVELS else predictors[:0]
            slopes = np.zeros(1 + len(used) + outcomes)
            slopes[0], spread = (0, 1.0) if np.isnan(chance) else (logit(np.clip(chance, 1e-3, 0.999)), None)
            conditionals.append(
                Conditional(block.name, place, used, slopes, np.zeros(len(encoder.sites)), spread)
            )
    return Imputation(0, conditionals)


def _refitted(conditional: Conditional, totals: ArrayDict, draws: np.random.Generator | None) -> Conditional:
    """Solve one regression from its cross products. With `draws`, draw it from its posterior."""
    gram, by_site = totals["gram"], totals.get("by_site", np.zeros((0, len(totals["gram"]))))
    rows, site_weights = gram[0, 0], by_site[:, 0] + _SITE_PENALTY
    gram = gram - (by_site.T / site_weights) @ by_site
    penalties = np.full(len(gram) - 1, 1.0 if conditional.spread is None else 0.01)
    penalties[0] = 0.01
    root = np.linalg.inv(np.linalg.cholesky(gram[:-1, :-1] + np.diag(penalties))).T
    slopes, spread = root @ (root.T @ gram[:-1, -1]), 1.0
    if conditional.spread is not None and (freedom := rows - len(slopes)) >= 3:
        residual = max(gram[-1, -1] - slopes @ gram[:-1, -1], 0)
        spread = float(np.sqrt(residual / (draws.chisquare(freedom) if draws else freedom)))
    if draws:
        slopes = slopes + spread * root @ draws.normal(size=len(slopes))
    sites = (by_site[:, -1] - by_site[:, :-1] @ slopes) / site_weights
    if draws:
        sites = sites + spread * draws.normal(size=len(sites)) / np.sqrt(site_weights)
    return replace(
        conditional, slopes=slopes, sites=sites, spread=None if conditional.spread is None else spread
    )


def imputations(
    encoder: GlmEncoder,
    task: Task,
    summing: Callable[[Imputation], np.ndarray],
    count: int,
    draws: np.random.Generator,
    map_chains: Callable[..., Iterable[Any]],
) -> list[Imputation]:
    """Fit the chained equations, and make `count` draws of them. `summing` totals `regression_sums`.

    `map_chains` is `Clients.map`, by which the chains share their round trips.
    """

    def cycle(imputation: Imputation, total: np.ndarray, draws: np.random.Generator | None) -> Imputation:
        refitted = []
        for conditional in imputation.conditionals:
            like = _one_triangle(sums.cross_products_like(len(conditional.slopes), len(encoder.sites)))
            own, total = np.split(total, [sum(array.size for array in like.values())])
            totals = _both_triangles(sums.unpacked(own, like), len(conditional.slopes) + 1)
            refitted.append(_refitted(conditional, totals, draws))
        return Imputation(imputation.number + 1, refitted)

    fitted, total = _first_guess(encoder, task), np.zeros(0)
    for _ in range(FIRST_CYCLES if fitted.conditionals else 0):
        fitted = cycle(fitted, total := summing(fitted), None)
    if not fitted.conditionals:
        return [fitted] * count
    if len(fitted.by_column()) == 1:  # Its regression rests on no other column's draws.
        return [cycle(replace(fitted, number=fitted.number + place), total, draws) for place in range(count)]

    def chain(places: np.ndarray) -> list[tuple[Imputation, np.ndarray]]:
        """Cycle on from the fitted equations, and give the regressions and totals for these draws."""
        current, states = fitted, []
        for place in places.tolist():
            current = replace(current, number=fitted.number + place * LATER_CYCLES)
            for _ in range(LATER_CYCLES - 1):
                current = cycle(current, summing(current), None)
            states.append((current, summing(current)))
        return states

    chains = map_chains(chain, np.array_split(np.arange(count), min(count, _CHAINS)), len(total))
    return [cycle(current, totals, draws) for states in chains for current, totals in states]


def how_many(incomplete: float, rows: int, coefficients: int) -> int:
    """Choose the number of imputations, for this share of incomplete rows. A very large fit gets fewer."""
    if rows * coefficients**2 > 1e9:
        return 5
    return MOST_IMPUTATIONS if incomplete >= 0.1 else 10
