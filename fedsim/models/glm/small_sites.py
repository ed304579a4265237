"""Slopes among many small sites, where an intercept for each draws maximum likelihood away from zero.

`CONDITIONAL`: each site conditions on its count of each class, as conditional logistic regression does, or on
its risk sets, as a Cox model stratified by site does. That loss, and its gradient and Hessian in the slopes,
take the place of the ordinary ones, and the intercepts keep theirs. `joined` makes one Newton system of them.

`CORRECTED`: times that are known only by interval have no such likelihood, and their ties would draw Cox's
towards zero. The last sums of the ordinary fit allow for its bias, and give one more step.

Either way the sums have the shapes of the ordinary ones, and a client must hold all rows of a site.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.linalg import block_diag
from scipy.special import exprel, logsumexp, softmax

from fedsim.models.glm import sums
from fedsim.models.glm.sums import INTERCEPTS, SITES, SLOPES
from fedsim.tasks.survival import CLOGLOG, Survival
from fedsim.tasks.task import Task
from fedsim.types import ArrayDict, Rows

CONDITIONAL, CORRECTED = "conditional", "corrected"
_ROWS_A_SQUARED_SITE = 10
"""The bias, in standard errors, grows as the sites over the root of the rows. Here it is about a seventh of
one, for an odds ratio of 2.7 per SD."""
_MOST_EXACT_VALUES = 2**15
"""Frequencies times rows. A site that would need more is large enough for the saddlepoint."""
_GRID_SHIFT = 0.382
"""Keeps the frequencies off those at which a row with even chances has a characteristic function of 0."""
_RIDGE, _LONGEST_STEP, _MOST_STEPS = 1e-10, 1.5, 100
_LARGEST_LOG_HAZARD, _LEAST_INFORMATION = 30.0, 1e-4


def remedy(task: Task, site_rows: Sequence[float]) -> str:
    """Choose the remedy for sites of these sizes. Empty where their intercepts hardly bias the slopes."""
    others = int(np.count_nonzero(site_rows)) - 1
    if task.name == "regression" or others < 1 or _ROWS_A_SQUARED_SITE * others**2 <= sum(site_rows):
        return ""
    return CORRECTED if isinstance(task, Survival) and task.link == CLOGLOG else CONDITIONAL


class _Likelihood(NamedTuple):
    """A conditional loss, each row's part of its gradient, (rows, slopes), and its Hessian."""

    loss: float
    scores: np.ndarray
    hessian: np.ndarray


def derivatives(task: Task, weights: ArrayDict, rows: Rows) -> ArrayDict:
    """Sum as `sums.derivatives` does, with the conditional loss and its derivatives in the slopes."""
    totals, own, slopes = (
        sums.derivatives(task, weights, rows),
        _within_sites(task, weights, rows),
        _slopes(weights),
    )
    totals["gradient"][slopes], totals["hessian"][slopes, slopes] = own.scores.sum(axis=0), own.hessian
    return totals | {"loss": np.array([own.loss])}


def cluster_scores(task: Task, weights: ArrayDict, rows: Rows) -> ArrayDict:
    """Sum as `sums.cluster_scores` does, with the conditional gradients in the slopes."""
    return sums.cluster_scores(task, weights, rows, _within_sites(task, weights, rows).scores)


def corrected_derivatives(task: Task, weights: ArrayDict, rows: Rows) -> ArrayDict:
    """Sum as `sums.derivatives` does, with the first-order bias taken out of a hazard model's gradient."""
    assert isinstance(task, Survival)
    totals, x = sums.derivatives(task, weights, rows), sums.parts_of(rows.x, weights).x
    added = gradient_corrections(task, weights, rows)
    totals["gradient"][: _slopes(weights).stop] += np.append(added.sum(axis=0), added.sum(axis=2).T @ x)
    return totals


