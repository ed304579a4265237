"""The rows of each step. Every path draws them here, so that all paths see the same batches."""

from collections.abc import Iterator

import numpy as np

from fedsim.privacy.steps import PrivateSgd
from fedsim.types import Rows


def epoch_order(rows: int, batch_size: int | None, generator: np.random.Generator) -> np.ndarray | None:
    """Shuffle the rows for an epoch without privacy; None when one batch holds them all."""
    return None if batch_size is None or batch_size >= rows else generator.permutation(rows)


def epoch_batches(
    rows: Rows, batch_size: int | None, sgd: PrivateSgd | None, generator: np.random.Generator
) -> Iterator[tuple[Rows, float]]:
    """Yield each batch of an epoch, and what its gradient sum is divided by."""
    if sgd:
        yield from sgd.batches(rows, generator)
        return
    order = epoch_order(len(rows), batch_size, generator)
    for batch in [rows] if order is None else (rows[order[part]] for part in chunks(len(rows), batch_size)):
        yield batch, len(batch)


def chunks(rows: int, size: int | None) -> list[slice]:
    """Cut `rows` positions into slices of at most `size`; one slice if that is None."""
    size = size or max(rows, 1)
    return [slice(start, start + size) for start in range(0, rows, size)]


def row_weights(labels: np.ndarray, class_weights: np.ndarray | None) -> np.ndarray:
    """Give each row the weight of its class, or 1 without class weights."""
    if class_weights is None:
        return np.ones(len(labels), np.float32)
    if labels.dtype.kind == "f":  # Numbers and times have no classes: all rows get the first weight.
        return np.full(len(labels), class_weights[0], np.float32)
    return np.asarray(class_weights, np.float32)[labels]
