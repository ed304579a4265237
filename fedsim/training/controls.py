"""The controls of one fold: models that each lack one more of the things that set the federated one apart.

    central -> matched  ->  iid  ->  unclipped -> clipped -> federated
         schedule   averaging  heterogeneity  clipping    noise

Without noise the federated model is the unclipped one. Faults lengthen the chain at its end, by a control for
each that the study has:

    uncompressed -> no stragglers -> honest -> federated
          compression       stragglers    attack

Each control trains from the seeds of the floors, by the federated model's settings. None is stored or scored.
"""

from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from fedsim.federation.pace import pace_of
from fedsim.federation.sampling import Cohorts
from fedsim.runtime.seeds import generator, replicate_seed
from fedsim.settings.client_options import WITHOUT_FAULTS, faults_of
from fedsim.settings.plugins import Plugin
from fedsim.training.design import Design, Fold
from fedsim.training.encode import EncodedFold, Encodings
from fedsim.training.federate import round_steps
from fedsim.training.prepare import prepare_privately
from fedsim.training.simulated import SimulatedClients
from fedsim.training.train import Job, train_federated
from fedsim.training.workspace import Workspace
from fedsim.types import CLIPPED, FEDERATED, IID, MATCHED, TRAIN, UNCLIPPED, WITHOUT, ArrayDict, ModelId

_WITHOUT_STRATEGY = (
    "The strategy did not run with all rows at one client ({}), so the matched control trains without it. "
    "Anything that the strategy does besides averaging then counts as an effect of federation on the "
    "explanations."
)


@dataclass
class Controls:
    """Each control's encoding, and its weights by seed. One that could not be trained has only a warning."""

    encodings: dict[ModelId, EncodedFold] = field(default_factory=dict)
    weights: dict[ModelId, list[ArrayDict]] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


def train_controls(encodings: Encodings, workspace: Workspace) -> Controls:
    """Train each control of a fold, once for each seed. A control that fails leaves a warning."""
    federated, controls = encodings[FEDERATED], Controls()
    explain = federated.design.experiment.explain
    if not (explain and explain.floors):
        return controls
    faultless = federated.with_settings(**WITHOUT_FAULTS)
    for model, encoded in (_encodings(faultless, workspace) | _with_fewer_faults(federated)).items():
        train = partial(_train, model, workspace=workspace, seeds=explain.seeds)
        # A user's strategy may fail in any way on clients that it was not written for, and a model may
        # diverge without its clip. Neither should cost the study its results.
        try:
            try:
                controls.weights[model] = train(encoded)
            except Exception as error:
                if model != MATCHED:
                    raise
                controls.weights[model] = train(_with_fedavg(encoded), variant="-plain")
                controls.warnings.append(_WITHOUT_STRATEGY.format(_reason(error)))
            controls.encodings[model] = encoded
        except Exception as error:
            controls.warnings.append(
                f"The {model.kind_in_words} control could not be trained in fold {encoded.fold.index}, so "
                f"its comparisons of explanations leave that fold out ({_reason(error)})."
            )
    return controls


