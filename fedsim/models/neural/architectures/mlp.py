"""Fully connected models, for tables and small images."""

from collections.abc import Sequence
from math import prod

import torch
from torch import nn

from fedsim.models.arguments import check_size

ACTIVATIONS = {"relu": nn.ReLU, "tanh": nn.Tanh}


def mlp(
    input_shape: tuple[int, ...],
    n_outputs: int,
    hidden: Sequence[int] = (64, 32),
    dropout: float = 0.1,
    activation: str = "relu",
) -> nn.Module:
    """Build a multilayer perceptron, with dropout after every hidden layer."""
    return _stack(input_shape, hidden, [dropout] * len(hidden), activation, n_outputs)


def near_linear(input_shape: tuple[int, ...], n_outputs: int) -> nn.Module:
    """Build one tanh layer that starts close to a linear function, where weight decay holds it.

    Small input weights keep each unit on a short, nearly straight piece of its curve. Spread biases give the
    pieces some bend, from which an interaction grows if the rows keep asking for it. The biases are not
    penalised, so that a strong penalty leaves the base rate and not an even guess.
    """
    # More outputs need more units to stay as straight. Two are competing hazards, which they would unsettle.
    width = 32 if n_outputs <= 2 else max(96, 2 * n_outputs)
    model = _stack(input_shape, (width,), (0,), "tanh", n_outputs)
    hidden, last = (layer for layer in model if isinstance(layer, nn.Linear))
    with torch.no_grad():
        hidden.weight *= 0.5
        hidden.bias.uniform_(-1, 1)
        last.weight *= 2
        last.bias.zero_()
    vars(model)["unpenalised"] = tuple(name for name, _ in model.named_parameters() if name.endswith("bias"))
    return model


def ehms_mlp(input_shape: tuple[int, ...], n_outputs: int, init: str = "mirrored") -> nn.Module:
    """Build the network of Trindade et al. With `init="torch"` it starts as theirs does."""
    model = _stack(input_shape, (40, 40, 20, 10, 10, 10, 10), (0.2, 0.2, 0, 0, 0, 0, 0), "relu", n_outputs)
    if init == "mirrored":
        _start_linear(model)
    return model


def _start_linear(model: nn.Sequential) -> None:
    """Set a ReLU network's weights so that it starts as a linear function (Balduzzi et al., 2017).

    Half of a layer's units get an orthogonal matrix W and the others -W. The next layer takes their
    difference, and relu(z) - relu(-z) = z. From torch's start a deep, narrow network dies under clipping.
    """
    layers = [layer for layer in model if isinstance(layer, nn.Linear)]
    for layer in layers:
        is_first, is_last = layer is layers[0], layer is layers[-1]
        rows = layer.out_features if is_last else layer.out_features // 2
        columns = layer.in_features if is_first else layer.in_features // 2
        weight = nn.init.orthogonal_(torch.empty(rows, columns))
        if not is_first:
            weight = torch.cat([weight, -weight], dim=1)
        if not is_last:
            weight = torch.cat([weight, -weight], dim=0)
        with torch.no_grad():
            layer.weight.copy_(weight)
            layer.bias.zero_()


def logistic(input_shape: tuple[int, ...], n_outputs: int) -> nn.Module:
    """Build logistic regression with zero weights; with more than two classes, a linear softmax.

    The loss is convex, so random weights would only be noise that a few private steps cannot undo.
    """
    model = _stack(input_shape, (), (), "relu", n_outputs)
    for weight in model.parameters():
        nn.init.zeros_(weight)
    return model


def _stack(
    input_shape: tuple[int, ...], widths: Sequence[int], rates: Sequence[float], activation: str, outputs: int
) -> nn.Sequential:
    """Build dense layers of these widths and dropout rates, and a linear output layer."""
    layers: list[nn.Module] = [nn.Flatten()] if len(input_shape) > 1 else []
    inputs = prod(input_shape)
    check_size([inputs, *widths, outputs])
    for width, rate in zip(widths, rates, strict=True):
        layers += [nn.Linear(inputs, width), ACTIVATIONS[activation]()]
        if rate:
            layers.append(nn.Dropout(rate))
        inputs = width
    return nn.Sequential(*layers, nn.Linear(inputs, outputs))