def gradient_corrections(task: Survival, weights: ArrayDict, rows: Rows) -> np.ndarray:
    """Give what to add to the loss's gradients, (rows, causes, intervals), once the intercepts are fitted.

    A site's intercept biases a term's gradient by that term's covariance with the cumulative hazard so far,
    over the site's rows and intervals, each weighed by its information.
    """
    _, sites, counted = sums.parts_of(rows.x, weights)
    (exposures, failed), by_interval = task.person_periods(rows.y), task.link == CLOGLOG
    at_risk = (exposures + failed if by_interval else exposures) * counted[:, None]
    hazards = at_risk * np.exp(sums.linear(weights, rows.x).clip(max=_LARGEST_LOG_HAZARD))
    hazards = hazards.reshape(len(rows), task.causes, len(task.edges))
    information = hazards / exprel(hazards) if by_interval else hazards
    so_far = hazards.cumsum(axis=2) - hazards / 2

    def over_site(values: np.ndarray) -> np.ndarray:
        by_site = sums.by_label(values.sum(axis=2), np.ones(len(rows)), sites, len(weights[SITES]))
        return np.asarray(by_site[sites, :, None])

    # A site whose intercept is infinite has no part in the fit.
    shares = information / np.where((total := over_site(information)) > _LEAST_INFORMATION, total, np.inf)
    return np.asarray(shares * (so_far - over_site(shares * so_far)))


KINDS: dict[str, sums.Sum] = {
    "conditional derivatives": derivatives,
    "conditional cluster scores": cluster_scores,
    "corrected derivatives": corrected_derivatives,
}
SHAPED_LIKE: dict[sums.Sum, sums.Sum] = {
    derivatives: sums.derivatives,
    cluster_scores: sums.cluster_scores,
    corrected_derivatives: sums.derivatives,
}


def _slopes(like: ArrayDict) -> slice:
    return slice(len(like[INTERCEPTS]), len(like[INTERCEPTS]) + like[SLOPES].size)


def joined(totals: ArrayDict, like: ArrayDict) -> ArrayDict:
    """Turn the totals of `derivatives` into those of one Newton system.

    Its step moves the slopes by the conditional likelihood alone, and the intercepts to their maximum
    likelihood at the new slopes. Its inverse has the conditional covariance of the slopes. `mixing` turns a
    gradient as the sites sum it into this system's.
    """
    whole, gradient, slopes = sums.whole_hessian(totals), totals["gradient"].copy(), _slopes(like)
    others = np.delete(np.arange(len(gradient)), slopes)
    of_intercepts, across = whole[np.ix_(others, others)], whole[others, slopes]
    # The sites add up to an intercept, and one with a single outcome keeps no curvature but rounding.
    ridge = np.diag(_RIDGE * (np.diag(of_intercepts) + 0.01))
    solved = np.linalg.solve(of_intercepts + ridge, np.column_stack([gradient[others], across]))
    # The loss does not see the intercepts, so no halving would catch a step of theirs that overshoots.
    steps, following = solved[:, 0].clip(-_LONGEST_STEP, _LONGEST_STEP), solved[:, 1:]
    gradient[others] -= of_intercepts @ (solved[:, 0] - steps)
    gradient[slopes] += across.T @ steps
    hessian, mixing = totals["hessian"].copy(), np.zeros((across.shape[1], len(gradient)))
    hessian[slopes, slopes] += across.T @ following
    mixing[:, others] = following.T
    return totals | {"gradient": gradient, "hessian": hessian, "mixing": mixing}


def joined_products(products: np.ndarray, system: ArrayDict, like: ArrayDict) -> np.ndarray:
    """Turn the products of `cluster_scores` into those of the `system` that `joined` gave."""
    mixing = np.eye(len(products))
    mixing[_slopes(like)] += system["mixing"]
    return np.asarray(mixing @ products @ mixing.T)


def _within_sites(task: Task, weights: ArrayDict, rows: Rows) -> _Likelihood:
    """Add up the conditional likelihoods of the sites that these rows are at."""
    x, sites, counted = sums.parts_of(rows.x, weights)
    slopes = weights[SLOPES].astype(np.float64)
    loss, scores, hessian = 0.0, np.zeros((len(rows), slopes.size)), np.zeros((slopes.size,) * 2)
    of_site = _of_times if task.name == "survival" else _of_classes
    for site in np.unique(sites[counted > 0]):
        at = np.flatnonzero((sites == site) & (counted > 0))
        terms = (x[at].toarray() if sparse.issparse(x) else x[at]).astype(np.float64)
        terms -= terms[0]  # So a term that is constant at the site adds an exact 0.
        terms -= terms.mean(axis=0)
        own = of_site(terms, terms @ slopes.T, rows.y[at])
        loss, scores[at] = loss + own.loss, own.scores
        hessian += own.hessian
    return _Likelihood(loss, scores, hessian)


