"""A GLM's fit and its covariance, from nothing but totals over rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import solve_triangular

from fedsim.models.glm import newton, small_sites, sums
from fedsim.models.glm.sums import INTERCEPTS, SITE_SHARES, SITES, SLOPES
from fedsim.store.records import storable
from fedsim.types import ArrayDict

Totals = Callable[[sums.Sum, ArrayDict], ArrayDict]
"""One of the sums at these weights, over one client's rows or over those of all."""

MOST_STEPS = 100
_COLLINEAR = 1e-9
"""The share of an input's sum of squares that the inputs before it leave unexplained."""
_SEPARATED = 1e-7
"""A curvature at the fit over the same at the start: the rows that bear on it have risks of 0 or 1."""
_LEAST_CHANGE = 1e-5
_CLOSE_ENOUGH = 1e-6
"""Newton's tolerance for each imputation after the first. Imputations differ by far more."""
_MOST_DOUBT = 0.25


class Estimates(NamedTuple):
    """Each contrast's value, its standard error, and the degrees of freedom of Student's t.

    Those that are `unidentified`, `separated` or `doubtful` mean nothing.
    """

    values: np.ndarray
    errors: np.ndarray
    freedom: np.ndarray
    unidentified: np.ndarray
    separated: np.ndarray
    doubtful: np.ndarray

    @property
    def usable(self) -> np.ndarray:
        return np.asarray(np.isfinite(self.values) & ~(self.unidentified | self.separated | self.doubtful))


@storable
@dataclass(frozen=True)
class Fit:
    """A GLM's weights, with the `covariance` of their vector. A penalised fit has none.

    `flat` and `separated` have a column for each direction that changes no output, or leads to infinity.
    `freedom` is each weight's, and infinite for a normal interval. After several `imputations`, `within` is
    the mean of their covariances. `doubt` is the part of the covariance that cannot be relied on.
    """

    weights: ArrayDict
    covariance: np.ndarray | None
    flat: np.ndarray
    separated: np.ndarray
    freedom: np.ndarray
    converged: bool = True
    imputations: int = 1
    within: np.ndarray | None = None
    doubt: np.ndarray | None = None

    def estimates(self, contrasts: np.ndarray) -> Estimates:
        """Estimate linear combinations of the weights, one for each row of `contrasts`."""
        values, doubtful = contrasts @ sums.flat(self.weights), np.zeros(len(contrasts), bool)
        variances = np.full(len(values), np.nan)
        freedom = np.where(contrasts != 0, self.freedom, np.inf).min(axis=1, initial=np.inf)
        if self.covariance is not None:
            variances = _variances(contrasts, self.covariance)
        if self.within is not None:
            freedom = _after_imputing(
                freedom, _variances(contrasts, self.within), variances, self.imputations
            )
        if self.doubt is not None:
            doubtful = _variances(contrasts, self.doubt) > _MOST_DOUBT * variances
        unidentified, separated = (_changes_along(contrasts, along) for along in (self.flat, self.separated))
        return Estimates(values, np.sqrt(variances), freedom, unidentified, separated, doubtful)


