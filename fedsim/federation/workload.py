"""How much a client trains in a turn: as the settings say or its strategy asks, unless it straggles."""

import math
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from fedsim.errors import SettingsError
from fedsim.federation.sampling import Cohorts
from fedsim.privacy.steps import ClientSteps
from fedsim.runtime.seeds import generator
from fedsim.validation import number, whole

EFFECTIVE_STEPS = "effective_steps"
"""In a strategy's config it asks for the metric of this name: the turn's steps, weighed by momentum."""


@dataclass(frozen=True)
class Workload:
    """The local training of one turn.

    `first_epoch` numbers the turn's random draws. An `lr` replaces the optimizer's. With `steps`, the only
    epoch ends after that many.
    """

    first_epoch: int
    epochs: int
    lr: float | None = None
    proximal_mu: float = 0.0
    steps: int | None = None


@dataclass(frozen=True)
class Stragglers:
    """The clients that finish only part of their work.

    In each round they are the `share` of those that are asked, rounded up or down at random.
    """

    cohorts: Cohorts
    share: float
    batch_size: int | None

    def finished(self, work: Workload, client: int, server_round: int, rows: int) -> Workload:
        """Return the part of `work` that a client finishes in this round.

        A straggler does from one to all but one of its epochs, or of the steps of its only epoch.
        """
        draws = generator(self.cohorts.seed, "stragglers", self.cohorts.fold, server_round)
        if client not in self.cohorts.some_of_round(server_round, self.share, draws):
            return work
        done = draws.random(self.cohorts.clients)[client]
        if work.epochs > 1:
            return replace(work, epochs=1 + int(done * (work.epochs - 1)))
        steps = math.ceil(rows / (self.batch_size or rows))
        return replace(work, steps=1 + int(done * (steps - 1))) if steps > 1 else work


def effective_steps(steps: int, earlier: int, momentum: float) -> float:
    """Count steps as FedNova does: the total weight that momentum gives their gradients.

    The velocity already holds `earlier` gradients.
    """
    carried = momentum ** (earlier + 1) * (1 - momentum**steps) / (1 - momentum)
    return (steps - carried) / (1 - momentum)


def _asked(config: Mapping[str, Any], *names: str) -> Any:
    """Read a setting from the strategy's config under any of its names, or give None.

    Flower's examples spell the keys with hyphens too.
    """
    given = {key: value for key, value in config.items() if key.replace("-", "_") in names}
    values = list(given.values())
    if any(value != values[0] for value in values[1:]):
        raise SettingsError(f"The strategy's config gives one setting twice, as {given}. Keep one of them.")
    return values[0] if values else None


def asked_workload(
    config: Mapping[str, Any],
    server_round: int,
    local_epochs: int,
    batch_size: int | None,
    privacy: ClientSteps,
) -> Workload:
    """Read a turn's workload from the strategy's config, and refuse what the client cannot heed."""
    epochs = _asked(config, "local_epochs", "epochs")
    epochs = local_epochs if epochs is None else whole("local_epochs in the strategy's config", epochs)
    if (lr := _asked(config, "lr", "learning_rate")) is not None:
        lr = number("lr in the strategy's config", lr, ends="[)")
        lr = max(lr, sys.float_info.min)  # A schedule may reach 0, which an Optimizer does not take.
    if (asked_size := _asked(config, "batch_size")) not in (None, batch_size):
        raise SettingsError(
            f"The strategy's config sets batch_size={asked_size}, but clients keep one batch size, which is "
            f"{batch_size or 'all their rows'}. Give it as optimizer.batch_size={asked_size}, or take the "
            "key out of the config."
        )
    if privacy.sends_sum and (lr is not None or epochs != local_epochs):
        raise SettingsError(
            f"The strategy's config sets {'local_epochs' if lr is None else 'lr'}, but these clients take no "
            "steps: each sends one sum over its rows, as under privacy.trust=central or secagg, or for a "
            "model that trains on sums. Take the key out of the config."
        )
    if privacy.sgd and epochs > local_epochs:
        raise SettingsError(
            f"The strategy asks for {epochs} local epochs in round {server_round}, and the privacy budget "
            f"pays for {local_epochs} a turn. Set local_epochs={epochs}, or ask for fewer."
        )
    # Noise is drawn by the epoch's number, so private turns must never share one.
    stride = local_epochs if privacy.sgd else epochs
    proximal_mu = float(_asked(config, "proximal_mu") or 0)
    return Workload((server_round - 1) * stride, epochs, lr, proximal_mu)
