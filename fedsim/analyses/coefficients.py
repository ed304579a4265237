"""A GLM's coefficients: from one more fit on all rows, or under privacy from the first fold's models."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from fedsim.clients.glm_sums import federated_totals
from fedsim.clients.protocol import Clients
from fedsim.federation.sampling import Cohorts
from fedsim.models.glm.coefficients import Specification
from fedsim.models.glm.family import DEFAULT_L2, Glm
from fedsim.models.glm.inference import Estimates, Totals
from fedsim.models.glm.support import with_support
from fedsim.runtime.progress import bar
from fedsim.tasks.task import Task
from fedsim.training.design import Design, Fold
from fedsim.training.encode import EncodedFold, Encodings
from fedsim.training.prepare import scale_exactly
from fedsim.training.simulated import SimulatedClients
from fedsim.training.train import Trainings
from fedsim.training.workspace import Workspace
from fedsim.types import FEDERATED, TRAIN, UNUSED, Rows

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


def coefficients(encodings: Encodings, trainings: Trainings, workspace: Workspace) -> Coefficients | None:
    """From the first fold's models. None unless they are GLMs."""
    federated = encodings[FEDERATED]
    if not isinstance(federated.family, Glm):
        return None
    if federated.private:
        return _of_trained(encodings, trainings)
    return _fit_on_all_rows(federated.design, federated.family.l2, workspace)


def _of_trained(encodings: Encodings, trainings: Trainings) -> Coefficients:
    design, fold = encodings[FEDERATED].design, encodings[FEDERATED].fold
    exact = scale_exactly(design, fold, SimulatedClients.of_one(design, fold, None), baseline=True)
    named = _specification(exact, _local(exact.task, exact.exact_rows(fold.positions(TRAIN))))
    tables = [
        named.of_trained(encoded.task, encoded.encoder, trainings[model][0].weights, model)
        for model, encoded in encodings.items()
    ]
    return Coefficients(pd.concat(tables, ignore_index=True), named.facts("fold 0"), [])


def whole_fold(design: Design) -> Fold:
    """The one after the last, whose clients it has. Each row is a training row."""
    experiment, index, owners = design.experiment, len(design.folds), design.folds[-1].owners
    cohorts = Cohorts(clients=experiment.clients, seed=experiment.seed, fold=index)
    return Fold(index, np.where(owners < 0, UNUSED, TRAIN).astype(np.int8), owners, cohorts)


def federated_fit(
    design: Design, whole: Fold, clients: Clients, l2: float | None
) -> tuple[EncodedFold, Specification, Estimates, list[str]]:
    """Fit the GLM to all clients' rows, with no class weights. It gives the terms, estimates and warnings.

    It is no stored job: a resumed hub asks all of it again, so that the sums keep their numbers.
    """
    encoded = scale_exactly(design, whole, clients.merged())
    totals = federated_totals(partial(clients.sum, encoding=encoded))
    named = replace(_specification(encoded, totals), l2=l2 or 0.0)
    found = named.estimate(totals)
    warnings = list(named.warnings(found))
    if l2 is None and named.wholly_separated(found):
        named = replace(named, l2=DEFAULT_L2)
        found = named.estimate(totals)
        warnings = [f"{each} {_PENALISED}" if "separation" in each else each for each in warnings]
    return encoded, named, found, warnings


def _fit_on_all_rows(design: Design, l2: float | None, workspace: Workspace) -> Coefficients:
    whole = whole_fold(design)
    federation = SimulatedClients.of_fold(design, whole, workspace.engine)
    encoded, named, found, warnings = federated_fit(design, whole, federation, l2)
    clients = [encoded.exact_rows(positions) for positions in whole.by_client(TRAIN)]
    tables, models, pooled = [], design.models(whole), encoded.exact_rows(whole.positions(TRAIN))
    with bar("Coefficients", len(models)) as advance:
        for model in models:
            own, rows = found, pooled if model.client is None else clients[model.client]
            if model != FEDERATED:
                fit = partial(named.estimate, _local(encoded.task, rows))
                own = workspace.jobs.once(f"coefficients-{model.name}", fit)
            tables.append(with_support(named.table(own, model), encoded.encoder, named.terms, rows))
            advance(1)
    return Coefficients(pd.concat(tables, ignore_index=True), named.facts("all rows"), warnings)


def _specification(encoded: EncodedFold, totals: Totals) -> Specification:
    dataset = encoded.design.dataset
    names = (dataset.features, dataset.spellings)
    return Specification.of(totals, encoded.task, encoded.encoder, *names, dataset.groups is not None)


def _local(task: Task, rows: Rows) -> Totals:
    return lambda kind, weights: kind(task, weights, rows)
