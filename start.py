"""Sets fedsim up in .venv, the first time, and then runs it or its tests. Needs only Python.

python start.py [KEY=VALUE ...]    run a study, as `python -m fedsim` does
python start.py test [ARGUMENTS]   run the tests; the arguments go to pytest
"""

import hashlib
import os
import signal
import subprocess
import sys

SUPPORTED = [(3, 11), (3, 12), (3, 13)]


def fail(message):
    sys.exit("Error: " + message)


def check_python(version):
    if tuple(version[:2]) not in SUPPORTED:
        command = "py -3.13" if os.name == "nt" else "python3.13"
        fail(
            "fedsim needs Python 3.11, 3.12 or 3.13, and this is {}.{}. Install Python 3.13 from "
            "https://www.python.org/downloads/ and run: {} start.py".format(version[0], version[1], command)
        )


def set_up(root, venv, extra):
    """The venv's Python, once fedsim is installed in it. A changed pyproject.toml installs again."""
    python = str(venv / ("Scripts/python.exe" if os.name == "nt" else "bin/python"))
    wanted = hashlib.sha256((root / "pyproject.toml").read_bytes() + os.fsencode(root)).hexdigest()
    stamp = venv / "fedsim-installed"
    if stamp.is_file() and stamp.read_text() in (wanted + extra, wanted + "[dev]"):
        return python
    sys.stderr.write("Installing fedsim in {}. This takes a few minutes, once.\n".format(venv))
    if not any(venv.glob("*/pip*")) and subprocess.call([sys.executable, "-m", "venv", str(venv)]):
        fail("Cannot make {}. On Debian and Ubuntu, install python3-venv first.".format(venv))
    if subprocess.call([python, "-m", "pip", "install", "-e", "." + extra], cwd=str(root), stdout=sys.stderr):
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
        return subprocess.call([python, "-m", "pytest"] + arguments[1:], cwd=str(root))  # noqa: RUF005
    return subprocess.call([python, "-m", "fedsim"] + arguments)  # noqa: RUF005


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
