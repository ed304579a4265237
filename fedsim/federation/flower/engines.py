"""Opening the engine that the settings name."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from fedsim.federation.flower.compat import task_identity
from fedsim.federation.flower.grids import Engine, LocalEngine


@contextmanager
def open_engine(name: str, workers: int, device: str = "cpu", address: str | None = None) -> Iterator[Engine]:
    """Open the local engine or Ray's, and keep Flower's log quiet while it is open."""
    log = logging.getLogger("flwr")
    with task_identity(), ExitStack() as stack:
        stack.callback(log.setLevel, log.level)
        log.setLevel(logging.CRITICAL)
        if name == "local":
            yield LocalEngine(workers)
        else:
            from fedsim.federation.flower.ray_engine import RayEngine

            yield stack.enter_context(RayEngine(address, workers, device))
