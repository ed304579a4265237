"""A GLM's coefficients: from one more fit on all rows, or under privacy from the first fold's models."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from fedsim.analyses.analysis import Analysis, TrainedFold, listed_analysis
from fedsim.clients.glm_sums import federated_totals
from fedsim.data.encoding.table_encoder import Hashed, OneHot, TableEncoder
from fedsim.models.glm.coefficients import Specification
from fedsim.models.glm.family import DEFAULT_L2, Glm
from fedsim.models.glm.inference import Estimates, Totals
from fedsim.models.glm.support import with_support
from fedsim.models.glm.terms import terms_of
from fedsim.runtime.progress import bar
from fedsim.settings.families import family_class
from fedsim.tasks.task import Task
from fedsim.training.design import Design
from fedsim.training.encode import EncodedFold
from fedsim.training.prepare import scale_exactly
from fedsim.training.workspace import Workspace
from fedsim.types import FEDERATED, TRAIN, ArrayDict, Rows
from fedsim.wording import listed

_PENALISED = (
    f"So coefficients.csv has the estimates under the penalty model.l2={DEFAULT_L2:g}, which are drawn "
    "towards zero."
)


@dataclass(frozen=True)
class Coefficients:
    """The table, what the summary says of it, and warnings."""

    table: pd.DataFrame
    facts: dict[str, Any]
    warnings: list[str]


@listed_analysis
class GlmCoefficients(Analysis):
    """Stores coefficients.csv."""

    @classmethod
    def applies(cls, design: Design) -> bool:
        return family_class(design.experiment.model).has_coefficients

    def add_fold(self, trained: TrainedFold) -> None:
        """Work out the coefficients, once, after the first fold."""
        if trained.fold.index > 0:
            return
        federated = trained.encodings[FEDERATED]
        assert isinstance(federated.family, Glm)
        if not federated.private:
            coefficients = _fit_on_all_rows(self.design, federated.family.l2, self.workspace)
        elif self.design.dataset.at_sites:
            coefficients = _of_private_model_at_sites(federated, trained.trainings[FEDERATED][0].weights)
        else:
            coefficients = _of_trained(trained)
        self.results.tables["coefficients.csv"].append(coefficients.table)
        self.results.facts["coefficients"] = coefficients.facts
        self.results.warnings += coefficients.warnings


def _fit_on_all_rows(design: Design, l2: float | None, workspace: Workspace) -> Coefficients:
    """Fit the GLM to all rows of all clients, and tabulate its coefficients.

    No row has a class weight. A resumed hub asks all of it again, so that the sums keep their numbers.
    """
    whole = workspace.consortium.whole_fold(design)
    clients = workspace.consortium.clients(design, whole, workspace.engine)
    encoded = scale_exactly(design, whole, clients.merged())
    totals = federated_totals(partial(clients.sum, encoding=encoded))
    specification = replace(_specification(encoded, totals), l2=l2 or 0.0)
    estimates = specification.estimate(totals)
    warnings = list(specification.warnings(estimates))
    if l2 is None and specification.wholly_separated(estimates):
        specification = replace(specification, l2=DEFAULT_L2)
        estimates = specification.estimate(totals)
        warnings = [f"{text} {_PENALISED}" if "separation" in text else text for text in warnings]
    if design.dataset.at_sites:  # The sites' own fits stay with them.
        return Coefficients(
            specification.table(estimates, FEDERATED), specification.facts("all rows"), warnings
        )
    return Coefficients(
        _beside_baselines(encoded, specification, estimates, workspace),
        specification.facts("all rows"),
        warnings,
    )


def _beside_baselines(
    encoded: EncodedFold, specification: Specification, federated: Estimates, workspace: Workspace
) -> pd.DataFrame:
    """Tabulate the federated estimates beside the central fit and each client's local-only fit."""
    whole, tables = encoded.fold, []
    models, pooled = encoded.design.models(whole), encoded.exact_rows(whole.positions(TRAIN))
    with bar("Coefficients", len(models)) as advance:
        for model in models:
            rows = (
                pooled if model.client is None else encoded.exact_rows(whole.positions(TRAIN, model.client))
            )
            estimates = federated
            if model != FEDERATED:
                fit = partial(specification.estimate, _local(encoded.task, rows))
                estimates = workspace.jobs.once(f"coefficients-{model.name}", fit)
            tables.append(
                with_support(
                    specification.table(estimates, model), encoded.encoder, specification.terms, rows
                )
            )
            advance(1)
    return pd.concat(tables, ignore_index=True)


def _of_trained(trained: TrainedFold) -> Coefficients:
    """Read the coefficients off a private simulation's models. The terms' names come from the rows."""
    exact = scale_exactly(trained.encodings[FEDERATED].design, trained.fold, trained.clients.merged())
    specification = _specification(exact, _local(exact.task, exact.exact_rows(trained.fold.positions(TRAIN))))
    tables = [
        specification.of_trained(encoded.task, encoded.encoder, trained.trainings[model][0].weights, model)
        for model, encoded in trained.encodings.items()
    ]
    return Coefficients(pd.concat(tables, ignore_index=True), specification.facts("fold 0"), [])


def _of_private_model_at_sites(encoded: EncodedFold, weights: ArrayDict) -> Coefficients:
    """Read the coefficients off a private model that was trained at real sites.

    No category's name leaves a site under privacy, so only those in `dataset.bounds` have a term.
    """
    encoder, features = encoded.encoder, encoded.design.dataset.features
    assert isinstance(encoder, TableEncoder)
    unnamed = [part.column for part in encoder.parts if isinstance(part, Hashed)]
    naming = TableEncoder(
        tuple(OneHot(part.column, ("",)) if part.column in unnamed else part for part in encoder.parts)
    )
    # With no counts, a column's reference is its first category.
    terms = terms_of(naming, np.append(0, np.ones(naming.input_shape)), features, {})
    specification = Specification(encoded.task, encoder, tuple(terms), {})
    table = specification.of_trained(encoded.task, encoder, weights, FEDERATED)
    if not unnamed:
        return Coefficients(table, specification.facts("fold 0"), [])
    warning = (
        f"The model uses {listed([repr(column.name) for column in unnamed])}, but coefficients.csv has no "
        "row for them, and no intercept: under privacy no category's name leaves a site. List them in "
        "dataset.bounds."
    )
    return Coefficients(table[table["standardised"].notna()], specification.facts("fold 0"), [warning])


def _specification(encoded: EncodedFold, totals: Totals) -> Specification:
    """Work out the GLM's terms and reference categories from totals over the rows."""
    dataset = encoded.design.dataset
    names = (dataset.features, dataset.spellings)
    return Specification.of(totals, encoded.task, encoded.encoder, *names, dataset.groups is not None)


def _local(task: Task, rows: Rows) -> Totals:
    """Make the function that gives a GLM's totals over rows in this process."""
    return lambda kind, weights: kind(task, weights, rows)
