"""Exact interventional SHAP values of an ensemble: those of `shap.TreeExplainer`, by a shorter way.

A leaf sees of a row only which of its path's conditions the row meets. Rows with the same pattern count
alike, so the work grows with the rows plus the background, where shap's grows with their product.
"""

import numpy as np

from fedsim.models.neural.kernels.compilation import kernel
from fedsim.models.trees.bins import MISSING
from fedsim.models.trees.ensemble import CUT, INPUT, LEFT, MISSING_LEFT, TREE, Ensemble

_SIZES = np.array([pattern.bit_count() for pattern in range(2**12)])
"""How many conditions each pattern fails. A tree has at most 12 levels."""


def tree_values(ensemble: Ensemble, x: np.ndarray, background: np.ndarray, mix: np.ndarray) -> np.ndarray:
    """Compute SHAP values, (rows, inputs). Row i is explained on the outputs weighted by `mix[i]`."""
    codes = ensemble.bins.codes(np.concatenate([x, background]))
    nodes, mix, total = ensemble.nodes, np.ascontiguousarray(mix.T), np.zeros((len(codes), len(x)))
    splits, parents = np.flatnonzero(nodes[:, INPUT] >= 0), np.full(len(nodes), -1)
    parents[nodes[splits, LEFT]] = parents[nodes[splits, LEFT] + 1] = splits
    inputs, fails = np.empty(16, np.int64), np.empty(codes.shape[1], np.uint16)
    of_rows, of_background = fails[: len(x)], fails[len(x) :]
    for leaf in np.flatnonzero(nodes[:, INPUT] < 0).tolist():
        count = _mark_failures(nodes, parents, leaf, codes, inputs, fails)
        by_pattern = _leaf_shapley_values(of_rows, of_background, count) * ensemble.values[leaf]
        _add_leaf(total, inputs, by_pattern, of_rows, mix[nodes[leaf, TREE] % len(mix)])
    return total.T


def library_values(ensemble: Ensemble, x: np.ndarray, background: np.ndarray, mix: np.ndarray) -> np.ndarray:
    """Compute the values of `tree_values` with `shap.TreeExplainer`.

    Its masker would cut the background to 100 rows by default.
    """
    import shap

    rows, masker = (
        ensemble.with_gaps(x),
        shap.maskers.Independent(ensemble.with_gaps(background), len(background)),
    )
    total = np.zeros(rows.shape)
    for output, weights in enumerate(mix.T):
        explainer = shap.TreeExplainer(
            ensemble.to_shap(output), masker, feature_perturbation="interventional"
        )
        total += weights[:, None] * explainer.shap_values(rows, check_additivity=False)
    return total


@kernel
def _add_leaf(
    total: np.ndarray, inputs: np.ndarray, by_pattern: np.ndarray, patterns: np.ndarray, weights: np.ndarray
) -> None:
    """Add one leaf's SHAP values to the `total`, (inputs, rows), by each row's pattern of failures."""
    for place in range(len(by_pattern)):
        values, column = by_pattern[place], total[inputs[place]]
        for row in range(len(patterns)):
            column[row] += values[patterns[row]] * weights[row]


@kernel
def _mark_failures(
    nodes: np.ndarray,
    parents: np.ndarray,
    node: int,
    codes: np.ndarray,
    inputs: np.ndarray,
    fails: np.ndarray,
) -> int:
    """List the `inputs` on a leaf's path, and mark in `fails` the conditions that each row fails.

    Bit k stands for the k-th input. It returns the number of inputs.
    """
    count = 0
    for row in range(len(fails)):
        fails[row] = 0
    while parents[node] >= 0:
        split, place = nodes[parents[node]], 0
        while place < count and inputs[place] != split[INPUT]:
            place += 1
        inputs[place], count = split[INPUT], max(count, place + 1)
        column, cut, missing_left, left = (
            codes[split[INPUT]],
            split[CUT],
            split[MISSING_LEFT],
            split[LEFT] == node,
        )
        for row in range(len(fails)):
            goes_left = (column[row] <= cut) | ((column[row] == MISSING) & (missing_left != 0))
            fails[row] |= (goes_left != left) << place
        node = parents[node]
    return count


def _leaf_shapley_values(rows: np.ndarray, background: np.ndarray, count: int) -> np.ndarray:
    """Compute each input's Shapley value of reaching a leaf, (inputs, patterns of failures).

    It is a mean over the background.

    A mix of two rows reaches it if it takes from the first all inputs that the second fails on, and the
    reverse. An input decides that in the orders where it comes last of its kind, or first of the other.
    """
    shares, chances = np.zeros((count, 1 << count)), np.zeros(1 << count)
    occurs = np.zeros(1 << count, np.bool_)
    _count_patterns(occurs, chances, rows, background)
    _add_shares(shares, occurs.nonzero()[0], chances.nonzero()[0], chances, _SIZES)
    return shares


@kernel
def _count_patterns(
    occurs: np.ndarray, chances: np.ndarray, rows: np.ndarray, background: np.ndarray
) -> None:
    for pattern in background:
        chances[pattern] += 1 / len(background)
    for pattern in rows:
        occurs[pattern] = True


@kernel
def _add_shares(
    shares: np.ndarray,
    row_patterns: np.ndarray,
    background_patterns: np.ndarray,
    chances: np.ndarray,
    sizes: np.ndarray,
) -> None:
    for row_pattern in row_patterns:
        for background_pattern in background_patterns:
            if row_pattern & background_pattern:
                continue
            share = chances[background_pattern]
            for taken in range(1, sizes[row_pattern] + 1):
                share *= taken / (sizes[background_pattern] + taken)
            for place in range(len(shares)):
                if background_pattern >> place & 1:
                    shares[place, row_pattern] += share / sizes[background_pattern]
                elif row_pattern >> place & 1:
                    shares[place, row_pattern] -= share / sizes[row_pattern]
