"""The trainings of one fold: central, federated, local-only and personal. Each is one stored job."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fedsim.clients.explanations import UserHook
from fedsim.clients.local_data import LocalData
from fedsim.errors import TrainingError
from fedsim.federation.baselines import Baseline
from fedsim.federation.flower.grids import Engine
from fedsim.federation.loop import (
    Learner,
    Observation,
    Round,
    Rounds,
    Scorer,
    Stopping,
    Watcher,
    require_finite,
    run_rounds,
)
from fedsim.federation.personal import Finetune
from fedsim.models.family import Model
from fedsim.models.trainer import Trainer
from fedsim.privacy.plan import PrivacyPlan
from fedsim.runtime.seeds import generator, replicate_seed, seeded_globals
from fedsim.settings.client_options import built_option
from fedsim.store.records import storable
from fedsim.training.encode import EncodedFold, Encodings
from fedsim.training.federate import Federation, class_weights_of, federate
from fedsim.training.glm import FittedGlm, PrivateLearner
from fedsim.training.history import RoundListener
from fedsim.training.simulated import SimulatedClients
from fedsim.training.workspace import Workspace
from fedsim.types import (
    CENTRAL,
    FEDERATED,
    PERSONAL,
    TEST,
    TRAIN,
    VALIDATION,
    ArrayDict,
    ModelId,
    Request,
    Rows,
)


@storable
@dataclass
class Training:
    """A trained model. `outputs` are for its test rows, `path` names the trainer, `turns` is the ledger.

    `validation` has a reported model's scores on the validation rows.
    """

    rounds: Rounds
    outputs: np.ndarray
    path: str
    turns: dict[int, int] = field(default_factory=dict)
    validation: dict[str, float] = field(default_factory=dict)
    glm: FittedGlm | None = None
    """The fit of a GLM whose coefficients have errors."""

    @property
    def weights(self) -> ArrayDict:
        return self.rounds.weights

    @property
    def earlier_seconds(self) -> float:
        return self.rounds.earlier_seconds


Trainings = Mapping[ModelId, list[Training]]
"""For each model, the one that is reported, and then those from other seeds, which the floors need."""


@dataclass(frozen=True)
class Job:
    """One training, under a `key` of its own. Only a `reported` one is scored on the test rows each round."""

    encoded: EncodedFold
    workspace: Workspace
    key: str
    name: str
    seed: int
    reported: bool = False
    listen: Callable[[list[Round]], None] | None = None

    @property
    def label(self) -> str:
        number, folds = self.encoded.fold.index + 1, self.encoded.design.experiment.folds
        return f"{self.name} (fold {number} of {folds})" if number <= folds else self.name

    @property
    def checkpoint(self) -> Path:
        return self.workspace.jobs.path(f"checkpoint-{self.key}")

    def run(
        self,
        learner: Learner,
        trainer: Trainer,
        start: ArrayDict,
        rounds: int,
        held_out: list[Rows] | None,
        watch: Watcher | None = None,
    ) -> Training:
        """Run the rounds. `held_out` are the validation rows and the test rows, unless they lie at sites."""
        settled = None if self.encoded.private else self.encoded.family.settled
        if held_out is None or self.encoded.fold.index == self.encoded.design.experiment.folds:
            done = run_rounds(learner, start, rounds, self.label, self.checkpoint, settled=settled)
            return Training(done, np.zeros(0), trainer.path)
        design, (validation, test) = self.encoded.design, held_out
        experiment, task = design.experiment, self.encoded.task

        def scorer(rows: Rows) -> Scorer:
            """Make a function that scores weights on these rows."""
            return lambda weights: task.scores(trainer.outputs(weights, rows.x, design.workers), rows.y)

        judged, stopping = test if experiment.stop_on == "test" else validation, None
        if experiment.patience is not None and len(judged):
            stopping = Stopping(experiment.patience, task.stopping_metrics, scorer(judged))
        measure = scorer(test) if self.reported else None
        validated = self.reported and len(validation) > 0
        validate = scorer(validation) if validated and experiment.validation else None
        observers = (measure, watch, settled, validate, self.listen)
        done = run_rounds(learner, start, rounds, self.label, self.checkpoint, stopping, *observers)
        training = Training(done, trainer.outputs(done.weights, test.x, design.workers), trainer.path)
        if validated:
            outputs = trainer.outputs(done.weights, validation.x, design.workers)
            training.validation = task.final_scores(outputs, validation.y)
        return training


def train_models(encodings: Encodings, workspace: Workspace, listener: RoundListener) -> Trainings:
    """Train a fold's models, and retrain the central and federated ones from the floors' other seeds."""
    trainings = {
        model: [train_model(model, encoded, workspace, listener=listener)]
        for model, encoded in encodings.items()
    }
    explain = encodings[FEDERATED].design.experiment.explain
    if not (explain and explain.floors):
        return trainings

    for model, encoded in encodings.items():
        for number in range(1, explain.seeds) if model.client is None else ():
            reported = trainings[model][0]
            trainings[model].append(
                reported if encoded.seedless else train_model(model, encoded, workspace, number)
            )
    return trainings


def train_model(
    model: ModelId,
    encoded: EncodedFold,
    workspace: Workspace,
    replicate: int = 0,
    listener: RoundListener | None = None,
) -> Training:
    """Train one model of a fold from one seed, or read it back if its job is stored."""
    design, is_local = encoded.design, model.client is not None
    timed_as = "floors" if replicate else model.label if is_local else model.kind
    key = f"{timed_as}-fold{encoded.fold.index}-{model.name}-seed{replicate}"
    label = f"client {model.client} alone" if is_local else f"the {model.kind} model"
    if replicate:
        label += f", seed {replicate + 1}"
    seed = replicate_seed(design.experiment.seed, replicate)
    reported = not replicate and not is_local
    listen = partial(listener.catch_up, encoded.fold.index, model) if listener and reported else None
    job = Job(encoded, workspace, key, label, seed, reported, listen)
    if model == FEDERATED:
        train = partial(train_federated, job, design.plan)
    else:
        train = partial(_train_baseline, job, model.client)
    # A partition that leaves rows out decides the central model too.
    shared = model == CENTRAL and not encoded.fold.unowned
    training = workspace.jobs.once(key, train, share=workspace.central_id if shared else None)
    job.checkpoint.unlink(missing_ok=True)
    if listen:
        listen(training.rounds.history)
    return training


def _train_baseline(job: Job, client: int | None) -> Training:
    """Train the central model, or one client's local-only one. Neither is ever private."""
    encoded, design, fold = job.encoded, job.encoded.design, job.encoded.fold
    settings, model = design.resolved.baseline, encoded.new_model(job.seed)
    parts = [fold.positions(split, client) for split in (TRAIN, VALIDATION, TEST)]
    train, *held_out = encoded.rows(parts, model)
    if client is not None:
        settings = design.resolved.local_only(design.dataset, len(train))
    class_weights = design.dataset.task.balanced_weights(train.y) if settings.balance_classes else None
    trainer = model.trainer(settings.optimizer)
    data = LocalData(client or 0, fold.index, job.seed, train, train[:0])
    learner = Baseline(trainer, data, class_weights, job.label)
    epochs = settings.central_epochs if client is None else settings.rounds * settings.local_epochs
    return job.run(learner, trainer, encoded.start(model, job.seed), epochs, held_out)


