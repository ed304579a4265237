"""SHAP values of some rows, whatever the model's family."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedsim.types import Rows


@dataclass(frozen=True)
class Attributions:
    """The SHAP values of some rows, with the base values and outputs that they connect.

    `values` has the rows' shape; `base_values` and `outputs` have one entry a row.
    """

    values: np.ndarray
    base_values: np.ndarray
    outputs: np.ndarray

    @property
    def finite(self) -> np.ndarray:
        """Mark the rows whose numbers are all finite."""
        whole = np.isfinite(self.values).all(axis=tuple(range(1, self.values.ndim)))
        return whole & np.isfinite(self.base_values) & np.isfinite(self.outputs)

    def shifted(self, offset: float) -> "Attributions":
        """Add a constant to the model's output, in float64, since it may be far larger than the values."""
        if not offset:
            return self
        return Attributions(
            self.values, self.base_values + np.float64(offset), self.outputs + np.float64(offset)
        )


Explainer = Callable[[Rows, np.ndarray, np.random.Generator], Attributions]
"""Explains one trained model's outputs at some rows, against a background of model inputs."""

UserMethod = Callable[..., Any]
"""A user's explainer: (model, rows, background, target, generator) -> values of the rows' shape."""


def sample(total: int, size: int | None, generator: np.random.Generator) -> np.ndarray:
    """Draw `size` of the numbers below `total`, ascending; all of them if there are no more than that."""
    if size is None or size >= total:
        return np.arange(total)
    return np.sort(generator.choice(total, size, replace=False))
