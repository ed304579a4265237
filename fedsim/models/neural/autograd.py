"""The plain path: autograd on any module, on any device."""

import copy
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from fedsim.data.lazy_rows import LazyRows
from fedsim.models import optimizers
from fedsim.models.neural import per_example
from fedsim.models.neural.batches import epoch_batches, row_weights
from fedsim.models.neural.build import (
    in_training,
    light_copy,
    load_weights,
    trainable,
    unpenalised,
    weights_of,
)
from fedsim.models.neural.inference import module_outputs, outputs_and_features
from fedsim.models.neural.per_example_checks import clipping_method, refuse_batch_statistics, rows_at_once
from fedsim.models.neural.torch_compat import is_batch_norm
from fedsim.models.settings import Optimizer
from fedsim.models.trainer import Fit, StepRule
from fedsim.privacy.mechanism import Mechanism
from fedsim.privacy.steps import PrivateSgd
from fedsim.runtime.seeds import seeded_globals
from fedsim.tasks.task import Task
from fedsim.types import ArrayDict, Rows


class AutogradTrainer:
    """Trains any torch module by autograd."""

    path = "plain"
    thread_safe = False  # Dropout draws from torch's global generator.

    def __init__(
        self, model: nn.Module, task: Task, optimizer: Optimizer, sgd: PrivateSgd | None, device: str
    ) -> None:
        if sgd:
            refuse_batch_statistics(model)
        self._template = light_copy(model).cpu()
        self._task = task
        self._optimizer = optimizer
        self._penalised = dict.fromkeys(unpenalised(model), 0)
        self._sgd = sgd
        self._device = device
        self._methods: dict[tuple[int, ...], per_example.Method] = {}
        self._chunk_rows: dict[tuple[int, ...], int] = {}

    def clipping_method(self, input_shape: tuple[int, ...], dtype: str = "float32") -> per_example.Method:
        """Give the method for per-example gradients, which is found by trial once for each shape."""
        if input_shape not in self._methods:
            self._methods[input_shape] = clipping_method(self._template, self._task, input_shape, dtype)
            self._chunk_rows[input_shape] = rows_at_once(self._template, input_shape, dtype)
        return self._methods[input_shape]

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
        """Train for one epoch with each generator, by DP-SGD if the trainer is private."""
        model = self._model(weights)
        parameters = trainable(model)
        # A module can keep its batch, and a rule can hook into it. So under privacy the rows meet another.
        worker = self._model(weights) if self._sgd and rule else model
        anchors = (
            {name: self._tensor((anchor or weights)[name]) for name in parameters} if proximal_mu else {}
        )
        state = optimizers.working_state(self._optimizer, state, _arrays(parameters))
        moments = {name: self._tensor(array) for name, array in state.items()}
        correction = rule.correction() if rule else None
        corrections = {name: self._tensor(array) for name, array in (correction or {}).items()}
        totals = {name: torch.zeros_like(tensor) for name, tensor in corrections.items()}
        loss, seen, steps = 0.0, 0, 0
        for generator in epochs:
            with seeded_globals(generator), torch.enable_grad():
                for batch, divisor in epoch_batches(rows, self._optimizer.batch_size, self._sgd, generator):
                    model.zero_grad()
                    if self._sgd:
                        if worker is not model:
                            worker.load_state_dict(model.state_dict())
                        total, batch_loss = self._clipped_sum(worker, batch, class_weights)
                        for name, array in self._sgd.noised(total, generator).items():
                            parameters[name].grad = self._tensor(array) / divisor
                    else:
                        batch_loss = self._backward(model, batch, class_weights, rule)
                    # How far dropout has drawn from torch's generator would tell a rule the batch's size.
                    with nullcontext() if worker is model else seeded_globals(_rule_generator(steps)):
                        _add_penalties(model, anchors, proximal_mu, rule)
                    gradient = {
                        name: param.grad for name, param in parameters.items() if param.grad is not None
                    }
                    with torch.no_grad():
                        for name in gradient.keys() & corrections.keys():
                            totals[name] += gradient[name]
                            gradient[name] += corrections[name]
                        optimizers.step(self._optimizer, parameters, gradient, moments, turn, self._penalised)
                    loss, seen, steps = loss + batch_loss, seen + len(batch), steps + 1
        if rule and totals:
            rule.set_mean_gradient({name: total / max(steps, 1) for name, total in _arrays(totals).items()})
        return Fit(weights_of(model), _arrays(moments), loss / max(seen, 1), steps)

    def gradient_sum(
        self, weights: ArrayDict, rows: Rows, generator: np.random.Generator, class_weights: np.ndarray | None
    ) -> ArrayDict:
        """Sum the rows' finite gradients, clipped if the trainer is private."""
        model = self._model(weights)
        with seeded_globals(generator), torch.enable_grad():
            return self._clipped_sum(model, rows, class_weights)[0]

    def with_sgd(self, sgd: PrivateSgd) -> Self:
        other = copy.copy(self)
        other._sgd = sgd
        return other

    def with_lr(self, lr: float) -> Self:
        other = copy.copy(self)
        other._optimizer = replace(self._optimizer, lr=lr)
        return other

    def outputs(self, weights: ArrayDict, x: np.ndarray, workers: int) -> np.ndarray:
        # A module may draw random numbers in evaluation mode too.
        with seeded_globals(np.random.default_rng(0)):
            return module_outputs(self._model(weights), x)

    def _model(self, weights: ArrayDict) -> nn.Module:
        """Copy the template with these weights, on the device and in training mode."""
        model = light_copy(self._template)
        load_weights(model, weights)
        return in_training(model.to(self._device))

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(np.array(array)).to(self._device)

    def _tensors(self, batch: Rows, class_weights: np.ndarray | None) -> tuple[Tensor, Tensor, Tensor]:
        """Give a batch's inputs, targets and row weights as tensors on the device."""
        weights = row_weights(batch.y, class_weights)
        x = batch.x.for_training() if isinstance(batch.x, LazyRows) else batch.x
        return self._tensor(x), self._tensor(batch.y), self._tensor(weights)

    def _clipped_sum(
        self, model: nn.Module, batch: Rows, class_weights: np.ndarray | None
    ) -> tuple[ArrayDict, float]:
        """Sum a batch's clipped per-example gradients, and its losses."""
        method = self.clipping_method(batch.x.shape[1:], batch.x.dtype.name)
        most_rows = self._chunk_rows[batch.x.shape[1:]]
        mechanism, total, loss = self._sgd or Mechanism("none"), dict[str, Tensor](), 0.0
        for part in (isinstance(batch.x, LazyRows) and batch.x.chunks()) or [slice(None)]:
            tensors = self._tensors(batch[part], class_weights)
            sums, part_loss = per_example.clipped_sum(
                method, model, self._task, mechanism, tensors, most_rows
            )
            total = {name: total[name] + gradient for name, gradient in sums.items()} if total else sums
            loss = loss + part_loss
        return _arrays(total), loss

    def _backward(
        self, model: nn.Module, batch: Rows, class_weights: np.ndarray | None, rule: StepRule | None
    ) -> float:
        """Leave the mean gradient in `.grad`, and return the sum of the losses."""
        x, targets, weights = self._tensors(batch, class_weights)
        # One row has no batch statistics: it is normalised by the running ones.
        batch_norms = [
            module for module in model.modules() if len(x) == 1 and is_batch_norm(module) and module.training
        ]
        for layer in batch_norms:
            layer.eval()
        # A first layer may work in place, and a rule needs the rows as they came.
        outputs, features = outputs_and_features(model, x.clone()) if rule else (model(x), None)
        for layer in batch_norms:
            layer.train()
        losses = self._task.losses(outputs, targets)
        if rule:
            losses = rule.losses(losses, outputs, targets)
        loss = (losses * weights).mean()
        term = rule.batch_penalty(model, x, targets, outputs, features) if rule else None
        (loss if term is None else loss + term).backward()
        return loss.item() * len(x)


def _rule_generator(step: int) -> np.random.Generator:
    """Make the generator for a rule's step, from the seed that torch has in this epoch."""
    return np.random.default_rng([torch.initial_seed(), step])


def _add_penalties(
    model: nn.Module, anchors: dict[str, Tensor], proximal_mu: float, rule: StepRule | None
) -> None:
    """Apply to `.grad` the terms that see no rows: the proximal term, and the rule's changes."""
    for name, anchor in anchors.items():
        parameter = model.get_parameter(name)
        if parameter.grad is not None:
            parameter.grad += proximal_mu * (parameter.detach() - anchor)
    if rule:
        penalty = rule.penalty(model)
        if penalty is not None:
            penalty.backward()
        with torch.no_grad():
            rule.gradients(model)


def _arrays(tensors: dict[str, Tensor] | dict[str, nn.Parameter]) -> ArrayDict:
    return {name: tensor.detach().cpu().numpy() for name, tensor in tensors.items()}
