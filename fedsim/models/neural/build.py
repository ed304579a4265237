"""Building a model from its plug-in, and moving weights in and out of it."""

import copy
from collections.abc import Iterable, Mapping
from math import prod
from typing import Any, Protocol

import numpy as np
import torch
from torch import nn

from fedsim.errors import SettingsError
from fedsim.models.neural.hub_models import prepare_inputs, take_logits
from fedsim.models.neural.torch_compat import is_batch_norm
from fedsim.runtime.seeds import seeded_globals
from fedsim.tasks.task import Task
from fedsim.types import ArrayDict

_TRIAL_ROWS = 3
_FROZEN = "fedsim_frozen"


class Factory(Protocol):
    """The `model` plug-in, as far as building a module needs it."""

    target: Any
    arguments: Mapping[str, Any]

    @property
    def name(self) -> str: ...

    def call(self, group: str, **offered: Any) -> Any: ...


def build_model(
    plugin: Factory,
    input_shape: tuple[int, ...],
    task: Task,
    generator: np.random.Generator,
    dtype: str = "float32",
) -> nn.Module:
    """Make and check a new module on the CPU, whose initial weights come from `generator`."""
    if isinstance(plugin.target, nn.Module):
        raise SettingsError(
            f"The model {plugin.name} is already built, but every fold and seed needs a new one. Give its "
            "class, or a function that makes it."
        )
    with seeded_globals(generator):
        offered = {"input_shape": tuple(input_shape), "n_features": prod(input_shape), **task.model_arguments}
        model = plugin.call("model", **offered)
        if not isinstance(model, nn.Module):
            raise SettingsError(
                f"The model {plugin.name} must make a torch.nn.Module, but it made a {type(model).__name__}."
            )
        # A factory may hand out one module again and again.
        model = copy.deepcopy(model).cpu()
        prepare_inputs(model, dtype)
        _check_output(plugin.name, model, input_shape, task, dtype)
    if not trainable(model):
        raise SettingsError(f"The model {plugin.name} has no trainable parameters. Unfreeze at least one.")
    return model


def _check_output(name: str, model: nn.Module, input_shape: tuple[int, ...], task: Task, dtype: str) -> None:
    """Try the model on rows of zeros, and refuse it if it fails or gives the wrong shape.

    The trial also gives lazy layers their weights. A model whose output has `logits` gives those from now on.
    """
    try:
        with torch.no_grad():
            output = model.eval()(torch.from_numpy(np.zeros((_TRIAL_ROWS, *input_shape), dtype)))
    except (RuntimeError, ValueError) as error:
        hint = ""
        if dtype != "float32":
            hint = " Unscaled integers stay integers: for numbers, convert the rows to float."
        raise SettingsError(
            f"The model {name} cannot take {dtype} rows of the shape {tuple(input_shape)}: {error}. Give it "
            f"an argument named input_shape or n_features, which fedsim fills in.{hint}"
        ) from error
    in_training(model)
    if hasattr(output, "logits"):
        model.register_forward_hook(take_logits)
        output = output.logits
    if not isinstance(output, torch.Tensor):
        raise SettingsError(
            f"The model {name} must return a tensor, or an object with `logits`, but it returned a "
            f"{type(output).__name__}. Take a model with a head, such as one for classification, or wrap it "
            "in a module that picks the logits."
        )
    allowed: list[tuple[int, ...]] = [(count,) for count in task.outputs]
    if 1 in task.outputs:
        allowed.append(())
    if output.shape not in [(_TRIAL_ROWS, *shape) for shape in allowed]:
        raise SettingsError(
            f"The model {name} must return {' or '.join(map(str, task.outputs))} outputs a row for this "
            f"target, but for {_TRIAL_ROWS} rows it returned the shape {tuple(output.shape)}. Give it an "
            "argument named n_outputs, which fedsim fills in, or set its num_labels or num_classes."
        )


def made_up_rows(count: int, input_shape: tuple[int, ...], dtype: str) -> torch.Tensor:
    """Draw rows for a trial, from torch's global generator."""
    x = torch.rand(count, *input_shape)
    return x if dtype == "float32" else x.round().to(getattr(torch, dtype))  # Any vocabulary has 0 and 1.


