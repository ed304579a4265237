import subprocess
import sys

CALLER = """
import gc, logging, os, random, socket, sys, threading, warnings
import matplotlib, numpy as np, torch
from threadpoolctl import threadpool_info
from torch import nn
import fedsim

def offline(*arguments):
    raise AssertionError(f"network use: {arguments}")
socket.socket.connect = socket.getaddrinfo = offline

def state():
    root = logging.getLogger()
    blas = {each["filepath"]: each["num_threads"] for each in threadpool_info() if each["filepath"] in pools}
    return {
        "random": (random.getstate(), np.random.get_state()[1].tobytes(), torch.get_rng_state().tolist()),
        "logging": (root.level, list(root.handlers), logging.root.manager.disable),
        "threads": (torch.get_num_threads(), blas),
        "torch": (torch.is_grad_enabled(), torch.get_default_dtype()),
        "matplotlib": dict(matplotlib.rcParams),
        "collector": (gc.isenabled(), gc.get_threshold()),
        "path": (list(sys.path), os.getcwd()),
    }

class Net(torch.nn.Module):
    def __init__(self, n_features):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(n_features, 4), nn.LayerNorm(4), nn.Linear(4, 2))
    def forward(self, x):
        return self.layers(x)

def halves(labels, splits, sites, clients, generator):
    return generator.integers(clients, size=len(labels))

x = np.random.default_rng(0).normal(size=(300, 3))
matplotlib.use("svg")
matplotlib.rcParams["font.size"] = 31
torch.set_num_threads(3)
torch.set_grad_enabled(False)
pools = [pool["filepath"] for pool in threadpool_info()]
before = state()
experiment = fedsim.Experiment(
    dataset=fedsim.Arrays(x, x[:, 0] > 0), model=Net, partition=halves, clients=2,
    folds=1, rounds=15, central_epochs=2,
    privacy=fedsim.Privacy(epsilon=50), explain=fedsim.Explain(samples=20, floors=False, show_rows=True),
)
run = fedsim.run(experiment)
assert run.summary["status"] == "complete" and (run.folder / "report.html").exists()
assert run == fedsim.load(run.folder) == fedsim.run(experiment)
assert (run.predict(x, factory=Net).argmax(1) == (x[:, 0] > 0)).mean() > 0.8
after = state()
changed = {name: (before[name], after[name]) for name in before if before[name] != after[name]}
assert not changed, changed
assert "hydra" not in sys.modules
from flwr.supercore import telemetry
assert telemetry.FLWR_TELEMETRY_ENABLED == "0"
"""


def test_a_run_from_plain_objects_leaves_the_caller_as_it_found_it(tmp_path, monkeypatch):
    monkeypatch.delenv("FLWR_TELEMETRY_ENABLED")
    (tmp_path / "caller.py").write_text(CALLER)
    done = subprocess.run([sys.executable, "caller.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout == ""
    assert "Reusing the finished run" in done.stderr
