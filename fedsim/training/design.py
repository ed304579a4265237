"""All that is fixed before any training: data, folds, partitions, cohorts and the privacy plan."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from fedsim.clients import listed  # noqa: F401 - the budget pays for every listed query
from fedsim.clients.group_sizes import protects_groups
from fedsim.clients.query import Scope, side_budgets, training_budgets
from fedsim.data.dataset import Dataset
from fedsim.data.encoding.table_fitting import TablePreparation
from fedsim.data.splitters import SPLITTERS, STOPPING_SHARE, split_folds
from fedsim.errors import SettingsError
from fedsim.federation.pace import Pace
from fedsim.federation.sampling import Cohorts
from fedsim.models.family import Centring
from fedsim.models.glm.family import Glm
from fedsim.partition.partitioner import partition_rows
from fedsim.privacy.calibration import calibrated
from fedsim.privacy.groups import Records
from fedsim.privacy.plan import Over, PrivacyPlan, client_sampling
from fedsim.privacy.secret import derived_key
from fedsim.privacy.stages import StartHistory
from fedsim.runtime.seeds import Seed, generator, seeded_globals
from fedsim.runtime.threads import usable_cores
from fedsim.settings.experiment import ResolvedExperiment
from fedsim.settings.families import check_arguments, check_input, family_class
from fedsim.settings.glm_choice import glm_arguments
from fedsim.settings.parts import partitioner_of
from fedsim.settings.resolve import Resolved, with_torch
from fedsim.tasks.metrics import checked_target, target_metric
from fedsim.training.glm_table import for_glm
from fedsim.training.stored_doubts import weights_questions
from fedsim.types import CENTRAL, FEDERATED, TEST, TRAIN, UNUSED, VALIDATION, ModelId


@dataclass(frozen=True)
class Fold:
    """Each row's split and client in one fold, and which clients are asked in each round."""

    index: int
    splits: np.ndarray
    owners: np.ndarray
    cohorts: Cohorts
    pace: Pace | None = None
    """Set where one client holds all rows, and takes only as many steps as a federation does."""
    unowned: int = 0
    """How many rows the partition gave to no client."""
    groups: np.ndarray | None = None
    """Each row's group, where record-level privacy protects groups."""

    @cached_property
    def sizes(self) -> np.ndarray:
        """Each client's number of training records: its rows, or the groups that privacy protects."""
        return np.bincount(self.owners[self.records_that_train], minlength=self.cohorts.clients)

    @cached_property
    def records_that_train(self) -> np.ndarray:
        """The position of each training record's first row."""
        train = self.positions(TRAIN)
        return train if self.groups is None else train[np.unique(self.groups[train], return_index=True)[1]]

    def owners_are(self, sites: np.ndarray | None) -> bool:
        """Say whether each training row's client is its site."""
        train = self.positions(TRAIN)
        return sites is not None and np.array_equal(self.owners[train], sites[train])

    def summed(self, over: Over, client: int | None = None) -> np.ndarray:
        """Return the positions of the rows that a sum is over: all clients', or one client's."""
        splits = {Over.TRAINING: (TRAIN,), Over.TEST: (TEST,), Over.ALL: (TRAIN, TEST)}[over]
        return np.sort(np.concatenate([self.positions(split, client) for split in splits]))

    def records(self, client: int, over: Over = Over.TRAINING) -> Records | None:
        """Return the records of a client that a sum is over. None where they are just its rows."""
        if self.groups is None:
            return None
        groups, of_rows = np.unique(self.groups[self.summed(over, client)], return_inverse=True)
        return Records(of_rows, len(groups))

    def with_one_row_a_record(self) -> "Fold":
        """Return the fold in which only each record's first row trains. Its `sizes` are the same."""
        splits = np.where(self.splits == TRAIN, UNUSED, self.splits).astype(np.int8)
        splits[self.records_that_train] = TRAIN
        return replace(self, splits=splits, groups=None)

    def positions(self, split: int, client: int | None = None) -> np.ndarray:
        """Return the positions in the data set of a split's rows: all of them, or one client's."""
        return np.flatnonzero(self.splits == split) if client is None else self.by_client(split)[client]

    def by_client(self, split: int) -> list[np.ndarray]:
        """Return the positions of a split's rows, for each client."""
        return self._by_client[split]

    @cached_property
    def _by_client(self) -> dict[int, list[np.ndarray]]:
        by_split = {}
        for split in (TRAIN, VALIDATION, TEST):
            positions = self.positions(split)
            owners = self.owners[positions]
            ends = np.cumsum(np.bincount(owners, minlength=self.cohorts.clients))
            by_split[split] = np.split(positions[np.argsort(owners, kind="stable")], ends[:-1])
        return by_split