def train_federated(job: Job, plan: PrivacyPlan) -> Training:
    """Train a federated model under `plan`, and record how many turns each client took."""
    encoded, engine = job.encoded, job.workspace.engine
    watch, hooks = _watcher(encoded, engine) if job.reported else (None, {})
    if plan.training_sums:
        return _train_private_glm(job, plan, watch)
    model = encoded.new_model(job.seed)
    start = encoded.start(model, job.seed)
    federation = Federation(encoded, model, start, plan, job.seed)
    simulation, held_out = job.workspace.consortium.connect(federation, engine, hooks)
    rounds = encoded.design.experiment.rounds
    training = job.run(simulation, federation.program.trainer, start, rounds, held_out, watch)
    if not any(done.traffic and done.traffic.released for done in training.rounds.history):
        raise TrainingError(
            f"No round changed {job.label}: the strategy chose no clients, too few replied, or it returned "
            "no weights. Check the strategy's settings, participation and dropout."
        )
    training.turns = simulation.server.turns()
    return training


def _train_private_glm(job: Job, plan: PrivacyPlan, watch: Watcher | None) -> Training:
    """Fit a GLM from the noised sums that `plan` pays for."""
    encoded, workspace = job.encoded, job.workspace
    fold, model, experiment = encoded.fold, encoded.model, encoded.design.experiment
    design = replace(encoded.with_settings(seed=job.seed).design, plan=plan)
    workspace.consortium.announce(encoded)
    learner = PrivateLearner(encoded, workspace.consortium.clients(design, fold, workspace.engine))
    parts = [fold.positions(VALIDATION), fold.positions(TEST)]
    held_out = None if design.dataset.at_sites else encoded.rows(parts, model)
    training = job.run(learner, model.trainer(experiment.optimizer), {}, experiment.rounds, held_out, watch)
    turns = dict.fromkeys(fold.cohorts.members.tolist(), experiment.rounds)
    return replace(training, path="noised newton", turns=turns, glm=learner.fitted)


