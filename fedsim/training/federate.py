"""Putting a federation together: its strategy, its server's program and its clients."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from fedsim.clients.local_data import LocalData
from fedsim.federation import transforms
from fedsim.federation.attacks import attackers, poisoned
from fedsim.federation.client import Client, ClientProgram
from fedsim.federation.flower.grids import Engine
from fedsim.federation.flower.server import ServerProgram
from fedsim.federation.flower.simulation import Simulation
from fedsim.federation.flower.strategies import build_strategy, client_rule
from fedsim.federation.pace import PacedTrainer
from fedsim.federation.personal import Ditto, kept_weights, without
from fedsim.federation.rules import needs_autograd
from fedsim.federation.workload import Stragglers
from fedsim.models.family import Model, StagedStep
from fedsim.models.trainer import Trainer
from fedsim.privacy.plan import PrivacyPlan
from fedsim.privacy.steps import ClientSteps, ServerSteps
from fedsim.settings.client_options import NONE, built_option
from fedsim.settings.plugins import Plugin
from fedsim.training.design import Design, Fold
from fedsim.training.encode import EncodedFold
from fedsim.types import ArrayDict, Rows


def round_steps(encoded: EncodedFold, plan: PrivacyPlan, model: Model) -> tuple[ClientSteps, ServerSteps]:
    """Return the client's and the server's steps in a round, with all of the client's transforms."""
    fold, experiment = encoded.fold, encoded.design.experiment
    if fold.groups is not None or plan.at_sites:
        plan = replace(plan, cap=encoded.cap)
    client, server = plan.steps(int(fold.sizes.max()), fold.cohorts.expected_replies, model.trains_on_sums)
    return client.among(transforms.ordered_transforms(experiment, client)), server


def offered_clients(fold: Fold, steps: ServerSteps) -> int:
    """Count the clients that a strategy is offered in a round."""
    return len(fold.cohorts.members) if steps.hides_cohort else fold.cohorts.size


