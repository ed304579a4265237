"""Expected gradients for inputs that are already checked."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from fedsim.explain.attributions import Attributions
from fedsim.models.neural.batches import chunks
from fedsim.models.neural.inference import Readout, evaluating
from fedsim.models.neural.sequential import is_flatten, read_blocks
from fedsim.models.neural.shap.autograd import Autograd
from fedsim.models.neural.shap.paths import Paths, Points
from fedsim.models.neural.tracing import NoFastPath
from fedsim.runtime.threads import spread

PointsOf = Callable[[np.ndarray], Points]


def expected_gradients(
    model: nn.Module,
    rows: np.ndarray,
    targets: np.ndarray,
    background: np.ndarray,
    samples: int,
    generator: np.random.Generator,
    *,
    workers: int = 1,
    fast: bool = True,
) -> Attributions:
    """Estimate SHAP values of output `targets[i]` at `rows[i]`. NaN and infinity are passed on."""

    def paths(background_outputs: np.ndarray) -> PointsOf:
        order = np.lexsort((background_outputs.max(axis=1), background_outputs.argmax(axis=1)))
        return Paths(order, samples, generator).points

    return path_gradients(model, rows, targets, background, samples, paths, workers, fast)


def path_gradients(
    model: nn.Module,
    rows: np.ndarray,
    targets: np.ndarray,
    background: np.ndarray,
    samples: int,
    paths: Callable[[np.ndarray], PointsOf],
    workers: int,
    fast: bool,
) -> Attributions:
    """Average gradients along lines from the background. `paths` chooses the points, by its outputs."""
    with evaluating(model):
        autograd = Autograd(model, background)
        outputs, background_outputs = autograd.outputs(rows), autograd.outputs(background)
        layers = dense_layers(model, rows.shape[1:]) if fast else None
        engine = Dense(layers, background) if layers else autograd
        points = paths(background_outputs)
        values = np.empty(rows.shape, rows.dtype)
        parts = chunks(len(rows), max(1, engine.batch // samples))

        def fill(part: slice) -> None:
            with np.errstate(over="ignore", invalid="ignore"):
                values[part] = engine.values(rows[part], targets[part], points(rows[part]))

        spread(fill, parts, workers if engine.thread_safe else 1)
    with np.errstate(invalid="ignore"):
        base_values = background_outputs.mean(axis=0)[targets]
    return Attributions(values, base_values, outputs[np.arange(len(rows)), targets])


_NEGLIGIBLE = 1e-15
_ACTIVATIONS: list[type[nn.Module] | None] = [None, nn.ReLU, nn.Tanh]
"""In the order in which the kernel numbers them."""


@dataclass
class Affine:
    """A linear layer, and the ReLU or tanh after it, if any."""

    weight: torch.Tensor
    bias: torch.Tensor
    activation: type[nn.Module] | None = None


def _without_no_ops(modules: list[nn.Module]) -> list[nn.Module]:
    """Keep the modules that change a flat row in evaluation mode."""
    return [module for module in modules if not is_flatten(module) and type(module) is not nn.Dropout]


def dense_layers(model: nn.Module, input_shape: tuple[int, ...]) -> list[Affine] | None:
    """Read a model in evaluation mode as dense layers, the last one linear; None if it is not."""
    readout = (
        [model[1]] if type(model) is nn.Sequential and len(model) == 2 and type(model[1]) is Readout else []
    )
    try:
        before, blocks = read_blocks(next(model.children()) if readout else model, input_shape)
    except NoFastPath:
        return None
    if not blocks or _without_no_ops(before) or not (len(input_shape) == 1 or any(map(is_flatten, before))):
        return None
    blocks[-1].after.extend(readout)
    layers: list[Affine] = []
    for block in blocks:
        weight, bias = block.module.weight.detach(), block.module.bias
        if type(block.module) is not nn.Linear or weight.dtype != torch.float32 or not weight.is_cpu:
            return None
        # Weight decay leaves dead units with weights whose products are denormal, and those are slow.
        kept = weight * (weight.abs() >= _NEGLIGIBLE * weight.abs().max())
        layer = Affine(kept, weight.new_zeros(len(weight)) if bias is None else bias.detach())
        for module in _without_no_ops(block.after):
            if layer.activation or type(module) not in (nn.ReLU, nn.Tanh, Readout):
                return None
            if type(module) is Readout:
                layer = Affine(module(layer.weight.T).T, module(layer.bias[None])[0])
            else:
                layer.activation = type(module)
        layers.append(layer)
    return layers if layers and not layers[-1].activation else None


class Dense:
    """Computes expected gradients of dense layers with the compiled kernel.

    Along a path the first layer is linear, so the path's two ends suffice.
    """

    thread_safe = True
    batch = 2**14

    def __init__(self, layers: list[Affine], background: np.ndarray) -> None:
        if len(layers) == 1:
            outputs = len(layers[0].bias)
            layers = [*layers, Affine(torch.eye(outputs), torch.zeros(outputs))]
        self._widths = np.array([layers[0].weight.shape[1], *(len(layer.bias) for layer in layers)])
        self._weights = np.concatenate([layer.weight.numpy().ravel() for layer in layers])
        self._biases = np.concatenate([layer.bias.numpy() for layer in layers])
        self._activations = np.array([_ACTIVATIONS.index(layer.activation) for layer in layers])
        self._first = layers[0].weight.numpy(), layers[0].bias.numpy()
        self._background = np.array(background.reshape(len(background), -1), order="C")
        self._projected_background = nn.functional.linear(
            torch.from_numpy(self._background), layers[0].weight, layers[0].bias
        ).numpy()

    def values(self, rows: np.ndarray, targets: np.ndarray, points: Points) -> np.ndarray:
        """Compute the rows' expected gradients at these points."""
        from fedsim.models.neural.shap import dense_kernel

        flat, values = (
            np.array(rows.reshape(len(rows), -1), order="C"),
            np.zeros((len(rows), self._widths[0])),
        )
        dense_kernel.add_values(
            values,
            flat,
            np.array(targets, np.int64),
            points.start,
            points.along.astype(np.float32, copy=False),
            points.weight.astype(np.float32),
            self._background,
            np.vecdot(flat[:, None], self._first[0]) + self._first[1],  # A matrix product rounds by its size.
            self._projected_background,
            self._widths,
            self._weights,
            self._biases,
            self._activations,
            *dense_kernel.work_space(self._widths),
        )
        return values.reshape(rows.shape)
