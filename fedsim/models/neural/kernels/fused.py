"""The trainers for MLPs that take a whole epoch in one call: small ones, and wide ones at small batches."""

from collections.abc import Sequence
from itertools import accumulate
from math import ceil, prod
from typing import Any

import numpy as np

from fedsim.models import optimizers
from fedsim.models.neural.batches import chunks, epoch_order, row_weights
from fedsim.models.neural.kernels import mlp_kernel, wide_kernel
from fedsim.models.neural.kernels.chunked import ALL, ChunkedTrainer, GradientTerms
from fedsim.models.neural.kernels.dropout import dropout_seed
from fedsim.models.neural.kernels.layers import Network
from fedsim.models.neural.kernels.mlp_passes import BLOCK, LAYER, STRIDE, TILE
from fedsim.models.neural.kernels.scratch import zeroed_scratch
from fedsim.models.settings import Optimizer
from fedsim.privacy.mechanism import Mechanism
from fedsim.privacy.steps import PrivateSgd
from fedsim.tasks.task import Task
from fedsim.types import ArrayDict, Rows

MOST_ROWS = wide_kernel.MOST_ROWS


class FusedTrainer(ChunkedTrainer):
    """Trains a small MLP for classification with compiled kernels."""

    def __init__(self, network: Network, task: Task, optimizer: Optimizer, sgd: PrivateSgd | None) -> None:
        super().__init__(network, task, optimizer, sgd)
        self.path, layers = "fused", network.layers
        self._layers = np.zeros(len(layers), LAYER)
        sizes, first_unit = map(prod, self._shapes.values()), 0
        places = dict(zip(self._shapes, accumulate(sizes, initial=0), strict=False))
        for index, layer in enumerate(layers):
            outputs, inputs = layer.shape
            bias, is_tanh = places[layer.bias] if layer.bias else -1, layer.activation == "tanh"
            self._layers[index] = (
                inputs,
                outputs,
                places[layer.weight],
                bias,
                first_unit,
                is_tanh,
                layer.dropout,
            )
            first_unit += inputs
        self._units = first_unit + layers[-1].shape[0] + BLOCK

    def _train(
        self,
        flat: np.ndarray,
        terms: GradientTerms,
        state: ArrayDict,
        rows: Rows,
        epochs: Sequence[np.random.Generator],
        turn: int,
        class_weights: np.ndarray | None,
    ) -> tuple[float, int]:
        """Train with one kernel call an epoch. Under privacy it takes step after step."""
        if self._sgd or not len(rows) or not epochs:
            return super()._train(flat, terms, state, rows, epochs, turn, class_weights)
        optimizer = self._optimizer
        step = mlp_kernel.Step(
            batch_size=optimizer.batch_size or len(rows),
            is_adam=optimizers.is_adam(optimizer),
            is_decoupled=optimizer.name == "adamw",
            rate=optimizers.learning_rate(optimizer, turn),
            momentum=optimizer.momentum,
            decays=optimizer.weight_decay * self._penalised,
            proximal_mu=terms.proximal_mu,
            correction=terms.correction,
            total=terms.total,
        )
        moments = [state[f"{name}/{ALL}"].reshape(flat.shape) for name in optimizers.moment_names(optimizer)]
        moments += [np.zeros_like(flat) for _ in range(2 - len(moments))]
        data, losses = self._data(rows, class_weights), np.empty(TILE, np.float32)
        buffers = flat, terms.anchor, (state[optimizers.STEPS], *moments), self._space(), losses
        loss = 0.0
        for generator in epochs:
            seed = dropout_seed(generator)
            order = epoch_order(len(rows), optimizer.batch_size, generator)
            order = np.arange(len(rows)) if order is None else order
            loss += self._epoch(step, data, order, seed, buffers)
        return loss / (len(rows) * len(epochs)), ceil(len(rows) / step.batch_size) * len(epochs)

    def _epoch(
        self, step: mlp_kernel.Step, data: tuple, order: np.ndarray, seed: int, buffers: tuple
    ) -> float:
        """Run the kernel for one epoch, and return the summed loss."""
        return float(
            mlp_kernel.epoch(self._layers, step, data, order, seed, *buffers, np.zeros_like(buffers[0]))
        )

    def _gradient(
        self,
        flat: np.ndarray,
        batch: Rows,
        class_weights: np.ndarray | None,
        mechanism: Mechanism | None,
        masks: np.random.Generator,
    ) -> tuple[np.ndarray, float]:
        """Sum the rows' clipped gradients and their losses, tile by tile."""
        if not mechanism or not len(batch):
            return super()._gradient(flat, batch, class_weights, mechanism, masks)
        counter = dropout_seed(masks)
        data, space, gradient = self._data(batch, class_weights), self._space(), np.zeros_like(flat)
        losses, powers, factors = np.zeros((3, TILE), np.float32)
        numbers, order, loss = np.arange(len(batch)), mechanism.order, 0.0
        for part in chunks(len(batch), TILE):
            tile = numbers[part]
            counter = mlp_kernel.measure(
                self._layers, flat, data, tile, counter, space, losses, order, powers
            )
            count = len(tile)
            factors[:count] = mechanism.factors(powers[:count] ** (1 / order))
            mlp_kernel.add_scaled(self._layers, space, factors, count, gradient)
            loss += float(losses[:count].sum(where=factors[:count] > 0))
        return gradient, loss

    def _space(self) -> np.ndarray:
        """Give this thread's zeroed work space for the kernels."""
        return zeroed_scratch("mlp", 3, self._units, STRIDE)

    def _data(self, rows: Rows, class_weights: np.ndarray | None) -> tuple[np.ndarray, ...]:
        """Check the labels, and give the rows in the one memory layout that the kernels take.

        The kernels check no bounds.
        """
        x = rows.x.reshape(len(rows), self._dense[0].shape[1])
        if not 0 <= rows.y.min() <= rows.y.max() < max(2, self._dense[-1].shape[0]):
            raise ValueError("The labels must be class numbers for which the model has an output.")
        return (
            np.require(x, np.float32, ["C", "W"]),
            np.require(rows.y, np.intp, ["C", "W"]),
            row_weights(rows.y, class_weights),
        )


class WideTrainer(FusedTrainer):
    """Trains a wide MLP at a small batch, without privacy. `ChunkedTrainer` takes the larger batches."""

    _gradient = ChunkedTrainer._gradient

    def __init__(self, network: Network, task: Task, optimizer: Optimizer, sgd: PrivateSgd | None) -> None:
        super().__init__(network, task, optimizer, sgd)
        self.path, self._widest = "wide", 16 * ceil(max(max(layer.shape) for layer in network.layers) / 16)

    def _train(self, flat: np.ndarray, terms: GradientTerms, *rest: Any) -> tuple[float, int]:  # type: ignore[override]
        train = ChunkedTrainer._train if len(terms.correction) else FusedTrainer._train
        return train(self, flat, terms, *rest)

    def _epoch(
        self, step: mlp_kernel.Step, data: tuple, order: np.ndarray, seed: int, buffers: tuple
    ) -> float:
        work = np.zeros((wide_kernel.MOST_ROWS + wide_kernel.UNITS, self._widest), np.float32)
        return float(wide_kernel.epoch(self._layers, step, data, order, seed, *buffers, work))
