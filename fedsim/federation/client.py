"""A client's turn in a round: train or sum, transform, and reply."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fedsim.clients.local_data import LocalData
from fedsim.federation.loop import require_finite
from fedsim.federation.rules import BoundRule, ClientRule, Turn, is_built_in
from fedsim.federation.transforms import transformed
from fedsim.federation.workload import EFFECTIVE_STEPS, Stragglers, Workload, asked_workload, effective_steps
from fedsim.models.family import Model, WeightLayout
from fedsim.models.optimizers import STEPS
from fedsim.models.trainer import Trainer, stepping
from fedsim.privacy.steps import ClientSteps
from fedsim.runtime.seeds import seeded_globals
from fedsim.store.records import arrays_to_bytes, storable
from fedsim.tasks.task import Task
from fedsim.types import ArrayDict, Rows, Scalar

ROUND, CLIP, BUFFERS = "fedsim.round", "fedsim.clip", "fedsim.buffers"
"""fedsim's own entries in a strategy's config, and among a reply's metrics."""


@dataclass(frozen=True, kw_only=True)
class ClientProgram:
    """The code and settings that all clients of one training share.

    `sent` names a message's arrays, in order.
    """

    task: Task
    model: Model
    trainer: Trainer
    layout: WeightLayout
    sent: tuple[str, ...]
    local_epochs: int
    batch_size: int | None = None
    keeps_optimizer: bool = True
    momentum: float = 0.0
    stragglers: Stragglers | None = None
    compressed: bool = False
    """The last transform gives the message itself, which the server decodes."""
    privacy: ClientSteps
    rule: ClientRule | None
    may_diverge: bool
    """A model that noise or an attack destroys is a result, and not an error."""
    kept: tuple[str, ...] = ()
    """The weights that stay at the client, under FedPer or FedBN."""
    ditto: tuple[Trainer, float] | None = None
    """The trainer of the client's own model, and how strongly that is pulled towards the global one."""
    staged: bool = False
    """The server takes a `StagedStep`."""

    def under(self, privacy: ClientSteps) -> "ClientProgram":
        """Return this program with the same private steps at another clip or noise scale."""
        trainer = stepping(self.trainer).with_sgd(privacy.sgd) if privacy.sgd else self.trainer
        return replace(self, privacy=privacy, trainer=trainer)


@storable
@dataclass
class ClientState:
    """What a client keeps between its turns. It never leaves the client."""

    turns: int = 0
    last_round: int = 0
    optimizer: ArrayDict = field(default_factory=dict)
    rule: ArrayDict = field(default_factory=dict)
    transforms: dict[int, ArrayDict] = field(default_factory=dict)
    personal: ArrayDict = field(default_factory=dict)
    personal_optimizer: ArrayDict = field(default_factory=dict)


