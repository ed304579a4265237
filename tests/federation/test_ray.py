"""The tests marked `ray`, here and elsewhere, run in one process that can reach only loopback."""

import importlib.util
import os
import shutil
import signal
import socket
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from torch import nn

import fedsim
from fedsim.clients import protocol
from fedsim.clients.explanations import UserHook
from fedsim.clients.local_data import LocalData
from fedsim.errors import SettingsError, TrainingError
from fedsim.federation.flower.engines import open_engine
from fedsim.federation.flower.query_app import QueryNode, collect_answers
from fedsim.federation.flower.ray_session import unprobing_home
from fedsim.models.family import ModelSpec
from fedsim.models.neural.build import weights_of
from fedsim.models.neural.model import NeuralModel
from fedsim.privacy.plan import WITHOUT_PRIVACY
from fedsim.tasks.classification import Classification
from fedsim.types import Request, Rows

LOOPBACK_UP = ["sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
SHORT = ["folds=1", "rounds=3", "central_epochs=0", "workers=2", "explain.floors=false", "explain.samples=8"]
PLUGINS = """
import os

class Oops(Exception):
    pass

def hook(model, rows, request, generator):
    if request.round == 1:
        raise Oops("on purpose")
    if request.round == 2:
        os._exit(1)
    return {"rows": len(rows.train), "process": os.getpid()}
"""
needs_ray = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs the ray extra")


def cut_off_from_the_network():
    """The words that start a command in a new network namespace, or none where that is not allowed."""
    for flags in ("-n", "-rn") if shutil.which("unshare") else ():
        words = ["unshare", flags, *LOOPBACK_UP]
        if subprocess.run([*words, "true"], capture_output=True).returncode == 0:
            return words
    return []


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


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
def test_a_wrong_address_is_refused(port, message):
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


@pytest.fixture
def cluster(tmp_path_factory):
    home, port = tmp_path_factory.mktemp("home"), free_port()
    start = ["start", "--head", "--block", f"--port={port}", "--num-cpus=1", "--include-dashboard=false"]
    head = subprocess.Popen(
        [sys.executable, "-m", "ray.scripts.scripts", *start, "--node-ip-address=127.0.0.1"],
        env=os.environ | unprobing_home(home) | {"PYTHONUNBUFFERED": "1"},
        cwd=home,
        stdout=subprocess.PIPE,
        text=True,
    )
    try:
        assert any("Ray runtime started" in line for line in head.stdout)
        yield f"127.0.0.1:{port}"
    finally:
        head.terminate()
        head.communicate(timeout=60)


@pytest.mark.ray
def test_a_named_cluster_runs_code_that_only_the_working_folder_has(cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("far_plugins.py").write_text(PLUGINS)
    hook, oops = (fedsim.Plugin(f"far_plugins.{name}").load("hook") for name in ("hook", "Oops"))
    Path("far_plugins.py").unlink()  # as on another machine
    model = nn.Linear(2, 1)
    rows = Rows(np.zeros((9, 2), np.float32), np.zeros(9, np.int64), np.arange(9))
    model, weights = NeuralModel(model, ModelSpec(Classification(("no", "yes")), (2,))), weights_of(model)
    clients = [LocalData(client, 0, 0, rows[: client + 1], rows) for client in range(5)]

    def ask(server_round):
        query = UserHook("mine", hook, model, weights, Request(0, server_round))
        answering = partial(protocol.answer, query, terms=protocol.Terms(WITHOUT_PRIVACY, 3), number=1)
        return collect_answers(engine.connect([QueryNode(answering, each) for each in clients]), range(5), 1)

    with open_engine("ray", 1, address=cluster) as engine:
        answers = ask(0)
        assert [answer["rows"] for answer in answers] == [1, 2, 3, 4, 5]
        assert os.getpid() not in [answer["process"] for answer in answers]
        with pytest.raises(oops) as raised:
            ask(1)
        assert 'far_plugins.py", line 9' in raised.value.__notes__[0]
        with pytest.raises(TrainingError, match="A Ray worker failed"):
            ask(2)
