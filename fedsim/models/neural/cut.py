"""Cutting a module in two: a frozen stage, whose features can be cached, and the head that trains on them.

The cut is found by watching a forward pass on made-up rows, and is checked against the whole module.
"""

import copy
import pickle
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedsim.models.neural.build import in_training, light_copy, made_up_rows, trainable, unpenalised
from fedsim.models.neural.inference import DropoutOff
from fedsim.models.neural.torch_compat import is_dropout
from fedsim.models.neural.tracing import INSPECTIONS, LAYERS, SHAPES
from fedsim.runtime.seeds import seeded_globals

_NO_CHAIN = "the trainable layers are not one chain at the model's end"
_DROPS_PATHS = ("DropPath", "StochasticDepth")
"""timm's and torchvision's dropout of whole branches."""


class NoCut(Exception):
    """The frozen stage cannot be run apart. Its text ends the sentence "It runs in each step, since ..."."""


@dataclass(frozen=True)
class Cut:
    """Where a module's head begins: at the input of the layer `first`, after `earlier_calls` of that layer.

    Each of the head's `steps` is a layer's name, or a layer that stands for a function.
    """

    first: str
    earlier_calls: int
    steps: tuple[str | nn.Module, ...]
    feature_shape: tuple[int, ...]

    def features(self, model: nn.Module, x: Tensor) -> Tensor:
        """Run the model up to the cut."""
        inputs: list[Tensor] = []

        def stop(layer: nn.Module, given: tuple[Tensor, ...]) -> None:
            inputs.append(given[0])
            if len(inputs) > self.earlier_calls:
                raise _AtTheCut

        hook = model.get_submodule(self.first).register_forward_pre_hook(stop, prepend=True)
        with hook, suppress(_AtTheCut), torch.no_grad():
            model(x)
        return inputs[self.earlier_calls]

    def without_dropout(self) -> "Cut":
        steps = (step for step in self.steps if isinstance(step, str) or not is_dropout(step))
        return replace(self, steps=tuple(steps))


class _AtTheCut(Exception):
    """Ends a forward pass."""


class Head(nn.Module):
    """The part of a model after a cut. It shares the model's layers, under the same names."""

    def __init__(self, model: nn.Module, cut: Cut) -> None:
        super().__init__()
        names = [step if isinstance(step, str) else f"function_{at}" for at, step in enumerate(cut.steps)]
        for name, step in zip(names, cut.steps, strict=True):
            *parents, last = name.split(".")
            owner: nn.Module = self
            for parent in parents:
                if not hasattr(owner, parent):
                    owner.add_module(parent, nn.Module())
                owner = owner.get_submodule(parent)
            owner.add_module(last, model.get_submodule(name) if isinstance(step, str) else step)
        self.step_names, self.unpenalised = tuple(names), unpenalised(model)

    def forward(self, x: Tensor) -> Tensor:
        for name in self.step_names:
            x = self.get_submodule(name)(x)
        return x


class _Function(nn.Module):
    """A function of one tensor, as a layer."""

    def __init__(self, function: Callable[..., Tensor], arguments: tuple, options: dict[str, Any]) -> None:
        super().__init__()
        self.function, self.arguments, self.options = function, arguments, options

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x, *self.arguments, **self.options)


class _Reshape(nn.Module):
    """Gives each row another shape."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.shape = shape

    def forward(self, x: Tensor) -> Tensor:
        return x.reshape(len(x), *self.shape)


@dataclass(frozen=True)
class _Call:
    """A layer or a function that took one tensor. It began after `start` operations, and ended after `end`.

    A layer's input `is_fixed` if it depends on no trainable weight and on no random draw.
    """

    step: str | nn.Module
    start: int
    end: int
    given: Tensor
    result: object
    is_fixed: bool = False
    earlier_calls: int = 0


def _tensors(values: Any) -> Iterator[Tensor]:
    """Yield the tensors among a call's arguments."""
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


def _only_tensor(arguments: tuple, options: dict[str, Any]) -> bool:
    """Say whether a call's first argument is a tensor, and no other is."""
    others = [*arguments[1:], *options.values()]
    return bool(arguments) and isinstance(arguments[0], Tensor) and next(_tensors(others), None) is None


def _random_state() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()))


def _is_frozen(layer: nn.Module) -> bool:
    return next(layer.parameters(), None) is not None and not trainable(layer)


