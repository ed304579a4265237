"""Reading a module into the few kinds of layer that the fast paths know."""

from dataclasses import dataclass, replace

import torch
from torch import nn

from fedsim.models.neural.build import unpenalised
from fedsim.models.neural.sequential import Block, is_flatten, read_blocks
from fedsim.models.neural.tracing import NoFastPath

_ACTIVATIONS = {nn.ReLU: "relu", nn.Tanh: "tanh"}


@dataclass(frozen=True)
class Layer:
    """A Linear layer, or a Conv2d layer with a 2 x 2 max-pool; then its activation and its dropout."""

    weight: str
    bias: str | None
    shape: tuple[int, ...]
    activation: str | None
    dropout: float
    padding: tuple[int, ...] = ()
    unpenalised: tuple[str, ...] = ()

    @property
    def is_convolution(self) -> bool:
        return len(self.shape) == 4


@dataclass(frozen=True)
class Network:
    """A module as the kernels see it. `shapes` are in the module's own order, in which noise is drawn."""

    layers: list[Layer]
    shapes: dict[str, tuple[int, ...]]


def read_layers(model: nn.Module, input_shape: tuple[int, ...], has_softmax: bool) -> Network:
    """Read a model as layers that the kernels know, or raise `NoFastPath`.

    If the task `has_softmax`, a final LogSoftmax changes nothing and is dropped.
    """
    parameters = [weight for _, weight in model.named_parameters(remove_duplicate=False)]
    if len(model.state_dict()) != len(parameters):
        raise NoFastPath("it keeps buffers, as BatchNorm does")
    if not all(weight.requires_grad and weight.dtype == torch.float32 for weight in parameters):
        raise NoFastPath("some of its weights are frozen, or not float32")
    before, blocks = read_blocks(model, input_shape)
    if len(set(map(id, parameters))) != len(parameters) or len({block.module for block in blocks}) < len(
        blocks
    ):
        raise NoFastPath("it uses some weights twice")
    if not blocks or not all(map(is_flatten, before)):
        raise NoFastPath(f"the kernels lack {_describe(before or [model])} at its start")
    end, ending = blocks[-1], blocks[-1].after
    if has_softmax and len(end.module.weight) > 1 and len(ending) == 1 and _is_log_softmax(ending[0]):
        blocks[-1] = replace(end, after=[])
    layers: list[Layer] = []
    flat = bool(before)
    for block in blocks:
        after = block.after
        if isinstance(block.module, nn.Conv2d):
            flattens = bool(after) and is_flatten(after[-1])
            layer = None if flat else _convolution(block, block.module, after[:-1] if flattens else after)
            flat = flattens
        else:
            layer = _layer(block, after, nn.Dropout, ()) if flat or not layers else None
            flat = True
        if layer is None or bool(layer.activation) == (block is blocks[-1]):
            raise NoFastPath(f"the kernels lack {_describe([block.module, *after])}")
        free = tuple(name for name in unpenalised(model) if name in (layer.weight, layer.bias))
        layers.append(replace(layer, unpenalised=free))
    if sum(2 if layer.bias else 1 for layer in layers) != len(parameters):
        raise NoFastPath("it has weights that its forward does not use")
    shapes = {name: tuple(weight.shape) for name, weight in model.named_parameters()}
    return Network(layers, shapes)


def _describe(modules: list[nn.Module]) -> str:
    """Name modules with their arguments, for a message."""
    return " then ".join(f"{type(module).__name__}({module.extra_repr()})" for module in modules)


def _is_log_softmax(module: nn.Module) -> bool:
    return type(module) is nn.LogSoftmax and module.dim in (1, -1)


def _is_halving_pool(module: nn.Module) -> bool:
    """Whether a module is a plain 2 x 2 max-pool."""
    return (
        type(module) is nn.MaxPool2d
        and module.kernel_size in (2, (2, 2))
        and module.stride in (2, (2, 2))
        and (module.padding, module.dilation, module.ceil_mode) == (0, 1, False)
    )


def _convolution(block: Block, module: nn.Conv2d, after: list[nn.Module]) -> Layer | None:
    """Read a Conv2d block with its max-pool as a `Layer`; None if the kernels lack it."""
    # Pooling commutes with a rising activation and with dropping whole channels, so its place is free.
    others = [later for later in after if not _is_halving_pool(later)]
    simple = module.stride == module.dilation == (1, 1) and module.groups == 1
    simple = simple and module.padding_mode == "zeros"
    if not simple or module.bias is None or isinstance(module.padding, str) or len(after) != len(others) + 1:
        return None
    return _layer(block, others, nn.Dropout2d, module.padding) if others else None


def _layer(
    block: Block, after: list[nn.Module], dropout: type[nn.Module], padding: tuple[int, ...]
) -> Layer | None:
    """Read a block's activation and dropout into a `Layer`; None if the kernels lack them."""
    kinds = [type(module) for module in after]
    if kinds == [dropout, nn.ReLU]:  # These two commute.
        after, kinds = after[::-1], kinds[::-1]
    if kinds and (kinds[0] not in _ACTIVATIONS or kinds[1:] not in ([], [dropout])):
        return None
    rate = float(vars(after[1])["p"]) if kinds[1:] else 0.0
    if rate >= 1:
        return None
    bias = None if block.module.bias is None else f"{block.prefix}bias"
    activation = _ACTIVATIONS[kinds[0]] if kinds else None
    return Layer(f"{block.prefix}weight", bias, tuple(block.module.weight.shape), activation, rate, padding)
