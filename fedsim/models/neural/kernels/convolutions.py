"""The convolutional layers of a network: their buffers, and their weights as the kernels want them."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from fedsim.models.neural.kernels import conv_kernels
from fedsim.models.neural.kernels.conv_kernels import BLOCK, PIECES_AT_ONCE, Geometry
from fedsim.models.neural.kernels.dropout import draw_mask
from fedsim.models.neural.kernels.lanes import REGISTER, WIDTH
from fedsim.models.neural.kernels.layers import Layer
from fedsim.models.neural.kernels.scratch import scratch, zeroed_scratch
from fedsim.types import ArrayDict


@dataclass(frozen=True)
class _Maps:
    """The layout of one example's maps: channels last, inside a border of zeros."""

    channels: int
    height: int
    width: int
    padding: tuple[int, ...]

    @property
    def padded(self) -> tuple[int, int, int]:
        return self.height + 2 * self.padding[0], self.width + 2 * self.padding[1], self.channels

    @property
    def size(self) -> int:
        height, width, channels = self.padded
        return height * width * channels + 2 * WIDTH

    def pooled(self, layer: Layer, padding: tuple[int, ...]) -> "_Maps":
        """Give the layout of the maps after this layer and its pool."""
        padded_height, padded_width, _ = self.padded
        channels, _, height, width = layer.shape
        return _Maps(channels, (padded_height - height + 1) // 2, (padded_width - width + 1) // 2, padding)

    def interior(self, rows: np.ndarray) -> np.ndarray:
        """View rows in this layout without their border, as (n, height, width, channels)."""
        top, left = self.padding
        maps = rows[:, : -2 * WIDTH].reshape(len(rows), *self.padded)
        return maps[:, top : top + self.height, left : left + self.width]


@cache
def _geometry(layer: Layer, source: _Maps, target: _Maps) -> Geometry:
    """Work out the offsets with which the kernels read `source` and write `target`."""
    right, down = source.channels, source.padded[1] * source.channels
    row_starts, row_length = np.arange(layer.shape[2])[:, None] * down, layer.shape[3] * right
    corners = 2 * down * np.arange(target.height)[:, None] + 2 * right * np.arange(target.width)
    starts = np.arange(0, row_length, WIDTH)
    inside = np.tile(starts[:, None] + np.arange(WIDTH) < row_length, (len(row_starts), 1))
    spare = -len(inside) % PIECES_AT_ONCE
    return Geometry(
        channels=target.channels,
        right=right,
        down=down,
        is_tanh=layer.activation == "tanh",
        corners=corners.ravel(),
        targets=target.interior(np.arange(target.size)[None])[..., 0].flatten(),
        taps=np.append(row_starts + np.arange(row_length), -1),
        pieces=np.pad((row_starts + starts).ravel(), (0, spare)),
        inside=np.pad(inside, ((0, spare), (0, 0))).astype(np.float32),
    )


class _Stage:
    """One convolutional layer's weights in the kernels' layouts, and its buffers."""

    def __init__(
        self,
        role: str,
        layer: Layer,
        source: _Maps,
        target: _Maps,
        weights: ArrayDict,
        rows: int,
        learning: bool,
    ) -> None:
        self.layer, self.geometry = layer, _geometry(layer, source, target)
        channels, pools = target.channels, len(self.geometry.corners)
        taps = weights[layer.weight].transpose(0, 2, 3, 1).reshape(channels, -1)
        self.padded_channels = channels + -channels % REGISTER
        padded = np.zeros((taps.shape[1] + 1, self.padded_channels), np.float32)
        padded[:, :channels] = np.vstack([taps.T, weights[str(layer.bias)]])
        first_block = BLOCK + self.padded_channels % BLOCK
        blocks = np.hsplit(padded, range(first_block, self.padded_channels, BLOCK))
        self.by_tap = scratch(f"{role} by tap", *padded.shape)
        np.concatenate(blocks, axis=None, out=self.by_tap.ravel())
        self.out = scratch(f"{role} out", rows, target.size)
        self.gates, self.winners = scratch(f"{role} gates", 2, rows, pools * self.padded_channels * learning)
        if learning:
            self.places = np.flatnonzero(self.geometry.inside)
            self.by_channel = zeroed_scratch(
                f"{role} by channel", channels, self.geometry.inside.size + WIDTH
            )
            self.by_channel[:, self.places] = taps
            self.gradients = scratch(f"{role} gradients", rows, self.by_channel.size)
            self.total = np.zeros(self.by_channel.size, np.float32)
            self.live = np.empty(pools, np.float32), np.empty(pools, np.intp)


class Convolutions:
    """The convolutional layers' passes over chunks of at most `rows` rows, with fixed weights.

    A thread has one at a time.
    """

    def __init__(
        self, layers: list[Layer], weights: ArrayDict, input_shape: tuple[int, ...], rows: int, learning: bool
    ) -> None:
        channels, height, width = input_shape
        layouts = [_Maps(channels, height, width, layers[0].padding)]
        for layer, padding in zip(layers, [*(later.padding for later in layers[1:]), (0, 0)], strict=True):
            if layouts[-1].channels != layer.shape[1]:  # The kernels check no bounds.
                raise ValueError(
                    f"{layer.weight} takes {layer.shape[1]} channels, not {layouts[-1].channels}."
                )
            layouts.append(layouts[-1].pooled(layer, padding))
        self._first, self._last = layouts[0], layouts[-1]
        self._stages = [
            _Stage(f"stage {index}", layer, layouts[index], layouts[index + 1], weights, rows, learning)
            for index, layer in enumerate(layers)
        ]
        self._maps = [
            zeroed_scratch("images", rows, self._first.size),
            *(stage.out for stage in self._stages),
        ]
        sizes = [0, *(layout.size * learning for layout in layouts[1:-1])]
        self._below = [scratch(f"below {index}", rows, size) for index, size in enumerate(sizes)]

    def channels_last(self, weight: np.ndarray) -> np.ndarray:
        """Reorder the first dense layer's columns to match the features of `forward`."""
        return weight.reshape(len(weight), self._last.channels, -1).transpose(0, 2, 1).reshape(weight.shape)

    def channels_first(self, weight: np.ndarray) -> np.ndarray:
        """Undo `channels_last`."""
        return weight.reshape(len(weight), -1, self._last.channels).transpose(0, 2, 1).reshape(weight.shape)

    def forward(self, x: np.ndarray, masks: np.random.Generator | None) -> np.ndarray:
        """Compute the rows' flat features, channels last. Without `masks`, this is evaluation."""
        count = len(x)
        self._first.interior(self._maps[0][:count])[:] = x.transpose(0, 2, 3, 1)
        for stage, maps in zip(self._stages, self._maps, strict=False):
            keep = np.ones((count, stage.padded_channels), np.float32)
            if masks and stage.layer.dropout:
                channels = stage.geometry.channels
                keep[:, :channels] = draw_mask(masks, (count, channels), stage.layer.dropout)
            conv_kernels.forward(
                stage.geometry, maps[:count], stage.by_tap, keep, stage.out, stage.gates, stage.winners
            )
        return self._maps[-1][:count, : -2 * WIDTH]

    def backward(self, unit_gradients: np.ndarray, order: int, powers: np.ndarray) -> None:
        """Find each row's gradient, and add its norm ** order to `powers`."""
        for stage, maps, below in reversed(list(zip(self._stages, self._maps, self._below, strict=False))):
            seen = (stage.geometry, maps[: len(powers)], stage.by_channel, stage.gates, stage.winners)
            conv_kernels.backward(*seen, unit_gradients, order, stage.gradients, powers, below, *stage.live)
            unit_gradients = below

    def add(self, factors: np.ndarray, kept: np.ndarray | slice) -> None:
        """Add the `kept` rows' gradients, each times its factor, to the layers' totals."""
        for stage in self._stages:
            stage.total += factors[kept] @ stage.gradients[: len(factors)][kept]

    def totals(self) -> ArrayDict:
        """Give the summed gradients by parameter, in torch's layout."""
        totals: ArrayDict = {}
        for stage in self._stages:
            outputs, inputs, height, width = stage.layer.shape
            total = stage.total.reshape(outputs, -1)
            weight = total[:, stage.places].reshape(outputs, height, width, inputs).transpose(0, 3, 1, 2)
            totals |= {stage.layer.weight: weight, str(stage.layer.bias): total[:, -WIDTH]}
        return totals
