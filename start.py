"""Sets fedsim up in .venv, the first time, and then runs it or its tests. Needs only Python.

python start.py [KEY=VALUE ...]    run a study, as `python -m fedsim` does
python start.py test [ARGUMENTS]   run the tests on all cores; the arguments go to pytest
"""

import hashlib
import os
import shutil
import signal
import subprocess
import sys

SUPPORTED = [(3, 11), (3, 12), (3, 13)]
LOCK = "requirements.lock"
CPU_TORCH_INDEX = "https://download.pytorch.org/whl/cpu"
ON_ALL_CORES = ["-n", "logical", "--dist", "loadfile", "--no-loadscope-reorder"]


def fail(message):
    sys.exit("Error: " + message)


def check_python(version):
    if tuple(version[:2]) not in SUPPORTED:
        command = "py -3.13" if os.name == "nt" else "python3.13"
        fail(
            "fedsim needs Python 3.11, 3.12 or 3.13, and this is {}.{}. Install Python 3.13 from "
            "https://www.python.org/downloads/ and run: {} start.py".format(version[0], version[1], command)
        )


def torch_index():
    """The index that has this machine's build of torch, or "" for pip's usual one.

    That has a CPU build for Windows and macOS, but for Linux one with gigabytes of CUDA.
    """
    has_gpu = shutil.which("nvidia-smi") or os.path.exists("/proc/driver/nvidia/version")  # noqa: PTH110
    return os.environ.get(
        "FEDSIM_TORCH_INDEX", CPU_TORCH_INDEX if sys.platform == "linux" and not has_gpu else ""
    )


def set_up(root, venv, extra):
    """The venv's Python, once fedsim is installed in it. A changed lock or pyproject.toml installs again."""
    python = str(venv / ("Scripts/python.exe" if os.name == "nt" else "bin/python"))
    sources = b"".join((root / name).read_bytes() for name in ("pyproject.toml", LOCK))
    wanted = hashlib.sha256(sources + os.fsencode(root)).hexdigest()
    stamp = venv / "fedsim-installed"
    if stamp.is_file() and stamp.read_text() in (wanted + extra, wanted + "[dev]"):
        return python
    sys.stderr.write("Installing fedsim in {}. This takes a few minutes, once.\n".format(venv))
    if not any(venv.glob("*/pip*")) and subprocess.call([sys.executable, "-m", "venv", str(venv)]):
        fail("Cannot make {}. On Debian and Ubuntu, install python3-venv first.".format(venv))

    def install(*arguments):
        command = [python, "-m", "pip", "install", "-c", LOCK] + list(arguments)  # noqa: RUF005
        return subprocess.call(command, cwd=str(root), stdout=sys.stderr) == 0

    index = torch_index()
    # The two must be of one build. What they depend on comes from the usual index, with the rest.
    if index and not install("--index-url", index, "--retries", "1", "--no-deps", "torch", "torchvision"):
        sys.stderr.write("torch cannot be had from {}, so pip takes its usual build.\n".format(index))
    if not install("-e", "." + extra):
        fail("pip could not install fedsim; its message is above. docs/install.md has the steps one by one.")
    stamp.write_text(wanted + extra)
    return python


def main(arguments):
    check_python(sys.version_info)
    from pathlib import Path

    root = Path(__file__).resolve().parent
    venv = Path(os.environ.get("FEDSIM_VENV") or root / ".venv").resolve()
    testing = arguments[:1] == ["test"]
    python = set_up(root, venv, "[dev]" if testing else "")
    signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is the child's to answer
    if testing:
        environment = dict(os.environ, OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")  # A process has a core.
        command = [python, "-m", "pytest"] + ON_ALL_CORES + arguments[1:]  # noqa: RUF005
        return subprocess.call(command, cwd=str(root), env=environment)
    return subprocess.call([python, "-m", "fedsim"] + arguments)  # noqa: RUF005


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
