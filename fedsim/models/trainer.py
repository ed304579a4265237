"""A client's work on a model: what every family, and every training path, offers."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol, cast

import numpy as np

from fedsim.privacy.steps import PrivateSgd
from fedsim.types import ArrayDict, Rows

if TYPE_CHECKING:
    from torch import Tensor, nn


class StepRule(Protocol):
    """How a strategy changes each step of a torch module's training. Only autograd calls the last four."""

    def correction(self) -> ArrayDict | None:
        """Give what to add to each gradient, by parameter. A trainer then calls `set_mean_gradient`."""

    def set_mean_gradient(self, mean_gradient: ArrayDict, /) -> None:
        """Receive the mean of the steps' gradients, after any noise and before the correction."""

    def losses(self, losses: "Tensor", outputs: "Tensor", labels: "Tensor", /) -> "Tensor":
        """Change each example's loss, before class weights. Private steps do not call this."""

    def batch_penalty(
        self, model: "nn.Module", x: "Tensor", y: "Tensor", outputs: "Tensor", features: "Tensor | None", /
    ) -> "Tensor | None":
        """Give a term to add to the batch's mean loss, from its rows. Private steps do not call this."""

    def penalty(self, model: "nn.Module", /) -> "Tensor | None":
        """Give a term to add to the batch's mean loss. It sees no rows."""

    def gradients(self, model: "nn.Module", /) -> None:
        """Edit `.grad` in place, after any noise and before the optimizer's step."""


class Fit(NamedTuple):
    """The result of training on one set of rows.

    `loss` is the mean over the rows seen. It has no noise: under privacy it stays on the client.
    """

    weights: ArrayDict
    state: ArrayDict
    loss: float
    steps: int


class Trainer(Protocol):
    """Trains one architecture. It changes none of its inputs, and no call depends on an earlier one."""

    path: str
    thread_safe: bool
    """Whether `fit` and `gradient_sum` may run in several threads at once."""

    def fit(
        self,
        weights: ArrayDict,
        state: ArrayDict,
        rows: Rows,
        epochs: Sequence[np.random.Generator],
        *,
        turn: int,
        class_weights: np.ndarray | None,
        proximal_mu: float = 0,
        anchor: ArrayDict | None = None,
        rule: StepRule | None = None,
    ) -> Fit:
        """Train for one epoch with each generator. `state` is the optimizer's, and is empty at first.

        The proximal term pulls towards `anchor`, or else towards `weights`.

        A private step clips each example of a Poisson batch, adds noise to their sum and divides by the
        expected batch size. Only then do the proximal term, the rule and the optimizer see the gradient.
        """

    def gradient_sum(
        self, weights: ArrayDict, rows: Rows, generator: np.random.Generator, class_weights: np.ndarray | None
    ) -> ArrayDict:
        """Sum the rows' finite gradients, clipped but with no noise, for a `ServerStep`."""

    def outputs(self, weights: ArrayDict, x: np.ndarray, workers: int) -> np.ndarray:
        """Compute the model's raw outputs, (rows, outputs)."""


class SgdTrainer(Trainer, Protocol):
    """A trainer that takes steps of an optimizer."""

    def with_sgd(self, sgd: PrivateSgd, /) -> Trainer:
        """Copy a private trainer, with another clip or noise."""

    def with_lr(self, lr: float, /) -> Trainer:
        """Copy it, with another learning rate."""


def stepping(trainer: Trainer) -> SgdTrainer:
    """Give the trainer as one that takes steps. The settings refuse noise and rates for any other."""
    assert hasattr(trainer, "with_sgd"), f"The trainer on the {trainer.path} path takes no steps."
    return cast(SgdTrainer, trainer)
