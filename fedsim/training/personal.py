"""One fold's personal models. The federated model trains as it would without them, to compare them with."""

from dataclasses import replace

from fedsim.clients.local_data import LocalData
from fedsim.federation.loop import Rounds, require_finite, run_rounds
from fedsim.federation.personal import Finetune
from fedsim.models.family import Model
from fedsim.settings.client_options import built_option
from fedsim.training.encode import EncodedFold
from fedsim.training.federate import class_weights_of, federate
from fedsim.training.train import Training
from fedsim.training.workspace import Workspace
from fedsim.types import PERSONAL, TEST, TRAIN, ArrayDict, ModelId, Rows


def train_personal(
    encoded: EncodedFold, federated: Training, workspace: Workspace
) -> dict[ModelId, Training]:
    experiment, fold = encoded.design.experiment, encoded.fold
    if (method := built_option(experiment.personal, "personal")) is None:
        return {}
    key = f"personal-fold{fold.index}"
    checkpoint = workspace.jobs.path(f"checkpoint-{key}")

    def train() -> list[Training]:
        model, count = encoded.new_model(experiment.seed), fold.cohorts.clients
        rows = encoded.rows([*fold.by_client(TRAIN), *fold.by_client(TEST)], model)
        if isinstance(method, Finetune):
            epochs = method.epochs or experiment.local_epochs
            found = [
                _finetuned(encoded, model, each, rows[each], federated.weights, epochs)
                for each in range(count)
            ]
        else:
            # As many rounds as gave the kept model. Ditto repeats the very same messages.
            start, plan = encoded.start(model, experiment.seed), encoded.design.plan
            given = (workspace.engine, model, start, rows[:count], plan, experiment.seed)
            simulation = federate(encoded, *given, {}, personal=method)[0]
            label = f"the personal models (fold {fold.index + 1} of {len(encoded.design.folds)})"
            shared = run_rounds(simulation, start, federated.rounds.kept_round, label, checkpoint).weights
            found = [shared | state.personal for state in simulation.client_states()]
        trainer = model.trainer(experiment.optimizer)
        return [
            Training(Rounds(weights), trainer.outputs(weights, test.x, encoded.design.workers), trainer.path)
            for weights, test in zip(found, rows[count:], strict=True)
        ]

    trainings = workspace.jobs.once(key, train)
    checkpoint.unlink(missing_ok=True)
    return {replace(PERSONAL, client=client): each for client, each in enumerate(trainings)}


def _finetuned(
    encoded: EncodedFold, model: Model, client: int, rows: Rows, weights: ArrayDict, epochs: int
) -> ArrayDict:
    experiment = encoded.design.experiment
    data = LocalData(client, encoded.fold.index, experiment.seed, rows, rows[:0])
    draws = [data.draws("fine-tuning", epoch) for epoch in range(epochs)]
    trainer, class_weights = model.trainer(experiment.optimizer), class_weights_of(encoded, rows)
    fit = trainer.fit(weights, {}, rows, draws, turn=0, class_weights=class_weights)
    if not (
        encoded.design.plan.multiplier or experiment.attack.arguments
    ):  # Either may have destroyed the start.
        require_finite(fit.loss, fit.weights, f"in the fine-tuning of client {client}")
    return fit.weights