def _of_times(x: np.ndarray, outputs: np.ndarray, y: np.ndarray) -> _Likelihood:
    """Compute one site's partial likelihood of each cause, for which the other censors."""
    by_cause = [_cox(x, own, y[:, 0], y[:, 1] == cause) for cause, own in enumerate(outputs.T, 1)]
    losses, scores, hessians = zip(*by_cause, strict=True)
    return _Likelihood(sum(losses), np.hstack(scores), block_diag(*hessians))


def _cox(x: np.ndarray, outputs: np.ndarray, times: np.ndarray, failed: np.ndarray) -> _Likelihood:
    """Compute Cox's partial likelihood, with Efron's handling of ties."""
    distinct, steps = np.unique(times, return_inverse=True)
    events = np.flatnonzero(failed)[np.argsort(steps[failed], kind="stable")]
    outputs, when = (outputs - outputs.max()).clip(-300), steps[events]
    risks, ties = np.exp(outputs), np.bincount(when, minlength=len(distinct))
    gone = (np.arange(len(events)) - np.searchsorted(when, when)) / ties[when]

    def by_time(values: np.ndarray, places: np.ndarray) -> np.ndarray:
        totals = np.zeros((len(distinct), values.shape[1]))
        np.add.at(totals, places, values)
        return totals

    weighted = risks[:, None] * np.column_stack([np.ones(len(x)), x])
    at_risk = by_time(weighted, steps)[::-1].cumsum(axis=0)[::-1][when]
    at_risk -= gone[:, None] * by_time(weighted[events], when)[when]
    means = at_risk / at_risk[:, :1]  # Of a 1 and the terms, over each event's risk set.
    jumps = means / at_risk[:, :1]
    met = by_time(jumps, when).cumsum(axis=0)[steps]
    met[events] -= by_time(gone[:, None] * jumps, when)[when]
    expected = risks * met[:, 0]
    scores = expected[:, None] * x - risks[:, None] * met[:, 1:]
    scores[events] -= x[events] - by_time(means[:, 1:], when)[when] / ties[when, None]
    loss = float(np.log(at_risk[:, 0]).sum() - outputs[events].sum())
    return _Likelihood(loss, scores, (x.T * expected) @ x - means[:, 1:].T @ means[:, 1:])


def _of_classes(x: np.ndarray, outputs: np.ndarray, y: np.ndarray) -> _Likelihood:
    """Compute the chance of one site's classes, given how many rows each has."""
    (rows, terms), binary = x.shape, outputs.shape[1] == 1
    outputs = np.column_stack([np.zeros(rows), outputs]) if binary else outputs
    present, labels = np.unique(y, return_inverse=True)
    size, loss = outputs.shape[1] * terms, 0.0
    scores, hessian = np.zeros((rows, size)), np.zeros((size, size))
    if len(present) > 1:
        observed = np.eye(len(present))[labels]
        logs = _matching_counts(outputs[:, present], observed.sum(axis=0))
        chances = np.exp(logs)
        log_of_counts, expected, curvature = _given_counts(x, chances, observed.sum(axis=0))
        # The residuals of a class add up to 0, so any centre gives the same gradient. This one does for each
        # row what the intercepts would, as a cluster's score needs.
        variances = (chances * (1 - chances)).sum(axis=1) + _RIDGE
        centred = x - variances @ x / variances.sum()
        places = (present[:, None] * terms + np.arange(terms)).ravel()
        scores[:, places] = ((expected - observed)[:, :, None] * centred[:, None]).reshape(rows, -1)
        loss, hessian[np.ix_(places, places)] = log_of_counts - (logs * observed).sum(), curvature
    first = terms * binary
    return _Likelihood(loss, scores[:, first:], hessian[first:, first:])


