"""A GLM as a torch module, for `Run.model`, hooks and explainers that take one."""

import numpy as np
import torch
from torch import nn

from fedsim.models.glm.sums import INTERCEPTS, SITE_SHARES, SITES, SLOPES
from fedsim.models.glm.terms import Terms
from fedsim.types import ArrayDict


class Design(nn.Module):
    """Makes the terms' columns from model inputs, and then a column for each site."""

    def __init__(self, terms: Terms, site_shares: np.ndarray) -> None:
        super().__init__()
        self.terms = terms
        self.sites: torch.Tensor
        self.register_buffer(
            "sites", torch.tensor(np.vstack([np.eye(len(site_shares)), site_shares])).float()
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        columns = [
            (x[:, list(term.inputs)] + x.new_tensor(offsets)).prod(dim=1, keepdim=True)
            for term, offsets in zip(self.terms.fitted, self.terms.offsets, strict=True)
        ]
        if self.sites.shape[1]:
            columns.append(self.sites[x[:, -1].round().long().clamp(-1, self.sites.shape[1] - 1)])
        return torch.cat(columns, dim=1)


def glm_module(terms: Terms, weights: ArrayDict, inputs: int) -> nn.Module:
    """Make a module that ends in one linear layer. Without sites and interactions, that is all of it."""
    first: nn.Module = nn.Flatten()
    slopes = np.zeros((len(weights[SLOPES]), inputs))
    if terms.products or SITES in weights:
        first = Design(terms, weights.get(SITE_SHARES, np.zeros(0)))
        slopes = np.hstack([weights[SLOPES], *([weights[SITES].T] if SITES in weights else [])])
    else:
        slopes[:, terms.first_inputs] = weights[SLOPES]
    layer = nn.utils.skip_init(nn.Linear, slopes.shape[1], len(weights[INTERCEPTS]))
    with torch.no_grad():
        layer.weight.copy_(torch.tensor(np.repeat(slopes, len(layer.bias) // len(slopes), axis=0)))
        layer.bias.copy_(torch.tensor(weights[INTERCEPTS]))
    return nn.Sequential(first, layer).eval()
