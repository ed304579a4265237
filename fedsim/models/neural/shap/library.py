"""shap's own explainers, behind the interface of our estimator."""

import copy
from typing import Self

import numpy as np
import torch
from torch import nn

from fedsim.explain.attributions import Attributions
from fedsim.models.neural.inference import evaluating
from fedsim.models.neural.shap.autograd import Autograd, placement
from fedsim.runtime.seeds import seeded_globals


class _OneOutput(nn.Module):
    """A model reduced to one of its outputs."""

    def __init__(self, model: nn.Module, output: int) -> None:
        super().__init__()
        self.model = model
        self.output = output

    def train(self, mode: bool = True) -> Self:
        """Keep the modes that `evaluating` set. shap calls `eval()`, after which cuDNN refuses an RNN."""
        return self

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.model(x).reshape(len(x), -1)[:, self.output, None]


def library_values(
    method: str,
    model: nn.Module,
    rows: np.ndarray,
    targets: np.ndarray,
    background: np.ndarray,
    samples: int,
    generator: np.random.Generator,
) -> Attributions:
    """Compute SHAP values with one of shap's explainers.

    shap draws from the global generators, so this runs on one thread and restores them afterwards.
    """
    with evaluating(model), seeded_globals(generator):
        autograd = Autograd(model, background)
        outputs = autograd.outputs(rows)[np.arange(len(rows)), targets]
        background_outputs = autograd.outputs(background)
        values = np.full(rows.shape, np.nan, rows.dtype)
        if np.isfinite(outputs).all() and np.isfinite(background_outputs).all():
            for target in np.unique(targets):
                chosen = targets == target
                one, seed = _OneOutput(model, int(target)), int(generator.integers(2**31))
                of_target = _explain(method, one, rows[chosen], background, samples, seed)
                values[chosen] = of_target.reshape(-1, *rows.shape[1:])
    with np.errstate(invalid="ignore"):
        return Attributions(values, background_outputs.mean(axis=0)[targets], outputs)


def _explain(
    method: str, model: nn.Module, rows: np.ndarray, background: np.ndarray, samples: int, seed: int
) -> np.ndarray:
    """Run shap's gradient, kernel or permutation explainer on a model with one output."""
    import shap

    if method == "gradient":
        device, dtype = placement(model)
        starts, ends = (torch.tensor(array, device=device, dtype=dtype) for array in (background, rows))
        return shap.GradientExplainer(copy.deepcopy(model), starts).shap_values(ends, samples, rseed=seed)

    autograd = Autograd(model, background)

    def predict(flat: np.ndarray) -> np.ndarray:
        return autograd.outputs(flat.reshape(-1, *rows.shape[1:]).astype(rows.dtype))[:, 0]

    flat_rows, flat_background = (array.reshape(len(array), -1).astype(float) for array in (rows, background))
    # With fewer evaluations than this, the regression is underdetermined and no permutation is walked whole.
    evaluations = max(samples, 2 * flat_rows.shape[1] + 2)
    if method == "kernel":
        # By default shap keeps ten features and zeroes the rest, which would decide the top-l measures.
        explainer = shap.KernelExplainer(predict, flat_background)
        return explainer.shap_values(flat_rows, nsamples=evaluations, l1_reg=False, silent=True)
    masker = shap.maskers.Independent(flat_background, max_samples=len(flat_background))
    explainer = shap.PermutationExplainer(predict, masker, seed=seed)
    return explainer(flat_rows, max_evals=evaluations, silent=True).values
