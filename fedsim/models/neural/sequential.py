"""Reading a module into blocks, for the fast paths of training and of SHAP values."""

from dataclasses import dataclass, field
from typing import NamedTuple

from torch import nn

from fedsim.models.neural.torch_compat import count_hooks
from fedsim.models.neural.tracing import Chain, NoFastPath, traced_chain


@dataclass(frozen=True)
class Block:
    """A Linear or Conv2d module, the prefix of its weights' names, and the modules up to the next one."""

    prefix: str
    module: nn.Linear | nn.Conv2d
    after: list[nn.Module] = field(default_factory=list)


class Blocks(NamedTuple):
    """A module's blocks, and the modules before the first one.

    A caller must decline the modules `before` and after a block that it does not know.
    """

    before: list[nn.Module]
    blocks: list[Block]


def read_blocks(model: nn.Module, input_shape: tuple[int, ...]) -> Blocks:
    """Read a model as a chain of blocks, or raise `NoFastPath`.

    Nested `nn.Sequential`s are read as they stand, and a class of the user's own is traced.
    """
    if count_hooks(model) or any("forward" in vars(module) for module in model.modules()):
        raise NoFastPath("it has hooks")
    traced = not all(type(module).__module__.startswith("torch.nn.") for module in model.modules())
    chain: Chain = (
        traced_chain(model, input_shape) if traced else list(model.named_modules(remove_duplicate=False))
    )
    result = Blocks([], [])
    for name, module in chain:
        if type(module) is nn.Linear or type(module) is nn.Conv2d:
            result.blocks.append(Block(f"{name}." if name else "", module))
        elif type(module) not in (nn.Sequential, nn.Identity):
            (result.blocks[-1].after if result.blocks else result.before).append(module)
    return result


def is_flatten(module: nn.Module) -> bool:
    """Whether a module flattens all axes but the rows'."""
    return type(module) is nn.Flatten and (module.start_dim, module.end_dim) == (1, -1)
