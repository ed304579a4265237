"""Suppressing a table's small cells, and enough others that the totals do not give them away.

A table counts rows by level. Its `total` column is split twice: by site, and by outcome. A cell's *size* is
its number of patients, which is below its count where a patient has several rows.
"""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import dijkstra

SMALLEST_CELL = 5
_COST_BY_SITE, _COST_BY_OUTCOME, _COST_OF_TOTAL, _COST_IF_HIDDEN = 1.0, 3.0, 30.0, 1e-3


class Cells(NamedTuple):
    """Counts and sizes, (columns, levels). The first column is the total. One that is NaN is not shown."""

    counts: np.ndarray
    sizes: np.ndarray


def shown_parts(counts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Mark a whole, which comes first, and those of its parts that may be described.

    The parts that are not marked can be described together, by subtraction, so they too must be large enough.
    """
    shown = sizes >= SMALLEST_CELL
    parts = 1 + np.flatnonzero(shown[1:])
    for smallest in parts[np.argsort(sizes[parts], kind="stable")]:
        rows_left, size_left = (array[0] - array[1:][shown[1:]].sum() for array in (counts, sizes))
        if rows_left == 0 or size_left >= SMALLEST_CELL:
            break
        shown[smallest] = False
    return np.asarray(shown)


def hidden_cells(by_site: Cells, by_outcome: Cells) -> tuple[np.ndarray, np.ndarray]:
    """Mark the cells to hide in both splits of one total, whose columns' sums are published.

    No cell can then be shown to be small: for each, a table with the same published figures has it at
    `SMALLEST_CELL`. Such tables differ by a circulation in the network from sites through levels to outcomes,
    so each small cell hides the cheapest cycles that can carry the difference (Cox, 1980).
    """
    sites, outcomes = _with_remainder(by_site), _with_remainder(by_outcome)
    counts, sizes = (np.vstack([ours, theirs[1:]]) for ours, theirs in zip(sites, outcomes, strict=True))
    columns, levels = np.indices(counts.shape)
    of_sites, total = len(sites.counts), columns == 0
    by_sites = ~total & (columns < of_sites)
    # The nodes are the columns, then the levels on the sites' side, then the levels on the outcomes' side.
    near, far = len(counts) + levels, len(counts) + counts.shape[1] + levels
    tails = np.select([total, by_sites], [near, columns], far)
    heads = np.select([total, by_sites], [far, near], columns)
    costs = np.select([total, by_sites], [_COST_OF_TOTAL, _COST_BY_SITE], _COST_BY_OUTCOME)
    costs = costs * (1 + np.log1p(counts))
    costs[[of_sites - 1, -1]] = _COST_IF_HIDDEN  # A remainder is not printed.

    small = (counts > 0) & (sizes < SMALLEST_CELL)
    hidden = small.copy()
    for cell in np.flatnonzero(small).tolist():
        current_costs = np.where(hidden, _COST_IF_HIDDEN, costs)
        network = (array.ravel() for array in (tails, heads, current_costs, counts))
        hidden |= _cycles(cell, SMALLEST_CELL - sizes.flat[cell], *network).reshape(hidden.shape)
    in_sites, in_outcomes = hidden[: of_sites - 1], np.vstack([hidden[:1], hidden[of_sites:-1]])
    return in_sites | np.isnan(by_site.counts), in_outcomes | np.isnan(by_outcome.counts)


def _with_remainder(cells: Cells) -> Cells:
    """Add a last column for all those that are not shown, which a reader finds by subtraction."""
    counts, sizes = (np.nan_to_num(array) for array in cells)
    rest = (np.maximum(array[0] - array[1:].sum(axis=0), 0) for array in (counts, sizes))
    return Cells(*(np.vstack(pair) for pair in zip((counts, sizes), rest, strict=True)))


def _cycles(
    edge: int, amount: float, tails: np.ndarray, heads: np.ndarray, costs: np.ndarray, counts: np.ndarray
) -> np.ndarray:
    """Mark the edges of the cheapest cycles by which one edge's count can grow by `amount`.

    An edge's count grows if the cycle follows it, and shrinks, to 0 at least, if the cycle runs against it.
    Where no cycles suffice, all edges are marked.
    """
    nodes, counts, used = int(heads.max()) + 1, counts.copy(), np.zeros(len(counts), bool)
    others = np.flatnonzero(np.arange(len(counts)) != edge)
    edge_between = np.zeros((nodes, nodes), np.int64)
    edge_between[tails, heads] = edge_between[heads, tails] = np.arange(len(counts))
    while amount > 0:
        back = others[counts[others] > 0]
        ends = np.append(tails[others], heads[back]), np.append(heads[others], tails[back])
        graph = csr_array((np.append(costs[others], costs[back]), ends), (nodes, nodes))
        previous = dijkstra(graph, indices=heads[edge], return_predecessors=True)[1]
        if previous[tails[edge]] < 0:
            return np.ones(len(counts), bool)
        path = [tails[edge]]
        while path[-1] != heads[edge]:
            path.append(previous[path[-1]])
        steps = edge_between[path[1:], path[:-1]]
        followed = heads[steps] == path[:-1]
        carried = counts[steps[~followed]].min(initial=amount)
        counts[steps] += np.where(followed, carried, -carried)
        used[steps], amount = True, amount - carried
    return used
