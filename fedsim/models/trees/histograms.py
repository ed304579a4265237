"""A client's answer in one exchange. It follows from the weights and rows: what is kept only saves time."""

from functools import cached_property

import numpy as np

from fedsim.models.neural.kernels.compilation import kernel
from fedsim.models.trees.bins import KeyCounts
from fedsim.models.trees.ensemble import Ensemble, RunningOutputs, leaves
from fedsim.tasks.survival import SHIFTS, Survival
from fedsim.tasks.task import Task
from fedsim.types import ArrayDict, Rows

GRADIENT, CURVATURE, COUNT = range(3)
"""The columns of a histogram."""
_UNIT = 2.0**-24
"""Each row's part is a multiple of this. Sums below 2**29 are then exact in float64, in any order."""


def classes_of(task: Task) -> int:
    """Give the number of classes, or 0 for a task without any."""
    return task.model_arguments.get("n_classes", 0)


def with_baseline(task: Task, weights: ArrayDict, scores: np.ndarray) -> np.ndarray:
    """Turn the trees' scores into log hazards by interval, where the weights have fitted a baseline."""
    if not (isinstance(task, Survival) and SHIFTS in weights):
        return scores
    return np.asarray(task.log_hazards(scores) + weights[SHIFTS])


class Summariser:
    """Sums over one set of rows. Each answer is one flat array, which growth.py takes apart."""

    def __init__(self, task: Task, rows: Rows, class_weights: np.ndarray | None) -> None:
        self.rows, self._task = rows, task
        self._row_weights = (
            np.ones(len(rows)) if class_weights is None else class_weights[rows.y].astype(float)
        )
        self._counts: KeyCounts | None = None
        self._binned: _Binned | None = None
        self._outputs: np.ndarray | None = None
        self._shifts = self._derivatives = self._by_interval = np.zeros(0)

    def __call__(self, weights: ArrayDict) -> np.ndarray:
        """Answer what the weights ask for: counts to find the bins, or else histograms."""
        if len(weights["base"]):
            self._counts = None
            return self._histograms(weights)
        self._counts = self._counts or KeyCounts(self.rows.x, weights["flags"])
        classes = classes_of(self._task)
        by_class = (
            np.bincount(self.rows.y, _fixed_point(self._row_weights), classes) if classes else np.zeros(0)
        )
        return np.concatenate([[len(self.rows)], by_class, self._counts(weights["asked"]).ravel()])

    def _differentiate(self, weights: ArrayDict, scores: np.ndarray) -> None:
        """Keep each row's derivatives at its scores, and for a baseline their sums by interval."""
        outputs = with_baseline(self._task, weights, scores)
        gradients, curvatures = self._task.gradients_and_curvatures(outputs, self.rows.y)
        if SHIFTS in weights:
            both = np.stack([gradients, curvatures])
            self._by_interval = _fixed_point(both).sum(axis=1).ravel()
            by_cause = (2, *scores.shape, outputs.shape[1] // scores.shape[1])
            gradients, curvatures = both.reshape(by_cause).sum(axis=3)
        parts = np.stack([gradients.T, curvatures.T, gradients.T**2], axis=1)
        self._derivatives = _fixed_point(np.ascontiguousarray(parts * self._row_weights))

    def _histograms(self, weights: ArrayDict) -> np.ndarray:
        """Sum the squared gradients, then a histogram for each node asked, or for the next root.

        The gradients and the curvatures of a baseline's shifts come last.
        """
        ensemble, asked = Ensemble.of(weights), weights["asked"][:, 0]
        shifts = weights.get(SHIFTS, np.zeros(0))
        if not (self._binned and self._binned.takes(ensemble.bins)):
            self._binned = _Binned(ensemble.bins, self.rows.x)
        binned, tree = self._binned, ensemble.trees - bool(len(asked))
        output = tree % len(ensemble.base)
        outputs = binned.after(ensemble, tree - output)
        if outputs is not self._outputs or not np.array_equal(shifts, self._shifts):
            self._outputs, self._shifts = outputs, shifts.copy()
            self._differentiate(weights, outputs)
        places = np.zeros(len(self.rows), np.int32)
        if len(asked):
            by_node = np.full(len(ensemble.nodes), -1, np.int32)
            by_node[asked] = np.arange(len(asked))
            places = by_node[leaves(binned.codes, ensemble.nodes, ensemble.roots[tree])]
        gradients, curvatures, squares = self._derivatives[output]
        first_slots = binned.bins.first_slots
        sums = np.zeros(1 + max(1, len(asked)) * first_slots[-1] * 3)
        sums[0] = 0 if len(asked) else squares.sum()
        histograms = sums[1:].reshape(-1, first_slots[-1], 3)
        totals = np.zeros((len(histograms), 3))
        _fill(histograms, totals, places, gradients, curvatures, *binned.sparse_codes, first_slots)
        return np.append(sums, self._by_interval) if len(shifts) else sums


def _fixed_point(values: np.ndarray) -> np.ndarray:
    """Round to multiples of `_UNIT`, so that sums do not depend on their order."""
    return np.asarray(np.rint(values / _UNIT) * _UNIT)


class _Binned(RunningOutputs):
    """Binned rows with their running outputs, and a sparse form of their codes."""

    @cached_property
    def sparse_codes(self) -> tuple[np.ndarray, ...]:
        """Each input's commonest slot; and each row's other slots, with where they begin.

        Most of a table's inputs mark a category that the row does not have, and cost nothing this way.
        """
        codes, first_slots = self.codes, self.bins.first_slots
        usual, starts = np.empty(len(codes), np.int64), np.zeros(codes.shape[1] + 1, np.int64)
        for column, of_input in enumerate(codes):
            usual[column] = commonest = int(np.bincount(of_input, minlength=1).argmax())
            starts[1:] += of_input != commonest
        starts = starts.cumsum()
        slots = np.empty(starts[-1], np.uint32)
        _write_slots(slots, starts[:-1].copy(), codes, usual, first_slots)
        return np.minimum(first_slots[:-1] + usual, first_slots[1:] - 1), slots, starts


@kernel
def _write_slots(
    slots: np.ndarray, ends: np.ndarray, codes: np.ndarray, usual: np.ndarray, first_slots: np.ndarray
) -> None:
    """Write the slot of each code but its input's `usual` one, where its row's slots so far have `ends`."""
    for column in range(len(codes)):
        first, last = first_slots[column], first_slots[column + 1] - 1
        for row in range(codes.shape[1]):
            if codes[column, row] != usual[column]:
                slots[ends[row]] = min(first + codes[column, row], last)
                ends[row] += 1


@kernel
def _fill(
    histograms: np.ndarray,
    totals: np.ndarray,
    places: np.ndarray,
    gradients: np.ndarray,
    curvatures: np.ndarray,
    usual: np.ndarray,
    slots: np.ndarray,
    starts: np.ndarray,
    first_slots: np.ndarray,
) -> None:
    """Add each row to its node's histogram and totals. An input's commonest slot gets what is left."""
    for row, place in enumerate(places):
        if place < 0:
            continue
        gradient, curvature = gradients[row], curvatures[row]
        totals[place, GRADIENT] += gradient
        totals[place, CURVATURE] += curvature
        totals[place, COUNT] += 1
        for entry in range(starts[row], starts[row + 1]):
            histograms[place, slots[entry], GRADIENT] += gradient
            histograms[place, slots[entry], CURVATURE] += curvature
            histograms[place, slots[entry], COUNT] += 1
    for place in range(len(histograms)):
        for column in range(len(usual)):
            for part in range(3):
                rest = totals[place, part]
                for slot in range(first_slots[column], first_slots[column + 1]):
                    rest -= histograms[place, slot, part]
                histograms[place, usual[column], part] = rest
