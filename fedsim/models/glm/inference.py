"""A GLM's coefficients and their standard errors, from nothing but totals over rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import solve_triangular

from fedsim.models.glm import newton, sums
from fedsim.models.glm.sums import INTERCEPTS, SLOPES
from fedsim.models.glm.terms import Term
from fedsim.store.records import storable
from fedsim.types import ArrayDict

Totals = Callable[[sums.Sum, ArrayDict], ArrayDict]
"""One of the sums at these weights, over one client's rows or over those of all."""

_MOST_STEPS = 100
_COLLINEAR = 1e-9
"""The share of an input's sum of squares that the inputs before it leave unexplained."""
_SEPARATED = 1e-7
"""A curvature at the fit over the same at the start: the rows that bear on it have risks of 0 or 1."""
_LEAST_CHANGE = 1e-5


@storable
@dataclass(frozen=True)
class Estimates:
    """A fit's value and standard error for each contrast.

    Those that are `unidentified` or `separated` mean nothing.

    `errors` is NaN with a penalty, and `freedom` is that of Student's t: infinite for a normal interval.
    """

    values: np.ndarray
    errors: np.ndarray
    unidentified: np.ndarray
    separated: np.ndarray
    freedom: float = np.inf
    converged: bool = True


def dependencies(gram: np.ndarray, terms: Sequence[Term]) -> dict[int, list[int]]:
    """Find the collinear terms: for each, by index, the earlier terms that determine it."""
    places = [0, *(1 + term.input_index for term in terms)]
    gram = gram[np.ix_(places, places)]
    factor, kept, collinear = np.zeros_like(gram), [0], {}
    factor[0, 0] = np.sqrt(gram[0, 0])
    for place in range(1, len(gram)):
        lower = factor[: len(kept), : len(kept)]
        projection = solve_triangular(lower, gram[kept, place], lower=True, check_finite=False)
        residual = gram[place, place] - projection @ projection
        if residual > _COLLINEAR * gram[place, place]:
            factor[len(kept), : len(kept) + 1] = *projection, np.sqrt(residual)
            kept.append(place)
            continue
        parts = np.abs(solve_triangular(lower.T, projection)) * np.sqrt(gram[kept, kept])
        collinear[place - 1] = [kept[at] - 1 for at in np.flatnonzero(parts > 1e-4 * parts.max()) if at]
    return collinear


def weight_contrasts(like: ArrayDict, origin: np.ndarray, changes: np.ndarray) -> np.ndarray:
    """Build the matrix that maps flat weights to the intercepts and the terms' coefficients.

    With several classes, each later class is set against the first.
    """
    count, slopes = len(like[INTERCEPTS]), len(like[SLOPES])
    if slopes == 1:
        intercepts = np.hstack([np.eye(count), np.tile(origin, (count, 1))])
        return np.vstack([intercepts, np.hstack([np.zeros((len(changes), count)), changes])])
    against = np.eye(slopes)[1:] - np.eye(slopes)[0]
    constant = np.eye(len(changes) + 1)[:, :1]
    return np.hstack([np.kron(against, constant), np.kron(against, np.vstack([origin, changes]))])


def _free_weights(like: ArrayDict, inputs: Sequence[int]) -> np.ndarray:
    """Give the indices of the intercepts and these inputs' slopes. A first class keeps its zeros."""
    free = {name: np.zeros(array.shape, bool) for name, array in like.items()}
    first = int(len(like[SLOPES]) > 1)
    free[INTERCEPTS][first:] = free[SLOPES][first:, inputs] = True
    return np.flatnonzero(sums.flat(free))


def _changes_along(contrasts: np.ndarray, directions: np.ndarray) -> np.ndarray:
    """Mark the contrasts that change along these directions."""
    directions = np.linalg.qr(directions)[0]
    moved = np.linalg.norm(contrasts @ directions, axis=1)
    return np.asarray(moved > _LEAST_CHANGE * np.linalg.norm(contrasts, axis=1))


def estimate(
    totals: Totals,
    start: ArrayDict,
    contrasts: np.ndarray,
    inputs: Sequence[int],
    *,
    l2: float = 0.0,
    gaussian: bool = False,
    clustered: bool = False,
) -> Estimates:
    """Fit a GLM by Newton steps, and estimate its contrasts with their standard errors.

    It fits the slopes of these `inputs`, or with a penalty those of all.

    A `gaussian` model takes its variance from the residuals. With `clustered`, errors are the sandwich's,
    with the small-sample factor that Stata and statsmodels use.
    """
    free = np.arange(contrasts.shape[1]) if l2 else _free_weights(start, inputs)
    step, weights, state = newton.NewtonStep(l2, tuple(free.tolist())), start, dict[str, np.ndarray]()
    derivatives = totals(sums.derivatives, weights)
    basis, flat_directions = newton.whitening(derivatives["hessian"][np.ix_(free, free)])
    for _ in range(_MOST_STEPS):
        weights, state = step(weights, derivatives, state)
        derivatives = totals(sums.derivatives, weights)
        if converged := "converged" in state:
            break
    unmarked = np.zeros(len(contrasts), bool)
    values, unidentified = contrasts @ sums.flat(weights), _changes_along(contrasts[:, free], flat_directions)
    estimates = Estimates(values, np.full(len(values), np.nan), unidentified, unmarked, converged=converged)
    if l2:
        return estimates

    curvatures, axes = np.linalg.eigh(basis.T @ derivatives["hessian"][np.ix_(free, free)] @ basis)
    finite, whitened = curvatures > _SEPARATED, contrasts[:, free] @ basis
    estimates = replace(estimates, separated=_changes_along(whitened, axes[:, ~finite]))
    axes, curvatures = axes[:, finite], curvatures[finite]
    along = whitened @ axes
    if not (gaussian or clustered):
        return replace(estimates, errors=np.sqrt((along**2 / curvatures).sum(axis=1)))
    observations = totals(sums.moments, weights)["observations"].item()
    freedom = round(observations) - basis.shape[1]
    if freedom < 1:
        return estimates
    if not clustered:
        variances = (along**2 / curvatures).sum(axis=1) * 2 * derivatives["loss"] / freedom
        return replace(estimates, errors=np.sqrt(variances), freedom=float(freedom))
    scores = totals(sums.cluster_scores, weights)
    clusters = round(scores["clusters"].item())
    if clusters < 2:
        return estimates
    influence = (along / curvatures) @ (basis @ axes).T
    variances = (influence @ scores["products"][np.ix_(free, free)] * influence).sum(axis=1)
    variances *= clusters / (clusters - 1) * (observations - 1) / freedom
    return replace(estimates, errors=np.sqrt(np.maximum(variances, 0)), freedom=float(clusters - 1))
