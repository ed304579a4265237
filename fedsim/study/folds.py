"""Training a study's folds in turn, while helper processes do the last ones ahead."""

import sys
from collections.abc import Iterator
from functools import partial

from fedsim.analyses.analysis import Results, TrainedFold
from fedsim.analyses.explanations.scenarios import RowExplanations
from fedsim.clients.protocol import Clients
from fedsim.data.dataset import Dataset
from fedsim.data.encoding.table_fitting import TablePreparation
from fedsim.federation.flower.engines import open_engine
from fedsim.runtime.helpers import from_helpers
from fedsim.runtime.process import borrowed_process
from fedsim.training.design import Design, Fold
from fedsim.training.encode import Encodings
from fedsim.training.final import score_stored
from fedsim.training.history import RoundListener
from fedsim.training.train import Trainings, train_models, train_personal
from fedsim.training.workspace import Workspace
from fedsim.types import FEDERATED

_MOST_SHARED_INPUTS = 25_000_000


def trained_folds(
    design: Design, workspace: Workspace, listener: RoundListener, has_user_code: bool
) -> Iterator[TrainedFold]:
    """Prepare and train each fold's models. With `rounds=0` the one fold's model is the stored one."""
    consortium, train = workspace.consortium, partial(train_models, workspace=workspace, listener=listener)
    if not design.experiment.rounds:
        encoded, training = score_stored(design, fold := design.folds[0], workspace)
        clients = consortium.clients(design, fold, workspace.engine)
        yield TrainedFold(fold, clients, {FEDERATED: encoded}, {FEDERATED: [training]})
    elif design.experiment.folds:
        folds = iter(consortium.train_folds(design, workspace.engine, train))
        # A user's code may keep state, or expect to run in the user's own process.
        if has_user_code or not _helpers_can_take_folds(design):
            yield from (_with_personal(*trained, workspace) for trained in folds)
            return
        libraries = [name for name in ("torch", "numba") if name in sys.modules]
        for seconds in from_helpers(partial(_store_jobs, design, workspace), len(design.folds), libraries):
            workspace.jobs.seconds |= seconds or {}  # A helper's jobs are read back, as on resuming.
            yield _with_personal(*next(folds), workspace)


def _helpers_can_take_folds(design: Design) -> bool:
    """Say whether this is a simulation on this machine's CPU, of a table that is small enough to copy."""
    experiment, dataset = design.experiment, design.dataset
    is_local = not dataset.at_sites and (experiment.engine, experiment.device) == ("local", "cpu")
    return is_local and dataset.kind == "table" and _input_values(dataset) <= _MOST_SHARED_INPUTS


def _input_values(dataset: Dataset) -> int:
    """Estimate a table's rows x model inputs, where each category is an input."""
    width = len(dataset.features)
    if isinstance(table := dataset.preparation, TablePreparation):
        width += sum(
            dataset.rows[column.name].nunique() for column in table.columns if column.kind == "category"
        )
    return len(dataset) * width


def _store_jobs(design: Design, workspace: Workspace, index: int) -> dict[str, float]:
    """Train and explain one fold in a helper process, and return each stored job's seconds."""
    train = partial(train_models, workspace=workspace, listener=RoundListener(design, workspace.jobs.folder))
    with borrowed_process(design.experiment.seed, "cpu"), open_engine("local", design.workers) as engine:
        fold = workspace.consortium.train_fold(design, design.folds[index], engine, train)
        trained = _with_personal(*fold, workspace)
        if RowExplanations.applies(design):
            RowExplanations(design, workspace, Results()).add_fold(trained)
    return workspace.jobs.seconds


def _with_personal(
    fold: Fold, clients: Clients, encodings: Encodings, trainings: Trainings, workspace: Workspace
) -> TrainedFold:
    """Add the clients' personal models to a trained fold, if the settings ask for them."""
    personal = train_personal(encodings[FEDERATED], trainings[FEDERATED][0], workspace)
    encodings = {**encodings, **dict.fromkeys(personal, encodings[FEDERATED])}
    trainings = {**trainings, **{model: [training] for model, training in personal.items()}}
    return TrainedFold(fold, clients, encodings, trainings)
