import os
import subprocess
import sys

import pytest
from filelock import FileLock
from flwr.server.strategy import FedAvg

import fedsim
from fedsim import Plugin
from fedsim.federation import loop
from fedsim.federation.flower.server import Server
from fedsim.study.fingerprint import plugin_digests
from fedsim.study.run import prepare

# Dies, with no chance to tidy up, just before the given files would be put in place. Forked children spare
# the imports.
KILLED = """
import os, pathlib, signal, sys
import fedsim
from fedsim.federation import loop
from fedsim.federation.flower import client_app

client_app.THREADED_WORK = 0

def run(*overrides):
    fedsim.run(fedsim.compose([*sys.argv[1:], *overrides, "report=false"]))

def start(victim=None, after=0):
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    replace, writes = pathlib.Path.replace, []
    def dying(path, target):
        if victim and victim in target.name:
            writes.append(target)
            if len(writes) > after:
                os.kill(os.getpid(), signal.SIGKILL)
        return replace(path, target)
    pathlib.Path.replace = dying
    loop.CHECKPOINT_SECONDS = 0 if victim else 1000
    run("output=killed", "workers=2")
    os._exit(0)

run("output=whole", "workers=1")
for victim, after in [("MC-", 1), ("MF-", 2), ("MF-", 1), ("explain", 1), ("fold1-MF-", 3), ("history", 0)]:
    assert start(victim, after) == -signal.SIGKILL, victim
assert start() == 0
"""


def contents(folder):
    files = (
        path for path in folder.rglob("*") if path.is_file() and path.name not in ("summary.json", ".lock")
    )
    return {path.relative_to(folder): path.read_bytes() for path in files}


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork and SIGKILL")
@pytest.mark.parametrize("trust", ["local", "central"])
def test_kills_at_several_points_change_no_bit(tmp_path, trust):
    settings = (
        f"strategy=fedavgm privacy.epsilon=5 privacy.trust={trust} optimizer=adam optimizer.lr=0.01 "
        "rounds=6 participation=0.75 dropout=0.2 central_epochs=4 folds=2 explain.floors=false "
        "explain.rows=10 explain.every=2"
    )
    subprocess.run([sys.executable, "-c", KILLED, *settings.split()], cwd=tmp_path, check=True)
    whole, killed = contents(tmp_path / "whole"), contents(tmp_path / "killed")
    assert len(whole) > 15
    assert killed.keys() == whole.keys()
    assert [name for name in whole if whole[name] != killed[name]] == []


@pytest.fixture
def rounds_run(monkeypatch):
    """The rounds that were trained; Ctrl-C comes once, in the seventh."""
    seen = []
    advance = Server.advance

    def interrupted(self, weights, server_round):
        seen.append(server_round)
        if len(seen) == 7:
            raise KeyboardInterrupt
        return advance(self, weights, server_round)

    monkeypatch.setattr(Server, "advance", interrupted)
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    return seen


class Counts:
    calls = 0

    def __call__(self, model, rows, request, generator):
        self.calls += 1
        return {"calls": self.calls}


class HoldsAClient(FedAvg):
    def aggregate_fit(self, server_round, results, failures):
        self.last_sender = results[0][0]
        return super().aggregate_fit(server_round, results, failures)


@pytest.mark.parametrize(
    ("strategy", "repeated"),
    [
        (fedsim.Scaffold, [3, 4]),
        (Plugin("flwr.serverapp.strategy.FedAdam", eta=0.01), [3, 4]),
        (HoldsAClient, [1, 2, 3, 4]),
    ],
)
def test_ctrl_c_loses_one_round_or_says_why_it_loses_a_fold(study, rounds_run, tmp_path, strategy, repeated):
    settings = {"strategy": strategy, "rounds": 4, "folds": 2, "patience": 9, "hooks": [Counts]}
    with pytest.raises(KeyboardInterrupt):
        study(**settings)
    [folder] = (tmp_path / "outputs").iterdir()
    with pytest.raises(fedsim.FedsimError, match="unfinished"):
        fedsim.load(folder)
    resumed = study(**settings)
    study(**settings)
    final_model = [1, 2, 3, 4]
    assert rounds_run == [1, 2, 3, 4, 1, 2, 3, *repeated, *final_model]
    assert any("last whole fold" in each for each in resumed.summary["warnings"]) == (repeated[0] == 1)
    assert contents(resumed.folder) == contents(study(**settings, output=tmp_path / "whole").folder)


def test_two_processes_cannot_write_one_run(quick):
    folder = prepare(quick()).folder
    folder.mkdir(parents=True)
    with FileLock(folder / ".lock"), pytest.raises(fedsim.FedsimError, match="Another process"):
        fedsim.run(quick())


RULE = """
from flwr.server.strategy import FedAvg
from my_constants import SHARE

class Mine(FedAvg):
    def __init__(self, beta=1, **options):
        super().__init__(fraction_fit=SHARE, **options)
"""


def test_a_changed_plug_in_gets_a_new_id(quick, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def identity(rule=RULE, share="1.0", **arguments):
        (tmp_path / "my_rule.py").write_text(rule)
        (tmp_path / "my_constants.py").write_text(f"SHARE = {share}")
        try:
            return prepare(quick(strategy=Plugin("my_rule.Mine", **arguments))).id
        finally:
            del sys.modules["my_rule"], sys.modules["my_constants"]

    assert identity() == identity()
    changed = [identity(), identity(beta=2), identity(share="0.5"), identity(rule=RULE.replace("=1,", "=3,"))]
    assert len(set(changed)) == 4


@pytest.mark.parametrize(
    "line", ["from pack.helper import X", "from . import helper", "import os, pack.helper"]
)
def test_what_a_plug_in_imports_only_when_called_is_part_of_its_digest(tmp_path, monkeypatch, line):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pack").mkdir()
    files = {"__init__": "", "rule": f"def make():\n    {line}", "helper": "from .deep import X"}
    for name, text in files.items():
        (tmp_path / "pack" / f"{name}.py").write_text(text)
    digests = []
    for value in (1, 1, 2):
        (tmp_path / "pack" / "deep.py").write_text(f"X = {value}")
        digests.append(plugin_digests(Plugin("pack.rule.make"), "strategy"))
    del sys.modules["pack"], sys.modules["pack.rule"]
    assert digests[0] == digests[1] != digests[2]


SHARE = 1.0


def test_values_that_a_factory_refers_to_are_part_of_the_id(quick, monkeypatch):
    def closing_over(share):
        return prepare(quick(strategy=lambda: FedAvg(fraction_fit=share * SHARE))).id

    first = closing_over(1)
    assert first == closing_over(1) != closing_over(0.5)
    monkeypatch.setitem(globals(), "SHARE", 0.5)
    assert closing_over(1) != first


def test_code_without_a_source_file_is_never_reused(quick):
    cell = {"FedAvg": FedAvg, "__name__": "a_notebook"}
    exec("class Typed(FedAvg): pass", cell)
    first, second = (prepare(quick(strategy=cell["Typed"])) for _ in range(2))
    assert first.id != second.id
    assert any("never reused" in warning for warning in first.warnings)
