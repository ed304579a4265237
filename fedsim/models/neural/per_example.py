"""Per-example gradients of any torch module, and their clipped sum."""

import logging
import warnings
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from types import ModuleType

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedsim.models.neural.batches import chunks
from fedsim.models.neural.build import trainable
from fedsim.models.neural.torch_compat import padding_by_side
from fedsim.privacy.mechanism import LEAST_NORM, Mechanism
from fedsim.tasks.task import Task

CHUNK_ROWS = 128


@dataclass(frozen=True)
class Gradients:
    """One parameter's gradient for each example: `left` (n, size), or its outer product with `right`."""

    left: Tensor
    right: Tensor | None = None

    def norms(self, order: int) -> Tensor:
        """Compute each example's gradient norm, without forming the outer product."""
        sides = [self.left] if self.right is None else [self.left, self.right]
        norms = torch.stack([torch.linalg.vector_norm(side, order, dim=1) for side in sides]).double()
        return (norms + LEAST_NORM).prod(0)

    def total(self, factors: Tensor, kept: Tensor | slice) -> Tensor:
        """Sum the `kept` examples' gradients, each times its factor."""
        if self.right is None:
            return factors[kept].to(self.left) @ self.left[kept]
        return (self.left[kept] * factors[kept, None].to(self.left)).T @ self.right[kept]


Method = Callable[[nn.Module, Task, Tensor, Tensor, Tensor], tuple[dict[str, Gradients], Tensor]]
"""(model, task, x, targets, row weights) -> the gradients by parameter, and each example's weighted loss."""


