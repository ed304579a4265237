"""Which models can be clipped by example, and how. Both are found by trial on made-up rows."""

import copy
from collections import deque

import numpy as np
import torch
from torch import Tensor, nn

from fedsim.errors import SettingsError
from fedsim.models.neural import per_example
from fedsim.models.neural.build import (
    batch_norms,
    frozen_layers,
    in_training,
    light_copy,
    made_up_rows,
    trainable,
)
from fedsim.models.neural.inference import DropoutOff
from fedsim.privacy.mechanism import Mechanism
from fedsim.runtime.seeds import seeded_globals
from fedsim.tasks.task import Task

_TRIAL_ROWS = 5
_CHUNK_BYTES = 2**28
_REMEDY = "Use GroupNorm or LayerNorm in its place, or privacy.unit=client."


def refuse_running_statistics(model: nn.Module) -> None:
    """Refuse a model with a layer that keeps running statistics and is not frozen.

    No guarantee, for records or for clients, covers what such a layer keeps.
    """
    for name, layer in model.named_modules():
        if getattr(layer, "track_running_stats", False) and name not in frozen_layers(model):
            raise SettingsError(
                f"The model's layer '{name}' ({type(layer).__name__}) keeps statistics of the rows, which "
                "clipping and noise do not cover. Freeze it, or use GroupNorm or LayerNorm in its place."
            )


def refuse_batch_statistics(model: nn.Module) -> None:
    """Refuse a model with a layer that takes statistics over rows, as BatchNorm does."""
    refuse_running_statistics(model)
    for name, layer in batch_norms(model).items():
        raise SettingsError(
            f"The model cannot be clipped by example: its layer '{name}' ({type(layer).__name__}) takes "
            f"statistics over a batch's rows. {_REMEDY}"
        )


def clipping_method(
    model: nn.Module, task: Task, input_shape: tuple[int, ...], dtype: str = "float32"
) -> per_example.Method:
    """Find the fastest method for per-example gradients that agrees with `by_row`.

    The faster ones go wrong in silence when a weight is used outside its layer, or when a layer's first
    axis is not the examples.
    """
    with seeded_globals(np.random.default_rng(0)):
        trial = in_training(copy.deepcopy(model).cpu())
        with torch.no_grad():
            for parameter in trainable(trial).values():
                parameter.add_(0.01 * torch.randn_like(parameter))  # Zeros would hide the layers below.
        x = made_up_rows(_TRIAL_ROWS, input_shape, dtype)
        _refuse_shared_rows(trial, x)
        expected = _trial_sum(per_example.by_row, trial, task, x)
        owners = [layer for layer in trial.modules() if trainable(layer, recurse=False)]
        if all(map(per_example.is_known_layer, owners)):
            method: per_example.Method = per_example.by_layer
        elif per_example.opacus().validators.ModuleValidator.is_valid(trial):
            method = per_example.by_opacus
        else:
            return per_example.by_row
        try:
            actual = _trial_sum(method, trial, task, x)
        except (RuntimeError, ValueError, IndexError, TypeError, AttributeError):
            return per_example.by_row  # The model itself ran above, so the method does not suit it.
    agree = all(
        (actual[name] - gradient).norm() <= 1e-3 * gradient.norm() + 1e-9
        for name, gradient in expected.items()
    )
    return method if agree else per_example.by_row


def _trial_sum(method: per_example.Method, model: nn.Module, task: Task, x: Tensor) -> dict[str, Tensor]:
    """Compute the clipped sum of synthetic rows by one method. Dropout would differ between methods."""
    batch = x.clone(), torch.from_numpy(task.made_up_targets(len(x))), torch.ones(len(x))
    with DropoutOff():
        return per_example.clipped_sum(method, model, task, Mechanism("gaussian", clip=1e-3), batch)[0]


def rows_at_once(model: nn.Module, input_shape: tuple[int, ...], dtype: str) -> int:
    """Choose the rows of one pass, so that what autograd keeps of them stays under 256 MB."""
    return int(np.clip(_CHUNK_BYTES // kept_bytes(model, input_shape, dtype), 4, per_example.CHUNK_ROWS))


def kept_bytes(model: nn.Module, input_shape: tuple[int, ...], dtype: str) -> int:
    """Measure the bytes that autograd keeps for each row, in a model on the CPU."""
    trial, kept = in_training(light_copy(model)), {}
    weights = {weight.untyped_storage().data_ptr() for weight in trial.parameters()}

    def keep(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in weights:
            kept[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()

    watching = torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor)
    with seeded_globals(np.random.default_rng(0)), torch.enable_grad(), watching:
        trial(made_up_rows(2, input_shape, dtype))
    return max(1, sum(kept.values()) // 2)


def _shared_state(model: nn.Module) -> dict[str, list[object]]:
    """Fingerprint each attribute of the model's own classes, to see if it is replaced or added to."""
    classes = {kind for layer in model.modules() for kind in type(layer).__mro__}
    fingerprints = {}
    for kind in (cls for cls in classes if cls.__module__.partition(".")[0] not in ("torch", "builtins")):
        for name, value in vars(kind).items():
            items = value.values() if isinstance(value, dict) else value
            parts = [value, *items] if isinstance(value, dict | list | set | deque) else [value]
            fingerprints[f"{kind.__name__}.{name}"] = [_fingerprint(part) for part in parts]
    return fingerprints


def _fingerprint(value: object) -> object:
    """Reduce a value to something that changes when the value does.

    Arrays go by their content, since a new one can take an old one's address. A counter may count.
    """
    if isinstance(value, Tensor | np.ndarray):
        return repr(value.tolist())
    if isinstance(value, int):
        return int
    return repr(value) if isinstance(value, float) else id(value)


@torch.no_grad()
def _refuse_shared_rows(model: nn.Module, x: Tensor) -> None:
    """Refuse a model whose forward pass keeps state, or lets one row affect another's output."""
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    shared, outputs = [_shared_state(model)], []
    for others in (x[1:], torch.rand_like(x[1:]) ** 4 if x.is_floating_point() else 1 - x[1:]):
        with seeded_globals(np.random.default_rng(0)):
            outputs.append(model(torch.cat([x[:1], others]))[0])
        shared.append(_shared_state(model))
    for name, tensor in model.state_dict().items():
        if not torch.equal(tensor, before[name]):
            raise SettingsError(
                f"The model cannot be clipped by example: its forward pass changes '{name}', which would "
                f"leave the client with no noise. {_REMEDY}"
            )
    for name, state in shared[-1].items():
        if any(earlier.get(name) != state for earlier in shared):
            raise SettingsError(
                f"The model cannot be clipped by example: its forward pass changes '{name}', which all "
                "copies of the model share, so other code could read the rows there. Keep it on the instance."
            )
    if not torch.allclose(outputs[0], outputs[1], rtol=1e-5, atol=1e-7, equal_nan=True):
        raise SettingsError(
            "The model cannot be clipped by example: a step of its forward pass makes one row's output "
            f"depend on the batch's other rows. {_REMEDY}"
        )
