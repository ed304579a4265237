"""A whole epoch of a small MLP in one kernel: forward, dropout, loss, backward and optimizer.

A tile of rows lies along the vectors: each unit has one line of `LINE` numbers in the work space, so that
narrow layers waste no lanes.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from fedsim.training.fast.lanes import activate, helper, item, kernel, load, store, total, uniform, zeros
from fedsim.training.optimizers import BETA_1, BETA_2, EPSILON

TILE = 128
LINE = TILE + 16
"""Not a power of two, so that lines do not compete for the same cache sets."""
BLOCK = 5
"""Units computed at once. The work space ends in this many spare lines."""

LAYER = np.dtype(
    [
        *((name, np.intp) for name in ("inputs", "outputs", "weight", "bias", "line", "is_tanh")),
        ("dropout", np.float64),
    ]
)
"""`weight` and `bias` are places among the parameters (-1: no bias). `line` is that of the first input."""


class Step(NamedTuple):
    batch_size: int
    is_adam: bool
    rate: float
    momentum: float
    weight_decay: float
    proximal_mu: float


@helper
def _product(
    parameters: Any, first: int, by_output: int, by_input: int, outputs: int, inputs: int, rows: int,
    lines: Any, source: int, target: int,
) -> None:  # fmt: skip
    """Lines from `target` on = a matrix in `parameters`, with the given strides, x lines from `source` on."""
    like, last = zeros(16), outputs - 1
    for unit in range(0, outputs, BLOCK):
        # Past the last unit, that unit is computed again.
        unit_b, unit_c = min(unit + 1, last), min(unit + 2, last)
        unit_d, unit_e = min(unit + 3, last), min(unit + 4, last)
        for row in range(0, rows, 16):
            a = b = c = d = e = like
            for other in range(inputs):
                values, at = load(like, lines, (source + other) * LINE + row), first + other * by_input
                a += values * item(parameters, at + unit * by_output)
                b += values * item(parameters, at + unit_b * by_output)
                c += values * item(parameters, at + unit_c * by_output)
                d += values * item(parameters, at + unit_d * by_output)
                e += values * item(parameters, at + unit_e * by_output)
            store(lines, (target + unit) * LINE + row, a)
            store(lines, (target + unit_b) * LINE + row, b)
            store(lines, (target + unit_c) * LINE + row, c)
            store(lines, (target + unit_d) * LINE + row, d)
            store(lines, (target + unit_e) * LINE + row, e)


@helper
def _forward(layers: Any, parameters: Any, rows: int, values: Any, gates: Any, counter: int) -> int:
    like = zeros(16)
    for index in range(len(layers)):
        layer = layers[index]
        inputs, outputs, target = layer["inputs"], layer["outputs"], layer["line"] + layer["inputs"]
        _product(parameters, layer["weight"], inputs, 1, outputs, inputs, rows, values, layer["line"], target)
        hidden, is_tanh, rate = index < len(layers) - 1, layer["is_tanh"] != 0, layer["dropout"]
        for unit in range(outputs):
            bias = item(parameters, layer["bias"] + unit) if layer["bias"] >= 0 else np.float32(0)
            for at in range((target + unit) * LINE, (target + unit) * LINE + rows, 16):
                value = load(like, values, at) + bias
                if hidden:
                    value, gate = activate(value, is_tanh)
                    if rate:
                        mask = (uniform(like, counter) > rate) * (1 / (1 - rate))
                        value, gate, counter = value * mask, gate * mask, counter + 16
                    store(gates, at, gate)
                store(values, at, value)
    return counter


@helper
def _loss(logits: Any, slopes: Any, row: int, label: int, weight: float) -> float:
    """One row's cross-entropy. Its gradient, times `weight`, goes to `slopes`."""
    if len(logits) == 1:
        sign = np.float32(1 - 2 * label)
        margin = sign * logits[0, row]
        small = math.exp(-abs(margin))
        slopes[0, row] = sign * weight * (small if margin < 0 else np.float32(1)) / (np.float32(1) + small)
        return (0 if margin < 0 else margin) + math.log(np.float32(1) + small)
    largest, mass = logits[0, row], np.float32(0)
    for unit in range(len(logits)):
        largest = logits[unit, row] if logits[unit, row] > largest else largest
    for unit in range(len(logits)):
        slopes[unit, row] = math.exp(logits[unit, row] - largest)
        mass += slopes[unit, row]
    for unit in range(len(logits)):
        slopes[unit, row] = weight * (slopes[unit, row] / mass - np.float32(unit == label))
    return math.log(mass) + (largest - logits[label, row])


