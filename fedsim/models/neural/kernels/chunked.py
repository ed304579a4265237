"""The trainer for known layers: a hand-written backward pass over chunks of rows that fit the cache."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import TYPE_CHECKING, Self

import numpy as np

from fedsim.models import optimizers
from fedsim.models.neural.baseline import TrainedBaseline
from fedsim.models.neural.batches import chunks, epoch_batches, row_weights
from fedsim.models.neural.kernels.dropout import draw_mask, dropout_generator
from fedsim.models.neural.kernels.layers import Layer, Network
from fedsim.models.settings import Optimizer
from fedsim.models.trainer import Fit, StepRule
from fedsim.privacy.mechanism import LEAST_NORM, Mechanism
from fedsim.privacy.steps import PrivateSgd
from fedsim.runtime.threads import spread
from fedsim.tasks.survival import SHIFTS
from fedsim.tasks.task import Task
from fedsim.types import ArrayDict, Rows


def _powers(rows: np.ndarray, order: int) -> np.ndarray:
    """Compute each row's norm ** order."""
    if order == 2:
        return np.vecdot(rows, rows).astype(np.float64)
    return (np.abs(rows) @ np.ones(rows.shape[1], np.float32)).astype(np.float64)


class DenseLayers:
    """The dense layers' forward and backward passes, with fixed weights. It serves one thread."""

    def __init__(self, layers: list[Layer], weights: ArrayDict) -> None:
        self._layers, self._weights = layers, weights
        self._inputs: list[np.ndarray] = []
        self._gates: list[np.ndarray] = []
        self._units: list[np.ndarray] = []  # The gradient at each layer's outputs.
        self.totals: ArrayDict = {}

    def forward(self, x: np.ndarray, masks: np.random.Generator | None) -> np.ndarray:
        """Compute the outputs, and keep what `backward` needs. Without `masks`, this is evaluation."""
        self._inputs, self._gates = [], []
        for layer in self._layers:
            self._inputs.append(x)
            x = x @ self._weights[layer.weight].T
            if layer.bias:
                x += self._weights[layer.bias]
            if not layer.activation:
                break
            x = np.tanh(x) if layer.activation == "tanh" else np.maximum(x, 0)
            if masks:
                gate = 1 - x * x if layer.activation == "tanh" else x > 0
                if layer.dropout:
                    mask = draw_mask(masks, x.shape, layer.dropout)
                    x, gate = x * mask, gate * mask
                self._gates.append(gate)
        return x

    def backward(self, unit_gradients: np.ndarray) -> None:
        """Propagate the gradients at the outputs back to each layer's outputs."""
        self._units = [unit_gradients]
        for layer, gate in zip(self._layers[:0:-1], self._gates[::-1], strict=True):
            self._units.insert(0, np.dot(self._units[0], self._weights[layer.weight]) * gate)

    def input_gradients(self) -> np.ndarray:
        """Give the gradients at the first layer's inputs, after `backward`."""
        return np.dot(self._units[0], self._weights[self._layers[0].weight])

    def powers(self, order: int) -> np.ndarray:
        """Compute each row's gradient norm ** order."""
        powers, floor = np.zeros(len(self._units[0])), LEAST_NORM**order
        for layer, inputs, unit_gradients in zip(self._layers, self._inputs, self._units, strict=True):
            powers += (_powers(unit_gradients, order) + floor) * (
                _powers(inputs, order) + floor + bool(layer.bias)
            )
        return powers

    def add(self, factors: np.ndarray, kept: np.ndarray | slice) -> None:
        """Add the `kept` rows' gradients, each times its factor, to `totals`."""
        for layer, inputs, unit_gradients in zip(self._layers, self._inputs, self._units, strict=True):
            parts = {layer.weight: (unit_gradients[kept] * factors[kept, None]).T @ inputs[kept]}
            if layer.bias:
                parts[layer.bias] = factors[kept] @ unit_gradients[kept]
            for name, part in parts.items():
                self.totals[name] = self.totals[name] + part if name in self.totals else part


if TYPE_CHECKING:
    from fedsim.models.neural.kernels.convolutions import Convolutions

ALL = "all"
"""The name of all parameters as one vector, in the optimizer's state."""
_CHUNK_NUMBERS = 2**18
_CHUNKS_PER_TASK = 8