def clipped_sum(
    method: Method,
    model: nn.Module,
    task: Task,
    mechanism: Mechanism,
    batch: tuple[Tensor, Tensor, Tensor],
    most_rows: int = CHUNK_ROWS,
) -> tuple[dict[str, Tensor], float]:
    """Sum the clipped gradients, and the losses, of the examples whose gradient is finite."""
    x, targets, weights = batch
    parameters = trainable(model)
    totals = {name: torch.zeros_like(parameter) for name, parameter in parameters.items()}
    loss = 0.0
    # Methods that store whole gradients keep a chunk's under 128 MB.
    rows_in_memory = max(1, 2**25 // sum(parameter.numel() for parameter in parameters.values()))
    for part in chunks(len(x), most_rows if method is by_layer else min(most_rows, rows_in_memory)):
        gradients, losses = method(model, task, x[part], targets[part], weights[part])
        if not gradients:
            continue
        by_parameter = torch.stack([gradient.norms(mechanism.order) for gradient in gradients.values()])
        norms = torch.linalg.vector_norm(by_parameter, mechanism.order, dim=0)
        factors = torch.from_numpy(mechanism.factors(norms.cpu().numpy())).to(x.device)
        kept = slice(None) if factors.all() else factors > 0
        for name, gradient in gradients.items():
            totals[name] += gradient.total(factors, kept).reshape(totals[name].shape)
        loss += float(losses[kept].sum())
    return totals, loss


def by_layer(
    model: nn.Module, task: Task, x: Tensor, targets: Tensor, weights: Tensor
) -> tuple[dict[str, Gradients], Tensor]:
    """Compute per-example gradients in one backward pass, for Linear and Conv2d layers.

    They follow from each layer's input and its output's gradient.
    """
    calls: list[tuple[nn.Module, Tensor, Tensor]] = []

    def record(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        if output.requires_grad:
            calls.append((layer, inputs[0].detach(), output))
        return output.clone()  # An in-place activation must not change the recorded output.

    trained = [layer for layer in model.modules() if is_known_layer(layer) and trainable(layer)]
    hooks = [layer.register_forward_hook(record) for layer in trained]
    try:
        losses = task.losses(model(x), targets) * weights
    finally:
        for hook in hooks:
            hook.remove()
    backward = torch.autograd.grad(losses.sum(), [output for _, _, output in calls], materialize_grads=True)

    names = {id(parameter): name for name, parameter in trainable(model).items()}
    uses: dict[str, list[Gradients]] = defaultdict(list)
    for (layer, inputs, _), output_gradient in zip(calls, backward, strict=True):
        if len(inputs) != len(x):
            raise ValueError("A layer's input does not hold one example in each of its first rows.")
        if not isinstance(layer, nn.Conv2d):
            output_gradient = output_gradient.reshape(len(x), -1, output_gradient.shape[-1])
        if id(layer.weight) in names:
            uses[names[id(layer.weight)]].append(
                _convolution_gradients(layer, inputs, output_gradient)
                if isinstance(layer, nn.Conv2d)
                else _linear_gradients(inputs, output_gradient)
            )
        if id(layer.bias) in names:
            positions = (2, 3) if isinstance(layer, nn.Conv2d) else (1,)
            uses[names[id(layer.bias)]].append(Gradients(output_gradient.sum(positions)))
    return {name: _sum_of_uses(parts) for name, parts in uses.items()}, losses.detach()


def is_known_layer(module: nn.Module) -> bool:
    return type(module) in (nn.Linear, nn.Conv2d)


def _linear_gradients(inputs: Tensor, output_gradient: Tensor) -> Gradients:
    """Compute the per-example gradients of a Linear layer's weight."""
    inputs = inputs.reshape(*output_gradient.shape[:2], -1)
    if output_gradient.shape[1] == 1:
        return Gradients(output_gradient[:, 0], inputs[:, 0])
    return Gradients((output_gradient.mT @ inputs).flatten(1))


def _convolution_gradients(layer: nn.Conv2d, inputs: Tensor, output_gradient: Tensor) -> Gradients:
    """Compute the per-example gradients of a Conv2d layer's weight."""
    mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
    patches = functional.pad(inputs, padding_by_side(layer), mode)
    for axis, size, stride, gap in zip((2, 3), layer.kernel_size, layer.stride, layer.dilation, strict=True):
        patches = patches.unfold(axis, gap * (size - 1) + 1, stride)[..., ::gap]
    groups = (layer.groups, -1)
    gradients = torch.einsum(
        "ngohw,ngchwij->ngocij", output_gradient.unflatten(1, groups), patches.unflatten(1, groups)
    )
    return Gradients(gradients.flatten(1))


def _sum_of_uses(uses: list[Gradients]) -> Gradients:
    """Add up a parameter's gradients from each of its uses.

    A parameter that is used twice has one gradient, whose norm is not that of its parts.
    """
    if len(uses) == 1:
        return uses[0]
    whole = [
        use.left if use.right is None else (use.left[:, :, None] * use.right[:, None]).flatten(1)
        for use in uses
    ]
    return Gradients(torch.stack(whole).sum(0))


@cache
def opacus() -> ModuleType:
    """Import Opacus without letting it configure the root logger."""
    placeholder = logging.NullHandler()  # basicConfig leaves alone a root logger that has a handler.
    logging.root.addHandler(placeholder)
    try:
        import opacus.validators
    finally:
        logging.root.removeHandler(placeholder)
    return opacus


def by_opacus(
    model: nn.Module, task: Task, x: Tensor, targets: Tensor, weights: Tensor
) -> tuple[dict[str, Gradients], Tensor]:
    """Compute per-example gradients with Opacus's hooks."""
    wrapped = opacus().GradSampleModule(model, loss_reduction="sum", strict=False)
    try:
        losses = task.losses(wrapped(x.clone()), targets) * weights
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Full backward hook")  # No gradient need reach the rows.
            losses.sum().backward()
        samples = {name: getattr(weight, "grad_sample", None) for name, weight in trainable(model).items()}
    finally:
        wrapped.to_standard_module()
        model.zero_grad()
    gradients = {
        name: Gradients(sample.reshape(len(x), -1)) for name, sample in samples.items() if sample is not None
    }
    return gradients, losses.detach()


def by_row(
    model: nn.Module, task: Task, x: Tensor, targets: Tensor, weights: Tensor
) -> tuple[dict[str, Gradients], Tensor]:
    """Compute per-example gradients by one backward pass each: slow, and right for any model."""
    parameters = trainable(model)
    losses, by_example = [], []
    for row in range(len(x)):
        loss = task.losses(model(x[row, None].clone()), targets[row, None])[0] * weights[row]
        by_example.append(torch.autograd.grad(loss, list(parameters.values()), materialize_grads=True))
        losses.append(loss.detach())
    stacked = (torch.stack(gradients).reshape(len(x), -1) for gradients in zip(*by_example, strict=True))
    return dict(zip(parameters, map(Gradients, stacked), strict=True)), torch.stack(losses)


METHOD_NAMES: dict[Method, str] = {by_layer: "per layer", by_opacus: "Opacus", by_row: "per row"}
