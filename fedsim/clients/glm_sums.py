"""The exact sums behind a GLM's final model: its fit, its imputations, and its counts of patients."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from fedsim.clients.local_data import LocalData
from fedsim.clients.query import Scope, Summing, SumQuery, Takes, When, listed_query
from fedsim.models.glm import imputation, small_sites, sums, support
from fedsim.models.glm.family import Glm
from fedsim.models.glm.imputation import FIRST_CYCLES, LATER_CYCLES, MOST_IMPUTATIONS, Imputation
from fedsim.models.glm.inference import MOST_STEPS, Totals
from fedsim.models.glm.model import GlmModel
from fedsim.runtime.seeds import generator
from fedsim.settings.families import family_of
from fedsim.types import ArrayDict, Rows

_KINDS = sums.KINDS | small_sites.KINDS


def glm_of(local: LocalData) -> GlmModel:
    assert isinstance(local.model, GlmModel)
    return local.model


def completed_rows(local: LocalData, drawn: Imputation | None) -> Rows:
    """Give a client's inputs, with the gaps drawn as an imputation says."""
    if drawn is None:
        return local.train
    model = glm_of(local)
    assert model.table is not None

    def site_draws(site: int) -> np.random.Generator:
        return generator(local.secret, "imputation", drawn.number, site if site >= 0 else local.client)

    return replace(
        local.train, x=imputation.completed(model.table, model.task, local.train, drawn, site_draws)
    )


def design_rows(model: GlmModel, inputs: Rows) -> Rows:
    """Turn rows of model inputs into rows of the design matrix, which the sums take."""
    return replace(inputs, x=sums.design_matrix(model.design(inputs.x)))


def fits_exactly(scope: Scope) -> bool:
    """Say whether this is where a GLM's final model is fitted without noise."""
    return scope.on_all_rows and issubclass(scope.family, Glm) and not scope.private


def imputes(scope: Scope) -> bool:
    """Say whether that fit imputes any gaps."""
    family = family_of(scope.experiment.model) if fits_exactly(scope) else None
    return isinstance(family, Glm) and family.gaps(private=False) == "impute"


@listed_query
@dataclass(frozen=True)
class GlmSums(SumQuery):
    """One `kind` of a GLM's sums at these weights, as one flat array."""

    kind: str
    weights: ArrayDict
    imputation: Imputation | None = None

    name, takes, when = "coefficients", Takes.EXACT_INPUTS, When.ANALYSING

    def run(self, local: LocalData, draws: np.random.Generator) -> np.ndarray:
        model = glm_of(local)
        rows = design_rows(model, completed_rows(local, self.imputation))
        return sums.packed(_KINDS[self.kind](model.task, self.weights, rows))

    @classmethod
    def allowance(cls, scope: Scope) -> int:
        """Allow each imputation two fits with their errors, and the steps that bring a site back."""
        fits = 2 * (MOST_IMPUTATIONS if imputes(scope) else 1) + 1
        return fits * (MOST_STEPS + 4) if fits_exactly(scope) else 0

    @classmethod
    def disclosure(cls, scope: Scope) -> str:
        return "for the final model, the sums of the losses, gradients and Hessians of a fit to all rows"


@listed_query
@dataclass(frozen=True)
class ImputationSums(SumQuery):
    """The cross products behind the next cycle of chained equations."""

    imputation: Imputation

    name, takes, when = "imputation", Takes.EXACT_INPUTS, When.ANALYSING

    def run(self, local: LocalData, draws: np.random.Generator) -> np.ndarray:
        model, rows = glm_of(local), completed_rows(local, self.imputation)
        assert model.table is not None
        return imputation.regression_sums(model.table, model.task, rows, self.imputation)

    @classmethod
    def allowance(cls, scope: Scope) -> int:
        return FIRST_CYCLES + MOST_IMPUTATIONS * LATER_CYCLES if imputes(scope) else 0

    @classmethod
    def disclosure(cls, scope: Scope) -> str:
        return "to impute gaps, the sums of products of the inputs and the outcome"


@listed_query
@dataclass(frozen=True)
class TermCounts(SumQuery):
    """Count the rows and events behind each input."""

    name, takes, when = "term counts", Takes.EXACT_INPUTS, When.ANALYSING

    def run(self, local: LocalData, draws: np.random.Generator) -> np.ndarray:
        return support.counts(glm_of(local), local.train)

    @classmethod
    def allowance(cls, scope: Scope) -> int:
        return 1 if fits_exactly(scope) else 0

    @classmethod
    def disclosure(cls, scope: Scope) -> str:
        return "the numbers of rows and events in each category, and of rows with gaps"


def federated_totals(summing: Summing, drawn: Imputation | None = None) -> Totals:
    """Give a GLM's inference its totals over all clients."""
    return partial(_totals, summing, drawn)


def _totals(summing: Summing, drawn: Imputation | None, kind: sums.Sum, weights: ArrayDict) -> ArrayDict:
    name = next(name for name, listed in _KINDS.items() if listed is kind)
    like = sums.sums_like(small_sites.SHAPED_LIKE.get(kind, kind), weights)
    return sums.unpacked(summing(GlmSums(name, weights, drawn)).total, like)