@helper
def _add_gradient(layer: Any, rows: int, values: Any, slopes: Any, gradient: Any) -> None:
    like, inputs, outputs = zeros(8), layer["inputs"], layer["outputs"]
    for unit in range(0, outputs, 2):
        slope_at = (layer["line"] + inputs + unit) * LINE
        for other in range(0, inputs, BLOCK):
            a = b = c = d = e = f = g = h = i = j = like
            for row in range(0, rows, 8):
                upper, lower = load(like, slopes, slope_at + row), load(like, slopes, slope_at + LINE + row)
                at = (layer["line"] + other) * LINE + row
                value = load(like, values, at)
                a, f = a + upper * value, f + lower * value
                value = load(like, values, at + LINE)
                b, g = b + upper * value, g + lower * value
                value = load(like, values, at + 2 * LINE)
                c, h = c + upper * value, h + lower * value
                value = load(like, values, at + 3 * LINE)
                d, i = d + upper * value, i + lower * value
                value = load(like, values, at + 4 * LINE)
                e, j = e + upper * value, j + lower * value
            at, count = layer["weight"] + unit * inputs + other, inputs - other
            _add_sums(gradient, at, count, (total(a), total(b), total(c), total(d), total(e)))
            if unit + 1 < outputs:
                _add_sums(gradient, at + inputs, count, (total(f), total(g), total(h), total(i), total(j)))
    if layer["bias"] >= 0:
        for unit in range(outputs):
            a = like
            for row in range(0, rows, 8):
                a += load(like, slopes, (layer["line"] + inputs + unit) * LINE + row)
            gradient[layer["bias"] + unit] += total(a)


@helper
def _add_sums(gradient: Any, at: int, count: int, sums: Any) -> None:
    for index in range(BLOCK):
        if index < count:
            gradient[np.uintp(at + index)] += sums[index]


@helper
def _backward(
    layers: Any, parameters: Any, rows: int, values: Any, gates: Any, slopes: Any, gradient: Any
) -> None:
    like = zeros(16)
    for index in range(len(layers) - 1, -1, -1):
        layer = layers[index]
        _add_gradient(layer, rows, values, slopes, gradient)
        if index:
            inputs, outputs, line = layer["inputs"], layer["outputs"], layer["line"]
            _product(
                parameters, layer["weight"], 1, inputs, inputs, outputs, rows, slopes, line + inputs, line
            )
            for unit in range(line, line + inputs):
                for at in range(unit * LINE, unit * LINE + rows, 16):
                    store(slopes, at, load(like, slopes, at) * load(like, gates, at))


@helper
def _update(
    step: Step, count: int, parameters: Any, anchor: Any, gradient: Any, first: Any, second: Any
) -> None:
    """`optimizers.step`, after the proximal term. It leaves `gradient` at zero."""
    single = np.float32
    mu, decay, momentum = single(step.proximal_mu), single(step.weight_decay), single(step.momentum)
    for at in range(len(parameters)):
        gradient[at] += mu * (parameters[at] - anchor[at]) + decay * parameters[at]
    if step.is_adam:
        rate = single(step.rate / (1 - BETA_1 ** float(count)))
        correction = single(1 / math.sqrt(1 - BETA_2 ** float(count)))
        for at in range(len(parameters)):
            slope = gradient[at]
            mean = first[at] + single(1 - BETA_1) * (slope - first[at])
            square = single(BETA_2) * second[at] + single(1 - BETA_2) * slope * slope
            first[at], second[at] = mean, square
            parameters[at] -= rate * mean / (math.sqrt(square) * correction + single(EPSILON))
    else:
        for at in range(len(parameters)):
            first[at] = momentum * first[at] + gradient[at]
            parameters[at] -= single(step.rate) * first[at]
    for at in range(len(parameters)):
        gradient[at] = 0


@kernel
def epoch(
    layers: Any,
    step: Step,
    data: tuple[Any, Any, Any],
    order: Any,
    counter: int,
    parameters: Any,
    anchor: Any,
    state: tuple[Any, Any, Any],
    space: Any,
    gradient: Any,
) -> float:
    """Step `parameters` and `state` through the rows in `order`; return the sum of their weighted losses.

    `counter` seeds dropout. `space` is (3, lines, LINE), and `gradient` starts at zero.
    """
    (x, labels, weights), (steps, first, second) = data, state
    values, gates, slopes = space[0], space[1], space[2]
    last = layers[len(layers) - 1]
    outputs = slice(last["line"] + last["inputs"], last["line"] + last["inputs"] + last["outputs"])
    logits, logit_slopes, features = values[outputs], slopes[outputs], x.shape[1]
    loss = 0.0
    for start in range(0, len(order), step.batch_size):
        end = min(start + step.batch_size, len(order))
        for tile in range(start, end, TILE):
            count = min(TILE, end - tile)
            rows = (count + 15) // 16 * 16
            for row in range(rows):
                # Spare lanes repeat the last row, with a weight of zero.
                at = order[tile + min(row, count - 1)] * features
                for feature in range(features):
                    values[np.uintp(feature), np.uintp(row)] = item(x, at + feature)
            counter = _forward(layers, parameters, rows, values, gates, counter)
            for row in range(rows):
                source = order[tile + min(row, count - 1)]
                weight = weights[source] if row < count else np.float32(0)
                loss += weight * _loss(
                    logits, logit_slopes, row, labels[source], weight / np.float32(end - start)
                )
            _backward(layers, parameters, rows, values, gates, slopes, gradient)
        steps[0] += 1
        _update(step, steps[0], parameters, anchor, gradient, first, second)
    return loss
