"""The one place that clips and the one place that draws noise."""

import math
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from fedsim.privacy import discrete
from fedsim.types import ArrayDict

LEAST_NORM = 1e-15
"""What a norm is raised by where it is a product of two. In float32 one factor could else round to 0, beside
another that is huge, and a server that chooses the weights could pass a row unclipped."""


@dataclass(frozen=True)
class Mechanism:
    """Clipping to a norm of `clip`, and noise of `scale` (Gaussian: the SD; Laplace: b) for a clipped sum."""

    name: str
    clip: float = math.inf
    scale: float = 0.0
    grid_sensitivity: float | None = field(default=None, kw_only=True)
    """Set at real sites, where noise lies on a grid: how far one record can move the sum."""
    is_share: bool = field(default=False, kw_only=True)
    """Whether it adds only a part of the noise. On a grid, its result must then reach the sum unrounded."""
    tally: list[int] | None = field(default=None, compare=False, kw_only=True)
    """Where it notes, if asked to, how many more contributions lay within the clip than beyond it."""

    @property
    def order(self) -> int:
        """The norm that the noise is calibrated to."""
        return 1 if self.name == "laplace" else 2

    @property
    def noise_sd(self) -> float:
        return self.scale * (math.sqrt(2) if self.name == "laplace" else 1)

    def at(self, clip: float, tally: list[int] | None = None) -> Self:
        """Return this mechanism at another clip, with noise in proportion. One with no clip is unchanged."""
        if math.isinf(self.clip):
            return self
        scale, on_grid = self.scale * clip / self.clip, self.grid_sensitivity
        on_grid = on_grid and on_grid * clip / self.clip
        return replace(self, clip=clip, scale=scale, grid_sensitivity=on_grid, tally=tally)

    def share(self, parts: int) -> Self:
        """Return this mechanism with one of so many equal parts of a Gaussian noise's variance."""
        if parts == 1:
            return self
        if self.grid_sensitivity:
            discrete.require_exact_shares(self.grid_sensitivity)
        return replace(self, scale=self.scale / math.sqrt(parts), is_share=True)

    def factors(self, norms: np.ndarray) -> np.ndarray:
        """Compute the factor that clips a contribution of each norm.

        One that is not finite gets 0, and must be dropped.
        """
        if self.tally is not None:
            self.tally.append(2 * int(np.sum(norms <= self.clip)) - norms.size)
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            return np.where(np.isfinite(norms), np.minimum(1, self.clip / norms), 0).astype(norms.dtype)

    def clipped(self, contribution: ArrayDict) -> ArrayDict:
        """Clip one contribution, such as a client's update."""
        flat = np.concatenate([array.ravel() for array in contribution.values()], dtype=np.float64)
        factor = float(self.factors(np.array([np.linalg.norm(flat, self.order)]))[0])
        return {
            name: array * factor if factor else np.zeros_like(array) for name, array in contribution.items()
        }

    def noised(self, total: ArrayDict, generator: np.random.Generator) -> ArrayDict:
        """Add independent noise to every coordinate of a clipped sum."""
        if not self.scale:
            return total
        if self.grid_sensitivity:
            return self._noised_on_grid(total, self.grid_sensitivity)
        draw = generator.laplace if self.name == "laplace" else generator.normal
        return {
            name: np.asarray(array + draw(0, self.scale, array.shape), array.dtype)
            for name, array in total.items()
        }

    def _noised_on_grid(self, total: ArrayDict, sensitivity: float) -> ArrayDict:
        """Add discrete noise to all arrays as one vector, as a real site does."""
        flat = np.concatenate([array.ravel() for array in total.values()], dtype=np.float64)
        noised = discrete.noised_on_grid(flat, self.scale, sensitivity, self.order)
        parts = np.split(noised, np.cumsum([array.size for array in total.values()])[:-1])
        return {
            name: part.reshape(array.shape).astype(np.float64 if self.is_share else array.dtype)
            for (name, array), part in zip(total.items(), parts, strict=True)
        }
