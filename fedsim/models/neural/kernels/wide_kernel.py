"""The kernel for wide MLPs at small batches, where a step's cost is in passing over the weights.

It forms the gradients of a few units at a time, and steps their weights while both are in the cache.
"""

import math
from typing import Any

import numpy as np

from fedsim.models.neural.kernels.compilation import kernel
from fedsim.models.neural.kernels.lanes import helper, item, load, store, zeros
from fedsim.models.neural.kernels.mlp_kernel import Step
from fedsim.models.neural.kernels.mlp_passes import STRIDE, backpropagate
from fedsim.models.optimizers import BETA_1, BETA_2, EPSILON

MOST_ROWS = 16
UNITS = 4


@helper
def _outer_products(
    by_row: Any, width: int, count: int, unit_gradients: Any, first: int, gradient: Any
) -> None:
    """Fill `gradient` (UNITS, width) with the weight gradients of the units from `first` on.

    `by_row` (count, width) holds the layer's inputs.
    """
    like = zeros(16)
    for at in range(0, width, 16):
        a = b = c = d = like
        for row in range(count):
            values = load(like, by_row, row * width + at)
            a += values * item(unit_gradients, first * STRIDE + row)
            b += values * item(unit_gradients, (first + 1) * STRIDE + row)
            c += values * item(unit_gradients, (first + 2) * STRIDE + row)
            d += values * item(unit_gradients, (first + 3) * STRIDE + row)
        store(gradient, at, a)
        store(gradient, width + at, b)
        store(gradient, 2 * width + at, c)
        store(gradient, 3 * width + at, d)


@helper
def _step(
    step: Step, rates: Any, start: int, gradient: Any, parameters: Any, anchor: Any, state: Any
) -> None:
    """Take an optimizer step on the parameters from `start` on that `gradient` covers.

    It follows `optimizers.step`, and reads only the arrays that it needs.
    """
    single, span = np.float32, slice(start, start + len(gradient))
    weights, first, second, centre = parameters[span], state[1][span], state[2][span], anchor[span]
    mu, decay, momentum = single(step.proximal_mu), step.decays[start], single(step.momentum)
    rate, correction = rates
    if mu:
        for at in range(len(weights)):
            gradient[at] += mu * (weights[at] - centre[at])
    if step.is_decoupled:
        for at in range(len(weights)):
            weights[at] *= single(1) - single(step.rate) * decay
        decay *= single(0)
    if step.is_adam:
        for at in range(len(weights)):
            direction = gradient[at] + decay * weights[at]
            first[at] += single(1 - BETA_1) * (direction - first[at])
            second[at] = single(BETA_2) * second[at] + single(1 - BETA_2) * direction * direction
            weights[at] = _flushed(
                weights[at] - rate * first[at] / (math.sqrt(second[at]) * correction + single(EPSILON))
            )
    elif momentum:
        for at in range(len(weights)):
            first[at] = _flushed(momentum * first[at] + gradient[at] + decay * weights[at])
            weights[at] = _flushed(weights[at] - rate * first[at])
    else:
        for at in range(len(weights)):
            weights[at] = _flushed(weights[at] - rate * (gradient[at] + decay * weights[at]))


@helper
def _flushed(value: Any) -> Any:
    """Flush a tiny value to zero.

    A dead unit's weights and velocity sink to denormal numbers, which some processors crawl through.
    """
    return np.float32(0) if abs(value) < np.float32(1e-20) else value


@kernel
def epoch(
    layers: Any,
    step: Step,
    data: Any,
    order: Any,
    counter: int,
    parameters: Any,
    anchor: Any,
    state: Any,
    space: Any,
    losses: Any,
    work: Any,
) -> float:
    """Train for one epoch, as `mlp_kernel.epoch` does.

    `work` is (MOST_ROWS + UNITS, the widest layer in whole vectors).
    """
    values, unit_gradients, loss = space[0], space[2], 0.0
    by_row, gradient = work[:MOST_ROWS].reshape(-1), work[MOST_ROWS:].reshape(-1)
    for start in range(0, len(order), step.batch_size):
        tile = order[start : start + step.batch_size]
        counter = backpropagate(layers, parameters, data, tile, 1 / len(tile), counter, space, losses)
        state[0][0] += 1
        count = float(state[0][0])
        rate = step.rate / (1 - BETA_1**count) if step.is_adam else step.rate
        rates = np.float32(rate), np.float32(1 / math.sqrt(1 - BETA_2**count))
        for layer in layers:
            inputs, outputs, first = layer["inputs"], layer["outputs"], layer["first_unit"]
            width = (inputs + 15) // 16 * 16
            for other in range(inputs):
                for row in range(len(tile)):
                    by_row[np.uintp(row * width + other)] = item(values, (first + other) * STRIDE + row)
            for unit in range(0, outputs, UNITS):
                _outer_products(by_row, width, len(tile), unit_gradients, first + inputs + unit, gradient)
                for offset in range(min(UNITS, outputs - unit)):
                    of_unit = gradient[offset * width : offset * width + inputs]
                    _step(
                        step,
                        rates,
                        layer["weight"] + (unit + offset) * inputs,
                        of_unit,
                        parameters,
                        anchor,
                        state,
                    )
            if layer["bias"] >= 0:
                for unit in range(outputs):
                    gradient[unit] = 0
                    for row in range(len(tile)):
                        gradient[unit] += item(unit_gradients, (first + inputs + unit) * STRIDE + row)
                _step(step, rates, layer["bias"], gradient[:outputs], parameters, anchor, state)
        for row in range(len(tile)):
            loss += losses[row]
    return loss