def frozen_layers(model: nn.Module) -> dict[str, nn.Module]:
    """Find the layers that keep statistics, but whose weights, or else their block's, do not train."""
    frozen: dict[str, nn.Module] = {}
    for name, layer in model.named_modules():
        if getattr(layer, "track_running_stats", False):
            block = model.get_submodule(name.rpartition(".")[0])
            weights = list(layer.parameters()) or list(block.parameters())
            if weights and not any(weight.requires_grad for weight in weights):
                frozen[name] = layer
    return frozen


def batch_norms(model: nn.Module) -> dict[str, nn.Module]:
    """Find the BatchNorm layers that are not frozen."""
    frozen = frozen_layers(model)
    return {
        name: layer for name, layer in model.named_modules() if is_batch_norm(layer) and name not in frozen
    }


def in_training(model: nn.Module) -> nn.Module:
    """Put a model in training mode, except for frozen layers, which keep their statistics."""
    model.train()
    for layer in frozen_layers(model).values():
        layer.eval()
    return model


def mark_frozen(model: nn.Module, names: Iterable[str]) -> None:
    """Take these tensors out of a model's weights. They stay in the module, and in all its copies."""
    for name in names:
        path, _, own_name = name.rpartition(".")
        attributes = vars(model.get_submodule(path))
        attributes[_FROZEN] = (*attributes.get(_FROZEN, ()), own_name)


def _marked(model: nn.Module) -> set[str]:
    """Name the tensors that `mark_frozen` took out of the weights."""
    layers = model.named_modules(remove_duplicate=False)
    return {f"{path}.{name}".lstrip(".") for path, layer in layers for name in vars(layer).get(_FROZEN, ())}


def light_copy(model: nn.Module) -> nn.Module:
    """Copy a module, but share the memory of the tensors that are marked as frozen."""
    marked, shared = _marked(model), {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if name in marked:
            is_parameter = isinstance(tensor, nn.Parameter)
            shared[id(tensor)] = nn.Parameter(tensor.data, requires_grad=False) if is_parameter else tensor
    return copy.deepcopy(model, shared)


def weights_of(model: nn.Module) -> ArrayDict:
    """Copy a module's state into NumPy arrays, without the tensors that are marked as frozen."""
    state, marked = model.state_dict(), _marked(model)
    return {
        name: tensor.detach().cpu().numpy().copy() for name, tensor in state.items() if name not in marked
    }


def load_weights(model: nn.Module, weights: ArrayDict) -> None:
    """Load arrays into a module, and refuse them if their names or shapes do not fit.

    Tensors that are marked as frozen keep their values, and need not be among the arrays.
    """
    wanted = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    marked = _marked(model)
    faults = [f"'{name}' is missing" for name in wanted if name not in weights and name not in marked]
    for name, array in weights.items():
        if name not in wanted:
            faults.append(f"'{name}' is not in the model")
        elif np.shape(array) != wanted[name]:
            faults.append(f"'{name}' has the shape {np.shape(array)} and not {wanted[name]}")
    if faults:
        more = f"; and {len(faults) - 3} more" if len(faults) > 3 else ""
        raise SettingsError(
            f"The weights do not fit the model: {'; '.join(faults[:3])}{more}. Use the model, the model "
            "arguments and the features that they were trained with."
        )
    tensors = {name: torch.from_numpy(np.array(weights[name])) for name in weights if name not in marked}
    model.load_state_dict(tensors, strict=not marked)


def unpenalised(model: nn.Module) -> tuple[str, ...]:
    """Name the parameters without weight decay, which a module lists in its `unpenalised`."""
    return tuple(getattr(model, "unpenalised", ()))


def trainable(model: nn.Module, recurse: bool = True) -> dict[str, nn.Parameter]:
    """Give the parameters that train, by name. Tied weights appear once, under their first name."""
    return {name: weight for name, weight in model.named_parameters(recurse=recurse) if weight.requires_grad}
