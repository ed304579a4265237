"""A GLM without privacy, which trains by Newton steps, and the exact SHAP values of any linear model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from fedsim.errors import SettingsError
from fedsim.explain.attributions import Attributions, Explainer, UserMethod
from fedsim.models.family import WeightLayout
from fedsim.models.glm import newton, sums
from fedsim.models.glm.sums import INTERCEPTS, SLOPES, linear
from fedsim.models.settings import Optimizer
from fedsim.models.trainer import Fit
from fedsim.tasks.task import Task
from fedsim.types import ArrayDict, Rows


@dataclass(frozen=True)
class GlmModel:
    """A GLM without privacy, as a `Model`."""

    task: Task
    inputs: int
    l2: float

    trains_on_sums: ClassVar[bool] = True

    @property
    def zeros(self) -> ArrayDict:
        """The weights of a model that knows no input."""
        baseline = getattr(self.task, "baseline", None)
        intercepts = np.zeros(self.task.outputs[0]) if baseline is None else np.array(baseline)
        slopes = np.zeros((len(intercepts) if baseline is None else 1, self.inputs))
        return {SLOPES: slopes, INTERCEPTS: intercepts}

    def start(self, given: ArrayDict | None, warmup: int, generator: np.random.Generator) -> ArrayDict:
        """Give zero weights, or those `given` after checking their shapes."""
        zeros = self.zeros
        if given is None:
            return zeros
        shapes, given_shapes = (
            {name: array.shape for name, array in weights.items()} for weights in (zeros, given)
        )
        if given_shapes != shapes:
            raise SettingsError(
                f"The weights in start do not fit this GLM: it has {shapes}, not {given_shapes}."
            )
        return {name: given[name].astype(np.float64) for name in zeros}

    def layout(self, start: ArrayDict) -> WeightLayout:
        return WeightLayout(start, (SLOPES, INTERCEPTS))

    def features(self, encode: Callable[[np.ndarray | slice], np.ndarray], positions: np.ndarray) -> Any:
        return sums.design_matrix(encode(positions))

    def trainer(self, optimizer: Optimizer, sgd: object = None, custom: bool = False) -> "NewtonTrainer":
        return NewtonTrainer(self.task, self.server_step(optimizer))

    def server_step(self, optimizer: Optimizer) -> newton.NewtonStep:
        return newton.NewtonStep(self.l2)

    def outputs(self, weights: ArrayDict, x: np.ndarray) -> np.ndarray:
        return sums.linear(weights, x.reshape(len(x), self.inputs))

    def explainer(self, weights: ArrayDict, method: str | UserMethod, samples: int) -> Explainer:
        return linear_explainer(self.task, weights)

    def restored(self, weights: ArrayDict, training: bool = False) -> Any:
        """Copy the weights into a torch module with one linear layer."""
        import torch

        layer = torch.nn.utils.skip_init(torch.nn.Linear, self.inputs, len(weights[INTERCEPTS]))
        with torch.no_grad():
            layer.weight.copy_(torch.tensor(weights[SLOPES]))
            layer.bias.copy_(torch.tensor(weights[INTERCEPTS]))
        return torch.nn.Sequential(torch.nn.Flatten(), layer).eval()


@dataclass
class NewtonTrainer:
    """Trains a GLM by Newton steps.

    A client sends its derivatives. One set of rows takes the server's step itself, once an epoch.
    """

    task: Task
    step: newton.NewtonStep
    path: str = "newton"
    thread_safe: bool = True

    def gradient_sum(
        self, weights: ArrayDict, rows: Rows, generator: np.random.Generator, class_weights: np.ndarray | None
    ) -> ArrayDict:
        return sums.derivatives(self.task, weights, rows, class_weights)

    def fit(
        self,
        weights: ArrayDict,
        state: ArrayDict,
        rows: Rows,
        epochs: Sequence[np.random.Generator],
        *,
        class_weights: np.ndarray | None,
        **unused: Any,
    ) -> Fit:
        """Take one Newton step on these rows for each epoch."""
        for generator in epochs:
            totals = self.gradient_sum(weights, rows, generator, class_weights)
            weights, state = self.step(weights, totals, state)
        return Fit(weights, state, state["loss"].item() / len(rows), len(epochs))

    def outputs(self, weights: ArrayDict, x: np.ndarray, workers: int) -> np.ndarray:
        return sums.linear(weights, x)


def linear_explainer(task: Task, weights: ArrayDict) -> Explainer:
    """Make the exact SHAP explainer of a linear model.

    An input's value is its slope times its distance from the background's mean.
    """
    slopes = task.explained(weights[SLOPES].T.astype(np.float64)).T
    offset = task.explained_offset(len(weights[INTERCEPTS]))

    def explain(rows: Rows, background: np.ndarray, generator: np.random.Generator) -> Attributions:
        x, index = rows.x.reshape(len(rows), -1), task.explained_index(rows.y)
        centre = background.reshape(len(background), -1).mean(axis=0, dtype=np.float64)
        with np.errstate(all="ignore"):  # noise may have destroyed the weights
            values = (x - centre) * slopes[index]
            base = task.explained(linear(weights, centre[None]))[0, index] + offset
            outputs = task.explained(linear(weights, x))[np.arange(len(rows)), index] + offset
        return Attributions(values.reshape(rows.x.shape), base, outputs)

    return explain
