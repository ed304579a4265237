"""The sums over rows from which a GLM is fitted. They are all that a client tells of its rows.

A row of `SLOPES` is a class's, or a cause's. It serves one of the `INTERCEPTS`, or in survival one for each
interval. `SITES`, if there, has each site's shift for each row of slopes. As one vector, the intercepts come
first, then the slopes row by row, and then the sites.

A table's design matrix ends in two more columns: the site's number, and whether the row counts in the fit.
"""

import math
from collections.abc import Callable
from itertools import combinations_with_replacement
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import softmax

from fedsim.tasks.task import Task
from fedsim.types import ArrayDict, Rows

SLOPES, INTERCEPTS = "0.weight", "0.bias"
"""The names of a torch model with one linear layer, so that weights pass between the two."""
SITES, SITE_SHARES = "sites.shift", "sites.share"
"""The shares are of the training rows, and are not fitted. By them a new site gets the others' mean."""
_BLOCK_VALUES = 2**20
_SPARSE_FROM_INPUTS, _SPARSE_SHARE = 100, 0.15


def fitted_names(weights: ArrayDict) -> list[str]:
    return [name for name in (INTERCEPTS, SLOPES, SITES) if name in weights]


def flat(weights: ArrayDict) -> np.ndarray:
    """Join the fitted weights into one vector."""
    return np.concatenate([weights[name].ravel() for name in fitted_names(weights)], dtype=np.float64)


def shaped(vector: np.ndarray, like: ArrayDict) -> ArrayDict:
    """Split a vector from `flat` back into weights."""
    names = fitted_names(like)
    parts = np.split(vector, np.cumsum([like[name].size for name in names])[:-1])
    return like | {name: part.reshape(like[name].shape) for name, part in zip(names, parts, strict=True)}


def design_matrix(x: np.ndarray) -> Any:
    """Flatten the rows, into a sparse matrix if most inputs are the zeros of categories."""
    x = x.reshape(len(x), math.prod(x.shape[1:]))
    mostly_zeros = x.shape[1] >= _SPARSE_FROM_INPUTS and np.count_nonzero(x) < _SPARSE_SHARE * x.size
    return sparse.csr_array(x).astype(np.float64) if mostly_zeros else x


class Parts(NamedTuple):
    """A design matrix: its terms' columns, each row's site (-1 for none), and 1 for a row that counts."""

    x: Any
    sites: np.ndarray
    counted: np.ndarray


def parts_of(matrix: Any, weights: ArrayDict) -> Parts:
    count, terms = matrix.shape[0], weights[SLOPES].shape[1]
    if matrix.shape[1] == terms:
        return Parts(matrix, np.full(count, -1), np.ones(count))
    last = matrix[:, terms:].toarray() if sparse.issparse(matrix) else matrix[:, terms:]
    return Parts(matrix[:, :terms], last[:, 0].astype(np.int64), last[:, 1].astype(np.float64))