@dataclass(frozen=True)
class Design:
    """All that is fixed before training: the resolved settings, the data, the folds and the privacy plan."""

    resolved: Resolved
    dataset: Dataset
    folds: list[Fold]
    plan: PrivacyPlan
    key: bytes | None = field(default=None, repr=False)
    """Behind a simulation's noise, unless that comes from the seed."""
    start_history: StartHistory = field(default_factory=StartHistory)
    frozen_parts: dict[str, Any] = field(default_factory=dict, repr=False)
    """Those of a user's module, which all its models share. They are found when it is first built."""

    def noise_seed(self, seed: int, plan: PrivacyPlan) -> Seed:
        """Return the seed or key behind a training's noise, Poisson batches and secret draws."""
        return derived_key(self.key, f"seed {seed}") if self.key and plan.adds_noise else seed

    @property
    def experiment(self) -> ResolvedExperiment:
        return self.resolved.experiment

    @property
    def workers(self) -> int:
        return self.experiment.workers or usable_cores()

    @property
    def private_preprocessing(self) -> bool:
        """Whether the federated model's scaling comes from noised sums."""
        return self.plan.enabled and self.experiment.privacy.preprocessing == "private"

    def models(self, fold: Fold) -> list[ModelId]:
        """List the models that a fold trains and stores. Real sites train their own local-only ones."""
        clients = fold.cohorts.members.tolist() if self.experiment.alone and not self.dataset.at_sites else []
        local_only = [ModelId("local_only", client) for client in clients]
        central = [CENTRAL] if self.experiment.central_epochs else []
        return [*central, FEDERATED, *local_only]


def settle(resolved: Resolved, dataset: Dataset, folds: list[Fold], plan: PrivacyPlan) -> Design:
    """Make the design, and resolve the model's arguments and the device. This loads torch."""
    return Design(with_torch(resolved), dataset, folds, plan)


def whole_fold(design: Design) -> Fold:
    """Make the fold in which every row trains. It comes after the last, whose clients it has."""
    last, index = design.folds[-1], design.experiment.folds
    if not index:
        return last
    present = np.arange(last.cohorts.clients) if design.dataset.at_sites else last.owners
    absent = np.setdiff1d(np.arange(last.cohorts.clients), present)
    cohorts = replace(last.cohorts, fold=index, held_out=tuple(absent.tolist()))
    return Fold(index, np.where(last.owners < 0, UNUSED, TRAIN).astype(np.int8), last.owners, cohorts)


def only_split(experiment: ResolvedExperiment) -> int | None:
    """Give the split of all rows, where a study tests none or trains on none."""
    return TRAIN if not experiment.folds else TEST if not experiment.rounds else None


def as_studied(dataset: Dataset, experiment: ResolvedExperiment) -> Dataset:
    """Check that the model takes the data set, and apply the study's metric and handling of outliers."""
    if experiment.model.is_built_in("model"):  # Its arguments may come from a start's run.
        check_arguments(experiment.model)
    check_input(experiment.model, dataset.row_shape, experiment.privacy.enabled)
    if experiment.table_one and not isinstance(dataset.preparation, TablePreparation):
        raise SettingsError(
            "table_one describes the columns of a table, and these rows have none. Leave it out."
        )
    if experiment.table_one and experiment.privacy.enabled and experiment.privacy.unit == "client":
        raise SettingsError(
            "table_one counts patients, and privacy.unit=client weighs every client the same. Leave one out."
        )
    centring = family_class(experiment.model).centring(experiment.privacy.enabled)
    if centring in (Centring.TABLE, Centring.STEPS) and dataset.kind != "table":
        raise SettingsError(
            f"The model {experiment.model.name} centres and scales a table's columns here, and these rows "
            "are to stay as they are. Give them as Arrays without scale=False, or take model=logistic."
        )
    if not family_class(experiment.model).cuts_outliers and isinstance(dataset.preparation, TablePreparation):
        dataset = replace(dataset, preparation=replace(dataset.preparation, cuts_outliers=False))
    if experiment.model.target == "glm":
        dataset = for_glm(dataset, experiment, Glm(**glm_arguments(experiment.model)))
    if experiment.start and not experiment.rounds:
        dataset = dataset.asking(list(weights_questions(experiment.start, dataset)))
    task = dataset.task.judged_by(experiment.metric, experiment.threshold, experiment.balance_classes)
    if experiment.target_score is not None:
        metric = target_metric(experiment.metric, ["accuracy"] if "n_classes" in task.model_arguments else [])
        checked_target(metric, experiment.target_score)
    return replace(dataset, task=task)


