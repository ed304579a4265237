"""Forward and backward through a dense stack, for a block of points at a time that stays in the cache.

Blocks lie as (unit, point), so that every inner loop runs over points and is vectorised. Matrix products go
to BLAS. Each row has blocks of its own, so its bits do not depend on the rows beside it.
"""

import numpy as np
from numba import njit

from fedsim.explain.dense import RELU, TANH

BLOCK = 128
_ZERO, _ONE = np.float32(0), np.float32(1)


@njit(nogil=True, cache=True, fastmath={"reassoc", "contract"}, error_model="numpy")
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
    activations: np.ndarray,
) -> None:
    """`background` is (feature, row), `projected` its first layer; `weights` and `biases` lie end to end."""
    features, last = widths[0], len(activations) - 1
    unit_at = np.zeros(last + 2, np.int64)
    weight_at = np.zeros(last + 2, np.int64)
    for layer in range(last + 1):
        unit_at[layer + 1] = unit_at[layer] + widths[layer + 1]
        weight_at[layer + 1] = weight_at[layer] + widths[layer] * widths[layer + 1]
    samples = len(weight)
    blocks = (samples + BLOCK - 1) // BLOCK
    size = (samples + 8 * blocks - 1) // (8 * blocks) * 8
    units = np.zeros((unit_at[last], size), np.float32)
    slopes = np.zeros((unit_at[last], size), np.float32)
    gradients = np.zeros((features, size), np.float32)
    origins = np.zeros((features, size), np.float32)
    first_origins = np.zeros((widths[1], size), np.float32)
    held = np.full(size, -1, np.int64)
    alpha, share = np.zeros(size, np.float32), np.zeros(size, np.float32)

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
                        origins[j, s] = background[j, origin]
                    for h in range(widths[1]):
                        first_origins[h, s] = projected[h, origin]

            for layer in range(last):
                low, high = unit_at[layer], unit_at[layer + 1]
                matrix = weights[weight_at[layer] : weight_at[layer + 1]].reshape(high - low, widths[layer])
                if layer:
                    np.dot(matrix, units[unit_at[layer - 1] : low], units[low:high])
                for h in range(high - low):
                    unit, bias = units[low + h], biases[low + h]
                    if layer == 0:
                        end, bias = bias, _ZERO
                        for j in range(features):
                            end += matrix[h, j] * rows[row, j]
                        for s in range(size):
                            unit[s] = first_origins[h, s] + alpha[s] * (end - first_origins[h, s])
                    if activations[layer] == RELU:
                        for s in range(size):
                            unit[s] = max(unit[s] + bias, _ZERO)
                    elif activations[layer] == TANH:
                        for s in range(size):
                            unit[s] = np.tanh(unit[s] + bias)
                    else:
                        for s in range(size):
                            unit[s] += bias

            for h in range(widths[last]):
                slope = slopes[unit_at[last - 1] + h]
                readout = weights[weight_at[last] + targets[row] * widths[last] + h]
                for s in range(size):
                    slope[s] = readout * share[s]
            for layer in range(last - 1, -1, -1):
                low, high = unit_at[layer], unit_at[layer + 1]
                slope, unit = slopes[low:high].reshape(-1), units[low:high].reshape(-1)
                if activations[layer] == RELU:
                    for s in range(len(slope)):
                        slope[s] *= _ONE if unit[s] > 0 else _ZERO
                elif activations[layer] == TANH:
                    for s in range(len(slope)):
                        slope[s] *= _ONE - unit[s] * unit[s]
                matrix = weights[weight_at[layer] : weight_at[layer + 1]].reshape(high - low, widths[layer])
                np.dot(matrix.T, slopes[low:high], slopes[unit_at[layer - 1] : low] if layer else gradients)

            for j in range(features):
                total, end = _ZERO, rows[row, j]
                for s in range(size):
                    total += gradients[j, s] * (end - origins[j, s])
                values[row, j] += total
