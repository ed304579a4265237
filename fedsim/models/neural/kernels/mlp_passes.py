"""The forward and backward pass of a small MLP, for numba kernels.

A tile of rows lies along the vectors: each unit has `STRIDE` numbers in the work space, so that
narrow layers waste no lanes.
"""

from typing import Any

import numpy as np

from fedsim.models.neural.kernels.lanes import (
    REGISTER,
    WIDTH,
    activate,
    helper,
    item,
    load,
    load_strided,
    store,
    total,
    totals,
    uniform,
    zeros,
)
from fedsim.tasks import cross_entropy

TILE = 128
STRIDE = TILE + 16
"""Not a power of two, so that units do not compete for the same cache sets."""
BLOCK = 5
"""Units computed at once. The work space ends in this many spare units."""
_SPAN = 2 * REGISTER
"""Rows computed at once in a product. Any that lie past the last row are never read."""

LAYER = np.dtype(
    [
        *((name, np.intp) for name in ("inputs", "outputs", "weight", "bias", "first_unit", "is_tanh")),
        ("dropout", np.float64),
    ]
)
"""`weight` and `bias` are places among the parameters (-1: no bias). `first_unit` is the first input's."""


_loss = helper(cross_entropy.in_kernel)


@helper
def product(
    parameters: Any, first: int, by_output: int, by_input: int, outputs: int, inputs: int, rows: int,
    space: Any, source: int, target: int,
) -> None:  # fmt: skip
    """Multiply the units from `source` on by a matrix, into the units from `target` on.

    The matrix starts at `first` in `parameters`, and has the strides `by_output` and `by_input`.
    """
    like, last = zeros(_SPAN), outputs - 1
    for unit in range(0, outputs, BLOCK):
        # Past the last unit, that unit is computed again.
        unit_b, unit_c = min(unit + 1, last), min(unit + 2, last)
        unit_d, unit_e = min(unit + 3, last), min(unit + 4, last)
        for row in range(0, rows, _SPAN):
            a = b = c = d = e = like
            for other in range(inputs):
                values, at = load(like, space, (source + other) * STRIDE + row), first + other * by_input
                a += values * item(parameters, at + unit * by_output)
                b += values * item(parameters, at + unit_b * by_output)
                c += values * item(parameters, at + unit_c * by_output)
                d += values * item(parameters, at + unit_d * by_output)
                e += values * item(parameters, at + unit_e * by_output)
            store(space, (target + unit) * STRIDE + row, a)
            store(space, (target + unit_b) * STRIDE + row, b)
            store(space, (target + unit_c) * STRIDE + row, c)
            store(space, (target + unit_d) * STRIDE + row, d)
            store(space, (target + unit_e) * STRIDE + row, e)


@helper
def _forward(layers: Any, parameters: Any, rows: int, values: Any, gates: Any, counter: int) -> int:
    """Fill each unit's `values` and derivatives (`gates`), and return dropout's next counter."""
    like = zeros(16)
    for index in range(len(layers)):
        layer = layers[index]
        inputs, outputs, target = layer["inputs"], layer["outputs"], layer["first_unit"] + layer["inputs"]
        product(
            parameters, layer["weight"], inputs, 1, outputs, inputs, rows, values, layer["first_unit"], target
        )
        hidden, is_tanh, rate = index < len(layers) - 1, layer["is_tanh"] != 0, layer["dropout"]
        for unit in range(outputs):
            bias = item(parameters, layer["bias"] + unit) if layer["bias"] >= 0 else np.float32(0)
            for at in range((target + unit) * STRIDE, (target + unit) * STRIDE + rows, 16):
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
    """Add one layer's weight and bias gradients, summed over the tile's rows, to `gradient`."""
    like, inputs, outputs = zeros(_SPAN), layer["inputs"], layer["outputs"]
    for unit in range(0, outputs, _SPAN // WIDTH):  # A vector holds WIDTH rows of each of several units.
        unit_at = (layer["first_unit"] + inputs + unit) * STRIDE
        for other in range(0, inputs, BLOCK):
            a = b = c = d = e = like
            for row in range(0, rows, WIDTH):
                by_unit = load_strided(like, unit_gradients, unit_at + row, STRIDE)
                at = (layer["first_unit"] + other) * STRIDE + row
                a += by_unit * load_strided(like, values, at, 0)
                b += by_unit * load_strided(like, values, at + STRIDE, 0)
                c += by_unit * load_strided(like, values, at + 2 * STRIDE, 0)
                d += by_unit * load_strided(like, values, at + 3 * STRIDE, 0)
                e += by_unit * load_strided(like, values, at + 4 * STRIDE, 0)
            sums = totals(a), totals(b), totals(c), totals(d), totals(e)
            at = layer["weight"] + unit * inputs + other
            _add_sums(gradient, at, inputs, outputs - unit, inputs - other, sums)
    if layer["bias"] >= 0:
        for unit in range(outputs):
            summed = zeros(WIDTH)
            for row in range(0, rows, WIDTH):
                summed += load(summed, unit_gradients, (layer["first_unit"] + inputs + unit) * STRIDE + row)
            gradient[layer["bias"] + unit] += total(summed)


@helper
def _add_sums(gradient: Any, at: int, stride: int, units: int, others: int, sums: Any) -> None:
    """Add `sums[other][unit]` to the block of a weight matrix that starts at `at`, within its bounds."""
    for unit in range(_SPAN // WIDTH):
        for other in range(BLOCK):
            if unit < units and other < others:
                gradient[np.uintp(at + unit * stride + other)] += sums[other][unit]


@helper
def _backward(layers: Any, parameters: Any, rows: int, gates: Any, unit_gradients: Any) -> None:
    """Propagate `unit_gradients` from the outputs back to the first hidden layer."""
    like = zeros(16)
    for index in range(len(layers) - 1, 0, -1):
        layer = layers[index]
        inputs, outputs, first = layer["inputs"], layer["outputs"], layer["first_unit"]
        product(
            parameters,
            layer["weight"],
            1,
            inputs,
            inputs,
            outputs,
            rows,
            unit_gradients,
            first + inputs,
            first,
        )
        for unit in range(first, first + inputs):
            for at in range(unit * STRIDE, unit * STRIDE + rows, 16):
                store(unit_gradients, at, load(like, unit_gradients, at) * load(like, gates, at))


@helper
def lanes_for(count: int) -> int:
    """Round a number of rows up to whole vectors of 16."""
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

    `space` is (3, units, STRIDE): each unit's value and derivative, and the gradient of `scale` x loss there.
    """
    (x, labels, weights), values, gates, unit_gradients = data, space[0], space[1], space[2]
    count, rows, features, last = len(tile), lanes_for(len(tile)), x.shape[1], layers[len(layers) - 1]
    for row in range(rows):
        at = tile[min(row, count - 1)] * features  # Spare lanes repeat the last row, with a weight of zero.
        for feature in range(features):
            values[np.uintp(feature), np.uintp(row)] = item(x, at + feature)
    counter = _forward(layers, parameters, rows, values, gates, counter)
    first = last["first_unit"] + last["inputs"]
    for row in range(rows):
        source = tile[min(row, count - 1)]
        weight = weights[source] if row < count else np.float32(0)
        losses[row] = weight * _loss(
            values, unit_gradients, first, last["outputs"], row, labels[source], weight * np.float32(scale)
        )
    _backward(layers, parameters, rows, gates, unit_gradients)
    return counter