class Federation:
    """One training's strategy and programs. It holds no rows, so a hub and each real site can make it too."""

    def __init__(
        self,
        encoded: EncodedFold,
        model: Model,
        start: ArrayDict,
        plan: PrivacyPlan,
        seed: int,
        personal: object = None,
    ) -> None:
        fold, experiment = encoded.fold, encoded.design.experiment
        kept = kept_weights(personal, getattr(model, "module", None), model.layout(start))
        layout = without(model.layout(start), kept)
        self.encoded, self._honest, self._plan = encoded, encoded.with_settings(attack=Plugin(NONE)), plan
        at_client, at_server = round_steps(self._honest, plan, model)
        self._attack = built_option(experiment.attack, "attack")
        self._attackers = attackers(experiment.attack, fold.cohorts)
        self._budgets = fold.cohorts.budgets(experiment.rounds).tolist()
        compression, optimizer = transforms.compression_of(experiment), experiment.optimizer
        stragglers = Stragglers(fold.cohorts, experiment.stragglers, optimizer.batch_size)
        shared = layout.shared_of(start)
        self.strategy = build_strategy(experiment.strategy, shared, offered_clients(fold, at_server))
        rule = client_rule(self.strategy)
        server_step = model.server_step(optimizer) if at_client.sends_sum else None
        trainer = model.trainer(optimizer, at_client.sgd, custom=needs_autograd(rule))
        self.program = ClientProgram(
            task=encoded.task,
            model=model,
            trainer=PacedTrainer(trainer, fold.pace, experiment.local_epochs) if fold.pace else trainer,
            layout=layout,
            sent=tuple(server_step.sums_like(shared) if server_step else shared),
            local_epochs=experiment.local_epochs,
            batch_size=optimizer.batch_size,
            keeps_optimizer=optimizer.keep_state,
            momentum=optimizer.momentum,
            stragglers=stragglers if stragglers.share else None,
            compressed=compression is not None,
            privacy=at_client,
            rule=rule,
            may_diverge=plan.multiplier > 0 or bool(self._attackers),
            kept=kept,
            ditto=(model.trainer(optimizer), personal.strength) if isinstance(personal, Ditto) else None,
            staged=isinstance(server_step, StagedStep),
        )
        self._programs = {(plan.multiplier, False): self.program}
        self.secret = encoded.design.noise_seed(seed, plan)
        coins = self.secret if isinstance(self.secret, bytes) else None
        self.server = ServerProgram(
            layout=layout,
            server_step=server_step,
            privacy=at_server,
            cohorts=replace(fold.cohorts, secret=coins),
            sizes=fold.sizes.tolist(),
            seed=seed,
            secret=self.secret,
            may_diverge=self.program.may_diverge,
            compression=compression,
        )

    def client(self, data: LocalData, class_weights: np.ndarray | None = None) -> Client:
        """Build one client, with its own noise scale and budget, and its attack if it is an attacker.

        `class_weights` replace those that the settings ask for.
        """
        budget, is_attacker = self._budgets[data.client], data.client in self._attackers
        if self._plan.by_record and data.size != self.encoded.fold.sizes[data.client]:
            raise RuntimeError("A client's records are not those that its noise is sized for.")
        client_plan = self._plan.for_client(data.size, budget)
        if (kind := (client_plan.multiplier, is_attacker)) not in self._programs:
            steps, _ = round_steps(
                self.encoded if is_attacker else self._honest, client_plan, self.program.model
            )
            self._programs[kind] = self.program.under(steps)
        if is_attacker:
            data = poisoned(data, self._attack, self.encoded.design.dataset.task)
        weights = class_weights_of(self.encoded, data.train) if class_weights is None else class_weights
        return Client(self._programs[kind], data, weights, budget)

    def simulated(
        self,
        engine: Engine,
        client_rows: Sequence[Rows],
        hooks: Mapping[str, object],
        class_weights: np.ndarray | None = None,
    ) -> Simulation:
        """Connect the server to a simulated client for each of `client_rows`."""
        fold, clients = self.encoded.fold, []
        for client, rows in enumerate(client_rows):
            local = LocalData(client, fold.index, self.secret, rows, rows[:0], fold.records(client))
            clients.append(self.client(local, class_weights))
        return Simulation(engine, clients, self.strategy, self.server, hooks)


def federate(
    encoded: EncodedFold,
    engine: Engine,
    model: Model,
    start: ArrayDict,
    client_rows: Sequence[Rows],
    plan: PrivacyPlan,
    seed: int,
    hooks: Mapping[str, object],
    class_weights: np.ndarray | None = None,
    personal: object = None,
) -> tuple[Simulation, Trainer]:
    """Simulate a federation with a client for each of `client_rows`, and give their trainer too."""
    federation = Federation(encoded, model, start, plan, seed, personal)
    return federation.simulated(engine, client_rows, hooks, class_weights), federation.program.trainer


def class_weights_of(encoded: EncodedFold, rows: Rows) -> np.ndarray | None:
    """Return the weight of each class in the loss on these rows, or None for no weights."""
    weights = encoded.class_weights
    if weights is None:
        weights = _balancing_weights(encoded.design, rows)
    if encoded.loss_weight == 1:
        return weights
    if weights is None:
        weights = np.ones(encoded.task.model_arguments.get("n_classes", 2), np.float32)
    return weights * np.float32(encoded.loss_weight)


def _balancing_weights(design: Design, rows: Rows) -> np.ndarray | None:
    """Return the weights that balance the classes: from these rows, or public ones under privacy.

    Weights fitted on a client's rows would let one row change every other row's gradient.
    """
    if not design.experiment.balance_classes:
        return None
    if design.plan.enabled:
        public = design.dataset.class_weights
        return None if public is None else np.array(public, np.float32)
    return design.dataset.task.balanced_weights(rows.y)
