"""The names of tokens, by their numbers."""

from collections.abc import Iterable, Mapping
from typing import Any, Protocol

from fedsim.errors import DataError


class Tokenizer(Protocol):
    """A tokenizer that can list its tokens, as Hugging Face's do."""

    def get_vocab(self) -> Mapping[str, int]:
        """Give each token's number."""


def token_names(vocabulary: Any, extremes: tuple[float, float]) -> tuple[str, ...]:
    """List the tokens of a tokenizer, a mapping or a sequence, for rows with these `extremes`."""
    numbers = vocabulary.get_vocab() if hasattr(vocabulary, "get_vocab") else vocabulary
    if isinstance(numbers, str) or not isinstance(numbers, Iterable):
        raise DataError(
            f"vocabulary must be a tokenizer, a mapping or a list of tokens, not {vocabulary!r:.60}."
        )
    if not isinstance(numbers, Mapping):
        names = dict(enumerate(numbers))
    elif all(isinstance(token, str) for token in numbers):
        names = {number: token for token, number in numbers.items()}
    else:
        names = dict(numbers)
    last = max(names, default=-1)
    if extremes[0] < 0 or extremes[1] > last:
        raise DataError(
            f"The rows hold tokens from {extremes[0]:.0f} to {extremes[1]:.0f}, and the vocabulary runs "
            f"from 0 to {last}. Give the one that made them."
        )
    return tuple(str(names.get(number, f"token {number}")) for number in range(last + 1))
