"""A study at real sites: the checks of its study file, and the sites as the clients of `run_study`."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from fedsim.clients.magnitudes import Magnitudes
from fedsim.clients.protocol import Clients
from fedsim.clients.query import Scope, allowance_of
from fedsim.clients.target import fit_task_privately
from fedsim.data.dataset import Dataset
from fedsim.data.encoding.table_encoder import Scaled, TableEncoder
from fedsim.data.encoding.table_fitting import TablePreparation
from fedsim.data.splitters import training_share
from fedsim.federation.flower.engines import open_engine
from fedsim.federation.flower.grids import Engine
from fedsim.federation.flower.simulation import Simulation
from fedsim.runtime.batching import map_batched
from fedsim.runtime.helpers import helpers_started
from fedsim.runtime.process import borrowed_process
from fedsim.runtime.progress import notice
from fedsim.settings.resolve import Resolved
from fedsim.sites.design import (
    DeclaredFold,
    declared_fold,
    declared_table,
    design_of,
    identity_of,
    preparation_of,
    resolve_study_file,
)
from fedsim.sites.hub import scores  # noqa: F401 - to import it lists its analysis
from fedsim.sites.hub.comparing import compare_magnitudes
from fedsim.sites.hub.sites import SiteClients, Sites, trains_in_step
from fedsim.sites.queries import Join, KeepEncoding
from fedsim.sites.study_file import StudyFile
from fedsim.study.lifecycle import Study
from fedsim.study.run import run_study
from fedsim.study.validate_parts import blank_histograms, check_federation, design_warnings
from fedsim.training.design import Design, Fold
from fedsim.training.encode import EncodedFold, Encodings
from fedsim.training.federate import Federation
from fedsim.training.prepare import prepare_fold
from fedsim.training.workspace import Consortium, Trained
from fedsim.types import FEDERATED
from fedsim.wording import listed


def checked_study(study_file: StudyFile, files: str = "", **hub_settings: Any) -> Study:
    """Make the Study of a study file, with every check that needs no site.

    The rows are taken as shared evenly. `hub_settings` are the keys that are in no study file.
    """
    study_file.require_roster()
    resolved, dataset = resolve_study_file(study_file, **hub_settings), declared_table(study_file, files)
    folds, sites = resolved.experiment.folds, len(study_file.sites)
    rows = max(1, round(study_file.rows / sites * training_share(folds)))
    design = _design_for(
        resolved, dataset, [[rows if resolved.experiment.rounds else 0] * sites] * max(folds, 1)
    )
    if not resolved.experiment.rounds:
        return Study(design, identity_of(design, study_file), list(design.resolved.notices), [])
    assert isinstance(dataset.preparation, TablePreparation)
    encoder = TableEncoder(tuple(Scaled(column, 0.0, 1.0) for column in dataset.preparation.columns))
    blank = partial(blank_histograms, causes=getattr(dataset.task, "causes", 1))
    task = fit_task_privately(design.dataset.task, blank, rows)
    with borrowed_process(0, "cpu"), open_engine("local", 1):
        warnings = check_federation(EncodedFold(design, design.folds[0], encoder, task))
    return Study(
        design,
        identity_of(design, study_file),
        list(design.resolved.notices),
        warnings + design_warnings(design),
    )


def _design_for(resolved: Resolved, dataset: Dataset, sizes: Iterable[Sequence[int]]) -> Design:
    """Make the design in which the sites have these numbers of training records in each fold."""
    folds: list[Fold] = [declared_fold(resolved.experiment, index, rows) for index, rows in enumerate(sizes)]
    return design_of(resolved, dataset, folds)


def run_at_sites(study: Study, connect: Callable[[], AbstractContextManager[Sites]]) -> None:
    """Run a study at its sites. A resumed hub asks again for what it has not finished, and they repeat it."""
    experiment = study.design.experiment
    with helpers_started(experiment.workers, ["fedsim.report.build"] if experiment.report else []):
        run_study(study, RealSites(connect))


class RealSites(Consortium):
    """The sites that `connect` reaches. The hub has none of their rows."""

    def __init__(self, connect: Callable[[], AbstractContextManager[Sites]]) -> None:
        self._connect = connect

    @contextmanager
    def convened(self, design: Design) -> Iterator[Design]:
        with self._connect() as self._sites:
            self._joined = self._sites.ask(Join())
            if allowance_of(Magnitudes, Scope(design.experiment, design.dataset)):
                compare_magnitudes(self._sites.study_file, self._sites.ask(Magnitudes()))
            sizes = zip(*(site["sizes"] for site in self._joined), strict=True)
            design = _with_their_noise(_design_for(design.resolved, design.dataset, sizes), self._joined)
            yield _with_their_rosters(design, self._sites.study_file, self._joined)

    def clients(self, design: Design, fold: Fold, engine: Engine) -> Clients:
        return SiteClients(self._sites, design, fold)

    def test_records(self, fold: Fold) -> np.ndarray:
        return np.asarray([site["rows"] for site in self._joined] - fold.sizes)

    def train_folds(
        self, design: Design, engine: Engine, train: Callable[[Encodings], Trained]
    ) -> Iterator[tuple[Fold, Clients, Encodings, Trained]]:
        """Prepare all folds in step, and train small ones in step too, so that they share round trips."""
        folds = design.folds
        clients = [self.clients(design, fold, engine) for fold in folds]
        encodings = map_batched(lambda fold: prepare_fold(design, fold, clients[fold.index]), folds)
        in_step = trains_in_step(encodings[0][FEDERATED])
        trainings = map_batched(train, encodings) if in_step else map(train, encodings)
        return zip(folds, clients, encodings, trainings, strict=True)

    def whole_fold(self, design: Design) -> Fold:
        whole, rows = super().whole_fold(design), [site["rows"] for site in self._joined]
        return DeclaredFold(whole.index, whole.splits, whole.owners, whole.cohorts, declared=rows)

    def announce(self, encoded: EncodedFold) -> None:
        self._sites.ask(KeepEncoding(preparation_of(encoded)), encoded.fold.index)

    def connect(
        self, federation: Federation, engine: Engine, hooks: Mapping[str, object]
    ) -> tuple[Simulation, None]:
        fold = federation.encoded.fold.index
        self.announce(federation.encoded)
        server = replace(federation.server, pairwise_masks=True)
        return Simulation(self._sites.engine(fold), (), federation.strategy, server, hooks), None


def _with_their_rosters(design: Design, study_file: StudyFile, joined: Sequence[dict[str, Any]]) -> Design:
    """Return the design in which the sites that have not confirmed the roster add the whole noise."""
    names = [name for name, site in zip(study_file.sites, joined, strict=True) if not site["confirmed"]]
    if not (names and study_file.masked and design.experiment.privacy.noisy):
        return design
    notice(
        f"Warning: The roster is not confirmed at {listed(names, 20)}. Such a site adds the whole noise, so "
        "the results are less precise than planned."
    )
    return replace(design, plan=replace(design.plan, unconfirmed=len(names)))


def _with_their_noise(design: Design, joined: Sequence[dict[str, Any]]) -> Design:
    """Return the design with the noise that each site says it adds."""
    if not design.plan.multiplier:
        return design
    by_steps: dict[tuple[float, int], float] = {}
    for fold in design.folds:
        budgets = fold.cohorts.budgets(design.experiment.rounds)
        for client in fold.cohorts.members:
            rows, turns, site = fold.sizes[client], budgets[client], joined[client]
            steps, multiplier = (
                design.plan.noisy_steps(int(rows), int(turns)),
                site["multipliers"][fold.index],
            )
            by_steps[steps] = min(multiplier, by_steps.get(steps, multiplier))
    plan = replace(
        design.plan,
        multiplier=max(by_steps.values()),
        client_multipliers=by_steps if len(by_steps) > 1 else {},
    )
    return replace(design, plan=plan)
