"""The noised sums of a private GLM, with the bound on a row's effect and the share of the budget of each."""

import math
from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from fedsim.clients.glm_sums import glm_of
from fedsim.clients.local_data import LocalData
from fedsim.clients.protocol import Clients
from fedsim.clients.query import Bounds, Scope, SumQuery, Takes, When, listed_query
from fedsim.models.glm import sums
from fedsim.models.glm.family import Glm
from fedsim.models.glm.model import GlmModel
from fedsim.models.glm.private import estimator
from fedsim.models.glm.private.bounded import HESSIAN_REACH, View, Weighed, largest_curvature, packed_triangle
from fedsim.models.glm.private.estimator import Weighing
from fedsim.privacy.steps import BudgetSpent
from fedsim.settings.families import family_of
from fedsim.tasks.task import Task
from fedsim.types import ArrayDict

USUAL_CURVATURES = {"classification": 0.15, "regression": 0.9, "survival": 0.2}
"""A row's information, for what must be chosen before any is released."""


def require_own_weights(model: GlmModel, weights: ArrayDict) -> None:
    """Refuse weights of other shapes than a GLM's. With fewer slopes, a term would be read as the site."""
    shapes = [{name: array.shape for name, array in arrays.items()} for arrays in (weights, model.zeros)]
    if shapes[0] != shapes[1]:
        raise BudgetSpent("the weights are not those of this study's model")


@dataclass(frozen=True)
class BoundedSum(SumQuery):
    """A sum over a client's rows as a `view` shows them."""

    view: View

    takes, when, by_client = Takes.EXACT_INPUTS, When.TRAINING, True
    zeroed: ClassVar = {"gaussian": 0.5}
    words: ClassVar[str]

    @abstractmethod
    def summed(self, task: Task, rows: Weighed) -> np.ndarray: ...

    @abstractmethod
    def bound(self) -> float:
        """Bound the L2 change from replacing a row."""

    @classmethod
    @abstractmethod
    def count(cls, scope: Scope) -> int: ...

    def run(self, local: LocalData, draws: np.random.Generator) -> np.ndarray:
        model = glm_of(local)
        require_own_weights(model, self.view.weights)
        with np.errstate(all="ignore"):
            rows = replace(local.train, x=model.design(local.train.x))
            return self.summed(model.task, Weighed(model.task, self.view, rows))

    def sensitivity(self) -> Bounds:
        if not (isinstance(self.view, View) and self.view.is_bounded()):
            raise BudgetSpent("the request does not bound a row's effect")
        return Bounds(self.bound(), math.inf)

    @classmethod
    def allowance(cls, scope: Scope) -> int:
        if not (scope.private and issubclass(scope.family, Glm)):
            return 0
        glm = family_of(scope.experiment.model)
        assert isinstance(glm, Glm)
        return cls.count(scope) if not cls.of_sites or glm.adjusts_for(scope.dataset.site_names) else 0

    @classmethod
    def leaves_by_site(cls, scope: Scope) -> bool:
        """Only under local noise does the hub weigh the sites' own sums."""
        return cls.of_sites or scope.experiment.privacy.trust == "local"

    @classmethod
    def disclosure(cls, scope: Scope) -> str:
        return cls.words


@listed_query
@dataclass(frozen=True)
class PrivateGram(BoundedSum):
    name, training_share, words = estimator.GRAM, 0.09, "two sums of the products of the terms"
    zeroed: ClassVar = {"gaussian": 0.5**0.5}

    def summed(self, task: Task, rows: Weighed) -> np.ndarray:
        return packed_triangle(sums.gram(rows.z, rows.reach**2))

    def bound(self) -> float:
        return math.sqrt(2) * self.view.radius**2

    @classmethod
    def count(cls, scope: Scope) -> int:
        return estimator.GRAM_PASSES


@listed_query
@dataclass(frozen=True)
class PrivateTotals(BoundedSum):
    """Count the complete rows, and sum their observed and expected outcomes, or their squared residuals.

    Expectations and residuals are in units of the cap.
    """

    name, training_share = estimator.TOTALS, 0.03
    words = "the number of complete rows, and the totals of their outcomes"
    zeroed: ClassVar = {"gaussian": 1.0}

    def summed(self, task: Task, rows: Weighed) -> np.ndarray:
        observed, expected, _ = rows.outcomes()
        if task.name == "regression":
            observed = (observed / self.view.cap) ** 2
        return np.asarray(
            rows.counted @ np.column_stack([np.ones(len(observed)), observed, expected / self.view.cap])
        )

    def bound(self) -> float:
        """A row moves its event between two intervals, and its expectation likewise; or it drops out."""
        return 2.0

    @classmethod
    def count(cls, scope: Scope) -> int:
        return 2 if scope.dataset.task.name == "regression" else 1


@listed_query
@dataclass(frozen=True)
class PrivateBaseline(PrivateTotals):
    name, training_share = estimator.BASELINE, 0.1
    words = "for the baseline hazard, the observed and expected events in each interval of time"

    @classmethod
    def count(cls, scope: Scope) -> int:
        updates = sum(0 < after <= scope.experiment.rounds for after in estimator.SITE_ROUNDS)
        return updates if scope.dataset.task.name == "survival" else 0