def _variances(contrasts: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    return np.asarray((contrasts @ covariance * contrasts).sum(axis=1).clip(0))


def _after_imputing(freedom: np.ndarray, within: np.ndarray, total: np.ndarray, count: int) -> np.ndarray:
    """Compute the degrees of freedom of Barnard and Rubin (1999), from those without gaps."""
    with np.errstate(all="ignore"):
        lost = np.nan_to_num(1 - within / total).clip(0, 1)
        observed = np.where(np.isinf(freedom), np.inf, (freedom + 1) / (freedom + 3) * freedom * (1 - lost))
        return np.asarray(1 / (lost**2 / (count - 1) + 1 / observed))


def _changes_along(contrasts: np.ndarray, directions: np.ndarray) -> np.ndarray:
    """Mark the contrasts that change along any of these directions."""
    moved = np.linalg.norm(contrasts @ _span(directions), axis=1)
    return np.asarray(moved > _LEAST_CHANGE * np.linalg.norm(contrasts, axis=1))


def _span(directions: np.ndarray) -> np.ndarray:
    """Give an orthonormal basis of directions, of which several may be nearly the same."""
    axes, lengths, _ = np.linalg.svd(directions / np.linalg.norm(directions, axis=0), full_matrices=False)
    return np.asarray(axes[:, lengths > 1e-3])


def dependencies(gram: np.ndarray, sizes: np.ndarray) -> dict[int, list[int]]:
    """Find the collinear columns: for each, the earlier ones that determine it.

    `gram` is of centred columns, and `sizes` are their sums of squares before they were centred.
    """
    factor, kept, collinear = np.zeros_like(gram), list[int](), dict[int, list[int]]()
    for place in range(len(gram)):
        lower, projection = factor[: len(kept), : len(kept)], np.zeros(0)
        if kept:
            projection = solve_triangular(lower, gram[kept, place], lower=True, check_finite=False)
        residual = gram[place, place] - projection @ projection
        if residual > _COLLINEAR * sizes[place]:
            factor[len(kept), : len(kept) + 1] = *projection, np.sqrt(residual)
            kept.append(place)
        elif gram[place, place] <= _COLLINEAR * sizes[place]:
            collinear[place] = []
        else:
            parts = np.abs(solve_triangular(lower.T, projection)) * np.sqrt(gram[kept, kept])
            collinear[place] = [kept[at] for at in np.flatnonzero(parts > 1e-4 * parts.max())]
    return collinear


@dataclass(frozen=True)
class Fitter:
    """Fits a GLM by Newton steps, and estimates its covariance. Only the slopes of `terms` move.

    With `against_first`, the first row of slopes keeps its zeros. A `gaussian` model takes its variance from
    the residuals. With `clustered`, errors are the sandwich's, with the small-sample factor that Stata and
    statsmodels use. The terms `of_sites` get their errors from leaving out each of the `sites` in turn.
    `remedy` is that of `small_sites`, where they need one.
    """

    terms: Sequence[int]
    against_first: bool = False
    l2: float = 0.0
    gaussian: bool = False
    clustered: bool = False
    of_sites: Sequence[int] = ()
    sites: int = 0
    remedy: str = ""

    def fit(self, imputations: Sequence[Totals], start: ArrayDict, map_fits: Callable[..., Any] = map) -> Fit:
        """Fit each imputation of the rows, and pool the fits by Rubin's rules. Rows without gaps have one.

        The later ones start from the first one's fit, so `map_fits` may run them side by side.
        """
        free, at_start = self._free(start), self._derivatives(imputations[0], start)
        basis, flat = newton.whitening(sums.whole_hessian(at_start)[np.ix_(free, free)])
        state = {} if self.l2 else {"basis": basis}

        def fit_one(totals: Totals, weights: ArrayDict, derivatives: ArrayDict, exactly: bool) -> Fit:
            weights, derivatives, converged = self._maximise(totals, weights, derivatives, state, exactly)
            fit = self._with_covariance(totals, weights, derivatives, _embedded(basis, free, weights))
            return replace(fit, converged=converged)

        def fit_later(totals: Totals) -> Fit:
            return fit_one(totals, first.weights, self._derivatives(totals, first.weights), exactly=False)

        first = fit_one(imputations[0], start, at_start, exactly=True)
        fits = [first, *map_fits(fit_later, imputations[1:])]
        count, points = len(fits), [sums.flat(one.weights) for one in fits]
        fit = replace(
            fits[-1],
            weights=sums.shaped(np.mean(points, axis=0), first.weights),
            flat=_embedded(flat, free, start),
            separated=_span(np.hstack([one.separated for one in fits])),
            converged=all(one.converged for one in fits),
            imputations=count,
        )
        if count > 1 and fit.covariance is not None:
            within = (
                np.asarray(sum(np.nan if one.covariance is None else one.covariance for one in fits)) / count
            )
            between = np.atleast_2d(np.cov(points, rowvar=False))
            fit = replace(fit, covariance=within + (1 + 1 / count) * between, within=within)
        return fit

    def _derivatives(self, totals: Totals, weights: ArrayDict, is_last: bool = False) -> ArrayDict:
        if self.remedy == small_sites.CORRECTED and is_last:
            return totals(small_sites.corrected_derivatives, weights)
        if self.remedy == small_sites.CONDITIONAL:
            return small_sites.joined(totals(small_sites.derivatives, weights), weights)
        return totals(sums.derivatives, weights)

    def _cluster_scores(self, totals: Totals, weights: ArrayDict, derivatives: ArrayDict) -> ArrayDict:
        if self.remedy != small_sites.CONDITIONAL:
            return totals(sums.cluster_scores, weights)
        scores = totals(small_sites.cluster_scores, weights)
        return scores | {"products": small_sites.joined_products(scores["products"], derivatives, weights)}

    def _free(self, like: ArrayDict) -> np.ndarray:
        """Give the places of the weights that move. A penalty treats all classes alike."""
        free = {name: np.zeros(array.shape, bool) for name, array in like.items()}
        first = int(self.against_first and not self.l2)
        free[INTERCEPTS][first:] = free[SLOPES][first:, list(self.terms)] = True
        if SITES in free:
            free[SITES][:, first:] = True
        return np.flatnonzero(sums.flat(free))

    def _maximise(
        self, totals: Totals, weights: ArrayDict, derivatives: ArrayDict, state: ArrayDict, exactly: bool
    ) -> tuple[ArrayDict, ArrayDict, bool]:
        """Take Newton steps. Give the last weights, their derivatives, and whether they converged."""
        step = newton.NewtonStep(self.l2, tuple(self._free(weights).tolist()))
        step = step if exactly else replace(step, tolerance=_CLOSE_ENOUGH)
        for _ in range(MOST_STEPS):
            weights, state = step(weights, derivatives, state)
            derivatives = self._derivatives(totals, weights, is_last="converged" in state)
            if "converged" in state:
                break
        return weights, derivatives, "converged" in state

    def _with_covariance(
        self, totals: Totals, weights: ArrayDict, derivatives: ArrayDict, basis: np.ndarray
    ) -> Fit:
        """Find a fit's separated directions and its covariance. `basis` whitens the Hessian at the start."""
        none, size = basis[:, :0], len(basis)
        if self.l2:
            return Fit(weights, None, none, none, np.full(size, np.inf))
        curvatures, axes = np.linalg.eigh(basis.T @ sums.whole_hessian(derivatives) @ basis)
        finite = curvatures > _SEPARATED
        root = basis @ axes[:, finite] / np.sqrt(curvatures[finite])
        covariance, freedom = root @ root.T, np.inf
        if self.gaussian or self.clustered:
            rows = round(derivatives["rows"].item())
            freedom = residual = rows - basis.shape[1]
            if residual >= 1 and self.clustered:
                scores = self._cluster_scores(totals, weights, derivatives)
                freedom = round(scores["clusters"].item()) - 1
                covariance = covariance @ scores["products"] @ covariance
                covariance *= (freedom + 1) / max(freedom, 1) * (rows - 1) / residual
            elif residual >= 1:
                covariance *= 2 * derivatives["loss"] / residual
        if self.remedy == small_sites.CORRECTED:
            weights = sums.shaped(sums.flat(weights) - root @ (derivatives["gradient"] @ root), weights)
        separated = basis @ axes[:, ~finite]
        fit = Fit(
            weights, covariance if freedom >= 1 else None, none, separated, np.full(size, freedom, float)
        )
        return self._between_sites(fit, totals, root) if self.of_sites and freedom >= 1 else fit

    def _between_sites(self, fit: Fit, totals: Totals, root: np.ndarray) -> Fit:
        """Give the terms that belong to the sites a jackknife's variance, and keep all correlations."""
        assert fit.covariance is not None
        marks = {name: np.zeros(array.shape) for name, array in fit.weights.items()}
        marks[SLOPES][:, list(self.of_sites)] = 1
        usual, freedom = np.diag(fit.covariance), self.sites - 1 - len(self.of_sites)
        marked = (sums.flat(marks) > 0) & (usual > 0)
        left_out = totals(sums.site_jackknife, fit.weights | {"basis": root})
        variances = _variances(root, left_out["products"]) * (self.sites - 1) / self.sites
        scales = np.sqrt(np.divide(variances, usual, out=np.ones(len(usual)), where=marked))
        covariance = fit.covariance * scales * scales[:, None]
        of_one_site = _variances(root, left_out["alone"]) > 1e-6 * (root**2).sum(axis=1)
        doubtful = marked & (of_one_site | (freedom < 1))
        return replace(
            fit,
            covariance=covariance,
            freedom=np.where(marked, np.minimum(fit.freedom, max(freedom, 1)), fit.freedom),
            doubt=np.diag(np.where(doubtful, np.diag(covariance) + usual, 0)),
        )


def _embedded(directions: np.ndarray, free: np.ndarray, like: ArrayDict) -> np.ndarray:
    """Turn directions among the free weights into directions among all."""
    whole = np.zeros((len(sums.flat(like)), directions.shape[1]))
    whole[free] = directions
    return whole


def absent_sites_at_mean(fit: Fit) -> Fit:
    """Give each site that has no row in the fit the others' mean, as a new site gets."""
    if SITES not in (weights := fit.weights):
        return fit
    shifts, shares = weights[SITES], weights[SITE_SHARES]
    return replace(fit, weights=weights | {SITES: np.where(shares[:, None] > 0, shifts, shares @ shifts)})


def shrunken(fit: Fit, totals: Totals) -> Fit:
    """Bring a fit back from infinity, along its separated directions alone. No other estimate changes.

    There a slope is drawn to 0, and a site to the mean of all, by a normal prior with an SD of 1.
    """
    if not (directions := fit.separated).size:
        return fit
    like, point = fit.weights, sums.flat(fit.weights)
    count, slopes = len(like[INTERCEPTS]), like[SLOPES].size
    drawn = np.eye(len(point))[count:]
    if SITES in like:
        from_mean = np.eye(len(like[SITES])) - like[SITE_SHARES]
        from_mean[like[SITE_SHARES] == 0] = 0
        drawn[slopes:, count + slopes :] = np.kron(from_mean, np.eye(like[SITES].shape[1]))
    pulled = drawn @ directions
    prior = pulled.T @ pulled + 1e-6 * np.eye(pulled.shape[1])  # No prior holds an intercept.
    point = point - directions @ np.linalg.solve(prior, pulled.T @ drawn @ point)
    for _ in range(MOST_STEPS):
        derivatives = totals(sums.derivatives, sums.shaped(point, like))
        hessian = directions.T @ sums.whole_hessian(derivatives) @ directions + prior
        step = np.linalg.solve(hessian, derivatives["gradient"] @ directions + pulled.T @ drawn @ point)
        point = point - directions @ step / max(1, np.abs(directions @ step).max())
        if np.abs(step).max() < 1e-6:
            break
    fit, added = (
        replace(fit, weights=sums.shaped(point, like)),
        directions @ np.linalg.solve(hessian, directions.T),
    )
    if fit.covariance is None:
        return fit
    return replace(
        fit, covariance=fit.covariance + added, within=None if fit.within is None else fit.within + added
    )
