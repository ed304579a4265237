"""Deletion and insertion curves: do the features that an explanation ranks first move the model's output?

A feature is deleted by giving it the values of a few background rows. Features are ranked, and changes are
measured, by size alone, so that explainers with and without signs are judged alike.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd

ORDERS = ("explanation", "random", "occlusion")
"""Occlusion ranks features by what each changes alone. It shows how much a good order gains on this model."""
CURVES = ("deletion", "insertion")
_STEPS = 10
_MOST_BLOCKS = 64
_CHUNK_VALUES = 2**22

Predict = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""Gives the explained output of some model inputs. Beside them it gets the row that each was made from."""


def deleted_shares(features: int) -> np.ndarray:
    """Give the shares of the features at which the curves are measured, from 0 to 1."""
    return np.unique(np.linspace(0, features, _STEPS + 1).round()) / features


def occlusion_blocks(features: int, image_shape: tuple[int, int] | None) -> np.ndarray:
    """Number the blocks that are occluded at once: single features, or runs or patches of many."""
    if features <= _MOST_BLOCKS or not image_shape:
        return np.arange(features) * min(features, _MOST_BLOCKS) // features
    side = math.isqrt(_MOST_BLOCKS)
    down, across = (np.arange(length) * side // length for length in image_shape)
    return np.unique(down[:, None] * side + across, return_inverse=True)[1].ravel()


@dataclass(frozen=True)
class Deleter:
    """Deletes features from rows, and measures how far a model's output moves.

    `replacements` index the `background` by (row, draw). Occlusion has `occluders` of its own: to know the
    very replacements would give it an edge that no explainer has. `feature_of_input` numbers each of a
    row's inputs by its feature, or -1 if it has none and always stays.
    """

    predict: Predict
    x: np.ndarray
    background: np.ndarray
    replacements: np.ndarray
    occluders: np.ndarray
    feature_of_input: np.ndarray
    blocks: np.ndarray

    def curves(self, values: np.ndarray, generator: np.random.Generator) -> np.ndarray:
        """Compute each row's curves, (rows, ORDERS, CURVES, shares), for explanations by feature.

        Changes are shares of the row's largest, so that no row outweighs the others. A row whose output
        never moves gets NaN.
        """
        for_curves = len(ORDERS) * len(CURVES) * _STEPS * self.replacements.shape[1]
        passes = max(for_curves, (self.blocks.max() + 1) * self.occluders.shape[1])
        step = max(1, _CHUNK_VALUES // (passes * self.x[0].size))
        parts = (np.arange(len(self.x))[first : first + step] for first in range(0, len(self.x), step))
        return np.concatenate([self._curves(rows, values[rows], generator) for rows in parts])

    def _curves(self, rows: np.ndarray, values: np.ndarray, generator: np.random.Generator) -> np.ndarray:
        features = values.shape[1]
        intact = self.predict(self.x[rows], rows)[:, None]
        each_block = np.arange(self.blocks.max() + 1)[:, None] == self.blocks
        occluded = np.abs(self._outputs(rows, each_block[None], self.occluders) - intact)
        sizes = np.stack([np.abs(values), np.zeros(values.shape), occluded[:, self.blocks]], axis=1)
        # Ties fall at random, so that the order of the columns earns an explanation nothing.
        ranks = np.lexsort(np.stack([generator.random(size=sizes.shape), -sizes])).argsort()
        counts = (deleted_shares(features)[1:-1] * features).round()
        leading = ranks[:, :, None, :] < counts[:, None]
        inner = np.stack([leading, ~leading], axis=2)
        masks = np.hstack([inner.reshape(len(rows), -1, features), np.ones((len(rows), 1, features), bool)])
        moves = np.abs(self._outputs(rows, masks, self.replacements) - intact)

        changes = np.zeros((*inner.shape[:3], len(counts) + 2))
        changes[..., 1:-1] = moves[:, :-1].reshape(inner.shape[:4])
        changes[:, :, 0, -1] = changes[:, :, 1, 0] = moves[:, -1:]
        largest = changes.max(axis=(1, 2, 3))
        moved = np.isfinite(largest) & (largest > 1e-5 * np.abs(intact[:, 0]))  # Less is rounding.
        changes /= np.where(moved, largest, np.nan)[:, None, None, None]
        changes[:, :, 1] = 1 - changes[:, :, 1]
        return changes

    def _outputs(self, rows: np.ndarray, deleted: np.ndarray, draws: np.ndarray) -> np.ndarray:
        """Compute the mean output over the draws, (rows, masks), for masks of deleted features."""
        by_input = deleted[:, :, None, self.feature_of_input] & (self.feature_of_input >= 0)
        inputs = np.where(by_input, self.background[draws[rows, None]], self.x[rows, None, None])
        sources = np.repeat(rows, math.prod(inputs.shape[1:3]))
        return self.predict(inputs.reshape(-1, *self.x.shape[1:]), sources).reshape(inputs.shape[:3]).mean(2)


def gains_over_chance(curves: np.ndarray, shares: np.ndarray) -> dict[str, np.ndarray]:
    """Give each row's areas between the explanation's curves and the random order's.

    `occlusion` is the mean of those two areas for the order by occlusion.
    """
    explanation, random, occlusion = np.trapezoid(curves, shares).transpose(1, 2, 0)
    return {**dict(zip(CURVES, explanation - random, strict=True)), "occlusion": (occlusion - random).mean(0)}


def rank_distance(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Compute one less Spearman's correlation between two explanations' absolute values, for each row."""
    middle = (first.shape[1] + 1) / 2
    ranks, other_ranks = (
        pd.DataFrame(abs(values)).rank(axis=1).to_numpy() - middle for values in (first, second)
    )
    with np.errstate(invalid="ignore"):
        return 1 - (ranks * other_ranks).sum(1) / np.sqrt((ranks**2).sum(1) * (other_ranks**2).sum(1))
