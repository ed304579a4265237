"""A GLM's own ways to be fitted: exactly, with its gaps imputed, or under privacy from noised sums."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from fedsim.clients.glm_preparation import exact_encoder, public_encoder
from fedsim.clients.glm_sums import ImputationSums, TermCounts, federated_totals
from fedsim.clients.private_glm import NoisedSums
from fedsim.clients.protocol import Clients
from fedsim.clients.query import SumQuery
from fedsim.data.encoding.glm_encoder import CONSTANT, GlmEncoder
from fedsim.data.encoding.table_encoder import OneHot, TableEncoder
from fedsim.data.encoding.table_fitting import ByColumn
from fedsim.errors import TrainingError
from fedsim.federation.loop import Traffic
from fedsim.models.glm import imputation, inference
from fedsim.models.glm.coefficients import Specification
from fedsim.models.glm.family import DEFAULT_L2, Glm
from fedsim.models.glm.imputation import Imputation
from fedsim.models.glm.inference import Fit, Totals
from fedsim.models.glm.model import GlmModel
from fedsim.models.glm.private.estimator import PrivateFit, whiten
from fedsim.models.glm.sums import SLOPES
from fedsim.runtime.progress import bar
from fedsim.runtime.seeds import generator
from fedsim.store.records import storable
from fedsim.training.encode import EncodedFold
from fedsim.types import ArrayDict


@storable
@dataclass(frozen=True)
class FittedGlm:
    """A GLM's `fit` under the penalty `l2`, with what its coefficients' table needs.

    An exact fit has the `counts` of `support.counts`. A private one has its noised `rows`, and their noise's
    SD.
    """

    fit: Fit
    collinear: dict[str, str] = field(default_factory=dict)
    l2: float = 0.0
    of_sites: list[int] = field(default_factory=list)
    counts: np.ndarray | None = None
    rows: list[float] = field(default_factory=list)
    imputation: Imputation | None = None
    """The last of them, for the checks that take one."""
    remedy: str = ""
    """That of `small_sites`, where they needed one."""


def glm_model(encoded: EncodedFold) -> GlmModel:
    assert isinstance(encoded.model, GlmModel)
    return encoded.model


def _rows_by_site(encoded: EncodedFold) -> dict[str, float]:
    """Count each site's training records. Empty unless two or more sites train."""
    dataset, fold = encoded.design.dataset, encoded.fold
    if dataset.sites is None:
        return {}
    sizes = fold.sizes if dataset.at_sites else np.bincount(dataset.sites[fold.records_that_train])
    by_site = {name: float(rows) for name, rows in zip(dataset.site_names, sizes, strict=False) if rows}
    return by_site if len(by_site) > 1 else {}


def _plain_encoder(encoded: EncodedFold, alone: bool = False) -> GlmEncoder:
    """Give a fold's table encoder the GLM's settings and the sites, and nothing that the rows decide."""
    glm, sites = encoded.family, {} if alone else _rows_by_site(encoded)
    assert isinstance(glm, Glm) and isinstance(encoded.encoder, TableEncoder)
    spellings = encoded.design.dataset.spellings
    return GlmEncoder(
        encoded.encoder.parts,
        formula=glm.formula or "",
        missing=glm.gaps(encoded.private),
        site_intercepts=glm.adjusts_for(sites),
        sites=sites,
        spellings={
            name: {key: text for key, text in spellings.get(name, {}).items() if key in part.levels}
            for part in encoded.encoder.parts
            if isinstance(part, OneHot) and (name := part.column.name)
        },
    )


def takes_terms(encoded: EncodedFold) -> bool:
    """Say whether a fold's model is a GLM of a table, which has an encoder of its own."""
    return isinstance(encoded.family, Glm) and isinstance(encoded.encoder, TableEncoder)


def with_exact_terms(
    encoded: EncodedFold, summaries: list[ByColumn], clients: Clients, alone: bool = False
) -> EncodedFold:
    """Fit a GLM's encoder from the clients' exact answers. A model that trains `alone` knows of no site."""

    def summing(query: SumQuery, encoder: GlmEncoder | None) -> np.ndarray:
        return clients.sum(query, encoder and replace(encoded, encoder=encoder)).total

    return replace(encoded, encoder=exact_encoder(_plain_encoder(encoded, alone), summaries, summing))


def with_public_terms(encoded: EncodedFold) -> EncodedFold:
    """Make a GLM's encoder from its parts' scales, without asking anyone."""
    return replace(encoded, encoder=public_encoder(_plain_encoder(encoded)))


