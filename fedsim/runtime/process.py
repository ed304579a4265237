"""Where torch computes, and the process-wide state that a run borrows for that."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from threadpoolctl import threadpool_limits

from fedsim.errors import SettingsError
from fedsim.runtime.seeds import generator, seeded_globals


@contextmanager
def borrowed_process(seed: int, device: str) -> Iterator[None]:
    """Set torch's and the process's global state for a run, and restore it afterwards.

    Each operation gets one thread, so that the bits do not depend on the cores. torch takes seconds and
    hundreds of megabytes, so it is not imported here: import it first, if the block needs it.
    """
    with ExitStack() as restore:
        if device != "cpu":
            restore.enter_context(repeatable_gpu())
        if torch := sys.modules.get("torch"):
            restore.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
            restore.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(torch.float32)
            restore.enter_context(torch.enable_grad())
        restore.enter_context(threadpool_limits(1))
        restore.enter_context(seeded_globals(generator(seed, "run")))
        yield


@contextmanager
def repeatable_gpu() -> Iterator[None]:
    """Use deterministic GPU algorithms within the block. torch warns of an operation that has none."""
    import torch

    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.cuda.init()
    before = (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    filling: Any = torch.utils.deterministic
    with ExitStack() as restore:
        restore.enter_context(torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False))
        restore.callback(torch.use_deterministic_algorithms, before[0], warn_only=before[1])
        torch.use_deterministic_algorithms(True, warn_only=before[1] or not before[0])
        restore.callback(setattr, filling, "fill_uninitialized_memory", filling.fill_uninitialized_memory)
        filling.fill_uninitialized_memory = False
        yield


def resolve_device(name: str) -> str:
    """Check that the device exists, and turn "auto" into "cuda" if there is a GPU, or else "cpu"."""
    if name == "cpu":
        return name
    import torch

    if not torch.cuda.is_available():
        if name == "auto":
            return "cpu"
        cause = "it finds no GPU" if torch.version.cuda else "this build of it has no CUDA support"
        raise SettingsError(
            f"device={name} needs a GPU that torch can use, but {cause}. Use device=cpu or auto."
        )
    if int(name.partition(":")[2] or 0) >= (count := torch.cuda.device_count()):
        raise SettingsError(f"device={name} does not exist: the last GPU here is cuda:{count - 1}.")
    return "cuda" if name == "auto" else name
