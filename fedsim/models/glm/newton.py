"""Newton's method on the totals of `sums.derivatives`: the server's side of a GLM."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from fedsim.models.glm.sums import INTERCEPTS, SLOPES, derivatives, flat, shaped, sums_like, whole_hessian
from fedsim.types import ArrayDict

_SINGULAR = 1e-12
"""An eigenvalue of the first Hessian, over the largest, that is only rounding."""
_FADED = 1e-9
"""A curvature over its first value. Below this the direction leads to infinity, and is given up."""
_CONVERGED = 1e-10
"""Twice the gain in log-likelihood that a step promises. The step after this one would be rounding."""
_SMALL_STEP, _LONGEST_STEP = 1e-5, 3.0


def ridge(like: ArrayDict, l2: float) -> np.ndarray:
    """Give each weight's penalty. A site's is at most 1: a stronger one would bring confounding back."""
    penalties = np.full(len(flat(like)), min(l2, 1.0))
    penalties[: len(like[INTERCEPTS]) + like[SLOPES].size] = l2
    penalties[: len(like[INTERCEPTS])] = 0
    return penalties


def whitening(hessian: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Find a basis in which this Hessian is the identity, and the directions in which it is flat."""
    scales = np.sqrt(np.maximum(np.diag(hessian), 0))
    scales[scales <= _SINGULAR * scales.max()] = 1
    values, vectors = np.linalg.eigh(hessian / scales / scales[:, None])
    curved, vectors = values > _SINGULAR * values[-1], vectors / scales[:, None]
    return vectors[:, curved] / np.sqrt(values[curved]), vectors[:, ~curved]


@dataclass(frozen=True)
class NewtonStep:
    """A `ServerStep` on the summed loss plus `l2` / 2 times the slopes' squared norm.

    Only the `free` places of the weights' vector move; by default all. Directions that change no output, as
    with collinear inputs, stay at their start. A step that raised the loss is halved. The state may start
    with a `basis`, from `whitening`; else the first Hessian gives it.
    """

    l2: float
    free: tuple[int, ...] | None = None
    tolerance: float = _CONVERGED

    takes_totals: ClassVar[bool] = True

    def sums_like(self, shared: ArrayDict) -> ArrayDict:
        return sums_like(derivatives, shared)

    def __call__(
        self, shared: ArrayDict, totals: ArrayDict, state: ArrayDict, turn: int = 0
    ) -> tuple[ArrayDict, ArrayDict]:
        """Take one damped Newton step, or halve the last one if it raised the loss."""
        if "converged" in state:
            return shared, state
        point = flat(shared)
        penalties = ridge(shared, self.l2)
        loss = totals["loss"] + penalties @ point**2 / 2
        if "loss" in state and not loss <= state["loss"] + 1e-9 * (1 + state["loss"]):
            return shaped((point + state["point"]) / 2, shared), state
        free = np.arange(len(point)) if self.free is None else np.array(self.free)
        hessian = (whole_hessian(totals) + np.diag(penalties))[np.ix_(free, free)]
        basis = state["basis"] if state else whitening(hessian)[0]
        values, vectors = np.linalg.eigh(basis.T @ hessian @ basis)
        slopes = (totals["gradient"] + penalties * point)[free] @ basis @ vectors
        lengths = np.divide(slopes, values, out=np.zeros_like(slopes), where=values > _FADED)
        moved, step = point.copy(), basis @ (vectors @ lengths)
        # Far from the fit the loss is nearly straight, and a whole step would land where it is flat.
        moved[free] -= step / max(1, np.abs(step).max() / max(_LONGEST_STEP, np.abs(point).max() / 2))
        done = {"converged": np.ones(1)} if slopes @ lengths < self.tolerance else {}
        return shaped(moved, shared), {"point": point, "loss": loss, "basis": basis, **done}


def settled(before: ArrayDict, after: ArrayDict) -> bool:
    """Whether the last step was small enough to stop.

    Newton's method squares its error, so what a small step leaves is far smaller still.
    """
    return bool(np.abs(flat(after) - flat(before)).max() < _SMALL_STEP)
