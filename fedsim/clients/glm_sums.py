"""The exact sums behind a GLM's coefficients and their standard errors."""

from dataclasses import dataclass

import numpy as np

from fedsim.clients.local_data import LocalData
from fedsim.clients.query import Scope, Summing, SumQuery, Takes, When, listed_query
from fedsim.models.glm import sums
from fedsim.models.glm.inference import Totals
from fedsim.types import ArrayDict

_MOST_SUMS = 250
"""Two fits of up to 100 Newton steps, and their standard errors."""


@listed_query
@dataclass(frozen=True)
class GlmSums(SumQuery):
    """One `kind` of a GLM's sums at these weights, as one flat array."""

    kind: str
    weights: ArrayDict

    name, takes, when = "coefficients", Takes.EXACT_INPUTS, When.ANALYSING

    def run(self, local: LocalData, draws: np.random.Generator) -> np.ndarray:
        assert local.task is not None
        kind = sums.KINDS[self.kind]
        parts = kind(local.task, self.weights, local.train)
        return np.concatenate([parts[name].ravel() for name in sums.sums_like(kind, self.weights)])

    @classmethod
    def allowance(cls, scope: Scope) -> int:
        return _MOST_SUMS if scope.on_all_rows else 0

    @classmethod
    def disclosure(cls, scope: Scope) -> str:
        return (
            "for the coefficients, the sums of the losses, gradients and Hessians of one more fit to all rows"
        )


def federated_totals(summing: Summing) -> Totals:
    """Give a GLM's inference its totals over all clients."""

    def totals(kind: sums.Sum, weights: ArrayDict) -> ArrayDict:
        name = next(name for name, listed in sums.KINDS.items() if listed is kind)
        flat, like = summing(GlmSums(name, weights)).total, sums.sums_like(kind, weights)
        parts = np.split(flat, np.cumsum([array.size for array in like.values()])[:-1])
        return {name: part.reshape(like[name].shape) for name, part in zip(like, parts, strict=True)}

    return totals