def _watcher(encoded: EncodedFold, engine: Engine) -> tuple[Watcher, dict[str, Any]]:
    """Make the watcher that keeps weights for `explain.every` and runs the user's hooks.

    The hooks are returned too, for checkpoints.
    """
    experiment, fold = encoded.design.experiment, encoded.fold.index
    hooks: dict[str, Any] = {}
    for name, plugin in dict(experiment.hooks).items():
        with seeded_globals(generator(experiment.seed, f"making {name}", fold)):
            hooks[name] = plugin.instance("hook")
    clients = SimulatedClients.of_fold(encoded.design, encoded.fold, engine) if hooks else None
    periods = {name: getattr(hook, "every", 1) for name, hook in hooks.items()}
    kept_every = experiment.explain and experiment.explain.every

    def watch(weights: ArrayDict, server_round: int, final: bool) -> list[Observation]:
        """Keep this round's weights and run the hooks, where either is due."""
        observations = (
            [Observation(server_round, weights)] if kept_every and server_round % kept_every == 0 else []
        )
        for name, every in periods.items():
            if clients and (final or (every and server_round % every == 0)):
                query = UserHook(
                    name, hooks[name], encoded.model, weights, Request(fold, server_round, final)
                )
                answers = clients.ask(query, encoded, server_round, f"hook {name}")
                observations += [
                    Observation(server_round, arrays, name, client) for client, arrays in enumerate(answers)
                ]
        return observations

    return watch, hooks


def train_personal(
    encoded: EncodedFold, federated: Training, workspace: Workspace
) -> dict[ModelId, Training]:
    """Train each client's personal model, if the settings ask for one."""
    experiment, fold = encoded.design.experiment, encoded.fold
    if (method := built_option(experiment.personal, "personal")) is None:
        return {}
    key = f"personal-fold{fold.index}"
    checkpoint = workspace.jobs.path(f"checkpoint-{key}")

    def train() -> list[Training]:
        """Train all clients' personal models, and predict each client's test rows."""
        model, count = encoded.new_model(experiment.seed), fold.cohorts.clients
        rows = encoded.rows([*fold.by_client(TRAIN), *fold.by_client(TEST)], model)
        if isinstance(method, Finetune):
            epochs = method.epochs or experiment.local_epochs
            by_client = [
                _finetuned(encoded, model, client, rows[client], federated.weights, epochs)
                for client in range(count)
            ]
        else:
            # As many rounds as gave the kept model. Ditto repeats the very same messages.
            start, plan = encoded.start(model, experiment.seed), encoded.design.plan
            given = (workspace.engine, model, start, rows[:count], plan, experiment.seed)
            simulation = federate(encoded, *given, {}, personal=method)[0]
            label = f"the personal models (fold {fold.index + 1} of {len(encoded.design.folds)})"
            shared = run_rounds(simulation, start, federated.rounds.kept_round, label, checkpoint).weights
            by_client = [shared | state.personal for state in simulation.client_states()]
        trainer = model.trainer(experiment.optimizer)
        return [
            Training(Rounds(weights), trainer.outputs(weights, test.x, encoded.design.workers), trainer.path)
            for weights, test in zip(by_client, rows[count:], strict=True)
        ]

    trainings = workspace.jobs.once(key, train)
    checkpoint.unlink(missing_ok=True)
    return {replace(PERSONAL, client=client): training for client, training in enumerate(trainings)}


def _finetuned(
    encoded: EncodedFold, model: Model, client: int, rows: Rows, weights: ArrayDict, epochs: int
) -> ArrayDict:
    """Fine-tune the federated weights on one client's rows."""
    experiment = encoded.design.experiment
    data = LocalData(client, encoded.fold.index, experiment.seed, rows, rows[:0])
    draws = [data.draws("fine-tuning", epoch) for epoch in range(epochs)]
    trainer, class_weights = model.trainer(experiment.optimizer), class_weights_of(encoded, rows)
    fit = trainer.fit(weights, {}, rows, draws, turn=0, class_weights=class_weights)
    # Noise or an attack may have destroyed the start.
    if not (encoded.design.plan.multiplier or experiment.attack.arguments):
        require_finite(fit.loss, fit.weights, f"in the fine-tuning of client {client}")
    return fit.weights
