"""Exact sums through SecAgg+, which rounds what it is given to about nine digits of a fixed range.

A number travels as a few whole digits, which that rounding leaves as they are. The digits' sums give the
numbers' sum, to within 2**-41 for each client.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fedsim.errors import TrainingError
from fedsim.privacy.steps import NoisedMean, RequireWithin
from fedsim.types import ArrayDict, Sender

LARGEST_DIGIT = 2.0**19
_PLACES = 2.0 ** np.array([40, 20, 0, -20, -40])
_LARGEST = LARGEST_DIGIT * _PLACES[0]


def to_digits(array: np.ndarray, client: int) -> np.ndarray:
    """Split each of a client's numbers into its digits, along a new last axis."""
    rest, digits = np.asarray(array, np.float64), []
    if not np.all(np.abs(rest) <= _LARGEST):
        raise TrainingError(
            f"Client {client}'s sums are too large for secure aggregation. Look for extreme values in its "
            "rows, or leave out privacy.trust=secagg."
        )
    for place in _PLACES:
        digits.append(np.rint(rest / place))
        rest = rest - digits[-1] * place
    return np.stack(digits, axis=-1)


def from_digits(totals: np.ndarray) -> np.ndarray:
    """Turn the sums of the clients' digits into the sum of their numbers."""
    return np.asarray(np.rint(totals) @ _PLACES)


@dataclass(frozen=True)
class ToDigits(RequireWithin):
    """The transform that splits a client's sums into digits for SecAgg+."""

    limit: float = _LARGEST

    def __call__(self, update: ArrayDict, sender: Sender) -> ArrayDict:
        return {name: to_digits(array, sender.client) for name, array in update.items()}


@dataclass(frozen=True)
class MeanOfDigits(NoisedMean):
    """The mean over the rows, from messages whose total is that of the clients' digits."""

    def __call__(
        self, messages: Iterator[ArrayDict], like: ArrayDict, rows: int, draws: np.random.Generator
    ) -> ArrayDict:
        shaped = {name: np.empty((*array.shape, len(_PLACES))) for name, array in like.items()}
        totals = super().__call__(messages, shaped, 1, draws)
        return {name: from_digits(total) / rows for name, total in totals.items()}