def fit_exactly(encoded: EncodedFold, clients: Clients) -> FittedGlm:
    """Fit the GLM to all training rows. No row has a class weight."""
    model, glm, dataset = glm_model(encoded), encoded.family, encoded.design.dataset
    assert isinstance(glm, Glm)
    summing = partial(clients.sum, encoding=encoded)
    specification = Specification.of(federated_totals(summing), model, dataset.features)
    counts = summing(TermCounts()).total if model.table else None
    if counts is not None and counts[0, 0, -2] < 0.5:
        raise TrainingError(
            "No row is complete, so model.missing=complete leaves none to fit. Leave out the columns with "
            "the most gaps, or impute them."
        )
    drawn: list[Imputation | None] = [None]
    if model.table and counts is not None and model.table.missing == "impute" and model.table.blocks:
        rows, incomplete = counts[0, 0, -2:]
        count = imputation.how_many(incomplete / rows, round(rows), model.zeros[SLOPES].size)
        draws = generator(encoded.design.experiment.seed, "imputation models")

        def totals_of(current: Imputation) -> np.ndarray:
            return summing(ImputationSums(current)).total

        drawn = [*imputation.imputations(model.table, model.task, totals_of, count, draws, clients.map)]
    imputed = [federated_totals(summing, one) for one in drawn]

    def fitted(l2: float) -> Fit:
        with bar("The final model", len(imputed), done=1) as advance:

            def map_fits(fit_one: Callable[[Totals], Fit], later: Sequence[Totals]) -> list[Fit]:
                def counted(totals: Totals) -> Fit:
                    fit = fit_one(totals)
                    advance(1)
                    return fit

                return clients.map(counted, later, reply_values=model.zeros[SLOPES].size ** 2)

            fitter = specification.fitter(l2, clustered=dataset.groups is not None)
            return fitter.fit(imputed, specification.start, map_fits)

    fit = fitted(l2 := glm.l2 or 0.0)
    if glm.l2 is None and specification.wholly_separated(fit):
        fit = fitted(l2 := DEFAULT_L2)
    fit = inference.absent_sites_at_mean(inference.shrunken(fit, imputed[-1]))
    collinear, of_sites = dict(specification.collinear), list(specification.of_sites)
    remedy = specification.fitter(l2, clustered=False).remedy
    return FittedGlm(fit, collinear, l2, of_sites, counts, imputation=drawn[-1], remedy=remedy)


def noised_sums(encoded: EncodedFold, clients: Clients) -> NoisedSums:
    """Make the channel through which a private GLM asks a fold's clients."""
    design, fold, table = encoded.design, encoded.fold, glm_model(encoded).table
    assert table is not None
    client_rows = fold.sizes[fold.cohorts.members].astype(np.float64)
    site_rows = np.array(list(table.sites.values()) if table.site_intercepts else [client_rows.sum()])
    are_sites = table.site_intercepts and fold.owners_are(design.dataset.sites)
    return NoisedSums(clients, encoded, client_rows, site_rows, are_sites, design.experiment.rounds)


def whitened(encoded: EncodedFold, clients: Clients) -> EncodedFold:
    """Whiten a private GLM's terms, and fill the gaps of the rows that it predicts with the noised means."""
    model, encoder = glm_model(encoded), encoded.encoder
    assert isinstance(encoder, GlmEncoder)
    whitening = whiten(model, noised_sums(encoded, clients))
    means = np.full(len(encoder.names), np.nan)
    for term, mean in zip(model.terms.fitted, whitening.means, strict=True):
        if len(term.inputs) == 1:
            means[term.inputs[0]] = mean
    natural = [span for factor, span in encoder.computed.items() if factor.spline and factor.spline.natural]
    categories = [block.inputs for block in encoder.blocks if block.is_category]
    for inputs in (*natural, *categories):  # These add up to 1, and one of them is no term.
        own = means[inputs]
        means[inputs] = np.where(np.isnan(own), (1 - np.nansum(own)) / max(1, np.isnan(own).sum()), own)
    filling = {
        encoder.names[place]: {CONSTANT: float(np.nan_to_num(means[place]))}
        for block in encoder.blocks
        for place in block.inputs
    }
    return replace(encoded, encoder=replace(encoder, filling=filling), whitening=whitening)


class PrivateLearner:
    """The `Learner` of a private GLM. It stores nothing: once resumed, it asks again."""

    def __init__(self, encoded: EncodedFold, clients: Clients) -> None:
        assert encoded.whitening is not None
        self._channel, rounds = noised_sums(encoded, clients), encoded.design.experiment.rounds
        self._fit = PrivateFit(glm_model(encoded), encoded.whitening, self._channel, rounds)

    @property
    def fitted(self) -> FittedGlm:
        return FittedGlm(self._fit.fit, rows=[self._fit.rows, self._fit.count_noise])

    def begin(self, weights: ArrayDict) -> ArrayDict:
        return self._fit.weights

    def advance(self, weights: ArrayDict, server_round: int) -> tuple[ArrayDict, Traffic | None]:
        while self._fit.round < server_round:
            self._fit.step()
        clients, gradient = len(self._channel.client_rows), weights[SLOPES].nbytes + 8
        return self._fit.weights, Traffic(clients, 0, clients * gradient, clients * gradient**2 // 8, True)

    def snapshot(self) -> Any:
        return None

    def restore(self, snapshot: Any) -> None:
        """Take up nothing, since `advance` catches up."""
