"""The audit of the path that trained the model: a few rounds are played twice, with the same noise.

Every row is a canary, a copy of one row. In one play its loss has a huge weight, so that the real clipping
must cut it; in the other it has none. The second play shows the noise, and the difference shows how far one
clipped row, or client, moves a release. The model, its trainer, the plan and the engine are the run's own.
Adam, momentum and the strategy only process a release, and would bend the scores: plain SGD stands in.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from fedsim.federation.flower.simulation import Simulation
from fedsim.models.family import AuditedModel
from fedsim.models.settings import Optimizer
from fedsim.privacy.noise_fit import CanaryScores, fit_noise
from fedsim.settings.experiment import Experiment
from fedsim.settings.plugins import Plugin
from fedsim.store.records import storable
from fedsim.training.encode import EncodedFold
from fedsim.training.federate import federate
from fedsim.training.train import Training
from fedsim.training.workspace import Workspace
from fedsim.types import TRAIN, ArrayDict, Rows

_GRADIENT_MAGNITUDE = 1e4
_DRIFT = 0.05  # How far a turn may move the weights: the canaries' gradient must keep its direction.
_WANTED_SCORES = 5000
_MOST_ROUNDS = 12
_SERVER = -1


@storable
@dataclass(frozen=True)
class Replay:
    """The result of a replay. `fit` is None if the canaries moved nothing."""

    path: str
    rounds: int
    fit: list[float] | None


@dataclass
class _Observed:
    """What one client, or the server, released over the rounds. `canaries` counts each for every epoch."""

    rounds: int = 0
    canaries: int = 0
    shift: float = 0.0
    sums: ArrayDict = field(default_factory=dict)
    squares: dict[str, float] = field(default_factory=dict)

    def add(self, noise: ArrayDict, shift: float, canaries: int) -> None:
        """Add one round's release."""
        self.rounds, self.canaries, self.shift = self.rounds + 1, self.canaries + canaries, self.shift + shift
        for name, array in noise.items():
            self.sums[name] = self.sums.get(name, 0) + array
            self.squares[name] = self.squares.get(name, 0) + float(np.sum(array**2))

    def spread(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each array's sum of squares and degrees of freedom. Noise that repeats counts as none."""
        centred = self.rounds > 1
        repeated = np.array([np.sum(total**2) / self.rounds for total in self.sums.values()]) * centred
        sizes = np.array([total.size for total in self.sums.values()])
        return np.maximum([*self.squares.values()] - repeated, 0), sizes * (self.rounds - centred)


def replay(encoded: EncodedFold, trained: Training, workspace: Workspace) -> Replay:
    """Replay a few rounds with and without the canaries' gradients, and fit the noise that hides them."""
    plan, seed, last = encoded.design.plan, encoded.design.experiment.seed, trained.rounds.history[-1].traffic
    clip = (last and last.clip) or plan.clip
    encoded = _with_plain_steps(encoded, clip, fast=trained.path != "plain")
    assert isinstance(encoded.model, AuditedModel)
    model, clients = encoded.model.without_dropout(), _canaries(encoded)
    start = encoded.start(model, seed)
    (with_gradients, trainer), (without_gradients, _) = (
        federate(encoded, workspace.engine, model, start, clients, plan, seed, {}, np.array([weight]))
        for weight in (_GRADIENT_MAGNITUDE * clip, 0)
    )
    shared = model.layout(start).shared_of(start)
    weights, sizes = sum(array.size for array in shared.values()), encoded.fold.sizes
    sampled = plan.by_record and plan.noisy_steps(int(sizes.max()), 1)[0] < 1
    # Each weight gives a score of the noise in each round, and each row a draw of the batches.
    wanted = min(max(2, _WANTED_SCORES / (min(weights, sizes.sum()) if sampled else weights)), _MOST_ROUNDS)
    observed: dict[int, _Observed] = defaultdict(_Observed)
    for server_round in range(1, encoded.design.experiment.rounds + 1):
        moved, still = (
            _play(simulation, start, server_round, clip, plan.pooled)
            for simulation in (with_gradients, without_gradients)
        )
        for source in moved.keys() & still.keys():
            senders = list(without_gradients.server.received()) if source == _SERVER else [source]
            observed[source].add(*_compare(encoded, shared, moved[source], still[source], senders))
        if server_round >= wanted and any(releases.canaries for releases in observed.values()):
            break
    fit = fit_noise(list(_scores(encoded, observed)), plan.settings.mechanism)
    return Replay(trainer.path, server_round, fit and list(fit))


def _with_plain_steps(encoded: EncodedFold, clip: float, fast: bool) -> EncodedFold:
    """Switch to plain SGD and FedAvg, at a learning rate that barely moves the weights."""
    plan = encoded.design.plan
    rate, batch_size, epochs = 1.0, None, 1
    if plan.by_record:
        batch_size, epochs, sizes = plan.batch_size, plan.local_epochs, encoded.fold.sizes
        steps = plan.noisy_steps(int(sizes.max()), 1)[1]
        noisiness = plan.multiplier / (batch_size or math.inf) if steps > 1 else 1
        rate = _DRIFT / (clip * steps * max(1, noisiness))
    return encoded.with_settings(
        optimizer=Optimizer(name="sgd", lr=rate, batch_size=batch_size, momentum=0, weight_decay=0, decay=1),
        local_epochs=epochs,
        strategy=Plugin.of(Experiment.strategy),
        fast=fast,
    )


def _canaries(encoded: EncodedFold) -> list[Rows]:
    """Give each client as many copies of one canary row as it has rows."""
    [row] = encoded.rows([encoded.fold.positions(TRAIN)[:1]], encoded.model)
    target = encoded.task.made_up_targets(1)
    return [
        Rows(np.broadcast_to(row.x, (size, *row.x.shape[1:])), np.repeat(target, size, 0), np.arange(size))
        for size in encoded.fold.sizes
    ]


def _play(
    simulation: Simulation, start: ArrayDict, server_round: int, clip: float, pooled: bool
) -> dict[int, ArrayDict]:
    """Run one round from `start`, and return the weights that the adversary sees, by who released them."""
    if simulation.server.clip:
        simulation.server.clip = clip
    weights, traffic = simulation.advance(start, server_round)
    if not pooled:
        return simulation.server.received()
    return {_SERVER: weights} if traffic.released else {}


def _compare(
    encoded: EncodedFold, start: ArrayDict, moved: ArrayDict, still: ArrayDict, senders: list[int]
) -> tuple[ArrayDict, float, int]:
    """Compare the two plays of one release.

    Returns the noise that the adversary cannot subtract, the canaries' shift, and their number.
    """
    plan, epochs = encoded.design.plan, encoded.design.experiment.local_epochs
    rows = int(encoded.fold.sizes[senders].sum())
    # The server divides by the rows that replied, which can change from round to round.
    scale = rows if plan.by_record and plan.pooled else 1
    unknown = 1 - plan.known_shares / len(senders) if plan.settings.trust == "secagg" else 1
    noise = {name: (still[name] - start[name].astype(float)) * scale * math.sqrt(unknown) for name in start}
    a, b = (np.concatenate([weights[name].ravel() for name in start]) for weights in (moved, still))
    order = 1 if plan.settings.mechanism == "laplace" else 2
    rounding = np.linalg.norm(np.spacing(b), order) * math.sqrt(plan.noisy_steps(rows, 1)[1])
    shift = np.nan_to_num(np.linalg.norm(a - b.astype(float), order), nan=np.inf, posinf=np.inf) - rounding
    return noise, max(0.0, float(shift)) * scale, rows * epochs if plan.by_record else len(senders)


def _scores(encoded: EncodedFold, observed: dict[int, _Observed]) -> Iterator[CanaryScores]:
    """Yield each sender's observed noise, in units of the scale that the plan states."""
    plan, sizes = encoded.design.plan, encoded.fold.sizes
    budgets = encoded.fold.cohorts.budgets(encoded.design.experiment.rounds)
    for source, seen in sorted(observed.items()):
        sender_plan = plan if source == _SERVER else plan.for_client(int(sizes[source]), int(budgets[source]))
        rate, steps = (1.0, 1) if source == _SERVER else sender_plan.noisy_steps(int(sizes[source]), 1)
        if seen.shift:
            # Sized from the definition of a neighbour, and not from the plan's own idea of the sensitivity.
            sensitivity = seen.shift / seen.canaries * (2 if plan.replace_one else 1) * plan.count_cost
            squares, freedom = seen.spread()
            squares /= steps * (sender_plan.multiplier * sensitivity) ** 2
            yield CanaryScores(squares, freedom, round(seen.canaries / rate), rate)
