"""Every private name of torch that fedsim uses."""

from torch import nn


def has_hooks(module: nn.Module) -> bool:
    forward = module._forward_hooks or module._forward_pre_hooks
    return bool(forward or module._backward_hooks or module._backward_pre_hooks)


def is_batch_norm(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.batchnorm._BatchNorm)


def is_dropout(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.dropout._DropoutNd)


def padding_by_side(convolution: nn.Conv2d) -> list[int]:
    """Give a layer's padding as `functional.pad` takes it. Its own `padding` may be a word."""
    return convolution._reversed_padding_repeated_twice
