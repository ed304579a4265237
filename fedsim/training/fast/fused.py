"""The trainer for small MLPs without privacy, where a step's cost is in its calls and not in its sums."""

from collections.abc import Sequence
from math import ceil, prod

import numpy as np

from fedsim.rows import Arrays, Rows
from fedsim.settings import Optimizer
from fedsim.training import optimizers
from fedsim.training.batches import epoch_order, row_weights
from fedsim.training.fast import mlp_kernel
from fedsim.training.fast.chunked import ALL, ChunkedTrainer, dropout_seed
from fedsim.training.fast.layers import Layer
from fedsim.training.fast.scratch import zeroed_scratch


class FusedTrainer(ChunkedTrainer):
    def __init__(self, layers: list[Layer], optimizer: Optimizer) -> None:
        super().__init__(layers, optimizer, None)
        self.path = "fused"
        self._table = np.zeros(len(layers), mlp_kernel.LAYER)
        place = line = 0
        for index, layer in enumerate(layers):
            outputs, inputs = layer.shape
            bias = place + prod(layer.shape) if layer.bias else -1
            self._table[index] = inputs, outputs, place, bias, line, layer.activation == "tanh", layer.dropout
            place, line = place + outputs * (inputs + bool(layer.bias)), line + inputs
        self._lines = line + layers[-1].shape[0] + mlp_kernel.BLOCK

    def _train(
        self,
        flat: np.ndarray,
        anchor: np.ndarray,
        state: Arrays,
        rows: Rows,
        epochs: Sequence[np.random.Generator],
        turn: int,
        class_weights: np.ndarray | None,
        proximal_mu: float,
    ) -> tuple[float, int]:
        if not len(rows) or not epochs:
            return 0.0, 0
        optimizer = self._optimizer
        step = mlp_kernel.Step(
            batch_size=optimizer.batch_size or len(rows),
            is_adam=optimizer.name == "adam",
            rate=optimizers.learning_rate(optimizer, turn),
            momentum=optimizer.momentum,
            weight_decay=optimizer.weight_decay,
            proximal_mu=float(proximal_mu),
        )
        # The kernel checks no bounds, so the reshapes here and the check of the labels do.
        moments = [state[f"{name}/{ALL}"].reshape(flat.shape) for name in optimizers.moment_names(optimizer)]
        moments += [np.zeros_like(flat) for _ in range(2 - len(moments))]
        x = rows.x.reshape(len(rows), self._dense[0].shape[1])
        if not 0 <= rows.y.min() <= rows.y.max() < max(2, self._dense[-1].shape[0]):
            raise ValueError("The labels must be class numbers for which the model has an output.")
        # One memory layout, so that the kernel is compiled once.
        data = (
            np.require(x, np.float32, "CW"),
            np.require(rows.y, np.intp, "CW"),
            row_weights(rows.y, class_weights),
        )
        space, gradient = zeroed_scratch("mlp", 3, self._lines, mlp_kernel.LINE), np.zeros_like(flat)
        buffers = flat, anchor, (state[optimizers.STEPS], *moments), space, gradient
        loss = 0.0
        for generator in epochs:
            seed = dropout_seed(generator)
            order = epoch_order(len(rows), optimizer.batch_size, generator)
            order = np.arange(len(rows)) if order is None else order
            loss += mlp_kernel.epoch(self._table, step, data, order, seed, *buffers)
        return loss / (len(rows) * len(epochs)), ceil(len(rows) / step.batch_size) * len(epochs)