class _Recorder(DropoutOff):
    """Records the calls of a forward pass in training mode. Dropout is off within frozen blocks."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[_Call] = []
        self.operations = self.first_weight = 0
        self._open: list[tuple[int, bool, int, bool]] = []
        self._counts: dict[str, int] = {}
        self._unused_draws = _random_state()
        self.active = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = super().__torch_function__(func, types, args, kwargs), func.__name__
        if name in INSPECTIONS and not isinstance(result, Tensor):
            return result
        self.operations += 1
        if not self.first_weight and any(isinstance(tensor, nn.Parameter) for tensor in _tensors(args)):
            self.first_weight = self.operations
        if _only_tensor(args, kwargs or {}) and isinstance(result, Tensor):
            layer = _as_layer(func, args, kwargs or {}, result)
            self.calls.append(_Call(layer, self.operations - 1, self.operations, args[0], result))
        return result

    def enter(self, name: str, layer: nn.Module, arguments: tuple, options: dict[str, Any]) -> None:
        """Note that a layer is called."""
        start = self.operations
        is_fixed = _only_tensor(arguments, options) and not arguments[0].requires_grad
        is_fixed = is_fixed and _random_state() == self._unused_draws
        self.operations = start  # Reading torch's generator is no part of the forward pass.
        self._open.append((start, is_fixed, self._counts.get(name, 0), self.active))
        self._counts[name] = self._counts.get(name, 0) + 1
        self.active = self.active or _is_frozen(layer)
        if self.active and type(layer).__name__ in _DROPS_PATHS:
            layer.eval()

    def leave(self, name: str, _: nn.Module, arguments: tuple, options: dict[str, Any], result: Any) -> None:
        """Record a layer's call."""
        start, is_fixed, earlier_calls, self.active = self._open.pop()
        if len(arguments) == 1 and isinstance(arguments[0], Tensor) and not options:
            self.calls.append(
                _Call(name, start, self.operations, arguments[0], result, is_fixed, earlier_calls)
            )


def _as_layer(function: Any, arguments: tuple, options: dict[str, Any], result: Tensor) -> nn.Module:
    """Make a layer that does what this call did, for any number of rows."""
    name, x = function.__name__.rstrip("_"), arguments[0]
    if name in LAYERS:
        return LAYERS[name](*arguments[1:], **options)
    if name not in SHAPES or result.dtype != x.dtype or result.shape[:1] != x.shape[:1]:
        return _Function(function, arguments[1:], options)
    if result.shape == x.shape:
        return nn.Identity()
    return nn.Flatten() if result.ndim == 2 else _Reshape(tuple(result.shape[1:]))


def find_cut(model: nn.Module, input_shape: tuple[int, ...], dtype: str) -> Cut:
    """Find the last point up to which a model is frozen and draws nothing, or raise `NoCut`."""
    with seeded_globals(np.random.default_rng(0)), torch.enable_grad():
        trial, x = in_training(copy.deepcopy(model)), made_up_rows(3, input_shape, dtype)
        before = {name: buffer.clone() for name, buffer in trial.named_buffers()}
        recorder = _Recorder()
        with ExitStack() as watching:
            for name, layer in list(trial.named_modules())[1:]:
                enter, leave = partial(recorder.enter, name), partial(recorder.leave, name)
                watching.enter_context(layer.register_forward_pre_hook(enter, with_kwargs=True))
                watching.enter_context(layer.register_forward_hook(leave, with_kwargs=True))
            rows = x.clone()
            with recorder:
                outputs = trial(rows)
        chain = _chain_to(recorder.calls, recorder.operations, outputs, set())
        if not chain:
            raise NoCut(_NO_CHAIN)
        first = chain[0]
        if first.start < recorder.first_weight:
            raise NoCut("a trainable layer or a random step comes before it")
        assert isinstance(first.step, str)
        steps = tuple(call.step for call in chain)
        cut = Cut(first.step, first.earlier_calls, steps, tuple(first.given.shape[1:]))
        in_head = Head(trial, cut).state_dict()
        for name, buffer in trial.named_buffers():
            if name not in in_head and not torch.equal(buffer, before[name]):
                raise NoCut(f"training changes its '{name}'")
        if unused := [name for name in trainable(trial) if name not in in_head]:
            raise NoCut(f"'{unused[0]}' is not frozen")
        _check(light_copy(model), cut, x, first.given)
    return cut


def _chain_to(calls: list[_Call], end: int, result: object, dead_ends: set[int]) -> list[_Call]:
    """Find calls that lead from a fixed input to `result`, with no operation between them. Empty if none do.

    Short calls are tried first, and a layer before the function that it calls.
    """
    ending = [call for call in calls if call.end == end and call.start < end and call.result is result]
    for call in sorted(ending, key=lambda call: (-call.start, not isinstance(call.step, str))):
        if call.is_fixed:
            return [call]
        if call.start not in dead_ends:
            if earlier := _chain_to(calls, call.start, call.given, dead_ends):
                return [*earlier, call]
            dead_ends.add(call.start)
    return []


@torch.no_grad()
def _check(model: nn.Module, cut: Cut, x: Tensor, in_training_mode: Tensor) -> None:
    """Check that a row's features depend on that row alone, and that the head makes the outputs of them."""
    if in_training_mode.dtype != torch.float32 or len(in_training_mode) != len(x):
        raise NoCut("it does not end in float32 features, with one entry for each row")
    for weight in trainable(model).values():
        weight.add_(0.01 * torch.randn_like(weight))
    model.eval()
    features, outputs = cut.features(model, x[:2].clone()), model(x[:2].clone())
    if not _close(features, in_training_mode[:2]):
        raise NoCut("a row's features depend on the other rows, the trained weights or the training mode")
    with suppress(RuntimeError):
        if _close(Head(model, cut).eval()(features), outputs):
            return
    raise NoCut(_NO_CHAIN)


def _close(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and bool((first - second).norm() <= 1e-4 * second.norm())
