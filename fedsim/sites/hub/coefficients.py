"""A GLM's coefficients at real sites. The sites' own fits stay with them."""

from collections.abc import Sequence

import numpy as np

from fedsim.analyses.coefficients import Coefficients, federated_fit, whole_fold
from fedsim.data.encoding.table_encoder import Hashed, OneHot, TableEncoder
from fedsim.models.glm.coefficients import Specification
from fedsim.models.glm.terms import terms_of
from fedsim.sites.design import DeclaredFold
from fedsim.sites.hub.sites import SiteClients, Sites
from fedsim.training.design import Design
from fedsim.training.encode import EncodedFold
from fedsim.types import FEDERATED, ArrayDict
from fedsim.wording import listed


def fit_on_all_rows(design: Design, sites: Sites, rows: Sequence[int], l2: float | None) -> Coefficients:
    """`rows` are each site's. A resumed hub asks all of it again, so that the rounds keep their numbers."""
    whole = whole_fold(design)
    fold = DeclaredFold(whole.index, whole.splits, whole.owners, whole.cohorts, declared=rows)
    _, named, found, warnings = federated_fit(design, fold, SiteClients(sites, design, fold), l2)
    return Coefficients(named.table(found, FEDERATED), named.facts("all rows"), warnings)


def of_private_model(encoded: EncodedFold, weights: ArrayDict) -> Coefficients:
    """No category's name leaves a site under privacy, so only those in `dataset.bounds` have a term."""
    encoder, features = encoded.encoder, encoded.design.dataset.features
    assert isinstance(encoder, TableEncoder)
    unnamed = [part.column for part in encoder.parts if isinstance(part, Hashed)]
    naming = TableEncoder(
        tuple(OneHot(each.column, ("",)) if each.column in unnamed else each for each in encoder.parts)
    )
    # With no counts, a column's reference is its first category.
    terms = terms_of(naming, np.append(0, np.ones(naming.input_shape)), features, {})
    named = Specification(encoded.task, encoder, tuple(terms), {})
    table = named.of_trained(encoded.task, encoder, weights, FEDERATED)
    if not unnamed:
        return Coefficients(table, named.facts("fold 0"), [])
    warning = (
        f"The model uses {listed([repr(each.name) for each in unnamed])}, but coefficients.csv has no line "
        "for them, and no intercept: under privacy no category's name leaves a site. List them in "
        "dataset.bounds."
    )
    return Coefficients(table[table["standardised"].notna()], named.facts("fold 0"), [warning])
