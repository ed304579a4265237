"""The server's step: from the sums of one exchange to the next question, until the round's trees are grown.

The question is part of the weights. While there is no `base`, `asked` holds ranges of keys (bins.py). After
that it holds the nodes of the last tree whose histograms are wanted, or nothing for the next tree's root.
"""

from dataclasses import dataclass

import numpy as np

from fedsim.errors import SettingsError
from fedsim.models.neural.kernels.compilation import kernel
from fedsim.models.trees.bins import counts_like, edges_between, narrowed, whole_ranges
from fedsim.models.trees.ensemble import INPUT, LEFT, TREE, Ensemble, new_leaves
from fedsim.models.trees.histograms import COUNT, CURVATURE, GRADIENT
from fedsim.tasks.survival import SHIFTS
from fedsim.types import ArrayDict
from fedsim.validation import MOST_TREE_BINS

_NOTHING = np.zeros((0, 1), np.int64)
_LEAST_CURVATURE = 1e-3
_FULL_COST_LEVEL = 3  # Splits above it cost less: few of them compete, so chance favours them less.


def no_trees(flags: np.ndarray) -> ArrayDict:
    """Make the weights of an empty ensemble, which first asks for counts to find its bins."""
    return {
        "edges": np.zeros((0, 2)),
        "flags": flags,
        "base": np.zeros(0),
        "nodes": new_leaves(0, 0),
        "values": np.zeros(0),
        "asked": whole_ranges(flags),
    }


