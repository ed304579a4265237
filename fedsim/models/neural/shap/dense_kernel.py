"""Forward and backward through a dense stack, for a tile of points at a time that stays in the cache.

Tiles lie as in the training kernels, with the points along the vectors. Each row has tiles of its own, so its
bits do not depend on the rows beside it.
"""

import numpy as np

from fedsim.models.neural.kernels.compilation import kernel
from fedsim.models.neural.kernels.lanes import activate, item, load, store, total, zeros
from fedsim.models.neural.kernels.mlp_passes import STRIDE, TILE, lanes_for, product
from fedsim.models.neural.kernels.scratch import zeroed_scratch

TANH = 2
"""Among the `activations`, where 0 is none and 1 is ReLU."""


def work_space(widths: np.ndarray) -> tuple[np.ndarray, ...]:
    """Give the last five arguments of `add_values`. Making them here shortens its compilation."""
    values, gradients = zeroed_scratch("shap units", 2, widths[:-1].sum(), STRIDE)
    first_origins = zeroed_scratch("shap origins", widths[1], STRIDE)
    return values, gradients, first_origins, np.zeros((2, TILE), np.float32), np.full(TILE, -1, np.int64)


@kernel
def add_values(
    values: np.ndarray,
    rows: np.ndarray,
    targets: np.ndarray,
    start: np.ndarray,
    along: np.ndarray,
    weight: np.ndarray,
    background: np.ndarray,
    projected_rows: np.ndarray,
    projected_background: np.ndarray,
    widths: np.ndarray,
    weights: np.ndarray,
    biases: np.ndarray,
    activations: np.ndarray,
    units: np.ndarray,
    gradients: np.ndarray,
    first_origins: np.ndarray,
    by_point: np.ndarray,
    held: np.ndarray,
) -> None:
    """Add each row's expected gradients through a stack of dense layers to `values`.

    The `projected` arrays are after the first layer's weights and biases; `weights` and `biases` lie end to
    end. `units` holds the paths' origins and then each hidden layer, `gradients` the gradients with respect
    to the same, and `held` the background row that each point was last filled from.
    """
    features, hidden, samples, like = widths[0], len(activations) - 1, len(weight), zeros(16)
    alpha, share = by_point[0], by_point[1]
    for left in range(0, samples, TILE):
        count = min(TILE, samples - left)
        points = lanes_for(count)
        for point in range(points):
            share[point] = weight[left + point] if point < count else 0
        for row in range(len(rows)):
            for point in range(points):
                sample = left + min(point, count - 1)  # Spare lanes repeat the last point, with no weight.
                alpha[point], origin = along[row, sample], start[row, sample]
                if held[point] != origin:
                    held[point] = origin
                    for feature in range(features):
                        units[feature, point] = background[origin, feature]
                    for unit in range(widths[1]):
                        first_origins[unit, point] = projected_background[origin, unit]

            low, matrix = 0, 0
            for layer in range(hidden):
                below, width, activation = widths[layer], widths[layer + 1], activations[layer]
                if layer:
                    product(weights, matrix, below, 1, width, below, points, units, low, low + below)
                low, matrix = low + below, matrix + width * below
                for unit in range(width):
                    bias = item(biases, low + unit - features) if layer else projected_rows[row, unit]
                    for point in range(0, points, 16):
                        at = (low + unit) * STRIDE + point
                        if layer:
                            value = load(like, units, at) + bias
                        else:
                            first = load(like, first_origins, unit * STRIDE + point)
                            value = first + load(like, alpha, point) * (bias - first)
                        store(units, at, activate(value, activation == TANH)[0] if activation else value)

            readout = matrix + targets[row] * widths[hidden]
            for layer in range(hidden - 1, -1, -1):
                below, width, activation = widths[layer], widths[layer + 1], activations[layer]
                for unit in range(width):
                    for point in range(0, points, 16):
                        at = (low + unit) * STRIDE + point
                        if layer == hidden - 1:
                            gradient = load(like, share, point) * item(weights, readout + unit)
                        else:
                            gradient = load(like, gradients, at)
                        value = load(like, units, at)
                        if activation:
                            gradient = gradient * (1 - value * value if activation == TANH else value > 0)
                        store(gradients, at, gradient)
                low, matrix = low - below, matrix - width * below
                product(weights, matrix, 1, below, below, width, points, gradients, low + below, low)

            for feature in range(features):
                summed, end = like, rows[row, feature]
                for at in range(feature * STRIDE, feature * STRIDE + points, 16):
                    summed += load(like, gradients, at) * (end - load(like, units, at))
                values[row, feature] += total(summed)
