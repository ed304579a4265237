"""The audit's trainings. They are jobs of their own, so the reported model is as it would be without them."""

import math
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from fedsim.analyses import privacy_spent  # noqa: F401 - its statement must be listed, and made, first
from fedsim.analyses.analysis import Analysis, TrainedFold, listed_analysis
from fedsim.analyses.replay import Replay, replay
from fedsim.federation.flower.strategies import build_strategy, client_rule, nested_strategies
from fedsim.federation.loop import Observation, run_rounds
from fedsim.models.family import PROBE, AuditedModel
from fedsim.privacy import noise_fit
from fedsim.privacy.audit import CONFIDENCE, best_bound, membership_roc, shown_epsilon
from fedsim.privacy.plan import PrivacyPlan
from fedsim.privacy.stages import epsilon_of_stage
from fedsim.runtime.seeds import generator
from fedsim.settings.client_options import WITHOUT_FAULTS
from fedsim.settings.experiment import Experiment
from fedsim.settings.plugins import Plugin
from fedsim.store.records import storable
from fedsim.training.design import Design
from fedsim.training.encode import EncodedFold, Encodings
from fedsim.training.federate import federate
from fedsim.training.train import Job, Trainings, train_federated
from fedsim.training.workspace import Workspace
from fedsim.types import FEDERATED, TEST, TRAIN, ArrayDict, Rows

_MOST_CANARIES = 1000
_MOST_MEMBERS = 10_000
_GRADIENT_MAGNITUDE = 1e3


@dataclass(frozen=True)
class AuditResult:
    """A lower bound on ε, what privacy.json says about it, the replay and the membership attacks' curves."""

    epsilon_lower_bound: float
    about: dict[str, Any]
    replayed: Replay | None
    membership: pd.DataFrame

    def record(self, plan: PrivacyPlan, ledger: list[dict[str, Any]]) -> dict[str, Any]:
        """Make the audit's entries in privacy.json. The estimate is for the client that spent most."""
        estimate: float | None = math.inf
        fit: dict[str, Any] | None = None
        if self.replayed:
            fit = {"kind": "parametric", "path": self.replayed.path, "rounds": self.replayed.rounds}
            estimate = None
        if fit and self.replayed and self.replayed.fit:
            (ratio, low, high), worst = self.replayed.fit, max(ledger, key=lambda entry: entry["epsilon"])
            client_plan = plan.for_client(worst["rows"], worst["budget"])
            # The accountant cannot go down to no noise. Less than this counts as none.
            least = min(0.4, max(0.01, 0.02 / client_plan.multiplier))

            def epsilon(share: float) -> float:
                """Compute the ε that this share of the stated noise would give."""
                weaker = replace(client_plan, multiplier=client_plan.multiplier * min(share, 100))
                return weaker.epsilon(worst["rows"], worst["turns"]) if share >= least else math.inf

            estimate = epsilon(ratio)
            fit |= {
                "noise_ratio": ratio,
                "confidence": noise_fit.CONFIDENCE,
                "epsilon_low": epsilon(max(high, least)),
                "epsilon_high": epsilon(low),
                "epsilon_low_at_half_the_noise": epsilon(max(high / 2, least)),
            }
        return {
            "epsilon_lower_bound": self.epsilon_lower_bound,
            "epsilon_estimate": estimate,
            "audit": {**self.about, "fit": fit},
        }


@storable
@dataclass(frozen=True)
class CanaryScores:
    """Each canary's coin, and the adversary's score for heads."""

    coins: np.ndarray
    scores: np.ndarray
    earlier_seconds: float


def audit(encodings: Encodings, trainings: Trainings, workspace: Workspace) -> AuditResult:
    """Audit a fold's private training: with canaries, a membership attack and a replay of a few rounds."""
    encoded, jobs = encodings[FEDERATED], workspace.jobs
    plan, reported = encoded.design.plan, trainings[FEDERATED][0].weights
    # Faults only cut a release short or process it, and would hide a leak from the canaries.
    faultless = encoded.with_settings(**WITHOUT_FAULTS)
    faultless = replace(faultless, fold=encoded.fold.with_one_row_a_record())  # A canary is a whole record.
    guessed = jobs.once("audit-canaries", partial(_canary_scores, _with_stock_strategy(faultless), workspace))
    bound = best_bound(guessed.coins, guessed.scores, plan.settings.delta)
    attacked = {"private": reported, "non-private": None} if plan.multiplier else {"non-private": reported}
    attacks, curves = [], []
    for name, weights in attacked.items():
        members, others = jobs.once(f"audit-{name}", partial(_log_likelihoods, encoded, workspace, weights))
        facts, fpr, tpr = membership_roc(members, others)
        attacks.append({"model": name, **facts})
        curves.append(pd.DataFrame({"model": name, "fpr": fpr, "tpr": tpr}))
    sees = "the global model of every round" if plan.pooled else "every message of the canary's client"
    about = {
        **asdict(bound),
        "canaries": len(guessed.coins),
        "confidence": CONFIDENCE,
        "adversary": f"chooses the canaries' gradients, and sees {sees}",
        "membership": attacks,
    }
    replaying = partial(replay, faultless, trainings[FEDERATED][0], workspace)
    replayed = jobs.once("audit-replay", replaying) if plan.multiplier else None
    return AuditResult(about.pop("epsilon"), about, replayed, pd.concat(curves, ignore_index=True))


