"""Integrated gradients (Sundararajan, Taly and Yan, 2017), from the background's mean to each row."""

import numpy as np
import torch
from scipy.special import roots_legendre
from torch import Tensor, nn

from fedsim.errors import SettingsError
from fedsim.explain.attributions import Attributions
from fedsim.models.neural.batches import chunks
from fedsim.models.neural.inference import evaluating
from fedsim.models.neural.shap.autograd import placement
from fedsim.models.neural.shap.expected_gradients import path_gradients
from fedsim.models.neural.shap.paths import Points

_BATCH_TOKENS = 1024


def _quadrature(samples: int) -> tuple[np.ndarray, np.ndarray]:
    """Give Gauss and Legendre's points from 0 to 1, and their weights."""
    nodes, weights = roots_legendre(samples)
    return (nodes + 1) / 2, weights / 2


def integrated_gradients(
    model: nn.Module,
    rows: np.ndarray,
    targets: np.ndarray,
    background: np.ndarray,
    samples: int,
    *,
    workers: int = 1,
    fast: bool = True,
) -> Attributions:
    """Integrate the gradient of output `targets[i]` along the line from the mean background to `rows[i]`."""
    along, weight = _quadrature(samples)

    def points(part: np.ndarray) -> Points:
        return Points(np.zeros((len(part), samples), np.int64), np.tile(along, (len(part), 1)), weight)

    baseline = background.mean(axis=0, keepdims=True, dtype=np.float64).astype(rows.dtype)
    return path_gradients(model, rows, targets, baseline, samples, lambda _: points, workers, fast)


def embedded_gradients(
    model: nn.Module, rows: np.ndarray, targets: np.ndarray, background: np.ndarray, samples: int
) -> Attributions:
    """Integrate the gradients at the tokens' embeddings, and sum them for each token.

    The line starts at the background's mean embedding. The model keeps the row's tokens for its mask.
    """
    device = placement(model)[0]
    along, weight = (torch.tensor(part, dtype=torch.float32, device=device) for part in _quadrature(samples))
    tokens, values, ends = torch.tensor(rows, device=device), np.zeros(rows.shape), np.zeros((len(rows), 2))
    with evaluating(model), torch.enable_grad():
        embedding = _token_embedding(model, tokens[:1])
        baseline = embedding(torch.tensor(background, device=device).long()).detach().mean(0)

        def outputs(row: int, embedded: Tensor) -> Tensor:
            with embedding.register_forward_hook(lambda *_: embedded.clone()):
                return model(tokens[row].expand(len(embedded), *rows.shape[1:]).clone())[:, targets[row]]

        for row in range(len(rows)):
            difference = embedding(tokens[row].long()).detach() - baseline
            for part in chunks(samples, max(1, _BATCH_TOKENS // rows[row].size)):
                points = (baseline + torch.tensordot(along[part], difference, 0)).requires_grad_()
                [gradients] = torch.autograd.grad(outputs(row, points) @ weight[part], points)
                values[row] += (gradients.sum(0) * difference).sum(-1).cpu().numpy()
            with torch.no_grad():
                ends[row] = outputs(row, torch.stack([baseline, baseline + difference])).cpu().numpy()
    return Attributions(values.astype(np.float32), *ends.T)


@torch.no_grad()
def _token_embedding(model: nn.Module, tokens: Tensor) -> nn.Embedding:
    """Find the one embedding that takes a model's rows."""
    probe = torch.ones_like(tokens)  # Unlike a row, it cannot equal the positions or the segments.
    takers: list[nn.Embedding] = []

    def note(layer: nn.Embedding, inputs: tuple[Tensor, ...]) -> None:
        if inputs[0].shape == probe.shape and bool((inputs[0] == 1).all()):
            takers.append(layer)

    layers = [layer for layer in model.modules() if isinstance(layer, nn.Embedding)]
    hooks = [layer.register_forward_pre_hook(note) for layer in layers]
    model(probe.clone())
    for hook in hooks:
        hook.remove()
    if not takers:
        raise SettingsError(
            "Integers have no gradient, and this model has no Embedding that takes its whole rows, so "
            "integrated gradients cannot explain it. Use explain.method=permutation."
        )
    return takers[0]
