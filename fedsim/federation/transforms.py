"""The transforms of a client's update, among them its compression, and the order in which they apply."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from fedsim.clients.local_data import LocalData
from fedsim.errors import SettingsError
from fedsim.federation.attacks import Tamper
from fedsim.privacy.steps import AddNoise, ClientSteps
from fedsim.settings.client_options import built_option
from fedsim.settings.experiment import ResolvedExperiment
from fedsim.settings.protocols import Compressor
from fedsim.types import ArrayDict, Sender, Transform

_BLOCK = 512
"""So many values share a scale, since layers differ in how far they move."""


@dataclass(frozen=True)
class TopK:
    """Top-k sparsification: keeps the largest values by magnitude.

    Their positions are sent as indices, or as a bit mask if that is shorter.
    """

    share: float = 0.1

    def encode(self, vector: np.ndarray, generator: np.random.Generator) -> list[np.ndarray]:
        """Return the kept values and their positions."""
        count = max(1, round(self.share * len(vector)))
        kept = np.zeros(len(vector), bool)
        kept[np.argpartition(np.abs(vector), -count)[-count:]] = True
        numbers = np.flatnonzero(kept).astype(np.min_scalar_type(len(vector)))
        return [vector[kept], np.packbits(kept) if self._as_bits(count, len(vector)) else numbers]

    def decode(self, message: Sequence[np.ndarray], size: int) -> np.ndarray:
        """Rebuild the vector, with zeros for the values that were dropped."""
        values, places = message
        vector = np.zeros(size, values.dtype)
        as_bits = self._as_bits(len(values), size)
        vector[np.unpackbits(places, count=size).astype(bool) if as_bits else places] = values
        return vector

    @staticmethod
    def _as_bits(count: int, size: int) -> bool:
        """Say whether a bit mask is shorter than `count` indices."""
        return size / 8 < count * np.min_scalar_type(size).itemsize


@dataclass(frozen=True)
class Quantize:
    """Quantization: rounds each value to one of 2^bits evenly spaced levels. One bit leaves its sign.

    A block's scale is fitted by least squares. The error is then never longer than the update, without which
    error feedback would diverge at few bits.
    """

    bits: int = 8

    def encode(self, vector: np.ndarray, generator: np.random.Generator) -> list[np.ndarray]:
        """Return the packed codes, and a scale for each block."""
        starts, half = np.arange(0, len(vector), _BLOCK), 2 ** (self.bits - 1)
        largest = np.maximum.reduceat(np.abs(vector), starts).repeat(_BLOCK)[: len(vector)]
        codes = np.clip(np.floor(np.nan_to_num(vector / largest) * half) + half, 0, 2 * half - 1).astype(int)
        levels = self._levels(codes)
        scales = np.add.reduceat(levels * vector, starts) / np.add.reduceat(levels**2, starts)
        digits = (codes[:, None] >> np.arange(self.bits) & 1).astype(bool)
        return [np.packbits(digits), scales.astype(np.float32)]

    def decode(self, message: Sequence[np.ndarray], size: int) -> np.ndarray:
        """Rebuild the vector from the codes and scales."""
        packed, scales = message
        digits = np.unpackbits(packed, count=size * self.bits).reshape(size, self.bits)
        return self._levels(digits @ 2 ** np.arange(self.bits)) * scales.repeat(_BLOCK)[:size]

    def _levels(self, codes: np.ndarray) -> np.ndarray:
        return codes + 0.5 - 2 ** (self.bits - 1)


@dataclass(frozen=True)
class Compress:
    """A client's last transform. With error feedback, what a message leaves out joins the next update."""

    compressor: Compressor
    error_feedback: bool

    def __call__(self, update: ArrayDict, sender: Sender) -> ArrayDict:
        """Compress the update, and return the message's arrays by their number."""
        with np.errstate(all="ignore"):  # A block may be all zeros, and noise may have destroyed the model.
            vector = np.concatenate([array.ravel() for array in update.values()])
            vector = vector + sender.state.get("error", 0)
            message = self.compressor.encode(vector.copy(), sender.draws("compression"))
            if not isinstance(message, list | tuple) or any(
                np.asarray(part).dtype.kind not in "biuf" for part in message
            ):
                raise SettingsError(f"{self._name}.encode must return a list of numeric arrays.")
            arrays = [np.asarray(part) for part in message]
            if self.error_feedback:
                sender.state["error"] = vector - self._decoded(arrays, len(vector)).astype(vector.dtype)
        return {str(number): array for number, array in enumerate(arrays)}

    def restored(self, message: Sequence[np.ndarray], start: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Decompress a message at the server, and add it to the weights that its client was sent."""
        sizes = [array.size for array in start]
        with np.errstate(all="ignore"):
            parts = np.split(self._decoded(message, sum(sizes)), np.cumsum(sizes)[:-1])
            return [
                array + part.reshape(array.shape).astype(array.dtype)
                for array, part in zip(start, parts, strict=True)
            ]

    def _decoded(self, message: Sequence[np.ndarray], size: int) -> np.ndarray:
        """Decode a message, and check that it gives a vector of `size` numbers."""
        vector = np.asarray(self.compressor.decode([array.copy() for array in message], size))
        if vector.shape != (size,):
            raise SettingsError(
                f"{self._name}.decode must return a vector of {size} numbers, not the shape {vector.shape}."
            )
        return vector

    @property
    def _name(self) -> str:
        return f"The compressor {type(self.compressor).__name__}"


def ordered_transforms(experiment: ResolvedExperiment, privacy: ClientSteps) -> tuple[Transform, ...]:
    """List a client's transforms in order: privacy's, then the attack, then compression.

    The plan refuses an unsafe order.
    After the noise, an attack is not held back by the client's own clip, and neither it nor a compressor's
    error can reveal anything more.
    """
    attack, compress = built_option(experiment.attack, "attack"), compression_of(experiment)
    tamper = Tamper(attack) if hasattr(attack, "update") else None
    return (*privacy.transforms, *(transform for transform in (tamper, compress) if transform))


def compression_of(experiment: ResolvedExperiment) -> Compress | None:
    """Build the compression that the settings ask for, if any."""
    plugin = experiment.compression
    compressor = built_option(plugin, "compression")
    return None if compressor is None else Compress(compressor, plugin.arguments["error_feedback"])


def transformed(
    transforms: Sequence[Transform],
    update: ArrayDict,
    data: LocalData,
    server_round: int,
    states: dict[int, ArrayDict],
) -> ArrayDict:
    """Apply the transforms to an update, in order.

    `states` holds each transform's state by its position, and is updated in place.
    """
    for place, transform in enumerate(transforms):
        state = states.setdefault(place, {})
        # No other transform can draw the noise again.
        prefix = "" if isinstance(transform, AddNoise) else f"transform {place} "
        draws = partial(_draws, data, server_round, prefix)
        update = transform(update, Sender(data.client, server_round, draws, state))
    return update


def _draws(data: LocalData, server_round: int, prefix: str, purpose: str) -> np.random.Generator:
    return data.draws(prefix + purpose, server_round)
