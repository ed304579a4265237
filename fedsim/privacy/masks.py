"""Pairwise masks, under which a sum over sites takes one exchange and shows only its total.

Each pair of sites expands a shared secret into a mask, which one adds and the other subtracts (Bonawitz et
al., 2017, without dropouts). The masks follow from a *context*, so they cancel only in the total of all the
sites that were asked just the same. Any other combination of replies is uniformly random.

A number travels in fixed point modulo 2**128, with 64 bits on each side of the point. That holds noise on a
grid exactly, so that the total of the replies tells nothing but the total of the numbers.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from fedsim.errors import TrainingError

_WORD = 2.0**64
_WORDS = np.dtype("<u8")


class MasksRemain(Exception):
    """The masks of these replies do not cancel."""


@dataclass(frozen=True)
class Masks:
    """One site's masks for one request. `secrets` has what it shares with each of the others that reply."""

    site: int
    secrets: Mapping[int, bytes]
    context: bytes

    def hide(self, arrays: Sequence[np.ndarray]) -> dict[str, object]:
        """Mask the site's arrays. A zero follows them, by which `total_of` sees that all masks cancel."""
        flat = np.concatenate([*(np.ravel(array) for array in arrays), [0]], dtype=np.float64)
        if not np.all(np.abs(flat) < _WORD / 2 / (len(self.secrets) + 1)):
            raise TrainingError(
                f"Client {self.site}'s sums are too large for secure aggregation. Look for extreme values in "
                "its rows, or leave out privacy.trust=secagg."
            )
        words = _to_words(flat)
        for peer in self.secrets:
            mask = self._mask(peer, len(flat))
            words = _add(words, mask if self.site < peer else _negated(mask))
        return {"shapes": [list(np.shape(array)) for array in arrays], "words": words}

    def _mask(self, peer: int, size: int) -> np.ndarray:
        """Expand the secret that is shared with a peer into a mask for so many numbers."""
        purpose = f"fedsim mask of {min(self.site, peer)} and {max(self.site, peer)} ".encode() + self.context
        key = HKDF(SHA256(), 32, salt=None, info=purpose).derive(self.secrets[peer])
        # No key is used twice, so the nonce can be fixed.
        stream = Cipher(algorithms.ChaCha20(key, bytes(16)), None).encryptor().update(bytes(16 * size))
        return np.frombuffer(stream, _WORDS).reshape(2, size)


def total_of(replies: Sequence[Mapping]) -> list[np.ndarray]:
    """Add up what `Masks.hide` gave at each site. Raises `MasksRemain` unless all masks cancel."""
    shapes = replies[0]["shapes"]
    if any(reply["shapes"] != shapes for reply in replies):
        raise MasksRemain
    words = reduce(_add, (reply["words"] for reply in replies))
    if words[:, -1].any():
        raise MasksRemain
    parts = np.split(_from_words(words), np.cumsum([math.prod(shape) for shape in shapes]))
    return [part.reshape(shape) for part, shape in zip(parts[:-1], shapes, strict=True)]


def _to_words(numbers: np.ndarray) -> np.ndarray:
    """Turn numbers into two rows of words, their whole parts and their fractions, in two's complement."""
    fractions, wholes = np.modf(np.abs(numbers))
    words = np.stack([wholes, np.rint(fractions * _WORD)]).astype(_WORDS)
    return np.where(numbers < 0, _negated(words), words)


def _from_words(words: np.ndarray) -> np.ndarray:
    negative = words[0] >= 2**63
    wholes, fractions = np.where(negative, _negated(words), words)
    return np.asarray(np.where(negative, -1, 1) * (wholes + fractions / _WORD))


def _add(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    total = first + second
    total[0] += total[1] < first[1]  # The fractions' carry.
    return np.asarray(total)


def _negated(words: np.ndarray) -> np.ndarray:
    return _add(~words, np.array([[0], [1]], _WORDS))
