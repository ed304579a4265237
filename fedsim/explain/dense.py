"""The fast path of expected gradients, for stacks of Linear, ReLU and Tanh layers on the CPU."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from fedsim.explain.logits import Contrast
from fedsim.explain.paths import Points

LINEAR, RELU, TANH = range(3)
_ACTIVATIONS = {nn.ReLU: RELU, nn.Tanh: TANH}


@dataclass
class Layer:
    weight: torch.Tensor
    bias: torch.Tensor
    activation: int = LINEAR


def dense_layers(model: nn.Module, input_dimensions: int) -> list[Layer] | None:
    """The model in evaluation mode as layers, of which the last is linear; None if it is anything else."""
    if any(_is_altered(module) for module in model.modules()):
        return None
    layers: list[Layer] = []
    flat = input_dimensions == 1
    for module in _leaves(model):
        kind, open_ended = type(module), bool(layers) and layers[-1].activation == LINEAR
        if kind is nn.Flatten and (module.start_dim, module.end_dim) == (1, -1):
            flat = True
        elif type(module) is nn.Linear and flat:
            weight = module.weight.detach()
            if weight.dtype != torch.float32 or weight.device.type != "cpu":
                return None
            bias = weight.new_zeros(len(weight)) if module.bias is None else module.bias.detach()
            layers.append(Layer(weight, bias))
        elif kind in _ACTIVATIONS and open_ended:
            layers[-1].activation = _ACTIVATIONS[kind]
        elif kind is Contrast and open_ended:
            layers[-1] = Layer(module(layers[-1].weight.T).T, module(layers[-1].bias[None])[0])
        elif kind not in (nn.Dropout, nn.Identity):
            return None
    return layers if layers and layers[-1].activation == LINEAR else None


def _leaves(module: nn.Module) -> Iterator[nn.Module]:
    if type(module) is nn.Sequential:
        for child in module:
            yield from _leaves(child)
    else:
        yield module


def _is_altered(module: nn.Module) -> bool:
    hooks = (
        module._forward_hooks,
        module._forward_pre_hooks,
        module._backward_hooks,
        module._backward_pre_hooks,
    )
    return any(hooks) or "forward" in vars(module)


class Dense:
    """Hands the layers to the kernel. Along a line the first layer is linear: its two ends suffice."""

    name = "fused"
    thread_safe = True
    batch = 2**14

    def __init__(self, layers: list[Layer], background: np.ndarray) -> None:
        if len(layers) == 1:
            outputs = len(layers[0].bias)
            layers = [*layers, Layer(torch.eye(outputs), torch.zeros(outputs))]
        self._widths = np.array([layers[0].weight.shape[1], *(len(layer.bias) for layer in layers)])
        self._weights = np.concatenate([layer.weight.numpy().ravel() for layer in layers])
        self._biases = np.concatenate([layer.bias.numpy() for layer in layers])
        self._activations = np.array([layer.activation for layer in layers])
        self._background = np.ascontiguousarray(background.reshape(len(background), -1).T)
        self._projected = layers[0].weight.numpy() @ self._background + layers[0].bias.numpy()[:, None]

    def values(self, rows: np.ndarray, targets: np.ndarray, points: Points) -> np.ndarray:
        from fedsim.explain.kernel import add_values

        values = np.zeros((len(rows), self._widths[0]))
        add_values(
            values,
            np.array(rows.reshape(len(rows), -1), order="C"),
            np.array(targets, np.int64),
            points.start,
            points.along.astype(np.float32),
            points.weight.astype(np.float32),
            self._background,
            self._projected,
            self._widths,
            self._weights,
            self._biases,
            self._activations,
        )
        return values.reshape(rows.shape)
