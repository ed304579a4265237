"""Forward and backward through a dense stack, for a block of points at a time that stays in the cache.

Blocks lie as (unit, point), so that every inner loop runs over points and is vectorised. Matrix products go
to BLAS. Each row has blocks of its own, so its bits do not depend on the rows beside it.
"""

from functools import partial

import numpy as np

from fedsim.models.neural.kernels.compilation import kernel
from fedsim.models.neural.kernels.lanes import activate, load, store, zeros

BLOCK = 256
_ZERO = np.float32(0)


def scratch(widths: np.ndarray, samples: int) -> tuple[np.ndarray, ...]:
    """Allocate the last five arguments of `add_values`. Doing so here shortens its compilation."""
    blocks = -(-samples // BLOCK)
    size = -(-samples // (16 * blocks)) * 16
    heights = (widths[:-1].sum(), widths[:-1].sum(), widths[1], 2)
    return *(np.zeros((height, size), np.float32) for height in heights), np.full(size, -1, np.int64)


@partial(kernel, fastmath={"reassoc", "contract"})
def add_values(
    values: np.ndarray,
    rows: np.ndarray,
    targets: np.ndarray,
    start: np.ndarray,
    along: np.ndarray,
    weight: np.ndarray,
    background: np.ndarray,
    projected: np.ndarray,
    widths: np.ndarray,
    weights: np.ndarray,
    biases: np.ndarray,
    relus: np.ndarray,
    tanhs: np.ndarray,
    units: np.ndarray,
    gradients: np.ndarray,
    first_origins: np.ndarray,
    by_point: np.ndarray,
    held: np.ndarray,
) -> None:
    """Add each row's expected gradients through a stack of dense layers to `values`.

    `projected` is the background after the first layer; `weights` and `biases` lie end to end.

    `units` holds the paths' origins and then each hidden layer, `gradients` the gradients with respect to the
    same, and `held` the background row that each column was last filled from.
    """
    features, hidden, size, samples = widths[0], len(relus) - 1, len(held), len(weight)
    alpha, share, like = by_point[0], by_point[1], zeros(16)
    for left in range(0, samples, size):
        count = min(size, samples - left)
        for s in range(size):
            share[s] = weight[left + s] if s < count else _ZERO
        for row in range(len(rows)):
            for s in range(count):
                alpha[s] = along[row, left + s]
                origin = start[row, left + s]
                if held[s] != origin:
                    held[s] = origin
                    for j in range(features):
                        units[j, s] = background[origin, j]
                    for h in range(widths[1]):
                        first_origins[h, s] = projected[origin, h]

            low, at = 0, 0
            for layer in range(hidden):
                below, width = widths[layer], widths[layer + 1]
                matrix = weights[at : at + width * below].reshape(width, below)
                low, at = low + below, at + width * below
                if layer:
                    np.dot(matrix, units[low - below : low], units[low : low + width])
                least = _ZERO if relus[layer] else np.float32(-np.inf)
                for h in range(width):
                    unit, bias = units[low + h], biases[low + h - features]
                    if layer:
                        for s in range(size):
                            z = unit[s] + bias
                            unit[s] = z if z > least else least
                    else:
                        origins = first_origins[h]
                        for j in range(features):
                            bias += matrix[h, j] * rows[row, j]
                        for s in range(size):
                            z = origins[s] + alpha[s] * (bias - origins[s])
                            unit[s] = z if z > least else least
                if tanhs[layer]:
                    for place in range(low * size, (low + width) * size, 16):
                        store(units, place, activate(load(like, units, place), True)[0])

            for h in range(widths[hidden]):
                gradient, readout = gradients[low + h], weights[at + targets[row] * widths[hidden] + h]
                for s in range(size):
                    gradient[s] = readout * share[s]
            for layer in range(hidden - 1, -1, -1):
                below, width = widths[layer], widths[layer + 1]
                if relus[layer]:
                    for h in range(low, low + width):
                        gradient, unit = gradients[h], units[h]
                        for s in range(size):
                            gradient[s] *= np.float32(unit[s] > 0)
                elif tanhs[layer]:
                    for place in range(low * size, (low + width) * size, 16):
                        tanh = load(like, units, place)
                        store(gradients, place, load(like, gradients, place) * (1 - tanh * tanh))
                matrix = weights[at - width * below : at].reshape(width, below)
                np.dot(matrix.T, gradients[low : low + width], gradients[low - below : low])
                low, at = low - below, at - width * below

            for j in range(features):
                total, end, gradient, unit = _ZERO, rows[row, j], gradients[j], units[j]
                for s in range(size):
                    total += gradient[s] * (end - unit[s])
                values[row, j] += total