def _with_stock_strategy(encoded: EncodedFold) -> EncodedFold:
    """Put FedAvg in place of a strategy with a user's code.

    That code may name a layer, and the canaries' model has other names. ε does not rest on it.
    """
    experiment, start = encoded.design.experiment, encoded.start(encoded.model, 0, warm=False)
    shared = encoded.model.layout(start).shared_of(start)
    strategy = build_strategy(experiment.strategy, shared, experiment.clients)
    parts = [*nested_strategies(strategy), client_rule(strategy)]
    if all(type(part).__module__.startswith(("flwr.", "fedsim.")) for part in parts if part is not None):
        return encoded
    return encoded.with_settings(strategy=Plugin.of(Experiment.strategy))


def _plant(encoded: EncodedFold, clients: list[Rows]) -> tuple[np.ndarray, np.ndarray]:
    """Turn rows into canaries, in place; sizes stay as they are. Returns each canary's coin and client."""
    design, plan = encoded.design, encoded.design.plan
    draws = generator(design.experiment.seed, "canaries")
    owners = np.repeat(np.arange(len(clients)), [len(rows) for rows in clients])
    numbers = owners
    if plan.by_record:
        count = max(2, min(_MOST_CANARIES, len(owners) // 2))
        numbers = np.full(len(owners), -1)
        numbers[draws.choice(len(owners), count, replace=False)] = np.arange(count)
    coins = draws.random(numbers.max() + 1) < 0.5
    signs = np.where(coins, 1.0, -1.0 if plan.replace_one else 0.0)
    for client, rows in enumerate(clients):
        canaries = numbers[owners == client]
        x = np.empty((len(rows), math.prod(rows.x.shape[1:]) + 2), np.float32)
        x[:, :-2] = rows.x.reshape(x[:, :-2].shape)
        x[:, -2], x[:, -1] = (
            canaries,
            np.where(canaries >= 0, signs[canaries] * _GRADIENT_MAGNITUDE * plan.clip, 0),
        )
        targets = rows.y.copy()
        targets[canaries >= 0] = encoded.task.made_up_targets(1)
        clients[client] = Rows(x, targets, rows.ids)
    homes = np.empty(len(coins), int)
    homes[numbers[numbers >= 0]] = owners[numbers >= 0]
    return coins, homes


def _canary_scores(encoded: EncodedFold, workspace: Workspace) -> CanaryScores:
    """Train with canaries, and score each one by how far it moved the weight that it aims at."""
    design, model, seed = encoded.design, encoded.model, encoded.design.experiment.seed
    clients = encoded.rows(encoded.fold.by_client(TRAIN), model)
    shape = clients[0].x.shape[1:]
    coins, homes = _plant(encoded, clients)
    assert isinstance(model, AuditedModel)
    audited, start = model.with_canaries(encoded.start(model, seed), shape, len(coins))
    simulation, _ = federate(encoded, workspace.engine, audited, start, clients, design.plan, seed, {})

    def watch(weights: ArrayDict, server_round: int, final: bool) -> list[Observation]:
        """Keep the probe's weights as the next round starts from them, and as the adversary sees them."""
        seen = weights[PROBE][0]
        if not design.plan.pooled:
            seen = np.full(len(coins), np.nan, np.float32)
            for client, sent in simulation.server.received().items():
                seen[homes == client] = sent[PROBE][0, homes == client]
        return [Observation(server_round, {"global": weights[PROBE][0], "seen": seen})]

    job = Job(encoded, workspace, "audit-canaries", "the audit's model", seed)
    done = run_rounds(simulation, start, design.experiment.rounds, job.label, job.checkpoint, watch=watch)
    starts = [start[PROBE][0], *(observation.arrays["global"] for observation in done.observations[:-1])]
    moves = [
        observation.arrays["seen"] - before
        for observation, before in zip(done.observations, starts, strict=True)
    ]
    # Heads has a positive gradient, so descent moves its weight down.
    return CanaryScores(coins, -np.nansum(moves, axis=0), done.earlier_seconds)


def _log_likelihoods(
    encoded: EncodedFold, workspace: Workspace, weights: ArrayDict | None
) -> list[np.ndarray]:
    """Compute the log-likelihoods of training rows and of test rows, for the membership attack.

    With no `weights` it first trains the same model without noise.
    """
    design, fold, seed = encoded.design, encoded.fold, encoded.design.experiment.seed
    if weights is None:
        job = Job(encoded, workspace, "audit-twin", "the audit's model without noise", seed)
        weights = train_federated(job, design.plan.without_noise()).weights
    members = generator(seed, "members").permutation(fold.positions(TRAIN))[:_MOST_MEMBERS]
    trainer = encoded.model.trainer(design.resolved.baseline.optimizer)
    return [
        encoded.task.log_likelihoods(trainer.outputs(weights, rows.x, design.workers), rows.y)
        for rows in encoded.rows([np.sort(members), fold.positions(TEST)], encoded.model)
    ]


@listed_analysis
class PrivacyAudit(Analysis):
    """Attacks the first fold's private training, and adds the result to the statement of privacy."""

    needs_pooled_rows = True

    @classmethod
    def applies(cls, design: Design) -> bool:
        return bool(design.experiment.privacy.audit)

    def add_fold(self, trained: TrainedFold) -> None:
        if trained.fold.index == 0:
            self._result = audit(trained.encodings, trained.trainings, self.workspace)
            self.results.tables["membership.csv"].append(self._result.membership)

    def finish(self) -> None:
        """Add the audit to privacy.json, and warn if its lower bound exceeds the stated ε."""
        privacy = self.results.privacy
        privacy |= self._result.record(self.design.plan, privacy["ledger"])
        if shown_epsilon(privacy) > epsilon_of_stage(privacy):
            self.results.warnings.append(
                f"The audit's lower bound on ε, {shown_epsilon(privacy):.3g}, is above the stated "
                f"{epsilon_of_stage(privacy):.3g}. Chance does this at most 6 times in 100. Do not rely "
                "on this ε until an audit with another seed has cleared it."
            )
