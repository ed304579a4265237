"""Boosted trees as a model: their trainer, their outputs and their explainer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedsim.data.encoding.table_encoder import TableEncoder
from fedsim.explain.attributions import Attributions, Explainer, UserMethod
from fedsim.models.family import ModelSpec, WeightLayout
from fedsim.models.settings import Optimizer
from fedsim.models.trainer import Fit, Trainer
from fedsim.models.trees.ensemble import Ensemble, RunningOutputs
from fedsim.models.trees.growth import Growth, no_trees
from fedsim.models.trees.histograms import Summariser, with_baseline
from fedsim.models.trees.shapley import library_values, tree_values
from fedsim.privacy.steps import PrivateSgd
from fedsim.tasks.survival import SHIFTS, Survival
from fedsim.tasks.task import Task
from fedsim.types import ArrayDict, Rows


class GrowingLayout(WeightLayout):
    """A layout whose arrays grow from one exchange to the next, so that no shape is checked."""

    def assembled(self, shared: Sequence[np.ndarray], buffers: ArrayDict) -> ArrayDict:
        return {
            name: np.asarray(array, self.start[name].dtype)
            for name, array in zip(self.shared, shared, strict=True)
        }


@dataclass(frozen=True)
class TreesModel:
    """Boosted trees as a `Model`."""

    spec: ModelSpec
    growth: Growth

    trains_on_sums = True

    def start(self, given: ArrayDict | None, warmup: int, generator: np.random.Generator) -> ArrayDict:
        encoder, inputs = self.spec.encoder, int(np.prod(self.spec.input_shape))
        weights = no_trees(encoder.flags if isinstance(encoder, TableEncoder) else np.full(inputs, -1))
        if isinstance(self.spec.task, Survival):
            weights[SHIFTS] = np.zeros(len(self.spec.task.baseline))
        return weights

    def layout(self, start: ArrayDict) -> WeightLayout:
        return GrowingLayout(start, tuple(start))

    def features(
        self, encode: Callable[[np.ndarray | slice], np.ndarray], positions: np.ndarray
    ) -> np.ndarray:
        return encode(positions)

    def trainer(self, optimizer: Optimizer, sgd: PrivateSgd | None = None, custom: bool = False) -> Trainer:
        return TreeTrainer(self.spec.task, self.growth)

    def server_step(self, optimizer: Optimizer) -> Growth:
        return self.growth

    def outputs(self, weights: ArrayDict, x: np.ndarray) -> np.ndarray:
        return with_baseline(self.spec.task, weights, self.restored(weights)(x))

    def explainer(self, weights: ArrayDict, method: str | UserMethod, samples: int) -> Explainer:
        """Make the exact interventional SHAP explainer of the ensemble."""
        ensemble, task = self.restored(weights), self.spec.task
        values_of = tree_values if self.spec.fast else library_values
        mixes, offset = (
            task.explained(np.eye(len(ensemble.base))).T,
            task.explained_offset(len(ensemble.base)),
        )
        if SHIFTS in weights:
            offset += task.explained(weights[SHIFTS][None]).item()

        def explain(rows: Rows, background: np.ndarray, generator: np.random.Generator) -> Attributions:
            mix = mixes[task.explained_index(rows.y)]
            outputs, others = np.split(ensemble(np.concatenate([rows.x, background])), [len(rows)])
            values = values_of(ensemble, rows.x, background, mix).reshape(rows.x.shape)
            return Attributions(
                values, mix @ others.mean(axis=0) + offset, (mix * outputs).sum(axis=1) + offset
            )

        return explain

    def restored(self, weights: ArrayDict, training: bool = False) -> Ensemble:
        return Ensemble.of({name: array.copy() for name, array in weights.items()})


class TreeTrainer:
    """Trains boosted trees. It caches the bins and the outputs of each set of rows that it has seen."""

    path, thread_safe = "histograms", True

    def __init__(self, task: Task, growth: Growth) -> None:
        self._task, self._growth = task, growth
        self._summarisers: dict[int, Summariser] = {}
        self._scored: dict[int, tuple[np.ndarray, RunningOutputs]] = {}

    def gradient_sum(
        self, weights: ArrayDict, rows: Rows, generator: np.random.Generator, class_weights: np.ndarray | None
    ) -> ArrayDict:
        """Give these rows' counts or histograms for one exchange."""
        summariser = self._summarisers.get(id(rows))
        if summariser is None or summariser.rows is not rows:
            summariser = self._summarisers[id(rows)] = Summariser(self._task, rows, class_weights)
        return {"sums": summariser(weights)}

    def fit(
        self,
        weights: ArrayDict,
        state: ArrayDict,
        rows: Rows,
        epochs: Sequence[np.random.Generator],
        *,
        turn: int,
        class_weights: np.ndarray | None,
        **options: Any,
    ) -> Fit:
        """Grow one round's trees by the federation's own exchanges, with these rows as the only client."""
        while True:
            sums = self.gradient_sum(weights, rows, epochs[0], class_weights)
            weights, state = self._growth(weights, sums, state, turn)
            if not self._growth.unfinished(weights):
                return Fit(weights, state, 0.0, 1)

    def outputs(self, weights: ArrayDict, x: np.ndarray, workers: int) -> np.ndarray:
        """Compute the raw outputs. For rows seen before, only the new trees are evaluated."""
        ensemble, (seen, running) = Ensemble.of(weights), self._scored.get(id(x), (None, None))
        if seen is not x or running is None or not running.takes(ensemble.bins):
            _, running = self._scored[id(x)] = x, RunningOutputs(ensemble.bins, x)
        return with_baseline(self._task, weights, running.after(ensemble, ensemble.trees))
