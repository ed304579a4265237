"""Convolution, 2 x 2 max-pooling and activation in one pass, forward and backward, on channels-last rows.

Only the winner of each pool has a gradient, and ReLU and dropout silence most winners, so the backward pass
visits those that are left. Each example has a row of its own in every buffer, and reads no other.
Rows of maps end in spare zeros, for the vectors that overhang their last pixel.
"""

from typing import Any, NamedTuple

import numpy as np

from fedsim.models.neural.kernels.compilation import kernel
from fedsim.models.neural.kernels.lanes import (
    REGISTER,
    WIDTH,
    activate,
    add_to,
    helper,
    item,
    load,
    store,
    total,
    zeros,
)

PIECES_AT_ONCE = 5
BLOCK = 2 * REGISTER
"""Channels that are convolved together. The first block is wide where one register would be left over."""
_WIDE_BLOCK = BLOCK + REGISTER


class Geometry(NamedTuple):
    """Where things lie in a row of input maps, and in a row of output maps."""

    channels: int
    right: int
    """The distance to the next pixel."""
    down: int
    """The distance to the pixel below."""
    is_tanh: bool
    corners: np.ndarray
    """For each pool, where its first patch starts."""
    targets: np.ndarray
    """For each pool, where its output goes."""
    taps: np.ndarray
    """For each of a filter's weights, its place in the patch; then -1."""
    pieces: np.ndarray
    """A patch cut into vectors: where each starts. The last one of a pixel row may overhang."""
    inside: np.ndarray
    """(pieces, WIDTH): 1 where a piece lies in the patch, and 0 where it overhangs."""


@helper
def _add_tap(sums: Any, weights: Any, geometry: Geometry, maps: Any, at: int) -> tuple[Any, Any, Any, Any]:
    """Add one weight's products to a pool's four convolutions, for a block of channels."""
    a, b, c, d = sums
    return (
        a + weights * item(maps, at),
        b + weights * item(maps, at + geometry.right),
        c + weights * item(maps, at + geometry.down),
        d + weights * item(maps, at + geometry.down + geometry.right),
    )


@helper
def _largest(sums: Any, geometry: Geometry) -> tuple[Any, Any]:
    """Give the largest of a pool's four convolutions, and its patch's offset."""
    (a, b, c, d), right, down = sums, geometry.right, geometry.down
    upper, lower = max(a, b), max(c, d)
    is_lower = lower > upper  # As in torch, the first of equals wins.
    return max(upper, lower), (1 - is_lower) * (b > a) * right + is_lower * ((d > c) * right + down)


@helper
def _channels(
    like: Any,
    first: int,
    geometry: Geometry,
    maps: Any,
    filters: Any,
    keep: Any,
    out: Any,
    gates: Any,
    winners: Any,
) -> None:
    """Convolve, pool and activate one example's block of channels from `first` on."""
    stride, learning = filters.shape[1], len(gates) > 0
    scale, block = load(like, keep, first), filters.ravel()[first * len(filters) :]
    corners, taps = geometry.corners, geometry.taps
    bias = load(like, block, (len(taps) - 1) * len(like))

    def finish(pool: int, sums: Any) -> None:
        largest, winner = _largest(sums, geometry)
        value, derivative = activate(largest, geometry.is_tanh)
        # Lanes past the last channel hold zeros, so adding leaves the next pixel as it is.
        add_to(out, item(geometry.targets, pool) + first, value * scale)
        if learning:
            store(gates, pool * stride + first, derivative * scale)
            store(winners, pool * stride + first, winner + item(corners, pool))

    # Sums in only four registers would wait for each other, so a narrow block takes two pools at once.
    in_pairs, last = len(like) == REGISTER, len(corners) - 1
    for pool in range(0, len(corners), 2 if in_pairs else 1):
        corner, next_corner = item(corners, pool), item(corners, min(pool + 1, last))
        sums = next_sums = (bias, bias, bias, bias)
        tap = np.intp(0)
        while item(taps, tap) >= 0:  # LLVM would unroll a counted loop, and run out of registers.
            weights = load(like, block, tap * len(like))
            sums = _add_tap(sums, weights, geometry, maps, corner + item(taps, tap))
            if in_pairs:
                next_sums = _add_tap(next_sums, weights, geometry, maps, next_corner + item(taps, tap))
            tap += 1
        finish(pool, sums)
        if in_pairs and pool < last:
            finish(pool + 1, next_sums)


