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
from fedsim.models.neural.per_example_checks import kept_bytes
from fedsim.models.settings import Optimizer
from fedsim.models.trainer import Fit, StepRule
from fedsim.privacy.mechanism import Mechanism
from fedsim.privacy.steps import PrivateSgd
from fedsim.runtime.batching import call_batched, is_batching
from fedsim.runtime.seeds import seeded_globals
from fedsim.tasks.task import Task
from fedsim.types import ArrayDict, Rows

MOST_WEIGHTS = 1_000_000
"""A larger model keeps a GPU busy by itself."""
_MOST_ROWS = 2**14
_MEMORY_SHARE = 1 / 8
"""Of the card's memory, for one pass. The backward pass and the clipping take a few times as much."""
_BYTES_WITHOUT_A_CARD = 2**30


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
    """Whether a model's clients can be trained at once, by vmap.

    Batches are padded to one size, so no row may affect another, and vmap must know every operation.
    """
    weights = trainable(model)
    plain = len(weights) == len(model.state_dict()) and all(
        weight.dtype == torch.float32 for weight in weights.values()
    )
    if not plain or sum(weight.numel() for weight in weights.values()) > MOST_WEIGHTS:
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
            first, second = (_seeded_outputs(cohort.module.train(), batch)[:2] for batch in apart)
        except (RuntimeError, ValueError, TypeError):
            return False
    return torch.allclose(first, second, atol=1e-5)


def _bytes_for_a_pass(device: str) -> int:
    """Size a pass by the card's whole memory. What is free varies, and would change the rounding."""
    if torch.device(device).type != "cuda":
        return _BYTES_WITHOUT_A_CARD
    return int(_MEMORY_SHARE * torch.cuda.get_device_properties(device).total_memory)


def _seeded_outputs(module: nn.Module, x: Tensor) -> Tensor:
    with seeded_globals(np.random.default_rng(0)):
        return module(x)


class TogetherTrainer(AutogradTrainer):
    """Trains a round's clients at once on a GPU.

    Outside `map_batched`, and under a client rule, it is the plain path.
    """

    path, batches_steps = "together", True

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
        """Train one client, in one batch with the others that train at the same time."""
        if rule or not is_batching():
            options: dict[str, Any] = {"proximal_mu": proximal_mu, "anchor": anchor, "rule": rule}
            return super().fit(
                weights, state, rows, epochs, turn=turn, class_weights=class_weights, **options
            )
        given = (weights, rows, epochs, class_weights, state, anchor or weights, turn, proximal_mu)
        fit: Fit = call_batched(self._cohort.fit, _Turn(self._optimizer, self._sgd, *given))
        return fit

    def gradient_sum(
        self, weights: ArrayDict, rows: Rows, generator: np.random.Generator, class_weights: np.ndarray | None
    ) -> ArrayDict:
        """Sum one client's gradients, in one batch with the others that ask at the same time."""
        if not is_batching():
            return super().gradient_sum(weights, rows, generator, class_weights)
        asked = _Turn(self._optimizer, self._sgd, weights, rows, [generator], class_weights, {}, {})
        return dict(call_batched(self._cohort.gradient_sums, asked))


