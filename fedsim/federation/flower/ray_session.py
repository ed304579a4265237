"""Starting or joining Ray, with its telemetry and its probes of the network turned off."""

import importlib.util
import logging
import os
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

from fedsim.errors import SettingsError
from fedsim.runtime.children import ONE_THREAD

QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "FLWR_TELEMETRY_ENABLED": "0"}
# Otherwise Ray finds its own address by way of a public DNS server's, and listens on it.
LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


def check_ray(address: str | None) -> None:
    """Check that Ray is installed, and that its address is well formed."""
    if importlib.util.find_spec("ray") is None:
        raise SettingsError(
            'engine=ray needs Ray: run pip install "flwr[simulation]" (fedsim\'s extra "ray"), '
            "or use engine=local."
        )
    if address is not None:
        _host_and_port(address)


def unprobing_home(folder: Path) -> dict[str, str]:
    """Make `folder` a HOME that stops Ray from asking cloud metadata addresses.

    Returns the environment for Ray's processes.
    """
    (folder / "ray_bootstrap_config.yaml").write_text("{}\n")
    search_path = os.pathsep.join([*filter(None, sys.path), str(Path.cwd())])
    return {
        **QUIET,
        **LOOPBACK_ONLY,
        "HOME": str(folder),
        "USERPROFILE": str(folder),
        "PYTHONPATH": search_path,
    }


@contextmanager
def ray_session(address: str | None, workers: int) -> Iterator[None]:
    """Start Ray here with `workers` cores, or join the cluster at `address`, for the block."""
    on_this_machine = address is None or _reachable_host(address) in ("127.0.0.1", "localhost", "::1")
    with ExitStack() as stack:
        stack.enter_context(_environment(QUIET))
        import ray
        from ray._private import ray_constants

        if ray.is_initialized():
            raise SettingsError(
                "Ray is already running in this process, and Flower would shut it down. Call ray.shutdown() "
                "first, and name your cluster with ray_address."
            )
        if on_this_machine:
            stack.callback(setattr, ray_constants, "ENABLE_RAY_CLUSTER", ray_constants.ENABLE_RAY_CLUSTER)
            ray_constants.ENABLE_RAY_CLUSTER = False  # read from LOOPBACK_ONLY on import, which may be past
        if threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))

        for_workers = {**QUIET, **ONE_THREAD, "FLWR_LOG_LEVEL": "ERROR"}
        for_ray, resources = {}, {}
        if address is None:
            for_ray = unprobing_home(Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fedsim-"))))
            for_workers |= {"HOME": str(Path.home()), "USERPROFILE": str(Path.home())}
            resources = {"num_cpus": workers, "include_dashboard": False}
        stack.callback(ray.shutdown)
        # Workers that reserve no GPU keep seeing those of their machine, under the same numbers.
        with _environment({**for_ray, "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}):
            try:
                ray.init(
                    address or "local",
                    runtime_env={"env_vars": for_workers},
                    logging_level=logging.ERROR,
                    **resources,  # type: ignore[arg-type]
                )
            except (ConnectionError, RuntimeError) as error:
                raise SettingsError(f"Ray did not start: {error} Fix this, or use engine=local.") from error
        yield


def _host_and_port(address: str) -> tuple[str, int]:
    """Parse HOST:PORT."""
    try:
        parts = urlsplit(f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not host or not port:
        raise SettingsError(
            f"ray_address must be the HOST:PORT that `ray start --head` printed, not '{address}'."
        )
    return host, port


def _reachable_host(address: str) -> str:
    """Check that something listens at the address, and return its host.

    Ray itself tries a wrong address for many minutes.
    """
    host, port = _host_and_port(address)
    try:
        socket.create_connection((host, port), timeout=10).close()
    except OSError as error:
        raise SettingsError(
            f"No Ray cluster answers at {address} ({error}). Start one with `ray start --head`, or leave "
            "ray_address out to use this machine."
        ) from None
    return host


@contextmanager
def _environment(changes: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables for the block. Whatever Ray sets inside it is undone too."""
    before = dict(os.environ)
    os.environ.update(changes)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)
