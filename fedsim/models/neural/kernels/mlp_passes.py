"""The forward and backward pass of a small MLP, for numba kernels.

A tile of rows lies along the vectors: each unit has one line of `LINE` numbers in the work space, so that
narrow layers waste no lanes.
"""

from typing import Any

import numpy as np

from fedsim.models.neural.kernels.lanes import activate, helper, item, load, store, total, uniform, zeros
from fedsim.tasks import cross_entropy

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


_loss = helper(cross_entropy.in_kernel)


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
def add_gradient(layer: Any, rows: int, values: Any, unit_gradients: Any, gradient: Any) -> None:
    like, inputs, outputs = zeros(8), layer["inputs"], layer["outputs"]
    for unit in range(0, outputs, 2):
        unit_at = (layer["line"] + inputs + unit) * LINE
        for other in range(0, inputs, BLOCK):
            a = b = c = d = e = f = g = h = i = j = like
            for row in range(0, rows, 8):
                upper = load(like, unit_gradients, unit_at + row)
                lower = load(like, unit_gradients, unit_at + LINE + row)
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
                a += load(like, unit_gradients, (layer["line"] + inputs + unit) * LINE + row)
            gradient[layer["bias"] + unit] += total(a)


@helper
def _add_sums(gradient: Any, at: int, count: int, sums: Any) -> None:
    for index in range(BLOCK):
        if index < count:
            gradient[np.uintp(at + index)] += sums[index]


@helper
def _backward(layers: Any, parameters: Any, rows: int, gates: Any, unit_gradients: Any) -> None:
    like = zeros(16)
    for index in range(len(layers) - 1, 0, -1):
        layer = layers[index]
        inputs, outputs, line = layer["inputs"], layer["outputs"], layer["line"]
        _product(
            parameters, layer["weight"], 1, inputs, inputs, outputs, rows, unit_gradients, line + inputs, line
        )
        for unit in range(line, line + inputs):
            for at in range(unit * LINE, unit * LINE + rows, 16):
                store(unit_gradients, at, load(like, unit_gradients, at) * load(like, gates, at))


@helper
def lanes_for(count: int) -> int:
    return (count + 15) // 16 * 16


@helper
def backpropagate(
    layers: Any,
    parameters: Any,
    data: Any,
    tile: Any,
    scale: float,
    counter: int,
    space: Any,
    losses: Any,
) -> int:
    """Pass the rows numbered in `tile` forward and back. `counter` seeds dropout; its next value is returned.

    `space` is (3, lines, LINE): each unit's value, its derivative, and the gradient of `scale` x loss there.
    """
    (x, labels, weights), values, gates, unit_gradients = data, space[0], space[1], space[2]
    count, rows, features, last = len(tile), lanes_for(len(tile)), x.shape[1], layers[len(layers) - 1]
    for row in range(rows):
        at = tile[min(row, count - 1)] * features  # Spare lanes repeat the last row, with a weight of zero.
        for feature in range(features):
            values[np.uintp(feature), np.uintp(row)] = item(x, at + feature)
    counter = _forward(layers, parameters, rows, values, gates, counter)
    first = last["line"] + last["inputs"]
    for row in range(rows):
        source = tile[min(row, count - 1)]
        weight = weights[source] if row < count else np.float32(0)
        losses[row] = weight * _loss(
            values, unit_gradients, first, last["outputs"], row, labels[source], weight * np.float32(scale)
        )
    _backward(layers, parameters, rows, gates, unit_gradients)
    return counter
