"""Dropout's masks on the fast paths. They have the distribution of torch's, and are cheaper to draw."""

import numpy as np


def dropout_seed(generator: np.random.Generator) -> int:
    """Draw the seed of an epoch's masks.

    The plain path makes the same draw in `seeded_globals`, so batches and noise are the same on every path.
    """
    return int(generator.integers(2**32))


def dropout_generator(generator: np.random.Generator) -> np.random.Generator:
    """Make the generator of an epoch's masks."""
    return np.random.default_rng(dropout_seed(generator))


def draw_mask(masks: np.random.Generator, shape: tuple[int, ...], rate: float) -> np.ndarray:
    """Draw a factor for each unit: 0 at the given rate, and else what keeps the mean at 1."""
    kept = masks.random(shape, np.float32) >= rate
    return kept * np.float32(1 / (1 - rate))
