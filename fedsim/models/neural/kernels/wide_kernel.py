"""The kernel for wide MLPs at small batches, where a step's cost is in passing over the weights.

It forms the gradients of a few units at a time, and steps their weights while both are in the cache.
"""

import math
from typing import Any

import numpy as np

from fedsim.models.neural.kernels.compilation import kernel
from fedsim.models.neural.kernels.lanes import helper, item, load, store, zeros
from fedsim.models.neural.kernels.mlp_kernel import Step
from fedsim.models.neural.kernels.mlp_passes import LINE, backpropagate
from fedsim.models.optimizers import BETA_1, BETA_2, EPSILON

MOST_ROWS = 16
UNITS = 4


@helper
def _outer_products(
    by_row: Any, width: int, count: int, unit_gradients: Any, first: int, gradient: Any
) -> None:
    """`gradient` (UNITS, width) = the lines from `first` on, times `by_row` (count, width)."""
    like = zeros(16)
    for at in range(0, width, 16):
        a = b = c = d = like
        for row in range(count):
            values = load(like, by_row, row * width + at)
            a += values * item(unit_gradients, first * LINE + row)
            b += values * item(unit_gradients, (first + 1) * LINE + row)
            c += values * item(unit_gradients, (first + 2) * LINE + row)
            d += values * item(unit_gradients, (first + 3) * LINE + row)
        store(gradient, at, a)
        store(gradient, width + at, b)
        store(gradient, 2 * width + at, c)
        store(gradient, 3 * width + at, d)


@helper
def _step(
    step: Step, rates: Any, start: int, gradient: Any, parameters: Any, anchor: Any, state: Any
) -> None:
    """`optimizers.step` on as many parameters from `start` on. It reads only the arrays that it needs."""
    single, span = np.float32, slice(start, start + len(gradient))
    own, first, second, centre = parameters[span], state[1][span], state[2][span], anchor[span]
    mu, decay, momentum = single(step.proximal_mu), step.decays[start], single(step.momentum)
    rate, correction = rates
    if mu:
        for at in range(len(own)):
            gradient[at] += mu * (own[at] - centre[at])
    if step.is_adam:
        for at in range(len(own)):
            whole = gradient[at] + decay * own[at]
            first[at] += single(1 - BETA_1) * (whole - first[at])
            second[at] = single(BETA_2) * second[at] + single(1 - BETA_2) * whole * whole
            own[at] = _flushed(
                own[at] - rate * first[at] / (math.sqrt(second[at]) * correction + single(EPSILON))
            )
    elif momentum:
        for at in range(len(own)):
            first[at] = _flushed(momentum * first[at] + gradient[at] + decay * own[at])
            own[at] = _flushed(own[at] - rate * first[at])
    else:
        for at in range(len(own)):
            own[at] = _flushed(own[at] - rate * (gradient[at] + decay * own[at]))


@helper
def _flushed(value: Any) -> Any:
    """A dead unit's weights and velocity sink to denormal numbers, which some processors crawl through."""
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
    """As `mlp_kernel.epoch`. `work` has MOST_ROWS + UNITS lines, as long as any layer in whole vectors."""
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
            inputs, outputs, line = layer["inputs"], layer["outputs"], layer["line"]
            width = (inputs + 15) // 16 * 16
            for other in range(inputs):
                for row in range(len(tile)):
                    by_row[np.uintp(row * width + other)] = item(values, (line + other) * LINE + row)
            for unit in range(0, outputs, UNITS):
                _outer_products(by_row, width, len(tile), unit_gradients, line + inputs + unit, gradient)
                for each in range(min(UNITS, outputs - unit)):
                    own = gradient[each * width : each * width + inputs]
                    _step(
                        step, rates, layer["weight"] + (unit + each) * inputs, own, parameters, anchor, state
                    )
            if layer["bias"] >= 0:
                for unit in range(outputs):
                    gradient[unit] = 0
                    for row in range(len(tile)):
                        gradient[unit] += item(unit_gradients, (line + inputs + unit) * LINE + row)
                _step(step, rates, layer["bias"], gradient[:outputs], parameters, anchor, state)
        for row in range(len(tile)):
            loss += losses[row]
    return loss
