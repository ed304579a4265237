"""A linear model on a few hundred whitened scattering features, for small ε.

A few directions hold most of a scattered image's norm, and so would take most of the clip. The features are
whitened twice: by the components of random drawings, for free, and then by noised moments of the rows.
"""

import hashlib
import math
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fedsim.models.arguments import MOST_COMPONENTS
from fedsim.models.neural.architectures.drawings import DRAWINGS
from fedsim.models.neural.architectures.scattering import scattered, scattered_size
from fedsim.models.neural.fixed_features import FixedFeatures, cached_array
from fedsim.runtime.seeds import generator
from fedsim.runtime.threads import spread
from fedsim.types import ArrayDict

_DRAWINGS, _DRAWINGS_A_TASK = 6000, 500
_SPARE_COMPONENTS = 100
_POWER = 0.6
"""Each component is divided by its SD to this power. At 1, faint ones would count as much as strong ones."""


class Components(nn.Module):
    """Projects each image's scattering features, less `origin`, onto `axes`.

    Models with any number of `components` share their cache.
    """

    origin: Tensor
    axes: Tensor

    def __init__(self, scatter: nn.Module, inputs: int) -> None:
        super().__init__()
        self.scatter = scatter
        self.register_buffer("origin", torch.zeros(inputs))
        self.register_buffer("axes", torch.zeros(inputs, min(inputs, MOST_COMPONENTS)))

    def extra_repr(self) -> str:
        return hashlib.sha256(torch.vstack([self.origin, self.axes.T]).cpu().numpy().tobytes()).hexdigest()

    def forward(self, x: Tensor) -> Tensor:
        return (self.scatter(x) - self.origin) @ self.axes


class Rewhiten(nn.Module):
    """Whitens a row's first components: normalise, subtract `centre`, apply `matrix`, normalise."""

    centre: Tensor
    matrix: Tensor

    def __init__(self, count: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(count))
        self.register_buffer("matrix", torch.eye(count))

    def forward(self, x: Tensor) -> Tensor:
        x = functional.normalize(x[:, : len(self.centre)])
        return functional.normalize((x - self.centre) @ self.matrix)


def whitened(
    input_shape: tuple[int, ...],
    n_outputs: int,
    components: int = MOST_COMPONENTS,
    drawings: str = "strokes",
    channels: int = 81,
    normalise: str = "group",
    mean: float = 0.0,
    std: float = 1.0,
) -> nn.Module:
    """Build a linear model on whitened scattering features.

    `x * std + mean` must give the pixels, from 0 for the background to 1. A study fits the buffers.
    """
    inputs = scattered_size(input_shape, channels)
    count = min(int(components), inputs)
    first = Components(scattered(input_shape, channels, normalise, mean, std), inputs)
    head = nn.Linear(count, n_outputs, bias=False)
    nn.init.zeros_(head.weight)
    return FixedFeatures(nn.Sequential(first, Rewhiten(count)), head)


def drawn_components(
    input_shape: tuple[int, ...], drawings: str, channels: int, normalise: str, cache: Path, workers: int
) -> ArrayDict:
    """Give the weights of `Components`, from a PCA of random drawings.

    They are the same for every seed and data set, and are cached.
    """
    files = ("whitened", "drawings", "scattering", "wavelets")
    sources = b"".join(Path(__file__).with_stem(name).read_bytes() for name in files)
    key = f"{input_shape} {drawings} {channels} {normalise} {MOST_COMPONENTS} {torch.__version__}".encode()

    def make() -> np.ndarray:
        scatter = scattered(input_shape, channels, normalise)
        return _principal_axes(_drawn_features(scatter, input_shape, drawings, workers))

    # The features' own cache is in the same folder, and says so if that cannot be written.
    origin_and_axes = cached_array(cache, key + sources, make, [])
    return {"fixed.0.origin": origin_and_axes[0], "fixed.0.axes": np.ascontiguousarray(origin_and_axes[1:].T)}


def _drawn_features(scatter: nn.Module, shape: tuple[int, ...], drawings: str, workers: int) -> np.ndarray:
    """Draw the random images, and compute their scattering features."""
    colours, height, width = shape

    @torch.no_grad()
    def draw(task: int) -> np.ndarray:
        draws = generator(0, "drawings", task)
        images = DRAWINGS[drawings](_DRAWINGS_A_TASK, height, width, draws)[:, None]
        if colours > 1:  # Each colour gets a drawing of its own, or no axis could tell colours apart.
            images = images[draws.integers(len(images), size=(len(images), colours)), 0]
        return scatter(torch.from_numpy(images)).numpy()

    return np.concatenate(spread(draw, range(_DRAWINGS // _DRAWINGS_A_TASK), workers))


def _principal_axes(features: np.ndarray) -> np.ndarray:
    """Stack the features' mean on their leading principal axes, each over a power of its SD."""
    from sklearn.utils.extmath import randomized_svd

    origin, count = features.mean(axis=0), min(features.shape[1], MOST_COMPONENTS)
    _, lengths, axes = randomized_svd(
        features - origin, count, n_oversamples=_SPARE_COMPONENTS, n_iter=2, random_state=0
    )
    spreads = np.maximum(lengths, 1e-3 * lengths[0]) / math.sqrt(len(features))
    return np.vstack([origin, axes / spreads[:, None] ** _POWER], dtype=np.float32)
