"""Running a torch module in evaluation mode, for its outputs, its features or what its task explains."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from fedsim.errors import SettingsError
from fedsim.models.neural.batches import chunks
from fedsim.tasks.task import Task

_CHUNK_ROWS = 256


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Put a model in evaluation mode for the block, and then restore each submodule's mode."""
    rates: list[tuple[nn.RNNBase, float]] = []
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    for module, _ in modes:
        # cuDNN refuses a recurrent layer's backward pass in evaluation mode, which only turns off dropout.
        if isinstance(module, nn.RNNBase) and module.weight_ih_l0.is_cuda:
            rates.append((module, module.dropout))
            module.training, module.dropout = True, 0.0
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training
        for layer, rate in rates:
            layer.dropout = rate


class DropoutOff(TorchFunctionMode):
    """Turns off dropout in layers, functions and attention. The rest of training mode stays as it is."""

    active = True

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, options = func.__name__, dict(kwargs or {})
        if self.active and "dropout" in name:
            return args[0]
        if self.active and name == "scaled_dot_product_attention":
            args = (*args[:4], 0.0, *args[5:]) if len(args) > 4 else args
            options.pop("dropout_p", None)
        if self.active and name == "multi_head_attention_forward":
            options["training"] = False
        return func(*args, **options)


@torch.no_grad()
def module_outputs(model: nn.Module, x: np.ndarray) -> np.ndarray:
    """Compute a module's outputs, (rows, outputs), in evaluation mode and in chunks."""
    device = next(model.parameters()).device
    with evaluating(model):
        # With no rows, one row of zeros tells how many outputs there are.
        rows = x if len(x) else np.zeros((1, *x.shape[1:]), x.dtype)
        dtype = x.dtype if x.dtype.kind in "iu" else np.float32
        parts = []
        is_narrow_table = len(x.shape) == 2 and x.dtype.kind == "f" and x.shape[1] <= _CHUNK_ROWS
        for part in chunks(len(rows), 8 * _CHUNK_ROWS if is_narrow_table else _CHUNK_ROWS):
            batch = torch.from_numpy(np.array(rows[part], dtype)).to(device)
            parts.append(model(batch).reshape(len(batch), -1).cpu().numpy())
        return np.concatenate(parts)[: len(x)]


def outputs_and_features(
    model: nn.Module, x: torch.Tensor, weights: Mapping[str, torch.Tensor] | None = None
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Run a model, with any other `weights`, and also give the input of the last Linear layer that ran."""
    inputs: list[torch.Tensor | None] = [None]
    with ExitStack() as hooks:
        for layer in model.modules():
            if isinstance(layer, nn.Linear):
                hooks.enter_context(layer.register_forward_pre_hook(lambda _, given: inputs.extend(given)))
        outputs = torch.func.functional_call(model, dict(weights), (x,)) if weights else model(x)
    return outputs, inputs[-1]


@torch.no_grad()
def features_under(model: nn.Module, weights: Mapping[str, Any], x: torch.Tensor) -> torch.Tensor | None:
    """Compute a model's features under other weights, in evaluation mode."""
    if unknown := weights.keys() - model.state_dict().keys():
        raise SettingsError(f"features_under got '{min(unknown)}', which is no weight of the model.")
    tensors = {name: torch.as_tensor(weight, device=x.device) for name, weight in weights.items()}
    with evaluating(model):
        return outputs_and_features(model, x.clone(), tensors)[1]


class AsType(nn.Module):
    """Gives a model back its integers, which explainers hold as floats."""

    def __init__(self, dtype: str) -> None:
        super().__init__()
        self.dtype = getattr(torch, dtype)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.to(self.dtype)


class Readout(nn.Module):
    """Maps a model's outputs to what its task explains. The map is linear, so a last layer can absorb it."""

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.task = task

    def forward(self, outputs: torch.Tensor) -> torch.Tensor:
        return self.task.explained(outputs)


def read_out(task: Task, model: nn.Module, inputs: Any, outputs: torch.Tensor) -> torch.Tensor:
    """Do as `Readout` does, as a forward hook. The result is (rows, outputs)."""
    return task.explained(outputs.reshape(len(outputs), -1))
