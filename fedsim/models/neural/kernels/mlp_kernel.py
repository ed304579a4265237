"""Kernels for small MLPs: a whole epoch without privacy, and the two halves of a clipped sum."""

import math
from typing import Any, NamedTuple

import numpy as np

from fedsim.models.neural.kernels.compilation import kernel
from fedsim.models.neural.kernels.lanes import helper, load, store, zeros
from fedsim.models.neural.kernels.mlp_passes import STRIDE, TILE, add_gradient, backpropagate, lanes_for
from fedsim.models.optimizers import BETA_1, BETA_2, EPSILON
from fedsim.privacy.mechanism import LEAST_NORM


class Step(NamedTuple):
    """The optimizer's settings, as the kernels take them."""

    batch_size: int
    is_adam: bool
    is_decoupled: bool
    """Weight decay shrinks the parameters, as in AdamW, and is no part of the gradient."""
    rate: float
    momentum: float
    decays: np.ndarray
    """Each parameter's weight decay."""
    proximal_mu: float
    correction: np.ndarray
    """Added to each gradient, if it is not empty; `total` then sums the gradients before that."""
    total: np.ndarray


@helper
def _update(
    step: Step, count: int, parameters: Any, anchor: Any, gradient: Any, first: Any, second: Any
) -> None:
    """Add the proximal term and take a step, as `optimizers.step` does. It zeroes `gradient`."""
    single = np.float32
    mu, decays, momentum = single(step.proximal_mu), step.decays, single(step.momentum)
    added, total = step.correction, step.total
    for at in range(len(added)):
        total[at] += gradient[at] + mu * (parameters[at] - anchor[at])
        gradient[at] += added[at]
    if step.is_decoupled:
        for at in range(len(parameters)):
            gradient[at] += mu * (parameters[at] - anchor[at])
            parameters[at] *= single(1) - single(step.rate) * decays[at]
    else:
        for at in range(len(parameters)):
            gradient[at] += mu * (parameters[at] - anchor[at]) + decays[at] * parameters[at]
    if step.is_adam:
        rate = single(step.rate / (1 - BETA_1 ** float(count)))
        correction = single(1 / math.sqrt(1 - BETA_2 ** float(count)))
        for at in range(len(parameters)):
            direction = gradient[at]
            mean = first[at] + single(1 - BETA_1) * (direction - first[at])
            square = single(BETA_2) * second[at] + single(1 - BETA_2) * direction * direction
            first[at], second[at] = mean, square
            parameters[at] -= rate * mean / (math.sqrt(square) * correction + single(EPSILON))
    else:
        for at in range(len(parameters)):
            first[at] = momentum * first[at] + gradient[at]
            parameters[at] -= single(step.rate) * first[at]
    for at in range(len(parameters)):
        gradient[at] = 0
        # Weight decay drives a dead unit's weights to denormal numbers, which some processors crawl through.
        parameters[at] = single(0) if abs(parameters[at]) < single(1e-20) else parameters[at]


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
    gradient: Any,
) -> float:
    """Step `parameters` and `state` through the rows in `order`; return the sum of their weighted losses."""
    steps, first, second = state
    loss = 0.0
    for start in range(0, len(order), step.batch_size):
        end = min(start + step.batch_size, len(order))
        for at in range(start, end, TILE):
            tile = order[at : min(at + TILE, end)]
            counter = backpropagate(layers, parameters, data, tile, 1 / (end - start), counter, space, losses)
            for index in range(len(layers)):
                add_gradient(layers[index], lanes_for(len(tile)), space[0], space[2], gradient)
            for row in range(len(tile)):
                loss += losses[row]
        steps[0] += 1
        _update(step, steps[0], parameters, anchor, gradient, first, second)
    return loss


@helper
def _powers(space: Any, first: int, count: int, row: int, order: int) -> Any:
    """Sum |value| ** order over `count` units from `first` on, for 16 rows from `row` on."""
    like = powers = zeros(16)
    for unit in range(first, first + count):
        value = load(like, space, unit * STRIDE + row)
        powers += value * value if order == 2 else max(value, 0 - value)
    return powers


@kernel
def measure(
    layers: Any,
    parameters: Any,
    data: Any,
    tile: Any,
    counter: int,
    space: Any,
    losses: Any,
    order: int,
    powers: Any,
) -> int:
    """Backpropagate a tile, and store each row's gradient norm ** order in `powers`."""
    floor = np.float32(LEAST_NORM**order)
    counter = backpropagate(layers, parameters, data, tile, 1.0, counter, space, losses)
    for row in range(0, len(tile), 16):
        power = zeros(16)
        for index in range(len(layers)):
            layer = layers[index]
            inputs = _powers(space[0], layer["first_unit"], layer["inputs"], row, order)
            unit_gradients = _powers(
                space[2], layer["first_unit"] + layer["inputs"], layer["outputs"], row, order
            )
            power += (unit_gradients + floor) * (inputs + floor + (1 if layer["bias"] >= 0 else 0))
        store(powers, row, power)
    return counter


@kernel
def add_scaled(layers: Any, space: Any, factors: Any, count: int, gradient: Any) -> None:
    """After `measure`, add each row's gradient times its factor. `factors` has an entry for every lane."""
    like, values, unit_gradients, rows = zeros(16), space[0], space[2], lanes_for(count)
    for row in range(rows):
        if row >= count or factors[row] == 0:  # Zero times NaN would spoil the other rows' sum.
            factors[row] = 0
            for unit in range(len(values)):
                values[unit, row] = unit_gradients[unit, row] = 0
    for unit in range(len(unit_gradients)):
        for row in range(0, rows, 16):
            at = unit * STRIDE + row
            store(unit_gradients, at, load(like, unit_gradients, at) * load(like, factors, row))
    for index in range(len(layers)):
        add_gradient(layers[index], rows, values, unit_gradients, gradient)