class _Cohort:
    """Trains several clients at once. Weights, gradients and moments have a row for each client."""

    def __init__(self, model: nn.Module, task: Task, device: str, unpenalised: Any = ()) -> None:
        self.module, self._task, self._device = in_training(copy.deepcopy(model)), task, device
        self._shapes = {name: tuple(weight.shape) for name, weight in trainable(model).items()}
        self._sizes = [int(np.prod(shape)) for shape in self._shapes.values()]
        self._penalised = np.repeat([name not in unpenalised for name in self._shapes], self._sizes)
        self._row_bytes = 0

    def stacked(self, by_client: Sequence[ArrayDict], prefix: str = "") -> Tensor:
        """Flatten each client's arrays into one row of a matrix."""
        vectors = [
            np.concatenate([arrays[prefix + name].ravel() for name in self._shapes]) for arrays in by_client
        ]
        return self._tensor(np.stack(vectors))

    def _tensor(self, values: Any, dtype: Any = np.float32) -> Tensor:
        return torch.from_numpy(np.asarray(values, dtype)).to(self._device)

    def _named(self, vector: Any, prefix: str = "") -> dict[str, Any]:
        """Split one client's flat vector into arrays by parameter name."""
        parts = (
            vector.split(self._sizes)
            if isinstance(vector, Tensor)
            else np.split(vector, np.cumsum(self._sizes)[:-1])
        )
        return {
            prefix + name: part.reshape(shape)
            for (name, shape), part in zip(self._shapes.items(), parts, strict=True)
        }

    def gradient_sums(self, turns: list[_Turn]) -> list[ArrayDict]:
        """Sum each client's clipped gradients."""
        with seeded_globals(turns[0].epochs[0]):
            mechanisms = [turn.sgd or Mechanism("none") for turn in turns]
            totals, _ = self.sums(
                self.stacked([turn.weights for turn in turns]),
                turns,
                [turn.rows for turn in turns],
                mechanisms,
            )
        return list(map(self._named, totals.cpu().numpy()))

    def fit(self, turns: list[_Turn]) -> list[Fit]:
        """Train the clients in lockstep, until each has used up its batches."""
        optimizer, flat = turns[0].optimizer, self.stacked([turn.weights for turn in turns])
        states = [optimizers.working_state(optimizer, turn.state, turn.weights) for turn in turns]
        moments = {name: self.stacked(states, f"{name}/") for name in optimizers.moment_names(optimizer)}
        anchors, penalised = self.stacked([turn.anchor for turn in turns]), self._tensor(self._penalised)
        earlier = np.array([state[optimizers.STEPS][0] for state in states])
        rates = np.array([optimizers.learning_rate(turn.optimizer, turn.number) for turn in turns])
        steps, seen, losses = np.zeros_like(earlier), np.zeros(len(turns)), flat.new_zeros(len(turns))
        schedules = list(map(_schedule, turns))
        with seeded_globals(copy.deepcopy(turns[0].epochs[0])):
            while due := {
                at: step for at, batch_stream in enumerate(schedules) if (step := next(batch_stream, None))
            }:
                places, (batches, divisors, draws) = list(due), zip(*due.values(), strict=True)
                active, indices = [turns[at] for at in places], self._tensor(places, np.int64)
                weights = flat[indices]
                total, loss = self.sums(weights, active, batches, [turn.sgd for turn in active])
                if any(turn.sgd and turn.sgd.scale for turn in active):
                    blank = {"all": np.zeros(flat.shape[1], np.float32)}
                    total += self._tensor(
                        [
                            turn.sgd.noised(blank, generator)["all"]
                            for turn, generator in zip(active, draws, strict=True)
                            if turn.sgd
                        ]
                    )
                steps[places] += 1
                seen[places] += list(map(len, batches))
                numbers = [
                    divisors,
                    [turn.proximal_mu for turn in active],
                    rates[places],
                    (earlier + steps)[places],
                ]
                divisor, mu, rate, count = self._tensor(numbers)[:, :, None]
                gradient = total / divisor + mu * (weights - anchors[indices])
                if optimizer.name == "adamw":
                    weights = weights * (1 - rate * optimizer.weight_decay * penalised)
                else:
                    gradient += optimizer.weight_decay * penalised * weights
                flat[indices] = weights - rate * _direction(optimizer, gradient, moments, indices, count)
                losses[indices] += loss
        arrays, kept = flat.cpu().numpy(), {name: moment.cpu().numpy() for name, moment in moments.items()}
        means, fits = (losses.cpu().numpy() / np.maximum(seen, 1)).tolist(), []
        for at, state in enumerate(states):
            state[optimizers.STEPS] += steps[at]
            for name, moment in kept.items():
                state |= self._named(moment[at], f"{name}/")
            fits.append(Fit(self._named(arrays[at]), state, means[at], int(steps[at])))
        return fits

    def sums(
        self,
        flat: Tensor,
        turns: Sequence[_Turn],
        batches: Sequence[Rows],
        mechanisms: Sequence[Mechanism | None],
    ) -> tuple[Tensor, Tensor]:
        """Sum each client's gradients, clipped by example if it has a mechanism, and its losses."""
        self.module.to(self._device)
        weights = [row_weights(rows.y, turn.class_weights) for rows, turn in zip(batches, turns, strict=True)]
        padded = [
            self._padded(arrays)
            for arrays in ([rows.x for rows in batches], [rows.y for rows in batches], weights)
        ]
        total, loss, clips = torch.zeros_like(flat), flat.new_zeros(len(flat)), mechanisms[0] is not None
        row_bytes = self._kept_bytes(padded[0].shape[2:]) + (4 * flat.shape[1] if clips else 0)
        at_once = min(_bytes_for_a_pass(self._device) // row_bytes, _MOST_ROWS)
        for part in chunks(padded[0].shape[1], max(1, at_once // len(flat))):
            x, y, weight = (tensor[:, part] for tensor in padded)
            if clips:
                counts = [len(rows.y[part]) for rows in batches]
                gradients, losses = self._clipped(flat, x, y, weight, counts, mechanisms)
            else:
                gradients, losses = vmap(grad_and_value(self._loss), randomness="different")(
                    flat, x, y, weight
                )
            total, loss = total + gradients, loss + losses
        return total, loss

    def _kept_bytes(self, input_shape: tuple[int, ...]) -> int:
        """Measure, once, the bytes that autograd keeps for each row."""
        if not self._row_bytes:
            self._row_bytes = kept_bytes(copy.deepcopy(self.module).cpu(), input_shape, "float32")
        return self._row_bytes

    def _padded(self, arrays: Sequence[np.ndarray]) -> Tensor:
        """Stack the clients' arrays, padded to one length with rows of zeros, whose weight is 0 too."""
        whole = np.zeros((len(arrays), max(map(len, arrays)), *arrays[0].shape[1:]), arrays[0].dtype)
        for slot, array in zip(whole, arrays, strict=True):
            slot[: len(array)] = array
        return torch.from_numpy(whole).to(self._device)

    def _loss(
        self, parameters: Tensor | dict[str, Tensor], x: Tensor, targets: Tensor, weights: Tensor
    ) -> Tensor:
        """Compute one client's summed, weighted loss at these parameters."""
        outputs = functional_call(
            self.module, parameters if isinstance(parameters, dict) else self._named(parameters), (x.clone(),)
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
        """Sum each client's clipped per-example gradients, and the losses of the examples kept."""
        by_example = vmap(grad_and_value(self._loss), (None, 0, 0, 0), randomness="different")
        by_client = vmap(lambda vector, *rows: by_example(self._named(vector), *rows), randomness="different")
        gradients, losses = by_client(flat, x[:, :, None], y[:, :, None], weights[:, :, None])
        parts = [gradient.reshape(*losses.shape, -1) for gradient in gradients.values()]
        order = mechanisms[0].order
        by_part = torch.stack([torch.linalg.vector_norm(part, order, dim=2) for part in parts]).double()
        norms, factors = torch.linalg.vector_norm(by_part, order, dim=0).cpu().numpy(), np.zeros(losses.shape)
        for at, (count, mechanism) in enumerate(zip(counts, mechanisms, strict=True)):
            factors[at, :count] = mechanism.factors(norms[at, :count])
        scaled = self._tensor(factors)
        if not np.isfinite(norms).all():  # Zero times NaN would spoil the other rows' sum.
            parts = [torch.where(scaled[:, :, None] > 0, part, 0) for part in parts]
        total = torch.cat([(scaled[:, None] @ part)[:, 0] for part in parts], dim=1)
        return total, torch.where(scaled > 0, losses, 0).sum(dim=1)


def _schedule(turn: _Turn) -> Iterator[tuple[Rows, float, np.random.Generator]]:
    """Yield a client's batches over all epochs, each with its divisor and its generator."""
    for generator in turn.epochs:
        dropout_seed(generator)
        for batch, divisor in epoch_batches(turn.rows, turn.optimizer.batch_size, turn.sgd, generator):
            yield batch, divisor, generator


def _direction(
    optimizer: Optimizer, gradient: Tensor, moments: dict[str, Tensor], indices: Tensor, count: Tensor
) -> Tensor:
    """Update the clients' moments, and give their steps' directions, as `optimizers.step` does.

    Each client has taken its own `count` of steps.
    """
    if optimizers.is_adam(optimizer):
        moments["mean"][indices] = mean = moments["mean"][indices].lerp(gradient, 1 - optimizers.BETA_1)
        moments["square"][indices] = square = moments["square"][indices].lerp(
            gradient**2, 1 - optimizers.BETA_2
        )
        first, second = (
            -torch.expm1(count * np.log(beta)) for beta in (optimizers.BETA_1, optimizers.BETA_2)
        )
        return mean / first / ((square / second).sqrt() + optimizers.EPSILON)
    if optimizer.momentum:
        moments["velocity"][indices] = gradient = optimizer.momentum * moments["velocity"][indices] + gradient
    return gradient
