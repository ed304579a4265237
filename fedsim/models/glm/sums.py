"""The sums over rows from which a GLM is fitted. They are all that a client tells of its rows.

Outputs are `x @ weights[SLOPES].T + weights[INTERCEPTS]`. Survival has one row of slopes, and an intercept
for each interval. As one vector, the intercepts come first, and then the slopes row by row.
"""

from collections.abc import Callable
from itertools import combinations_with_replacement
from typing import Any

import numpy as np
from scipy import sparse
from scipy.special import softmax

from fedsim.tasks.task import Task
from fedsim.types import ArrayDict, Rows

SLOPES, INTERCEPTS = "0.weight", "0.bias"
"""The names of a torch model with one linear layer, so that weights pass between the two."""
_BLOCK_VALUES = 2**20
_SPARSE_FROM_INPUTS, _SPARSE_SHARE = 100, 0.15


def flat(weights: ArrayDict) -> np.ndarray:
    """Join the intercepts and the slopes into one vector."""
    return np.concatenate([weights[INTERCEPTS], weights[SLOPES].ravel()], dtype=np.float64)


def shaped(vector: np.ndarray, like: ArrayDict) -> ArrayDict:
    """Split a vector from `flat` back into weights."""
    intercepts, slopes = np.split(vector, [len(like[INTERCEPTS])])
    return {SLOPES: slopes.reshape(like[SLOPES].shape), INTERCEPTS: intercepts}


def design_matrix(x: np.ndarray) -> Any:
    """Flatten the rows, into a sparse matrix if most inputs are the zeros of categories."""
    x = x.reshape(len(x), -1)
    mostly_zeros = x.shape[1] >= _SPARSE_FROM_INPUTS and np.count_nonzero(x) < _SPARSE_SHARE * x.size
    return sparse.csr_array(x).astype(np.float64) if mostly_zeros else x


def linear(weights: ArrayDict, x: Any) -> np.ndarray:
    """Compute the linear predictor, (rows, outputs)."""
    return np.asarray(x @ weights[SLOPES].T.astype(np.float64) + weights[INTERCEPTS])


def _gram(x: Any, weights: np.ndarray) -> np.ndarray:
    """Compute the Gram matrix: the weighted sum of each row's outer product with itself."""
    if sparse.issparse(x):
        return np.asarray((x.T @ x.multiply(weights[:, None]).tocsr()).toarray())
    total, step = np.zeros((x.shape[1], x.shape[1])), max(256, _BLOCK_VALUES // x.shape[1])
    for start in range(0, len(x), step):
        block = x[start : start + step].astype(np.float64)
        total += (block.T * weights[start : start + step]) @ block
    return total


def _by_slope_row(values: np.ndarray, weights: ArrayDict) -> np.ndarray:
    """Add up the derivatives of outputs that share their slopes."""
    return values.sum(axis=1, keepdims=True) if len(weights[SLOPES]) == 1 else values


def derivatives(
    task: Task, weights: ArrayDict, rows: Rows, class_weights: np.ndarray | None = None
) -> ArrayDict:
    """Sum the rows' `loss`, `gradient` and `hessian` at these weights."""
    x, outputs = rows.x, linear(weights, rows.x)
    row_weights = (
        np.ones((len(rows), 1)) if class_weights is None else class_weights[rows.y, None].astype(float)
    )
    losses, gradients = task.losses_and_gradients(outputs, rows.y)
    gradients = gradients * row_weights
    count, (slopes, inputs) = len(weights[INTERCEPTS]), weights[SLOPES].shape
    hessian = np.zeros((count + slopes * inputs,) * 2)
    spans = [slice(count + row * inputs, count + (row + 1) * inputs) for row in range(slopes)]
    if slopes == 1:
        curvatures = task.gradients_and_curvatures(outputs, rows.y)[1] * row_weights
        hessian[:count, :count] = np.diag(curvatures.sum(axis=0))
        hessian[:count, count:] = curvatures.T @ x
        hessian[count:, count:] = _gram(x, curvatures.sum(axis=1))
    else:
        probabilities = softmax(outputs, axis=1)
        for first, second in combinations_with_replacement(range(slopes), 2):
            curvature = (
                row_weights[:, 0] * probabilities[:, first] * ((first == second) - probabilities[:, second])
            )
            hessian[first, second] = curvature.sum()
            hessian[first, spans[second]] = hessian[second, spans[first]] = curvature @ x
            hessian[spans[first], spans[second]] = _gram(x, curvature)
    return {
        "loss": losses @ row_weights,
        "gradient": np.append(gradients.sum(axis=0), _by_slope_row(gradients, weights).T @ x),
        "hessian": np.triu(hessian) + np.triu(hessian, 1).T,
    }


def moments(task: Task, weights: ArrayDict, rows: Rows) -> ArrayDict:
    """Sum the `gram` matrix of a constant 1 and the inputs, and count the `observations`."""
    ones = np.ones(len(rows))
    totals = ones @ rows.x
    gram = np.block([[np.array([[len(rows)]]), totals[None]], [totals[:, None], _gram(rows.x, ones)]])
    # In survival a row is one observation in each interval that it enters.
    curvatures = task.gradients_and_curvatures(np.zeros((len(rows), len(weights[INTERCEPTS]))), rows.y)[1]
    observations = np.count_nonzero(curvatures) if len(weights[SLOPES]) == 1 else len(rows)
    return {"gram": gram, "observations": np.array([observations], np.float64)}


def cluster_scores(task: Task, weights: ArrayDict, rows: Rows) -> ArrayDict:
    """Sum the outer products of the clusters' gradients. Rows that share an id are one cluster."""
    gradients = task.losses_and_gradients(linear(weights, rows.x), rows.y)[1]
    names, clusters = np.unique(rows.ids, return_inverse=True)

    def summing(values: np.ndarray) -> Any:
        """Make the matrix that sums rows by cluster, weighted by `values`."""
        return sparse.csr_array((values, (clusters, np.arange(len(rows)))), (len(names), len(rows)))

    parts = [summing(np.ones(len(rows))) @ gradients]
    parts += [summing(by_row) @ rows.x for by_row in _by_slope_row(gradients, weights).T]
    scores = (
        sparse.hstack(list(map(sparse.csr_array, parts))) if sparse.issparse(rows.x) else np.hstack(parts)
    )
    return {"products": _gram(scores, np.ones(len(names))), "clusters": np.array([len(names)], np.float64)}


Sum = Callable[[Task, ArrayDict, Rows], ArrayDict]
KINDS: dict[str, Sum] = {"derivatives": derivatives, "gram": moments, "cluster scores": cluster_scores}
"""By the names under which a hub asks real sites for them."""


def sums_like(kind: Sum, weights: ArrayDict) -> ArrayDict:
    """Give arrays with the names and shapes of one of the sums above."""
    size, inputs = len(flat(weights)), weights[SLOPES].shape[1] + 1
    shapes: dict[Sum, dict[str, tuple[int, ...]]] = {
        derivatives: {"loss": (1,), "gradient": (size,), "hessian": (size, size)},
        moments: {"gram": (inputs, inputs), "observations": (1,)},
        cluster_scores: {"products": (size, size), "clusters": (1,)},
    }
    return {name: np.empty(shape) for name, shape in shapes[kind].items()}