def _reason(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".rstrip(".")


def _encodings(federated: EncodedFold, workspace: Workspace) -> dict[ModelId, EncodedFold]:
    """Prepare the fold for each control up to the clipped one.

    Under privacy they keep its protocol, and scale as it does, but with no noise in the statistics.
    """
    design, plan = federated.design, federated.design.plan
    if plan.settings.trust == "secagg":  # With no noise to share out, a secure sum is only a slower sum.
        plan = replace(plan, settings=replace(plan.settings, trust="central"))
    every_row = replace(federated.fold, groups=None)  # To bound a group's rows is a part of clipping.
    unclipped = replace(federated, design=replace(design, plan=plan.without_noise()), fold=every_row)
    if not plan.settings.noisy:
        return {MATCHED: unclipped, IID: unclipped}
    if design.private_preprocessing:
        clients = SimulatedClients.of_fold(unclipped.design, every_row, workspace.engine)
        unclipped = prepare_privately(unclipped.design, every_row, clients)
    only_clips = replace(design, plan=plan.clipping_only())
    clipped = replace(unclipped, design=only_clips, fold=federated.fold, cap=federated.cap)
    return {MATCHED: unclipped, IID: unclipped, UNCLIPPED: unclipped, CLIPPED: clipped}


def _with_fewer_faults(federated: EncodedFold) -> dict[ModelId, EncodedFold]:
    """Prepare a control for each fault, which lacks that fault and those after it."""
    faults = faults_of(federated.design.experiment)
    return {
        WITHOUT[fault]: federated.with_settings(**{later: WITHOUT_FAULTS[later] for later in faults[at:]})
        for at, fault in enumerate(faults)
    }


def shared_as(model: ModelId, design: Design, workspace: Workspace) -> str:
    """Return the id under which a sweep's studies share a control. One with noise is its study's own."""
    if model == CLIPPED and design.plan.grouped:  # Its cap follows the noise.
        return ""
    return "" if model in WITHOUT.values() and design.plan.settings.noisy else workspace.controls_id


def _with_fedavg(encoded: EncodedFold) -> EncodedFold:
    return encoded.with_settings(strategy=Plugin("flwr.server.strategy.FedAvg"))


def _train(
    model: ModelId, encoded: EncodedFold, workspace: Workspace, seeds: int, variant: str = ""
) -> list[ArrayDict]:
    """Train one control from each seed, and return the weights."""
    design = encoded.design

    def train(job: Job) -> ArrayDict:
        return train_federated(job, design.plan).weights

    fold = _one_client(encoded) if model == MATCHED else encoded.fold

    def replicated(replicate: int) -> ArrayDict:
        """Train the control from one seed, as a stored job."""
        seed = replicate_seed(design.experiment.seed, replicate)
        arranged = replace(encoded, fold=_with_iid_clients(design, fold, seed) if model == IID else fold)
        key = f"controls-fold{fold.index}-{model.name}{variant}-seed{replicate}"
        job = Job(arranged, workspace, key, f"the {model.kind_in_words} control, seed {replicate + 1}", seed)
        weights = workspace.jobs.once(key, partial(train, job), shared_as(model, design, workspace))
        job.checkpoint.unlink(missing_ok=True)
        return weights

    by_seed = [replicated(replicate) for replicate in range(1 if encoded.seedless else seeds)]
    return by_seed * seeds if encoded.seedless else by_seed


def _one_client(encoded: EncodedFold) -> Fold:
    """Give all rows to one client, which trains at the federation's pace.

    As a federation of one it keeps the strategy's optimizer and the stopping rule.
    """
    experiment, fold = encoded.design.experiment, encoded.fold
    by_size = round_steps(encoded, encoded.design.plan, encoded.model)[0].tells_size
    schedule = (experiment.rounds, experiment.local_epochs, experiment.optimizer.batch_size)
    pace = pace_of(fold.cohorts, fold.sizes, by_size, *schedule)
    cohorts = Cohorts(clients=1, seed=experiment.seed, fold=fold.index)
    return replace(fold, owners=np.zeros_like(fold.owners), cohorts=cohorts, pace=pace)


def _with_iid_clients(design: Design, fold: Fold, seed: int) -> Fold:
    """Deal the fold's training rows to IID clients of the same sizes.

    Each seed draws clients of its own, so that the luck of one draw does not pass for an effect.
    """
    train, owners = fold.positions(TRAIN), fold.owners.copy()
    groups = train if design.dataset.groups is None else design.dataset.groups[train]
    owners[train] = iid_owners(fold.sizes, groups, generator(seed, "clients drawn alike", fold.index))
    return replace(fold, owners=owners)


def iid_owners(sizes: np.ndarray, groups: np.ndarray, draws: np.random.Generator) -> np.ndarray:
    """Draw a client for each row at random. Groups stay whole, so `sizes` are met to within a group."""
    _, group, counts = np.unique(groups, return_inverse=True, return_counts=True)
    order, members = draws.permutation(len(counts)), np.flatnonzero(sizes)
    ends = np.searchsorted(counts[order].cumsum(), sizes[members].cumsum()) + 1
    # Every client keeps a group, however large those before it were.
    least = np.arange(1, len(members) + 1)
    ends = least + np.maximum.accumulate(np.clip(ends - least, 0, len(counts) - len(members)))
    return np.repeat(members, np.diff(ends, prepend=0))[np.argsort(order)][group]
