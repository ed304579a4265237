"""Running a torch module in evaluation mode, for its outputs or for what its task explains."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import nn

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


@torch.no_grad()
def module_outputs(model: nn.Module, x: np.ndarray) -> np.ndarray:
    """Compute a module's outputs, (rows, outputs), in evaluation mode and in chunks."""
    device = next(model.parameters()).device
    with evaluating(model):
        # With no rows, one row of zeros tells how many outputs there are.
        rows = x if len(x) else np.zeros((1, *x.shape[1:]), x.dtype)
        dtype = x.dtype if x.dtype.kind in "iu" else np.float32
        parts = []
        for part in chunks(len(rows), _CHUNK_ROWS):
            batch = torch.from_numpy(np.array(rows[part], dtype)).to(device)
            parts.append(model(batch).reshape(len(batch), -1).cpu().numpy())
        return np.concatenate(parts)[: len(x)]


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