@listed_query
@dataclass(frozen=True)
class PrivateSiteMeans(BoundedSum):
    name, training_share, of_sites = estimator.SITE_MEANS, 0.06, True
    words = "the site's sum of its rows' terms"

    def summed(self, task: Task, rows: Weighed) -> np.ndarray:
        return rows.by_site(rows.z)

    def bound(self) -> float:
        return 2 * self.view.radius

    @classmethod
    def count(cls, scope: Scope) -> int:
        return 1


@listed_query
@dataclass(frozen=True)
class PrivateSiteResiduals(BoundedSum):
    name, training_share, of_sites = estimator.SITE_RESIDUALS, 0.07, True
    words = "for its intercept, the site's sum of residuals"

    def summed(self, task: Task, rows: Weighed) -> np.ndarray:
        return rows.by_site(rows.residuals()[:, None])

    def bound(self) -> float:
        return 2 * self.view.cap

    @classmethod
    def count(cls, scope: Scope) -> int:
        return sum(after <= scope.experiment.rounds for after in estimator.SITE_ROUNDS)


@listed_query
@dataclass(frozen=True)
class PrivateGradient(BoundedSum):
    name, training_share, words = estimator.GRADIENT, 0.59, "in each round a sum of gradients"

    def summed(self, task: Task, rows: Weighed) -> np.ndarray:
        return np.asarray((rows.weights * rows.residuals()) @ rows.z)

    def bound(self) -> float:
        return 2 * self.view.radius * self.view.cap

    @classmethod
    def count(cls, scope: Scope) -> int:
        return scope.experiment.rounds


@listed_query
@dataclass(frozen=True)
class PrivateHessian(BoundedSum):
    """Sum the Hessians, with each row's curvature as a share of the largest that it can have."""

    name, training_share, words = estimator.HESSIAN, 0.16, "two sums of Hessians"
    zeroed: ClassVar = {"gaussian": 0.5**0.5}

    def summed(self, task: Task, rows: Weighed) -> np.ndarray:
        shares = rows.outcomes()[2] / largest_curvature(task)
        return packed_triangle(sums.gram(rows.z, rows.weights * shares))

    def bound(self) -> float:
        return math.sqrt(2) * (HESSIAN_REACH * self.view.radius) ** 2

    @classmethod
    def count(cls, scope: Scope) -> int:
        return estimator.HESSIANS


SUMS: dict[str, type[BoundedSum]] = {
    query.name: query
    for query in (
        PrivateGram,
        PrivateTotals,
        PrivateBaseline,
        PrivateSiteMeans,
        PrivateSiteResiduals,
        PrivateGradient,
        PrivateHessian,
    )
}


@dataclass(frozen=True)
class NoisedSums:
    """The `Channel` from a private GLM to a fold's clients, which have these numbers of records.

    Where the clients `are_sites`, each site's sum is its client's own.
    """

    clients: Clients
    encoding: Any
    client_rows: np.ndarray
    site_rows: np.ndarray
    are_sites: bool
    rounds: int

    @property
    def bounds_rows(self) -> bool:
        return self.clients.terms.plan.multiplier > 0

    @property
    def _noise_is_local(self) -> bool:
        plan = self.clients.terms.plan
        return plan.adds_noise and plan.settings.trust == "local"

    def _gradient_noise(self, view: View, clients: int) -> float:
        return self.clients.terms.release(PrivateGradient(view), 1).noise_sd(clients)

    def _client_weights(self, view: View) -> np.ndarray:
        """Weigh the clients' own sums. Weighing a site here, and not at its client, also weighs its noise."""
        if not self._noise_is_local:
            return np.ones(len(self.client_rows))
        curvature, noise = USUAL_CURVATURES[self.encoding.task.name], self._gradient_noise(view, 1)
        weights = estimator.client_weights(self.client_rows, curvature, noise, self.rounds)
        return np.asarray(weights * view.site_weights) if self.are_sites else weights

    def weighing(self, view: View) -> Weighing:
        weights, sites = self._client_weights(view), view.site_weights
        if not self._noise_is_local:
            return Weighing(sites, sites**2, self._gradient_noise(view, len(weights)))
        noise = self._gradient_noise(view, 1) * float(np.linalg.norm(weights))
        if self.are_sites:
            return Weighing(weights, weights**2, noise)
        mean, square = (np.average(weights**power, weights=self.client_rows) for power in (1, 2))
        return Weighing(sites * mean, sites**2 * square, noise)

    def total(self, kind: str, view: View) -> tuple[np.ndarray, float]:
        scale = largest_curvature(self.encoding.task) if kind == estimator.HESSIAN else 1.0
        if not self._noise_is_local or issubclass(SUMS[kind], PrivateTotals):
            total, noise = self.clients.sum(SUMS[kind](view), self.encoding)
            return scale * total, scale * noise
        weights = scale * self._client_weights(view)
        if self.are_sites:
            view = replace(view, site_weights=np.ones(len(weights)))
        totals, noises = zip(*self.clients.each(SUMS[kind](view), self.encoding), strict=True)
        return weights @ np.array(totals), float(np.linalg.norm(weights * noises))

    def by_site(self, kind: str, view: View) -> tuple[np.ndarray, float]:
        if not self.are_sites:
            return self.clients.sum(SUMS[kind](replace(view, apart=True)), self.encoding)
        totals, noises = zip(*self.clients.each(SUMS[kind](view), self.encoding), strict=True)
        return np.vstack(totals), max(noises)