@dataclass(frozen=True)
class Client:
    """One client of a training. Under privacy it takes at most `budget` turns, whatever a strategy asks."""

    program: ClientProgram
    data: LocalData
    class_weights: np.ndarray | None
    budget: int

    def take_turn(
        self, weights: ArrayDict, config: Mapping[str, Any], state: ClientState
    ) -> tuple[list[np.ndarray], int, dict[str, Scalar]]:
        """Do the client's work for one round, and return its message, aggregation weight and metrics.

        `state` is updated in place.
        Under an adaptive clip, the count behind it follows the message's arrays.
        """
        program, data = self.program, self.data
        server_round, rows, steps = int(config[ROUND]), data.size, program.privacy
        work = asked_workload(config, server_round, program.local_epochs, program.batch_size, steps)
        if program.stragglers:
            work = program.stragglers.finished(work, data.client, server_round, rows)
        if steps.count:
            steps = steps.at(float(config[CLIP]))
        if steps.sgd and work.steps:
            steps = replace(steps, sgd=replace(steps.sgd, most_steps=work.steps))
        train, filled = data.bounded_rows("a turn", server_round, steps.row_cap)
        if steps.sgd and filled is not None:
            steps = replace(steps, sgd=replace(steps.sgd, filled=filled))
        in_turn = self if steps is program.privacy else replace(self, program=program.under(steps))
        arrays, size, metrics = in_turn._reply(weights, train, config, work, state)
        if not steps.count:
            return arrays, size, metrics
        planned = program.privacy.noised_sums(rows, program.local_epochs)
        taken = steps.noised_sums(rows, work.epochs)
        # The server divides by the planned sums, and would take a shorter turn for a clip that is too low.
        count = steps.count(taken, data.draws("count noise", state.last_round)) * (planned / taken)
        return [*arrays, count], size, metrics

    def _reply(
        self, weights: ArrayDict, rows: Rows, config: Mapping[str, Any], work: Workload, state: ClientState
    ) -> tuple[list[np.ndarray], int, dict[str, Scalar]]:
        """Train or sum over `rows`, apply the transforms, and build the reply."""
        program, privacy, data = self.program, self.program.privacy, self.data
        server_round = int(config[ROUND])
        privacy.admit(server_round, state.last_round, self.budget - state.turns)
        metrics: dict[str, Scalar] = {}
        if program.ditto:
            self._train_personal(weights, work, state, *program.ditto)
        if privacy.sends_sum:
            [draws] = data.epochs(server_round - 1, 1)
            if privacy.sgd and privacy.sgd.filled is not None:
                privacy.sgd.count_blanks(~privacy.sgd.filled)
            total = program.trainer.gradient_sum(weights, rows, draws, class_weights=self.class_weights)
            message = transformed(privacy.transforms, total, data, server_round, state.transforms)
        else:
            message, metrics = self._train(weights, rows, config, work, state)
            if privacy.transforms:
                update = {name: message[name] - weights[name] for name in program.sent}
                update = transformed(privacy.transforms, update, data, server_round, state.transforms)
                # Strategies take weights. A secure sum takes the update, whose range is known.
                sends_update = privacy.masked or program.compressed
                message = update if sends_update else {name: weights[name] + update[name] for name in update}
        state.turns, state.last_round = state.turns + 1, server_round
        names = message if program.compressed else program.sent
        return [message[name] for name in names], privacy.weight(data.size), metrics

    def _train_personal(
        self, received: ArrayDict, work: Workload, state: ClientState, trainer: Trainer, strength: float
    ) -> None:
        """Train Ditto's personal model. It never leaves the client, so it needs no noise."""
        fit = trainer.fit(
            state.personal or self.program.layout.start,
            state.personal_optimizer,
            self.data.train,
            self.data.epochs(work.first_epoch, work.epochs),
            turn=state.turns,
            class_weights=self.class_weights,
            proximal_mu=strength,
            anchor=received,
        )
        if not self.program.may_diverge:
            require_finite(fit.loss, fit.weights, f"in the personal model of client {self.data.client}")
        state.personal, state.personal_optimizer = (
            fit.weights,
            fit.state if self.program.keeps_optimizer else {},
        )

    def _train(
        self, received: ArrayDict, rows: Rows, config: Mapping[str, Any], work: Workload, state: ClientState
    ) -> tuple[ArrayDict, dict[str, Scalar]]:
        """Run the local epochs from the received weights, and return the new weights and the metrics."""
        program, data, server_round = self.program, self.data, int(config[ROUND])
        received = received | state.personal if program.kept else received
        weights, bound = received, None
        if program.rule:
            start = copy.deepcopy(program.layout.shared_of(weights))
            turn = Turn(data.client, server_round, config, start, state.rule)
            bound = BoundRule(copy.deepcopy(program.rule), turn)
            weights, _ = self._call_rule(bound, "begin", weights)
        trainer = program.trainer if work.lr is None else stepping(program.trainer).with_lr(work.lr)
        fit = trainer.fit(
            weights,
            state.optimizer,
            self._rows_reached(rows, work, server_round),
            data.epochs(work.first_epoch, work.epochs),
            turn=state.turns,
            class_weights=self.class_weights,
            proximal_mu=work.proximal_mu,
            anchor=received,
            rule=bound,
        )
        if not program.may_diverge:
            require_finite(fit.loss, fit.weights, f"on client {data.client} in round {server_round}")
        earlier = int(state.optimizer[STEPS][0]) if STEPS in state.optimizer else 0
        state.optimizer = fit.state if program.keeps_optimizer else {}
        weights, from_rule = fit.weights, None
        if bound:
            weights, from_rule = self._call_rule(bound, "finish", weights)
            state.rule = {str(name): np.asarray(array) for name, array in state.rule.items()}
        if program.kept:
            state.personal = {name: weights[name] for name in program.kept}
        statistics: dict[str, Scalar] = {"train_loss": float(fit.loss)}
        if buffers := program.layout.buffers_of(weights):
            statistics[BUFFERS] = arrays_to_bytes(buffers)
        metrics = program.privacy.disclosed(statistics)
        if config.get(EFFECTIVE_STEPS) and program.privacy.tells_size:  # Steps tell no more than the size.
            metrics[EFFECTIVE_STEPS] = effective_steps(fit.steps, earlier, program.momentum)
        return weights, metrics | dict(from_rule or {})

    def _rows_reached(self, rows: Rows, work: Workload, server_round: int) -> Rows:
        """Select the rows in the batches that a straggler gets to.

        Private batches are each drawn from all rows.
        """
        stragglers = self.program.stragglers
        if not (work.steps and stragglers and stragglers.batch_size) or self.program.privacy.sgd:
            return rows
        draws = self.data.draws("rows reached", server_round)
        return rows[np.sort(draws.choice(len(rows), work.steps * stragglers.batch_size, replace=False))]

    def _call_rule(self, bound: BoundRule, method: str, weights: ArrayDict) -> tuple[ArrayDict, Any]:
        """Call the rule's `begin` or `finish`, and return the weights afterwards and its result."""
        if is_built_in(bound.rule):  # It needs no module, which takes longer to build than a small turn.
            return weights, getattr(bound.rule, method)(None, bound.turn)
        model = self.program.model.restored(weights, training=True)
        with seeded_globals(self.data.draws(method, bound.turn.round)):
            return bound.edit(method, model)

    def scores(self, weights: ArrayDict) -> dict[str, float]:
        """Score the weights on the training rows.

        A strategy may steer by these scores, and must never see test rows.
        """
        self.program.privacy.admit_scoring()
        rows = self.data.train
        return self.program.task.scores(self.program.trainer.outputs(weights, rows.x, 1), rows.y)
