"""A linear model on fixed scattering features (after Tramèr and Boneh, 2021), for small ε."""

import math

from torch import Tensor, nn
from torch.nn import functional

from fedsim.models.neural.architectures.wavelets import SHRINK, Scattering
from fedsim.models.neural.fixed_features import FixedFeatures


class GroupNormalise(nn.Module):
    """Each row's groups of channels get mean 0 and equal variance, for an L2 norm of at most 1."""

    def __init__(self, groups: int) -> None:
        super().__init__()
        self.groups = groups

    def forward(self, maps: Tensor) -> Tensor:
        return functional.group_norm(maps, self.groups).flatten(1) / math.sqrt(math.prod(maps.shape[1:]))


class L1Normalise(nn.Module):
    """Each row's channels get mean 0, and the row an L1 norm of 1: Laplace noise is sized to that norm."""

    def forward(self, maps: Tensor) -> Tensor:
        centred = maps - maps.mean((2, 3), keepdim=True)
        # The floor keeps a blank image's rounding errors small.
        return functional.normalize(centred.flatten(1), p=1, eps=1e-3)


def scattered(
    input_shape: tuple[int, ...], channels: int, normalise: str, mean: float = 0.0, std: float = 1.0
) -> nn.Sequential:
    """Build the fixed stage that maps images to `scattered_size` normalised features."""
    colours, height, width = input_shape
    transform = Scattering(height, width, 2 if channels == 81 else 1, float(mean), float(std))
    grouped = normalise == "group"
    scaling = GroupNormalise(colours * (27 if channels == 81 else 17)) if grouped else L1Normalise()
    return nn.Sequential(transform, scaling)


def scattered_size(input_shape: tuple[int, ...], channels: int) -> int:
    """Count an image's scattering features."""
    colours, height, width = input_shape
    return colours * int(channels) * (height // SHRINK) * (width // SHRINK)


def scattering(
    input_shape: tuple[int, ...],
    n_outputs: int,
    channels: int = 81,
    normalise: str = "group",
    mean: float = 0.0,
    std: float = 1.0,
) -> nn.Module:
    """Build a linear model on scattering features.

    `x * std + mean` must give the pixels, from 0 to 1.
    """
    head = nn.Linear(scattered_size(input_shape, channels), n_outputs, bias=False)
    nn.init.zeros_(head.weight)
    return FixedFeatures(scattered(input_shape, channels, normalise, mean, std), head)
