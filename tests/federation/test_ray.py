"""The tests marked `ray`, here and elsewhere, run in one process that can reach only loopback."""

import importlib.util
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import fedsim
from fedsim.errors import SettingsError
from fedsim.federation.flower.engines import open_engine

LOOPBACK_UP = ["sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
SHORT = [
    "folds=1",
    "rounds=3",
    "central_epochs=0",
    "workers=1",
    "report=false",
    "explain.floors=false",
    "explain.samples=8",
]
needs_ray = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs the ray extra")


def cut_off_from_the_network():
    """The words that start a command in a new network namespace, or none where that is not allowed."""
    for flags in ("-n", "-rn") if shutil.which("unshare") else ():
        words = ["unshare", flags, *LOOPBACK_UP]
        if subprocess.run([*words, "true"], capture_output=True).returncode == 0:
            return words
    return []


@needs_ray
def test_all_that_starts_ray():
    command = [sys.executable, "-m", "pytest", "--ray", "-q", Path(__file__).parent]
    done = subprocess.run(
        [*cut_off_from_the_network(), *command], capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 0, done.stdout + done.stderr


def test_without_the_extra_the_message_names_it_before_any_work(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(SettingsError, match=r"pip install .flwr\[simulation\]"):
        fedsim.run(fedsim.Experiment(engine="ray", output=tmp_path))
    assert not any(tmp_path.iterdir())


@needs_ray
@pytest.mark.parametrize(
    ("port", "message"), [("", "HOST:PORT"), ("x", "HOST:PORT"), (None, "No Ray cluster")]
)
def test_a_wrong_address_is_refused(free_port, port, message):
    address = f"127.0.0.1:{free_port() if port is None else port}"
    with pytest.raises(SettingsError, match=message), open_engine("ray", 1, address=address):
        pass


@pytest.mark.ray
def test_ray_agrees_with_local_and_leaves_the_process_as_it_was(tmp_path):
    # Adam's moments, the server's momentum and the ledger all have to last between rounds.
    local = fedsim.compose(
        [*SHORT, "strategy=fedavgm", "optimizer=adam", "privacy.epsilon=5", f"output={tmp_path}"]
    )
    expected = fedsim.run(local)
    environment, handler = dict(os.environ), signal.getsignal(signal.SIGTERM)
    run = fedsim.run(replace(local, engine="ray", output=tmp_path / "ray"))
    assert (dict(os.environ), signal.getsignal(signal.SIGTERM)) == (environment, handler)
    for ours, theirs in zip(run.model().parameters(), expected.model().parameters(), strict=True):
        np.testing.assert_allclose(ours.detach(), theirs.detach(), atol=1e-5)
    values = [np.stack(each.table("shap")["values"]) for each in (run, expected)]
    np.testing.assert_allclose(*values, atol=1e-5)
    assert run.privacy["ledger"] == expected.privacy["ledger"]
