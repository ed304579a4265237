"""Choosing the training path."""

from torch import nn

from fedsim.privacy.mechanism import Mechanism
from fedsim.settings import Optimizer
from fedsim.training.interface import Fit, Trainer
from fedsim.training.plain import PlainTrainer

__all__ = ["Fit", "Trainer", "make_trainer"]


def make_trainer(
    model: nn.Module,
    optimizer: Optimizer,
    *,
    mechanism: Mechanism | None,
    device: str,
    fast: bool,
    custom: bool,
    input_shape: tuple[int, ...] | None = None,
) -> Trainer:
    """A fast path that knows the model, or else the plain one.

    A `mechanism` makes every step private for records. `custom` says that `fit` will get a `StepRule`.
    With `input_shape`, a model that mixes rows is refused now, and not at its first private step.
    """
    plain = PlainTrainer(model, optimizer, mechanism, device)
    if mechanism and input_shape:
        plain.clipping_method(tuple(input_shape))
    return plain
