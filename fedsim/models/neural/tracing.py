"""Reading a module of the user's own class as a chain of torch's layers, by watching its forward pass.

Unlike torch.fx, watching patches nothing outside this thread, and sees real shapes.
"""

import copy
import dis
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fedsim.models.neural.torch_compat import is_dropout
from fedsim.runtime.seeds import seeded_globals

Chain = list[tuple[str, nn.Module]]
"""Layers in the order in which they act. One with weights has its name in the model."""
INSPECTIONS = {"__get__", "__len__", "size", "dim", "numel"}
SHAPES = {"view", "reshape", "flatten", "squeeze", "contiguous", "float", "to"}
LAYERS: dict[str, Callable[..., nn.Module]] = {
    "relu": lambda inplace=False: nn.ReLU(),
    "tanh": nn.Tanh,
    "dropout": lambda p=0.5, training=True, inplace=False: nn.Dropout(p) if training else nn.Identity(),
    "dropout2d": lambda p=0.5, training=True, inplace=False: nn.Dropout2d(p) if training else nn.Identity(),
    "max_pool2d": lambda kernel_size, stride=None, padding=0, dilation=1, ceil_mode=False, **_: nn.MaxPool2d(
        kernel_size, stride, padding, dilation, ceil_mode=ceil_mode
    ),
    "log_softmax": lambda dim=None, dtype=None, **_: nn.LogSoftmax(dim),
}
_PLAIN = (bool, int, float, str, type(None), torch.dtype, torch.device)
_PURE_BUILTINS = {
    "super",
    "len",
    "range",
    "enumerate",
    "zip",
    "reversed",
    "isinstance",
    "getattr",
    "int",
    "float",
}
_OWN_STATE = set(vars(nn.Module()))


class NoFastPath(Exception):
    """The kernels cannot train this model.

    Its text ends the sentence "The model takes the slow path, since ...".
    """


class _Call(NamedTuple):
    name: str
    arguments: tuple[Any, ...]
    options: dict[str, Any]
    result: Any


class _CallRecorder(TorchFunctionMode):
    """Records the torch calls of a forward pass, except those that only inspect a tensor."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[_Call] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.__name__ not in INSPECTIONS or isinstance(result, Tensor):
            self.calls.append(_Call(func.__name__, args, kwargs or {}, result))
        return result


def traced_chain(model: nn.Module, input_shape: tuple[int, ...]) -> Chain:
    """Find the layers that `model` applies in training, and check them by outputs and gradients."""
    _require_pure(model)
    trial = copy.deepcopy(model)
    before = _attributes(trial)
    with seeded_globals(np.random.default_rng(0)), torch.enable_grad():
        chain, other = (_trace(trial.train(), torch.randn(rows, *input_shape)) for rows in (3, 130))
        in_evaluation = _trace(trial.eval(), x := torch.randn(2, *input_shape))
        without_dropout = [link for link in chain if not is_dropout(link[1])]
        if (
            repr(chain) != repr(other)
            or repr(without_dropout) != repr(in_evaluation)
            or _attributes(trial) != before
        ):
            raise NoFastPath("its forward does not do the same in every call")
        rebuilt = nn.Sequential(*(layer for _, layer in in_evaluation))
        if not all(
            map(
                torch.equal,
                _outputs_and_gradients(trial, x, trial),
                _outputs_and_gradients(rebuilt, x, trial),
            )
        ):
            raise NoFastPath("its forward does more than its layers show")
    return [(name, model.get_submodule(name) if _has_weights(layer) else layer) for name, layer in chain]


def _has_weights(layer: nn.Module) -> bool:
    return type(layer) in (nn.Linear, nn.Conv2d)


def _outputs_and_gradients(model: nn.Module, x: Tensor, owner: nn.Module) -> list[Tensor]:
    """Compute the outputs, and their gradients at the owner's weights."""
    outputs = model(x.clone()).reshape(len(x), -1)
    weights = [weight for weight in owner.parameters() if weight.requires_grad]
    if not (weights and outputs.requires_grad):
        return [outputs]
    return [outputs, *torch.autograd.grad(outputs.square().sum(), weights, materialize_grads=True)]


