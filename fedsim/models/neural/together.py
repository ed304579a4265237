"""The path for a GPU: a round's clients take each step together, as one `torch.func.vmap` over their weights.

One small client leaves a GPU waiting for Python. Batches and noise are drawn as on the plain path.
"""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call, grad_and_value, vmap

from fedsim.models import optimizers
from fedsim.models.neural.autograd import AutogradTrainer
from fedsim.models.neural.batches import chunks, epoch_batches, row_weights
from fedsim.models.neural.build import in_training, trainable
from fedsim.models.neural.kernels.dropout import dropout_seed
from fedsim.models.settings import Optimizer
from fedsim.models.trainer import Fit, StepRule
from fedsim.privacy.mechanism import Mechanism
from fedsim.privacy.steps import PrivateSgd
from fedsim.runtime.batching import in_meeting, served
from fedsim.runtime.seeds import seeded_globals
from fedsim.tasks.task import Task
from fedsim.types import ArrayDict, Rows

MOST_WEIGHTS = 1_000_000
"""A larger model keeps a GPU busy by itself."""
_EXAMPLE_GRADIENTS = 2**28
_MOST_ROWS = 2**14


@dataclass(frozen=True)
class _Turn:
    """One client's request."""

    optimizer: Optimizer
    sgd: PrivateSgd | None
    weights: ArrayDict
    rows: Rows
    epochs: Sequence[np.random.Generator]
    class_weights: np.ndarray | None
    state: ArrayDict
    anchor: ArrayDict
    number: int = 0
    proximal_mu: float = 0.0


def can_go_together(model: nn.Module, task: Task, input_shape: tuple[int, ...]) -> bool:
    """Batches are padded to one size, so no row may affect another, and vmap must know every operation."""
    weights = trainable(model)
    plain = len(weights) == len(model.state_dict()) and all(
        each.dtype == torch.float32 for each in weights.values()
    )
    if not plain or sum(each.numel() for each in weights.values()) > MOST_WEIGHTS:
        return False
    cohort = _Cohort(model, task, "cpu")
    with seeded_globals(np.random.default_rng(0)), torch.no_grad():
        x = torch.randn(4, *input_shape)
        rows = Rows(x.numpy(), task.made_up_targets(4), np.arange(4))
        turn = _Turn(Optimizer(), None, {k: v.numpy() for k, v in weights.items()}, rows, (), None, {}, {})
        try:
            for mechanism in (None, Mechanism("none")):
                cohort.sums(cohort.stacked([turn.weights]), [turn], [rows], [mechanism])
            outputs = cohort.module.eval()(x)
            if not torch.allclose(outputs[:2], cohort.module(x[:2]), atol=1e-5):
                return False
            apart = [torch.cat([x[:2], other]) for other in (x[2:], 3 * x[2:] + 1)]
            first, second = (_seeded_outputs(cohort.module.train(), each)[:2] for each in apart)
        except (RuntimeError, ValueError, TypeError):
            return False
    return torch.allclose(first, second, atol=1e-5)


def _seeded_outputs(module: nn.Module, x: Tensor) -> Tensor:
    with seeded_globals(np.random.default_rng(0)):
        return module(x)


class TogetherTrainer(AutogradTrainer):
    """Outside a meeting of clients, and under a client rule, it is the plain path."""

    path, meets = "together", True

    def __init__(
        self, model: nn.Module, task: Task, optimizer: Optimizer, sgd: PrivateSgd | None, device: str
    ) -> None:
        super().__init__(model, task, optimizer, sgd, device)
        self._cohort = _Cohort(model, task, device, self._penalised)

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
        if rule or not in_meeting():
            options: dict[str, Any] = {"proximal_mu": proximal_mu, "anchor": anchor, "rule": rule}
            return super().fit(
                weights, state, rows, epochs, turn=turn, class_weights=class_weights, **options
            )
        given = (weights, rows, epochs, class_weights, state, anchor or weights, turn, proximal_mu)
        fit: Fit = served(self._cohort.fit, _Turn(self._optimizer, self._sgd, *given))
        return fit

    def gradient_sum(
        self, weights: ArrayDict, rows: Rows, generator: np.random.Generator, class_weights: np.ndarray | None
    ) -> ArrayDict:
        if not in_meeting():
            return super().gradient_sum(weights, rows, generator, class_weights)
        asked = _Turn(self._optimizer, self._sgd, weights, rows, [generator], class_weights, {}, {})
        return dict(served(self._cohort.gradient_sums, asked))


