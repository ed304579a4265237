"""Choosing the training path."""

from torch import nn

from fedsim.privacy.mechanism import Mechanism
from fedsim.settings import Optimizer
from fedsim.training.fast.chunked import ChunkedTrainer
from fedsim.training.fast.layers import Layer, read_layers
from fedsim.training.interface import Trainer
from fedsim.training.plain import PlainTrainer

_FUSED_WIDTH = 256


def make_trainer(
    model: nn.Module,
    optimizer: Optimizer,
    *,
    mechanism: Mechanism | None,
    device: str,
    fast: bool,
    custom: bool,
    input_shape: tuple[int, ...] | None = None,
) -> Trainer:
    """A fast path that knows the model, or else the plain one.

    A `mechanism` makes every step private for records. `custom` says that `fit` will get a `StepRule`.
    With `input_shape`, a model that mixes rows is refused now, and not at its first private step.
    """
    layers = read_layers(model) if fast and not custom and device == "cpu" else None
    if layers and all(map(_is_small, layers)):
        from fedsim.training.fast.fused import FusedTrainer  # It imports numba.

        return FusedTrainer(layers, optimizer, mechanism)
    if layers:
        return ChunkedTrainer(layers, optimizer, mechanism)
    plain = PlainTrainer(model, optimizer, mechanism, device)
    if mechanism and input_shape:
        plain.clipping_method(tuple(input_shape))
    return plain


def _is_small(layer: Layer) -> bool:
    """BLAS is faster for wide layers."""
    return not layer.is_convolution and max(layer.shape) <= _FUSED_WIDTH
