"""Runs on every engine."""

import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import fedsim
from fedsim import Privacy
from fedsim.clients import protocol
from fedsim.clients.explanations import UserHook
from fedsim.clients.local_data import LocalData
from fedsim.errors import TrainingError
from fedsim.federation.flower.engines import open_engine
from fedsim.federation.flower.grids import LocalEngine
from fedsim.federation.flower.query_app import QueryNode, collect_answers
from fedsim.federation.flower.ray_session import unprobing_home
from fedsim.models.family import ModelSpec
from fedsim.models.neural.build import weights_of
from fedsim.models.neural.model import NeuralModel
from fedsim.privacy.plan import WITHOUT_PRIVACY
from fedsim.runtime.process import borrowed_process
from fedsim.store.jobs import Jobs
from fedsim.store.records import from_bytes, to_bytes
from fedsim.study.run import prepare
from fedsim.tasks.classification import Classification
from fedsim.training.federate import federate
from fedsim.training.prepare import prepare_fold
from fedsim.training.simulated import SimulatedClients
from fedsim.training.train import train_model
from fedsim.training.workspace import Workspace
from fedsim.types import FEDERATED, TEST, TRAIN, Request, Rows

RAY = pytest.param("ray", marks=pytest.mark.ray)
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


@contextmanager
def cluster(home, port):
    start = ["start", "--head", "--block", f"--port={port}", "--num-cpus=2", "--include-dashboard=false"]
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


@pytest.fixture(scope="module", params=["local", RAY])
def engine(request, tmp_path_factory, free_port):
    """Ray's is on a named cluster of two cores. test_ray.py has a study that starts Ray by itself."""
    with ExitStack() as stack:
        address = None
        if request.param == "ray":
            address = stack.enter_context(cluster(tmp_path_factory.mktemp("home"), free_port()))
        yield stack.enter_context(open_engine(request.param, workers=2, address=address))


@pytest.fixture
def fold_on(quick, threaded):
    def make(engine, **settings):
        design = prepare(quick(partition="nonuni", clients=3, **settings)).design
        return prepare_fold(
            design, design.folds[0], SimulatedClients.of_fold(design, design.folds[0], engine)
        )[FEDERATED]

    with borrowed_process(0, "cpu"):
        yield make


@pytest.fixture
def train_on(fold_on, tmp_path_factory):
    def train(engine, **settings):
        workspace = Workspace(Jobs(tmp_path_factory.mktemp("jobs")), engine)
        return train_model(FEDERATED, fold_on(engine, **settings), workspace)

    return train


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"strategy": fedsim.Scaffold, "dropout": 0.3},
        {"strategy": "flwr.serverapp.strategy.FedYogi", "privacy": Privacy(epsilon=5)},
        {"privacy": Privacy(epsilon=5, trust="secagg"), "rounds": 1},
    ],
    ids=["fedavg", "scaffold", "private", "secagg"],
)
def test_training_agrees_with_one_thread_in_this_process(engine, train_on, settings):
    here, there = (train_on(each, **settings) for each in (LocalEngine(1), engine))
    assert there.turns == here.turns
    np.testing.assert_allclose(there.outputs, here.outputs, atol=1e-5)
    for name, array in here.weights.items():
        np.testing.assert_allclose(there.weights[name], array, atol=1e-5)


def test_a_snapshot_holds_the_clients_state(engine, fold_on):
    encoded = fold_on(engine)
    design, fold, model = encoded.design, encoded.fold, encoded.model
    start, rows = encoded.start(model, 0), encoded.rows(fold.by_client(TRAIN))
    whole, resumed, forgetful = (
        federate(encoded, engine, model, start, rows, design.plan, 0, {})[0] for _ in range(3)
    )
    first, _ = whole.advance(whole.begin(start), 1)
    resumed.restore(from_bytes(to_bytes(whole.snapshot())))
    expected, same, other = (each.advance(first, 2)[0] for each in (whole, resumed, forgetful))
    np.testing.assert_equal(same, expected)
    assert resumed.server.turns() == {0: 2, 1: 2, 2: 2}
    assert not all(np.allclose(other[name], expected[name]) for name in expected)


def test_a_hook_sees_the_global_model_and_its_own_rows(engine, fold_on, train_on):
    def hook(model, rows, request, generator):
        with torch.no_grad():
            output = model(torch.tensor(rows.test.x)) + request.arrays["offset"].item()
        return {"ids": rows.test.ids, "output": output, "client": rows.client}

    encoded, weights = fold_on(engine), train_on(engine, rounds=1).weights
    query = UserHook("mine", hook, encoded.model, weights, Request(0, 1, True, {"offset": np.array(7.0)}))
    replies = SimulatedClients.of_fold(encoded.design, encoded.fold, engine).ask(query, encoded)
    assert len(replies) == 3
    for client, (reply, rows) in enumerate(
        zip(replies, encoded.rows(encoded.fold.by_client(TEST)), strict=True)
    ):
        assert reply["client"] == client
        np.testing.assert_array_equal(reply["ids"], rows.ids)
        np.testing.assert_allclose(reply["output"], encoded.model.outputs(weights, rows.x) + 7, atol=1e-5)


def test_a_client_that_raises_ends_the_run(engine, train_on):
    def hook(model, rows, request, generator):
        if rows.client == 1:
            raise KeyError("planted")
        return {}

    with pytest.raises(Exception, match="planted") as raised:
        train_on(engine, hooks=[hook])
    assert "lient 1" in str(raised.value) + "".join(getattr(raised.value, "__notes__", []))


@pytest.mark.parametrize("engine", [RAY], indirect=True)
def test_a_named_cluster_runs_code_that_only_the_working_folder_has(engine, tmp_path, monkeypatch):
    """It comes last, since it kills a worker."""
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

    answers = ask(0)
    assert [answer["rows"] for answer in answers] == [1, 2, 3, 4, 5]
    assert os.getpid() not in [answer["process"] for answer in answers]
    with pytest.raises(oops) as raised:
        ask(1)
    assert 'far_plugins.py", line 9' in raised.value.__notes__[0]
    with pytest.raises(TrainingError, match="A Ray worker failed"):
        ask(2)
