"""An ensemble of trees as a few plain arrays, and its predictions."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from fedsim.models.neural.kernels.compilation import kernel
from fedsim.models.trees.bins import MISSING, Bins, as_table
from fedsim.types import ArrayDict

TREE, INPUT, CUT, MISSING_LEFT, LEFT = range(5)
"""The columns of `nodes`. Codes up to CUT go to the node LEFT, others to the next. A leaf's INPUT is -1."""


def new_leaves(tree: int, count: int) -> np.ndarray:
    """Make `count` rows of `nodes` that are leaves of this tree."""
    return np.tile(np.array([tree, -1, 0, 0, -1], np.int32), (count, 1))


@dataclass(frozen=True)
class Ensemble:
    """Boosted trees, as `Run.model` gives them. It takes scaled rows, and returns raw outputs.

    The nodes lie tree by tree, with the root first. Tree t adds its leaf's value to output t % len(base).
    """

    bins: Bins
    base: np.ndarray
    nodes: np.ndarray
    values: np.ndarray

    @classmethod
    def of(cls, weights: ArrayDict) -> Self:
        return cls(
            Bins(weights["edges"], weights["flags"]), weights["base"], weights["nodes"], weights["values"]
        )

    @property
    def trees(self) -> int:
        return int(self.nodes[-1, TREE]) + 1 if len(self.nodes) else 0

    @cached_property
    def roots(self) -> np.ndarray:
        """Where each tree's nodes begin, and where the last one's end."""
        return np.searchsorted(self.nodes[:, TREE], np.arange(self.trees + 1))

    def __call__(self, x: Any) -> np.ndarray:
        return RunningOutputs(self.bins, np.asarray(x)).after(self, self.trees)

    def with_gaps(self, x: Any) -> np.ndarray:
        """Put NaN where a scaled row's value is missing, as the trees of `to_shap` expect."""
        table, flags = as_table(np.asarray(x)), self.bins.flags
        return np.where((flags >= 0) & (table[:, flags] > 0.5), np.nan, table)

    def to_shap(self, output: int = 0) -> dict[str, Any]:
        """Give one output's trees, as `shap.TreeExplainer` takes them."""
        trees = [self._shap_tree(tree) for tree in range(output, self.trees, len(self.base))]
        return {"trees": trees, "base_offset": self.base[output]}

    def _shap_tree(self, tree: int) -> ArrayDict:
        """Convert one tree to shap's arrays, with thresholds in place of bins."""
        root, end = self.roots[tree : tree + 2]
        nodes, first = self.nodes[root:end], self.bins.first_edges
        splits, edge = nodes[:, INPUT] >= 0, first[nodes[:, INPUT]] + nodes[:, CUT]
        left, right = (np.where(splits, nodes[:, LEFT] - root + side, -1) for side in (0, 1))
        # A cut after the last bin sets the missing values apart from all others.
        bounded = splits & (edge < first[nodes[:, INPUT] + 1])
        thresholds = np.full(len(nodes), np.inf)
        thresholds[bounded] = self.bins.edges[edge[bounded], 1]
        return {
            "children_left": left,
            "children_right": right,
            "children_default": np.where(nodes[:, MISSING_LEFT], left, right),
            "features": nodes[:, INPUT],
            "thresholds": thresholds,
            "values": self.values[root:end, None].copy(),
            "node_sample_weight": np.ones(len(nodes)),
        }


class RunningOutputs:
    """The outputs for some rows. While an ensemble only gains trees, just the new ones are computed."""

    def __init__(self, bins: Bins, x: np.ndarray) -> None:
        self.bins, self.codes = bins, bins.codes(x)
        self._summed: tuple[bytes, ...] = ()
        self._trees, self._outputs = 0, np.zeros(0)

    def takes(self, bins: Bins) -> bool:
        """Whether the rows were coded with these bins."""
        return np.array_equal(bins.edges, self.bins.edges) and np.array_equal(bins.flags, self.bins.flags)

    def after(self, ensemble: Ensemble, trees: int) -> np.ndarray:
        """Give the outputs of the first `trees` trees: the same array while those do not change."""
        if trees < self._trees or _fingerprint(ensemble, self._trees) != self._summed:
            self._trees, self._outputs = 0, np.tile(ensemble.base, (self.codes.shape[1], 1))
        if trees > self._trees:
            self._outputs = self._outputs.copy()
        for tree in range(self._trees, trees):
            reached = leaves(self.codes, ensemble.nodes, ensemble.roots[tree])
            self._outputs[:, tree % len(ensemble.base)] += ensemble.values[reached]
        self._trees, self._summed = trees, _fingerprint(ensemble, trees)
        return self._outputs


def _fingerprint(ensemble: Ensemble, trees: int) -> tuple[bytes, ...]:
    """Give the bytes of the first `trees` trees, to tell whether they have changed."""
    end = ensemble.roots[trees]
    return ensemble.base.tobytes(), ensemble.nodes[:end].tobytes(), ensemble.values[:end].tobytes()


def leaves(codes: np.ndarray, nodes: np.ndarray, root: int) -> np.ndarray:
    """Find the leaf that each row reaches in one tree."""
    reached = np.empty(codes.shape[1], np.int32)
    _descend(reached, codes, nodes, root)
    return reached


@kernel
def _descend(reached: np.ndarray, codes: np.ndarray, nodes: np.ndarray, root: int) -> None:
    for row in range(len(reached)):
        node = root
        while nodes[node, INPUT] >= 0:
            code = codes[nodes[node, INPUT], row]
            right = 1 - nodes[node, MISSING_LEFT] if code == MISSING else code > nodes[node, CUT]
            node = nodes[node, LEFT] + right
        reached[row] = node