def _covariances(chances: np.ndarray) -> np.ndarray:
    """Give each row's covariance of its classes' indicators, (rows, classes, classes)."""
    return np.asarray(chances[:, :, None] * (np.eye(chances.shape[1]) - chances[:, None]))


def _inverse(covariance: np.ndarray) -> np.ndarray:
    """Invert the covariance of the classes' counts, with the first class as the reference."""
    return np.pad(np.linalg.inv(covariance[1:, 1:] + _RIDGE * np.eye(len(covariance) - 1)), (1, 0))


def _matching_counts(outputs: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Give the rows' log chances, under the intercepts with which they expect these counts."""
    outputs, reach = outputs + np.log(counts), 1 + np.ptp(outputs) / 4
    last = np.zeros(len(counts))
    for _ in range(_MOST_STEPS):
        chances = softmax(outputs, axis=1)
        step = _inverse(_covariances(chances).sum(axis=0)) @ (counts - chances.sum(axis=0))
        reach /= 2 if step @ last < 0 and np.abs(step).max() > reach / 2 else 1  # It overshot.
        outputs, last = outputs + step / max(1, np.abs(step).max() / reach), step
        if np.abs(step).max() < 1e-6:
            break
    return np.asarray(outputs - logsumexp(outputs, axis=1, keepdims=True))


def _given_counts(
    x: np.ndarray, chances: np.ndarray, counts: np.ndarray
) -> tuple[float, np.ndarray, np.ndarray]:
    """Give the log chance of the counts and, given them, each row's chances and the slopes' Hessian.

    The chance is a discrete Fourier sum of the counts' characteristic function, which is a product over rows.
    Its grid spans every count that is within seven SDs, so it is exact but for rounding.
    """
    rows, classes = chances.shape
    spreads = np.sqrt((chances * (1 - chances)).sum(axis=0))
    sizes = [min(rows + 1, math.ceil(7 * spread) + 8) for spread in spreads[1:]]
    if math.prod(sizes) * rows > _MOST_EXACT_VALUES:
        return _by_saddlepoint(x, chances)
    grid = (np.indices(sizes).reshape(classes - 1, -1).T + _GRID_SHIFT) / sizes
    angles = 2j * np.pi * np.pad(grid, ((0, 0), (1, 0)))
    tilted = chances * np.exp(angles)[:, None]
    factors = tilted.sum(axis=2)
    tilted /= factors[:, :, None]
    parts = factors.prod(axis=1) * np.exp(-angles @ counts)
    chance = parts.sum().real
    weighted = tilted * (parts / chance)[:, None, None]
    expected = weighted.sum(axis=0).real
    within = (
        expected[:, :, None] * np.eye(classes) - (weighted.transpose(1, 2, 0) @ tilted.swapaxes(0, 1)).real
    )
    totals = ((tilted - expected).swapaxes(1, 2) @ x).reshape(len(parts), -1)
    between = ((totals.T * (parts / chance)) @ totals).real
    return math.log(chance / len(parts)), expected, _by_class(x, within) + between


def _by_saddlepoint(x: np.ndarray, chances: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
    """Approximate `_given_counts` by the saddlepoint, which gives the modified profile likelihood."""
    (rows, classes), covariances = chances.shape, _covariances(chances)
    inverse = _inverse(covariances.sum(axis=0))
    distances = np.diag(inverse) - 2 * chances @ inverse
    skews = (covariances @ distances[:, :, None])[:, :, 0]
    expected = chances - (skews - covariances @ inverse @ skews.sum(axis=0)) / 2
    across = np.einsum("ikl,ip->klp", covariances, x).reshape(classes, -1)
    # The profile's Hessian, with the factor that makes it exact at slopes of 0.
    hessian = (_by_class(x, covariances) - across.T @ inverse @ across) * rows / (rows - 1)
    return np.linalg.slogdet(inverse[1:, 1:] / (2 * np.pi))[1] / 2, expected, hessian


def _by_class(x: np.ndarray, covariances: np.ndarray) -> np.ndarray:
    """Sum the rows' Kronecker products of a covariance of classes and their terms' outer product."""
    return np.block([[(x.T * weights) @ x for weights in row] for row in covariances.transpose(1, 2, 0)])