@dataclass(frozen=True, kw_only=True)
class Growth:
    """The `ServerStep` that grows trees level by level. `classes` is 0 where the task has none.

    For survival each of the `causes` has its trees, and a round ends with a Newton step on the baseline.
    """

    classes: int
    causes: int = 1
    rate: float
    depth: int
    min_leaf: int
    min_gain: float
    l2: float
    bins: int

    def unfinished(self, shared: ArrayDict) -> bool:
        """Whether the round needs another exchange."""
        trees = Ensemble.of(shared).trees
        return not trees or bool(len(shared["asked"]) or trees % len(shared["base"]))

    def sums_like(self, shared: ArrayDict) -> ArrayDict:
        """Give zeros in the shape of a client's next answer."""
        if not len(shared["base"]):
            return {"sums": np.zeros(1 + self.classes + counts_like(shared["asked"]).size)}
        slots = Ensemble.of(shared).bins.first_slots[-1]
        return {
            "sums": np.zeros(1 + max(1, len(shared["asked"])) * slots * 3 + 2 * len(shared.get(SHIFTS, ())))
        }

    def require_room(self, shared: ArrayDict, rows: int, masked_clients: int = 1) -> None:
        """Refuse bins with which a level's histograms could be too large, once those bins are known."""
        if not len(shared["base"]):
            return
        # One child of each split is asked for, if the other has the rows for two leaves.
        nodes = max(1, min(2**self.depth // 4, rows // (3 * self.min_leaf)))
        bins = int(Ensemble.of(shared).bins.first_slots[-1])
        if (size := nodes * bins * masked_clients) > MOST_TREE_BINS:
            masked = f" x {masked_clients} clients under privacy.trust=secagg" if masked_clients > 1 else ""
            raise SettingsError(
                f"A level of a tree could need {size:,} bins ({nodes:,} nodes x {bins:,} bins of all inputs"
                f"{masked}), which is above the limit of {MOST_TREE_BINS:,}. Lower model.bins or "
                "model.depth, or use fewer columns."
            )

    def __call__(
        self, shared: ArrayDict, total: ArrayDict, state: ArrayDict, turn: int
    ) -> tuple[ArrayDict, ArrayDict]:
        """Use one exchange's totals: to narrow the bins, or once they are known to grow a level."""
        if not len(shared["base"]):
            changes, state = self._find_bins(shared, total["sums"], state)
            self.require_room(shared | changes, rows=int(total["sums"][0]))
            return shared | changes, state
        sums, by_interval = np.split(total["sums"], [len(total["sums"]) - 2 * len(shared.get(SHIFTS, ()))])
        changes, state = self._grow(shared, sums, state)
        grown = shared | changes
        if len(by_interval) and not self.unfinished(grown):
            gradients, curvatures = by_interval.reshape(2, -1)
            grown[SHIFTS] = shared[SHIFTS] - np.clip(gradients / (curvatures + 1), -1, 1)
        return grown, state

    def _find_bins(
        self, shared: ArrayDict, sums: np.ndarray, state: ArrayDict
    ) -> tuple[ArrayDict, ArrayDict]:
        """Narrow the ranges of keys, or finish with the bins' edges and the base outputs."""
        [rows], by_class, counts = np.split(sums, [1, 1 + self.classes])
        ranges = shared["asked"]
        ranges, parts = narrowed(ranges, counts.reshape(counts_like(ranges).shape), int(rows), self.bins)
        parts = np.concatenate([state["parts"], parts]) if state else parts
        if len(ranges):
            return {"asked": ranges}, {"parts": parts}
        return {
            "edges": edges_between(parts, self.bins),
            "base": _base_outputs(by_class) if self.classes else np.zeros(self.causes),
            "asked": _NOTHING,
        }, {}

    def _grow(self, shared: ArrayDict, sums: np.ndarray, state: ArrayDict) -> tuple[ArrayDict, ArrayDict]:
        """Grow the last tree by one level, and prune it when it is complete.

        `surplus` in the state is what each of the tree's splits gains above its cost.
        """
        ensemble, asked = Ensemble.of(shared), shared["asked"][:, 0]
        nodes, values, first_slots = ensemble.nodes.copy(), ensemble.values, ensemble.bins.first_slots
        histograms, tree = sums[1:].reshape(-1, first_slots[-1], 3), ensemble.trees - bool(len(asked))
        root = ensemble.roots[tree]
        if len(asked):
            # Only the smaller of two children is asked for. The other is what is left of their parent.
            histograms = np.concatenate([histograms, state["parents"] - histograms])
            growing = np.concatenate([asked, state["siblings"]])
        else:
            growing, whole = np.array([root]), histograms[:, : first_slots[1]].sum(axis=1)
            nodes, values = (
                np.concatenate([nodes, new_leaves(tree, 1)]),
                np.append(values, self._leaf_values(whole)),
            )
            # A split that is chosen at random gains about this much.
            chance = sums[0] / max(whole[0, CURVATURE], _LEAST_CURVATURE)
            state = {"level": np.array(1), "cost": self.min_gain * chance, "surplus": np.zeros(1)}

        splits, gains, children = _best_splits(
            histograms, first_slots, ensemble.bins.flags, self.min_leaf, self.l2
        )
        has_split = gains > 0
        children, left = children[has_split], len(nodes) + 2 * np.arange(has_split.sum())
        nodes[growing[has_split], INPUT : LEFT + 1] = np.column_stack([splits[has_split], left])
        nodes = np.concatenate([nodes, new_leaves(tree, 2 * len(left))])
        values = np.append(values, self._leaf_values(children.reshape(-1, 3)))
        surplus = np.append(state["surplus"], np.zeros(2 * len(left)))
        surplus[growing[has_split] - root] = gains[has_split] - state["cost"] * min(
            1, state["level"] / _FULL_COST_LEVEL
        )

        counts = children[..., COUNT]
        further = (counts.max(axis=1) >= 2 * self.min_leaf) & (state["level"] < self.depth)
        if not further.any():
            return _pruned(nodes, values, surplus) | {"asked": _NOTHING}, {}
        smaller = counts.argmin(axis=1)
        return {"nodes": nodes, "values": values, "asked": (left + smaller)[further, None]}, state | {
            "level": state["level"] + 1,
            "surplus": surplus,
            "parents": histograms[has_split][further],
            "siblings": (left + 1 - smaller)[further],
        }

    def _leaf_values(self, totals: np.ndarray) -> np.ndarray:
        """Compute each leaf's value: a Newton step, shrunk by the rate."""
        curvatures = np.maximum(totals[:, CURVATURE] + self.l2, _LEAST_CURVATURE)
        return np.asarray(-self.rate * totals[:, GRADIENT] / curvatures)


def _pruned(nodes: np.ndarray, values: np.ndarray, surplus: np.ndarray) -> ArrayDict:
    """Remove the last tree's branches that gain less than they cost.

    A weak split stays if strong ones lie below it.
    """
    root, kept = len(nodes) - len(surplus), np.ones(len(nodes), bool)
    splits = root + np.flatnonzero(nodes[root:, INPUT] >= 0)
    for node in splits[::-1]:
        left = nodes[node, LEFT] - root
        surplus[node - root] = max(0, surplus[node - root] + surplus[left] + surplus[left + 1])
    for node in splits:
        left = nodes[node, LEFT]
        if not (kept[node] and surplus[node - root] > 0):
            kept[left : left + 2], nodes[node] = False, new_leaves(nodes[node, TREE], 1)
    nodes[:, LEFT] = np.where(nodes[:, INPUT] >= 0, kept.cumsum()[nodes[:, LEFT]] - 1, -1)
    return {"nodes": nodes[kept], "values": values[kept]}


def _base_outputs(by_class: np.ndarray) -> np.ndarray:
    """Give the outputs before any tree: the logits of the classes' shares.

    For the other tasks an output of 0 is the base rate already.
    """
    logs = np.log(np.maximum(by_class, 0.5))
    return np.asarray(np.diff(logs) if len(logs) == 2 else logs - logs.mean())


def _best_splits(
    histograms: np.ndarray, first_slots: np.ndarray, flags: np.ndarray, min_leaf: int, l2: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Find each node's best split (input, cut, missing left), its gain or 0, and its children's totals.

    Of equal splits the first wins.
    """
    gains = np.zeros(len(histograms))
    splits, children = np.full((len(histograms), 3), -1), np.zeros((len(histograms), 2, 3))
    _search_splits(splits, gains, children, histograms, first_slots, flags, min_leaf, l2)
    return splits, gains, children


@kernel
def _search_splits(
    splits: np.ndarray,
    gains: np.ndarray,
    children: np.ndarray,
    histograms: np.ndarray,
    first_slots: np.ndarray,
    flags: np.ndarray,
    min_leaf: int,
    l2: float,
) -> None:
    for node, histogram in enumerate(histograms):
        gradient = curvature = count = 0.0
        for slot in range(first_slots[1]):
            gradient += histogram[slot, GRADIENT]
            curvature += histogram[slot, CURVATURE]
            count += histogram[slot, COUNT]
        unsplit = gradient**2 / max(curvature + l2, _LEAST_CURVATURE)
        for column, flag in enumerate(flags):
            first, end = first_slots[column], first_slots[column + 1] - (flag >= 0)
            has_missing = flag >= 0 and histogram[end, COUNT] > 0
            for missing_left in range(1 + has_missing):
                g = h = n = 0.0
                if missing_left:
                    g, h, n = histogram[end]
                for slot in range(first, end):
                    g += histogram[slot, GRADIENT]
                    h += histogram[slot, CURVATURE]
                    n += histogram[slot, COUNT]
                    if min(n, count - n) < min_leaf or min(h, curvature - h) < _LEAST_CURVATURE:
                        continue
                    gain = g**2 / (h + l2) + (gradient - g) ** 2 / (curvature - h + l2) - unsplit
                    if gain > gains[node]:
                        gains[node] = gain
                        # Where no training row lacked the value, one that does follows the majority.
                        side = missing_left if has_missing else int(2 * n > count)
                        splits[node, 0], splits[node, 1], splits[node, 2] = column, slot - first, side
                        children[node, 0, 0], children[node, 0, 1], children[node, 0, 2] = g, h, n
        for part, whole in enumerate((gradient, curvature, count)):
            children[node, 1, part] = whole - children[node, 0, part]
