"""A survival network's baseline hazard, which trains with its weights.

The task's baseline is that of all rows together. It falls over time as the rows at most risk leave, so a
network that kept it would learn scores that are too cautious.
"""

import copy
import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import nn

from fedsim.models.family import ModelSpec
from fedsim.models.neural.build import unpenalised
from fedsim.models.neural.inference import module_outputs
from fedsim.tasks.survival import SHIFTS, Survival


@dataclass(frozen=True)
class TrainedBaseline:
    """Turns each cause's score, and the `SHIFTS`, into log hazards by interval. Both maps are linear."""

    task: Survival

    @cached_property
    def of_scores(self) -> np.ndarray:
        return np.repeat(np.eye(self.task.causes, dtype=np.float32), len(self.task.edges), axis=1)

    @cached_property
    def of_shifts(self) -> np.ndarray:
        """It centres a cause's shifts, so that the score keeps the level, and is all that is explained.

        An interval has only a share of the events: the factor lets its shift learn as fast as a bias.
        """
        intervals = len(self.task.edges)
        centring = np.kron(np.eye(self.task.causes), np.eye(intervals) - 1 / intervals)
        return (math.sqrt(intervals) * centring).astype(np.float32)

    def log_hazards(self, scores: np.ndarray, shifts: np.ndarray) -> np.ndarray:
        return np.asarray(self.task.log_hazards(scores) + shifts @ self.of_shifts)

    def added_to(self, module: nn.Module) -> nn.Module:
        """Copy a module that gives scores into one that gives log hazards. Its weights keep their names."""
        module = copy.deepcopy(module)
        module.register_parameter(SHIFTS, nn.Parameter(torch.zeros(len(self.task.baseline))))
        module.register_forward_hook(self._after_forward)
        vars(module)["unpenalised"] = (*unpenalised(module), SHIFTS)
        return module

    def _after_forward(self, module: nn.Module, inputs: object, scores: torch.Tensor) -> torch.Tensor:
        by_interval = scores.reshape(len(scores), -1) @ scores.new_tensor(self.of_scores)
        shifts: torch.Tensor = getattr(module, SHIFTS)
        return (
            by_interval + shifts @ shifts.new_tensor(self.of_shifts) + shifts.new_tensor(self.task.baseline)
        )


def baseline_for(module: nn.Module, spec: ModelSpec) -> TrainedBaseline | None:
    """Give a baseline to a survival network that has only scores. A compiled module takes no new weight.

    Under privacy it gets none: clipped gradients overshoot, by as much as a fixed baseline falls short.
    """
    if not isinstance(spec.task, Survival) or spec.private or isinstance(module, torch.jit.ScriptModule):
        return None
    outputs = module_outputs(module, np.zeros((0, *spec.input_shape), spec.dtype)).shape[1]
    return TrainedBaseline(spec.task) if outputs == spec.task.causes else None
