"""A GLM's coefficients: from one more fit on all rows, or under privacy from the first fold's models."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from fedsim.federation.loop import Learner
from fedsim.federation.sampling import Cohorts
from fedsim.models.family import WeightLayout
from fedsim.models.glm import sums
from fedsim.models.glm.coefficients import Specification
from fedsim.models.glm.family import DEFAULT_L2, Glm
from fedsim.models.glm.inference import Estimates, Totals
from fedsim.models.glm.support import with_support
from fedsim.models.glm.terms import exact_inputs
from fedsim.runtime.progress import bar
from fedsim.tasks.task import Task
from fedsim.training.design import Design, Fold
from fedsim.training.encode import EncodedFold, Encodings
from fedsim.training.federate import federate
from fedsim.training.train import Trainings
from fedsim.training.workspace import Workspace
from fedsim.types import FEDERATED, TRAIN, UNUSED, ArrayDict, Rows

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
    exact = EncodedFold(design, fold, design.dataset.fit_encoder(fold.positions(TRAIN)), baseline=True)
    named = _specification(exact, _local(exact.task, exact_rows(exact, fold.positions(TRAIN))))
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
    encoded: EncodedFold, federated: Totals, l2: float | None, once: Callable[..., Estimates]
) -> tuple[Specification, Estimates, list[str]]:
    """The terms, their estimates from all clients' totals, and warnings. No row has a class weight.

    `once` runs each fit, as `Jobs.once` does.
    """
    named = replace(_specification(encoded, federated), l2=l2 or 0.0)
    found = once("coefficients-MF", partial(named.estimate, federated))
    warnings = list(named.warnings(found))
    if l2 is None and named.wholly_separated(found):
        named = replace(named, l2=DEFAULT_L2)
        found = once("coefficients-MF-penalised", partial(named.estimate, federated))
        warnings = [f"{each} {_PENALISED}" if "separation" in each else each for each in warnings]
    return named, found, warnings


def _fit_on_all_rows(design: Design, l2: float | None, workspace: Workspace) -> Coefficients:
    whole, seed = whole_fold(design), design.experiment.seed
    encoded = EncodedFold(design, whole, design.dataset.fit_encoder(whole.positions(TRAIN)))
    clients = [exact_rows(encoded, positions) for positions in whole.by_client(TRAIN)]

    def connect(summing: Any, like: ArrayDict) -> Learner:
        return federate(encoded, workspace.engine, summing, like, clients, design.plan, seed, {})[0]

    named, found, warnings = federated_fit(
        encoded, federated_totals(encoded.task, connect), l2, workspace.jobs.once
    )
    tables, models, pooled = [], design.models(whole), exact_rows(encoded, whole.positions(TRAIN))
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


def exact_rows(encoded: EncodedFold, positions: np.ndarray) -> Rows:
    """Where rows are grouped, a row's id is its group's."""
    dataset = encoded.design.dataset
    x = sums.design_matrix(exact_inputs(encoded.encoder, dataset.take(positions)))
    return Rows(
        x, dataset.targets[positions], (dataset.ids if dataset.groups is None else dataset.groups)[positions]
    )


def _local(task: Task, rows: Rows) -> Totals:
    return lambda kind, weights: kind(task, weights, rows)


def federated_totals(task: Task, connect: Callable[["SummingModel", ArrayDict], Learner]) -> Totals:
    """Each total takes one round, so that it passes through secure aggregation where training does.

    `connect` gives a federation of one kind of sum, at weights like these.
    """
    rounds, running = count(1), {}

    def totals(kind: sums.Sum, weights: ArrayDict) -> ArrayDict:
        if kind not in running:
            running[kind] = (summing := SummingModel(kind, task)), connect(summing, weights)
        summing, federation = running[kind]
        federation.advance(weights, next(rounds))
        return dict(summing.received)

    return totals


@dataclass
class SummingModel:
    """As a model, its trainer and its server's step: clients send one kind of sum, and the total is kept."""

    kind: sums.Sum
    task: Task
    received: ArrayDict = field(default_factory=dict)

    path: ClassVar[str] = "newton"
    trains_on_sums: ClassVar[bool] = True
    takes_totals: ClassVar[bool] = True
    thread_safe: ClassVar[bool] = True

    def layout(self, start: ArrayDict) -> WeightLayout:
        return WeightLayout(start, tuple(start))

    def trainer(self, *arguments: Any, **options: Any) -> "SummingModel":
        return self

    server_step = trainer

    def gradient_sum(self, weights: ArrayDict, rows: Rows, *idle: Any, **unweighted: Any) -> ArrayDict:
        return self.kind(self.task, weights, rows)

    def sums_like(self, shared: ArrayDict) -> ArrayDict:
        return sums.sums_like(self.kind, shared)

    def __call__(
        self, shared: ArrayDict, totals: ArrayDict, state: ArrayDict, turn: int
    ) -> tuple[ArrayDict, ArrayDict]:
        self.received = totals
        return shared, state