class _Cohort:
    """Weights, gradients and the optimizer's moments are matrices with a line for each client."""

    def __init__(self, model: nn.Module, task: Task, device: str, unpenalised: Any = ()) -> None:
        self.module, self._task, self._device = in_training(copy.deepcopy(model)), task, device
        self._shapes = {name: tuple(each.shape) for name, each in trainable(model).items()}
        self._sizes = [int(np.prod(shape)) for shape in self._shapes.values()]
        self._penalised = np.repeat([name not in unpenalised for name in self._shapes], self._sizes)

    def stacked(self, each: Sequence[ArrayDict], prefix: str = "") -> Tensor:
        lines = [np.concatenate([own[prefix + name].ravel() for name in self._shapes]) for own in each]
        return self._tensor(np.stack(lines))

    def _tensor(self, values: Any, dtype: Any = np.float32) -> Tensor:
        return torch.from_numpy(np.asarray(values, dtype)).to(self._device)

    def _named(self, line: Any, prefix: str = "") -> dict[str, Any]:
        parts = (
            line.split(self._sizes)
            if isinstance(line, Tensor)
            else np.split(line, np.cumsum(self._sizes)[:-1])
        )
        return {
            prefix + name: part.reshape(shape)
            for (name, shape), part in zip(self._shapes.items(), parts, strict=True)
        }

    def gradient_sums(self, turns: list[_Turn]) -> list[ArrayDict]:
        with seeded_globals(turns[0].epochs[0]):
            mechanisms = [each.sgd or Mechanism("none") for each in turns]
            totals, _ = self.sums(
                self.stacked([e.weights for e in turns]), turns, [e.rows for e in turns], mechanisms
            )
        return list(map(self._named, totals.cpu().numpy()))

    def fit(self, turns: list[_Turn]) -> list[Fit]:
        optimizer, flat = turns[0].optimizer, self.stacked([each.weights for each in turns])
        states = [optimizers.working_state(optimizer, each.state, each.weights) for each in turns]
        moments = {name: self.stacked(states, f"{name}/") for name in optimizers.moment_names(optimizer)}
        anchors, penalised = self.stacked([each.anchor for each in turns]), self._tensor(self._penalised)
        earlier = np.array([each[optimizers.STEPS][0] for each in states])
        rates = np.array([optimizers.learning_rate(each.optimizer, each.number) for each in turns])
        steps, seen, losses = np.zeros_like(earlier), np.zeros(len(turns)), flat.new_zeros(len(turns))
        schedules = list(map(_schedule, turns))
        with seeded_globals(copy.deepcopy(turns[0].epochs[0])):
            while due := {at: step for at, each in enumerate(schedules) if (step := next(each, None))}:
                places, (batches, divisors, draws) = list(due), zip(*due.values(), strict=True)
                own, lines = [turns[at] for at in places], self._tensor(places, np.int64)
                weights = flat[lines]
                total, loss = self.sums(weights, own, batches, [each.sgd for each in own])
                if any(each.sgd and each.sgd.scale for each in own):
                    blank = {"all": np.zeros(flat.shape[1], np.float32)}
                    total += self._tensor(
                        [t.sgd.noised(blank, d)["all"] for t, d in zip(own, draws, strict=True) if t.sgd]
                    )
                steps[places] += 1
                seen[places] += list(map(len, batches))
                numbers = [
                    divisors,
                    [each.proximal_mu for each in own],
                    rates[places],
                    (earlier + steps)[places],
                ]
                divisor, mu, rate, count = self._tensor(numbers)[:, :, None]
                gradient = total / divisor + mu * (weights - anchors[lines])
                gradient += optimizer.weight_decay * penalised * weights
                flat[lines] = weights - rate * _direction(optimizer, gradient, moments, lines, count)
                losses[lines] += loss
        arrays, kept = flat.cpu().numpy(), {name: each.cpu().numpy() for name, each in moments.items()}
        means, found = (losses.cpu().numpy() / np.maximum(seen, 1)).tolist(), []
        for at, state in enumerate(states):
            state[optimizers.STEPS] += steps[at]
            for name, each in kept.items():
                state |= self._named(each[at], f"{name}/")
            found.append(Fit(self._named(arrays[at]), state, means[at], int(steps[at])))
        return found

    def sums(
        self,
        flat: Tensor,
        turns: Sequence[_Turn],
        batches: Sequence[Rows],
        mechanisms: Sequence[Mechanism | None],
    ) -> tuple[Tensor, Tensor]:
        """Each client's summed gradient, clipped by example if it has a mechanism, and its summed loss."""
        self.module.to(self._device)
        weights = [row_weights(rows.y, each.class_weights) for rows, each in zip(batches, turns, strict=True)]
        padded = [self._padded(each) for each in ([e.x for e in batches], [e.y for e in batches], weights)]
        total, loss, clips = torch.zeros_like(flat), flat.new_zeros(len(flat)), mechanisms[0] is not None
        at_once = min(_EXAMPLE_GRADIENTS // flat.shape[1], _MOST_ROWS) if clips else _MOST_ROWS
        for part in chunks(padded[0].shape[1], max(1, at_once // len(flat))):
            x, y, weight = (each[:, part] for each in padded)
            if clips:
                counts = [len(rows.y[part]) for rows in batches]
                gradients, losses = self._clipped(flat, x, y, weight, counts, mechanisms)
            else:
                gradients, losses = vmap(grad_and_value(self._loss), randomness="different")(
                    flat, x, y, weight
                )
            total, loss = total + gradients, loss + losses
        return total, loss

    def _padded(self, arrays: Sequence[np.ndarray]) -> Tensor:
        """With rows of zeros, whose weight is then 0 too."""
        whole = np.zeros((len(arrays), max(map(len, arrays)), *arrays[0].shape[1:]), arrays[0].dtype)
        for line, array in zip(whole, arrays, strict=True):
            line[: len(array)] = array
        return torch.from_numpy(whole).to(self._device)

    def _loss(self, line: Tensor | dict[str, Tensor], x: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        outputs = functional_call(
            self.module, line if isinstance(line, dict) else self._named(line), (x.clone(),)
        )
        return (self._task.losses(outputs, targets) * weights).sum()

    def _clipped(
        self,
        flat: Tensor,
        x: Tensor,
        y: Tensor,
        weights: Tensor,
        counts: list[int],
        mechanisms: Sequence[Any],
    ) -> tuple[Tensor, Tensor]:
        by_example = vmap(grad_and_value(self._loss), (None, 0, 0, 0), randomness="different")
        by_client = vmap(lambda line, *rows: by_example(self._named(line), *rows), randomness="different")
        found, losses = by_client(flat, x[:, :, None], y[:, :, None], weights[:, :, None])
        parts, order = [each.reshape(*losses.shape, -1) for each in found.values()], mechanisms[0].order
        by_part = torch.stack([torch.linalg.vector_norm(each, order, dim=2) for each in parts]).double()
        norms, factors = torch.linalg.vector_norm(by_part, order, dim=0).cpu().numpy(), np.zeros(losses.shape)
        for at, (count, mechanism) in enumerate(zip(counts, mechanisms, strict=True)):
            factors[at, :count] = mechanism.factors(norms[at, :count])
        scaled = self._tensor(factors)
        if not np.isfinite(norms).all():  # Zero times NaN would spoil the other rows' sum.
            parts = [torch.where(scaled[:, :, None] > 0, each, 0) for each in parts]
        total = torch.cat([(scaled[:, None] @ each)[:, 0] for each in parts], dim=1)
        return total, torch.where(scaled > 0, losses, 0).sum(dim=1)


def _schedule(turn: _Turn) -> Iterator[tuple[Rows, float, np.random.Generator]]:
    for generator in turn.epochs:
        dropout_seed(generator)
        for batch, divisor in epoch_batches(turn.rows, turn.optimizer.batch_size, turn.sgd, generator):
            yield batch, divisor, generator


def _direction(
    optimizer: Optimizer, gradient: Tensor, moments: dict[str, Tensor], lines: Tensor, count: Tensor
) -> Tensor:
    """As in `optimizers.step`, where each client has taken its own `count` of steps."""
    if optimizer.name == "adam":
        moments["mean"][lines] = mean = moments["mean"][lines].lerp(gradient, 1 - optimizers.BETA_1)
        moments["square"][lines] = square = moments["square"][lines].lerp(gradient**2, 1 - optimizers.BETA_2)
        first, second = (
            -torch.expm1(count * np.log(beta)) for beta in (optimizers.BETA_1, optimizers.BETA_2)
        )
        return mean / first / ((square / second).sqrt() + optimizers.EPSILON)
    if optimizer.momentum:
        moments["velocity"][lines] = gradient = optimizer.momentum * moments["velocity"][lines] + gradient
    return gradient