@dataclass(frozen=True)
class GradientTerms:
    """What a turn adds to each gradient, as flat arrays.

    `total` sums the gradients before the `correction`. Where there is none, both are empty.
    """

    proximal_mu: float
    anchor: np.ndarray
    correction: np.ndarray
    total: np.ndarray


class ChunkedTrainer:
    """Trains dense and convolutional layers in NumPy, on one flat vector of weights."""

    thread_safe = True

    def __init__(
        self,
        network: Network,
        task: Task,
        optimizer: Optimizer,
        sgd: PrivateSgd | None,
        baseline: TrainedBaseline | None = None,
    ) -> None:
        layers = network.layers
        self._task, self._optimizer, self._sgd, self._baseline = task, optimizer, sgd, baseline
        self._convolutions = [layer for layer in layers if layer.is_convolution]
        self._dense = layers[len(self._convolutions) :]
        # The shifts come first, as among the module's parameters.
        self._shapes = ({SHIFTS: (len(baseline.task.baseline),)} if baseline else {}) | network.shapes
        unpenalised = {SHIFTS, *(name for layer in layers for name in layer.unpenalised)}
        masks = {name: np.full(shape, name not in unpenalised) for name, shape in self._shapes.items()}
        self._penalised = self._flat(masks)
        widest = max(max(layer.shape) for layer in self._dense)
        self._chunk_rows = min(128 if self._convolutions else 1024, max(64, _CHUNK_NUMBERS // widest))
        self.path = "cnn" if self._convolutions else "dense"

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
        """Train for one epoch with each generator. Of a `rule` it takes only the correction."""
        flat, given = self._flat(weights), rule and rule.correction()
        correction = self._flat(given) if given else np.zeros(0, np.float32)
        terms = GradientTerms(
            float(proximal_mu), self._flat(anchor or weights), correction, np.zeros_like(correction)
        )
        state = optimizers.working_state(self._optimizer, state, {ALL: flat})
        with np.errstate(all="ignore"):
            loss, steps = self._train(flat, terms, state, rows, epochs, turn, class_weights)
        if rule and given:
            rule.set_mean_gradient(self._named(terms.total / max(steps, 1)))
        return Fit(self._named(flat), state, loss, steps)

    def gradient_sum(
        self, weights: ArrayDict, rows: Rows, generator: np.random.Generator, class_weights: np.ndarray | None
    ) -> ArrayDict:
        """Sum the rows' finite gradients, clipped if the trainer is private."""
        masks = dropout_generator(generator)
        mechanism = self._sgd or Mechanism("none")
        with np.errstate(all="ignore"):
            return self._named(self._gradient(self._flat(weights), rows, class_weights, mechanism, masks)[0])

    def with_sgd(self, sgd: PrivateSgd) -> Self:
        other = copy.copy(self)
        other._sgd = sgd
        return other

    def with_lr(self, lr: float) -> Self:
        other = copy.copy(self)
        other._optimizer = replace(self._optimizer, lr=lr)
        return other

    def outputs(self, weights: ArrayDict, x: np.ndarray, workers: int) -> np.ndarray:
        """Compute the raw outputs in chunks, on `workers` threads."""
        weights = self._named(self._flat(weights))
        outputs = np.empty((len(x), self._dense[-1].shape[0]), np.float32)

        @np.errstate(all="ignore")
        def evaluate(task: slice) -> None:
            convolutions, dense = self._passes(weights, x[task], learning=False)
            for part in chunks(len(x[task]), self._chunk_rows):
                outputs[task][part] = _forward(convolutions, dense, x[task][part], None)

        spread(evaluate, chunks(len(x), self._chunk_rows * _CHUNKS_PER_TASK), workers)
        return self._baseline.log_hazards(outputs, weights[SHIFTS]) if self._baseline else outputs

    def _train(
        self,
        flat: np.ndarray,
        terms: GradientTerms,
        state: ArrayDict,
        rows: Rows,
        epochs: Sequence[np.random.Generator],
        turn: int,
        class_weights: np.ndarray | None,
    ) -> tuple[float, int]:
        """Step `flat` and `state` in place; return the mean loss and the number of steps."""
        optimizer, sgd = self._optimizer, self._sgd
        loss, seen, steps = 0.0, 0, 0
        for generator in epochs:
            masks = dropout_generator(generator)
            for batch, divisor in epoch_batches(rows, optimizer.batch_size, sgd, generator):
                total, batch_loss = self._gradient(flat, batch, class_weights, sgd, masks)
                if sgd:
                    total = sgd.noised({ALL: total}, generator)[ALL]
                gradient = total / divisor
                if terms.proximal_mu:
                    gradient += terms.proximal_mu * (flat - terms.anchor)
                if len(terms.correction):
                    terms.total[:] += gradient
                    gradient += terms.correction
                optimizers.step(optimizer, {ALL: flat}, {ALL: gradient}, state, turn, {ALL: self._penalised})
                loss, seen, steps = loss + batch_loss, seen + len(batch), steps + 1
        return loss / max(seen, 1), steps

    def _gradient(
        self,
        flat: np.ndarray,
        batch: Rows,
        class_weights: np.ndarray | None,
        mechanism: Mechanism | None,
        masks: np.random.Generator,
    ) -> tuple[np.ndarray, float]:
        """Sum the rows' gradients, clipped if there is a mechanism, and their losses."""
        if not len(batch):
            return np.zeros_like(flat), 0.0
        named, baseline = self._named(flat), self._baseline
        convolutions, dense = self._passes(named, batch.x, learning=True)
        weights = row_weights(batch.y, class_weights)
        order, loss = mechanism.order if mechanism else 2, 0.0
        for part in chunks(len(batch), self._chunk_rows):
            outputs = _forward(convolutions, dense, batch.x[part], masks)
            if baseline:
                outputs = baseline.log_hazards(outputs, named[SHIFTS])
            losses, gradients = self._task.losses_and_gradients(outputs, batch.y[part])
            losses, gradients = losses * weights[part], gradients * weights[part, None]
            dense.backward(gradients @ baseline.of_scores.T if baseline else gradients)
            powers = dense.powers(order) if mechanism else np.zeros(len(losses))
            if baseline:
                shift_gradients = gradients @ baseline.of_shifts.T
                powers += _powers(shift_gradients, order) + LEAST_NORM**order
            if convolutions:
                convolutions.backward(dense.input_gradients(), order, powers)
            factors = np.ones(len(losses), np.float32)
            if mechanism:
                factors[:] = mechanism.factors(powers ** (1 / order))
            kept = slice(None) if factors.all() else factors > 0
            dense.add(factors, kept)
            if baseline:
                dense.totals[SHIFTS] = dense.totals.get(SHIFTS, 0) + factors[kept] @ shift_gradients[kept]
            if convolutions:
                convolutions.add(factors, kept)
            loss += float(losses[kept].sum())
        totals = dense.totals
        if convolutions:
            first = self._dense[0].weight
            totals = totals | convolutions.totals() | {first: convolutions.channels_first(totals[first])}
        return self._flat(totals), loss

    def _passes(
        self, weights: ArrayDict, x: np.ndarray, learning: bool
    ) -> tuple["Convolutions | None", DenseLayers]:
        """Set up the convolutional layers, if any, and the dense ones for these weights."""
        if not self._convolutions:
            return None, DenseLayers(self._dense, weights)
        from fedsim.models.neural.kernels.convolutions import Convolutions

        rows, first = min(len(x), self._chunk_rows), self._dense[0].weight
        convolutions = Convolutions(self._convolutions, weights, x.shape[1:], rows, learning)
        reordered = weights | {first: convolutions.channels_last(weights[first])}
        return convolutions, DenseLayers(self._dense, reordered)

    def _flat(self, weights: ArrayDict) -> np.ndarray:
        """Join the weights into one float32 vector."""
        parts = [weights[name].reshape(shape).ravel() for name, shape in self._shapes.items()]
        return np.concatenate(parts, dtype=np.float32)

    def _named(self, flat: np.ndarray) -> ArrayDict:
        """Split a flat vector into views by parameter name."""
        weights, start = {}, 0
        for name, shape in self._shapes.items():
            weights[name] = flat[start : start + prod(shape)].reshape(shape)
            start += prod(shape)
        return weights


def _forward(
    convolutions: "Convolutions | None", dense: DenseLayers, x: np.ndarray, masks: np.random.Generator | None
) -> np.ndarray:
    """Pass rows through the convolutions, if any, and then the dense layers."""
    features = convolutions.forward(x, masks) if convolutions else x.reshape(len(x), -1)
    return dense.forward(features, masks)