def _outputs(weights: ArrayDict, parts: Parts) -> np.ndarray:
    scores = np.asarray(parts.x @ weights[SLOPES].T.astype(np.float64))
    if SITES in weights:
        scores += np.vstack([weights[SITES], weights[SITE_SHARES] @ weights[SITES]])[parts.sites]
    return np.asarray(
        np.repeat(scores, len(weights[INTERCEPTS]) // scores.shape[1], axis=1) + weights[INTERCEPTS]
    )


def linear(weights: ArrayDict, matrix: Any) -> np.ndarray:
    """Compute the linear predictor, (rows, outputs)."""
    return _outputs(weights, parts_of(matrix, weights))


def gram(x: Any, weights: np.ndarray) -> np.ndarray:
    """Compute the Gram matrix: the weighted sum of each row's outer product with itself."""
    if sparse.issparse(x):
        return np.asarray((x.T @ x.multiply(weights[:, None]).tocsr()).toarray())
    total, step = np.zeros((x.shape[1], x.shape[1])), max(256, _BLOCK_VALUES // max(1, x.shape[1]))
    for start in range(0, len(x), step):
        block = x[start : start + step].astype(np.float64)
        total += (block.T * weights[start : start + step]) @ block
    return total


def by_label(x: Any, weights: np.ndarray, labels: np.ndarray, count: int) -> np.ndarray:
    """Sum weighted rows by their label, (count, columns). A label of -1 is none."""
    total = np.zeros((count, x.shape[1]))
    if len(labels) and labels.min() == labels.max() >= 0:  # as at a site
        total[labels[0]] = weights @ x
        return total
    rows = np.flatnonzero(labels >= 0)
    summed = sparse.csr_array((weights[rows], (labels[rows], rows)), (count, len(labels))) @ x
    return np.asarray(summed.toarray() if sparse.issparse(summed) else summed)


def derivatives(
    task: Task, weights: ArrayDict, rows: Rows, class_weights: np.ndarray | None = None
) -> ArrayDict:
    """Sum the rows' `loss`, `gradient` and `hessian` at these weights.

    The Hessian's rows for the sites come apart, as `site_hessian`, without the zeros between two sites.
    """
    x, sites, counted = parts = parts_of(rows.x, weights)
    outputs, (slopes, terms) = _outputs(weights, parts), weights[SLOPES].shape
    row_weights = counted if class_weights is None else counted * class_weights[rows.y]
    losses, gradients = task.losses_and_gradients(outputs, rows.y)
    count, site_count = outputs.shape[1], len(weights.get(SITES, ()))
    each, size = count // slopes, count + slopes * terms
    own = [slice(row * each, (row + 1) * each) for row in range(slopes)]
    spans = [slice(count + row * terms, count + (row + 1) * terms) for row in range(slopes)]
    hessian, site_hessian = np.zeros((size, size)), np.zeros((site_count, slopes, size + slopes))
    ones = np.ones(len(rows))
    for first, second, curvatures in _curvatures(task, outputs, rows.y, slopes):
        curvatures = curvatures * row_weights[:, None]
        total = curvatures.sum(axis=1)
        hessian[own[first], own[second]] = np.diag(curvatures.sum(axis=0))
        hessian[own[first], spans[second]] = hessian[own[second], spans[first]] = curvatures.T @ x
        hessian[spans[first], spans[second]] = gram(x, total)
        for one, other in {(first, second), (second, first)} if site_count else ():
            site_hessian[:, one, own[other]] = by_label(curvatures, ones, sites, site_count)
            site_hessian[:, one, spans[other]] = by_label(x, total, sites, site_count)
            site_hessian[:, one, size + other] = site_hessian[:, one, own[other]].sum(axis=1)
    gradients = gradients * row_weights[:, None]
    by_slopes = gradients.reshape(len(rows), slopes, each).sum(axis=2)
    gradient = [gradients.sum(axis=0), by_slopes.T @ x]
    gradient += [by_label(by_slopes, ones, sites, site_count)] if site_count else []
    return {
        "rows": np.array([counted.sum()]),
        "loss": np.array([losses @ row_weights]),
        "gradient": np.concatenate([part.ravel() for part in gradient]),
        "hessian": np.triu(hessian) + np.triu(hessian, 1).T,
        **({"site_hessian": site_hessian} if site_count else {}),
    }


def _curvatures(task: Task, outputs: np.ndarray, y: np.ndarray, slopes: int) -> Any:
    """Yield the loss's second derivatives between the outputs of two rows of slopes, where they are not 0."""
    if task.name == "classification" and slopes > 1:
        chances = softmax(outputs, axis=1)
        for first, second in combinations_with_replacement(range(slopes), 2):
            yield first, second, chances[:, [first]] * ((first == second) - chances[:, [second]])
    else:
        for row, own in enumerate(np.split(task.gradients_and_curvatures(outputs, y)[1], slopes, axis=1)):
            yield row, row, own


def whole_hessian(totals: ArrayDict) -> np.ndarray:
    """Put the Hessian together, with the sites' rows and columns."""
    if "site_hessian" not in totals:
        return totals["hessian"]
    size, by_site = len(totals["hessian"]), totals["site_hessian"]
    across = by_site[:, :, :size].reshape(-1, size)
    within = sparse.block_diag(by_site[:, :, size:]).toarray()
    return np.block([[totals["hessian"], across.T], [across, within]])


def cross_products(x: Any, weights: np.ndarray, sites: np.ndarray, site_count: int) -> ArrayDict:
    """Sum the `gram` matrix of a constant 1 and the columns, and those themselves `by_site`."""
    totals = np.atleast_1d(weights @ x)
    matrix = np.block([[np.array([[weights.sum()]]), totals[None]], [totals[:, None], gram(x, weights)]])
    if not site_count:
        return {"gram": matrix}
    by_site = [by_label(part, weights, sites, site_count) for part in (np.ones((len(weights), 1)), x)]
    return {"gram": matrix, "by_site": np.hstack(by_site)}


def cross_products_like(columns: int, site_count: int) -> ArrayDict:
    """Give arrays with the names and shapes of `cross_products`."""
    by_site = {"by_site": np.empty((site_count, columns + 1))} if site_count else {}
    return {"gram": np.empty((columns + 1, columns + 1)), **by_site}


def moments(task: Task, weights: ArrayDict, rows: Rows) -> ArrayDict:
    """Sum the terms' `cross_products`. It takes weights with the sites' shares for sums by site."""
    x, sites, counted = parts_of(rows.x, weights)
    return cross_products(x, counted, sites, len(weights.get(SITE_SHARES, ())))


def cluster_scores(
    task: Task, weights: ArrayDict, rows: Rows, in_slopes: np.ndarray | None = None
) -> ArrayDict:
    """Sum the outer products of the clusters' gradients. Rows that share an id are one cluster.

    `in_slopes` are the rows' gradients in the slopes, where they are those of another loss.
    """
    x, sites, counted = parts = parts_of(rows.x, weights)
    gradients = task.losses_and_gradients(_outputs(weights, parts), rows.y)[1] * counted[:, None]
    names, clusters = np.unique(rows.ids, return_inverse=True)

    def summing(values: np.ndarray) -> Any:
        """Make the matrix that sums rows by cluster, weighted by `values`."""
        return sparse.csr_array((values, (clusters, np.arange(len(rows)))), (len(names), len(rows)))

    by_slopes = gradients.reshape(len(rows), len(weights[SLOPES]), -1).sum(axis=2)
    scores = [summing(np.ones(len(rows))) @ gradients, *(summing(by_row) @ x for by_row in by_slopes.T)]
    if in_slopes is not None:
        scores[1:] = [summing(np.ones(len(rows))) @ in_slopes]
    if SITES in weights:
        rows_of, slopes_of = np.indices(by_slopes.shape).reshape(2, -1)
        places = (clusters[rows_of], sites[rows_of].clip(0) * by_slopes.shape[1] + slopes_of)
        scores.append(sparse.csr_array((by_slopes.ravel(), places), (len(names), weights[SITES].size)))
    joined = sparse.hstack(list(map(sparse.csr_array, scores)), format="csr")
    products = gram(joined if sparse.issparse(x) else joined.toarray(), np.ones(len(names)))
    return {"products": products, "clusters": np.array([len(np.unique(clusters[counted > 0]))], np.float64)}


def site_jackknife(task: Task, weights: ArrayDict, rows: Rows) -> ArrayDict:
    """Sum the outer products of the steps by which the fit would move, were each site left out in turn.

    `weights` also has a `basis` in which the fit's Hessian is the identity, and the sums are in that basis.
    `alone` sums the directions that only one site can tell, about which leaving it out says nothing.
    """
    sites, basis = parts_of(rows.x, weights).sites, weights["basis"]
    products, alone = np.zeros((2, basis.shape[1], basis.shape[1]))
    for site in np.unique(sites):
        own = derivatives(task, weights, rows[np.flatnonzero(sites == site)])
        values, vectors = np.linalg.eigh(np.eye(basis.shape[1]) - basis.T @ own["hessian"] @ basis)
        by_others = values > 1e-8
        step = vectors[:, by_others] @ (own["gradient"] @ basis @ vectors[:, by_others] / values[by_others])
        products += np.outer(step, step)
        alone += vectors[:, ~by_others] @ vectors[:, ~by_others].T
    return {"products": products, "alone": alone}


Sum = Callable[[Task, ArrayDict, Rows], ArrayDict]
KINDS: dict[str, Sum] = {
    "derivatives": derivatives,
    "gram": moments,
    "cluster scores": cluster_scores,
    "site jackknife": site_jackknife,
}
"""By the names under which a hub asks real sites for them."""


def sums_like(kind: Sum, weights: ArrayDict) -> ArrayDict:
    """Give arrays with the names and shapes of one of the sums above."""
    whole, (slopes, terms) = len(flat(weights)), weights[SLOPES].shape
    size, shapes = len(weights[INTERCEPTS]) + slopes * terms, dict[str, tuple[int, ...]]()
    if kind is derivatives:
        shapes = {"rows": (1,), "loss": (1,), "gradient": (whole,), "hessian": (size, size)}
        shapes |= {"site_hessian": (len(weights[SITES]), slopes, size + slopes)} if SITES in weights else {}
    elif kind is moments:
        return cross_products_like(terms, len(weights.get(SITE_SHARES, ())))
    elif kind is cluster_scores:
        shapes = {"products": (whole, whole), "clusters": (1,)}
    else:
        shapes = dict.fromkeys(("products", "alone"), (weights["basis"].shape[1],) * 2)
    return {name: np.empty(shape) for name, shape in shapes.items()}


def packed(arrays: ArrayDict) -> np.ndarray:
    """Join named arrays into the one vector that a sum is."""
    return np.concatenate([array.ravel() for array in arrays.values()])


def unpacked(vector: np.ndarray, like: ArrayDict) -> ArrayDict:
    parts = np.split(vector, np.cumsum([array.size for array in like.values()])[:-1])
    return {name: part.reshape(like[name].shape) for name, part in zip(like, parts, strict=True)}
