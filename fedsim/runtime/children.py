"""Child processes that take and give lines of JSON, and end when their input does."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

_GRACE_SECONDS = 5
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
"""In a process's environment, it holds NumPy and torch to one thread, whenever they are imported."""


class Child:
    """A child process, with which the parent exchanges lines of JSON."""

    def __init__(self, process: "subprocess.Popen[str]") -> None:
        assert process.stdin and process.stdout
        self.process, self._input, self._output = process, process.stdin, process.stdout

    def tell(self, message: Any) -> None:
        """Send it one message."""
        with suppress(BrokenPipeError):  # `hear` finds that it has ended.
            print(json.dumps(message), file=self._input, flush=True)

    def hear(self) -> Any:
        """Read its next message, or None if it has ended."""
        return json.loads(self._output.readline() or "null")

    def dismiss(self) -> None:
        """Close its input, which makes it end."""
        with suppress(BrokenPipeError):
            self._input.close()


def _environment() -> dict[str, str]:
    """Return this process's environment, set so that a child imports this same fedsim."""
    root = str(Path(__file__).parents[2])
    return {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), root]))}


def run_module(module: str, *arguments: str) -> None:
    """Run a module of fedsim's to its end, in silence. If it fails, raise its last line of errors."""
    command = [sys.executable, "-P", "-m", module, *arguments]
    done = subprocess.run(command, capture_output=True, env=_environment(), text=True, errors="replace")
    if done.returncode:
        raise ChildProcessError(done.stderr.strip().rpartition("\n")[2])


def start_module(module: str, environment: Mapping[str, str], **options: Any) -> "subprocess.Popen[Any]":
    """Start a module of fedsim's, with pipes for its input and output. Ctrl-C reaches only the parent."""
    return subprocess.Popen(
        [sys.executable, "-P", "-m", module],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env={**_environment(), **environment},
        start_new_session=True,
        **options,
    )


@contextmanager
def child_process(module: str, log: Path, environment: Mapping[str, str] | None = None) -> Iterator[Child]:
    """Run a module of fedsim's for the block, with its standard error in `log`."""
    with log.open("ab") as errors:
        process = start_module(module, environment or {}, stderr=errors, text=True)
    child = Child(process)
    with process:
        try:
            yield child
        finally:
            child.dismiss()
            try:
                process.wait(_GRACE_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()
