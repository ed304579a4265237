"""Every private name of torch that fedsim uses."""

from typing import Any

from torch import nn


def count_hooks(model: nn.Module) -> int:
    """Count the hooks on a model's layers and parameters."""
    held: list[Any] = []
    for layer in model.modules():
        held += [layer._forward_hooks, layer._forward_pre_hooks]
        held += [layer._backward_hooks, layer._backward_pre_hooks]
    for weight in model.parameters():
        held += [weight._backward_hooks, weight._post_accumulate_grad_hooks]
    return sum(len(hooks) for hooks in held if hooks)


def is_batch_norm(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.batchnorm._BatchNorm)


def is_dropout(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.dropout._DropoutNd)


def padding_by_side(convolution: nn.Conv2d) -> list[int]:
    """Give a layer's padding as `functional.pad` takes it. Its own `padding` may be a word."""
    return convolution._reversed_padding_repeated_twice
