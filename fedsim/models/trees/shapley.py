"""Exact interventional SHAP values of an ensemble: those of `shap.TreeExplainer`, by a shorter way.

A leaf sees of a row only which of its path's conditions the row meets. Rows with the same pattern count
alike, so the work grows with the rows plus the background, where shap's grows with their product.
"""

import numpy as np

from fedsim.models.neural.kernels.compilation import kernel
from fedsim.models.trees.bins import MISSING
from fedsim.models.trees.ensemble import CUT, INPUT, LEFT, MISSING_LEFT, TREE, Ensemble


def tree_values(ensemble: Ensemble, x: np.ndarray, background: np.ndarray, mix: np.ndarray) -> np.ndarray:
    """Compute SHAP values, (rows, inputs). Row i is explained on the outputs weighted by `mix[i]`."""
    codes = ensemble.bins.codes(np.concatenate([x, background]))
    return np.asarray(_sum_over_leaves(ensemble.nodes, ensemble.values, codes, np.ascontiguousarray(mix.T)).T)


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
def _sum_over_leaves(nodes: np.ndarray, values: np.ndarray, codes: np.ndarray, mix: np.ndarray) -> np.ndarray:
    """Add up all leaves' SHAP values, (inputs, rows). `codes` has the rows, then the background."""
    rows = mix.shape[1]
    total, parents = np.zeros((len(codes), rows)), np.full(len(nodes), -1)
    inputs, fails = np.empty(16, np.int64), np.empty(codes.shape[1], np.uint16)
    for node in range(len(nodes)):
        if nodes[node, INPUT] >= 0:
            parents[nodes[node, LEFT]] = parents[nodes[node, LEFT] + 1] = node
            continue
        count = _mark_failures(nodes, parents, node, codes, inputs, fails)
        shares, weights = (
            _leaf_shapley_values(fails[:rows], fails[rows:], count),
            mix[nodes[node, TREE] % len(mix)],
        )
        for place in range(count):
            by_pattern, column = shares[place] * values[node], total[inputs[place]]
            for row in range(rows):
                column[row] += by_pattern[fails[row]] * weights[row]
    return total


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
    count, fails[:] = 0, 0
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


@kernel
def _leaf_shapley_values(rows: np.ndarray, background: np.ndarray, count: int) -> np.ndarray:
    """Compute each input's Shapley value of reaching a leaf, (inputs, patterns of failures).

    It is a mean over the background.

    A mix of two rows reaches it if it takes from the first all inputs that the second fails on, and the
    reverse. An input decides that in the orders where it comes last of its kind, or first of the other.
    """
    shares, chances = np.zeros((count, 1 << count)), np.zeros(1 << count)
    occurs, sizes = np.zeros(1 << count, np.bool_), np.zeros(1 << count, np.int64)
    for pattern in background:
        chances[pattern] += 1 / len(background)
    for pattern in rows:
        occurs[pattern] = True
    for pattern in range(1, 1 << count):
        sizes[pattern] = sizes[pattern >> 1] + (pattern & 1)
    background_patterns = np.flatnonzero(chances)
    for row_pattern in np.flatnonzero(occurs):
        for background_pattern in background_patterns:
            if row_pattern & background_pattern:
                continue
            share = chances[background_pattern]
            for taken in range(1, sizes[row_pattern] + 1):
                share *= taken / (sizes[background_pattern] + taken)
            for place in range(count):
                if background_pattern >> place & 1:
                    shares[place, row_pattern] += share / sizes[background_pattern]
                elif row_pattern >> place & 1:
                    shares[place, row_pattern] -= share / sizes[row_pattern]
    return shares