@kernel
def forward(
    geometry: Geometry, maps: Any, filters: Any, keep: Any, out: Any, gates: Any, winners: Any
) -> None:
    """Convolve, max-pool and activate each row's maps.

    `filters` holds a (taps + 1, channels) matrix for each block, bias last; `keep` is the dropout mask.

    Fills `out`, and for `backward` the `gates` (derivatives) and `winners`, unless they have no columns.
    """
    for row in range(len(maps)):
        result = out[row]
        for index in range(len(result)):
            result[index] = 0
        buffers = (geometry, maps[row], filters, keep[row], result, gates[row], winners[row])
        first, channels = np.intp(0), filters.shape[1]
        if channels == REGISTER:
            _channels(zeros(REGISTER), first, *buffers)
            continue
        if channels % BLOCK:
            _channels(zeros(_WIDE_BLOCK), first, *buffers)
            first += _WIDE_BLOCK
        for start in range(first, channels, BLOCK):
            _channels(zeros(BLOCK), start, *buffers)


@helper
def _add_input_gradients(pieces: Any, weights: Any, values: Any, places: Any, below: Any) -> None:
    """Add one filter, times each value, to the patch at each place."""
    like = zeros(8)
    for piece in range(0, len(pieces), PIECES_AT_ONCE):
        at_a, at_b, at_c = item(pieces, piece), item(pieces, piece + 1), item(pieces, piece + 2)
        at_d, at_e = item(pieces, piece + 3), item(pieces, piece + 4)
        at = piece * WIDTH
        a, b, c = load(like, weights, at), load(like, weights, at + 8), load(like, weights, at + 16)
        d, e = load(like, weights, at + 24), load(like, weights, at + 32)
        for entry in range(len(values)):
            value, place = item(values, entry), item(places, entry)
            add_to(below, place + at_a, a * value)
            add_to(below, place + at_b, b * value)
            add_to(below, place + at_c, c * value)
            add_to(below, place + at_d, d * value)
            add_to(below, place + at_e, e * value)


@kernel
def backward(
    geometry: Geometry,
    maps: Any,
    filters: Any,
    gates: Any,
    winners: Any,
    unit_gradients: Any,
    order: int,
    gradients: Any,
    powers: Any,
    below: Any,
    values: Any,
    places: Any,
) -> None:
    """Backpropagate: fill each row's `gradients`, and add their norm ** order to its `powers`.

    `filters` and a row of `gradients` are (channels, pieces + 1, WIDTH), with the bias in the last piece.
    `unit_gradients` are the loss's at the output; those at the input go to `below`, if it has columns.
    `values` and `places` are scratch space, with an entry for each pool.
    """
    like, pieces, inside, targets = zeros(8), geometry.pieces, geometry.inside, geometry.targets
    stride, size = gates.shape[1] // len(targets), (len(pieces) + 1) * WIDTH
    for row in range(len(maps)):
        image, gradient, under = maps[row], gradients[row], below[row]
        above, gate, winner = unit_gradients[row], gates[row], winners[row]
        for index in range(len(under)):
            under[index] = 0
        power = 0.0
        for channel in range(geometry.channels):
            live, bias = np.uintp(0), np.float32(0)
            for pool in range(len(targets)):
                value = item(above, item(targets, pool) + channel) * item(gate, pool * stride + channel)
                values[live], places[live] = value, np.int32(item(winner, pool * stride + channel))
                live += np.uintp(value != 0)
                bias += value

            start, powered = channel * size, like
            for piece in range(0, len(pieces), PIECES_AT_ONCE):
                at_a, at_b, at_c = item(pieces, piece), item(pieces, piece + 1), item(pieces, piece + 2)
                at_d, at_e = item(pieces, piece + 3), item(pieces, piece + 4)
                a = b = c = d = e = like
                for entry in range(np.intp(live)):
                    value, place = item(values, entry), item(places, entry)
                    a += load(like, image, place + at_a) * value
                    b += load(like, image, place + at_b) * value
                    c += load(like, image, place + at_c) * value
                    d += load(like, image, place + at_d) * value
                    e += load(like, image, place + at_e) * value
                at = piece * WIDTH
                for whole in (a, b, c, d, e):
                    part = whole * load(like, inside, at)
                    store(gradient, start + at, part)
                    powered += part * part if order == 2 else max(part, 0 - part)
                    at += WIDTH
            store(gradient, start + size - WIDTH, like)
            gradient[start + size - WIDTH] = bias
            power += total(powered) + (bias * bias if order == 2 else abs(bias))

            if len(under):
                _add_input_gradients(pieces, filters[channel], values[:live], places, under)
        powers[row] += power
