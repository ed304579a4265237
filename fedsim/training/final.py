"""The models that no fold trains: the final one on all rows, and a stored one that is only scored."""

import statistics
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from fedsim.clients.protocol import Clients
from fedsim.data.encoding.stored import encoder_from_json
from fedsim.data.encoding.table_fitting import TablePreparation
from fedsim.errors import SettingsError
from fedsim.federation.loop import Rounds
from fedsim.models.glm.equation import Equation, require_baseline
from fedsim.models.glm.family import Glm
from fedsim.settings.families import family_class
from fedsim.settings.glm_choice import glm_arguments
from fedsim.settings.model_choice import start_model
from fedsim.store.records import read_weights
from fedsim.tasks.registry import stored_task
from fedsim.tasks.survival import Survival
from fedsim.tasks.task import Task
from fedsim.training.design import Design, Fold
from fedsim.training.encode import EncodedFold
from fedsim.training.glm import fit_exactly
from fedsim.training.prepare import prepare_federated, scale_exactly
from fedsim.training.simulated import SimulatedClients
from fedsim.training.stored_doubts import stored_beside
from fedsim.training.train import Job, Training, train_federated
from fedsim.training.workspace import Workspace
from fedsim.types import ArrayDict


def train_final(
    design: Design, fold: Fold, clients: Clients, workspace: Workspace, kept_rounds: Sequence[int]
) -> tuple[EncodedFold, Training]:
    """Train the federated model on all rows. Where the folds stopped early, it takes their median rounds."""
    if issubclass(family_class(design.experiment.model), Glm) and not design.plan.enabled:
        encoded = scale_exactly(design, fold, clients.merged())
        fit = partial(fit_exactly, encoded, summing_clients(design, fold, clients))
        fitted = workspace.jobs.once("coefficients-MF", fit)
        workspace.consortium.announce(encoded)
        return encoded, Training(Rounds(fitted.fit.weights), np.zeros(0), "newton", glm=fitted)
    encoded = prepare_federated(design, fold, clients)
    if design.experiment.patience is not None:
        encoded = encoded.with_settings(rounds=statistics.median_high(kept_rounds), patience=None)
    job = Job(encoded, workspace, "final-MF", "the final model", design.experiment.seed)
    training = workspace.jobs.once(job.key, partial(train_federated, job, design.plan))
    job.checkpoint.unlink(missing_ok=True)
    return encoded, training


def summing_clients(design: Design, fold: Fold, clients: Clients) -> Clients:
    """Choose who answers a GLM's exact sums. In a simulation one client with all rows does so faster.

    Under masks the clients themselves do, unless they would split a site, whose rows are imputed together.
    """
    sites = design.dataset.sites
    if design.dataset.at_sites or (
        design.plan.masks_exact_sums and (sites is None or fold.owners_are(sites))
    ):
        return clients
    return SimulatedClients.of_one(design, fold, None)


def stored_model(design: Design, fold: Fold) -> tuple[EncodedFold, ArrayDict]:
    """Open the model that `rounds=0` scores, with the encoder and the task that it was trained with."""
    experiment, dataset = design.experiment, design.dataset
    table = dataset.preparation
    if equation := glm_arguments(experiment.model).get("equation"):
        assert isinstance(table, TablePreparation)
        model, weights = Equation.of(equation, "model.equation").model(table.columns, dataset.task)
        return EncodedFold(design, fold, model.encoder, model.task), weights
    start = Path(str(experiment.start)).expanduser()
    if "encoder" in (about := stored_beside(start)):
        task = stored_task(about.get("task", dataset.task.to_json()))
        if _outcome(task) != _outcome(dataset.task):
            raise SettingsError(
                f"start={start} predicts {task.description}, and not {dataset.task.description}."
            )
        if isinstance(task, Survival):
            require_baseline(horizon := dataset.task.to_json()["horizon"], max([task.horizon, *task.edges]))
            task = replace(task, horizon=horizon)
        task = task.judged_by(experiment.metric, experiment.threshold, experiment.balance_classes)
        encoded = EncodedFold(design, fold, encoder_from_json(about["encoder"]), task)
    elif isinstance(table, TablePreparation) or dataset.task.name != "classification":
        raise SettingsError(
            f"rounds=0 needs the scaling that start={start} was trained with, which a run stores beside the "
            "weights. Name a file in a run's models/ folder, or a model.json."
        )
    else:
        encoded = EncodedFold(design, fold, dataset.fit_encoder(np.zeros(0, np.int64)), dataset.task)
    if (stored := start_model(experiment)) and stored.target == experiment.model.target:
        return encoded, read_weights(start)
    return encoded, encoded.start(encoded.model, experiment.seed, warm=False)


def _outcome(task: Task) -> tuple[str, tuple[str, ...], int]:
    """Say what a task predicts: its kind, its classes, and its number of causes."""
    about = task.to_json()
    return task.name, tuple(about["classes"]), about.get("causes", 1)


def score_stored(design: Design, fold: Fold, workspace: Workspace) -> tuple[EncodedFold, Training]:
    """Predict all rows with the stored model. Real sites do that themselves."""
    encoded, weights = stored_model(design, fold)
    workspace.consortium.announce(encoded)
    outputs = np.zeros(0)
    if not design.dataset.at_sites:
        outputs = encoded.model.outputs(weights, encoded.rows([np.flatnonzero(fold.owners >= 0)])[0].x)
    return encoded, Training(
        Rounds(weights), outputs, "stored", dict.fromkeys(range(fold.cohorts.clients), 0)
    )
