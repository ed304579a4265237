"""Dense layers in NumPy. A row's weight gradient is an outer product, which is never formed."""

import numpy as np

from fedsim.models.neural.kernels.dropout import draw_mask
from fedsim.models.neural.kernels.layers import Layer
from fedsim.privacy.mechanism import LEAST_NORM
from fedsim.types import ArrayDict


def _powers(rows: np.ndarray, order: int) -> np.ndarray:
    if order == 2:
        return np.vecdot(rows, rows).astype(np.float64)
    return (np.abs(rows) @ np.ones(rows.shape[1], np.float32)).astype(np.float64)


class DenseLayers:
    """One pass over chunks of rows, with fixed weights. It serves one thread."""

    def __init__(self, layers: list[Layer], weights: ArrayDict) -> None:
        self._layers, self._weights = layers, weights
        self._inputs: list[np.ndarray] = []
        self._gates: list[np.ndarray] = []
        self._units: list[np.ndarray] = []  # The gradient at each layer's outputs.
        self.totals: ArrayDict = {}

    def forward(self, x: np.ndarray, masks: np.random.Generator | None) -> np.ndarray:
        """The outputs. Without `masks`, this is evaluation."""
        self._inputs, self._gates = [], []
        for layer in self._layers:
            self._inputs.append(x)
            x = x @ self._weights[layer.weight].T
            if layer.bias:
                x += self._weights[layer.bias]
            if not layer.activation:
                break
            x = np.tanh(x) if layer.activation == "tanh" else np.maximum(x, 0)
            if masks:
                gate = 1 - x * x if layer.activation == "tanh" else x > 0
                if layer.dropout:
                    mask = draw_mask(masks, x.shape, layer.dropout)
                    x, gate = x * mask, gate * mask
                self._gates.append(gate)
        return x

    def backward(self, unit_gradients: np.ndarray) -> None:
        self._units = [unit_gradients]
        for layer, gate in zip(self._layers[:0:-1], self._gates[::-1], strict=True):
            self._units.insert(0, np.dot(self._units[0], self._weights[layer.weight]) * gate)

    def input_gradients(self) -> np.ndarray:
        return np.dot(self._units[0], self._weights[self._layers[0].weight])

    def powers(self, order: int) -> np.ndarray:
        """Each row's gradient norm ** order."""
        powers, floor = np.zeros(len(self._units[0])), LEAST_NORM**order
        for layer, inputs, unit_gradients in zip(self._layers, self._inputs, self._units, strict=True):
            powers += (_powers(unit_gradients, order) + floor) * (
                _powers(inputs, order) + floor + bool(layer.bias)
            )
        return powers

    def add(self, factors: np.ndarray, kept: np.ndarray | slice) -> None:
        for layer, inputs, unit_gradients in zip(self._layers, self._inputs, self._units, strict=True):
            parts = {layer.weight: (unit_gradients[kept] * factors[kept, None]).T @ inputs[kept]}
            if layer.bias:
                parts[layer.bias] = factors[kept] @ unit_gradients[kept]
            for name, part in parts.items():
                self.totals[name] = self.totals[name] + part if name in self.totals else part
