"""Mistakes in a user's module that would give wrong results and no error. They are found by trial."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from fedsim.errors import SettingsError
from fedsim.models.neural.inference import evaluating

_RESHAPING = ("Squeeze", "Unsqueeze", "View", "Reshape", "Select", "Slice", "Alias", "Clone", "UnsafeView")
_MOST_TRIED = 50


def _last_operation(outputs: Tensor) -> str:
    """Name the last operation behind `outputs` that is more than a reshaping."""
    step = outputs.grad_fn
    while step is not None and step.name().startswith(_RESHAPING):
        step = step.next_functions[0][0]
    return step.name().partition("Backward")[0] if step else ""


def check_ending(module: nn.Module, name: str, x: np.ndarray) -> None:
    """Refuse a model that ends in a Sigmoid or Softmax."""
    with evaluating(module):
        outputs = module(torch.tensor(x))
    if (step := _last_operation(outputs)) in ("Sigmoid", "Softmax"):
        raise SettingsError(
            f"The model {name} ends in a {step}, but fedsim takes its outputs as they would be before one, "
            f"as logits. Its loss and every prediction would be wrong. Remove the {step}."
        )


def check_tokens(module: nn.Module, name: str, like: np.ndarray, extremes: Sequence[float]) -> None:
    """Refuse rows whose smallest or largest token is outside the model's embedding."""
    for token in extremes:
        try:
            with evaluating(module), torch.no_grad():
                module(torch.tensor(np.full_like(like, token)))
        except IndexError:
            sizes = [layer.num_embeddings for layer in module.modules() if isinstance(layer, nn.Embedding)]
            known = f", which runs from 0 to {max(sizes) - 1}" if sizes else ""
            # Several embeddings may each take a column of their own.
            if len(sizes) < 2 or not 0 <= token < max(sizes):
                raise SettingsError(
                    f"The rows hold the token {token:.0f}, which is outside the vocabulary of the model "
                    f"{name}{known}. Enlarge its embedding, or map unknown tokens to one of their own."
                ) from None


def without_gradient(module: nn.Module, x: np.ndarray) -> np.ndarray:
    """Mark the inputs that change the outputs although no gradient reaches them."""
    rows, marked = torch.tensor(x, requires_grad=True), np.zeros(x[0].size, bool)
    with evaluating(module):
        outputs = module(rows.clone())
        total = (outputs * torch.rand_like(outputs)).sum()
        gradients = torch.autograd.grad(total, rows, allow_unused=True)[0] if total.requires_grad else None
        flat = ~marked if gradients is None else (gradients.reshape(len(x), -1) == 0).all(dim=0).numpy()
        for place in np.flatnonzero(flat)[:_MOST_TRIED]:
            moved = x.reshape(len(x), -1).copy()
            moved[:, place] = np.roll(moved[:, place], 1)
            marked[place] = not torch.allclose(module(torch.tensor(moved.reshape(x.shape))), outputs)
    return marked.reshape(x.shape[1:])
