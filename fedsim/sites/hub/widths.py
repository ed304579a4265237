"""How wide a private GLM's intervals will be, worked out from the sites' sizes before anything is spent."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from fedsim.clients.private_glm import (
    USUAL_CURVATURES,
    PrivateGradient,
    PrivateHessian,
    PrivateSiteMeans,
    PrivateSiteResiduals,
)
from fedsim.clients.private_scaling import private_encoder
from fedsim.clients.protocol import Terms
from fedsim.data.encoding.table_encoder import Scaled, TableEncoder
from fedsim.models.glm.private import estimator
from fedsim.models.glm.private.bounded import View, largest_curvature
from fedsim.models.glm.private.nuisance import Sites
from fedsim.models.glm.terms import terms_of
from fedsim.stats.intervals import Z95
from fedsim.study.validate_parts import blank_histograms
from fedsim.training.design import Design
from fedsim.training.encode import EncodedFold
from fedsim.training.glm import with_public_terms

_RATES = (0.05, 0.1, 0.3)
_KEPT = 0.8
"""About this share of the rows' information is left after the weights, and after what the terms explain."""


def _information(design: Design, event_rate: float | None) -> float:
    """Give what one row tells of a term with an SD of 1."""
    task = design.dataset.task.name
    if task == "regression" or event_rate is None:
        return USUAL_CURVATURES[task]
    return event_rate * (1 - event_rate) if task == "classification" else event_rate


def _alike_sites(sizing: Terms, view: View, sizes: np.ndarray, curvature: float) -> Sites | None:
    """Give what the fit would know of sites that are all alike. Noise keeps it from being sure of that."""
    if not (updates := sizing.plan.paid_for(estimator.SITE_RESIDUALS)):
        return None
    means, residuals = (
        sizing.release(query(view), 1).by_client().noise_sd(1)
        for query in (PrivateSiteMeans, PrivateSiteResiduals)
    )
    sites = Sites(np.outer(0.9 * sizes, view.basis[0]), means, sizes)
    sites.update(sizes * 0, residuals / math.sqrt(updates), np.full(len(sizes), curvature))
    return sites


def _planned(design: Design, terms: int, event_rate: float | None, sizes: np.ndarray) -> tuple[float, bool]:
    """Plan the ratio of the private interval's width to the exact one's, and say whether terms will show."""
    task, plan, rounds = design.dataset.task, design.plan, design.experiment.rounds
    view, sizing = estimator.blank_view(task.name, terms, 1), Terms(plan, float(sizes.mean()))
    gradient, hessian = (sizing.release(query(view), 1) for query in (PrivateGradient, PrivateHessian))
    weights, adders = np.ones(len(sizes)), len(sizes)
    if plan.settings.trust == "local":
        weights = estimator.client_weights(sizes, USUAL_CURVATURES[task.name], gradient.noise_sd(1), rounds)
        adders = 1
    spread = float(np.linalg.norm(weights)) if adders == 1 else 1.0
    information = _KEPT * _information(design, event_rate) * sizes
    noise = (spread * gradient.noise_sd(adders)) ** 2 / max(1, rounds - estimator.WASTED_ROUNDS)
    sites, variance = _alike_sites(sizing, view, sizes, _information(design, event_rate)), math.inf
    for kept in (weights * own for own in sites.weighings) if sites else (weights,):
        confounding = sites.confounding(kept * information).mean() if sites else 0.0
        variance = min(variance, (kept**2 @ information + noise + confounding) / (kept @ information) ** 2)
    in_hessian = spread * hessian.noise_sd(adders) * largest_curvature(task) / math.sqrt(2)
    shows = weights @ information > 2 * estimator.least_curvature(in_hessian, terms + 1)
    return math.sqrt(variance * information.sum() / 0.9), bool(shows)


def planned_ratio(design: Design, terms: int, event_rate: float | None) -> float:
    """Plan how many times as wide as without noise an interval will be, at the design's own sizes."""
    return _planned(design, terms, event_rate, design.folds[0].sizes.astype(np.float64))[0]


def _count_terms(design: Design) -> int:
    """Count the terms, which follow from the study file alone."""
    encoder = private_encoder(design.dataset, blank_histograms, 1)
    assert isinstance(encoder, TableEncoder)
    parts = tuple(replace(part, squash=False) if isinstance(part, Scaled) else part for part in encoder.parts)
    encoded = EncodedFold(design, design.folds[0], TableEncoder(parts), design.dataset.task)
    return len(terms_of(with_public_terms(encoded).encoder))


def planned_widths(design: Design, site_rows: Sequence[float], event_rate: float | None) -> Iterator[str]:
    """Say how wide a private GLM's intervals will be with so many training rows, and how ε is shared."""
    plan, task, sizes = design.plan, design.dataset.task.name, np.array(site_rows, np.float64)
    if not (plan.training_sums and plan.adds_noise):
        return
    terms = _count_terms(design)
    rates: Sequence[float | None] = [event_rate] if event_rate or task == "regression" else _RATES
    yield f"Planned 95% intervals, for {terms} terms and about {sizes.sum():,.0f} training rows:"
    for rate in rates:
        ratio, shows = _planned(design, terms, rate, sizes)
        # A yes/no that half the rows have has an SD of 1/2.
        half_width = 2 * Z95 * ratio / math.sqrt(_information(design, rate) * sizes.sum())
        example = f"a ratio within a factor of {math.exp(min(half_width, 20)):.3g}"
        if task == "regression":
            example = f"an effect within ±{half_width:.2g} SDs of the target"
        start = "-" if rate is None else f"- At an event rate of {rate:.3g}:"
        outcome = (
            f"a yes/no that half the rows have gets {example}" if shows else "most terms will get no figure"
        )
        yield f"{start} {ratio:.2f} times as wide as without noise; {outcome}."
    if len(rates) > 1:
        yield "--event-rate gives the figure for the rate that you expect."
    whole = 1 / plan.multiplier**2
    costs = {kind: whole * budget.share for kind, budget in plan.training_sums.items()}
    costs |= {
        kind: plan.side[kind].count / multiplier**2
        for kind, multiplier in plan.side_multipliers.items()
        if plan.side[kind].over.value != "test"
    }
    shares = ", ".join(f"{kind} {cost / sum(costs.values()):.0%}" for kind, cost in costs.items())
    yield f"The training rows' budget is shared so: {shares}."
