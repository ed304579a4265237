"""A check of a GLM's proportional hazards: score tests of a trend over time in each log hazard ratio.

The alternative adds to the model each term times a score of time, which runs evenly from -1/2 to 1/2 over the
intervals. Those hold about as many events each, so this is Grambsch and Therneau's test on the times' ranks,
in a form that needs only sums over rows.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy

from fedsim.analyses.analysis import Analysis, TrainedFold, listed_analysis
from fedsim.clients.glm_sums import completed_rows, design_rows, fits_exactly, glm_of
from fedsim.clients.local_data import LocalData
from fedsim.clients.query import Scope, SumQuery, Takes, When, listed_query
from fedsim.models.glm import sums
from fedsim.models.glm.coefficients import Specification
from fedsim.models.glm.imputation import Imputation
from fedsim.models.glm.inference import Fit
from fedsim.models.glm.small_sites import gradient_corrections
from fedsim.models.glm.sums import SITES
from fedsim.settings.families import family_class
from fedsim.stats.intervals import Z95
from fedsim.tasks.survival import Survival
from fedsim.training.design import Design
from fedsim.training.final import summing_clients
from fedsim.training.glm import glm_model
from fedsim.types import FEDERATED, ArrayDict

ALL_TERMS = "(all)"
_LEAST_INFORMATION = 1e-8


class _Derivatives(NamedTuple):
    """For one cause: the design matrix, each row's site, and the loss's derivatives by row and interval."""

    x: Any
    sites: np.ndarray
    gradients: np.ndarray
    curvatures: np.ndarray


@listed_query
@dataclass(frozen=True)
class TrendSums(SumQuery):
    """Sum one cause's gradient and Hessian at the fitted weights, for the model with the trends added.

    The order is the intercepts, the slopes, the sites and the trends. The gradient is the Hessian's last row.
    Where rows are grouped, a second request gives the `projection` of the trends on the others, and gets the
    sum of the outer products of the groups' efficient scores. Among `small_sites` the gradient is less
    the bias that their intercepts give it, which would pass for a trend.
    """

    weights: ArrayDict
    cause: int
    imputation: Imputation | None = None
    small_sites: bool = False
    projection: np.ndarray | None = None

    name, takes, when = "proportional hazards", Takes.EXACT_INPUTS, When.ANALYSING

    def run(self, local: LocalData, draws: np.random.Generator) -> np.ndarray:
        model = glm_of(local)
        rows = design_rows(model, completed_rows(local, self.imputation))
        assert isinstance(model.task, Survival)
        x, sites, counted = sums.parts_of(rows.x, self.weights)
        both = model.task.gradients_and_curvatures(sums.linear(self.weights, rows.x), rows.y)
        if self.small_sites:
            both[0][:] += gradient_corrections(model.task, self.weights, rows).reshape(both[0].shape)
        by_cause = (np.split(array, model.task.causes, axis=1)[self.cause] for array in both)
        derivatives = _Derivatives(x, sites, *(array * counted[:, None] for array in by_cause))
        site_count = len(self.weights.get(SITES, ()))
        if self.projection is None:
            return _hessian_and_gradient(derivatives, site_count)
        return _score_products(derivatives, site_count, self.projection, rows.ids)

    @classmethod
    def allowance(cls, scope: Scope) -> int:
        task = scope.dataset.task
        return 2 * task.causes if isinstance(task, Survival) and fits_exactly(scope) else 0

    @classmethod
    def disclosure(cls, scope: Scope) -> str:
        return "to check proportional hazards, the same sums for a model whose effects change with time"


def _time_scores(intervals: int) -> np.ndarray:
    return (np.arange(intervals) + 0.5) / intervals - 0.5


def _hessian_and_gradient(derivatives: _Derivatives, site_count: int) -> np.ndarray:
    x, sites, gradients, curvatures = derivatives
    time, ones = _time_scores(gradients.shape[1]), np.ones(len(sites))
    plain, trend, squared = (curvatures @ time**power for power in range(3))

    def by_site(columns: Any, weights: np.ndarray) -> np.ndarray:
        return (
            sums.by_label(columns, weights, sites, site_count)
            if site_count
            else np.zeros((0, columns.shape[1]))
        )

    of_intervals, of_sites, crossed = curvatures.T @ x, by_site(curvatures, ones), sums.gram(x, trend)
    site_slopes, site_trends = by_site(x, plain), by_site(x, trend)
    timed = time[:, None] * of_intervals
    hessian = np.block(
        [
            [np.diag(curvatures.sum(axis=0)), of_intervals, of_sites.T, timed],
            [of_intervals.T, sums.gram(x, plain), site_slopes.T, crossed],
            [of_sites, site_slopes, np.diag(of_sites.sum(axis=1)), site_trends],
            [timed.T, crossed, site_trends.T, sums.gram(x, squared)],
        ]
    )
    gradient = [gradients.sum(axis=0), gradients.sum(axis=1) @ x, by_site(gradients, ones).sum(axis=1)]
    return np.vstack([hessian, np.concatenate([*gradient, (gradients @ time) @ x])])


def _score_products(
    derivatives: _Derivatives, site_count: int, projection: np.ndarray, groups: np.ndarray
) -> np.ndarray:
    x, sites, gradients, _ = derivatives
    x = x.toarray() if scipy.sparse.issparse(x) else x
    on_intervals, on_slopes, on_sites = np.split(projection, np.cumsum([gradients.shape[1], x.shape[1]]))
    explained = x @ on_slopes + (on_sites[sites] if site_count else 0)
    scores = (gradients @ _time_scores(gradients.shape[1]))[:, None] * x
    scores -= gradients @ on_intervals + gradients.sum(axis=1, keepdims=True) * explained
    names, clusters = np.unique(groups, return_inverse=True)
    by_group = sums.by_label(scores, np.ones(len(scores)), clusters, len(names))
    return np.asarray(by_group.T @ by_group)


@listed_analysis
class ProportionalHazards(Analysis):
    """Stores proportional_hazards.csv, for a GLM of survival that has neither noise nor a penalty."""

    needs_test_rows = False

    @classmethod
    def applies(cls, design: Design) -> bool:
        fits_glm = family_class(design.experiment.model).has_coefficients and design.experiment.rounds > 0
        return fits_glm and isinstance(design.dataset.task, Survival) and not design.plan.enabled

    def add_final(self, trained: TrainedFold) -> None:
        encoded, fitted = trained.encodings[FEDERATED], trained.trainings[FEDERATED][0].glm
        assert fitted is not None
        if fitted.l2:
            return
        specification = Specification(glm_model(encoded), self.design.dataset.features, fitted.collinear)
        clients, lines = summing_clients(self.design, trained.fold, trained.clients), []
        for cause, (name, mix) in enumerate(specification.outputs.items()):
            request = fitted.fit.weights, cause, fitted.imputation, bool(fitted.remedy)
            totals, terms = clients.sum(TrendSums(*request), encoded).total, len(specification.terms)
            hessian, gradient = totals[:-1], totals[-1]
            # The trends' scores, less what the fitted weights could take up.
            projection = scipy.linalg.pinvh(hessian[:-terms, :-terms], rtol=1e-10) @ hessian[:-terms, -terms:]
            scores = gradient[:-terms] @ projection - gradient[-terms:]
            variance = information = hessian[-terms:, -terms:] - hessian[-terms:, :-terms] @ projection
            if self.design.dataset.groups is not None:
                variance = clients.sum(TrendSums(*request, projection), encoded).total
            places = _testable(specification, fitted.fit, mix, information)
            tests = _tests(specification, places, scores, information, variance)
            lines += [line | {"cause": name} if name else line for line in tests]
        if lines:
            self.results.tables["proportional_hazards.csv"].append(pd.DataFrame(lines))


def _testable(specification: Specification, fit: Fit, mix: np.ndarray, information: np.ndarray) -> list[int]:
    """List the terms that have a finite estimate, and events in more than one interval."""
    slopes = specification.contrasts(mix, np.eye(len(specification.terms)))
    usable = fit.estimates(slopes).usable & (np.diag(information) > _LEAST_INFORMATION)
    return [
        place
        for place, term in enumerate(specification.terms)
        if usable[place] and term.name not in specification.collinear
    ]


def _tests(
    specification: Specification,
    places: list[int],
    scores: np.ndarray,
    information: np.ndarray,
    variance: np.ndarray,
) -> Iterator[dict[str, Any]]:
    """Test the terms of each variable together, and last all terms. A single term also gets its trend."""
    terms, own_units = specification.terms, np.diag(specification.model.terms.to_own_units)[1:]
    by_variable: dict[str, list[int]] = {}
    for place in places:
        by_variable.setdefault(terms[place].group, []).append(place)
    for variable, tested in (by_variable | {ALL_TERMS: places} if places else {}).items():
        inverse, freedom = scipy.linalg.pinvh(variance[np.ix_(tested, tested)], rtol=1e-10, return_rank=True)
        statistic = float(scores[tested] @ inverse @ scores[tested])
        line = {"variable": variable, "df": freedom, "statistic": statistic}
        line |= {
            "p_value": scipy.stats.chi2.sf(statistic, freedom),
            "trend": np.nan,
            "low": np.nan,
            "high": np.nan,
            "unit": np.nan,
        }
        if len(tested) == 1 and variable != ALL_TERMS:
            [place] = tested
            scale = own_units[place] / information[place, place]
            trend, half_width = scale * scores[place], Z95 * scale * np.sqrt(variance[place, place])
            line |= {
                "trend": trend,
                "low": trend - half_width,
                "high": trend + half_width,
                "unit": terms[place].unit,
            }
        yield line
