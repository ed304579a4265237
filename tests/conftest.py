import gc
import os
import socket
from pathlib import Path

import pytest

from fedsim.privacy import secret
from fedsim.runtime import helpers

os.environ["FLWR_TELEMETRY_ENABLED"] = "0"
os.environ["FEDSIM_OFFLINE"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = os.environ["HF_HUB_OFFLINE"] = "1"
RUN_KEY = secret.run_key
helpers.MOST_HELPERS = 0  # They would not see what a test has patched.


def pytest_addoption(parser):
    parser.addoption("--ray", action="store_true", help="run only the tests that start Ray, in this process")


def pytest_configure(config):
    # Where each core has a process of tests, the threads and helpers of its studies would only slow the rest.
    if (worker := os.environ.get("PYTEST_XDIST_WORKER")) and hasattr(os, "sched_setaffinity"):
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, [cores[int(worker.removeprefix("gw")) % len(cores)]])
    config.addinivalue_line(
        "markers", "ray: starts Ray; federation/test_ray.py runs these, cut off from the network"
    )


def pytest_collection_modifyitems(config, items):
    items[:] = [item for item in items if bool(item.get_closest_marker("ray")) == config.getoption("--ray")]


@pytest.fixture(scope="module", autouse=True)
def seldom_collected():
    """Spares the garbage collector the many objects of the libraries and of earlier modules."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(scope="session", autouse=True)
def one_secret(tmp_path_factory):
    """Keeps the tests out of the user's configuration, and gives their secret noise the same draws each time.

    A run's key follows its id, and so would change with any line of code. `own_keys` undoes that.
    """
    folder = tmp_path_factory.mktemp("configuration")
    (folder / "secret").write_bytes(bytes(range(32)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FEDSIM_CONFIG", str(folder))
        patch.setattr(secret, "run_key", lambda run_id: bytes(range(32)))
        yield


@pytest.fixture
def own_keys(monkeypatch):
    """Each run has a key of its own, as it has for users."""
    monkeypatch.setattr(secret, "run_key", RUN_KEY)


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("FEDSIM_DATA")
    if not folder:
        pytest.skip("set FEDSIM_DATA to run the tests on the real data sets")
    return Path(folder)


@pytest.fixture(scope="session")
def free_port():
    def find():
        with socket.create_server(("127.0.0.1", 0)) as probe:
            return probe.getsockname()[1]

    return find


@pytest.fixture
def quick(tmp_path):
    """Makes an experiment of a few rounds on an embedded data set; keywords replace its settings."""
    import fedsim

    def make(**settings):
        small = {
            "folds": 1,
            "rounds": 3,
            "central_epochs": 0,
            "explain": None,
            "output": tmp_path / "outputs",
        }
        return fedsim.Experiment(**{**small, **settings})

    return make


@pytest.fixture
def study(quick):
    """Runs such an experiment, without its report."""
    import fedsim

    return lambda **settings: fedsim.run(quick(**settings, report=False))


@pytest.fixture
def threaded(monkeypatch):
    """Even small clients train in threads."""
    monkeypatch.setattr("fedsim.federation.flower.client_app.THREADED_WORK", 0)
