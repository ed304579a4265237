"""Where expected gradients looks: which background rows, and which points on the paths from them to a row."""

import hashlib
from dataclasses import dataclass

import numpy as np

_GOLDEN = (5**0.5 - 1) / 2


@dataclass(frozen=True)
class Points:
    """For each row, `samples` points at `background[start] + along * (row - background[start])`."""

    start: np.ndarray
    along: np.ndarray
    weight: np.ndarray
    """One for each sample, the same for every row; they add up to 1."""


class Paths:
    """Draws the points at which gradients are taken, stratified and without bias.

    A row's draws depend on its content, not on the rows beside it.

    With enough samples every background row is used, equally often to within one, and weighs the same. A
    path's points are equally spaced, and their offsets run through a golden-ratio sequence over the
    background in `order`, so that similar paths are probed at different places. With fewer samples than
    background rows, each row takes a systematic sample of the background in `order`.
    """

    def __init__(self, order: np.ndarray, samples: int, generator: np.random.Generator) -> None:
        self._key = generator.bytes(16)
        self._order = order
        self._samples = samples
        paths = min(samples, len(order))
        visits = np.diff(np.arange(paths + 1) * samples // paths)
        self._start = np.repeat(order, visits) if paths == len(order) else None
        path = np.repeat(np.arange(len(visits)), visits)
        step = np.arange(samples) - (np.cumsum(visits) - visits)[path]
        self._spacing = (1 / visits[path]).astype(np.float32)
        self._first = (step / visits[path]).astype(np.float32)
        self._offset = (path * _GOLDEN % 1).astype(np.float32)
        self._weight = 1 / visits[path] / len(visits)

    def points(self, rows: np.ndarray) -> Points:
        """Give each row's points, shifted by a keyed hash of the row."""
        digests = b"".join(
            hashlib.blake2b(row.tobytes(), key=self._key, digest_size=8).digest() for row in rows
        )
        shifts = np.frombuffer(digests, "<u4").reshape(-1, 2) / 2**32
        along = self._offset + shifts[:, :1].astype(np.float32)
        along -= np.floor(along)
        along *= self._spacing
        along += self._first
        if self._start is None:
            places = (np.arange(self._samples) + shifts[:, 1:]) * (len(self._order) / self._samples)
            start = self._order[places.astype(np.int64)]
        else:
            start = np.tile(self._start, (len(rows), 1))
        return Points(start, along, self._weight)