def split_and_partition(experiment: ResolvedExperiment, dataset: Dataset) -> list[Fold]:
    """Make the folds: split the rows, partition them among the clients, and schedule the cohorts."""
    splitter, seed, folds = SPLITTERS[experiment.split], experiment.seed, []
    stops_on_validation = experiment.patience is not None and experiment.stop_on == "validation"
    validation = STOPPING_SHARE if stops_on_validation else experiment.validation
    groups = dataset.groups if protects_groups(experiment.privacy, dataset) else None
    if (split := only_split(experiment)) is None:
        by_fold = split_folds(dataset, experiment.folds, validation, seed, splitter)
    else:  # A partitioner deals out training rows, and these become test rows afterwards.
        by_fold = [np.full(len(dataset), TRAIN, np.int8)]
    for index, splits in enumerate(by_fold):
        used, owners = np.flatnonzero(splits != UNUSED), np.full(len(dataset), -1)
        if experiment.partition.target == "natural":  # It needs all sites, and looks at no split.
            used = np.arange(len(dataset))
        with seeded_globals(generator(seed, "partition globals", index)):
            owners[used] = partition_rows(
                partitioner_of(experiment.partition),
                experiment.partition.name,
                dataset.strata[used],
                splits[used],
                None if dataset.sites is None else dataset.sites[used],
                None if dataset.groups is None else dataset.groups[used],
                experiment.clients,
                generator(seed, "partition", index),
                splitter.holds_clients_out,
                dataset.take(used) if dataset.kind == "table" else None,
            )
        unowned = int(np.sum(owners[used] < 0))
        splits[owners < 0] = UNUSED
        cohorts = Cohorts(
            clients=experiment.clients,
            participation=experiment.participation,
            sampling=client_sampling(experiment.privacy, experiment.sampling),
            dropout=experiment.dropout,
            seed=seed,
            fold=index,
            held_out=tuple(np.setdiff1d(np.arange(experiment.clients), owners[splits == TRAIN]).tolist()),
        )
        if split == TEST:
            splits[splits == TRAIN] = TEST
        folds.append(Fold(index, splits, owners, cohorts, unowned=unowned, groups=groups))
    return folds


def plan_privacy(experiment: ResolvedExperiment, dataset: Dataset, folds: list[Fold]) -> PrivacyPlan:
    """Make the privacy plan, with its noise calibrated for every client of every fold."""
    privacy, cohorts = experiment.privacy, folds[0].cohorts
    plan = PrivacyPlan(
        settings=privacy,
        at_sites=dataset.at_sites,
        grouped=protects_groups(privacy, dataset),
        local_epochs=experiment.local_epochs,
        batch_size=experiment.optimizer.batch_size,
        client_rate=cohorts.participation if cohorts.sampling == "poisson" else 1.0,
        least_replies=min(fold.cohorts.least_replies for fold in folds),
        side=side_budgets(Scope(experiment, dataset)),
        training_sums=training_budgets(Scope(experiment, dataset)),
    )
    clients = (
        (int(rows), int(turns))
        for fold in folds
        for rows, turns in zip(fold.sizes, fold.cohorts.budgets(experiment.rounds), strict=True)
        if rows or not experiment.rounds
    )
    return calibrated(plan, clients)
