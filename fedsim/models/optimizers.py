"""Adam, AdamW and SGD as torch.optim defines them, on NumPy arrays or tensors, with their state in the open.

torch.optim itself takes only tensors, and its first use imports torch._dynamo, which takes seconds.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedsim.models.settings import Optimizer
from fedsim.types import ArrayDict

BETA_1, BETA_2, EPSILON = 0.9, 0.999, 1e-8
STEPS = "steps"


def is_adam(optimizer: Optimizer) -> bool:
    """Say whether the optimizer keeps Adam's moments, as AdamW does too."""
    return optimizer.name in ("adam", "adamw")


def learning_rate(optimizer: Optimizer, turn: int) -> float:
    """Give the learning rate after `turn` decays."""
    return optimizer.lr * optimizer.decay**turn


def moment_names(optimizer: Optimizer) -> tuple[str, ...]:
    """Name the optimizer's moments. The state holds "<moment>/<parameter>" for each, and the steps."""
    if is_adam(optimizer):
        return ("mean", "square")
    return ("velocity",) if optimizer.momentum else ()


def working_state(optimizer: Optimizer, state: ArrayDict, parameters: ArrayDict) -> ArrayDict:
    """Copy `state` for `step` to change. The first, empty state becomes zeros."""
    if state:
        return {name: np.array(array) for name, array in state.items()}
    moments = {
        f"{moment}/{name}": np.zeros_like(array)
        for moment in moment_names(optimizer)
        for name, array in parameters.items()
    }
    return {STEPS: np.zeros(1, np.int64), **moments}


def step(
    optimizer: Optimizer,
    parameters: Mapping[str, Any],
    gradient: Mapping[str, Any],
    state: dict[str, Any],
    turn: int,
    penalised: Mapping[str, Any],
) -> None:
    """Take one optimizer step, changing `parameters` and `state` in place.

    Parameters with no gradient stay as they are.

    `penalised` multiplies the weight decay of the parameters that it names: by 0, or by a mask.
    """
    rate = learning_rate(optimizer, turn)
    state[STEPS] += 1
    steps = int(state[STEPS][0])
    for name, direction in gradient.items():
        parameter = parameters[name]
        if optimizer.name == "adamw":
            parameter *= 1 - rate * optimizer.weight_decay * penalised.get(name, 1)
        elif optimizer.weight_decay:
            direction = direction + optimizer.weight_decay * penalised.get(name, 1) * parameter
        if is_adam(optimizer):
            mean, square = state[f"mean/{name}"], state[f"square/{name}"]
            mean += (1 - BETA_1) * (direction - mean)
            square *= BETA_2
            square += (1 - BETA_2) * direction * direction
            denominator = square**0.5 / math.sqrt(1 - BETA_2**steps) + EPSILON
            direction = mean / denominator / (1 - BETA_1**steps)
        elif optimizer.momentum:
            velocity = state[f"velocity/{name}"]
            velocity *= optimizer.momentum
            velocity += direction
            direction = velocity
        parameter -= rate * direction


@dataclass(frozen=True)
class GradientStep:
    """A `ServerStep`: one step of the optimizer on the mean gradient."""

    optimizer: Optimizer
    unpenalised: tuple[str, ...] = ()

    def sums_like(self, shared: ArrayDict) -> ArrayDict:
        return shared

    def __call__(
        self, shared: ArrayDict, mean: ArrayDict, state: ArrayDict, turn: int
    ) -> tuple[ArrayDict, ArrayDict]:
        shared = {name: np.array(array) for name, array in shared.items()}
        gradient = {name: array.astype(shared[name].dtype) for name, array in mean.items()}
        state = working_state(self.optimizer, state, {name: shared[name] for name in gradient})
        with np.errstate(all="ignore"):
            step(self.optimizer, shared, gradient, state, turn, dict.fromkeys(self.unpenalised, 0))
        return shared, state