def _trace(model: nn.Module, x: Tensor) -> Chain:
    """Run the model on `x`, and turn the calls that it makes into a chain of layers."""
    try:
        with _CallRecorder() as recorder:
            outputs = model(x)
    except Exception as error:
        raise NoFastPath(f"its forward fails on made-up rows ({type(error).__name__})") from None
    chain: Chain = []
    for call in recorder.calls:
        name = call.name.rstrip("_")
        if name not in {*SHAPES, *LAYERS, "linear", "conv2d"}:
            raise NoFastPath(f"it uses {call.name.strip('_')}, which the kernels lack")
        if not call.arguments or call.arguments[0] is not x or not isinstance(call.result, Tensor):
            raise NoFastPath("its forward is not one chain of layers")
        if name in SHAPES:
            chain += _reshaping(x, call.result, call is recorder.calls[-1])
        elif name in LAYERS:
            chain.append(("", LAYERS[name](*call.arguments[1:], **call.options)))
        else:
            chain.append(_calling_layer(model, call))
        x = call.result
    if outputs is not x:
        raise NoFastPath("its forward is not one chain of layers")
    return [link for link in chain if type(link[1]) is not nn.Identity]


def _reshaping(x: Tensor, result: Tensor, last: bool) -> Chain:
    """Give the layers that a reshaping stands for: none, or a Flatten. Any other is refused."""
    if result.dtype == x.dtype and (result.shape == x.shape or (last and result.shape == (len(x),))):
        return []
    if result.dtype == x.dtype and result.shape == (len(x), x[0].numel()):
        return [("", nn.Flatten())]
    raise NoFastPath("it reshapes or converts rows in a way other than flattening them")


def _calling_layer(model: nn.Module, call: _Call) -> tuple[str, nn.Module]:
    """Find the Linear or Conv2d layer that made this call."""
    for name, layer in model.named_modules():
        if _has_weights(layer) and len(call.arguments) > 2 and not call.options:
            keys = ("stride", "padding", "dilation", "groups") if isinstance(layer, nn.Conv2d) else ()
            same_weights = call.arguments[1] is layer.weight and call.arguments[2] is layer.bias
            if same_weights and call.arguments[3:] == tuple(getattr(layer, key) for key in keys):
                return name, layer
    raise NoFastPath("it uses weights outside a plain Linear or Conv2d layer")


def _attributes(model: nn.Module) -> str:
    """Describe the submodules' own attributes, to tell whether a forward pass changes them."""
    return repr(
        [
            {key: value for key, value in vars(part).items() if key not in _OWN_STATE}
            for part in model.modules()
        ]
    )


def _require_pure(model: nn.Module) -> None:
    """Raise `NoFastPath` if the model's code may have side effects.

    The kernels never call `forward`, so it must keep no count, draw no number and write nowhere.
    """
    for module in model.modules():
        user_classes = [
            kind for kind in type(module).__mro__[:-1] if not kind.__module__.startswith("torch.")
        ]
        # A change in an instance's own lists shows when it is watched.
        held = {
            key: tuple(attribute) if isinstance(attribute, list) else attribute
            for key, attribute in vars(module).items()
        }
        spaces = [*map(vars, user_classes), held] if user_classes else []
        for key, value in (entry for space in spaces for entry in space.items()):
            if key not in _OWN_STATE and (not key.startswith("__") or key == "__call__"):
                for name in _impure_names(key, value, user_classes, set()):
                    raise NoFastPath(
                        f"{type(module).__name__} uses '{name}', which may keep state between calls"
                    )


def _impure_names(name: str, value: Any, user_classes: list[type], seen: set[int]) -> Iterator[str]:
    """Yield the names through which a value, or any code that it refers to, may keep state."""
    value = getattr(value, "__func__", getattr(value, "fget", value))
    home = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", None) or ""
    if id(value) in seen or isinstance(value, _PLAIN) or any(value is kind for kind in user_classes):
        return
    seen.add(id(value))
    if isinstance(value, tuple) and all(isinstance(element, _PLAIN) for element in value):
        return
    if home.partition(".")[0] in ("torch", "math") and (inspect.ismodule(value) or inspect.isroutine(value)):
        return
    if not inspect.isfunction(value):
        yield name
        return
    for instruction in _instructions(value.__code__):
        if instruction.opname == "LOAD_GLOBAL" and instruction.argval in value.__globals__:
            yield from _impure_names(
                instruction.argval, value.__globals__[instruction.argval], user_classes, seen
            )
        elif (
            instruction.opname in ("LOAD_GLOBAL", "STORE_GLOBAL", "IMPORT_NAME")
            and instruction.argval not in _PURE_BUILTINS
        ):
            yield instruction.argval
    for key, captured in inspect.getclosurevars(value).nonlocals.items():
        yield from _impure_names(key, captured, user_classes, seen)


def _instructions(code: Any) -> Iterator[Any]:
    """Yield the bytecode of a function and of those nested in it."""
    yield from dis.get_instructions(code)
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _instructions(inner)
