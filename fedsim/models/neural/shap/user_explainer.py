"""An explainer of the user's, behind the interface of fedsim's own."""

import numpy as np
import torch
from torch import nn

from fedsim.errors import SettingsError
from fedsim.explain.attributions import Attributions, UserMethod
from fedsim.models.neural.inference import evaluating, module_outputs
from fedsim.models.neural.shap.autograd import placement
from fedsim.runtime.seeds import seeded_globals


def user_values(
    method: UserMethod,
    model: nn.Module,
    rows: np.ndarray,
    targets: np.ndarray,
    background: np.ndarray,
    generator: np.random.Generator,
) -> Attributions:
    """Call the user's explainer on copies of the rows, with seeded globals, and check its values."""
    device = placement(model)[0]
    x, others, target = (torch.tensor(array, device=device) for array in (rows, background, targets))
    with evaluating(model), seeded_globals(generator), torch.enable_grad():
        outputs = module_outputs(model, rows)[np.arange(len(rows)), targets]
        base_values = module_outputs(model, background).mean(axis=0)[targets]
        returned = method(model, x, others, target, generator)
    values = returned.detach().cpu().float().numpy() if torch.is_tensor(returned) else returned
    if not isinstance(values, np.ndarray) or values.dtype.kind not in "biuf" or values.shape != rows.shape:
        what = type(values).__name__
        if isinstance(values, np.ndarray):
            what = f"{values.dtype} values of the shape {values.shape}"
        raise SettingsError(
            f"The explainer in explain.method must return a tensor or an array of the rows' shape, here "
            f"{rows.shape}, but it returned {what}. Enlarge a coarser map to that shape."
        )
    return Attributions(values.astype(np.float32), base_values, outputs)
