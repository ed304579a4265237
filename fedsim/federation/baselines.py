"""The models that a federation is compared with, as learners for the round loop."""

from dataclasses import dataclass, field

import numpy as np

from fedsim.clients.local_data import LocalData
from fedsim.federation.loop import require_finite
from fedsim.models.trainer import Trainer
from fedsim.types import ArrayDict


@dataclass
class Baseline:
    """Training on one set of rows, an epoch a round: the central model, or a client's local-only one."""

    trainer: Trainer
    data: LocalData
    class_weights: np.ndarray | None
    name: str
    state: ArrayDict = field(default_factory=dict)
    train_loss: float | None = None

    def begin(self, weights: ArrayDict) -> ArrayDict:
        return weights

    def advance(self, weights: ArrayDict, server_round: int) -> tuple[ArrayDict, None]:
        """Train for one epoch."""
        done, data = server_round - 1, self.data
        fit = self.trainer.fit(
            weights, self.state, data.train, data.epochs(done, 1), turn=done, class_weights=self.class_weights
        )
        require_finite(fit.loss, fit.weights, f"in epoch {server_round} of {self.name}")
        self.state, self.train_loss = fit.state, float(fit.loss)
        return fit.weights, None

    def snapshot(self) -> ArrayDict:
        return self.state

    def restore(self, snapshot: ArrayDict) -> None:
        self.state = snapshot
